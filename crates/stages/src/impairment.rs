//! Delay, jitter, loss and duplicates in what a port is sent.
//!
//! Each frame's fate is a function of the seed and its number. Frames are numbered as they would be on a wire, so
//! batching and offloads change nothing.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use vuswitch_core::{Departure, Fault, Needs, Pacer, PortHandle, Stage, Stat, StatCounter, WireSize};
use vuswitch_keys::{Key, values};

use crate::feature::{DropAdvice, Feature};

const LOSS: &str = "loss";
const DELAY_FULL: &str = "delay_full";
const LONGEST_DELAY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Impairment {
    delay: Duration,
    jitter: Duration,
    loss: Chance,
    duplicate: Chance,
    given_seed: Option<u64>,
    seed: u64,
    /// The number of the next frame.
    position: u64,
    lost: StatCounter,
    refused: StatCounter,
    duplicated: StatCounter,
}

/// Out of 2^63.
#[derive(Clone, Copy, Default, PartialEq)]
struct Chance(u64);

impl Chance {
    fn of(share: f64) -> Self {
        Self((share * (1u64 << 63) as f64) as u64)
    }
}

/// Each has random numbers of its own, so that one key does not change which frames another hits.
#[derive(Clone, Copy)]
enum Draw {
    Loss = 1,
    Duplicate = 2,
    Jitter = 3,
}

#[derive(Serialize, Deserialize)]
struct SavedImpairment {
    seed: Option<u64>,
    loss: u64,
    duplicate: u64,
    position: u64,
}

impl Feature for Impairment {
    const NAME: &'static str = "impairment";
    const KEYS: &'static [Key<Self>] = &[
        Key::new("delay", "20ms|off", "How long each frame for the port is held.", |stage, text| {
            stage.delay = values::duration(text, LONGEST_DELAY)?;
            Ok(())
        }),
        Key::new("jitter", "5ms|off", "How far the delay varies either way.", |stage, text| {
            stage.jitter = values::duration(text, LONGEST_DELAY)?;
            Ok(())
        }),
        Key::new("loss", "1%|off", "The share of the frames for the port that is dropped at random.", |stage, text| {
            stage.loss = Chance::of(values::percentage(text)?);
            Ok(())
        }),
        Key::new("duplicate", "0.1%|off", "The share of the frames that the port gets twice.", |stage, text| {
            stage.duplicate = Chance::of(values::percentage(text)?);
            Ok(())
        }),
        Key::new("seed", "N", "Makes loss, duplicates and jitter repeatable.", |stage, text| {
            stage.given_seed = values::optional(text, |text| values::number(text, 0..=u64::MAX))?;
            Ok(())
        }),
    ];
    const DROP_ADVICE: &'static [DropAdvice] = &[
        DropAdvice { reason: LOSS, cause: "for it were dropped on purpose", remedy: "set loss=off to end that" },
        DropAdvice {
            reason: DELAY_FULL,
            cause: "for it found no memory in which to be delayed",
            remedy: "shorten delay=, or slow the senders",
        },
    ];

    fn attach(&mut self, port: &PortHandle) {
        if self.is_active() {
            self.choose_seed();
            self.lost = port.counter(Stat::DROPS, &[("reason", LOSS)]);
            self.refused = port.counter(Stat::DROPS, &[("reason", DELAY_FULL)]);
            self.duplicated = port.counter("duplicated_frames", &[]);
        }
    }
}

impl Impairment {
    fn is_active(&self) -> bool {
        !(self.delay + self.jitter).is_zero() || self.is_selective()
    }

    /// Whether it singles frames out.
    fn is_selective(&self) -> bool {
        self.loss.0 != 0 || self.duplicate.0 != 0
    }

    fn choose_seed(&mut self) {
        self.seed = mix(self.given_seed.unwrap_or_else(|| RandomState::new().hash_one(())));
    }

