//! One receive queue: its sink, and the backlog in front of it.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::backlog::Backlog;
use super::pool::BacklogShare;
use crate::id::QueueKey;
use crate::notify::InterruptTimer;
use crate::offload::Offloads;
use crate::{
    BATCH, BatchStore, Budget, Delivered, DropReason, Fault, FrameGroup, Interrupts, PortId, PostedBuffers,
    QueueReport, Sink, Tick, WorkerId, cost,
};

/// How many batches of the backlog a sender's turn tries to clear before it adds to it.
const CATCH_UP_BATCHES: usize = 4;

/// What a worker brings to a delivery, and takes away from it.
pub(crate) struct DeliveryContext<'a> {
    pub worker: WorkerId,
    pub sender: PortId,
    pub now: Tick,
    pub store: &'a mut BatchStore,
    /// Queues whose backlog this worker must drain from now on.
    pub backlogged: &'a mut Vec<u16>,
    /// The work that the sender caused.
    pub cost: u64,
    pub fault: Option<Fault>,
}

/// The state of a backlog after an attempt to drain it.
pub(crate) enum DrainState {
    /// Empty, or another worker's business.
    Done,
    Moving,
    Stuck,
}

pub(crate) struct OutputQueue {
    pub queue: u16,
    pub sink: MeteredSink,
    pub backlog: Backlog,
    pub drainer: Option<WorkerId>,
    /// Its sink has had room at some time. Some VMMs enable queues that their guest never uses.
    pub is_in_use: bool,
}

/// A sink and its accounts.
#[derive(Default)]
pub(crate) struct MeteredSink {
    /// `None` while the queue is paused: frames wait in the backlog.
    running: Option<Box<dyn Sink>>,
    pub accepts: Offloads,
    /// The cost of descriptors walked beyond what the frames warranted. A receiver with long chains
    /// pays for them by waiting, so that they do not eat into its senders' turns.
    debt: u64,
    has_published: bool,
    timer: InterruptTimer,
    pub report: QueueReport,
}

impl OutputQueue {
    pub fn new(port: PortId, queue: u16, share: Arc<BacklogShare>) -> Self {
        Self {
            queue,
            sink: MeteredSink::default(),
            backlog: Backlog::new(port, share),
            drainer: None,
            is_in_use: false,
        }
    }

    /// Delivers frames that the sink accepts as they are, behind any that already wait.
    #[inline]
    pub fn push(&mut self, mut frames: FrameGroup<'_>, held_elsewhere: usize, delivery: &mut DeliveryContext<'_>) {
        delivery.cost += cost::of_frames(frames.len(), frames.bytes());
        if !self.backlog.is_empty() {
            self.catch_up(CATCH_UP_BATCHES, delivery);
        }
        if self.backlog.is_empty() {
            frames = frames.after(self.sink.offer(&[delivery.sender], frames, &mut delivery.fault));
        }
        if !frames.is_empty() {
            self.hold(frames, held_elsewhere, delivery);
        }
    }

    #[cold]
    fn hold(&mut self, frames: FrameGroup<'_>, held_elsewhere: usize, delivery: &mut DeliveryContext<'_>) {
        self.sink.report.times_full += 1;
        let refused = self.backlog.hold(delivery.sender, frames, held_elsewhere, delivery.now);
        self.sink.count_drops(DropReason::BacklogFull, refused);
        self.find_drainer(delivery);
    }

    pub fn find_drainer(&mut self, delivery: &mut DeliveryContext<'_>) {
        if self.drainer.is_none() && !self.backlog.is_empty() {
            self.drainer = Some(delivery.worker);
            delivery.backlogged.push(self.queue);
        }
    }

    /// Moves frames from the backlog to the sink, and returns how many.
    #[inline(never)]
    fn catch_up(&mut self, batches: usize, delivery: &mut DeliveryContext<'_>) -> usize {
        let mut moved = 0;
        // One frame first: most often the receiver is still full, and a whole batch would be wasted.
        for frames in std::iter::once(1).chain(std::iter::repeat_n(BATCH, batches)) {
            let batch = delivery.store.open(Budget { frames, ..Budget::FULL });
            let senders = self.backlog.peek(batch);
            let shown = batch.len();
            let taken = self.sink.offer(&senders, batch.snapshot(), &mut delivery.fault);
            self.backlog.release(taken);
            moved += taken;
            // Frames expire for want of buffers, not because the worker was late or is pacing itself.
            if taken < shown && self.sink.debt < cost::SHORTEST_TURN {
                self.sink.count_drops(DropReason::BacklogExpired, self.backlog.expire(delivery.now));
            }
            if taken < shown || self.backlog.is_empty() {
                break;
            }
        }
        moved
    }

