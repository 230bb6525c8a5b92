//! One batch, from a source to its sinks.

use std::sync::Arc;

use arc_swap::Cache;

use super::egress::Egress;
use super::input_queue::{BatchOutcome, SendingQueue};
use super::remainder::Remainder;
use super::stall_detector::StallDetector;
use crate::id::PortMap;
use crate::offload::{Offloads, has_plain_checksum, validate_frame};
use crate::packet::ethernet;
use crate::port::{MemoryAccess, PortTable, SharedPort};
use crate::{
    Batch, BatchStore, Budget, DropReason, Fault, Forwarder, FrameGroup, FrameSet, Notifier, Routes, Source, Tick,
    WorkerId, cost,
};

/// A backlog that holds this much has no room for another batch.
const FULL_BACKLOG: usize = 896 << 10;

/// A worker's tools for moving frames.
pub(crate) struct Datapath {
    pub forwarder: Box<dyn Forwarder>,
    pub(super) ports: Cache<Arc<PortTable>, Arc<PortMap<SharedPort>>>,
    routes: Routes,
    pub egress: Egress,
    pub stalls: StallDetector,
    pub notifier: Notifier,
}

impl Datapath {
    pub fn new(worker: WorkerId, forwarder: Box<dyn Forwarder>, ports: Arc<PortTable>) -> Self {
        Self {
            stalls: StallDetector::new(!forwarder.serves_one_tenant()),
            egress: Egress::new(worker, forwarder.fork()),
            forwarder,
            ports: Cache::new(ports),
            routes: Routes::default(),
            notifier: Notifier::default(),
        }
    }

    #[inline(always)]
    pub(super) fn move_batch(
        &mut self,
        source: &mut dyn Source,
        sender: &mut SendingQueue,
        store: &mut BatchStore,
        budget: Budget,
        now: Tick,
    ) -> BatchOutcome {
        let allowed = source.requests();
        let batch = store.open(budget);
        self.stalls.start(&sender.port, now);
        let fault = source.take(batch).err();
        if batch.is_empty() {
            self.stalls.lap(&sender.port, MemoryAccess::Reading, None, now);
            self.stop_at(fault, sender);
            return BatchOutcome::default();
        }

        let valid = self.validate(batch, allowed, sender.port.mtu());
        let frames = sender.port.ingress(batch.group(valid), &mut self.routes.cost, now);
        self.route(frames, sender, now);
        if sender.port.stages.further_receivers.are_in_use() {
            self.add_further_receivers(valid, &sender.port);
        }
        // Only now, or the frames before the fault would teach the port's addresses again.
        self.stop_at(fault, sender);
        batch.seal(self.routes.iter().map(|(_, frames)| frames));
        sender.count_taken(batch.len(), batch.bytes(), now);

        let (outcome, receivers) = self.deliver(batch, sender, now);
        source.give_back();
        self.notify(receivers, source, sender);
        self.routes.clear();
        sender.count_batch(outcome)
    }

    #[inline(always)]
    fn stop_at(&self, fault: Option<Fault>, sender: &SendingQueue) {
        if let Some(fault) = fault {
            sender.port.fail(&fault, &*self.forwarder);
        }
    }

    /// Takes the snapshot, drops the frames that no port may send, and returns the others.
    #[inline(always)]
    fn validate(&mut self, batch: &mut Batch<'_>, allowed: Offloads, mtu: usize) -> FrameSet {
        let mut valid = batch.snapshot().set();
        let (shortest, longest) = batch.length_range();
        let lengths_are_fine = shortest >= ethernet::HEADER && longest <= mtu + ethernet::HEADER;
        let mut doubtful = if lengths_are_fine { batch.offloaded() } else { valid };
        if lengths_are_fine && allowed.contains(Offloads::CHECKSUM) {
            doubtful = batch.group(doubtful).select(|frame| !has_plain_checksum(frame)).set();
        }
        for index in doubtful.indices() {
            self.routes.cost += cost::INSPECTION;
            if let Err(reason) = validate_frame(batch, index, allowed, mtu) {
                self.routes.discard(FrameSet::of(index), reason);
                valid -= FrameSet::of(index);
            }
        }
        valid
    }

