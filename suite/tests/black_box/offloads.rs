//! Checksums and segmentation, receiver by receiver.

use vuswitch_guest_driver::feature::*;
use vuswitch_guest_driver::{DriverHeader, Guest, GuestConfig};
use vuswitch_suite::{Rig, TestCase, eventually, tests};

use crate::packets::{IpAddresses, TestPacket};
use crate::scene::ContainmentSetup;
use crate::support::*;

pub fn tests() -> Vec<TestCase> {
    let both = over_layouts![
        checksums_are_finished_for_a_guest_without_the_offload,
        sixty_thousand_bytes_become_42_segments,
        every_kind_of_large_frame_is_segmented_or_passed_whole,
        headers_may_be_cut_across_descriptors,
        segments_beyond_the_ring_arrive_in_order_or_are_counted,
    ];
    let single = tests![
        a_flooded_datagram_reaches_each_guest_in_its_own_form,
        dhcp_arrives_with_a_finished_checksum_even_where_others_need_not,
        each_receive_offload_admits_only_its_own_kind,
        segmentation_copes_with_any_size_and_ignores_the_length_hint,
        a_large_frame_passes_whole_into_one_large_buffer,
        headers_that_lie_are_dropped_and_counted,
        a_guest_never_sees_an_offload_that_it_did_not_negotiate,
    ];
    [both, single].concat()
}

const EVERY_IP: [IpAddresses; 5] =
    [IpAddresses::V4, IpAddresses::V4WithOptions, IpAddresses::V6, IpAddresses::V6WithOptions, IpAddresses::V6Routed];

pub fn offloading(config: GuestConfig) -> GuestConfig {
    config.with(SEND_OFFLOADS | RECEIVE_OFFLOADS).sending(66_000)
}

pub fn send(guest: &mut Guest, (header, bytes): &(DriverHeader, Vec<u8>)) {
    guest.send_on(0, *header, bytes).unwrap();
}

#[track_caller]
pub fn expect_whole(guest: &mut Guest, (header, bytes): &(DriverHeader, Vec<u8>)) {
    let got = guest.next_frame();
    assert_same(&got.bytes, bytes);
    // The headers' length is only a hint.
    assert!(usize::from(got.header.hdr_len) <= bytes.len());
    assert_eq!(DriverHeader { hdr_len: header.hdr_len, ..got.header }, *header);
}

/// A guest that takes checksums may be left to finish those of the segments.
#[track_caller]
fn expect_segments(guest: &mut Guest, packet: &TestPacket, gso_size: u16) {
    for expected in packet.segments(gso_size) {
        let mut got = guest.next_frame();
        assert_eq!(got.header.gso_type, 0, "{:?} with {} tags", packet.ip, packet.tags);
        assert!(got.header.flags == 0 || guest.features & GUEST_CSUM != 0);
        if got.header.flags & DriverHeader::NEEDS_CSUM != 0 {
            let covered = &mut got.bytes[got.header.csum_start.into()..];
            let sum = etherparse::checksum::Sum16BitWords::new().add_slice(covered).ones_complement();
            covered[got.header.csum_offset.into()..][..2].copy_from_slice(&sum.to_ne_bytes());
        }
        assert_same(&got.bytes, &expected);
    }
}

fn checksums_are_finished_for_a_guest_without_the_offload(rig: &Rig, config: GuestConfig) {
    let (_switch, [mut a, mut b]) = network(rig, [offloading(config.clone()), config]);
    for (index, len) in (0..140).chain([1399, 1400, 8001]).enumerate() {
        for build in [TestPacket::tcp, TestPacket::udp] {
            let packet = TestPacket { tags: index % 3, ..build(b.mac, a.mac, EVERY_IP[index % 5], len) };
            send(&mut a, &packet.unfinished());
            b.expect(&packet.finished());
        }
    }
    // Sums that carry at every step.
    let ones = TestPacket { payload: vec![0xff; 8900], ..TestPacket::tcp(b.mac, a.mac, IpAddresses::V4, 0) };
    send(&mut a, &ones.unfinished());
    b.expect(&ones.finished());
}

fn a_flooded_datagram_reaches_each_guest_in_its_own_form(rig: &Rig) {
    let (_switch, [mut a, mut plain, mut able]) =
        network(rig, [offloading(split()), split(), split().with(GUEST_CSUM)]);
    let mut packet = TestPacket { ports: [53, 5353], ..TestPacket::udp(BROADCAST, a.mac, IpAddresses::V4, 300) };
    // Adding a packet's checksum to its payload makes the checksum zero.
    packet.payload[..2].fill(0);
    let checksum = packet.finished()[40..42].to_vec();
    packet.payload[..2].copy_from_slice(&checksum);
    assert_eq!(packet.finished()[40..42], [0xff, 0xff]);

    send(&mut a, &packet.unfinished());
    plain.expect(&packet.finished());
    expect_whole(&mut able, &packet.unfinished());
}

