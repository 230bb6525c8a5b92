//! Names the connection that a packet belongs to, and what the packet does to it.

use std::net::IpAddr;

use vuswitch_core::packet::summary::{IpSummary, PackedIp, TransportSummary};
use vuswitch_core::packet::transport::{ICMP, ICMP_V6, TCP, UDP};
use vuswitch_keys::rules::Service;

const FIN: u8 = 0x01;
const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const ACK: u8 = 0x10;

/// An end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FlowEnd {
    Guest,
    Remote,
}

impl FlowEnd {
    pub const BOTH: [Self; 2] = [Self::Guest, Self::Remote];

    #[inline(always)]
    pub fn other(self) -> Self {
        if self == Self::Guest { Self::Remote } else { Self::Guest }
    }

    /// Puts what belongs to this end, and what belongs to the other, in the order of `BOTH`.
    #[inline(always)]
    fn ordered<T>(self, [own, others]: [T; 2]) -> [T; 2] {
        if self == Self::Guest { [own, others] } else { [others, own] }
    }
}

/// The same in both directions: the guest's address, the remote one, and a word of the ports, protocol and VLANs.
#[derive(Clone, Copy, Debug, Eq)]
pub(super) struct FlowKey(pub [u64; 5]);

impl PartialEq for FlowKey {
    /// The derived comparison would call `memcmp`.
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        self.0.iter().zip(&other.0).fold(0, |difference, (ours, theirs)| difference | ours ^ theirs) == 0
    }
}

impl FlowKey {
    #[inline(always)]
    pub fn of(packet: &IpSummary<'_>, from: FlowEnd) -> Self {
        let ports = match packet.transport {
            TransportSummary::Tcp { ports, .. } | TransportSummary::Udp { ports, .. } => from.ordered(ports),
            // The identifier of an echo.
            TransportSummary::Icmp { body, .. } => [u16::from_be_bytes([body[0], body[1]]); 2],
            TransportSummary::Opaque => [0; 2],
        };
        Self::new(packet, from, u32::from(ports[0]) << 16 | u32::from(ports[1]))
    }

    /// The same for all fragments of one packet.
    pub fn of_fragments(packet: &IpSummary<'_>, from: FlowEnd, id: u32) -> Self {
        Self::new(packet, from, id)
    }

    #[inline(always)]
    fn new(packet: &IpSummary<'_>, from: FlowEnd, ports: u32) -> Self {
        let [PackedIp(guest), PackedIp(remote)] = from.ordered([packet.source, packet.destination]);
        let rest = u64::from(packet.vlans) << 40 | u64::from(packet.protocol) << 32 | u64::from(ports);
        Self([(guest >> 64) as u64, guest as u64, (remote >> 64) as u64, remote as u64, rest])
    }

    #[inline(always)]
    pub fn protocol(&self) -> u8 {
        (self.0[4] >> 32) as u8
    }

    pub fn remote(&self) -> IpAddr {
        PackedIp(u128::from(self.0[2]) << 64 | u128::from(self.0[3])).unpacked()
    }

    /// What `opener` connects to, if it is the one that does.
    pub fn service(&self, opener: FlowEnd) -> Service {
        let port = (self.0[4] >> if opener == FlowEnd::Guest { 0 } else { 16 }) as u16;
        match (self.protocol(), self.remote()) {
            (TCP, _) => Service::Tcp(port),
            (UDP, _) => Service::Udp(port),
            (ICMP, IpAddr::V4(_)) | (ICMP_V6, IpAddr::V6(_)) => Service::Icmp,
            _ => Service::Other,
        }
    }
}

/// What a packet does to its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FlowStep {
    /// A SYN, or an echo request. It is never a reply.
    Open,
    /// A SYN with ACK, or an echo reply. It opens nothing.
    Accept,
    /// Any other packet of a connection.
    Carry,
    Finish,
    Reset,
    /// It belongs to no connection.
    Alone,
}

impl FlowStep {
    #[inline(always)]
    pub fn of(packet: &IpSummary<'_>) -> Self {
        match packet.transport {
            TransportSummary::Tcp { flags, .. } if flags & (FIN | SYN | RST) == 0 => Self::Carry,
            // Whatever other flags it has, some stack opens a connection for it.
            TransportSummary::Tcp { flags, .. } if flags & (SYN | ACK) == SYN => Self::Open,
            TransportSummary::Tcp { flags, .. } if flags & RST != 0 => Self::Reset,
            TransportSummary::Tcp { flags, .. } if flags & SYN != 0 => Self::Accept,
            TransportSummary::Tcp { .. } => Self::Finish,
            TransportSummary::Icmp { kind, .. } => match (packet.source.is_v4(), kind) {
                (true, 8) | (false, 128) => Self::Open,
                (true, 0) | (false, 129) => Self::Accept,
                _ => Self::Alone,
            },
            TransportSummary::Udp { .. } | TransportSummary::Opaque => Self::Carry,
        }
    }
}
