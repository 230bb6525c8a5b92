//! TCP, UDP and ICMP.

pub const ICMP: u8 = 1;
pub const IGMP: u8 = 2;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const ICMP_V6: u8 = 58;

/// In TCP and UDP, the two ports are the first four bytes.
pub(crate) const PORTS_LEN: usize = 4;
pub(crate) const DESTINATION_PORT_AT: usize = 2;

pub(crate) const UDP_LENGTH_AT: usize = 4;
pub(crate) const UDP_CHECKSUM_AT: u16 = 6;
pub(crate) const UDP_HEADER: usize = 8;
/// The servers' and the clients' ports, for IPv4 and for IPv6.
pub const DHCP_PORTS: [u16; 4] = [67, 68, 547, 546];

pub(crate) const ICMP_CHECKSUM_AT: u16 = 2;
pub(crate) const ICMP_BODY_AT: usize = 4;
pub(crate) const ICMP_HEADER: usize = 8;

pub(crate) const TCP_SEQUENCE_AT: usize = 4;
const TCP_OFFSET_AT: usize = 12;
pub(crate) const TCP_FLAGS_AT: usize = 13;
pub(crate) const TCP_CHECKSUM_AT: u16 = 16;
pub(crate) const SHORTEST_TCP_HEADER: usize = 20;
pub(crate) const LONGEST_TCP_HEADER: usize = 60;

#[inline]
pub(crate) fn tcp_header_len(segment: &[u8]) -> Option<usize> {
    Some(usize::from(segment.get(TCP_OFFSET_AT)? >> 4) * 4).filter(|&len| len >= SHORTEST_TCP_HEADER)
}