    /// SplitMix64, which can start at any number. Users record seeds, so its results must never change.
    fn draw(&self, kind: Draw, number: u64) -> u64 {
        let step = number.wrapping_mul(4) + kind as u64;
        mix(self.seed.wrapping_add(step.wrapping_mul(0x9e37_79b9_7f4a_7c15)))
    }

    fn is_lost(&self, number: u64) -> bool {
        self.loss.0 != 0 && self.draw(Draw::Loss, number) >> 1 < self.loss.0
    }

    fn is_duplicated(&self, number: u64) -> bool {
        self.duplicate.0 != 0 && self.draw(Draw::Duplicate, number) >> 1 < self.duplicate.0
    }

    fn wait(&self, number: u64) -> Duration {
        if self.jitter.is_zero() {
            return self.delay;
        }
        let shortest = self.delay.saturating_sub(self.jitter);
        let range = (self.delay + self.jitter - shortest).as_nanos();
        shortest + Duration::from_nanos(((u128::from(self.draw(Draw::Jitter, number)) * range) >> 64) as u64)
    }
}

fn mix(word: u64) -> u64 {
    let word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 31
}

impl Stage for Impairment {
    fn needs(&self) -> Needs {
        if self.is_active() { Needs::EveryFrame } else { Needs::Nothing }
    }

    fn pacer(&mut self) -> Option<&mut dyn Pacer> {
        if self.is_active() { Some(self) } else { None }
    }

    fn save(&self) -> Option<Vec<u8>> {
        let Self { given_seed: seed, loss, duplicate, position, .. } = *self;
        let saved = SavedImpairment { seed, loss: loss.0, duplicate: duplicate.0, position };
        self.is_active().then(|| serde_json::to_vec(&saved).ok())?
    }

    /// The numbering starts over with another seed, loss or share of duplicates.
    fn restore(&mut self, saved: &[u8]) -> Result<(), Fault> {
        let saved: SavedImpairment = serde_json::from_slice(saved)?;
        if saved.seed == self.given_seed && saved.loss == self.loss.0 && saved.duplicate == self.duplicate.0 {
            self.position = saved.position;
        }
        Ok(())
    }
}

impl Pacer for Impairment {
    fn needs_segments(&self, size: WireSize) -> bool {
        let mut numbers = (0..size.frames as u64).map(|segment| self.position.wrapping_add(segment));
        self.is_selective() && numbers.any(|number| self.is_lost(number) || self.is_duplicated(number))
    }

    fn schedule(&mut self, size: WireSize, departure: &mut Departure) {
        let number = self.position;
        self.position = number.wrapping_add(size.frames as u64);
        let wait = self.wait(number);
        if self.is_lost(number) {
            self.lost.add(1);
            departure.copies = 0;
        } else if !departure.may_wait && !wait.is_zero() {
            self.refused.add(1);
            departure.copies = 0;
        } else if self.is_duplicated(number) {
            self.duplicated.add(1);
            departure.copies += 1;
        }
        departure.wait += wait;
        departure.is_exact |= !wait.is_zero();
    }

