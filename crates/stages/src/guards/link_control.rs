//! The messages by which hosts get addresses, and find their neighbours, routers and groups.

use std::ops::Range;

use vuswitch_core::packet::summary::{IpSummary, TransportSummary};
use vuswitch_core::packet::transport::{DHCP_PORTS, IGMP};

pub(super) const SOURCE_MAC: Range<usize> = 6..12;
/// In what follows the checksum of a neighbour solicitation or advertisement.
pub(super) const TARGET_AT: usize = 4;

const V4_SERVER: u16 = DHCP_PORTS[0];
const V4_CLIENT: u16 = DHCP_PORTS[1];
const V6_SERVER: u16 = DHCP_PORTS[2];
const V6_CLIENT: u16 = DHCP_PORTS[3];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LinkControl<'a> {
    /// With the start of its payload.
    ToDhcpServer(&'a [u8]),
    /// What a server or a relay sends.
    FromDhcpServer,
    /// With what follows its checksum, here and below.
    RouterSolicitation(&'a [u8]),
    NeighbourSolicitation(&'a [u8]),
    NeighbourAdvertisement(&'a [u8]),
    RouterAdvertisement,
    Redirect,
    /// Of IGMP or MLD.
    Membership,
}

impl<'a> LinkControl<'a> {
    /// What a receiver could take the packet for.
    pub fn of(packet: &IpSummary<'a>) -> Option<Self> {
        const BOOT_REPLY: u8 = 2;
        const RELAY_FORWARD: u8 = 12;
        const RELAY_REPLY: u8 = 13;
        let is_v4 = packet.source.is_v4();
        match packet.transport {
            TransportSummary::Udp { ports: [_, to], dhcp } => match (is_v4, to, dhcp) {
                (true, V4_CLIENT, _) | (true, V4_SERVER, [BOOT_REPLY, ..]) => Some(Self::FromDhcpServer),
                (false, V6_CLIENT, _) | (false, V6_SERVER, [RELAY_FORWARD | RELAY_REPLY, ..]) => {
                    Some(Self::FromDhcpServer)
                }
                (true, V4_SERVER, _) | (false, V6_SERVER, _) => Some(Self::ToDhcpServer(dhcp)),
                _ => None,
            },
            TransportSummary::Icmp { kind, body } => match (is_v4, kind) {
                (false, 130..=132 | 143) => Some(Self::Membership),
                (false, 133) => Some(Self::RouterSolicitation(body)),
                (false, 134) | (true, 9) => Some(Self::RouterAdvertisement),
                (false, 135) => Some(Self::NeighbourSolicitation(body)),
                (false, 136) => Some(Self::NeighbourAdvertisement(body)),
                (false, 137) | (true, 5) => Some(Self::Redirect),
                _ => None,
            },
            _ => (is_v4 && packet.protocol == IGMP).then_some(Self::Membership),
        }
    }

    /// Whether the packet is sent as its protocol prescribes, and so needs no rule.
    pub fn is_regular(self, packet: &IpSummary<'_>) -> bool {
        let is_whole = packet.fragment.is_none();
        match (self, packet.transport) {
            (_, TransportSummary::Udp { ports: [from, _], .. }) if packet.source.is_v4() => {
                matches!(from, V4_SERVER | V4_CLIENT)
            }
            (_, TransportSummary::Udp { ports: [from, _], .. }) => {
                matches!(from, V6_SERVER | V6_CLIENT) || is_link_local(packet.source.0)
            }
            (Self::Membership, _) => is_whole && packet.hop_limit == 1 && packet.destination.unpacked().is_multicast(),
            // No router has forwarded it (RFC 4861), and it is not fragmented (RFC 6980).
            _ => is_whole && packet.hop_limit == u8::MAX && !packet.source.is_v4(),
        }
    }
}

pub(super) fn is_link_local(address: u128) -> bool {
    std::net::Ipv6Addr::from_bits(address).is_unicast_link_local()
}

/// By modified EUI-64 (RFC 4291).
pub(super) fn interface_id_of(mac: &[u8]) -> u64 {
    u64::from_be_bytes([mac[0] ^ 2, mac[1], mac[2], 0xff, 0xfe, mac[3], mac[4], mac[5]])
}
