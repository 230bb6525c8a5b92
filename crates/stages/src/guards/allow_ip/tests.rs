use vuswitch_core::BatchStore;
use vuswitch_core::offload::Offload;

use super::*;
use crate::guards::test_frames::*;

const OWN: [&str; 2] = ["10.1.0.5", "10.1.0.1"];
const OWN_V6: [&str; 2] = ["2001:db8::5", "2001:db8:1::1"];
const OWN_LINK_LOCAL: &str = "fe80::ff:fe00:5";
const OTHERS_LINK_LOCAL: &str = "fe80::ff:fe00:6";

fn judged(is_router: bool, offload: Offload, frame: &[u8]) -> GuardVerdict {
    let allowed = &AddressRanges::of(&rules::prefixes("10.1.0.5+2001:db8::/64").unwrap());
    verdict(&mut SourceJudge { allowed, is_router, last_allowed: None }, &mut BatchStore::default(), offload, frame)
}

#[track_caller]
fn expect(expected: GuardVerdict, frames: &[Vec<u8>]) {
    for (index, frame) in frames.iter().enumerate() {
        assert_eq!(judged(false, Offload::NONE, frame), expected, "frame {index}");
        let stacked = tagged(frame, &[0x88a8, 0, 0x8100, 7]);
        assert_eq!(judged(false, Offload::NONE, &stacked), expected, "frame {index} behind tags");
    }
}

fn discovery(kind: u8, source: &str, target: &str) -> Vec<u8> {
    ip([source, "ff02::1"], icmp(58, kind, &[&[0; 4][..], &octets(target), &[1; 8]].concat()))
}

fn bootp(source: &str, client: &str, relay: &str, mac: [u8; 6]) -> Vec<u8> {
    let message = [&[1; 12][..], &octets(client), &[0; 8], &octets(relay), &mac, &[0; 266]].concat();
    ip([source, "255.255.255.255"], udp([68, 67], &message))
}

#[test]
fn a_port_speaks_only_for_its_addresses() {
    let later = IpExtras { options: &[], fragment: Some((1, 1480, false)) };
    for (expected, v4, v6) in [(Ok(()), OWN[0], OWN_V6[0]), (Err(IpNotAllowed), "10.1.0.6", "2001:db8:0:1::5")] {
        expect(expected, &[arp(1, v4), arp(2, v4), discovery(135, v6, "fe80::1"), discovery(135, "::", v6)]);
        expect(expected, &[discovery(136, v6, OWN_V6[0]), discovery(136, OWN_V6[0], v6)]);
        for ends in [[v4, OWN[1]], [v6, OWN_V6[1]]] {
            let extras = [IpExtras::default(), later, IpExtras { options: &[0; 40], fragment: None }];
            expect(expected, &extras.map(|extras| ip_with(ends, extras, tcp([1, 2], SYN))));
            expect(expected, &[ip(ends, udp([1, 2], &[])), ip(ends, (47, vec![0; 4]))]);
        }
    }
    expect(Ok(()), &[ethernet(0x88cc, &[0; 46]), ethernet(38, &[0x42; 38])]);
}

#[test]
fn what_a_client_needs_for_an_address_passes_and_no_more() {
    let solicitation = |source| ip([source, "ff02::2"], icmp(58, 133, &[0, 0, 0, 0, 1, 1, 2, 0, 0, 0, 0, 5]));
    let mut report = ip(["::", "ff02::16"], icmp(58, 143, &[0; 24]));
    report[21] = 1;
    let needed = [
        arp(1, "0.0.0.0"),
        bootp("0.0.0.0", "0.0.0.0", "0.0.0.0", MAC),
        bootp(OWN[0], OWN[0], "0.0.0.0", MAC),
        discovery(135, "::", "fe80::1234"),
        discovery(135, OWN_LINK_LOCAL, "fe80::1"),
        discovery(136, OWN_LINK_LOCAL, OWN_LINK_LOCAL),
        solicitation(OWN_LINK_LOCAL),
        solicitation("fe80::1234"),
        ip(["fe80::1234", "ff02::1:2"], udp([546, 547], &[1; 20])),
        report,
    ];
    expect(Ok(()), &needed);
    let pretended = [
        arp(2, "0.0.0.0"),
        ip(["0.0.0.0", OWN[1]], udp([68, 53], &[1; 20])),
        ip([OWN_LINK_LOCAL, "fe80::1"], tcp([1, 2], SYN)),
        bootp("0.0.0.0", "0.0.0.0", "0.0.0.0", [2; 6]),
        bootp(OWN[0], "10.1.0.6", "0.0.0.0", MAC),
        discovery(135, "fe80::1", OWN_V6[1]),
        discovery(136, OWN_LINK_LOCAL, "fe80::1"),
        discovery(136, OTHERS_LINK_LOCAL, OTHERS_LINK_LOCAL),
        solicitation(OTHERS_LINK_LOCAL),
    ];
    expect(Err(IpNotAllowed), &pretended);
}

