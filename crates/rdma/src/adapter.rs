//! One guest's regions and queues, which its siblings' workers use too.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::sync::atomic::Ordering::Release;
use std::sync::{Arc, Mutex, MutexGuard};

use foldhash::HashMap;
use vuswitch_guest_abi::verbs::{EntryLayout, MOST_PINNED, VerbsRefusal, VerbsRequest, WorkCompletion, status};
use vuswitch_port_runtime::lock;
use vuswitch_virtqueue::{GuestMemory, MemoryGate, PinnedPages};

use crate::queues::{CompletionQueue, QueuePair, SENDS};
use crate::regions::{MemoryRegion, ProtectionDomain, RegionTable};

const MOST_REGIONS: usize = 4096;
const MOST_PAIRS: usize = 1024;
const MOST_QUEUES: usize = 2 * MOST_PAIRS;

pub struct Adapter {
    pub(crate) address: Ipv4Addr,
    pub(crate) memory: Arc<MemoryGate>,
    /// Has its own engine look at `AdapterTables::events` and `failures`.
    pub(crate) wake: Box<dyn Fn() + Send + Sync>,
    tables: Mutex<AdapterTables>,
}

#[derive(Default)]
pub(crate) struct AdapterTables {
    pub regions: RegionTable,
    /// By their owner and their number.
    pub queues: HashMap<(u64, u32), CompletionQueue>,
    pub pairs: HashMap<u32, QueuePair>,
    pinned: usize,
    /// The completion queues whose events the guest has yet to be told of.
    pub events: BTreeSet<(u64, u32)>,
    /// The pairs that have failed since their engine last looked.
    pub failures: Vec<u32>,
}

impl Adapter {
    pub fn new(address: Ipv4Addr, memory: Arc<MemoryGate>, wake: Box<dyn Fn() + Send + Sync>) -> Arc<Self> {
        Arc::new(Self { address, memory, wake, tables: Mutex::default() })
    }

    pub(crate) fn tables(&self) -> MutexGuard<'_, AdapterTables> {
        lock(&self.tables)
    }

    /// Locks two, in an order that is the same for all.
    pub(crate) fn both<'a>(&'a self, other: &'a Self) -> [MutexGuard<'a, AdapterTables>; 2] {
        if std::ptr::from_ref(self) < std::ptr::from_ref(other) {
            return [self.tables(), other.tables()];
        }
        let theirs = other.tables();
        [self.tables(), theirs]
    }
}

