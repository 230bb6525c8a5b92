//! What a frame carries, as far as a decision about it may depend on that.
//!
//! A summary is read from the snapshot alone, and holds for every packet that a receiver can make of the frame. A frame
//! that receivers could read in different ways, or whose offloads could change what was read, has none.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::ethernet::{self, ARP, IPV4, IPV6, REVERSE_ARP, TAG, TYPE_AT, VLAN_BITS, field};
use super::ip::*;
use super::transport::*;
use crate::Frame;
use crate::frame::offload::Offload;

/// How much of an ICMP message is read. That is enough for the headers that an error quotes.
const ICMP_READ: usize = 136;
/// How much of a DHCP message is: up to the end of BOOTP's client address.
const DHCP_READ: usize = 34;
const ARP_LEN: usize = 28;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameSummary<'a> {
    Ip(IpSummary<'a>),
    /// Or reverse ARP.
    Arp {
        is_request: bool,
        sender: PackedIp,
    },
    /// Neither, and nothing that is known to carry them.
    Other,
}

/// An address of either version in one number, with IPv4 mapped into IPv6.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PackedIp(pub u128);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpSummary<'a> {
    /// The numbers of its VLANs, 12 bits each. A tag that has only a priority adds none.
    pub vlans: u32,
    pub source: PackedIp,
    pub destination: PackedIp,
    pub hop_limit: u8,
    /// Behind any extension headers.
    pub protocol: u8,
    /// It is to travel on from its destination.
    pub is_source_routed: bool,
    pub fragment: Option<IpFragment>,
    pub transport: TransportSummary<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpFragment {
    pub id: u32,
    /// In bytes.
    pub offset: u16,
    pub len: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransportSummary<'a> {
    /// The source port, and then the destination port.
    Tcp { ports: [u16; 2], flags: u8 },
    /// `dhcp` is the start of a payload for one of DHCP's ports, unless that is fragmented or to be segmented.
    Udp { ports: [u16; 2], dhcp: &'a [u8] },
    /// Of the packet's version of IP. `body` is the start of what follows the checksum, and has at least four bytes.
    Icmp { kind: u8, body: &'a [u8] },
    /// Another protocol, or a fragment other than the first.
    Opaque,
}

/// A frame's tags, however many there are, and the type behind them.
pub struct VlanStack {
    /// Those that are not 0.
    vlans: [Option<u16>; 2],
    /// `None` if the tags reach beyond what can be read.
    ether_type: Option<u16>,
}

impl VlanStack {
    pub fn of(frame: Frame<'_>) -> Self {
        let head =
            if field(frame.head(), TYPE_AT).is_some_and(ethernet::is_tag) { frame.long_head() } else { frame.head() };
        let places = || (TYPE_AT..).step_by(TAG);
        let tags = places().take_while(|&at| field(head, at).is_some_and(ethernet::is_tag));
        let mut vlans = tags.filter_map(|at| field(head, at + 2)).map(|tag| tag & VLAN_BITS).filter(|&vlan| vlan != 0);
        let ether_type = places().map_while(|at| field(head, at)).find(|&kind| !ethernet::is_tag(kind));
        Self { vlans: [vlans.next(), vlans.next()], ether_type }
    }

    /// Whether a plain receiver in that VLAN, or in none for 0, could take the frame for IP or ARP.
    pub fn may_be_ip_in(&self, vlan: u16) -> bool {
        self.vlans == [Some(vlan).filter(|&vlan| vlan != 0), None]
            && matches!(self.ether_type, None | Some(IPV4 | IPV6 | ARP))
    }
}

impl PackedIp {
    const MAPPED: u128 = 0xffff << 32;

    #[inline(always)]
    pub fn v4(bytes: &[u8]) -> Option<Self> {
        Some(Self(Self::MAPPED | u128::from(u32::from_be_bytes(*bytes.first_chunk()?))))
    }

    /// `None` too for a mapped address, which could pass for one of IPv4.
    #[inline(always)]
    pub fn v6(bytes: &[u8]) -> Option<Self> {
        Some(Self(u128::from_be_bytes(*bytes.first_chunk()?))).filter(|address| !address.is_v4())
    }

    #[inline(always)]
    pub fn is_v4(self) -> bool {
        self.0 >> 32 == Self::MAPPED >> 32
    }

    pub fn unpacked(self) -> IpAddr {
        if self.is_v4() { Ipv4Addr::from_bits(self.0 as u32).into() } else { Ipv6Addr::from_bits(self.0).into() }
    }
}

impl From<IpAddr> for PackedIp {
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => Self(address.to_ipv6_mapped().to_bits()),
            IpAddr::V6(address) => Self(address.to_bits()),
        }
    }
}

