//! A rate, kept as the time until which what has passed is paid for.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use vuswitch_core::{Fault, Rate, Tick, WireSize};

/// Times are in 1,024ths of a nanosecond, so that rounding does not add up over short frames at high rates.
const FRACTION_BITS: u32 = 10;
pub(crate) const FULL_FRAME: WireSize = WireSize { frames: 1, bytes: 1514 };

pub(crate) struct TokenBucket {
    rate: Rate,
    /// Of a bit or a frame.
    unit_time: f64,
    paid_until: u128,
}

#[derive(Serialize, Deserialize)]
struct SavedBucket {
    per_second: u64,
    counts_frames: bool,
    /// In nanoseconds of the monotonic clock.
    paid_until: u64,
}

impl TokenBucket {
    pub fn new(rate: Rate) -> Self {
        let (Rate::BitsPerSecond(units) | Rate::FramesPerSecond(units)) = rate;
        Self { rate, unit_time: (1_000_000_000u64 << FRACTION_BITS) as f64 / units as f64, paid_until: 0 }
    }

    fn exact_time_for(&self, size: WireSize) -> u64 {
        let units = match self.rate {
            Rate::BitsPerSecond(_) => size.bytes * 8,
            Rate::FramesPerSecond(_) => size.frames,
        };
        (units as f64 * self.unit_time) as u64
    }

    pub fn time_for(&self, size: WireSize) -> Duration {
        Duration::from_nanos(self.exact_time_for(size) >> FRACTION_BITS)
    }

    /// How long it is until the next frame may pass.
    pub fn debt(&self, now: Tick) -> Duration {
        self.paid_until() - now
    }

    /// Up to `burst` of unused time counts towards it.
    pub fn pay(&mut self, size: WireSize, burst: Duration, now: Tick) {
        let earliest = u128::from(now.0).saturating_sub(burst.as_nanos()) << FRACTION_BITS;
        self.paid_until = self.paid_until.max(earliest) + u128::from(self.exact_time_for(size));
    }

    fn paid_until(&self) -> Tick {
        Tick((self.paid_until >> FRACTION_BITS) as u64)
    }

    pub fn save(&self) -> Option<Vec<u8>> {
        let (Rate::BitsPerSecond(per_second) | Rate::FramesPerSecond(per_second)) = self.rate;
        let counts_frames = matches!(self.rate, Rate::FramesPerSecond(_));
        serde_json::to_vec(&SavedBucket { per_second, counts_frames, paid_until: self.paid_until().0 }).ok()
    }

    /// What was owed at another rate is forgiven.
    pub fn restore(&mut self, saved: &[u8]) -> Result<(), Fault> {
        let SavedBucket { per_second, counts_frames, paid_until } = serde_json::from_slice(saved)?;
        let rate = if counts_frames { Rate::FramesPerSecond(per_second) } else { Rate::BitsPerSecond(per_second) };
        if rate == self.rate {
            self.paid_until = u128::from(paid_until) << FRACTION_BITS;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_does_not_add_up_over_short_frames_at_a_high_rate() {
        let mut bucket = TokenBucket::new(Rate::BitsPerSecond(100_000_000_000));
        for _ in 0..100_000 {
            bucket.pay(WireSize { frames: 1, bytes: 61 }, Duration::ZERO, Tick(0));
        }
        assert!(bucket.debt(Tick(0)).as_nanos().abs_diff(488_000) < 100);
    }

    #[test]
    fn a_debt_is_restored_only_at_the_same_rate() {
        let mut old = TokenBucket::new(Rate::FramesPerSecond(10));
        old.pay(FULL_FRAME, Duration::ZERO, Tick(0));
        let debt_at = |rate| {
            let mut new = TokenBucket::new(rate);
            new.restore(&old.save().unwrap()).unwrap();
            new.debt(Tick(0)).as_millis()
        };
        assert_eq!(
            [Rate::FramesPerSecond(10), Rate::FramesPerSecond(11), Rate::BitsPerSecond(10)].map(debt_at),
            [100, 0, 0]
        );
    }
}
