//! A limit on what a port is sent. Frames queue as they would before a slow link, because TCP cannot fill a link
//! that drops every burst.

use std::time::Duration;

use vuswitch_core::{Departure, Fault, Needs, Pacer, PortHandle, Stage, Stat, StatCounter, WireSize};
use vuswitch_keys::{Key, values};

use crate::feature::{DropAdvice, Feature};
use crate::token_bucket::{FULL_FRAME, TokenBucket};

const REASON: &str = "receive_rate";
/// This much of the rate passes at once after a pause. A large frame that takes longer is segmented.
const BURST: Duration = Duration::from_millis(2);
const USUAL_QUEUE: Duration = Duration::from_millis(50);
/// At a low rate the queue is longer, so that TCP's first window fits.
const FEWEST_FRAMES: u32 = 16;
const LONGEST_QUEUE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct ReceiveRate {
    bucket: Option<TokenBucket>,
    shortest_queue: Duration,
    dropped: StatCounter,
}

impl Feature for ReceiveRate {
    const NAME: &'static str = "receive-rate";
    const KEYS: &'static [Key<Self>] = &[Key::new(
        "receive-rate",
        "500mbit|10kpps|off",
        "A limit on what the port is sent.",
        |stage: &mut Self, text| {
            stage.bucket = values::rate(text)?.map(TokenBucket::new);
            if let Some(bucket) = &stage.bucket {
                stage.shortest_queue = (bucket.time_for(FULL_FRAME) * FEWEST_FRAMES).clamp(USUAL_QUEUE, LONGEST_QUEUE);
            }
            Ok(())
        },
    )
    .restriction()];
    const DROP_ADVICE: &'static [DropAdvice] = &[DropAdvice {
        reason: REASON,
        cause: "came for it faster than its limit, which is how TCP finds that limit",
        remedy: "slow the senders, or raise receive-rate=",
    }];

    fn attach(&mut self, port: &PortHandle) {
        if self.bucket.is_some() {
            self.dropped = port.counter(Stat::DROPS, &[("reason", REASON)]);
        }
    }
}

impl ReceiveRate {
    /// TCP needs a queue of a round trip to keep a link full, and the way back probably has the same delay.
    fn longest_queue(&self, delay: Duration) -> Duration {
        self.shortest_queue.max(delay * 2)
    }
}

impl Stage for ReceiveRate {
    fn needs(&self) -> Needs {
        if self.bucket.is_some() { Needs::EveryFrame } else { Needs::Nothing }
    }

    fn pacer(&mut self) -> Option<&mut dyn Pacer> {
        if self.bucket.is_some() { Some(self) } else { None }
    }

    fn save(&self) -> Option<Vec<u8>> {
        self.bucket.as_ref()?.save()
    }

    fn restore(&mut self, saved: &[u8]) -> Result<(), Fault> {
        self.bucket.as_mut().map_or(Ok(()), |bucket| bucket.restore(saved))
    }
}

impl Pacer for ReceiveRate {
    fn needs_segments(&self, size: WireSize) -> bool {
        self.bucket.as_ref().is_some_and(|bucket| bucket.time_for(size) > BURST)
    }

    fn schedule(&mut self, size: WireSize, departure: &mut Departure) {
        let longest_queue = if departure.may_wait { self.longest_queue(departure.wait) } else { Duration::ZERO };
        let Some(bucket) = &mut self.bucket else { return };
        let queue = bucket.debt(departure.now);
        if queue > longest_queue {
            self.dropped.add(departure.copies.into());
            departure.copies = 0;
            return;
        }
        for _ in 0..departure.copies {
            bucket.pay(size, BURST, departure.now);
        }
        departure.wait += queue;
    }

    fn longest_wait(&self, earlier: Duration) -> Duration {
        earlier + self.longest_queue(earlier)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{LARGE_FRAME, START, depart, seeded, with_keys};

    #[test]
    fn traffic_below_the_rate_does_not_wait() {
        let mut stage: ReceiveRate = with_keys("receive-rate=1kpps");
        for now in (0..1000).map(|step| START + Duration::from_micros(1001) * step) {
            assert_eq!(depart(&mut stage, FULL_FRAME, now), Departure::at_once(now));
        }
    }

    #[test]
    fn only_a_large_frame_that_would_be_a_long_burst_is_segmented() {
        let is_segmented = |keys| with_keys::<ReceiveRate>(keys).needs_segments(LARGE_FRAME);
        let limits = ["receive-rate=10mbit", "receive-rate=10kpps", "receive-rate=1gbit"];
        assert_eq!(limits.map(is_segmented), [true, true, false]);
    }

    #[test]
    fn the_queue_grows_with_the_delay_and_at_low_rates() {
        let queued = |keys, millis| {
            let mut stage: ReceiveRate = with_keys(keys);
            let is_kept = |_: &u32| {
                let mut departure = Departure { wait: Duration::from_millis(millis), ..Departure::at_once(START) };
                stage.schedule(FULL_FRAME, &mut departure);
                departure.copies == 1
            };
            (0..1000).filter(is_kept).count()
        };
        assert_eq!([0, 100].map(|millis| queued("receive-rate=1kpps", millis)), [53, 203]);
        assert_eq!(queued("receive-rate=100kbit", 0), 17);
    }

    #[test]
    fn a_frame_that_finds_no_memory_uses_none_of_the_rate() {
        let mut stage: ReceiveRate = with_keys("receive-rate=10pps");
        depart(&mut stage, FULL_FRAME, START);
        let mut refused = Departure { may_wait: false, ..Departure::at_once(START) };
        stage.schedule(FULL_FRAME, &mut refused);
        assert_eq!(refused.copies, 0);
        assert_eq!(depart(&mut stage, FULL_FRAME, START).wait, Duration::from_millis(100) - BURST);
    }

    proptest! {
        #![proptest_config(seeded(32))]

        #[test]
        fn an_overload_leaves_at_the_rate_and_waits_no_longer_than_is_promised(
            megabits in 1..1000usize,
            lens in prop::collection::vec(1000..66_000usize, 1..8),
        ) {
            let mut stage: ReceiveRate = with_keys(&format!("receive-rate={megabits}mbit"));
            let mut bits = 0;
            let mut last = START;
            let mut last_bits = 0;
            for (step, &bytes) in (0..100_000).zip(lens.iter().cycle()) {
                let now = START + Duration::from_micros(5) * step;
                let departure = depart(&mut stage, WireSize { frames: 1, bytes }, now);
                prop_assert!(departure.wait <= stage.longest_wait(Duration::ZERO));
                if departure.copies == 1 {
                    bits += last_bits;
                    last_bits = 8 * bytes;
                    last = now + departure.wait;
                }
            }
            let measured = bits as f64 / (last - START).as_secs_f64() / 1e6;
            prop_assert!((0.999..1.01).contains(&(measured / megabits as f64)), "{measured}");
        }
    }
}
