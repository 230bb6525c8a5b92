//! The shared rings and the setter protocol, under a peer that may turn hostile. The fuzzer runs the same scenarios.

mod scenario;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

fn choices() -> impl Strategy<Value = Vec<u8>> {
    prop::collection::vec(any::<u8>(), 0..1500)
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn a_ring_gives_out_what_was_put_in_and_has_the_room_that_it_promised(choices in choices()) {
        scenario::ring(&choices, false);
    }

    #[test]
    fn both_ends_of_a_ring_survive_garbage(choices in choices()) {
        scenario::ring(&choices, true);
    }

    #[test]
    fn a_setter_reads_any_message_without_harm(choices in choices()) {
        scenario::messages_to_a_setter(&choices);
    }
}

#[test]
fn a_switch_survives_whatever_a_setter_says_and_writes() {
    let bench = scenario::SetterFixture::default();
    proptest!(seeded(60), |(choices in choices())| scenario::hostile_setter(&bench, &choices));
}
