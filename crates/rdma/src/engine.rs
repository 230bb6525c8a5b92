//! One guest's queue pairs, as its port's task polls them.

use std::collections::{BTreeSet, VecDeque};
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Release, SeqCst};
use std::time::Duration;

use foldhash::HashMap;
use vuswitch_core::{Budget, TaskProgress, Tick};
use vuswitch_guest_abi::verbs::{VerbsRefusal, VerbsRequest, WorkCompletion, opcode, send_flag, status};
use vuswitch_virtqueue::{GuestMemory, PinnedPages};

use crate::adapter::{Adapter, AdapterTables, EndedRequest};
use crate::queues::{PostedRequest, RECEIVES, SENDS};
use crate::transfer::{ResponderEnd, TransferEnd, TransferSide, advance};

/// Beyond so many pairs, one that has been idle for `IDLE_LOOKS` waits for its doorbell although the worker polls on.
const ALWAYS_POLLED: usize = 16;
const IDLE_LOOKS: u32 = 64;
const LOOKS_OF_A_TURN: usize = 64;

/// The adapter at an address, if this guest may reach it.
pub type Siblings<'a> = &'a dyn Fn(Ipv4Addr) -> Option<Arc<Adapter>>;

pub struct Engine {
    pub(crate) adapter: Arc<Adapter>,
    polled: VecDeque<u32>,
    /// For each of those, how often it has been looked at in vain.
    idle_looks: HashMap<u32, u32>,
    /// When blocked pairs are tried again.
    retries: BTreeSet<(Tick, u32)>,
    retry_times: HashMap<u32, Tick>,
}

/// What one look at a pair needs.
struct PairTurn<'a> {
    number: u32,
    memory: &'a GuestMemory,
    budget: Budget,
    now: Tick,
    done: &'a mut TaskProgress,
}

impl Engine {
    pub fn new(adapter: Arc<Adapter>) -> Self {
        let (idle_looks, retry_times) = Default::default();
        Self { adapter, polled: VecDeque::new(), idle_looks, retries: BTreeSet::new(), retry_times }
    }

    /// Carries out a request of the guest's agent.
    pub fn obey(
        &mut self,
        owner: u64,
        request: VerbsRequest,
        pages: PinnedPages,
        siblings: Siblings<'_>,
    ) -> Result<(), VerbsRefusal> {
        if let VerbsRequest::Connect { peer, peer_number, .. } = request {
            let peer = self.sibling(peer, siblings).ok_or(VerbsRefusal::NoSibling)?;
            peer.tables().pairs.get(&peer_number).ok_or(VerbsRefusal::NoPeer)?;
        }
        self.adapter.tables().change(owner, request, pages)?;
        if let VerbsRequest::Connect { number, .. } = request {
            self.ring(number);
        }
        Ok(())
    }

    fn sibling(&self, address: Ipv4Addr, siblings: Siblings<'_>) -> Option<Arc<Adapter>> {
        siblings(address).filter(|other| !Arc::ptr_eq(other, &self.adapter))
    }

    /// Returns once nothing touches any of the guest's regions and queues.
    pub fn clear(&mut self) {
        *self.adapter.tables() = AdapterTables::default();
        *self = Self::new(self.adapter.clone());
    }

    /// Has a pair polled.
    pub fn ring(&mut self, number: u32) {
        let is_connected = self.adapter.tables().pairs.get(&number).is_some_and(|pair| pair.peer.is_some());
        if is_connected && self.idle_looks.insert(number, 0).is_none() {
            self.polled.push_back(number);
        }
    }

    pub fn is_polling(&self) -> bool {
        !self.polled.is_empty()
    }

    /// When it must next run, even if nothing rings.
    pub fn deadline(&self) -> Option<Tick> {
        self.retries.first().map(|&(time, _)| time)
    }

    /// The owner and the number of a completion queue that has an event.
    pub fn next_event(&mut self) -> Option<(u64, u32)> {
        self.adapter.tables().events.pop_first()
    }

    /// If it `is_parking`, pairs that have nothing to do wait for their doorbells from now on.
    pub fn run(
        &mut self,
        siblings: Siblings<'_>,
        is_parking: bool,
        budget: Budget,
        now: Tick,
        done: &mut TaskProgress,
    ) {
        let failures = std::mem::take(&mut self.adapter.tables().failures);
        failures.into_iter().for_each(|number| self.ring(number));
        while let Some(&(_, number)) = self.retries.first().filter(|&&(time, _)| time <= now) {
            self.retries.pop_first();
            self.retry_times.remove(&number);
            self.ring(number);
        }
        self.adapter.memory.clone().with(|memory| {
            for _ in 0..self.polled.len().min(LOOKS_OF_A_TURN) {
                let Some(number) = self.polled.pop_front_if(|_| done.room(budget) > 0) else { break };
                self.poll(PairTurn { number, memory, budget, now, done }, siblings, is_parking);
            }
        });
    }

    fn poll(&mut self, mut turn: PairTurn<'_>, siblings: Siblings<'_>, is_parking: bool) {
        let number = turn.number;
        let idle_looks = self.idle_looks.remove(&number).unwrap_or(0);
        let parks = is_parking || self.polled.len() >= ALWAYS_POLLED && idle_looks >= IDLE_LOOKS;
        let before = turn.done.steps;
        let Some(is_waiting) = self.serve(&mut turn, siblings, parks) else { return };
        let has_moved = turn.done.steps != before;
        if has_moved || !parks {
            self.idle_looks.insert(number, if has_moved { 0 } else { idle_looks.saturating_add(1) });
            self.polled.push_back(number);
        } else if let Some(since) = is_waiting.filter(|_| !self.retry_times.contains_key(&number)) {
            let time = turn.now + ((turn.now - since) / 4).clamp(Duration::from_micros(100), Duration::from_millis(20));
            self.retries.insert((time, number));
            self.retry_times.insert(number, time);
        }
    }