impl<'a> FrameSummary<'a> {
    /// Of a frame that has been validated. It extends the snapshot if it must.
    #[inline(never)]
    pub fn of(frame: Frame<'a>) -> Option<Self> {
        let read = |bytes| Self::read(CopiedStart { bytes, len: frame.len() }, frame.offload());
        read(frame.head()).or_else(|| read(frame.long_head()))
    }

    fn read(frame: CopiedStart<'a>, offload: &Offload) -> Option<Self> {
        let (ether_type, start) = ethernet::payload(frame.bytes)?;
        let payload = frame.after(start)?;
        match ether_type {
            IPV4 | IPV6 => {
                let (mut packet, segment) = read_ip(payload, ether_type == IPV4, offload.is_segmented())?;
                packet.vlans = vlans(frame.bytes, start);
                let mut read_len = 0;
                if packet.fragment.is_none_or(|fragment| fragment.offset == 0) {
                    let is_whole = packet.fragment.is_none() && !offload.is_segmented();
                    (packet.transport, read_len) = read_transport(&packet, segment, is_whole)?;
                }
                let is_kept = !offload.is_requested() || is_kept_by(offload, &packet, start + segment.at, read_len);
                is_kept.then_some(Self::Ip(packet))
            }
            _ if offload.is_requested() => None,
            ARP | REVERSE_ARP => read_arp(payload.first(ARP_LEN)?),
            _ => (!may_carry_ip(ether_type, payload)?).then_some(Self::Other),
        }
    }
}

impl<'a> IpSummary<'a> {
    /// A short cut to [`FrameSummary::of`], for TCP and UDP without options, fragments or DHCP. `None` for all else.
    #[inline(always)]
    pub fn of_usual(frame: Frame<'a>) -> Option<Self> {
        const V4_WITHOUT_OPTIONS: u8 = 0x45;
        let head = frame.head();
        let (ether_type, start) = ethernet::payload(head)?;
        let offload = frame.offload();
        let (bytes, header_len, stated_len, protocol, hop_limit, source, destination) = if ether_type == IPV4 {
            let (ip, rest) = head.get(start..)?.split_first_chunk::<V4_HEADER>()?;
            if ip[0] != V4_WITHOUT_OPTIONS || field(ip, V4_FRAGMENT_AT)? & V4_FRAGMENT_BITS != 0 {
                return None;
            }
            let source = PackedIp::v4(&ip[V4_ADDRESSES])?;
            let destination = PackedIp::v4(&ip[V4_ADDRESSES][4..])?;
            let len = usize::from(field(ip, V4_LENGTH_AT)?).checked_sub(V4_HEADER)?;
            (rest, V4_HEADER, len, ip[V4_PROTOCOL_AT], ip[V4_HOP_LIMIT_AT], source, destination)
        } else if ether_type == IPV6 {
            let fits = start == ethernet::HEADER && head.get(start + V6_NEXT_HEADER_AT) == Some(&UDP);
            let head = if fits { head } else { frame.long_head() };
            let (ip, rest) = head.get(start..)?.split_first_chunk::<V6_HEADER>().filter(|(ip, _)| ip[0] >> 4 == 6)?;
            let source = PackedIp::v6(&ip[V6_ADDRESSES])?;
            let destination = PackedIp::v6(&ip[V6_ADDRESSES][16..])?;
            let len = usize::from(field(ip, V6_LENGTH_AT)?);
            (rest, V6_HEADER, len, ip[V6_NEXT_HEADER_AT], ip[V6_HOP_LIMIT_AT], source, destination)
        } else {
            return None;
        };
        let ports = ports(bytes)?;
        let (transport, least_len, checksum_at) = match protocol {
            TCP => (
                TransportSummary::Tcp { ports, flags: *bytes.get(TCP_FLAGS_AT)? },
                tcp_header_len(bytes)?,
                TCP_CHECKSUM_AT,
            ),
            UDP if !DHCP_PORTS.contains(&ports[1]) => {
                (TransportSummary::Udp { ports, dhcp: &[] }, UDP_HEADER, UDP_CHECKSUM_AT)
            }
            _ => return None,
        };
        let transport_at = start + header_len;
        let is_whole = least_len <= stated_len && transport_at + stated_len <= frame.len();
        let is_kept = !offload.is_requested()
            || offload.checksum_start() == transport_at && offload.checksum_offset == checksum_at;
        let vlans = vlans(head, start);
        (is_whole && is_kept).then_some(Self {
            vlans,
            source,
            destination,
            hop_limit,
            protocol,
            is_source_routed: false,
            fragment: None,
            transport,
        })
    }