fn dhcp_arrives_with_a_finished_checksum_even_where_others_need_not(rig: &Rig) {
    let (_switch, [mut a, mut able]) = network(rig, [offloading(split()), offloading(split())]);
    for (ip, tags) in EVERY_IP.into_iter().flat_map(|ip| [(ip, 0), (ip, 2)]) {
        for ports in [[67, 68], [68, 67], [547, 546], [546, 547]] {
            let dhcp = TestPacket { ports, tags, ..TestPacket::udp(able.mac, a.mac, ip, 300) };
            let tcp = TestPacket { ports, tags, ..TestPacket::tcp(able.mac, a.mac, ip, 300) };
            send(&mut a, &dhcp.unfinished());
            send(&mut a, &tcp.unfinished());
            able.expect(&dhcp.finished());
            expect_whole(&mut able, &tcp.unfinished());
        }
    }
}

fn sixty_thousand_bytes_become_42_segments(rig: &Rig, config: GuestConfig) {
    let (_switch, [mut a, mut b]) = network(rig, [offloading(config.clone()), config]);
    let packet = TestPacket::tcp(b.mac, a.mac, IpAddresses::V4, 60_001);
    assert_eq!(packet.segments(1448).len(), 42);
    send(&mut a, &packet.large(1448));
    expect_segments(&mut b, &packet, 1448);
    a.tell(&mut b, 60);
}

/// Broadcast TCP, TCP with CWR, and UDP.
fn kinds(from: &Guest, ip: IpAddresses, len: usize) -> [TestPacket; 3] {
    let tcp = TestPacket::tcp(BROADCAST, from.mac, ip, len);
    let mut congested = tcp.clone();
    congested.tcp.as_mut().unwrap().cwr = true;
    [tcp, congested, TestPacket::udp(BROADCAST, from.mac, ip, len)]
}

pub fn every_kind_of_large_frame_is_segmented_or_passed_whole(rig: &Rig, config: GuestConfig) {
    let configs = [offloading(config.clone()), offloading(config.clone()), config.clone(), config.with(GUEST_CSUM)];
    let (_switch, [mut a, mut able, mut plain, mut checksums_only]) = network(rig, configs);
    for ip in EVERY_IP {
        for (tags, len) in [(0, 65_300), (1, 2600), (2, 9001)] {
            for packet in kinds(&a, ip, len).map(|packet| TestPacket { tags, ..packet }) {
                send(&mut a, &packet.large(1300));
                expect_whole(&mut able, &packet.large(1300));
                expect_segments(&mut plain, &packet, 1300);
                expect_segments(&mut checksums_only, &packet, 1300);
            }
        }
    }
}

fn each_receive_offload_admits_only_its_own_kind(rig: &Rig) {
    let switch = rig.switch(&["a", "b"]);
    let mut a = join(&switch, "a", offloading(split()));
    for accepted in [GUEST_TSO4, GUEST_TSO6, GUEST_TSO4 | GUEST_ECN, GUEST_TSO6 | GUEST_ECN, GUEST_USO4 | GUEST_USO6] {
        let mut b = join(&switch, "b", split().with(GUEST_CSUM | accepted));
        for (ip, tso, uso) in [(IpAddresses::V4, GUEST_TSO4, GUEST_USO4), (IpAddresses::V6, GUEST_TSO6, GUEST_USO6)] {
            for (packet, needed) in kinds(&a, ip, 5000).iter().zip([tso, tso | GUEST_ECN, uso]) {
                send(&mut a, &packet.large(1400));
                match accepted & needed == needed {
                    true => expect_whole(&mut b, &packet.large(1400)),
                    false => expect_segments(&mut b, packet, 1400),
                }
            }
        }
    }
}

fn headers_may_be_cut_across_descriptors(rig: &Rig, config: GuestConfig) {
    let (mut sender, mut receiver) = (offloading(config.clone()), config);
    sender.tx.cuts = vec![5, 20, 31, 7, 1, 13, 101, 1, 1447];
    (receiver.rx.cuts, receiver.rx.buffer_len) = (vec![13, 50], 333);
    let (_switch, [mut a, mut b]) = network(rig, [sender, receiver]);
    for packet in EVERY_IP.map(|ip| kinds(&a, ip, 7001)).as_flattened() {
        send(&mut a, &packet.large(1001));
        expect_segments(&mut b, packet, 1001);
        send(&mut a, &packet.unfinished());
        b.expect(&packet.finished());
    }
}

fn segmentation_copes_with_any_size_and_ignores_the_length_hint(rig: &Rig) {
    let (_switch, [mut a, mut b]) = network(rig, [offloading(split()), split()]);
    for (len, gso_size) in [(1, 1448), (1448, 1448), (1449, 1448), (2896, 1448), (5000, 49), (30_000, 8948)] {
        for hdr_len in [0, 1, 66, 1000, u16::MAX] {
            let packet = TestPacket::tcp(b.mac, a.mac, IpAddresses::V4, len);
            let (header, bytes) = packet.large(gso_size);
            send(&mut a, &(DriverHeader { hdr_len, ..header }, bytes));
            expect_segments(&mut b, &packet, gso_size);
        }
    }
}

