//! Reads and writes IP packets of either version.

use std::net::{IpAddr, SocketAddr};

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{IpProtocol, IpRepr, Ipv4Packet, Ipv6Packet, checksum};

pub const HOP_LIMIT: u8 = 64;
pub const UDP_HEADER: usize = 8;
pub const FRAGMENT_HEADER: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpEnvelope {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: IpProtocol,
    pub hop_limit: u8,
}

#[derive(Clone, Copy)]
pub struct WholePacket<'a> {
    pub envelope: IpEnvelope,
    /// From its IP header on.
    pub bytes: &'a [u8],
    /// What follows any extension headers.
    pub payload: &'a [u8],
    pub fragment: Option<FragmentPlace>,
}

#[derive(Clone, Copy)]
pub struct FragmentPlace {
    pub id: u32,
    pub offset: usize,
    pub is_last: bool,
}

impl IpEnvelope {
    pub fn new(source: IpAddr, destination: IpAddr, protocol: IpProtocol) -> Self {
        Self { source, destination, protocol, hop_limit: HOP_LIMIT }
    }

    pub fn icmp(source: IpAddr, destination: IpAddr) -> Self {
        Self::new(source, destination, if source.is_ipv4() { IpProtocol::Icmp } else { IpProtocol::Icmpv6 })
    }

    pub fn is_icmp(&self) -> bool {
        self.protocol == Self::icmp(self.source, self.destination).protocol
    }

    pub fn header_len(&self) -> usize {
        if self.source.is_ipv4() { 20 } else { 40 }
    }

    /// A packet with no options. Both addresses are of one version, and the payload fits.
    pub fn wrap(&self, payload: &[u8]) -> Vec<u8> {
        let mut packet = vec![0; self.header_len()];
        IpRepr::new(self.source.into(), self.destination.into(), self.protocol, payload.len(), self.hop_limit)
            .emit(&mut packet[..], &ChecksumCapabilities::default());
        packet.extend_from_slice(payload);
        packet
    }

    pub fn pseudo_header_sum(&self, len: usize) -> u16 {
        match self.protocol {
            IpProtocol::Icmp => 0,
            protocol => checksum::pseudo_header(&self.source.into(), &self.destination.into(), protocol, len as u32),
        }
    }

    /// What must be put in an empty checksum field. It is 0 for a payload whose checksum is right.
    pub fn checksum(&self, payload: &[u8]) -> u16 {
        !checksum::combine(&[self.pseudo_header_sum(payload.len()), checksum::data(payload)])
    }
}

impl<'a> WholePacket<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        match bytes.first()? >> 4 {
            4 => Self::parse_v4(bytes),
            6 => Self::parse_v6(bytes),
            _ => None,
        }
    }

    fn parse_v4(bytes: &'a [u8]) -> Option<Self> {
        let packet = Ipv4Packet::new_checked(bytes).ok().filter(Ipv4Packet::verify_checksum)?;
        let envelope = IpEnvelope::new(packet.src_addr().into(), packet.dst_addr().into(), packet.next_header());
        let place = FragmentPlace {
            id: packet.ident().into(),
            offset: packet.frag_offset().into(),
            is_last: !packet.more_frags(),
        };
        Some(Self {
            envelope: IpEnvelope { hop_limit: packet.hop_limit(), ..envelope },
            bytes: &bytes[..packet.total_len().into()],
            payload: packet.payload(),
            fragment: (place.offset != 0 || !place.is_last).then_some(place),
        })
    }

    fn parse_v6(bytes: &'a [u8]) -> Option<Self> {
        let packet = Ipv6Packet::new_checked(bytes).ok()?;
        let mut protocol = packet.next_header();
        let mut payload = packet.payload();
        let mut fragment = None;
        while matches!(protocol, IpProtocol::HopByHop | IpProtocol::Ipv6Opts) {
            let &[next, units] = payload.first_chunk()?;
            protocol = next.into();
            payload = payload.get(8 * (1 + usize::from(units))..)?;
        }
        if protocol == IpProtocol::Ipv6Frag {
            let (&[next, _, high, low, ref id @ ..], rest) = payload.split_first_chunk::<FRAGMENT_HEADER>()?;
            let offset = u16::from_be_bytes([high, low & !7]).into();
            fragment = Some(FragmentPlace { id: u32::from_be_bytes(*id), offset, is_last: low & 1 == 0 });
            protocol = next.into();
            payload = rest;
        }
        let envelope = IpEnvelope::new(packet.src_addr().into(), packet.dst_addr().into(), protocol);
        let envelope = IpEnvelope { hop_limit: packet.hop_limit(), ..envelope };
        Some(Self { envelope, bytes: &bytes[..packet.total_len()], payload, fragment })
    }

    pub fn has_options(&self) -> bool {
        self.bytes.len() != self.envelope.header_len() + self.payload.len()
    }

    /// The source and the destination of TCP or UDP.
    pub fn ends(&self) -> Option<[SocketAddr; 2]> {
        let &[a, b, c, d] = self.payload.first_chunk()?;
        let ends = [(self.envelope.source, [a, b]), (self.envelope.destination, [c, d])];
        Some(ends.map(|(address, port)| SocketAddr::new(address, u16::from_be_bytes(port))))
    }
}

/// The IP payload of a UDP datagram.
pub fn udp(from: SocketAddr, to: SocketAddr, payload: &[u8]) -> (IpEnvelope, Vec<u8>) {
    let envelope = IpEnvelope::new(from.ip(), to.ip(), IpProtocol::Udp);
    let header = [from.port(), to.port(), (UDP_HEADER + payload.len()) as u16, 0].map(u16::to_be_bytes);
    let mut datagram = [header.as_flattened(), payload].concat();
    let sum = Some(envelope.checksum(&datagram)).filter(|&sum| sum != 0).unwrap_or(0xffff);
    datagram[6..8].copy_from_slice(&sum.to_be_bytes());
    (envelope, datagram)
}
