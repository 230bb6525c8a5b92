//! VLANs, networks, wires and filters.

use vuswitch_guest_driver::{Guest, GuestConfig};
use vuswitch_suite::{Rig, TestCase, TestSwitch, eventually, tests};

use crate::offloads::{expect_whole, offloading, send};
use crate::packets::{IpAddresses, TestPacket};
use crate::support::*;

const TAG: u16 = 0x8100;

pub fn tests() -> Vec<TestCase> {
    tests![
        vlans_are_tagged_and_learned_apart,
        a_port_without_vlan_keys_neither_hears_nor_reaches_a_named_vlan,
        no_tag_gets_a_frame_out_of_its_vlan,
        a_header_rewritten_in_flight_gets_round_nothing,
        a_large_frame_is_retagged_and_converted_for_each_receiver,
        networks_and_wires_keep_their_frames_to_themselves,
        a_change_of_policy_is_in_force_when_the_command_returns,
    ]
}

pub fn guests<const N: usize>(rig: &Rig, ports: [&str; N], config: GuestConfig) -> (TestSwitch, [Guest; N]) {
    let switch = rig.switch(&ports);
    let guests = ports.map(|port| join(&switch, port.split(',').next().unwrap(), config.clone()));
    (switch, guests)
}

/// Waits until the switch has dealt with all that a guest sent, and says how many each port was given.
fn delivered(switch: &TestSwitch, from: &mut Guest) -> Vec<u64> {
    from.wait_until_sent().unwrap();
    // A frame from a broadcast address goes nowhere, and is counted after all before it.
    let drops = || switch.ports().iter().map(|port| port.dropped("bad_source")).sum::<u64>();
    let before = drops();
    from.send(&frame(BROADCAST, BROADCAST, 60)).unwrap();
    eventually("the marker is counted", || drops() > before);
    switch.ports().iter().map(|port| port.tx_frames).collect()
}

fn vlans_are_tagged_and_learned_apart(rig: &Rig) {
    let (switch, [mut ten, mut twenty, mut trunk]) =
        guests(rig, ["a,vlan=10", "b,vlan=20", "t,trunk=5-10+20"], split());
    twenty.mac = ten.mac;
    for (guest, vlan) in [(&mut ten, 10), (&mut twenty, 20)] {
        trunk.expect(&tagged(&guest.say(BROADCAST, 100), &[TAG, vlan]));
    }
    for (guest, vlan) in [(&mut twenty, 20), (&mut ten, 10)] {
        let reply = frame(guest.mac, trunk.mac, 1514);
        trunk.send(&tagged(&reply, &[TAG, vlan])).unwrap();
        guest.expect(&reply);
    }
    let learned: Vec<_> = switch.fdb().into_iter().map(|entry| format!("{} {}", entry.port, entry.vlan)).collect();
    assert_eq!(learned, ["a 10", "b 20", "t 10", "t 20"]);
    assert_eq!(delivered(&switch, &mut trunk), [1, 1, 2]);
}

fn a_port_without_vlan_keys_neither_hears_nor_reaches_a_named_vlan(rig: &Rig) {
    let (switch, [mut ten, mut plain, mut all]) = guests(rig, ["a,vlan=10", "b", "c,trunk=all"], split());
    switch.succeed(&["upgrade"]);
    all.expect(&tagged(&ten.say(BROADCAST, 60), &[TAG, 10]));
    let frames = [10, 11].map(|vlan| tagged(&frame(BROADCAST, plain.mac, 60), &[TAG, vlan]));
    frames.iter().for_each(|frame| plain.send(frame).unwrap());
    all.expect(&frames[1]);
    assert_eq!((delivered(&switch, &mut plain), switch.port("b").dropped("wrong_vlan")), (vec![0, 0, 2], 1));
    switch.succeed(&["port", "remove", "a"]);
    plain.send(&frames[0]).unwrap();
    all.expect(&frames[0]);
}

fn no_tag_gets_a_frame_out_of_its_vlan(rig: &Rig) {
    let (switch, [mut a, mut b, _c]) = guests(rig, ["a,vlan=10", "b,vlan=10,trunk=20", "c,vlan=20"], split());
    for tags in
        [&[TAG, 20][..], &[TAG, 10, TAG, 20], &[0x88a8, 20], &[0x9100, 20], &[TAG, 0, TAG, 20], &[TAG, 0, 0x88a8, 20]]
    {
        a.send(&tagged(&frame(BROADCAST, a.mac, 60), tags)).unwrap();
    }
    let urgent = frame(BROADCAST, a.mac, 60);
    a.send(&tagged(&urgent, &[TAG, 0xe000])).unwrap();
    b.expect(&urgent);
    assert_eq!(delivered(&switch, &mut a), [0, 1, 0]);
    assert_eq!(["a", "b"].map(|port| switch.port(port).dropped("wrong_vlan")), [4, 2]);
}

