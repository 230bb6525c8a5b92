//! `allow-ip`, `router`, `allow-in` and `allow-out`.

use etherparse::{PacketBuilder, TcpHeader};
use vuswitch_guest_driver::{DriverHeader, Guest, GuestConfig, feature};
use vuswitch_suite::{Rig, TestCase, TestSwitch, eventually, tests};

use crate::doctor::expect;
use crate::packets::{IpAddresses, TestPacket};
use crate::policy::guests;
use crate::support::*;

pub fn tests() -> Vec<TestCase> {
    tests![
        a_port_keeps_to_its_addresses_beside_tenants_wires_and_vlans,
        connections_outlast_an_upgrade_and_end_with_their_rule,
        offloads_pass_a_guard_unless_they_point_into_a_header,
        a_sender_that_rewrites_its_frames_gets_none_past_a_guard,
        a_guarded_guest_is_announced_after_a_migration,
        a_bad_or_empty_list_is_refused,
    ]
}

const INSIDE: [u8; 4] = [192, 0, 2, 1];
const OUTSIDE: [u8; 4] = [192, 0, 2, 2];

fn datagram(from: &Guest, to: &Guest, source: [u8; 4], [from_port, to_port]: [u16; 2]) -> Vec<u8> {
    let destination = if source == OUTSIDE { INSIDE } else { OUTSIDE };
    let mut bytes = Vec::new();
    let packet = PacketBuilder::ethernet2(from.mac, to.mac).ipv4(source, destination, 64).udp(from_port, to_port);
    packet.write(&mut bytes, &[2; 300]).unwrap();
    bytes
}

fn segment(from: &Guest, to: &Guest, source: [u8; 4], [from_port, to_port]: [u16; 2], is_syn: bool) -> Vec<u8> {
    let destination = if source == OUTSIDE { INSIDE } else { OUTSIDE };
    let header = TcpHeader { syn: is_syn, ack: !is_syn, ..TcpHeader::new(from_port, to_port, 1, 512) };
    let mut bytes = Vec::new();
    let packet = PacketBuilder::ethernet2(from.mac, to.mac).ipv4(source, destination, 64).tcp_header(header);
    packet.write(&mut bytes, &[0; 6]).unwrap();
    bytes
}

#[track_caller]
fn passes(frame: &[u8], from: &mut Guest, to: &mut Guest) {
    from.send(frame).unwrap();
    to.expect(frame);
}

/// Port a must count the frame.
#[track_caller]
fn is_dropped(frame: &[u8], from: &mut Guest, switch: &TestSwitch, reason: &str) {
    let before = switch.port("a").dropped(reason);
    from.send(frame).unwrap();
    expect_drops(switch, "a", reason, before + 1);
}

fn a_port_keeps_to_its_addresses_beside_tenants_wires_and_vlans(rig: &Rig) {
    for ports in [["a,tenant=t", "b,tenant=t"], ["a,peer=b", "b"], ["a,vlan=7", "b,vlan=7"]] {
        let (switch, pair) = guests(rig, ports, split());
        let [mut a, mut b] = introduced(pair);
        let own = datagram(&a, &b, INSIDE, [1, 2]);
        let forged = datagram(&a, &b, [192, 0, 2, 9], [1, 2]);
        let offer = datagram(&a, &b, INSIDE, [67, 68]);
        // Tenants get a route that passes the switch by.
        for _ in 0..100 {
            passes(&forged, &mut a, &mut b);
        }
        switch.succeed(&["port", "set", "a", "allow-ip=192.0.2.1+2001:db8::/64"]);
        for _ in 0..100 {
            passes(&own, &mut a, &mut b);
        }
        is_dropped(&forged, &mut a, &switch, "ip_not_allowed");
        is_dropped(&offer, &mut a, &switch, "not_a_router");
        is_dropped(&own[..30], &mut a, &switch, "uncheckable");
        expect(&switch, &["a ip_not_allowed", "a not_a_router", "a uncheckable"]);
        switch.succeed(&["port", "set", "a", "router=on"]);
        switch.succeed(&["upgrade"]);
        is_dropped(&forged, &mut a, &switch, "ip_not_allowed");
        passes(&offer, &mut a, &mut b);
        switch.succeed(&["port", "set", "a", "allow-ip=none"]);
        passes(&forged, &mut a, &mut b);
    }
}

