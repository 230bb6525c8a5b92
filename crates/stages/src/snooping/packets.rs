//! The frames of multicast: a group's traffic, and the reports and queries of IGMP (RFC 3376) and MLD (RFC 3810).

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use etherparse::checksum::Sum16BitWords;
use etherparse::{EtherType, IpNumber, Ipv4Header, Ipv6Header, LaxIpSlice};

const ADDRESSES: usize = 12;
const TAG: usize = 4;
const VLAN_BITS: u32 = 0xfff;
const TAG_TYPES: [EtherType; 3] =
    [EtherType::VLAN_TAGGED_FRAME, EtherType::PROVIDER_BRIDGING, EtherType::VLAN_DOUBLE_TAGGED_FRAME];

/// Locally administered, and never seen by the bridge.
const QUERIER_MAC: [u8; 6] = *b"vuswtc";
/// The highest address loses every election, so a querier in the guest stays one.
const QUERIER_V6: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0xffff, 0xffff, 0xffff, 0xffff);
const ALL_HOSTS_V4: Ipv4Addr = Ipv4Addr::new(224, 0, 0, 1);
const ALL_HOSTS_V6: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
/// How long a host may take to answer.
const RESPONSE_MILLISECONDS: u16 = 1000;
const ROBUSTNESS: u8 = 2;
pub(super) const QUERY_INTERVAL_SECONDS: u8 = 125;

const IGMP_QUERY: u8 = 0x11;
const IGMP_V1_REPORT: u8 = 0x12;
const IGMP_V2_REPORT: u8 = 0x16;
const IGMP_LEAVE: u8 = 0x17;
const IGMP_V3_REPORT: u8 = 0x22;
const MLD_QUERY: u8 = 130;
const MLD_V1_REPORT: u8 = 131;
const MLD_DONE: u8 = 132;
const MLD_V2_REPORT: u8 = 143;

/// A frame's VLAN tags without their priorities, outer first. 0 stands for none.
pub(super) type TagStack = [u32; 2];
pub(super) const UNTAGGED: TagStack = [0; 2];

/// An IP packet for a group.
pub(super) struct MulticastPacket {
    pub tags: TagStack,
    pub group: IpAddr,
    /// Whether it is worth reading as IGMP or MLD.
    pub may_be_message: bool,
    ip_start: usize,
}

/// What a host says of one group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Interest {
    Joined,
    Left,
    /// It has given up some of the group's sources, which may have been its last.
    Lessened,
}

impl MulticastPacket {
    /// `None` for any other frame, and for one with more than two tags.
    #[inline]
    pub fn of(head: &[u8]) -> Option<Self> {
        let destination: [u8; 6] = *head.first_chunk()?;
        if destination[0] & 1 == 0 || destination == [0xff; 6] {
            return None;
        }
        let mut tags = UNTAGGED;
        let mut count = 0;
        let mut at = ADDRESSES;
        let ether_type = loop {
            let word = u32::from_be_bytes(bytes_at(head, at)?);
            let ether_type = EtherType((word >> 16) as u16);
            if at == ADDRESSES + 2 * TAG || !TAG_TYPES.contains(&ether_type) {
                break ether_type;
            }
            if word & VLAN_BITS != 0 {
                tags[count] = word & (0xffff_0000 | VLAN_BITS);
                count += 1;
            }
            at += TAG;
        };
        let ip_start = at + 2;
        let (group, may_be_message) = match ether_type {
            EtherType::IPV4 => {
                let header: [u8; Ipv4Header::MIN_LEN] = bytes_at(head, ip_start)?;
                let [_, _, _, _, _, _, _, _, _, protocol, .., a, b, c, d] = header;
                (IpAddr::from([a, b, c, d]), IpNumber(protocol) == IpNumber::IGMP)
            }
            EtherType::IPV6 => {
                let header: [u8; Ipv6Header::LEN] = bytes_at(head, ip_start)?;
                let [_, _, _, _, _, _, next, ..] = header;
                let may_be_mld = [IpNumber::IPV6_HEADER_HOP_BY_HOP, IpNumber::IPV6_ICMP].contains(&IpNumber(next));
                (IpAddr::from(*header.last_chunk::<16>()?), may_be_mld)
            }
            _ => return None,
        };
        group.is_multicast().then_some(Self { tags, group, may_be_message, ip_start })
    }

