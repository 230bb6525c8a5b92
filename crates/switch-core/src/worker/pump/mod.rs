//! One batch, from a source to its sinks.

mod direct;
mod remainder;
mod stopwatch;

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use arc_swap::{ArcSwap, Cache};

use super::{Interrupts, WorkerId, cost};
use crate::counters::SourceCounters;
use crate::frame::{Retagger, Retagging, ethernet};
use crate::offload::{Converter, Offload, Offloads, payload_on_wire};
use crate::port::{Access, Delivery, Draining, Receiver, SharedPort};
use crate::{
    Batch, BatchStore, Budget, Direction, DropReason, Forwarder, FrameGroup, MAX_FRAME, Notifications, PortId,
    RouteWatcher, Routes, SharedBytes, Source, Tick,
};
pub(crate) use remainder::Remainder;
use stopwatch::Stopwatch;

/// Every port of a switch, by number.
pub(crate) type Ports = ArcSwap<PortList>;
type PortList = Vec<Option<Arc<SharedPort>>>;

/// A source, with what the core knows about it.
pub(crate) struct Inlet {
    pub port: Arc<SharedPort>,
    pub queue: u16,
    pub source: Box<dyn Source>,
    pub counters: Arc<SourceCounters>,
    pub watcher: Option<Arc<dyn RouteWatcher>>,
    /// For a source that has a reader.
    pub direct: Option<Box<direct::Direct>>,
    /// Delivered before anything more is taken.
    pub rest: Option<Box<Remainder>>,
    /// See [`Routes::follow_ups`].
    pub follow_ups: Vec<Vec<u8>>,
}

/// What came of one batch.
#[derive(Clone, Copy, Default)]
pub(super) struct Moved {
    pub frames: usize,
    pub cost: u64,
    /// The budget ran out before the source did.
    pub has_more: bool,
}

pub(super) struct Pump {
    forward: Box<dyn Forwarder>,
    ports: Cache<Arc<Ports>, Arc<PortList>>,
    store: BatchStore,
    routes: Routes,
    courier: Courier,
    pub stopwatch: Stopwatch,
    pub interrupts: Interrupts,
}

/// The part of a pump that works under a receiver's lock.
struct Courier {
    worker: WorkerId,
    retagger: Option<Box<Retagger>>,
    converter: Converter,
    store: BatchStore,
    queues: Vec<u16>,
    backlogged: Vec<(Arc<SharedPort>, u16)>,
}

impl Pump {
    pub fn new(worker: WorkerId, forward: Box<dyn Forwarder>, ports: Arc<Ports>) -> Self {
        let (converter, store, queues, backlogged) = Default::default();
        Self {
            stopwatch: Stopwatch::new(!forward.serves_one_tenant()),
            forward,
            ports: Cache::new(ports),
            store: BatchStore::default(),
            routes: Routes::default(),
            courier: Courier { worker, retagger: None, converter, store, queues, backlogged },
            interrupts: Interrupts::default(),
        }
    }

