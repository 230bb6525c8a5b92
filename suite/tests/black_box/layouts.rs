//! Every way in which a driver may lay out its rings and buffers.

use vuswitch_guest_driver::feature::*;
use vuswitch_guest_driver::{DriverHeader, GuestConfig, PAGE, QueueConfig};
use vuswitch_suite::{Rig, TestCase, tests};

use crate::support::*;

pub fn tests() -> Vec<TestCase> {
    let both = over_layouts![
        frames_of_every_length_pass,
        direct_chains_may_be_cut_anywhere,
        indirect_chains_may_be_cut_anywhere,
        random_shapes_pass_random_frames,
        a_frame_merges_over_many_small_buffers,
        without_merging_a_frame_needs_one_buffer_that_fits,
        buffers_return_in_order,
        indices_wrap_under_traffic,
        the_smallest_and_largest_rings_work,
        a_chain_may_be_as_long_as_its_ring,
        buffers_may_lie_one_to_a_page,
    ];
    let single = tests![
        a_split_chain_may_end_in_an_indirect_table,
        a_packed_ring_may_have_any_size,
        legacy_drivers_get_their_own_header,
        a_front_end_may_lack_protocol_features,
    ];
    [both, single].concat()
}

const LENGTHS: [usize; 12] = [14, 15, 42, 60, 63, 64, 65, 127, 128, 129, 1000, 1514];

/// A guest of this shape talks to one like it, and to a plain one.
fn works(rig: &Rig, config: GuestConfig) {
    let (_switch, [mut a, mut b, mut plain]) = network(rig, [config.clone(), config, split()]);
    for len in LENGTHS {
        a.tell(&mut b, len);
        a.tell(&mut plain, len);
        plain.tell(&mut a, len);
    }
    exchange(&mut a, &mut b, 333, 600);
}

fn shaped(config: &GuestConfig, change: impl Fn(&mut QueueConfig)) -> GuestConfig {
    let mut config = config.clone();
    change(&mut config.rx);
    change(&mut config.tx);
    config
}

/// Cuts at, within and around the header and the addresses.
fn awkward_cuts() -> [Vec<usize>; 5] {
    [vec![12], vec![1, 10, 2], vec![12, 3, 6, 4, 1], vec![75, 1, 1], vec![1; 30]]
}

pub fn frames_of_every_length_pass(rig: &Rig, config: GuestConfig) {
    let config = config.sending(9022);
    let (_switch, [mut a, mut b]) = network(rig, [config.clone(), config]);
    for len in (14..300).chain([1513, 1514, 2035, 2036, 2037, 4084, 4085, 9014]) {
        a.tell(&mut b, len);
    }
    exchange(&mut a, &mut b, 9014, 1000);
}

fn direct_chains_may_be_cut_anywhere(rig: &Rig, config: GuestConfig) {
    for cuts in awkward_cuts() {
        works(rig, shaped(&config, |queue| queue.cuts = cuts.clone()));
    }
}

pub fn indirect_chains_may_be_cut_anywhere(rig: &Rig, config: GuestConfig) {
    let config = shaped(&config.with(INDIRECT_DESC), |queue| queue.indirect_from = Some(0));
    for cuts in awkward_cuts().into_iter().chain([vec![]]) {
        works(rig, shaped(&config, |queue| queue.cuts = cuts.clone()));
    }
}

fn random_shapes_pass_random_frames(rig: &Rig, config: GuestConfig) {
    let switch = rig.switch(&["a", "b"]);
    let mut random = SplitMix(2);
    for _ in 0..25 {
        let [mut a, mut b] = ["a", "b"].map(|port| {
            let mut config = config.clone().with(INDIRECT_DESC | random.word() & (EVENT_IDX | IN_ORDER)).sending(9014);
            config.rx.buffer_len = 700 + random.below(3000) as usize;
            for queue in [&mut config.rx, &mut config.tx] {
                queue.cuts = (0..random.below(7)).map(|_| 1 + random.below(100) as usize).collect();
                queue.indirect_from = (random.below(2) == 0).then_some(0);
                queue.headroom = random.below(64) as usize;
            }
            join(&switch, port, config)
        });
        for _ in 0..40 {
            a.tell(&mut b, 14 + random.below(9001) as usize);
            b.tell(&mut a, 14 + random.below(200) as usize);
        }
    }
}

