use std::collections::HashSet;
use std::net::IpAddr;
use std::time::Duration;

use etherparse::checksum::Sum16BitWords;
use etherparse::{Icmpv6Slice, IpNumber, Ipv4Header, Ipv6Header, NetSlice, SlicedPacket};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use vuswitch_core::Tick;

use super::groups::{ANSWER_TIME, GroupVerdict, JoinedGroups, MOST_GROUPS, QUERY_GAP, QUERY_INTERVAL};
use super::packets::Interest::{self, Joined, Left, Lessened};
use super::packets::{MulticastPacket, UNTAGGED, needs_joining, queries};

const HOST: [u8; 6] = [2, 0, 0, 0, 0, 1];
const OTHER_HOST: [u8; 6] = [2, 0, 0, 0, 0, 2];
const START: Tick = Tick(1 << 40);
const PASSES: GroupVerdict = GroupVerdict { passes: true, asks: false };
const ASKS: GroupVerdict = GroupVerdict { passes: true, asks: true };
const STOPS: GroupVerdict = GroupVerdict { passes: false, asks: false };

fn group(number: u32) -> IpAddr {
    (0xef00_0000 + number).to_be_bytes().into()
}

fn address(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn igmp(tags: &[u8], message: &[u8]) -> Vec<u8> {
    let header = Ipv4Header::new(message.len() as u16, 1, IpNumber::IGMP, [10, 0, 0, 1], [224, 0, 0, 22]).unwrap();
    [&[1, 0, 0x5e, 0, 0, 22][..], &HOST, tags, &[8, 0], &header.to_bytes(), message].concat()
}

fn mld(message: &[u8]) -> Vec<u8> {
    let destination = "ff02::16".parse::<std::net::Ipv6Addr>().unwrap().octets();
    let payload_length = 8 + message.len() as u16;
    let header = Ipv6Header { payload_length, next_header: IpNumber(0), destination, ..Ipv6Header::default() };
    let router_alert = [58, 0, 5, 2, 0, 0, 1, 0];
    [&[0x33, 0x33, 0, 0, 0, 22][..], &HOST, &[0x86, 0xdd], &header.to_bytes(), &router_alert, message].concat()
}

fn reported(frame: &[u8]) -> Vec<(IpAddr, Interest)> {
    let mut found = Vec::new();
    if let Some(packet) = MulticastPacket::of(&frame[..frame.len().min(64)]) {
        packet.read_report(frame, |group, interest| found.push((group, interest)));
    }
    found
}

/// A port whose first two queries are over, and the time then.
fn settled() -> (JoinedGroups, Tick) {
    let mut groups = JoinedGroups::default();
    assert!(groups.ask_first(UNTAGGED, START));
    assert!(groups.judge(UNTAGGED, group(0), START + QUERY_GAP).asks);
    (groups, START + ANSWER_TIME)
}

#[test]
fn every_version_of_report_is_read() {
    for (kind, interest) in [(0x12, Joined), (0x16, Joined), (0x17, Left)] {
        assert_eq!(reported(&igmp(&[], &[kind, 0, 0, 0, 239, 0, 0, 1])), [(group(1), interest)]);
    }
    let records: [&[u8]; 6] = [
        &[0x22, 0, 0, 0, 0, 0, 0, 5],
        &[4, 1, 0, 0, 239, 0, 0, 1, 9, 9, 9, 9],
        &[5, 0, 0, 1, 239, 0, 0, 2, 10, 0, 0, 9],
        &[3, 0, 0, 0, 239, 0, 0, 3],
        &[77, 0, 0, 0, 239, 0, 0, 9],
        &[6, 0, 0, 1, 239, 0, 0, 4, 10, 0, 0, 9],
    ];
    let expected = [(group(1), Joined), (group(2), Joined), (group(3), Left), (group(4), Lessened)];
    assert_eq!(reported(&igmp(&[0x81, 0, 0, 7], &records.concat())), expected);

    let site = "ff05::7".parse::<std::net::Ipv6Addr>().unwrap();
    for (start, interest) in [
        (&[131, 0, 0, 0, 0, 0, 0, 0][..], Joined),
        (&[132, 0, 0, 0, 0, 0, 0, 0], Left),
        (&[143, 0, 0, 0, 0, 0, 0, 1, 2, 0, 0, 0], Joined),
    ] {
        assert_eq!(reported(&mld(&[start, &site.octets()].concat())), [(site.into(), interest)]);
    }
}

#[test]
fn priorities_do_not_part_vlans_and_only_wider_groups_need_joining() {
    let tags = |tags: &[u8]| MulticastPacket::of(&igmp(tags, &[0; 8])).map(|packet| packet.tags);
    assert_eq!(tags(&[0x81, 0, 0xe0, 0]), Some(UNTAGGED));
    assert_eq!(tags(&[0x88, 0xa8, 0xe0, 5, 0x81, 0, 0, 7]), Some([0x88a8_0005, 0x8100_0007]));
    assert_eq!(tags(&[0x81, 0, 0, 1].repeat(3)), None);
    for (text, needs) in [("224.0.0.251", false), ("224.0.1.1", true), ("ff12::1", false), ("ff3e::1", true)] {
        assert_eq!(needs_joining(address(text)), needs, "{text}");
    }
}

#[test]
fn queries_are_well_formed() {
    let [v4, v6] = queries([0x8100_0007, 0]);
    let Some(NetSlice::Ipv4(packet)) = SlicedPacket::from_ethernet(&v4).unwrap().net else { panic!("not IPv4") };
    for summed in [packet.header().slice(), packet.payload().payload] {
        assert_eq!(Sum16BitWords::new().add_slice(summed).ones_complement(), 0);
    }
    let Some(NetSlice::Ipv6(packet)) = SlicedPacket::from_ethernet(&v6).unwrap().net else { panic!("not IPv6") };
    let query = Icmpv6Slice::from_slice(packet.payload().payload).unwrap();
    assert!(query.is_checksum_valid(packet.header().source(), packet.header().destination()));
    assert_eq!(query.slice().len(), 28);
    assert_eq!(v6[12..16], [0x81, 0, 0, 7]);
}

#[test]
fn each_vlan_gets_every_group_until_it_has_had_time_to_answer() {
    let (mut groups, now) = settled();
    let vlan = [0x8100_0007, 0];
    assert_eq!(groups.judge(UNTAGGED, group(1), now), STOPS);
    assert_eq!(groups.judge(vlan, group(1), now), ASKS);
    assert_eq!(groups.judge(vlan, group(2), now), PASSES);
    groups.note(vlan, HOST, group(1), Joined);
    let now = now + ANSWER_TIME;
    assert_eq!(groups.judge(vlan, group(1), now), ASKS);
    assert_eq!(groups.judge(vlan, group(2), now), STOPS);
    assert_eq!(groups.judge(UNTAGGED, group(1), now), STOPS);
}

#[test]
fn a_group_lasts_through_silence_and_ends_after_two_unanswered_rounds() {
    let (mut groups, now) = settled();
    groups.note(UNTAGGED, HOST, group(1), Joined);
    let later = now + Duration::from_secs(100_000);
    let passes = [0, 1, 2].map(|round| groups.judge(UNTAGGED, group(1), later + QUERY_INTERVAL * round).passes);
    assert_eq!(passes, [true, true, false]);
}

#[test]
fn when_one_of_several_hosts_leaves_the_others_are_asked() {
    for is_answered in [true, false] {
        let (mut groups, now) = settled();
        groups.note(UNTAGGED, HOST, group(1), Joined);
        groups.note(UNTAGGED, OTHER_HOST, group(1), Left);
        let now = now + Duration::from_secs(60);
        assert_eq!(groups.judge(UNTAGGED, group(1), now), ASKS);
        if is_answered {
            groups.note(UNTAGGED, HOST, group(1), Joined);
        }
        assert_eq!(groups.judge(UNTAGGED, group(1), now + ANSWER_TIME).passes, is_answered);
    }
}

#[test]
fn a_port_with_too_many_groups_gets_all_until_they_fit_again() {
    let (mut groups, now) = settled();
    let kept = (0..10 * MOST_GROUPS as u32).filter(|&number| groups.note(UNTAGGED, HOST, group(number), Joined));
    assert_eq!(kept.count(), MOST_GROUPS);
    assert_eq!(groups.judge(UNTAGGED, group(1 << 20), now), PASSES);
    let now = now + QUERY_INTERVAL;
    assert_eq!(groups.judge(UNTAGGED, group(1 << 20), now), ASKS);
    assert_eq!(groups.judge(UNTAGGED, group(1 << 20), now + ANSWER_TIME), STOPS);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_damaged_report_names_no_more_groups_than_it_holds(
        body in prop::collection::vec(prop::sample::select(&[0u8, 0, 0, 1, 2, 4, 6, 239, 255][..]), 0..90),
        cut in 0..160usize,
    ) {
        for mut frame in [igmp(&[], &[&[0x22][..], &body].concat()), mld(&[&[143][..], &body].concat())] {
            frame.truncate(cut);
            prop_assert!(reported(&frame).len() <= body.len() / 8);
        }
    }

    /// Hosts answer each query. Each step is a host, a group, what happens, and the milliseconds before it.
    #[test]
    fn members_lose_nothing_and_groups_that_were_left_end(
        early in prop::collection::hash_set((0..2usize, 0..4u32), 0..4),
        steps in prop::collection::vec((0..2usize, 0..4u32, 0..5u8, prop::sample::select(&[0, 400, 2000, 200_000][..])), 0..80),
    ) {
        let hosts = [HOST, OTHER_HOST];
        let mut members: HashSet<_> = early;
        let mut groups = JoinedGroups::default();
        let mut now = START;
        let send = |groups: &mut JoinedGroups, members: &HashSet<(usize, u32)>, number, now| {
            let verdict = groups.judge(UNTAGGED, group(number), now);
            for &(host, joined) in members.iter().filter(|_| verdict.asks) {
                groups.note(UNTAGGED, hosts[host], group(joined), Joined);
            }
            verdict.passes
        };
        for (host, number, event, wait) in steps {
            now = now + Duration::from_millis(wait);
            match event {
                0 if members.insert((host, number)) => _ = groups.note(UNTAGGED, hosts[host], group(number), Joined),
                1 if members.remove(&(host, number)) => _ = groups.note(UNTAGGED, hosts[host], group(number), Left),
                2 => groups = JoinedGroups::restore(groups.save()),
                _ => prop_assert!(send(&mut groups, &members, number, now) || members.iter().all(|it| it.1 != number)),
            }
        }
        for number in 0..4 {
            let mut passes = true;
            for _ in 0..3 {
                now = now + ANSWER_TIME;
                passes = send(&mut groups, &members, number, now);
            }
            prop_assert_eq!(passes, members.iter().any(|it| it.1 == number));
        }
    }
}