    /// The IGMP or ICMPv6 message in a private copy of the packet's frame.
    fn message<'f>(&self, frame: &'f [u8]) -> Option<&'f [u8]> {
        let (packet, _) = LaxIpSlice::from_slice(frame.get(self.ip_start..)?).ok()?;
        let payload = packet.payload();
        let expected = if self.group.is_ipv4() { IpNumber::IGMP } else { IpNumber::IPV6_ICMP };
        (payload.ip_number == expected && !payload.fragmented).then_some(payload.payload)
    }

    /// Whether it is a report of an old version. A host that hears one keeps its own back.
    pub fn silences_members(&self, frame: &[u8]) -> bool {
        let reports: &[u8] = if self.group.is_ipv4() { &[IGMP_V1_REPORT, IGMP_V2_REPORT] } else { &[MLD_V1_REPORT] };
        self.message(frame).and_then(<[u8]>::first).is_some_and(|kind| reports.contains(kind))
    }

    /// Shows `note` each group that the packet reports on, as far as it can be read.
    pub fn read_report(&self, frame: &[u8], mut note: impl FnMut(IpAddr, Interest)) -> Option<()> {
        let message = self.message(frame)?;
        match (self.group.is_ipv4(), *message.first()?) {
            (true, IGMP_V1_REPORT | IGMP_V2_REPORT) => note(bytes_at::<4>(message, 4)?.into(), Interest::Joined),
            (true, IGMP_LEAVE) => note(bytes_at::<4>(message, 4)?.into(), Interest::Left),
            (true, IGMP_V3_REPORT) => read_records::<4>(message, note)?,
            (false, MLD_V1_REPORT) => note(bytes_at::<16>(message, 8)?.into(), Interest::Joined),
            (false, MLD_DONE) => note(bytes_at::<16>(message, 8)?.into(), Interest::Left),
            (false, MLD_V2_REPORT) => read_records::<16>(message, note)?,
            _ => {}
        }
        Some(())
    }
}

/// IGMPv3 and MLDv2 differ only in the length of an address.
fn read_records<const ADDRESS: usize>(report: &[u8], mut note: impl FnMut(IpAddr, Interest)) -> Option<()>
where
    IpAddr: From<[u8; ADDRESS]>,
{
    const IS_INCLUDE: u8 = 1;
    const IS_EXCLUDE: u8 = 2;
    const TO_INCLUDE: u8 = 3;
    const TO_EXCLUDE: u8 = 4;
    const ALLOW: u8 = 5;
    const BLOCK: u8 = 6;
    let (&[.., high, low], mut rest) = report.split_first_chunk::<8>()?;
    for _ in 0..u16::from_be_bytes([high, low]) {
        let (&[kind, extra_words, high, low], body) = rest.split_first_chunk()?;
        let group = IpAddr::from(bytes_at::<ADDRESS>(body, 0)?);
        let sources = usize::from(u16::from_be_bytes([high, low]));
        match (kind, sources) {
            (IS_EXCLUDE | TO_EXCLUDE, _) | (IS_INCLUDE | TO_INCLUDE | ALLOW, 1..) => note(group, Interest::Joined),
            (IS_INCLUDE | TO_INCLUDE, 0) => note(group, Interest::Left),
            (BLOCK, 1..) => note(group, Interest::Lessened),
            _ => {}
        }
        rest = body.get((1 + sources) * ADDRESS + usize::from(extra_words) * 4..)?;
    }
    Some(())
}

#[inline]
fn bytes_at<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