    /// The packet that this one quotes, if this is an ICMP error. Its TCP flags are not known.
    pub fn quoted(&self) -> Option<Self> {
        let TransportSummary::Icmp { kind, body } = self.transport else { return None };
        let is_v4 = self.source.is_v4();
        // Unreachable, too big, out of time, and bad parameter.
        let is_error = if is_v4 { matches!(kind, 3 | 11 | 12) } else { matches!(kind, 1..=4) };
        if !is_error || self.fragment.is_some() {
            return None;
        }
        let bytes = body.get(4..)?;
        let (mut packet, segment) = read_ip(CopiedStart { bytes, len: bytes.len() }, is_v4, true)?;
        let header = segment.bytes.first(UDP_HEADER).filter(|_| packet.fragment.is_none_or(|it| it.offset == 0))?;
        packet.vlans = self.vlans;
        packet.transport = match packet.protocol {
            TCP => TransportSummary::Tcp { ports: ports(header)?, flags: 0 },
            UDP => TransportSummary::Udp { ports: ports(header)?, dhcp: &[] },
            _ if packet.is_icmp() => TransportSummary::Icmp { kind: header[0], body: &header[ICMP_BODY_AT..] },
            _ => TransportSummary::Opaque,
        };
        Some(packet)
    }

    pub fn is_icmp(&self) -> bool {
        self.protocol == if self.source.is_v4() { ICMP } else { ICMP_V6 }
    }
}

/// Something `len` bytes long, of which `bytes` have been copied.
#[derive(Clone, Copy)]
struct CopiedStart<'a> {
    bytes: &'a [u8],
    len: usize,
}

impl<'a> CopiedStart<'a> {
    fn after(self, start: usize) -> Option<Self> {
        Some(Self { bytes: self.bytes.get(start..).unwrap_or_default(), len: self.len.checked_sub(start)? })
    }

    fn cut_to(self, len: usize) -> Option<Self> {
        (len <= self.len).then(|| Self { bytes: &self.bytes[..len.min(self.bytes.len())], len })
    }

    fn first(self, len: usize) -> Option<&'a [u8]> {
        self.bytes.get(..len)
    }

    /// As many bytes as it has, up to `len`. `None` if not all of those have been copied.
    fn up_to(self, len: usize) -> Option<&'a [u8]> {
        self.first(len.min(self.len))
    }
}

/// What follows the IP headers, and how far into the packet.
#[derive(Clone, Copy)]
struct TransportBytes<'a> {
    bytes: CopiedStart<'a>,
    at: usize,
}

#[inline(always)]
fn vlans(frame: &[u8], payload_at: usize) -> u32 {
    let mut vlans = 0;
    let mut at = TYPE_AT + 2;
    while at < payload_at {
        if let Some(vlan @ 1..) = field(frame, at).map(|tag| tag & VLAN_BITS) {
            vlans = vlans << VLAN_BITS.count_ones() | u32::from(vlan);
        }
        at += TAG;
    }
    vlans
}

#[inline(always)]
fn ports(header: &[u8]) -> Option<[u16; 2]> {
    let &[a, b, c, d] = header.first_chunk()?;
    Some([u16::from_be_bytes([a, b]), u16::from_be_bytes([c, d])])
}

