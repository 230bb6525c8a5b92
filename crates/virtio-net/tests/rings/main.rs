//! Seeded property tests of the rings, through the crate's public face.

mod machine;
mod oracle;
mod recovery;
mod scenario;

use std::cell::RefCell;

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

use machine::QueueFixture;
use scenario::QueueRole;

fn for_all<S: Strategy>(cases: u32, inputs: S, test: impl Fn(&mut QueueFixture, S::Value)) {
    let config = ProptestConfig { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() };
    let machine = RefCell::default();
    let outcome = TestRunner::new(config).run(&inputs, |input| {
        test(&mut machine.borrow_mut(), input);
        Ok(())
    });
    outcome.unwrap();
}

fn run_on_both_layouts(is_receiving: bool, may_lie: bool) {
    for_all(200, prop::collection::vec(any::<u8>(), 0..1500), |machine, choices| {
        for is_packed in [false, true] {
            scenario::run(machine, QueueRole { is_packed, is_receiving, may_lie }, &choices);
        }
    });
}

#[test]
fn split_and_packed_rings_give_the_frames_that_were_sent() {
    run_on_both_layouts(false, false);
}

#[test]
fn split_and_packed_rings_put_frames_in_the_same_places() {
    run_on_both_layouts(true, false);
}

#[test]
fn a_scribbled_ring_leads_nowhere_outside_the_guest_and_past_no_dirty_log() {
    run_on_both_layouts(false, true);
    run_on_both_layouts(true, true);
}