    /// Decides where the frames go, and counts those that go nowhere.
    #[inline(always)]
    fn route(&mut self, frames: FrameGroup<'_>, sender: &mut SendingQueue, now: Tick) {
        let port = &*sender.port;
        let is_suspect = port.stalls.is_suspect(now);
        if is_suspect {
            self.stalls.lap(port, MemoryAccess::Reading, None, now);
        }
        self.forwarder.route(port.id, frames, now, &mut self.routes);
        if is_suspect {
            // Deciding may have waited for a lock.
            self.stalls.restart(now);
        }
        port.routed(frames, &mut self.routes, now);

        if !self.routes.follow_ups.is_empty() {
            sender.follow_ups = std::mem::take(&mut self.routes.follow_ups);
        }
        if let Some(drops) = self.routes.drops() {
            sender.counters.add_drops(drops);
        }
        for &(to, frames, reason) in &self.routes.withheld {
            if let Some(to) = self.ports.load().get(to) {
                to.receiver().refuse(frames.count(), reason);
            }
        }
        if let Some(cache) = &sender.route_cache {
            let ports = self.ports.load();
            let mut ends = self.routes.iter().filter_map(|(to, _)| ports.get(to)).chain([&sender.port]);
            if !ends.any(|end| end.needs_every_frame()) {
                cache.routed(frames, &self.routes, now);
            }
        }
    }

    /// Call before the batch is sealed, so that no sink takes a frame's memory. They are served after the others.
    #[inline(never)]
    fn add_further_receivers(&mut self, sent: FrameSet, sender: &SharedPort) {
        let ports = self.ports.load();
        let routed = self.routes.iter().count();
        sender.stages.further_receivers.visit(|further| self.routes.send(sent, further));
        for place in 0..routed {
            if let Some(to) = self.routes.destination(place).and_then(|to| ports.get(to)) {
                to.stages.further_receivers.visit(|further| self.routes.send_like(to.id, further));
            }
        }
        // One that is far behind must cost the sender no conversion or copy.
        self.routes.retain_from(routed, |further, frames| {
            let Some(mut receiver) = ports.get(further).map(|port| port.receiver()) else { return false };
            let has_room = receiver.backlog_bytes() < FULL_BACKLOG;
            if !has_room {
                receiver.refuse(frames.count(), DropReason::BacklogFull);
            }
            has_room
        });
    }

    /// Serves receivers while the turn lasts, and leaves the others a remainder. Also returns how many it served.
    #[inline(always)]
    fn deliver(&mut self, batch: &Batch<'_>, sender: &mut SendingQueue, now: Tick) -> (BatchOutcome, usize) {
        let port = &*sender.port;
        let ports = self.ports.load();
        let mut spent = self.routes.cost + cost::of_descriptors(batch.descriptors());
        let mut served = 0;
        for (to, frames) in self.routes.iter() {
            let Some(to) = ports.get(to) else {
                sender.counters.add_drop(DropReason::NoDestination, frames.count());
                continue;
            };
            if spent > cost::LONGEST_BATCH || port.stalls.is_suspect(now) || to.stalls.is_suspect(now) {
                let receivers = self.routes.iter().filter_map(|(to, frames)| Some((ports.get(to)?, frames)));
                sender.remainder = Some(Remainder::new(batch, &self.routes, receivers.skip(served)));
                break;
            }
            let retagging = self.routes.retagging(to.id);
            spent += self.egress.deliver(port.id, to, batch.group(frames), retagging, now);
            self.stalls.lap(to, MemoryAccess::Writing, Some(port), now);
            spent += if served == 0 { 0 } else { cost::RECEIVER };
            served += 1;
        }
        if served == 0 || sender.remainder.is_some() {
            self.stalls.lap(port, MemoryAccess::Reading, None, now);
        }
        (BatchOutcome { frames: batch.len(), cost: spent, has_more: !batch.has_room() || sender.is_behind() }, served)
    }

    /// Interrupts the sender and this many of its receivers, as far as they want it.
    #[inline(always)]
    fn notify(&mut self, receivers: usize, source: &mut dyn Source, sender: &SendingQueue) {
        let interrupts = self.notifier.after_fence();
        let ports = self.ports.load();
        for to in self.routes.iter().filter_map(|(to, _)| ports.get(to)).take(receivers) {
            to.receiver().notify(interrupts);
        }
        sender.counters.interrupts.add(interrupts.count_added(|interrupts| source.notify(interrupts)));
        self.notifier.signal();
    }
}
