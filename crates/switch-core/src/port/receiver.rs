//! A port's receiving side. One lock covers all its queues, so that flows and their backlogs change
//! queue in one step.

use std::sync::Arc;

use super::lane::{Delivery, Lane};
use super::pool::Share;
use super::steering::Steering;
use crate::frame::ethernet;
use crate::offload::{Converter, Offload, payload_on_wire};
use crate::{BatchStore, Budget, DropReason, FrameGroup, Interrupts, QueueReport, Sink, Tick, Traffic, WorkerId};

pub(crate) struct Receiver {
    lanes: Vec<Lane>,
    steering: Steering,
    /// What no present queue accounts for.
    other: Traffic,
    share: Arc<Share>,
}

impl Receiver {
    pub fn new(share: Arc<Share>) -> Self {
        Self { lanes: Vec::new(), steering: Steering::new(std::iter::empty()), other: Traffic::default(), share }
    }

    pub fn set_share(&mut self, share: Arc<Share>) {
        self.lanes.iter_mut().for_each(|lane| lane.backlog.set_share(share.clone()));
        self.share = share;
    }

    /// Delivers, holds or counts every frame.
    #[inline]
    pub fn deliver(&mut self, all: FrameGroup<'_>, mtu: usize, converter: &mut Converter, delivery: &mut Delivery<'_>) {
        let mut frames = all;
        if frames.batch().length_range().1 > mtu + ethernet::HEADER {
            frames = frames.select(|frame| payload_on_wire(frame) <= mtu);
            self.refuse(all.len() - frames.len(), DropReason::OverMtu);
        }
        match self.lanes.len() {
            0 => self.refuse(frames.len(), DropReason::ReceiverStopped),
            1 => convert_for(&mut self.lanes[0], frames, 0, converter, delivery),
            _ => self.spread(frames, converter, delivery),
        }
    }

    #[inline(never)]
    fn spread(&mut self, frames: FrameGroup<'_>, converter: &mut Converter, delivery: &mut Delivery<'_>) {
        let mut has_new_queue = false;
        for lane in self.lanes.iter_mut().filter(|lane| !lane.is_in_use && lane.outlet.has_room()) {
            (lane.is_in_use, has_new_queue) = (true, true);
        }
        if has_new_queue {
            self.steer_anew(None);
            self.lanes.iter_mut().for_each(|lane| lane.find_drainer(delivery));
        }
        let held: usize = self.lanes.iter().map(|lane| lane.backlog.bytes()).sum();
        for (index, share) in self.steering.split(frames) {
            let lane = &mut self.lanes[index];
            convert_for(lane, share, held - lane.backlog.bytes(), converter, delivery);
        }
    }

    #[inline]
    pub fn refuse(&mut self, frames: usize, reason: DropReason) {
        if frames != 0 {
            self.other.drops.add(reason, frames as u64);
        }
    }

    /// Call after a full fence.
    #[inline]
    pub fn notify(&mut self, interrupts: &mut Interrupts) {
        self.lanes.iter_mut().for_each(|lane| lane.outlet.notify(interrupts));
    }

    pub fn lane(&mut self, queue: u16) -> Option<&mut Lane> {
        self.lanes.iter_mut().find(|lane| lane.queue == queue)
    }

    /// The queue that the next frame goes to, whatever its flow, if no frame waits for it.
    pub fn only_clear_lane(&mut self) -> Option<&mut Lane> {
        match &mut self.lanes[..] {
            [lane] if lane.backlog.is_empty() => Some(lane),
            _ => None,
        }
    }

    pub fn is_out_of_buffers(&self) -> bool {
        self.has_queues() && !self.lanes.iter().any(|lane| lane.outlet.has_room())
    }

    pub fn visit_backlogs(&self, mut visit: impl FnMut(u16, Offload, &[u8])) {
        for lane in &self.lanes {
            lane.backlog.iter().for_each(|(_, offload, frame)| visit(lane.queue, offload, frame));
        }
    }

    pub fn has_queues(&self) -> bool {
        !self.lanes.is_empty()
    }

    /// Adds a queue, or resumes a paused one.
    pub fn start(&mut self, queue: u16, sink: Box<dyn Sink>) {
        if self.lane(queue).is_none() {
            self.lanes.push(Lane::new(queue, self.share.clone()));
            self.steer_anew(None);
        }
        self.lane(queue).map(|lane| lane.outlet.replace_sink(Some(sink)));
    }

    /// Removes a queue. Its backlog goes to the queues that remain.
    pub fn remove(&mut self, queue: u16) {
        if let Some(index) = self.lanes.iter().position(|lane| lane.queue == queue) {
            let leaving = self.lanes.remove(index);
            self.other.add(&leaving.outlet.report.traffic);
            self.steer_anew(Some(leaving));
        }
    }

    /// Moves waiting frames to the queue that their flow now belongs to, so that newer frames of the
    /// flow cannot overtake them.
    fn steer_anew(&mut self, leaving: Option<Lane>) {
        self.steering = Steering::new(self.lanes.iter().map(|lane| lane.is_in_use.then_some(lane.queue)));
        let emptied = self.lanes.iter_mut().map(|lane| lane.backlog.take());
        let backlogs: Vec<_> = emptied.chain(leaving.map(|lane| lane.backlog)).filter(|old| !old.is_empty()).collect();
        for old in backlogs {
            if self.lanes.is_empty() {
                self.other.drops.add(DropReason::ReceiverStopped, old.len() as u64);
                continue;
            }
            let (mut store, now) = (BatchStore::default(), Tick::now());
            // Its bytes are given back first, so that the frames fit again.
            let frames: Vec<_> = old.iter().map(|(sender, offload, frame)| (sender, offload, frame.to_vec())).collect();
            drop(old);
            for (sender, offload, frame) in frames {
                let batch = store.open(Budget::FULL);
                batch.push_pieces(offload, [frame[..].into()]);
                for (index, frame) in self.steering.split(batch.snapshot()) {
                    let lane = &mut self.lanes[index];
                    lane.outlet.count_drops(DropReason::BacklogFull, lane.backlog.hold(sender, frame, 0, now));
                }
            }
        }
    }

    /// Each queue with a backlog and the worker that drains it. `choose` may name another worker.
    pub fn assign_drainers(&mut self, choose: impl Fn(Option<WorkerId>) -> Option<WorkerId>) -> Vec<(u16, WorkerId)> {
        let assign = |lane: &mut Lane| {
            lane.drainer = choose(lane.drainer).filter(|_| !lane.backlog.is_empty());
            Some((lane.queue, lane.drainer?))
        };
        self.lanes.iter_mut().filter_map(assign).collect()
    }

    pub fn total(&self) -> Traffic {
        let mut total = self.other;
        self.lanes.iter().for_each(|lane| total.add(&lane.outlet.report.traffic));
        total
    }

    pub fn backlog_frames(&self) -> usize {
        self.lanes.iter().map(|lane| lane.backlog.len()).sum()
    }

    pub fn reports(&self) -> Vec<(u16, QueueReport)> {
        self.lanes.iter().map(|lane| (lane.queue, lane.outlet.report)).collect()
    }
}

#[inline]
fn convert_for(lane: &mut Lane, frames: FrameGroup<'_>, held: usize, converter: &mut Converter, to: &mut Delivery<'_>) {
    let dropped = converter.convert(frames, lane.outlet.accepts, |ready| lane.push(ready, held, to));
    lane.outlet.count_drops(DropReason::BadOffload, dropped);
}
