//! A port's receiving side. One lock covers all its queues, so that flows and their backlogs change
//! queue in one step.

use std::sync::Arc;

use super::output_queue::{DeliveryContext, OutputQueue};
use super::pool::BacklogShare;
use super::steering::Steering;
use crate::offload::{Converter, Offload, payload_on_wire};
use crate::packet::ethernet;
use crate::{
    BatchStore, Budget, DropReason, FrameGroup, Interrupts, PortId, PortReport, Sink, Tick, Traffic, WorkerId,
};

pub(crate) struct PortReceiver {
    port: PortId,
    outputs: Vec<OutputQueue>,
    steering: Steering,
    /// What no present queue accounts for.
    other: Traffic,
    share: Arc<BacklogShare>,
    /// A backlog has frames from the port's stages, and may have no drainer yet.
    pub has_stage_frames: bool,
}

impl PortReceiver {
    pub fn new(port: PortId, share: Arc<BacklogShare>) -> Self {
        Self {
            port,
            outputs: Vec::new(),
            steering: Steering::new(std::iter::empty()),
            other: Traffic::default(),
            share,
            has_stage_frames: false,
        }
    }

    pub fn set_share(&mut self, share: Arc<BacklogShare>) {
        self.outputs.iter_mut().for_each(|output| output.backlog.set_share(share.clone()));
        self.share = share;
    }

    /// Delivers, holds or counts every frame.
    #[inline]
    pub fn deliver(
        &mut self,
        all: FrameGroup<'_>,
        mtu: usize,
        converter: &mut Converter,
        delivery: &mut DeliveryContext<'_>,
    ) {
        if self.has_stage_frames {
            self.find_drainers(delivery);
        }
        let mut frames = all;
        if frames.batch().length_range().1 > mtu + ethernet::HEADER {
            frames = frames.select(|frame| payload_on_wire(frame) <= mtu);
            self.refuse(all.len() - frames.len(), DropReason::OverMtu);
        }
        match self.outputs.len() {
            0 => self.refuse(frames.len(), DropReason::ReceiverStopped),
            1 => convert_for(&mut self.outputs[0], frames, 0, converter, delivery),
            _ => self.spread(frames, converter, delivery),
        }
    }

    #[inline(never)]
    fn spread(&mut self, frames: FrameGroup<'_>, converter: &mut Converter, delivery: &mut DeliveryContext<'_>) {
        let mut has_new_queue = false;
        for output in self.outputs.iter_mut().filter(|output| !output.is_in_use && output.sink.has_room()) {
            output.is_in_use = true;
            has_new_queue = true;
        }
        if has_new_queue {
            self.steer_anew(None);
            self.find_drainers(delivery);
        }
        let held = self.backlog_bytes();
        for (index, share) in self.steering.split(frames) {
            let output = &mut self.outputs[index];
            convert_for(output, share, held - output.backlog.bytes(), converter, delivery);
        }
    }

    #[cold]
    fn find_drainers(&mut self, delivery: &mut DeliveryContext<'_>) {
        self.has_stage_frames = false;
        for output in &mut self.outputs {
            output.find_drainer(delivery);
        }
    }

    /// Puts frames from the port's own stages in its backlog. The next delivery finds that a drainer.
    #[cold]
    pub fn hold_stage_frames(&mut self, port: PortId, frames: &[Vec<u8>], now: Tick) {
        if !self.has_queues() {
            return self.refuse(frames.len(), DropReason::ReceiverStopped);
        }
        let mut store = BatchStore::default();
        for frame in frames {
            self.hold_copy(&mut store, (port, Offload::NONE, frame), now);
        }
        self.has_stage_frames = true;
    }

    /// Adds a frame, given with its sender, to the backlog of its flow's queue.
    fn hold_copy(&mut self, store: &mut BatchStore, (sender, offload, frame): (PortId, Offload, &[u8]), now: Tick) {
        let batch = store.open(Budget::FULL);
        batch.push_pieces(offload, [frame.into()]);
        for (index, frame) in self.steering.split(batch.snapshot()) {
            let output = &mut self.outputs[index];
            output.sink.count_drops(DropReason::BacklogFull, output.backlog.hold(sender, frame, 0, now));
        }
    }

    #[inline]
    pub fn refuse(&mut self, frames: usize, reason: DropReason) {
        if frames != 0 {
            self.other.drops.add(reason, frames as u64);
        }
    }