    fn longest_wait(&self, earlier: Duration) -> Duration {
        earlier + self.delay + self.jitter
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{START, depart, seeded, with_keys};
    use crate::token_bucket::FULL_FRAME;

    fn impairment(keys: &str) -> Impairment {
        let mut stage: Impairment = with_keys(keys);
        stage.choose_seed();
        stage
    }

    /// How many times each of the next frames arrives.
    fn copies(stage: &mut Impairment, frames: usize) -> Vec<u8> {
        (0..frames).map(|_| depart(stage, FULL_FRAME, START).copies).collect()
    }

    fn lost(keys: &str, frames: usize) -> Vec<usize> {
        let copies = copies(&mut impairment(keys), frames);
        (0..frames).filter(|&number| copies[number] == 0).collect()
    }

    #[test]
    fn a_seed_loses_the_same_frames_in_every_release_whatever_the_other_keys() {
        assert_eq!(lost("loss=10%,seed=7", 60), [8, 16, 36]);
        assert_eq!(lost("loss=10%,seed=7,duplicate=50%,jitter=1ms", 1000), lost("loss=10%,seed=7", 1000));
        assert_ne!(lost("loss=10%,seed=8", 1000), lost("loss=10%,seed=7", 1000));
        assert_ne!(lost("loss=10%", 1000), lost("loss=10%", 1000));
    }

    #[test]
    fn all_or_nothing_is_exact() {
        assert_eq!(["loss=100%", "loss=0", "loss=off"].map(|keys| lost(keys, 1000).len()), [1000, 0, 0]);
        assert_eq!(copies(&mut impairment("duplicate=100%"), 1000), [2; 1000]);
    }

    #[test]
    fn the_numbering_carries_on_unless_the_chances_or_the_seed_change() {
        let mut old = impairment("loss=50%,seed=1");
        copies(&mut old, 100);
        let position = |keys| {
            let mut new = impairment(keys);
            new.restore(&old.save().unwrap()).unwrap();
            new.position
        };
        assert_eq!(["loss=50%,seed=1,delay=1ms", "loss=50%,seed=2", "loss=5%,seed=1"].map(position), [100, 0, 0]);
    }

    #[test]
    fn values_that_could_mean_two_things_or_nothing_are_refused() {
        for (key, value) in [
            ("loss", "1"),
            ("loss", "101%"),
            ("loss", "-1%"),
            ("delay", "20"),
            ("delay", "61s"),
            ("jitter", "1e99s"),
            ("delay", ".ms"),
            ("seed", "x"),
        ] {
            assert!(crate::check(key, value).unwrap_err().to_string().starts_with("use a "), "{key}={value}");
        }
        let delays = ["0", "none", "250us", "1.5 MS", "60s"].map(|text| impairment(&format!("delay={text}")).delay);
        assert_eq!(delays.map(|delay| delay.as_micros()), [0, 0, 250, 1500, 60_000_000]);
    }

    proptest! {
        #![proptest_config(seeded(16))]

        #[test]
        fn the_shares_are_right(seed: u64, loss in 5..50u32, duplicate in 10..50u32) {
            let copies = copies(&mut impairment(&format!("loss={loss}%,duplicate={duplicate}%,seed={seed}")), 200_000);
            let count = |wanted| copies.iter().filter(|&&copies| copies == wanted).count() as f64;
            prop_assert!((count(0) / 2000.0 / f64::from(loss) - 1.0).abs() < 0.05);
            prop_assert!((100.0 * count(2) / (count(1) + count(2)) / f64::from(duplicate) - 1.0).abs() < 0.05);
        }

        #[test]
        fn large_frames_suffer_exactly_what_their_segments_would(seed: u64, sizes in prop::collection::vec(1..46usize, 200)) {
            let keys = format!("loss=1%,duplicate=1%,seed={seed}");
            let mut stage = impairment(&keys);
            let mut fates = Vec::new();
            for frames in sizes {
                let size = WireSize { frames, bytes: 1514 * frames };
                match stage.needs_segments(size) {
                    true => fates.extend(copies(&mut stage, frames)),
                    false => fates.extend(vec![depart(&mut stage, size, START).copies; frames]),
                }
            }
            prop_assert_eq!(&fates, &copies(&mut impairment(&keys), fates.len()));
        }

        #[test]
        fn jitter_spreads_evenly_around_the_delay(seed: u64, delay in 0..50u64, jitter in 1..50u64) {
            let mut stage = impairment(&format!("delay={delay}ms,jitter={jitter}ms,seed={seed}"));
            let mut waits: Vec<_> = (0..4000).map(|_| depart(&mut stage, FULL_FRAME, START).wait).collect();
            waits.sort();
            let shortest = Duration::from_millis(delay.saturating_sub(jitter));
            let range = Duration::from_millis(delay + jitter) - shortest;
            prop_assert!(waits[0] >= shortest && waits[3999] <= stage.longest_wait(Duration::ZERO));
            for quarter in 1..4 {
                prop_assert!(waits[1000 * quarter].abs_diff(shortest + range * quarter as u32 / 4) < range / 20);
            }
        }
    }
}
