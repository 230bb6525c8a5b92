//! One receiver's part of a batch.

use std::sync::Arc;

use crate::frame::{Retagger, Retagging};
use crate::offload::Converter;
use crate::port::{DeliveryContext, PortReceiver, SharedPort};
use crate::{BatchStore, DropReason, Forwarder, FrameGroup, PortId, Tick, WorkerId};

/// A worker's scratch space for deliveries.
pub(crate) struct Egress {
    pub(super) worker: WorkerId,
    /// To be told of faults.
    forwarder: Box<dyn Forwarder>,
    retagger: Option<Box<Retagger>>,
    pub(super) converter: Converter,
    /// For the frames that leave a delay line.
    pub(super) released: Option<BatchStore>,
    store: BatchStore,
    backlogged: Vec<u16>,
    /// The queues whose backlogs have become this worker's to drain.
    pub new_backlogs: Vec<(Arc<SharedPort>, u16)>,
    /// The same for ports' delay lines.
    pub new_delay_lines: Vec<Arc<SharedPort>>,
}

impl Egress {
    pub fn new(worker: WorkerId, forwarder: Box<dyn Forwarder>) -> Self {
        Self {
            worker,
            forwarder,
            retagger: None,
            converter: Converter::default(),
            released: None,
            store: BatchStore::default(),
            backlogged: Vec::new(),
            new_backlogs: Vec::new(),
            new_delay_lines: Vec::new(),
        }
    }

    /// Returns the work done.
    #[inline(always)]
    pub(super) fn deliver(
        &mut self,
        sender: PortId,
        to: &Arc<SharedPort>,
        frames: FrameGroup<'_>,
        retagging: Option<Retagging<'_>>,
        now: Tick,
    ) -> u64 {
        let Some(how) = retagging else { return self.deliver_unchanged(sender, to, frames, now) };
        let mut retagger = self.retagger.take().unwrap_or_default();
        let retagged = retagger.apply(frames, how);
        if retagged.len() < frames.len() {
            to.receiver().refuse(frames.len() - retagged.len(), DropReason::WrongVlan);
        }
        let cost = self.deliver_unchanged(sender, to, retagged, now);
        self.retagger = Some(retagger);
        cost
    }

    #[inline]
    fn deliver_unchanged(&mut self, sender: PortId, to: &Arc<SharedPort>, frames: FrameGroup<'_>, now: Tick) -> u64 {
        if to.is_paced() {
            return self.deliver_paced(sender, to, frames, now);
        }
        let mut cost = 0;
        let frames = to.egress(frames, &mut cost, now);
        cost + self.hand_over(sender, to, frames, now)
    }

    /// Gives the receiver frames that its stages are done with, and returns the work done.
    #[inline(always)]
    pub(super) fn hand_over(&mut self, sender: PortId, to: &Arc<SharedPort>, frames: FrameGroup<'_>, now: Tick) -> u64 {
        self.with_receiver(sender, to, now, |receiver, converter, delivery| {
            match to.may_receive(now) {
                true => receiver.deliver(frames, to.mtu(), converter, delivery),
                false => receiver.refuse(frames.len(), DropReason::ReceiverStopped),
            }
            delivery.cost
        })
    }

    /// Does `work` under the receiver's lock, and sees to the fault or the backlogs that it leaves.
    #[inline]
    pub(super) fn with_receiver<R>(
        &mut self,
        sender: PortId,
        port: &Arc<SharedPort>,
        now: Tick,
        work: impl FnOnce(&mut PortReceiver, &mut Converter, &mut DeliveryContext<'_>) -> R,
    ) -> R {
        let Self { worker, store, backlogged, .. } = self;
        let mut delivery = DeliveryContext { worker: *worker, sender, now, store, backlogged, cost: 0, fault: None };
        let mut receiver = port.receiver();
        let result = work(&mut receiver, &mut self.converter, &mut delivery);
        if let Some(fault) = delivery.fault {
            // Still under the lock, or the fault could land on the sink's successor.
            port.fail(&fault, &*self.forwarder);
        }
        drop(receiver);
        while let Some(queue) = self.backlogged.pop() {
            self.new_backlogs.push((port.clone(), queue));
        }
        result
    }
}
