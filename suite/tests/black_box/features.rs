//! What the switch offers, what `disable=` withholds, and the MTU.

use std::os::fd::AsFd;

use vuswitch_guest_driver::feature::*;
use vuswitch_guest_driver::protocol::{protocol_feature as protocol, request, words};
use vuswitch_guest_driver::{FrontEndSocket, Guest};
use vuswitch_suite::{Rig, TestCase, TestSwitch, tests};

use crate::packets::{IpAddresses, TestPacket};
use crate::support::*;
use crate::{layouts, lifecycle, memory, migration, multiqueue, offloads, sleep};

pub fn tests() -> Vec<TestCase> {
    tests![
        every_offered_feature_is_negotiated_and_shown_working,
        disable_withholds_a_feature_and_what_depends_on_it,
        a_withheld_feature_cannot_be_negotiated,
        an_unknown_name_to_disable_is_refused,
        the_features_that_the_vmm_implements_may_be_negotiated,
        jumbo_frames_pass_by_default_and_longer_ones_are_counted,
        a_port_gets_no_frame_beyond_its_mtu,
        a_guest_gets_no_frame_beyond_the_mtu_of_its_vmm,
        a_vmm_with_too_many_queues_is_told_of_the_limit,
    ]
}

/// The virtio and protocol features on offer.
fn offer(switch: &TestSwitch, port: &str) -> (u64, u64) {
    let connection = FrontEndSocket::new(dial(switch, port)).unwrap();
    (connection.get(request::GET_FEATURES).unwrap(), connection.get(request::GET_PROTOCOL_FEATURES).unwrap())
}

/// Virtio features, protocol features, and the test that shows them working.
type FeatureTest = (u64, u64, fn(&Rig));

const PROOFS: &[FeatureTest] = &[
    (VERSION_1 | PROTOCOL_FEATURES, protocol::REPLY_ACK, |rig| layouts::frames_of_every_length_pass(rig, split())),
    (RING_PACKED, 0, |rig| layouts::frames_of_every_length_pass(rig, packed())),
    (MRG_RXBUF, 0, |rig| layouts::a_frame_merges_over_many_small_buffers(rig, split())),
    (INDIRECT_DESC, 0, |rig| layouts::indirect_chains_may_be_cut_anywhere(rig, split())),
    (IN_ORDER, 0, |rig| layouts::buffers_return_in_order(rig, split())),
    (ANY_LAYOUT, 0, layouts::legacy_drivers_get_their_own_header),
    (EVENT_IDX, 0, |rig| sleep::an_interrupt_comes_at_the_event_index(rig, split())),
    (SEND_OFFLOADS | RECEIVE_OFFLOADS, 0, |rig| {
        offloads::every_kind_of_large_frame_is_segmented_or_passed_whole(rig, split());
    }),
    (MQ, 0, |rig| multiqueue::flows_spread_over_all_pairs_and_each_stays_on_one(rig, split())),
    (0, protocol::MQ, multiqueue::sixty_four_pairs_are_offered_as_rings_and_work),
    (LOG_ALL, protocol::LOG_SHMFD, |rig| migration::every_page_written_is_logged(rig, split())),
    (0, protocol::RARP, migration::a_rarp_announces_the_guest_and_moves_its_address),
    (MTU, protocol::NET_MTU, a_guest_gets_no_frame_beyond_the_mtu_of_its_vmm),
    (STATUS | CTRL_VQ | GUEST_ANNOUNCE, 0, the_features_that_the_vmm_implements_may_be_negotiated),
    (0, protocol::STATUS, |rig| lifecycle::a_status_of_zero_keeps_the_positions(rig, split())),
    (0, protocol::RESET_DEVICE, |rig| lifecycle::a_device_reset_stops_the_rings(rig, split())),
    (0, protocol::CONFIGURE_MEM_SLOTS, |rig| memory::memory_is_plugged_and_unplugged_by_slot(rig, split())),
];

fn every_offered_feature_is_negotiated_and_shown_working(rig: &Rig) {
    let proven = PROOFS.iter().fold((0, 0), |all, proof| (all.0 | proof.0, all.1 | proof.1));
    let offered = offer(&rig.switch(&["a"]), "a");
    assert!(offered == proven, "offered: {offered:#x?}; with a test: {proven:#x?}");
    for &(virtio, protocol, test) in PROOFS {
        NEGOTIATED.set((0, 0));
        test(rig);
        let negotiated = NEGOTIATED.get();
        assert_eq!((negotiated.0 & virtio, negotiated.1 & protocol), (virtio, protocol));
    }
}

