//! A device context whose pairs may take the engine.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_void;
use std::net::Ipv4Addr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{SendFlags, send};
use vuswitch_guest_abi::local::{AgentReply, ProgramRequest};
use vuswitch_guest_abi::verbs::{VerbsRequest, WorkCompletion, status};

use super::queues::{ProgramCompletions, ProgramPair, RECEIVES, SENDS};
use super::types::IbvContext;
use crate::local_socket::LocalSocket;

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What this library knows of libibverbs' objects, by their addresses.
pub struct ByAddress<T>(RwLock<BTreeMap<usize, Arc<T>>>);

impl<T> ByAddress<T> {
    pub const fn new() -> Self {
        Self(RwLock::new(BTreeMap::new()))
    }

    #[inline]
    pub fn get<O>(&self, object: *const O) -> Option<Arc<T>> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).get(&object.addr()).cloned()
    }

    /// Returns what was known before.
    pub fn set<O>(&self, object: *const O, known: Option<T>) -> Option<Arc<T>> {
        let mut all = self.0.write().unwrap_or_else(PoisonError::into_inner);
        match known {
            Some(known) => all.insert(object.addr(), Arc::new(known)),
            None => all.remove(&object.addr()),
        }
    }

    pub fn restore<O>(&self, object: *const O, known: Arc<T>) {
        self.0.write().unwrap_or_else(PoisonError::into_inner).insert(object.addr(), known);
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).values().cloned().collect()
    }
}

pub static CONTEXTS: ByAddress<EngineContext> = ByAddress::new();

pub struct EngineContext {
    pub address: Ipv4Addr,
    pub agent: LocalSocket,
    pub doorbell: OwnedFd,
    /// The provider's own functions, and then its `create_cq_ex`.
    pub ops: [usize; 33],
    pub completions: ByAddress<ProgramCompletions>,
    /// `None` for one that has just left for soft RoCE.
    pub pairs: ByAddress<Mutex<Option<ProgramPair>>>,
    /// The domains that have something of which the engine does not know.
    pub closed_domains: Mutex<BTreeSet<u32>>,
    /// The engine has let go of everything.
    pub is_lost: AtomicBool,
    /// When that was last looked for, in tenths of a second.
    pub last_look: AtomicU32,
    pub asking: Mutex<()>,
}

#[inline]
pub fn context_of(context: *const IbvContext) -> Option<Arc<EngineContext>> {
    CONTEXTS.get(context)
}

impl EngineContext {
    pub fn provider(&self, function: usize) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.ops[function])
    }

    /// Returns a new queue's memory, or why the engine has declined.
    pub fn ask(&self, request: VerbsRequest, event: Option<BorrowedFd<'_>>) -> Result<Option<OwnedFd>, String> {
        let _asking = lock(&self.asking);
        match self.agent.send(&ProgramRequest::Verbs(request), event.as_slice()).and_then(|()| self.agent.receive()) {
            Ok((AgentReply::Declined { reason }, _)) => Err(reason),
            Ok((_, mut memory)) => Ok(memory.pop()),
            Err(_) => {
                self.is_lost.store(true, SeqCst);
                Err("the agent or the switch has gone".to_owned())
            }
        }
    }

    pub fn ring(&self, pair: u32) {
        // If this fails, the engine is about to be lost.
        let _ = rustix::io::retry_on_intr(|| send(&self.doorbell, &pair.to_le_bytes(), SendFlags::NOSIGNAL));
    }

    /// Whether a pair of this domain has been announced.
    pub fn has_pairs(&self, domain: u32) -> bool {
        let is_of_it = |pair: &ProgramPair| domain == pair.terms.domain;
        !self.is_lost.load(SeqCst) && self.pairs.all().iter().any(|pair| lock(pair).as_ref().is_some_and(is_of_it))
    }

    /// Looks now and then whether the agent has hung up, which it does once the engine has let go.
    #[inline]
    pub fn watch_agent(&self) {
        let time = rustix::time::clock_gettime(rustix::time::ClockId::MonotonicCoarse);
        let now = (time.tv_sec * 10 + time.tv_nsec / 100_000_000) as u32;
        if self.last_look.load(Relaxed) != now {
            self.last_look.store(now, Relaxed);
            let hung_up = poll(&mut [PollFd::new(&self.agent.0, PollFlags::RDHUP)], Some(&Timespec::default()));
            self.is_lost.fetch_or(hung_up == Ok(1), SeqCst);
        }
        self.flush_if_lost();
    }

    /// Ends every request with an error, as the engine would for a pair that has failed.
    #[inline]
    pub fn flush_if_lost(&self) {
        if !self.is_lost.load(Relaxed) {
            return;
        }
        let _alone = lock(&self.closed_domains);
        let completions = self.completions.all();
        for pair in self.pairs.all() {
            let pair = lock(&pair);
            let Some(pair) = pair.as_ref().filter(|pair| pair.is_on_engine) else { continue };
            pair.headers()[SENDS].has_failed.store(1, SeqCst);
            for queue in [SENDS, RECEIVES] {
                let Some(to) = completions.iter().find(|it| it.number == pair.terms.completion_queues[queue]) else {
                    continue;
                };
                let flushed =
                    WorkCompletion { pair: pair.terms.number, status: status::FLUSHED, ..WorkCompletion::default() };
                pair.drain(queue, |(request, _)| to.push(WorkCompletion { id: request.id, ..flushed }));
            }
        }
    }
}
