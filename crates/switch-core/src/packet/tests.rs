//! A seeded property test of summaries, against etherparse.

mod scenario;

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::summary::{FrameSummary, IpSummary, TransportSummary};
use crate::offload::{Converter, Offload, Offloads, validate_frame};
use crate::{BatchStore, Budget, SharedBytesMut};

#[test]
fn a_summary_holds_for_whatever_arrives() {
    const FRAMES: usize = 20_000;
    let mut random = TestRng::deterministic_rng(RngAlgorithm::XorShift);
    let mut choices = [0; 160];
    let mut summarised = 0;
    for _ in 0..FRAMES {
        random.fill_bytes(&mut choices);
        summarised += usize::from(scenario::summarise_a_frame(&choices));
    }
    assert!((FRAMES / 5..FRAMES * 4 / 5).contains(&summarised), "{summarised} frames have a summary");
}