fn may_carry_ip(ether_type: u16, payload: CopiedStart<'_>) -> Option<bool> {
    const JUMBO_LLC: u16 = 0x8870;
    const SNAP: u8 = 0xaa;
    /// More tags, MPLS, a PPPoE session, 802.1ah, 802.1BR, VN-Tag and NSH.
    const WRAPPERS: [u16; 9] = [0x9200, 0x9300, 0x8847, 0x8848, 0x8864, 0x88e7, 0x893f, 0x8926, 0x894f];
    if ether_type >= 0x600 && ether_type != JUMBO_LLC {
        return Some(ethernet::is_tag(ether_type) || WRAPPERS.contains(&ether_type));
    }
    Some(match payload.up_to(8)? {
        // The organisations under which SNAP holds an EtherType.
        [access_point, _, _, 0, 0, 0 | 0xf8, ..] if access_point & !1 == SNAP => true,
        // Those of IP and of ARP.
        [access_point, ..] => matches!(access_point & !1, 0x06 | 0x98),
        [] => false,
    })
}

fn read_arp(packet: &[u8]) -> Option<FrameSummary<'_>> {
    const SENDER_AT: usize = 14;
    // Other lengths of addresses would move the sender's.
    let &[_, _, 0x08, 0x00, 6, 4, 0, operation, ..] = packet else { return None };
    Some(FrameSummary::Arp { is_request: matches!(operation, 1 | 3), sender: PackedIp::v4(&packet[SENDER_AT..])? })
}

/// Leaves the VLANs and the transport unset. The stated length means nothing in a quotation, or before segmentation.
fn read_ip(packet: CopiedStart<'_>, is_v4: bool, ignores_len: bool) -> Option<(IpSummary<'_>, TransportBytes<'_>)> {
    let (summary, segment) = if is_v4 { read_v4(packet, ignores_len) } else { read_v6(packet, ignores_len) }?;
    // Such a fragment could replace the flags of the first (RFC 1858).
    let overlaps_tcp = |fragment: IpFragment| (1..SHORTEST_TCP_HEADER).contains(&fragment.offset.into());
    (summary.protocol != TCP || !summary.fragment.is_some_and(overlaps_tcp)).then_some((summary, segment))
}

fn read_v4(packet: CopiedStart<'_>, ignores_len: bool) -> Option<(IpSummary<'_>, TransportBytes<'_>)> {
    let first = *packet.bytes.first()?;
    let at = usize::from(first & 0xf) * 4;
    let header = packet.first(at).filter(|_| first >> 4 == 4 && at >= V4_HEADER)?;
    let packet = if ignores_len { packet } else { packet.cut_to(field(header, V4_LENGTH_AT)?.into())? };
    let bytes = packet.after(at)?;
    let fragment_bits = field(header, V4_FRAGMENT_AT)? & V4_FRAGMENT_BITS;
    let fragment =
        IpFragment { id: field(header, V4_ID_AT)?.into(), offset: fragment_bits << 3, len: bytes.len as u16 };
    let mut is_source_routed = false;
    let mut options = &header[V4_HEADER..];
    while let Some(&option) = options.first().filter(|&&option| option != V4_END_OF_OPTIONS) {
        let len = if option == V4_PADDING { 1 } else { *options.get(1).filter(|&&len| len >= 2)? };
        is_source_routed |= V4_SOURCE_ROUTES.contains(&option);
        options = options.get(len.into()..)?;
    }
    let summary = IpSummary {
        vlans: 0,
        source: PackedIp::v4(&header[V4_ADDRESSES])?,
        destination: PackedIp::v4(&header[V4_ADDRESSES][4..])?,
        hop_limit: header[V4_HOP_LIMIT_AT],
        protocol: header[V4_PROTOCOL_AT],
        is_source_routed,
        fragment: (fragment_bits != 0).then_some(fragment),
        transport: TransportSummary::Opaque,
    };
    Some((summary, TransportBytes { bytes, at }))
}

