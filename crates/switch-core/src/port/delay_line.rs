//! The frames that a port's pacers have put off, in the order in which they are due.

use std::sync::Arc;
use std::time::Duration;

use super::held_frames::HeldFrames;
use super::pool::BacklogShare;
use crate::offload::Offload;
use crate::{Batch, Frame, PortId, SharedBytes, Tick, WorkerId};

const MOST_BYTES: usize = 64 << 20;
const OVERDUE: Duration = Duration::from_millis(100);

pub(crate) struct DelayLine {
    frames: HeldFrames,
    share: Arc<BacklogShare>,
    /// What the share knows of. It is told once a batch.
    accounted: usize,
    /// When the frames that were hastened would all have been due.
    patient_until: Tick,
    /// Whether the newest frame must be on time.
    pub is_exact: bool,
    /// The worker that wakes when the first frame is due.
    pub drainer: Option<WorkerId>,
}

impl DelayLine {
    pub fn new(share: Arc<BacklogShare>) -> Self {
        Self {
            frames: HeldFrames::default(),
            share,
            accounted: 0,
            patient_until: Tick(0),
            is_exact: false,
            drainer: None,
        }
    }

    pub fn set_share(&mut self, share: Arc<BacklogShare>) {
        share.adjust(0, self.accounted);
        std::mem::replace(&mut self.share, share).adjust(self.accounted, 0);
    }

    pub fn len(&self) -> usize {
        self.frames.len()
    }

    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    fn bytes(&self) -> usize {
        self.frames.charged() + self.len() * HeldFrames::RECORD
    }

    /// How far the line may grow in this batch.
    pub fn limit(&self) -> usize {
        MOST_BYTES.min(self.accounted + self.share.allowance(self.accounted))
    }

    pub fn has_room(&self, len: usize, limit: usize) -> bool {
        self.bytes() + HeldFrames::charge_for(len) + HeldFrames::RECORD <= limit
    }

    pub fn first_due(&self) -> Option<Tick> {
        self.frames.time(0)
    }

    fn last_due(&self) -> Tick {
        self.len().checked_sub(1).and_then(|last| self.frames.time(last)).unwrap_or_default()
    }

    /// Whether the first frame has waited long enough for a receiver that is behind.
    pub fn is_overdue(&self, now: Tick) -> bool {
        self.first_due().is_some_and(|due| now - due.max(self.patient_until) > OVERDUE)
    }

    /// The frame is due no sooner than the one before it. Call `settle` after the last.
    pub fn push(&mut self, sender: PortId, frame: Frame<'_>, due: Tick) {
        self.frames.push(sender, frame, due.max(self.last_due()));
    }

    /// Shows the first frames that are due and of one sender, without removing them, and returns that sender.
    pub fn peek<'m>(&'m self, now: Tick, into: &mut Batch<'m>) -> Option<PortId> {
        let sender = self.frames.sender(0);
        let is_next =
            |index| self.frames.sender(index) == sender && self.frames.time(index).is_some_and(|due| due <= now);
        while into.has_room() && is_next(into.len()) {
            let (offload, frame) = self.frames.get(into.len());
            into.push_pieces(offload, [SharedBytes::from(frame)]);
        }
        sender
    }

    /// Removes the first frames.
    pub fn release(&mut self, count: usize) {
        for _ in 0..count {
            self.frames.pop();
        }
        self.frames.trim();
        if self.is_empty() {
            self.patient_until = Tick(0);
        }
        self.settle();
    }

    /// Removes every frame, and returns how many there were.
    pub fn clear(&mut self) -> usize {
        let count = std::mem::take(&mut self.frames).len();
        self.drainer = None;
        self.patient_until = Tick(0);
        self.settle();
        count
    }

    pub fn settle(&mut self) {
        self.share.adjust(self.accounted, self.bytes());
        self.accounted = self.bytes();
    }

    pub fn hasten(&mut self, latest: Tick) {
        if self.last_due() > latest {
            self.patient_until = self.patient_until.max(self.last_due());
        }
        self.frames.cap_times(latest);
    }

    /// Each frame, with how long it has yet to wait.
    pub fn iter(&self, now: Tick) -> impl Iterator<Item = (Duration, Offload, &[u8])> {
        (0..self.len()).filter_map(move |index| {
            let (offload, frame) = self.frames.get(index);
            Some((self.frames.time(index)? - now, offload, frame))
        })
    }
}

impl Drop for DelayLine {
    fn drop(&mut self) {
        self.share.adjust(self.accounted, 0);
    }
}
