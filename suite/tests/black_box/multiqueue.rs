//! Guests with several queue pairs.

use std::collections::{BTreeMap, BTreeSet};

use vuswitch_guest_driver::protocol::request;
use vuswitch_guest_driver::{DriverHeader, Guest, GuestConfig, Mac};
use vuswitch_suite::{Rig, TestCase, tests};

use crate::packets::{IpAddresses, TestPacket, ports_and_payload};
use crate::support::*;

pub fn tests() -> Vec<TestCase> {
    let both = over_layouts![
        flows_spread_over_all_pairs_and_each_stays_on_one,
        every_frame_goes_to_an_enabled_queue,
        no_frame_is_lost_while_the_number_of_queues_changes,
        pairs_that_were_never_started_get_nothing,
        an_enabled_pair_gets_nothing_until_it_has_had_a_buffer,
    ];
    [both, tests![sixty_four_pairs_are_offered_as_rings_and_work]].concat()
}

/// Enough that a fair hash leaves none of four queues empty.
const FLOWS: u16 = 120;

/// Sends two numbered frames of each flow, of different lengths.
fn send_flows(from: &mut Guest, to: Mac) {
    for number in 0..2 {
        for flow in 0..FLOWS {
            let build = [TestPacket::tcp, TestPacket::udp][usize::from(flow % 2)];
            let packet = build(
                to,
                from.mac,
                [IpAddresses::V4, IpAddresses::V6, IpAddresses::V4WithOptions][usize::from(flow % 3)],
                0,
            );
            let payload = vec![number; 1 + 100 * usize::from(number)];
            from.send(&TestPacket { ports: [1000 + flow, 80], id: number.into(), payload, ..packet }.finished())
                .unwrap();
        }
    }
}

/// Receives what [`send_flows`] sent. Returns each flow's frames, as their pairs and numbers.
fn receive_flows(guest: &mut Guest) -> BTreeMap<u16, Vec<(usize, u8)>> {
    let mut flows = BTreeMap::<_, Vec<_>>::new();
    for _ in 0..2 * FLOWS {
        let got = guest.next_frame();
        let ([flow, _], payload) = ports_and_payload(&got.bytes);
        flows.entry(flow).or_default().push((got.pair, payload[0]));
    }
    flows
}

/// Checks that each flow stays in order on one pair, and returns the pairs that were used.
fn pairs_that_receive(from: &mut Guest, to: &mut Guest) -> Vec<usize> {
    send_flows(from, to.mac);
    let flows = receive_flows(to);
    for frames in flows.values() {
        assert_eq!(frames[..], [(frames[0].0, 0), (frames[0].0, 1)]);
    }
    BTreeSet::from_iter(flows.values().map(|frames| frames[0].0)).into_iter().collect()
}

fn expect_all_pairs_to_send(guest: &mut Guest, peer: &mut Guest) {
    for pair in 0..guest.pairs.len() {
        let sent = frame(peer.mac, guest.mac, 60);
        guest.send_on(pair, DriverHeader::default(), &sent).unwrap();
        peer.expect(&sent);
    }
}

pub fn expect_all_pairs_to_carry_traffic(guest: &mut Guest, peer: &mut Guest) {
    expect_all_pairs_to_send(guest, peer);
    assert_eq!(pairs_that_receive(peer, guest), Vec::from_iter(0..guest.pairs.len()));
}

pub fn flows_spread_over_all_pairs_and_each_stays_on_one(rig: &Rig, config: GuestConfig) {
    let (_switch, [mut a, mut b]) = network(rig, [GuestConfig { pairs: 4, ..config }, split()]);
    expect_all_pairs_to_carry_traffic(&mut a, &mut b);
}

fn every_frame_goes_to_an_enabled_queue(rig: &Rig, config: GuestConfig) {
    let (_switch, [mut a, mut b]) = network(rig, [GuestConfig { pairs: 4, ..config }, split()]);
    for count in [1, 3, 2, 4, 1] {
        a.use_pairs(count).unwrap();
        assert_eq!(pairs_that_receive(&mut b, &mut a), Vec::from_iter(0..count));
    }
    a.enable_ring(4, true).unwrap();
    a.enable_ring(0, false).unwrap();
    assert_eq!(pairs_that_receive(&mut b, &mut a), [2]);
}

fn no_frame_is_lost_while_the_number_of_queues_changes(rig: &Rig, config: GuestConfig) {
    let (_switch, [mut a, mut b]) = network(rig, [GuestConfig { pairs: 4, ..config }, split()]);
    for count in [1, 4, 2, 3, 1, 2, 4].repeat(4) {
        let to = a.mac;
        std::thread::scope(|scope| {
            scope.spawn(|| send_flows(&mut b, to));
            a.use_pairs(count).unwrap();
        });
        for frames in receive_flows(&mut a).values() {
            let in_order = frames[0].1 < frames[1].1;
            assert!(frames.len() == 2 && (in_order || frames[0].0 != frames[1].0), "{frames:?}");
        }
    }
}

/// QEMU has four pairs, and a driver such as iPXE's sets up one.
fn pairs_that_were_never_started_get_nothing(rig: &Rig, config: GuestConfig) {
    let switch = rig.switch(&["a", "b"]);
    let mut a = Guest::unstarted(dial(&switch, "a"), GuestConfig { pairs: 4, ..config }).unwrap();
    (0..8).for_each(|index| a.enable_ring(index, true).unwrap());
    a.send_features().unwrap();
    a.send_memory_table().unwrap();
    (0..2).for_each(|index| a.start_ring(index).unwrap());
    switch.wait_for_state("a", "up");
    assert_eq!(pairs_that_receive(&mut join(&switch, "b", split()), &mut a), [0]);
}

/// Cloud Hypervisor enables every ring, whichever of them the driver then uses.
fn an_enabled_pair_gets_nothing_until_it_has_had_a_buffer(rig: &Rig, config: GuestConfig) {
    let (_switch, [mut a, mut b]) = strangers(rig, [GuestConfig { pairs: 4, refill: false, ..config }, split()]);
    for in_use in [&[0][..], &[0, 2], &[0, 1, 2, 3]] {
        in_use.iter().for_each(|&pair| a.pairs[pair].rx.refill());
        assert_eq!(pairs_that_receive(&mut b, &mut a), in_use);
    }
}

/// QEMU reads the answer as pairs, and Cloud Hypervisor as rings.
pub fn sixty_four_pairs_are_offered_as_rings_and_work(rig: &Rig) {
    let (_switch, [mut a, mut b]) = network(rig, [GuestConfig { pairs: 64, ..split() }, split()]);
    assert!(a.connection.get(request::GET_QUEUE_NUM).unwrap() >= 128);
    expect_all_pairs_to_send(&mut a, &mut b);
    assert!(pairs_that_receive(&mut b, &mut a).len() > 16);
}