fn connections_outlast_an_upgrade_and_end_with_their_rule(rig: &Rig) {
    for [ours, theirs] in [["tenant=t", "b,tenant=t"], ["peer=b", "b"], ["qinq=9,delay=1ms", "b,qinq=9"]] {
        let (switch, pair) = guests(rig, [&format!("a,{ours},allow-in=22+80,allow-out=udp:53"), theirs], split());
        let [mut a, mut b] = pair;
        let [ssh, web, telnet] = [22, 80, 23].map(|port| segment(&b, &a, OUTSIDE, [4000, port], true));
        let [ssh_reply, web_reply] = [22, 80].map(|port| segment(&a, &b, INSIDE, [port, 4000], false));
        let answer = datagram(&b, &a, OUTSIDE, [53, 5000]);
        is_dropped(&telnet, &mut b, &switch, "in_not_allowed");
        is_dropped(&answer, &mut b, &switch, "in_not_allowed");
        is_dropped(&ssh_reply, &mut a, &switch, "out_not_allowed");
        passes(&ssh, &mut b, &mut a);
        passes(&web, &mut b, &mut a);
        passes(&datagram(&a, &b, INSIDE, [5000, 53]), &mut a, &mut b);
        expect(&switch, &["a in_not_allowed", "a out_not_allowed"]);
        for command in [&["upgrade"][..], &["port", "set", "a", "priority=high"]] {
            switch.succeed(command);
            passes(&answer, &mut b, &mut a);
            passes(&ssh_reply, &mut a, &mut b);
            passes(&web_reply, &mut a, &mut b);
        }

        // The guest may now open any connection, and still cannot carry that one on.
        switch.succeed(&["port", "set", "a", "allow-in=22", "allow-out=none"]);
        switch.succeed(&["upgrade"]);
        is_dropped(&web_reply, &mut a, &switch, "in_not_allowed");
        is_dropped(&segment(&b, &a, OUTSIDE, [4000, 80], false), &mut b, &switch, "in_not_allowed");
        passes(&ssh_reply, &mut a, &mut b);
        passes(&answer, &mut b, &mut a);
        switch.succeed(&["port", "set", "a", "allow-in=none"]);
        passes(&telnet, &mut b, &mut a);
    }
}

fn offloading() -> GuestConfig {
    split().with(feature::CSUM | feature::HOST_TSO4 | feature::HOST_TSO6).sending(10_000)
}

fn offloads_pass_a_guard_unless_they_point_into_a_header(rig: &Rig) {
    for (ports, guarded) in [(["a,allow-ip=192.0.2.1+2001:db8::1", "b"], "a"), (["a", "b,allow-in=5000"], "b")] {
        let (switch, [mut a, mut b]) = guests(rig, ports, offloading());
        let mut dropped = 0;
        for ip in [IpAddresses::V4, IpAddresses::V4WithOptions, IpAddresses::V6, IpAddresses::V6WithOptions] {
            let packet = TestPacket::tcp(b.mac, a.mac, ip, 5000);
            let (header, bytes) = packet.large(1400);
            a.send_on(0, header, &bytes).unwrap();
            for segment in packet.segments(1400) {
                b.expect(&segment);
            }
            // Into the source address, the destination port and the flags.
            let (header, bytes) = TestPacket::tcp(b.mac, a.mac, ip, 100).unfinished();
            for (csum_start, csum_offset) in [(14, 14), (header.csum_start, 2), (header.csum_start + 2, 10)] {
                a.send_on(0, DriverHeader { csum_start, csum_offset, ..header }, &bytes).unwrap();
                dropped += 1;
            }
            expect_drops(&switch, guarded, "uncheckable", dropped);
        }
    }
}

fn a_sender_that_rewrites_its_frames_gets_none_past_a_guard(rig: &Rig) {
    for (ports, guarded, reason) in
        [(["a,allow-out=udp:5000", "b"], "a", "out_not_allowed"), (["a", "b,allow-in=udp:5000"], "b", "in_not_allowed")]
    {
        let (switch, [mut a, mut b]) = guests(rig, ports, split());
        let frame = TestPacket::udp(b.mac, a.mac, IpAddresses::V6WithOptions, 1000).finished();
        let port_at = frame.len() - 1000 - 6;
        let mut arrived = 0;
        eventually("both kinds of frame have been seen often", || {
            for _ in 0..20 {
                let tx = a.tx();
                let mut buffers = Vec::new();
                for _ in 0..32 {
                    let buffer = tx.claim().unwrap().expect("all were given back");
                    tx.write(buffer, 0, &frame);
                    tx.submit(buffer, frame.len());
                    buffers.push(buffer);
                }
                tx.ring.publish();
                for (turn, &buffer) in buffers.iter().cycle().take(32 * 501).enumerate() {
                    tx.write(buffer, port_at, &[5000u16, 23][(turn / 32 + turn) % 2].to_be_bytes());
                }
                a.wait_until_sent().unwrap();
                while let Some(got) = b.try_receive().unwrap() {
                    assert_eq!(got.bytes[port_at..][..2], 5000u16.to_be_bytes());
                    arrived += 1;
                }
            }
            arrived > 300 && switch.port(guarded).dropped(reason) > 300
        });
    }
}

fn a_guarded_guest_is_announced_after_a_migration(rig: &Rig) {
    let (_switch, [a, mut b]) = guests(rig, ["a,trunk=7,allow-ip=nothing,allow-out=nothing", "b,vlan=7"], split());
    a.send_rarp().unwrap();
    assert_same(&b.next_frame().bytes[6..14], &[&a.mac[..], &[0x80, 0x35]].concat());
}

fn a_bad_or_empty_list_is_refused(rig: &Rig) {
    let switch = rig.switch(&["a,allow-in=22"]);
    for (setting, complaint) in [
        ("allow-in=", "write none to lift"),
        ("allow-ip=+", "write none to lift"),
        ("allow-out=ssh", "is not a rule"),
        ("allow-ip=10.1.0.5/24", "10.1.0.0/24"),
    ] {
        let said = switch.refuse(&["port", "set", "a", setting]);
        assert!(said.contains(complaint), "{said}");
    }
}
