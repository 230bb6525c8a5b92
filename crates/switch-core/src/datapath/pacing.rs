//! Delivery to a port that has pacers: frames enter its delay line, and leave it when they are due.
//!
//! The line's lock is held throughout, and is taken before the stages' and the receiver's. So no frame overtakes
//! one that another worker is releasing.

use std::sync::Arc;

use super::batch::Datapath;
use super::egress::Egress;
use crate::offload::Offloads;
use crate::port::{DelayLine, MemoryAccess, Pacers, SharedPort};
use crate::{Budget, Departure, DropReason, Frame, FrameGroup, FrameSet, PortId, Tick, WireSize, cost};

/// A worker that was late, or jitter, makes many frames due at once. They stay in the line while the port's backlogs
/// hold this much, unless they are overdue.
const CROWDED_BACKLOG: usize = 256 << 10;
/// What the drainer spends on one line in a step.
const DRAIN_TURN: u64 = 4 * cost::SHORTEST_TURN;

/// When a delay line needs its drainer again.
#[derive(Clone, Copy)]
pub(crate) struct NextRelease {
    pub due: Tick,
    pub is_exact: bool,
}

/// One batch on its way into a line.
struct LineIntake<'a, 'p> {
    sender: PortId,
    pacers: Pacers<'p>,
    line: &'a mut DelayLine,
    limit: usize,
    now: Tick,
    refused: usize,
    cost: u64,
}

impl LineIntake<'_, '_> {
    /// Returns the frames that are due, have nothing before them, and so need no copy.
    fn take_all(&mut self, frames: FrameGroup<'_>, egress: &mut Egress, to: &SharedPort) -> FrameSet {
        let mut passing = FrameSet::EMPTY;
        for (bit, frame) in frames.with_bits() {
            let size = WireSize::of(frame);
            if size.frames > 1 && self.pacers.iter().any(|pacer| pacer.needs_segments(size)) {
                let take_segments = |segments: FrameGroup<'_>| self.take_segments(segments);
                let malformed = egress.converter.convert(frames.only(bit), Offloads::empty(), take_segments);
                to.receiver().refuse(malformed, DropReason::BadOffload);
                continue;
            }
            let departure = self.schedule(frame, size);
            if departure.copies == 1 && departure.wait.is_zero() && self.line.is_empty() {
                passing |= bit;
            } else {
                self.hold(frame, departure);
            }
        }
        passing
    }

    fn take_segments(&mut self, segments: FrameGroup<'_>) {
        self.cost += cost::of_frames(segments.len(), segments.bytes());
        for segment in segments {
            let departure = self.schedule(segment, WireSize::of(segment));
            self.hold(segment, departure);
        }
    }

    fn schedule(&mut self, frame: Frame<'_>, size: WireSize) -> Departure {
        let may_wait = self.line.has_room(frame.len(), self.limit);
        let mut departure = Departure { may_wait, ..Departure::at_once(self.now) };
        self.cost += cost::of_lookups(size.frames);
        for pacer in &mut self.pacers {
            if departure.copies != 0 {
                pacer.schedule(size, &mut departure);
            }
        }
        departure
    }

    fn hold(&mut self, frame: Frame<'_>, departure: Departure) {
        for _ in 0..departure.copies {
            if !self.line.has_room(frame.len(), self.limit) {
                self.refused += 1;
                continue;
            }
            self.line.push(self.sender, frame, self.now + departure.wait);
            self.line.is_exact = departure.is_exact;
            self.cost += cost::of_frames(1, frame.len());
        }
    }
}

impl Egress {
    /// Returns the work done.
    #[inline(never)]
    pub(super) fn deliver_paced(
        &mut self,
        sender: PortId,
        to: &Arc<SharedPort>,
        frames: FrameGroup<'_>,
        now: Tick,
    ) -> u64 {
        let mut cost = 0;
        let frames = to.before_pacing(frames, &mut cost, now);
        let mut line = to.delay_line();
        // Under the line's lock, or the port's next guest could get them.
        if !to.receiver().has_queues() {
            to.receiver().refuse(frames.len(), DropReason::ReceiverStopped);
            return cost;
        }
        // The step may have begun before the frames were sent.
        let now = now.max(Tick::now());
        let passing = to.stages.with_pacers(|pacers| {
            if pacers.is_empty() && line.is_empty() {
                to.set_paced(false);
            }
            let limit = line.limit();
            let mut intake = LineIntake { sender, pacers, line: &mut line, limit, now, refused: 0, cost: 0 };
            let passing = intake.take_all(frames, self, to);
            if intake.refused != 0 {
                to.receiver().refuse(intake.refused, DropReason::BacklogFull);
            }
            cost += intake.cost;
            passing
        });
        line.settle();
        // The sender releases more than it has added, so that no number of senders can outrun the drainer.
        let grant = 2 * cost;
        if !passing.is_empty() || to.receiver().has_stage_frames {
            cost += self.deliver_due(sender, to, frames.only(passing), now);
        }
        cost += self.release(to, &mut line, grant, now);
        if line.drainer.is_none() && !line.is_empty() {
            line.drainer = Some(self.worker);
            self.new_delay_lines.push(to.clone());
        }
        cost
    }

    fn deliver_due(&mut self, sender: PortId, to: &Arc<SharedPort>, frames: FrameGroup<'_>, now: Tick) -> u64 {
        let mut cost = 0;
        let frames = to.after_pacing(frames, &mut cost, now);
        cost + self.hand_over(sender, to, frames, now)
    }

    /// Delivers frames that are due until `grant` is spent, and returns the work done.
    fn release(&mut self, to: &Arc<SharedPort>, line: &mut DelayLine, grant: u64, now: Tick) -> u64 {
        let mut spent = 0;
        while spent < grant
            && line.first_due().is_some_and(|due| due <= now)
            && (line.is_overdue(now) || to.receiver().backlog_bytes() < CROWDED_BACKLOG)
        {
            let mut store = self.released.take().unwrap_or_default();
            let batch = store.open(Budget::FULL);
            let sender = line.peek(now, batch).unwrap_or(to.id);
            let count = batch.len();
            spent += self.deliver_due(sender, to, batch.snapshot(), now).max(cost::of_frames(count, 0));
            line.release(count);
            self.released = Some(store);
        }
        spent
    }
}

impl Datapath {
    /// The drainer's turn. Returns whether any frame moved, and `None` for a line that is empty or another worker's.
    pub fn drain_delay_line(&mut self, port: &Arc<SharedPort>, now: Tick) -> (bool, Option<NextRelease>) {
        let mut line = port.delay_line();
        if line.drainer != Some(self.egress.worker) {
            return (false, None);
        }
        self.stalls.start(port, now);
        let has_moved = self.egress.release(port, &mut line, DRAIN_TURN, now) > 0;
        let next = line.first_due().map(|due| match due <= now {
            // Either its turn is over, or it waits for the backlog.
            true => NextRelease { due, is_exact: has_moved },
            false => NextRelease { due, is_exact: line.is_exact },
        });
        if next.is_none() {
            line.drainer = None;
        }
        drop(line);
        if has_moved {
            port.receiver().notify(self.notifier.after_fence());
            self.stalls.lap(port, MemoryAccess::Writing, None, now);
            self.notifier.signal();
        }
        (has_moved, next)
    }
}
