//! TCP and UDP.

pub(crate) const TCP: u8 = 6;
pub(crate) const UDP: u8 = 17;

/// In both, the two ports are the first four bytes.
pub(crate) const PORTS_LEN: usize = 4;
pub(crate) const DESTINATION_PORT_AT: usize = 2;

pub(crate) const UDP_LENGTH_AT: usize = 4;
pub(crate) const UDP_CHECKSUM_AT: u16 = 6;
pub(crate) const UDP_HEADER: usize = 8;

pub(crate) const TCP_SEQUENCE_AT: usize = 4;
const TCP_OFFSET_AT: usize = 12;
pub(crate) const TCP_FLAGS_AT: usize = 13;
pub(crate) const TCP_CHECKSUM_AT: u16 = 16;
const SHORTEST_TCP_HEADER: usize = 20;
pub(crate) const LONGEST_TCP_HEADER: usize = 60;

pub(crate) fn tcp_header_len(segment: &[u8]) -> Option<usize> {
    Some(usize::from(segment.get(TCP_OFFSET_AT)? >> 4) * 4).filter(|&len| len >= SHORTEST_TCP_HEADER)
}