fn a_large_frame_passes_whole_into_one_large_buffer(rig: &Rig) {
    let mut receiver = offloading(split()).without(MRG_RXBUF | VERSION_1);
    (receiver.rx.cuts, receiver.rx.buffer_len) = ([vec![10], vec![4096; 16]].concat(), 65_562);
    let (_switch, [mut a, mut b]) = network(rig, [offloading(split()), receiver]);
    let large = TestPacket::tcp(b.mac, a.mac, IpAddresses::V4, 65_535 - 52).large(1448);
    send(&mut a, &large);
    expect_whole(&mut b, &large);
    let reply = TestPacket::tcp(a.mac, b.mac, IpAddresses::V6, 3000).large(1400);
    send(&mut b, &reply);
    expect_whole(&mut a, &reply);
}

fn segments_beyond_the_ring_arrive_in_order_or_are_counted(rig: &Rig, mut config: GuestConfig) {
    config.rx.size = 16;
    let (switch, [mut a, mut b]) = network(rig, [offloading(split()), config]);
    let packet = TestPacket::tcp(b.mac, a.mac, IpAddresses::V4, 60_001);
    let (large, segments) = (packet.large(1448), packet.segments(1448));
    eventually("all segments arrive before any expires", || {
        let expired = switch.wait_for_port("b", "has no backlog", |port| port.backlog_frames == 0).all_dropped();
        while b.try_receive().unwrap().is_some() {}
        send(&mut a, &large);
        let mut arrived = Vec::new();
        eventually("the segments arrive or expire", || {
            arrived.extend(std::iter::from_fn(|| b.try_receive().unwrap()).map(|got| got.bytes));
            arrived.len() >= segments.len() || switch.port("b").dropped("backlog_expired") > expired
        });
        let mut rest = segments.iter();
        assert!(arrived.iter().all(|got| rest.any(|segment| segment == got)), "a segment is wrong or out of order");
        arrived.len() == segments.len()
    });
}

fn headers_that_lie_are_dropped_and_counted(rig: &Rig) {
    let mut scene = ContainmentSetup::new(rig, offloading(split()));
    let (to, from) = (scene.peer.mac, scene.hostile.mac);
    let (checksum, small) = TestPacket::tcp(to, from, IpAddresses::V4, 100).unfinished();
    let (tso, large) = TestPacket::tcp(to, from, IpAddresses::V4, 5000).large(1000);
    let (uso, datagram) = TestPacket::udp(to, from, IpAddresses::V4, 5000).large(1000);
    let with_byte = |at: usize, byte| [&large[..at], &[byte], &large[at + 1..]].concat();
    let lies = [
        ("a checksum that starts past the end", DriverHeader { csum_start: 5000, ..checksum }, small.clone()),
        ("a checksum field past the end", DriverHeader { csum_offset: 5000, ..checksum }, small.clone()),
        ("half a checksum field", DriverHeader { csum_start: small.len() as u16 - 17, ..checksum }, small.clone()),
        ("offsets that wrap", DriverHeader { csum_start: u16::MAX, csum_offset: u16::MAX, ..checksum }, small.clone()),
        ("a checksum over the source address", DriverHeader { csum_start: 0, csum_offset: 6, ..checksum }, small),
        ("segments of no size", DriverHeader { gso_size: 0, ..tso }, large.clone()),
        ("an unknown kind", DriverHeader { gso_type: 0x7f, ..tso }, large.clone()),
        ("UDP fragmentation", DriverHeader { gso_type: 3, ..uso }, datagram.clone()),
        ("IPv4 called IPv6", DriverHeader { gso_type: DriverHeader::GSO_TCPV6, ..tso }, large.clone()),
        ("UDP called TCP", tso, datagram),
        ("TCP called UDP", uso, large.clone()),
        ("no IP at all", tso, frame(to, from, 5000)),
        ("a TCP header cut short", tso, large[..53].to_vec()),
        ("an IP header of 4 bytes", tso, with_byte(14, 0x41)),
        ("a TCP header of 4 bytes", tso, with_byte(46, 0x10)),
    ];
    for (count, (lie, header, bytes)) in (1..).zip(lies) {
        send(&mut scene.hostile, &(header, bytes));
        let marker = scene.hostile.say(to, 60);
        assert!(scene.peer.next_frame().bytes == marker, "a frame with {lie} was delivered");
        expect_drops(&scene.switch, "a", "bad_offload", count);
    }
    scene.finish();
}

fn a_guest_never_sees_an_offload_that_it_did_not_negotiate(rig: &Rig) {
    for sender in [split().sending(9000), offloading(split())] {
        let (_switch, [mut a, mut b]) = network(rig, [sender, split()]);
        let packet = TestPacket::tcp(b.mac, a.mac, IpAddresses::V4, 3000);
        let vouched = (DriverHeader { flags: DriverHeader::DATA_VALID, ..DriverHeader::default() }, packet.finished());
        [vouched, packet.unfinished(), packet.large(1000)].iter().for_each(|sent| send(&mut a, sent));
        let marker = a.say(b.mac, 60);
        for got in std::iter::repeat_with(|| b.next_frame()).take_while(|got| got.bytes != marker) {
            assert_eq!(got.header, DriverHeader::default());
        }
    }
}