    /// The drainer's turn. `grant` pays off debt.
    pub fn drain(&mut self, grant: u64, delivery: &mut DeliveryContext<'_>) -> DrainState {
        self.sink.debt = self.sink.debt.saturating_sub(grant);
        let moved = if self.backlog.is_empty() { 0 } else { self.catch_up(1, delivery) };
        if self.backlog.is_empty() {
            self.drainer = None;
            if let Some(sink) = &mut self.sink.running {
                sink.backlog_ended();
            }
            DrainState::Done
        } else if moved > 0 || self.sink.debt > 0 {
            DrainState::Moving
        } else {
            DrainState::Stuck
        }
    }

    pub fn discard_backlog(&mut self) {
        self.sink.count_drops(DropReason::ReceiverStopped, self.backlog.len());
        self.backlog.release(self.backlog.len());
    }
}

impl MeteredSink {
    pub fn replace_sink(&mut self, sink: Option<Box<dyn Sink>>) -> Option<Box<dyn Sink>> {
        self.accepts = sink.as_ref().map_or(self.accepts, |sink| sink.accepts());
        std::mem::replace(&mut self.running, sink)
    }

    /// Returns the length of the prefix that the sink dealt with.
    #[inline]
    fn offer(&mut self, senders: &[PortId], frames: FrameGroup<'_>, fault: &mut Option<Fault>) -> usize {
        let Some(sink) = self.running.as_mut().filter(|_| self.debt < cost::SHORTEST_TURN && fault.is_none()) else {
            return 0;
        };
        let mut done = Delivered::default();
        *fault = sink.deliver_from(senders, frames, &mut done).err();
        self.debt += cost::of_descriptors(done.descriptors);
        self.debt = self.debt.saturating_sub(cost::of_frames(done.frames, done.bytes));
        self.count_published(&done);
        self.count_drops(DropReason::BufferTooSmall, done.too_big);
        self.count_drops(DropReason::HostRefused, done.refused);
        done.taken()
    }

    pub fn posted(&mut self) -> Option<&mut dyn PostedBuffers> {
        self.running.as_mut()?.posted()
    }

    #[inline]
    pub fn count_published(&mut self, done: &Delivered) {
        self.has_published |= done.frames > 0;
        self.report.batches += u64::from(done.frames > 0);
        self.report.traffic.frames += done.frames as u64;
        self.report.traffic.bytes += done.bytes as u64;
    }

    #[inline]
    pub fn count_drops(&mut self, reason: DropReason, frames: usize) {
        if frames != 0 {
            self.report.traffic.drops.add(reason, frames as u64);
        }
    }

    pub fn has_room(&self) -> bool {
        self.running.as_ref().is_some_and(|sink| sink.has_room())
    }

    pub fn kick(&self) -> Option<Arc<OwnedFd>> {
        self.running.as_ref().map(|sink| sink.kick())
    }

    /// Asks for a kick when there is room. `false`: there may be room already.
    pub fn arm(&mut self) -> bool {
        self.running.as_mut().is_none_or(|sink| sink.arm())
    }

    pub fn disarm(&mut self) {
        if let Some(sink) = &mut self.running {
            sink.disarm();
        }
    }

    #[inline]
    pub fn notify(&mut self, key @ (port, _): QueueKey, interrupts: &mut Interrupts) {
        if !self.has_published || self.timer.holds(port, &mut interrupts.held) {
            return;
        }
        self.has_published = false;
        let Some(sink) = &mut self.running else { return };
        let deferred = interrupts.deferred();
        let added = interrupts.count_added(|interrupts| sink.notify(interrupts));
        if added > 0 || interrupts.deferred() > deferred {
            self.report.interrupts += added;
            interrupts.woken.push(key);
            if sink.interrupts_a_guest() {
                self.timer.interrupted(interrupts.held.now);
            }
        }
    }
}
