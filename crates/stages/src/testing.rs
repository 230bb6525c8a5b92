//! What the stages' unit tests share.

use proptest::test_runner::{Config, RngSeed};
use vuswitch_core::{Departure, Pacer, Tick, WireSize};

use crate::feature::Feature;

pub const START: Tick = Tick(100_000_000_000);
/// 64 KiB of TCP.
pub const LARGE_FRAME: WireSize = WireSize { frames: 45, bytes: 45 * 1514 };

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// `keys` are joined by commas.
pub fn with_keys<F: Feature>(keys: &str) -> F {
    let mut feature = F::default();
    for (name, value) in keys.split(',').map(|key| key.split_once('=').unwrap()) {
        F::KEYS.iter().find(|key| key.info.name == name).unwrap().set(&mut feature, value).unwrap();
    }
    feature
}

pub fn depart(pacer: &mut dyn Pacer, size: WireSize, now: Tick) -> Departure {
    let mut departure = Departure::at_once(now);
    pacer.schedule(size, &mut departure);
    departure
}