    /// Takes one batch, routes it, delivers it and gives it back.
    #[inline]
    pub fn move_batch(&mut self, inlet: &mut Inlet, budget: Budget, now: Tick) -> Moved {
        if inlet.direct.is_some()
            && let Some(moved) = self.move_directly(inlet, budget, now)
        {
            return moved;
        }
        let Inlet { port, source, counters, watcher, rest, follow_ups, .. } = inlet;
        let requests = source.requests();
        let made;
        let batch = self.store.open(budget);
        self.stopwatch.start(port, now);
        let fault = if follow_ups.is_empty() {
            source.take(batch).err()
        } else {
            made = std::mem::take(follow_ups);
            made.iter().for_each(|frame| batch.push(SharedBytes::EMPTY, frame[..].into()));
            None
        };
        if batch.is_empty() {
            self.stopwatch.lap(port, Access::Reading, None, now);
            fault.inspect(|fault| port.fail(fault, &*self.forward));
            return Moved::default();
        }
        let mut moved =
            Moved { frames: batch.len(), cost: cost::of_descriptors(batch.descriptors()), has_more: !batch.has_room() };

        port.show(batch.snapshot(), Direction::In, now);
        let sound = inspect(batch, requests, port.mtu(), &mut self.routes);
        let is_suspect = port.stalls.is_suspect(now);
        if is_suspect {
            self.stopwatch.lap(port, Access::Reading, None, now);
        }
        self.forward.route(port.id, batch.group(sound), now, &mut self.routes);
        moved.cost += self.routes.cost;
        if is_suspect {
            // Deciding may have waited for a lock.
            self.stopwatch.restart(now);
        }
        if !self.routes.follow_ups.is_empty() {
            (*follow_ups, moved.has_more) = (std::mem::take(&mut self.routes.follow_ups), true);
        }
        batch.note_routes(&self.routes);
        // Only now, or the frames before the fault would teach the port's addresses again.
        fault.inspect(|fault| port.fail(fault, &*self.forward));

        // Before delivery, so that whoever has seen a frame finds it counted.
        counters.frames.add(moved.frames as u64);
        counters.bytes.add(batch.bytes() as u64);
        if let Some(drops) = self.routes.drops() {
            counters.add_drops(drops);
        }
        port.limiter.charge(moved.frames, batch.bytes(), now);

        let ports = self.ports.load();
        for &(id, set) in &self.routes.withheld {
            let blocked = ports.get(id.index()).into_iter().flatten();
            blocked.for_each(|to| to.receiver().refuse(set.count_ones() as usize, DropReason::Loop));
        }
        let destinations = || self.routes.iter().map(|(id, set)| (ports.get(id.index()).and_then(Option::as_ref), set));
        // A cached route would take frames past a capture.
        let is_tapped = || port.is_tapped() || destinations().any(|(to, _)| to.is_some_and(|to| to.is_tapped()));
        if let Some(watcher) = watcher.as_ref().filter(|_| !is_tapped()) {
            watcher.routed(batch.group(sound), &self.routes, now);
        }
        let mut served = 0;
        for (to, set) in destinations() {
            let Some(to) = to else {
                counters.add_drop(DropReason::NoDestination, set.count_ones() as usize);
                continue;
            };
            if moved.cost > cost::LONGEST_BATCH || is_suspect || to.stalls.is_suspect(now) {
                let receivers = destinations().filter_map(|(to, set)| Some((to?, set))).skip(served);
                (*rest, moved.has_more) = (Some(Remainder::new(batch, &self.routes, receivers)), true);
                break;
            }
            let how = self.routes.retagging(to.id);
            moved.cost += self.courier.deliver(port.id, to, batch.group(set), how, &*self.forward, now);
            self.stopwatch.lap(to, Access::Writing, Some(port), now);
            moved.cost += if served == 0 { 0 } else { cost::RECEIVER };
            served += 1;
        }
        if served == 0 || rest.is_some() {
            self.stopwatch.lap(port, Access::Reading, None, now);
        }
        source.give_back();

        // Orders the stores that published the batch before the loads of the guests' interrupt
        // wishes. Pairs with a driver's fence between asking for an interrupt and looking again.
        fence(Ordering::SeqCst);
        destinations().filter_map(|(to, _)| to).take(served).for_each(|to| to.receiver().notify(&mut self.interrupts));
        counters.interrupts.add(self.interrupts.count_added(|interrupts| source.notify(interrupts)));
        self.interrupts.ring();

        self.routes.clear();
        counters.batches.add(1);
        counters.times_full.add(moved.has_more.into());
        counters.cost.add(moved.cost);
        moved
    }

    /// Moves one batch from a backlog to its sink.
    pub fn drain(&mut self, port: &Arc<SharedPort>, queue: u16, grant: u64, now: Tick) -> Draining {
        self.stopwatch.start(port, now);
        let state = self.courier.visit(port.id, port, &*self.forward, now, |receiver, _, delivery| {
            let Some(lane) = receiver.lane(queue).filter(|lane| lane.drainer == Some(delivery.worker)) else {
                return Draining::Done;
            };
            if !port.may_receive(now) {
                lane.discard_backlog();
            }
            let state = lane.drain(grant, delivery);
            // As in `move_batch`.
            fence(Ordering::SeqCst);
            receiver.notify(&mut self.interrupts);
            state
        });
        self.stopwatch.lap(port, Access::Writing, None, now);
        self.interrupts.ring();
        state
    }

    /// The backlogs that became this worker's since the last call.
    #[inline]
    pub fn new_backlog(&mut self) -> Option<(Arc<SharedPort>, u16)> {
        self.courier.backlogged.pop()
    }