    #[inline]
    pub fn notify(&mut self, interrupts: &mut Interrupts) {
        self.outputs.iter_mut().for_each(|output| output.sink.notify((self.port, output.queue), interrupts));
    }

    pub fn output(&mut self, queue: u16) -> Option<&mut OutputQueue> {
        self.outputs.iter_mut().find(|output| output.queue == queue)
    }

    /// The queue that the next frame goes to, whatever its flow, if no frame waits for it.
    pub fn only_clear_output(&mut self) -> Option<&mut OutputQueue> {
        match &mut self.outputs[..] {
            [output] if output.backlog.is_empty() => Some(output),
            _ => None,
        }
    }

    pub fn visit_backlogs(&self, mut visit: impl FnMut(u16, Offload, &[u8])) {
        for output in &self.outputs {
            output.backlog.iter().for_each(|(_, offload, frame)| visit(output.queue, offload, frame));
        }
    }

    pub fn backlog_bytes(&self) -> usize {
        self.outputs.iter().map(|output| output.backlog.bytes()).sum()
    }

    pub fn has_queues(&self) -> bool {
        !self.outputs.is_empty()
    }

    /// Adds a queue, or resumes a paused one.
    pub fn start(&mut self, queue: u16, sink: Box<dyn Sink>) {
        if self.output(queue).is_none() {
            self.outputs.push(OutputQueue::new(self.port, queue, self.share.clone()));
            self.steer_anew(None);
        }
        if let Some(output) = self.output(queue) {
            output.sink.replace_sink(Some(sink));
        }
    }

    /// Removes a queue. Its backlog goes to the queues that remain.
    pub fn remove(&mut self, queue: u16) {
        if let Some(index) = self.outputs.iter().position(|output| output.queue == queue) {
            let leaving = self.outputs.remove(index);
            self.other.add(&leaving.sink.report.traffic);
            self.steer_anew(Some(leaving));
        }
    }

    /// Moves waiting frames to the queue that their flow now belongs to, so that newer frames of the
    /// flow cannot overtake them.
    fn steer_anew(&mut self, leaving: Option<OutputQueue>) {
        self.steering = Steering::new(self.outputs.iter().map(|output| output.is_in_use.then_some(output.queue)));
        let emptied = self.outputs.iter_mut().map(|output| output.backlog.take());
        let backlogs: Vec<_> =
            emptied.chain(leaving.map(|output| output.backlog)).filter(|old| !old.is_empty()).collect();
        for old in backlogs {
            if self.outputs.is_empty() {
                self.other.drops.add(DropReason::ReceiverStopped, old.len() as u64);
                continue;
            }
            let mut store = BatchStore::default();
            let now = Tick::now();
            // Its bytes are given back first, so that the frames fit again.
            let frames: Vec<_> = old.iter().map(|(sender, offload, frame)| (sender, offload, frame.to_vec())).collect();
            drop(old);
            for (sender, offload, frame) in frames {
                self.hold_copy(&mut store, (sender, offload, &frame), now);
            }
        }
    }

    /// Each queue with a backlog and the worker that drains it. `choose` may name another worker.
    pub fn assign_drainers(&mut self, choose: impl Fn(Option<WorkerId>) -> Option<WorkerId>) -> Vec<(u16, WorkerId)> {
        let assign = |output: &mut OutputQueue| {
            output.drainer = choose(output.drainer).filter(|_| !output.backlog.is_empty());
            Some((output.queue, output.drainer?))
        };
        self.outputs.iter_mut().filter_map(assign).collect()
    }

    /// Fills in what a report says of the receiving side.
    pub fn describe(&self, report: &mut PortReport) {
        report.egress = self.other;
        report.is_out_of_buffers = self.has_queues() && !self.outputs.iter().any(|output| output.sink.has_room());
        for output in &self.outputs {
            report.egress.add(&output.sink.report.traffic);
            report.backlog_frames += output.backlog.len();
            report.sinks.push((output.queue, output.sink.report));
        }
    }
}

#[inline]
fn convert_for(
    output: &mut OutputQueue,
    frames: FrameGroup<'_>,
    held: usize,
    converter: &mut Converter,
    to: &mut DeliveryContext<'_>,
) {
    let dropped = converter.convert(frames, output.sink.accepts, |ready| output.push(ready, held, to));
    output.sink.count_drops(DropReason::BadOffload, dropped);
}