/// Whether a group needs joining. Those of the link itself do not.
#[inline]
pub(super) fn needs_joining(group: IpAddr) -> bool {
    const LINK_SCOPE: u8 = 2;
    match group {
        IpAddr::V4(group) => group.is_multicast() && !matches!(group.octets(), [224, 0, 0, _]),
        IpAddr::V6(group) => group.is_multicast() && group.octets()[1] & 0xf > LINK_SCOPE,
    }
}

/// The general queries of IGMPv3 and MLDv2, which hosts of the older versions answer too.
pub(super) fn queries(tags: TagStack) -> [Vec<u8>; 2] {
    let tags: Vec<_> = tags.into_iter().filter(|&tag| tag != 0).flat_map(u32::to_be_bytes).collect();
    let frame = |destination: [u8; 6], ether_type: EtherType, packet: Vec<u8>| {
        let mut frame = [&destination[..], &QUERIER_MAC, &tags, &ether_type.0.to_be_bytes(), &packet].concat();
        frame.resize(frame.len().max(60), 0);
        frame
    };
    [
        frame([1, 0, 0x5e, 0, 0, 1], EtherType::IPV4, igmp_query()),
        frame([0x33, 0x33, 0, 0, 0, 1], EtherType::IPV6, mld_query()),
    ]
}

fn igmp_query() -> Vec<u8> {
    const ROUTER_ALERT: [u8; 4] = [148, 4, 0, 0];
    let tenths = (RESPONSE_MILLISECONDS / 100) as u8;
    let mut query = [IGMP_QUERY, tenths, 0, 0, 0, 0, 0, 0, ROBUSTNESS, QUERY_INTERVAL_SECONDS, 0, 0];
    let checksum = Sum16BitWords::new().add_slice(&query).ones_complement();
    query[2..4].copy_from_slice(&checksum.to_ne_bytes());
    let mut header = Ipv4Header {
        total_len: (Ipv4Header::MIN_LEN + ROUTER_ALERT.len() + query.len()) as u16,
        time_to_live: 1,
        protocol: IpNumber::IGMP,
        // RFC 4541 has a switch use this source, so that it is not taken for a router.
        source: Ipv4Addr::UNSPECIFIED.octets(),
        destination: ALL_HOSTS_V4.octets(),
        options: ROUTER_ALERT.into(),
        ..Ipv4Header::default()
    };
    header.header_checksum = header.calc_header_checksum();
    [&header.to_bytes()[..], &query].concat()
}

fn mld_query() -> Vec<u8> {
    const ROUTER_ALERT: [u8; 8] = [IpNumber::IPV6_ICMP.0, 0, 5, 2, 0, 0, 1, 0];
    let start = [MLD_QUERY, 0, 0, 0];
    let every_group = Ipv6Addr::UNSPECIFIED.octets();
    let end = [ROBUSTNESS, QUERY_INTERVAL_SECONDS, 0, 0];
    let mut query = [&start[..], &RESPONSE_MILLISECONDS.to_be_bytes(), &[0; 2], &every_group, &end].concat();
    let header = Ipv6Header {
        payload_length: (ROUTER_ALERT.len() + query.len()) as u16,
        next_header: IpNumber::IPV6_HEADER_HOP_BY_HOP,
        hop_limit: 1,
        source: QUERIER_V6.octets(),
        destination: ALL_HOSTS_V6.octets(),
        ..Ipv6Header::default()
    };
    let mut addresses = Sum16BitWords::new().add_16bytes(header.source).add_16bytes(header.destination);
    let pseudo_header = addresses.add_4bytes([0, query.len() as u8, 0, IpNumber::IPV6_ICMP.0]);
    let checksum = pseudo_header.add_slice(&query).ones_complement();
    query[2..4].copy_from_slice(&checksum.to_ne_bytes());
    [&header.to_bytes()[..], &ROUTER_ALERT, &query].concat()
}