    /// Gives a queue that is on its way in or out the interrupt that it is owed.
    pub fn notify(&mut self, queue: &mut dyn Notifications) {
        fence(Ordering::SeqCst);
        queue.notify(&mut self.interrupts);
        self.interrupts.ring();
    }

    pub fn forward(&self) -> &dyn Forwarder {
        &*self.forward
    }
}

impl Courier {
    /// Returns the work done.
    #[inline(always)]
    fn deliver(
        &mut self,
        sender: PortId,
        to: &Arc<SharedPort>,
        frames: FrameGroup<'_>,
        retagging: Option<Retagging<'_>>,
        forward: &dyn Forwarder,
        now: Tick,
    ) -> u64 {
        let Some(how) = retagging else { return self.hand_over(sender, to, frames, forward, now) };
        let mut retagger = self.retagger.take().unwrap_or_default();
        let retagged = retagger.apply(frames, how);
        if retagged.len() < frames.len() {
            to.receiver().refuse(frames.len() - retagged.len(), DropReason::WrongVlan);
        }
        let cost = self.hand_over(sender, to, retagged, forward, now);
        self.retagger = Some(retagger);
        cost
    }

    #[inline]
    fn hand_over(
        &mut self,
        sender: PortId,
        to: &Arc<SharedPort>,
        frames: FrameGroup<'_>,
        forward: &dyn Forwarder,
        now: Tick,
    ) -> u64 {
        to.show(frames, Direction::Out, now);
        self.visit(sender, to, forward, now, |receiver, converter, delivery| {
            match to.may_receive(now) {
                true => receiver.deliver(frames, to.mtu(), converter, delivery),
                false => receiver.refuse(frames.len(), DropReason::ReceiverStopped),
            }
            delivery.cost
        })
    }

    #[inline]
    fn visit<R>(
        &mut self,
        sender: PortId,
        port: &Arc<SharedPort>,
        forward: &dyn Forwarder,
        now: Tick,
        work: impl FnOnce(&mut Receiver, &mut Converter, &mut Delivery<'_>) -> R,
    ) -> R {
        let (worker, store, backlogged) = (self.worker, &mut self.store, &mut self.queues);
        let mut delivery = Delivery { worker, sender, now, store, backlogged, cost: 0, fault: None };
        let mut receiver = port.receiver();
        let result = work(&mut receiver, &mut self.converter, &mut delivery);
        if let Some(fault) = delivery.fault {
            // Still under the lock, or the fault could land on the sink's successor.
            port.fail(&fault, forward);
        }
        drop(receiver);
        while let Some(queue) = self.queues.pop() {
            self.backlogged.push((port.clone(), queue));
        }
        result
    }
}

/// Drops the frames that no port may send, and returns the set of the others.
#[inline]
fn inspect(batch: &mut Batch<'_>, requests: Offloads, mtu: usize, routes: &mut Routes) -> u64 {
    let (shortest, longest) = batch.length_range();
    let lengths_are_fine = shortest >= ethernet::HEADER && longest <= mtu + ethernet::HEADER;
    let (mut sound, mut doubtful) = (batch.all(), if lengths_are_fine { batch.offloaded() } else { batch.all() });
    while doubtful != 0 {
        let index = doubtful.trailing_zeros() as usize;
        doubtful &= doubtful - 1;
        routes.cost += cost::INSPECTION;
        if let Err(reason) = inspect_frame(batch, index, requests, mtu) {
            routes.discard(1 << index, reason);
            sound &= !(1 << index);
        }
    }
    sound
}

#[inline(never)]
fn inspect_frame(batch: &mut Batch<'_>, index: usize, requests: Offloads, mtu: usize) -> Result<(), DropReason> {
    let frame = batch.frame(index);
    if frame.len() < ethernet::HEADER {
        return Err(DropReason::Runt);
    }
    if frame.len() > MAX_FRAME {
        return Err(DropReason::Oversize);
    }
    if frame.offload().is_requested() {
        let checked = Offload::checked(frame).filter(|offload| requests.contains(offload.needs()));
        batch.set_offload(index, checked.ok_or(DropReason::BadOffload)?);
    }
    if payload_on_wire(batch.frame(index)) > mtu { Err(DropReason::Oversize) } else { Ok(()) }
}
