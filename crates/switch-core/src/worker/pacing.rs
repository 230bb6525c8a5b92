//! Leaves a queue alone for a moment while its guest is adding a stream of frames one by one.
//!
//! Each look takes the ring's cache lines from the guest, which waits for them at its next frame. Between cores that
//! share no cache, a worker that keeps up with every frame thereby halves the guest's rate.

use crate::Tick;

/// A pause lasts until about so many frames have gathered.
const WANTED_FRAMES: u64 = 24;
const LONGEST_PAUSE_NANOS: u64 = 4000;

#[derive(Default)]
pub(super) struct Pacing {
    last_batch: Tick,
    next_look: Tick,
}

impl Pacing {
    #[inline]
    pub fn is_due(&self, now: Tick) -> bool {
        self.next_look <= now
    }

    /// For a batch that has emptied the queue. `follows_another`: so had the look before it.
    #[inline]
    pub fn took(&mut self, frames: usize, follows_another: bool, now: Tick) {
        let elapsed = now.nanos_since(std::mem::replace(&mut self.last_batch, now));
        if follows_another && frames > 1 {
            self.next_look = Tick(now.0 + (elapsed * WANTED_FRAMES / frames as u64).min(LONGEST_PAUSE_NANOS));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How long the queue is left alone after a batch of so many frames, a microsecond after the last.
    fn pause_after(frames: usize, follows_another: bool) -> u64 {
        let mut pacing = Pacing::default();
        pacing.took(1, false, Tick(9000));
        pacing.took(frames, follows_another, Tick(10_000));
        (0..).find(|nanos| pacing.is_due(Tick(10_000 + nanos))).unwrap()
    }

    #[test]
    fn only_a_stream_is_left_alone_and_a_faster_one_for_less_time() {
        assert_eq!([pause_after(1, true), pause_after(8, false)], [0, 0]);
        assert_eq!([2, 12, 48].map(|frames| pause_after(frames, true)), [4000, 2000, 500]);
    }
}
