//! A limit on the broadcast, multicast and unknown unicast that a port sends. The excess is dropped, because to
//! queue it would hold up the port's other frames.

use std::time::Duration;

use vuswitch_core::{Fault, FrameGroup, FrameSet, Needs, Routes, Stage, StageContext, Tick, WireSize};
use vuswitch_keys::{Key, values};

use crate::feature::{DropAdvice, Feature};
use crate::token_bucket::{FULL_FRAME, TokenBucket};

const REASON: &str = "flood_rate";
const SHORTEST_BURST: Duration = Duration::from_millis(50);
const LONGEST_BURST: Duration = Duration::from_secs(1);
/// A guest that brings its interface up sends about this many at once.
const BURST_FRAMES: u32 = 8;

#[derive(Default)]
pub(crate) struct FloodRate {
    bucket: Option<TokenBucket>,
    burst: Duration,
}

impl Feature for FloodRate {
    const NAME: &'static str = "flood-rate";
    const KEYS: &'static [Key<Self>] = &[Key::new(
        "flood-rate",
        "1kpps|1mbit|off",
        "A limit on broadcast, multicast and unknown unicast from the port.",
        |stage: &mut Self, text| {
            stage.bucket = values::rate(text)?.map(TokenBucket::new);
            if let Some(bucket) = &stage.bucket {
                stage.burst = (bucket.time_for(FULL_FRAME) * BURST_FRAMES).clamp(SHORTEST_BURST, LONGEST_BURST);
            }
            Ok(())
        },
    )
    .restriction()];
    const DROP_ADVICE: &'static [DropAdvice] = &[DropAdvice {
        reason: REASON,
        cause: "were broadcast, multicast or unknown unicast beyond its limit",
        remedy: "find what floods in its guest, or raise flood-rate=",
    }];
}

impl FloodRate {
    fn admits(&mut self, size: WireSize, now: Tick) -> bool {
        let Some(bucket) = &mut self.bucket else { return true };
        let is_within = bucket.debt(now).is_zero();
        if is_within {
            bucket.pay(size, self.burst, now);
        }
        is_within
    }
}

impl Stage for FloodRate {
    fn needs(&self) -> Needs {
        if self.bucket.is_some() { Needs::RoutedFrames } else { Needs::Nothing }
    }

    fn routed(&mut self, frames: FrameGroup<'_>, routes: &Routes, context: &mut StageContext<'_>) {
        // A wire floods nothing, but carries frames for groups.
        let for_groups = frames.select(|frame| frame.head().first().is_some_and(|byte| byte & 1 == 1));
        let floods = frames.only(routes.flooded | for_groups.set());
        if floods.is_empty() {
            return;
        }
        // The others have been counted as dropped already.
        let going = routes.iter().fold(FrameSet::EMPTY, |all, (_, set)| all | set);
        let excess = floods.only(going).select(|frame| !self.admits(WireSize::of(frame), context.now));
        context.drop(excess.set(), REASON);
    }

    fn save(&self) -> Option<Vec<u8>> {
        self.bucket.as_ref()?.save()
    }

    fn restore(&mut self, saved: &[u8]) -> Result<(), Fault> {
        self.bucket.as_mut().map_or(Ok(()), |bucket| bucket.restore(saved))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{LARGE_FRAME, START, seeded, with_keys};

    #[test]
    fn a_low_limit_still_admits_what_a_guest_sends_as_it_starts() {
        let mut stage: FloodRate = with_keys("flood-rate=10pps");
        assert_eq!((0..100).filter(|_| stage.admits(FULL_FRAME, START)).count(), 9);
    }

    proptest! {
        #![proptest_config(seeded(32))]

        #[test]
        fn a_flood_is_cut_to_the_rate_whatever_its_frames(rate in 1000..20_000usize, is_large: bool) {
            let mut stage: FloodRate = with_keys(&format!("flood-rate={rate}pps"));
            let size = if is_large { LARGE_FRAME } else { FULL_FRAME };
            let times = (0..100_000).map(|step| START + Duration::from_micros(40) * step);
            let passed = times.filter(|&now| stage.admits(size, now)).count() * size.frames;
            prop_assert!((4 * rate..4 * rate + rate / 10).contains(&passed), "{passed}");
        }
    }
}
