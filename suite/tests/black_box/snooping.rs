//! Ports that get only the multicast groups that they have joined.

use etherparse::{IpNumber, Ipv4Header, PacketBuilder};
use vuswitch_guest_driver::{Guest, Mac};
use vuswitch_suite::{Rig, TestCase, TestSwitch, eventually, tests};

use crate::doctor;
use crate::support::*;

pub fn tests() -> Vec<TestCase> {
    tests![a_port_is_asked_for_its_groups_and_then_gets_no_others]
}

const JOINED: [u8; 4] = [239, 1, 1, 1];
/// It has the same Ethernet address.
const UNWANTED: [u8; 4] = [238, 1, 1, 1];
const LINK_LOCAL: [u8; 4] = [224, 0, 0, 251];
const REPORT: u8 = 0x16;
const LEAVE: u8 = 0x17;

fn address_of([_, b, c, d]: [u8; 4]) -> Mac {
    [1, 0, 0x5e, b & 0x7f, c, d]
}

fn datagram(from: &Guest, group: [u8; 4]) -> Vec<u8> {
    let mut bytes = Vec::new();
    let headers = PacketBuilder::ethernet2(from.mac, address_of(group)).ipv4([192, 0, 2, 1], group, 1).udp(9, 9);
    headers.write(&mut bytes, &[7; 40]).unwrap();
    bytes
}

fn igmp(from: &Guest, kind: u8, group: [u8; 4]) -> Vec<u8> {
    let header = Ipv4Header::new(8, 1, IpNumber::IGMP, [192, 0, 2, 2], group).unwrap();
    [&address_of(group)[..], &from.mac, &[8, 0], &header.to_bytes(), &[kind, 0, 0, 0], &group].concat()
}

fn is_query(frame: &[u8]) -> bool {
    frame.starts_with(&address_of([224, 0, 0, 1])) || frame.starts_with(&[0x33, 0x33, 0, 0, 0, 1])
}

fn expect_queries(guest: &mut Guest) {
    for _ in 0..2 {
        assert!(is_query(&guest.next_frame().bytes));
    }
}

/// Whether the frame gets through before one for a link-local group, which always does.
fn passes(from: &mut Guest, to: &mut Guest, frame: &[u8]) -> bool {
    let last = datagram(from, LINK_LOCAL);
    from.send(frame).unwrap();
    from.send(&last).unwrap();
    let arrived = std::iter::repeat_with(|| to.next_frame().bytes).take_while(|bytes| *bytes != last);
    arrived.filter(|bytes| bytes == frame).count() == 1
}

/// Returns once the switch has read it.
fn tell(switch: &TestSwitch, guest: &mut Guest, kind: u8) {
    let before = switch.port("b").rx_frames;
    guest.send(&igmp(guest, kind, JOINED)).unwrap();
    switch.wait_for_port("b", "has sent it", |row| row.rx_frames > before);
}

fn a_port_is_asked_for_its_groups_and_then_gets_no_others(rig: &Rig) {
    let switch = rig.switch(&["a,tenant=t", "b,tenant=t"]);
    let [mut a, mut b] = ["a", "b"].map(|port| join(&switch, port, split()));
    let [joined, unwanted] = [JOINED, UNWANTED].map(|group| datagram(&a, group));
    switch.succeed(&["port", "set", "b", "snooping=on"]);
    expect_queries(&mut b);
    tell(&switch, &mut b, REPORT);
    eventually("other groups stop", || {
        assert!(passes(&mut a, &mut b, &joined));
        !passes(&mut a, &mut b, &unwanted)
    });
    doctor::expect(&switch, &["b not_joined"]);

    for command in [&["upgrade"][..], &["port", "set", "b", "delay=1ms"]] {
        switch.succeed(command);
        assert!(passes(&mut a, &mut b, &joined));
        assert!(!passes(&mut a, &mut b, &unwanted));
    }
    let others_report = igmp(&a, REPORT, JOINED);
    assert!(!passes(&mut a, &mut b, &others_report));
    tell(&switch, &mut b, LEAVE);
    assert!(!passes(&mut a, &mut b, &joined));

    // Each VLAN is asked when its first group comes.
    a.send(&tagged(&unwanted, &[0x8100, 7])).unwrap();
    eventually("a tagged query comes", || {
        let bytes = b.next_frame().bytes;
        is_query(&bytes) && bytes[12..16] == [0x81, 0, 0, 7]
    });

    drop(b);
    switch.wait_for_state("b", "waiting");
    let mut b = join(&switch, "b", split());
    expect_queries(&mut b);
    switch.succeed(&["port", "set", "b", "snooping=off"]);
    assert!(passes(&mut a, &mut b, &unwanted));
}