pub fn a_frame_merges_over_many_small_buffers(rig: &Rig, mut config: GuestConfig) {
    for buffer_len in [12, 13, 64, 500] {
        config.rx.buffer_len = buffer_len;
        works(rig, config.clone());
    }
}

fn without_merging_a_frame_needs_one_buffer_that_fits(rig: &Rig, config: GuestConfig) {
    let (switch, [mut a, mut b]) = network(rig, [split().sending(9014), config.without(MRG_RXBUF)]);
    let fits = b.config.rx.buffer_len - DriverHeader::len_for(b.features);
    a.tell(&mut b, fits);
    a.say(b.mac, fits + 1);
    a.tell(&mut b, 60);
    expect_drops(&switch, "b", "buffer_too_small", 1);
}

pub fn buffers_return_in_order(rig: &Rig, config: GuestConfig) {
    let config = config.with(IN_ORDER);
    works(rig, shaped(&config, |queue| queue.cuts = vec![12, 40]));

    // Frames that are dropped or go to different ports come back in order too.
    let (_switch, [mut a, mut b, c]) = network(rig, [config.clone(), config, split()]);
    a.wait_until_sent().unwrap();
    let batch = [(b.mac, 60), (c.mac, 60), (b.mac, 5), (a.mac, 60), (b.mac, 60)].map(|(to, len)| frame(to, a.mac, len));
    let mut submitted = Vec::new();
    for bytes in &batch {
        let buffer = a.tx().claim().unwrap().unwrap();
        a.tx().write(buffer, 0, bytes);
        a.tx().submit(buffer, bytes.len());
        submitted.push(buffer);
    }
    a.tx().ring.publish();
    for buffer in submitted {
        a.wait_for_used(&[1], vuswitch_suite::PATIENCE).unwrap();
        assert_eq!(a.tx().ring.pop().unwrap().unwrap().token, buffer);
    }
    b.expect(&batch[0]);
    b.expect(&batch[4]);
}

fn indices_wrap_under_traffic(rig: &Rig, config: GuestConfig) {
    for features in [0, EVENT_IDX | IN_ORDER] {
        let config = config.clone().with(features);
        let (_switch, [mut a, mut b]) = network(rig, [config.clone(), config]);
        exchange(&mut a, &mut b, 60, 300_000);
    }
}

fn the_smallest_and_largest_rings_work(rig: &Rig, config: GuestConfig) {
    for size in [1, 2, 32768] {
        works(rig, shaped(&config.clone().with(EVENT_IDX), |queue| queue.size = size));
    }
}

fn a_chain_may_be_as_long_as_its_ring(rig: &Rig, config: GuestConfig) {
    for indirect_from in [None, Some(0)] {
        let change = |queue: &mut QueueConfig| (queue.cuts, queue.indirect_from) = (vec![2; 255], indirect_from);
        works(rig, shaped(&config.clone().with(INDIRECT_DESC), change));
    }
}

fn buffers_may_lie_one_to_a_page(rig: &Rig, config: GuestConfig) {
    works(rig, shaped(&config, |queue| (queue.align, queue.headroom, queue.buffer_len) = (PAGE, 0, PAGE)));
}

fn a_split_chain_may_end_in_an_indirect_table(rig: &Rig) {
    let change = |queue: &mut QueueConfig| (queue.cuts, queue.indirect_from) = (vec![12, 8, 30, 30], Some(2));
    works(rig, shaped(&split().with(INDIRECT_DESC), change));
}

fn a_packed_ring_may_have_any_size(rig: &Rig) {
    for size in [3, 100, 1000] {
        works(rig, shaped(&packed().with(EVENT_IDX), |queue| (queue.size, queue.cuts) = (size, vec![20])));
    }
}

pub fn legacy_drivers_get_their_own_header(rig: &Rig) {
    let legacy = split().without(VERSION_1);
    works(rig, shaped(&legacy.clone().without(MRG_RXBUF), |queue| queue.cuts = vec![10]));
    works(rig, shaped(&legacy.clone().without(MRG_RXBUF).with(ANY_LAYOUT), |queue| queue.cuts = vec![7, 30]));
    works(rig, legacy.clone().without(MRG_RXBUF).with(ANY_LAYOUT));
    works(rig, legacy.with(ANY_LAYOUT));
}

fn a_front_end_may_lack_protocol_features(rig: &Rig) {
    works(rig, split().without(PROTOCOL_FEATURES));
    works(rig, GuestConfig { protocol_features: 0, ..split() });
}
