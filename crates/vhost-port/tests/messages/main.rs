//! A seeded property test of the message handling. It counts the process's descriptors, so it is alone here.

mod front_end;
mod scenario;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

#[test]
fn any_messages_get_proper_replies_and_cost_only_their_own_connection() {
    let bench = front_end::TwoPortSwitch::default();
    let config = ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() };
    proptest!(config, |(choices in prop::collection::vec(any::<u8>(), 0..400))| scenario::run(&bench, &choices));
}
