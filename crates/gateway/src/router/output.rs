//! Sends packets to guests.

use std::net::{IpAddr, SocketAddr};

use smoltcp::wire::{EthernetProtocol, IpProtocol, Ipv4Packet};
use vuswitch_core::MacAddr;
use vuswitch_core::offload::Offload;

use super::host::{HostIo, IcmpReport};
use super::packet::{self, FRAGMENT_HEADER, IpEnvelope, UDP_HEADER, WholePacket};
use crate::subnets::Subnets;

const ETHERNET_HEADER: usize = 14;
const TCP_CHECKSUM_AT: usize = 16;
/// How much of a packet an error quotes, so that it fits the least MTU of IPv4.
const QUOTED: usize = 548;

#[derive(Clone, Copy)]
pub enum IcmpProblem {
    HostUnreachable,
    BeyondScope,
    Prohibited,
    PortUnreachable,
    UnknownProtocol,
    OutOfHops,
}

pub struct FrameOutput {
    pub host: Box<dyn HostIo>,
    pub subnets: Subnets,
    pub mtu: usize,
    /// Its own alone. Another switch's gateway has the others too, so that switch would drop probes from them.
    pub probe_mac: MacAddr,
    next_fragment_id: u32,
}

impl FrameOutput {
    pub fn new(mut host: Box<dyn HostIo>, subnets: Subnets, mtu: usize) -> Self {
        let [a, b, c, d, ..] = host.random().to_le_bytes();
        Self { host, subnets, mtu, probe_mac: MacAddr([0x52, 0x57, a, b, c, d]), next_fragment_id: 0 }
    }

    pub fn frame(&mut self, to: MacAddr, from: MacAddr, kind: EthernetProtocol, payload: &[u8], offload: Offload) {
        let mut header = [0; ETHERNET_HEADER];
        header[..6].copy_from_slice(&to.0);
        header[6..12].copy_from_slice(&from.0);
        header[12..].copy_from_slice(&u16::from(kind).to_be_bytes());
        self.host.transmit(offload, [&header, payload]);
    }

    fn packet(&mut self, to: MacAddr, source: IpAddr, packet: &[u8], offload: Offload) {
        let kind = if source.is_ipv4() { EthernetProtocol::Ipv4 } else { EthernetProtocol::Ipv6 };
        self.frame(to, self.subnets.mac_for(source), kind, packet, offload);
    }

    /// Leaves the checksum of a TCP packet to the switch, and with a `segment_size` also its segmentation.
    pub fn tcp(&mut self, to: MacAddr, envelope: IpEnvelope, packet: &mut [u8], segment_size: Option<u16>) {
        let start = envelope.header_len();
        let segment = &mut packet[start..];
        let sum = envelope.pseudo_header_sum(segment.len());
        segment[TCP_CHECKSUM_AT..][..2].copy_from_slice(&sum.to_be_bytes());
        let header_len = usize::from(segment[12] >> 4) * 4;
        let offload = Offload::of_tcp(envelope.source.is_ipv4(), ETHERNET_HEADER + start, header_len, segment_size);
        self.packet(to, envelope.source, packet, offload);
    }

    /// In fragments, if it must be.
    pub fn ip(&mut self, to: MacAddr, envelope: IpEnvelope, payload: &[u8]) {
        if envelope.header_len() + payload.len() <= self.mtu {
            return self.packet(to, envelope.source, &envelope.wrap(payload), Offload::NONE);
        }
        self.next_fragment_id = self.next_fragment_id.wrapping_add(1);
        let id = self.next_fragment_id;
        let size = (self.mtu - envelope.header_len() - FRAGMENT_HEADER) & !7;
        for (piece, offset) in payload.chunks(size).zip((0..).step_by(size)) {
            let has_more = offset + piece.len() < payload.len();
            let mut fragment;
            if envelope.source.is_ipv4() {
                fragment = envelope.wrap(piece);
                let mut header = Ipv4Packet::new_unchecked(&mut fragment[..]);
                header.set_ident(id as u16);
                header.set_dont_frag(false);
                header.set_more_frags(has_more);
                header.set_frag_offset(offset as u16);
                header.fill_checksum();
            } else {
                let place = (offset as u16 | u16::from(has_more)).to_be_bytes();
                let payload = [&[envelope.protocol.into(), 0][..], &place, &id.to_be_bytes(), piece].concat();
                fragment = IpEnvelope { protocol: IpProtocol::Ipv6Frag, ..envelope }.wrap(&payload);
            }
            self.packet(to, envelope.source, &fragment, Offload::NONE);
        }
    }

    pub fn udp(&mut self, mac: MacAddr, from: SocketAddr, to: SocketAddr, payload: &[u8]) {
        // A forward can bring IPv4 a datagram that only IPv6 holds.
        if from.is_ipv6() || 20 + UDP_HEADER + payload.len() <= u16::MAX.into() {
            let (envelope, datagram) = packet::udp(from, to, payload);
            self.ip(mac, envelope, &datagram);
        }
    }

    /// `body` is what follows the checksum.
    pub fn icmp(&mut self, to: MacAddr, envelope: IpEnvelope, [kind, code]: [u8; 2], body: &[&[u8]]) {
        let mut message = vec![kind, code, 0, 0];
        message.extend(body.concat());
        let sum = envelope.checksum(&message);
        message[2..4].copy_from_slice(&sum.to_be_bytes());
        self.ip(to, envelope, &message);
    }

    /// Passes on an error about a packet of `guest`.
    pub fn report(&mut self, to: MacAddr, guest: IpAddr, report: IcmpReport, packet: &[u8]) {
        let body = [&report.detail.to_be_bytes()[..], &packet[..packet.len().min(QUOTED)]];
        self.icmp(to, IpEnvelope::icmp(report.from, guest), [report.kind, report.code], &body);
    }

    /// The router's own error about a packet.
    pub fn reject(&mut self, to: MacAddr, packet: &WholePacket<'_>, problem: IcmpProblem) {
        const NEXT_HEADER_AT: u32 = 6;
        let guest = packet.envelope.source;
        let (kind, code, detail) = match (problem, guest.is_ipv4()) {
            (IcmpProblem::HostUnreachable | IcmpProblem::BeyondScope, true) => (3, 1, 0),
            (IcmpProblem::UnknownProtocol, true) => (3, 2, 0),
            (IcmpProblem::PortUnreachable, true) => (3, 3, 0),
            (IcmpProblem::Prohibited, true) => (3, 13, 0),
            (IcmpProblem::OutOfHops, true) => (11, 0, 0),
            (IcmpProblem::HostUnreachable, false) => (1, 0, 0),
            (IcmpProblem::Prohibited, false) => (1, 1, 0),
            (IcmpProblem::BeyondScope, false) => (1, 2, 0),
            (IcmpProblem::PortUnreachable, false) => (1, 4, 0),
            (IcmpProblem::OutOfHops, false) => (3, 0, 0),
            (IcmpProblem::UnknownProtocol, false) => (4, 1, NEXT_HEADER_AT),
        };
        self.report(to, guest, IcmpReport { from: self.subnets.router_for(guest), kind, code, detail }, packet.bytes);
    }
}