fn a_header_rewritten_in_flight_gets_round_nothing(rig: &Rig) {
    let (switch, [mut a, mut b]) = guests(rig, ["a,trunk=10", "b,trunk=all"], split());
    switch.succeed(&["port", "set", "a", &format!("allow-mac={}", mac_text(a.mac))]);
    let (good, bad) = (tagged(&frame(b.mac, a.mac, 100), &[TAG, 10]), tagged(&frame(b.mac, NOBODY, 100), &[TAG, 20]));
    let (mut arrived, mut recent) = (0, Vec::new());
    while arrived < 2000 {
        if let Some(buffer) = a.tx().claim().unwrap() {
            a.tx().write(buffer, 0, &good);
            a.tx().submit(buffer, good.len());
            a.tx().ring.publish();
            recent.insert(0, buffer);
            recent.truncate(8);
        }
        for version in [&bad, &good] {
            recent.iter().for_each(|&buffer| a.tx().write(buffer, 6, &version[6..16]));
        }
        while let Some(got) = b.try_receive().unwrap() {
            assert_same(&got.bytes, &good);
            arrived += 1;
        }
    }
}

fn a_large_frame_is_retagged_and_converted_for_each_receiver(rig: &Rig) {
    let switch = rig.switch(&["a,vlan=10", "whole,trunk=10", "cut,trunk=10"]);
    let [mut a, mut whole] = ["a", "whole"].map(|port| join(&switch, port, offloading(split())));
    let mut cut = join(&switch, "cut", split());
    let mut packet = TestPacket::tcp(NOBODY, a.mac, IpAddresses::V4, 20_000);
    let (mut header, plain) = packet.large(1448);
    send(&mut a, &(header, plain.clone()));
    (header.csum_start, header.hdr_len) = (header.csum_start + 4, header.hdr_len + 4);
    let with_tag = (header, tagged(&plain, &[TAG, 10]));
    expect_whole(&mut whole, &with_tag);
    for segment in packet.segments(1448) {
        cut.expect(&tagged(&segment, &[TAG, 10]));
    }

    packet.from = whole.mac;
    send(&mut whole, &(header, tagged(&packet.large(1448).1, &[TAG, 10])));
    expect_whole(&mut a, &packet.large(1448));
}

fn networks_and_wires_keep_their_frames_to_themselves(rig: &Rig) {
    let ports = ["a,network=lab", "b,network=lab", "c", "d", "left,peer=right", "right"];
    let (switch, [mut a, mut b, mut c, mut d, mut left, mut right]) = guests(rig, ports, split());
    b.expect(&a.say(BROADCAST, 60));
    d.expect(&c.say(a.mac, 60));
    let link_local = tagged(&frame([0x01, 0x80, 0xc2, 0, 0, 2], BROADCAST, 60), &[TAG, 4095]);
    right.send(&link_local).unwrap();
    left.expect(&link_local);
    left.tell(&mut right, 60);
    assert_eq!(delivered(&switch, &mut a), [0, 1, 0, 1, 1, 1]);

    // The next port takes the removed one's number, and must not take its wire.
    switch.succeed(&["port", "remove", "right"]);
    switch.succeed(&["port", "add", &switch.socket("next").display().to_string()]);
    let _next = join(&switch, "next", split());
    left.say(BROADCAST, 60);
    expect_drops(&switch, "left", "no_destination", 1);
}

fn a_change_of_policy_is_in_force_when_the_command_returns(rig: &Rig) {
    // One tenant, so that under s2h the frames have a route that the switch must revoke.
    let (switch, [mut a, mut b]) = guests(rig, ["a,tenant=t,isolated=on", "b,tenant=t"], split());
    for (port, cut, mend, reason, count) in [
        ("b", "isolated=yes", "isolated=no", "no_destination", 1),
        ("a", "link=down", "link=up", "link_down", 1),
        ("b", "link=down", "link=up", "no_destination", 2),
        ("a", "allow-mac=02-00-00-00-00-7F", "allow-mac=none", "source_not_allowed", 1),
        ("b", "vlan=7", "vlan=none", "no_destination", 3),
        ("b", "network=far", "network=none", "no_destination", 4),
    ] {
        exchange(&mut a, &mut b, 100, 2000);
        switch.succeed(&["port", "set", port, cut]);
        a.say(b.mac, 60);
        expect_drops(&switch, "a", reason, count);
        switch.succeed(&["port", "set", port, mend]);
    }
    converse(&mut a, &mut b);
}