fn read_v6(packet: CopiedStart<'_>, ignores_len: bool) -> Option<(IpSummary<'_>, TransportBytes<'_>)> {
    const FRAGMENT: u8 = 44;
    const AUTHENTICATION: u8 = 51;
    /// Mobility, HIP, Shim6 and two for experiments.
    const RARE_EXTENSIONS: [u8; 5] = [135, 139, 140, 253, 254];
    let is_extension = |protocol| {
        matches!(protocol, V6_HOP_BY_HOP | V6_ROUTING | V6_DESTINATION_OPTIONS | FRAGMENT | AUTHENTICATION)
            || RARE_EXTENSIONS.contains(&protocol)
    };
    let header = packet.first(V6_HEADER).filter(|header| header[0] >> 4 == 6)?;
    let stated_len = V6_HEADER + usize::from(field(header, V6_LENGTH_AT)?);
    let packet = if ignores_len { packet } else { packet.cut_to(stated_len)? };
    let mut summary = IpSummary {
        vlans: 0,
        source: PackedIp::v6(&header[V6_ADDRESSES])?,
        destination: PackedIp::v6(&header[V6_ADDRESSES][16..])?,
        hop_limit: header[V6_HOP_LIMIT_AT],
        protocol: header[V6_NEXT_HEADER_AT],
        is_source_routed: false,
        fragment: None,
        transport: TransportSummary::Opaque,
    };
    let mut at = V6_HEADER;
    while is_extension(summary.protocol) {
        // Behind a fragment header, the headers are data that another fragment could replace.
        let rest = packet.after(at).filter(|_| summary.fragment.is_none())?;
        let units = usize::from(*rest.bytes.get(1)?);
        let extension = rest.first(match summary.protocol {
            FRAGMENT => 8,
            AUTHENTICATION => (units.max(1) + 2) * 4,
            _ => (units + 1) * 8,
        })?;
        match summary.protocol {
            FRAGMENT => {
                let id = u32::from_be_bytes(*extension.last_chunk()?);
                let len = (rest.len - extension.len()) as u16;
                summary.fragment = Some(IpFragment { id, offset: field(extension, 2)? & !7, len });
            }
            V6_ROUTING => summary.is_source_routed |= extension[3] != 0,
            V6_DESTINATION_OPTIONS if has_home_address(&extension[2..])? => return None,
            AUTHENTICATION if units == 0 => return None,
            _ => {}
        }
        summary.protocol = extension[0];
        at += extension.len();
    }
    Some((summary, TransportBytes { bytes: packet.after(at)?, at }))
}

/// Mobile IPv6 takes the address in that option for the packet's source.
fn has_home_address(mut options: &[u8]) -> Option<bool> {
    const PADDING: u8 = 0;
    const HOME_ADDRESS: u8 = 201;
    loop {
        options = match options {
            [] => return Some(false),
            [HOME_ADDRESS, ..] => return Some(true),
            [PADDING, rest @ ..] => rest,
            [_, rest @ ..] => rest.get(1 + usize::from(*rest.first()?)..)?,
        };
    }
}

/// Also returns how many bytes it rests on.
fn read_transport<'a>(
    packet: &IpSummary<'a>,
    TransportBytes { bytes: segment, .. }: TransportBytes<'a>,
    is_whole: bool,
) -> Option<(TransportSummary<'a>, usize)> {
    match packet.protocol {
        TCP => {
            let len = tcp_header_len(segment.bytes).filter(|&len| len <= segment.len)?;
            Some((
                TransportSummary::Tcp { ports: ports(segment.bytes)?, flags: *segment.bytes.get(TCP_FLAGS_AT)? },
                len,
            ))
        }
        UDP => {
            let ports = ports(segment.bytes)?;
            let payload = segment.after(UDP_HEADER)?;
            let dhcp = if is_whole && DHCP_PORTS.contains(&ports[1]) { payload.up_to(DHCP_READ)? } else { &[] };
            Some((TransportSummary::Udp { ports, dhcp }, UDP_HEADER + dhcp.len()))
        }
        _ if packet.is_icmp() => {
            let message = segment.up_to(ICMP_READ).filter(|message| message.len() >= ICMP_HEADER)?;
            Some((TransportSummary::Icmp { kind: message[0], body: &message[ICMP_BODY_AT..] }, message.len()))
        }
        _ => Some((TransportSummary::Opaque, 0)),
    }
}

/// Whether the offload leaves alone what was read, whoever finishes it. A tunnel's inner checksum lies beyond that.
fn is_kept_by(offload: &Offload, packet: &IpSummary<'_>, transport_at: usize, read_len: usize) -> bool {
    let own_checksum_at = match packet.transport {
        TransportSummary::Tcp { .. } => Some(TCP_CHECKSUM_AT),
        TransportSummary::Udp { .. } => Some(UDP_CHECKSUM_AT),
        TransportSummary::Icmp { .. } => Some(ICMP_CHECKSUM_AT),
        TransportSummary::Opaque => None,
    };
    let start = offload.checksum_start();
    let is_own = start == transport_at && own_checksum_at == Some(offload.checksum_offset);
    let is_beyond = start >= transport_at + read_len && !offload.is_segmented();
    packet.fragment.is_none() && (is_own || is_beyond)
}