#[test]
fn only_a_router_serves_dhcp_or_advertises_itself() {
    let advertisement = || icmp(58, 134, &[0; 12]);
    let frames = [
        ip(OWN, udp([67, 68], &[2; 300])),
        ip(OWN, udp([4000, 68], &[2; 300])),
        ip(OWN, udp([67, 67], &[2; 300])),
        bootp(OWN[0], "0.0.0.0", OWN[0], MAC),
        ip(OWN, icmp(1, 5, &[0; 32])),
        ip(OWN, icmp(1, 9, &[0; 12])),
        ip([OWN_LINK_LOCAL, "fe80::2"], udp([547, 546], &[2; 40])),
        ip(OWN_V6, udp([547, 547], &[13; 40])),
        ip(["fe80::1", "ff02::1"], advertisement()),
        ip_with(OWN_V6, IpExtras { options: &[0; 64], fragment: None }, advertisement()),
        ip_with(OWN_V6, IpExtras { options: &[], fragment: Some((1, 0, true)) }, advertisement()),
        ip(OWN_V6, (51, [&[58, 1][..], &[0; 10], &advertisement().1].concat())),
        discovery(137, OWN_LINK_LOCAL, OWN_LINK_LOCAL),
    ];
    expect(Err(NotARouter), &frames);
    for frame in frames {
        assert_eq!(judged(true, Offload::NONE, &frame), Ok(()));
    }
    assert_eq!(judged(true, Offload::NONE, &ip(["10.1.0.6", OWN[1]], udp([67, 68], &[2; 300]))), Err(IpNotAllowed));
}

#[test]
fn what_cannot_be_judged_is_dropped() {
    let plain = ip(OWN, tcp([1, 2], SYN));
    let changed = |at: usize, byte| [&plain[..at], &[byte], &plain[at + 1..]].concat();
    let fragment = |offset| IpExtras { options: &[], fragment: Some((1, offset, true)) };
    let home_address = [&[0, 0, 1, 2, 0, 0, 201, 16][..], &octets("2001:db8:9::9")].concat();
    let frames = [
        tagged(&plain, &[0x8100, 0, 0x8100, 0, 0x8100, 0]),
        tagged(&plain, &[0x9200, 0]),
        tagged(&plain, &[60, 0xaaaa, 0x0300, 0]),
        ethernet(0x8847, &[&[0, 0, 1, 64], &plain[14..]].concat()),
        changed(14, 0x65),
        changed(14, 0x44),
        changed(17, 30),
        changed(17, 200),
        changed(46, 0x40),
        ip_with(OWN, IpExtras { options: &[7, 9, 0, 0, 0, 0, 0, 0], fragment: None }, tcp([1, 2], SYN)),
        ip_with(OWN, fragment(0), (6, vec![0x50; 16])),
        ip_with(OWN, fragment(8), (6, vec![0; 16])),
        ip_with(OWN, fragment(0), udp([68, 67], &[1; 40])),
        ip_with(OWN_V6, fragment(0), (58, Vec::new())),
        ip_with(OWN_V6, fragment(0), (60, [&[17, 0, 0, 0, 0, 0, 0, 0][..], &[0; 8]].concat())),
        ip_with(OWN_V6, fragment(0), icmp(58, 136, &[0; 4])),
        ip_with(OWN_V6, IpExtras { options: &[0; 208], fragment: None }, icmp(58, 134, &[0; 12])),
        ip_with(OWN_V6, IpExtras { options: &home_address, fragment: None }, tcp([1, 2], SYN)),
        ip(["::ffff:10.1.0.5", OWN_V6[1]], tcp([1, 2], SYN)),
        ip(OWN_V6, icmp(58, 136, &[0; 12])),
    ];
    expect(Err(Uncheckable), &frames);
    for whole in [plain.clone(), arp(1, OWN[0]), discovery(136, OWN_V6[0], OWN_V6[0])] {
        expect(Err(Uncheckable), &Vec::from_iter((14..whole.len()).map(|len| whole[..len].to_vec())));
    }
}

#[test]
fn a_checksum_may_be_written_only_to_its_own_field_or_behind_what_was_read() {
    let allowed_places = |frame: &[u8], start: u16| -> Vec<_> {
        let request = |offset| Offload::read([1, 0, 0, start, offset].map(u16::to_le_bytes).as_flattened().into());
        (0..20).filter(|&offset| judged(false, request(offset), frame).is_ok()).collect()
    };
    let segment = ip(OWN, tcp([1, 2], SYN));
    assert!(allowed_places(&segment, 14).is_empty());
    assert_eq!(allowed_places(&segment, 34), [16]);
    assert!(allowed_places(&segment, 36).is_empty());
    assert_eq!(allowed_places(&ip(OWN, udp([1, 4789], &[0; 100])), 84).len(), 20);
    assert_eq!(allowed_places(&bootp(OWN[0], OWN[0], "0.0.0.0", MAC), 34), [6]);
    assert!(allowed_places(&bootp(OWN[0], OWN[0], "0.0.0.0", MAC), 60).is_empty());
    assert_eq!(allowed_places(&discovery(136, OWN_V6[0], OWN_V6[0]), 54), [2]);
    assert!(allowed_places(&arp(1, OWN[0]), 14).is_empty());
}

#[test]
fn the_ranges_hold_exactly_the_addresses_of_their_prefixes() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..300 {
        let prefix = |_| IpNet::new([10, 0, 0, random.u8(..)].into(), random.u8(25..=32)).unwrap().trunc();
        let prefixes: Vec<_> = (0..8).map(prefix).chain(["::/0".parse().unwrap()]).collect();
        let ranges = AddressRanges::of(&prefixes);
        for address in (0..=255).map(|last| std::net::IpAddr::from([10, 0, 0, last])) {
            assert_eq!(ranges.contains(address.into()), prefixes.iter().any(|prefix| prefix.contains(&address)));
        }
    }
}
