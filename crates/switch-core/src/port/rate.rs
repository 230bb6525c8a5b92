//! The limit on what a port sends. It slows reading, so nothing is dropped.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::{Budget, Rate, Tick};

/// How much unused time a port may make up for, so that a late worker costs it nothing.
const BURST_NANOS: u64 = 20_000_000;
/// A throttled queue waits at least this long, so that it moves in batches and its worker can sleep.
const SHORTEST_WAIT: Duration = Duration::from_micros(500);
/// It looks again after this long at the latest, since the limit may have been raised.
const LONGEST_WAIT: Duration = Duration::from_millis(50);
const SECOND: u128 = 1_000_000_000;

/// Shared by all of a port's queues. Sending is paid for in time.
#[derive(Default)]
pub(crate) struct RateLimiter {
    /// 0: no limit.
    per_second: AtomicU64,
    counts_frames: AtomicBool,
    paid_until: AtomicU64,
}

impl RateLimiter {
    pub fn set(&self, rate: Option<Rate>) {
        let (per_second, counts_frames) = match rate {
            None => (0, false),
            Some(Rate::BitsPerSecond(bits)) => (bits, false),
            Some(Rate::FramesPerSecond(frames)) => (frames, true),
        };
        let unit_changed = self.counts_frames.swap(counts_frames, Relaxed) != counts_frames;
        if self.per_second.swap(per_second, Relaxed) != per_second || unit_changed {
            self.paid_until.store(Tick::now().0, Relaxed);
        }
    }

    /// Narrows `budget` to what the port may send now, or says when to ask again.
    #[inline]
    pub fn allow(&self, budget: Budget, now: Tick) -> Result<Budget, Tick> {
        let per_second = self.per_second.load(Relaxed);
        if per_second == 0 {
            return Ok(budget);
        }
        let paid_until = Tick(self.paid_until.load(Relaxed));
        if paid_until > now {
            return Err(now + (paid_until - now).clamp(SHORTEST_WAIT, LONGEST_WAIT));
        }
        let saved = now.nanos_since(paid_until).min(BURST_NANOS);
        // Rounded up, so that one queue uses it all and the next has the next turn.
        let units = (u128::from(saved) * u128::from(per_second) / SECOND) as usize;
        Ok(if self.counts_frames.load(Relaxed) {
            Budget { frames: budget.frames.min(units + 1), ..budget }
        } else {
            Budget { bytes: budget.bytes.min(units / 8 + 1), ..budget }
        })
    }

    #[inline]
    pub fn charge(&self, frames: usize, bytes: usize, now: Tick) {
        let per_second = self.per_second.load(Relaxed);
        if per_second != 0 {
            let units = if self.counts_frames.load(Relaxed) { frames } else { bytes * 8 };
            let nanos = (units as u128 * SECOND / u128::from(per_second)) as u64;
            self.paid_until.fetch_max(now.0.saturating_sub(BURST_NANOS), Relaxed);
            self.paid_until.fetch_add(nanos, Relaxed);
        }
    }
}
