//! One transmit queue: its source, and what the core knows about it.

use std::sync::Arc;

use super::remainder::Remainder;
use crate::counters::SourceCounters;
use crate::port::SharedPort;
use crate::{RouteCache, Source, Tick};

pub(crate) struct InputQueue {
    pub source: Box<dyn Source>,
    /// It can cut through, or is a task.
    pub may_skip_batches: bool,
    pub sender: SendingQueue,
}

/// All of an input queue but its source, which a batch borrows.
pub(crate) struct SendingQueue {
    pub port: Arc<SharedPort>,
    pub number: u16,
    pub counters: Arc<SourceCounters>,
    pub route_cache: Option<Arc<dyn RouteCache>>,
    /// Delivered before anything more is taken.
    pub remainder: Option<Box<Remainder>>,
    /// See [`crate::Routes::follow_ups`].
    pub follow_ups: Vec<Vec<u8>>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct BatchOutcome {
    pub frames: usize,
    pub cost: u64,
    /// The budget ran out before the source did.
    pub has_more: bool,
}

impl SendingQueue {
    /// Whether the switch holds frames that the queue has yet to send.
    #[inline]
    pub fn is_behind(&self) -> bool {
        self.remainder.is_some() || !self.follow_ups.is_empty()
    }

    /// Call before delivery, so that whoever has seen a frame finds it counted.
    #[inline]
    pub(super) fn count_taken(&self, frames: usize, bytes: usize, now: Tick) {
        self.counters.frames.add(frames as u64);
        self.counters.bytes.add(bytes as u64);
        self.port.limiter.charge(frames, bytes, now);
    }

    #[inline]
    pub(super) fn count_batch(&self, outcome: BatchOutcome) -> BatchOutcome {
        self.counters.batches.add(1);
        self.counters.times_full.add(outcome.has_more.into());
        self.counters.cost.add(outcome.cost);
        outcome
    }
}