    /// `None`: the pair is gone. Otherwise says since when it has had requests that cannot go on.
    fn serve(&self, turn: &mut PairTurn<'_>, siblings: Siblings<'_>, parks: bool) -> Option<Option<Tick>> {
        let mut tables = self.adapter.tables();
        let pair = tables.pairs.get(&turn.number)?;
        let headers = pair.headers(turn.memory)?;
        if parks {
            // SeqCst: the look below pairs with the guest's look at this, after it has posted.
            headers[SENDS].armed.store(1, SeqCst);
            headers[RECEIVES].armed.store(pair.has_failed.into(), SeqCst);
        }
        if pair.has_failed {
            headers[SENDS].has_failed.store(1, Release);
            flush(&mut tables, turn);
        } else if pair.has_entry(turn.memory, SENDS) {
            let peer = self.sibling(pair.peer?.0, siblings);
            drop(tables);
            if peer.and_then(|peer| peer.memory.with(|memory| self.send_to(&peer, memory, turn))).is_none() {
                while send(self.adapter.address, &mut self.adapter.tables(), None, turn).is_some() {}
            }
            tables = self.adapter.tables();
        }
        let pair = tables.pairs.get_mut(&turn.number)?;
        let is_waiting = pair.has_entry(turn.memory, SENDS) || pair.has_failed && pair.has_entry(turn.memory, RECEIVES);
        Some(is_waiting.then(|| pair.blocked.get_or_insert((status::SUCCESS, turn.now)).1))
    }

    fn send_to(&self, peer: &Adapter, memory: &GuestMemory, turn: &mut PairTurn<'_>) {
        let [mut ours, mut theirs] = self.adapter.both(peer);
        while send(self.adapter.address, &mut ours, Some((peer.address, &mut theirs, memory)), turn).is_some() {}
        if theirs.has_news() {
            (peer.wake)();
        }
    }
}

/// Works on a pair's first request. `None`: no other can follow in this turn.
fn send(
    address: Ipv4Addr,
    tables: &mut AdapterTables,
    peer: Option<(Ipv4Addr, &mut AdapterTables, &GuestMemory)>,
    turn: &mut PairTurn<'_>,
) -> Option<()> {
    let PairTurn { number, memory, now, .. } = *turn;
    let limit = Some(turn.done.room(turn.budget)).filter(|&room| room > 0)?;
    let pair = tables.pairs.get(&number).filter(|pair| !pair.has_failed && tables.can_complete(pair, memory, SENDS))?;
    let posted = pair.first(memory, SENDS)?;
    let responder = peer.as_ref().map(|(address, tables, memory)| TransferSide { address: *address, tables, memory });
    let end = advance(TransferSide { address, tables, memory }, pair, &posted, responder, limit);

    let pair = tables.pairs.get_mut(&number)?;
    let (moved, ended) = match end {
        TransferEnd::Blocked(status, patience) => {
            let since = pair.blocked.filter(|&(cause, _)| cause == status).map_or(now, |(_, since)| since);
            pair.blocked = Some((status, since));
            patience.filter(|&patience| now - since >= patience)?;
            (0, Some((status, 0, ResponderEnd::Unaffected)))
        }
        TransferEnd::Partial(moved) => (moved, None),
        TransferEnd::Ended { status, len, responder } => (0, Some((status, len, responder))),
    };
    pair.blocked = None;
    let before = std::mem::replace(&mut pair.moved[0], moved);
    let (_, peer_number) = pair.peer?;
    let mut peer = peer.filter(|(_, tables, _)| {
        tables.pairs.get(&peer_number).is_some_and(|other| other.peer == Some((address, number)))
    });
    if let Some(other) = peer.as_mut().and_then(|(_, tables, _)| tables.pairs.get_mut(&peer_number)) {
        other.moved[1] = moved;
    }
    let Some((status, len, responder)) = ended else {
        turn.done.take(limit);
        return None;
    };
    turn.done.take(len.saturating_sub(before));
    match (responder, peer) {
        (ResponderEnd::Received(ended), Some((_, tables, memory))) => tables.complete(memory, RECEIVES, ended),
        (ResponderEnd::Failed, Some((_, tables, _))) => tables.fail(peer_number),
        _ => {}
    }
    tables.complete(memory, SENDS, ended_request(number, &posted, SENDS, status, len));
    Some(())
}

/// Ends the requests of a pair that has failed.
fn flush(tables: &mut AdapterTables, turn: &mut PairTurn<'_>) {
    for queue in [SENDS, RECEIVES] {
        while turn.done.room(turn.budget) > 0
            && let Some(pair) = tables.pairs.get(&turn.number).filter(|it| tables.can_complete(it, turn.memory, queue))
            && let Some(posted) = pair.first(turn.memory, queue)
        {
            tables.complete(turn.memory, queue, ended_request(turn.number, &posted, queue, status::FLUSHED, 0));
            turn.done.step(0);
        }
    }
}

fn ended_request(pair: u32, posted: &PostedRequest, queue: usize, status: u8, len: usize) -> EndedRequest {
    let request = posted.request;
    let opcode = if queue == SENDS { opcode::completed(request.opcode) } else { opcode::RECEIVED };
    let entry = WorkCompletion { id: request.id, len: len as u32, pair, status, opcode, ..WorkCompletion::default() };
    EndedRequest { entry, is_signaled: request.flags & send_flag::SIGNALED != 0, is_solicited: false }
}