fn disable_withholds_a_feature_and_what_depends_on_it(rig: &Rig) {
    let (uso, ecn) = (HOST_USO | GUEST_USO4 | GUEST_USO6, HOST_ECN | GUEST_ECN);
    let cases = [
        ("packed", RING_PACKED),
        ("uso", uso),
        ("ecn", ecn),
        ("tso", HOST_TSO4 | HOST_TSO6 | GUEST_TSO4 | GUEST_TSO6 | ecn),
        ("csum", SEND_OFFLOADS | RECEIVE_OFFLOADS),
        ("mq", MQ),
        ("mergeable", MRG_RXBUF),
        ("indirect", INDIRECT_DESC),
        ("event-idx", EVENT_IDX),
        ("in-order", IN_ORDER),
        ("announce", GUEST_ANNOUNCE),
        ("mtu", MTU),
        ("packed+uso", RING_PACKED | uso),
    ];
    let specs: Vec<_> = (0..).zip(cases).map(|(index, (names, _))| format!("p{index},disable={names}")).collect();
    let switch = rig.switch(&specs.iter().map(String::as_str).chain(["all"]).collect::<Vec<_>>());
    let (all, _) = offer(&switch, "all");
    let mut peer = join(&switch, "all", split());
    for (index, (names, withheld)) in cases.into_iter().enumerate() {
        let port = format!("p{index}");
        let (offered, _) = offer(&switch, &port);
        assert!(all ^ offered == withheld, "disable={names} withheld {:#x}, not {withheld:#x}", all ^ offered);
        converse(&mut join(&switch, &port, split().without(withheld).with(offered & !LOG_ALL)), &mut peer);
    }
}

fn a_withheld_feature_cannot_be_negotiated(rig: &Rig) {
    let switch = rig.switch(&["a,disable=packed"]);
    let mut guest = Guest::unstarted(dial(&switch, "a"), split()).unwrap();
    guest.features |= RING_PACKED;
    guest.send_features().unwrap_err();
    switch.wait_for_log(&["port a:", "feature"]);
}

fn an_unknown_name_to_disable_is_refused(rig: &Rig) {
    let mut switch = rig.unstarted_switch(&["a,disable=packed+warp"]);
    switch.spawn();
    assert!(!switch.wait_for_exit().success());
    assert!(switch.log().contains("warp") && switch.log().contains("event-idx"), "it names the choices");
}

/// The link status, the control queue and announcements never reach a back end: its part is to
/// accept the bits, and to expect no third ring.
fn the_features_that_the_vmm_implements_may_be_negotiated(rig: &Rig) {
    let (_switch, [mut a, mut b]) = network(rig, [split().with(STATUS | CTRL_VQ | GUEST_ANNOUNCE), split()]);
    converse(&mut a, &mut b);
}

fn jumbo_frames_pass_by_default_and_longer_ones_are_counted(rig: &Rig) {
    let (switch, [mut a, mut b]) = network(rig, [split().sending(100_000), split()]);
    let tagged = TestPacket { tags: 2, ..TestPacket::udp(b.mac, a.mac, IpAddresses::V4, 9000 - 28) }.finished();
    assert_eq!(tagged.len(), 9022);
    a.send(&tagged).unwrap();
    b.expect(&tagged);
    a.say(b.mac, 100_000);
    expect_drops(&switch, "a", "oversize", 1);
    a.say(b.mac, 9023);
    a.tell(&mut b, 60);
    vuswitch_suite::eventually("the frame is counted once", || {
        switch.port("a").dropped("oversize") + switch.port("b").dropped("over_mtu") == 2
    });
}

/// Port b has an MTU of 1500, which holds for the segments of a large frame too.
fn expect_mtu_of_1500(switch: &TestSwitch, b: &mut Guest) {
    let (mut a, mut c) = (join(switch, "a", offloads::offloading(split())), join(switch, "c", split()));
    c.expect(&a.say(BROADCAST, 1523));
    b.expect(&a.say(BROADCAST, 1514));
    expect_drops(switch, "b", "over_mtu", 1);

    let packet = TestPacket::tcp(b.mac, a.mac, IpAddresses::V4, 20_000);
    for (header, bytes) in [packet.large(4000), packet.large(1448)] {
        a.send_on(0, header, &bytes).unwrap();
    }
    assert_eq!(b.next_frame().header.gso_size, 1448);
    expect_drops(switch, "b", "over_mtu", 2);
}

fn a_port_gets_no_frame_beyond_its_mtu(rig: &Rig) {
    let switch = rig.switch(&["a", "b,mtu=1500", "c"]);
    expect_mtu_of_1500(&switch, &mut join(&switch, "b", split().with(RECEIVE_OFFLOADS)));
}

fn a_guest_gets_no_frame_beyond_the_mtu_of_its_vmm(rig: &Rig) {
    let switch = rig.switch(&["a", "b", "c"]);
    let mut b = join(&switch, "b", split().with(MTU | RECEIVE_OFFLOADS));
    // QEMU sends it just before it starts the rings.
    b.stop().unwrap();
    b.connection.set(request::NET_SET_MTU, 1500).unwrap();
    b.start().unwrap();
    expect_mtu_of_1500(&switch, &mut b);
}

/// QEMU sends each ring's call descriptor as soon as it connects.
fn a_vmm_with_too_many_queues_is_told_of_the_limit(rig: &Rig) {
    let switch = rig.switch(&["a"]);
    let guest = Guest::unstarted(dial(&switch, "a"), split()).unwrap();
    guest.connection.tell(request::SET_VRING_CALL, &words(&[128]), &[guest.vrings[0].call.as_fd()]).unwrap_err();
    switch.wait_for_state("a", "waiting");
    let diagnosis = String::from_utf8(switch.command(&["doctor"]).stdout).unwrap();
    assert!(diagnosis.contains("at most 64 queue pairs; lower the VMM's queues="), "{diagnosis}");
}
