//! Seeded property tests, against etherparse and a naive checksum.

mod packet;
mod scenario;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::checksum::Checksum;
use super::{Converter, Offload, Offloads};
use crate::{BatchStore, Budget, MAX_FRAME, SharedBytes};
use packet::naive_sum;

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_checksum_of_any_pieces_is_that_of_their_bytes(pieces in vec(vec(any::<u8>(), 0..300), 0..6)) {
        let mut sum = Checksum::default();
        pieces.iter().for_each(|piece| sum.add_bytes(piece));
        assert_eq!(sum.finish(), (!naive_sum(&pieces.concat())).to_be_bytes());
    }

    #[test]
    fn each_receiver_gets_frames_whole_or_as_a_wire_would_carry_them(choices in vec(any::<u8>(), 600)) {
        scenario::convert_sound_frames(&choices);
    }

    #[test]
    fn a_lying_frame_is_refused_or_gives_only_its_own_bytes(choices in vec(any::<u8>(), 250)) {
        scenario::convert_a_lying_frame(&choices);
    }
}

#[test]
fn the_longest_frame_of_ones_loses_no_carry() {
    let (ones, mut sum) = (vec![0xff; MAX_FRAME], Checksum::default());
    sum.add_bytes(&ones);
    assert_eq!(sum.finish(), (!naive_sum(&ones)).to_be_bytes());
}

#[test]
fn a_checksum_of_zero_is_sent_as_ones_for_udp_alone() {
    for (offset, field) in [(6, [0xff; 2]), (16, [0; 2])] {
        let frame = vec![vec![0; 34], vec![0xff; 20]];
        let checked = scenario::check([1, 0, 0, 34, offset], &frame).unwrap();
        let delivered = scenario::convert(&[(checked, frame)], Offloads::empty());
        assert_eq!(delivered[0].1[34 + usize::from(offset)..][..2], field);
    }
}