impl AdapterTables {
    /// Carries out any request but for `Connect`'s check of the peer. Only additions have `pages`.
    pub fn change(&mut self, owner: u64, request: VerbsRequest, pages: PinnedPages) -> Result<(), VerbsRefusal> {
        let len = pages.len();
        let admit = |is_taken: bool, count: usize, most: usize| match is_taken {
            true => Err(VerbsRefusal::Invalid),
            false if count >= most || self.pinned + len > MOST_PINNED => Err(VerbsRefusal::OverQuota),
            false => Ok(()),
        };
        match request {
            VerbsRequest::AddRegion(terms) => {
                admit(self.regions.contains_key(&(owner, terms.key)), self.regions.len(), MOST_REGIONS)?;
                self.regions.insert((owner, terms.key), MemoryRegion::new(terms, pages).ok_or(VerbsRefusal::Invalid)?);
                self.pinned += len;
            }
            VerbsRequest::AddQueue { queue, entries } => {
                admit(self.queues.contains_key(&(owner, queue)), self.queues.len(), MOST_QUEUES)?;
                let layout = EntryLayout::of_completions(entries).filter(|layout| layout.end() <= len);
                let layout = layout.ok_or(VerbsRefusal::Invalid)?;
                self.queues
                    .insert((owner, queue), CompletionQueue { pages, layout, produced: 0, seen_consumed: None.into() });
                self.pinned += len;
            }
            VerbsRequest::AddPair(terms) => {
                admit(self.pairs.contains_key(&terms.number), self.pairs.len(), MOST_PAIRS)?;
                self.pairs.insert(terms.number, QueuePair::new(owner, terms, pages).ok_or(VerbsRefusal::Invalid)?);
                self.pinned += len;
            }
            VerbsRequest::RemoveRegion { key } => {
                self.pinned -= self.regions.remove(&(owner, key)).map_or(0, |it| it.pages.len());
            }
            VerbsRequest::RemoveQueue { queue } => {
                self.pinned -= self.queues.remove(&(owner, queue)).map_or(0, |it| it.pages.len());
                self.events.remove(&(owner, queue));
            }
            VerbsRequest::RemovePair { number } => {
                self.pair_of(owner, number)?;
                self.pinned -= self.pairs.remove(&number).map_or(0, |it| it.pages.len());
            }
            VerbsRequest::Connect { number, peer, peer_number } => {
                self.pair_of(owner, number)?.peer = Some((peer, peer_number));
            }
            VerbsRequest::Modify { number, attributes } => self.pair_of(owner, number)?.attributes = attributes,
            VerbsRequest::Fail { number } => {
                self.pair_of(owner, number)?;
                self.fail(number);
            }
            VerbsRequest::RemoveAll => {
                let regions = self.regions.extract_if(|key, _| key.0 == owner).map(|(_, it)| it.pages.len());
                let queues = self.queues.extract_if(|key, _| key.0 == owner).map(|(_, it)| it.pages.len());
                let pairs = self.pairs.extract_if(|_, it| it.owner == owner).map(|(_, it)| it.pages.len());
                self.pinned -= regions.chain(queues).chain(pairs).sum::<usize>();
                self.events.retain(|key| key.0 != owner);
            }
        }
        Ok(())
    }

    fn pair_of(&mut self, owner: u64, number: u32) -> Result<&mut QueuePair, VerbsRefusal> {
        self.pairs.get_mut(&number).filter(|pair| pair.owner == owner).ok_or(VerbsRefusal::Invalid)
    }

    pub fn fail(&mut self, number: u32) {
        if self.pairs.get_mut(&number).is_some_and(|pair| !std::mem::replace(&mut pair.has_failed, true)) {
            self.failures.push(number);
        }
    }

    pub fn domain<'a>(&'a self, pair: &QueuePair, memory: &'a GuestMemory) -> ProtectionDomain<'a> {
        ProtectionDomain { regions: &self.regions, memory, owner: pair.owner, number: pair.terms.domain }
    }

    /// Whether a request of that queue could be completed now.
    pub fn can_complete(&self, pair: &QueuePair, memory: &GuestMemory, queue: usize) -> bool {
        self.queues.get(&(pair.owner, pair.terms.completion_queues[queue])).is_some_and(|it| it.has_room(memory))
    }

    /// Ends the first request of one of a pair's queues. An error fails the pair.
    pub fn complete(&mut self, memory: &GuestMemory, queue: usize, ended: EndedRequest) {
        let EndedRequest { entry, is_signaled, is_solicited } = ended;
        let Some(pair) = self.pairs.get_mut(&entry.pair) else { return };
        let has_failed = entry.status != status::SUCCESS;
        if let Some(headers) = pair.headers(memory).filter(|_| has_failed) {
            headers[SENDS].has_failed.store(1, Release);
        }
        // First, so that whoever sees the completion finds room for another request.
        pair.pop(memory, queue);
        let key = (pair.owner, pair.terms.completion_queues[queue]);
        if let Some(completions) = self.queues.get_mut(&key).filter(|_| is_signaled || has_failed)
            && completions.push(memory, entry, is_solicited || has_failed) == Ok(true)
        {
            self.events.insert(key);
        }
        if has_failed {
            self.fail(entry.pair);
        }
    }

    pub fn has_news(&self) -> bool {
        !self.events.is_empty() || !self.failures.is_empty()
    }
}

#[derive(Clone, Copy)]
pub(crate) struct EndedRequest {
    pub entry: WorkCompletion,
    pub is_signaled: bool,
    pub is_solicited: bool,
}
