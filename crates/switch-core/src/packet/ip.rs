//! IPv4 and IPv6.

use std::ops::Range;

use super::ethernet::{self, IPV4, IPV6, field};

pub(crate) const V4_HEADER: usize = 20;
pub(crate) const V4_LENGTH_AT: usize = 2;
pub(crate) const V4_ID_AT: usize = 4;
pub(crate) const V4_FRAGMENT_AT: usize = 6;
pub(crate) const V4_HOP_LIMIT_AT: usize = 8;
pub(crate) const V4_PROTOCOL_AT: usize = 9;
pub(crate) const V4_CHECKSUM_AT: usize = 10;
pub(crate) const V4_ADDRESSES: Range<usize> = 12..V4_HEADER;
/// The offset, and the flag that more follow.
pub(crate) const V4_FRAGMENT_BITS: u16 = 0x3fff;
pub(crate) const V4_END_OF_OPTIONS: u8 = 0;
pub(crate) const V4_PADDING: u8 = 1;
pub(crate) const V4_SOURCE_ROUTES: [u8; 2] = [131, 137];

pub(crate) const V6_HEADER: usize = 40;
pub(crate) const V6_LENGTH_AT: usize = 4;
pub(crate) const V6_NEXT_HEADER_AT: usize = 6;
pub(crate) const V6_HOP_LIMIT_AT: usize = 7;
pub(crate) const V6_ADDRESSES: Range<usize> = 8..V6_HEADER;
pub(crate) const V6_HOP_BY_HOP: u8 = 0;
pub(crate) const V6_ROUTING: u8 = 43;
pub(crate) const V6_DESTINATION_OPTIONS: u8 = 60;

/// A packet that holds at least its fixed header.
#[derive(Clone, Copy)]
pub(crate) struct IpPacket<'a> {
    bytes: &'a [u8],
    /// Where it starts in its frame.
    pub start: usize,
    pub is_v4: bool,
}

/// What the IP headers say of the transport header behind them.
pub(crate) struct IpPayload<'a> {
    pub protocol: u8,
    /// From the start of the packet.
    pub offset: usize,
    /// A source route moves it out of the fixed header.
    pub final_destination: &'a [u8],
}

impl<'a> IpPacket<'a> {
    #[inline]
    pub fn of_frame(frame: &'a [u8]) -> Option<Self> {
        let (ether_type, start) = ethernet::payload(frame)?;
        let bytes = frame.get(start..)?;
        let is_whole = match ether_type {
            IPV4 => bytes.len() >= V4_HEADER,
            IPV6 => bytes.len() >= V6_HEADER,
            _ => false,
        };
        is_whole.then_some(Self { bytes, start, is_v4: ether_type == IPV4 })
    }

    /// The source, and behind it the destination.
    #[inline]
    pub fn addresses(self) -> &'a [u8] {
        &self.bytes[if self.is_v4 { V4_ADDRESSES } else { V6_ADDRESSES }]
    }

    /// The protocol behind the first header, and where it starts. `None` for a fragment of IPv4.
    #[inline]
    pub fn next_header(self) -> Option<(u8, usize)> {
        if !self.is_v4 {
            return Some((self.bytes[V6_NEXT_HEADER_AT], V6_HEADER));
        }
        let is_fragment = field(self.bytes, V4_FRAGMENT_AT)? & V4_FRAGMENT_BITS != 0;
        (!is_fragment).then(|| (self.bytes[V4_PROTOCOL_AT], usize::from(self.bytes[0] & 0xf) * 4))
    }

    /// Walks the options or the extension headers, which must end where the packet's bytes do.
    pub fn payload(self) -> Option<IpPayload<'a>> {
        let (protocol, offset) = self.next_header()?;
        let final_destination = &self.addresses()[self.addresses().len() / 2..];
        let first = IpPayload { protocol, offset, final_destination };
        match (self.is_v4, self.bytes[0] >> 4) {
            (true, 4) => self.walk_options(first),
            (false, 6) => self.walk_extensions(first),
            _ => None,
        }
        .filter(|payload| payload.offset == self.bytes.len())
    }

    fn walk_options(self, mut payload: IpPayload<'a>) -> Option<IpPayload<'a>> {
        let mut at = V4_HEADER;
        while let Some(&option) = self.bytes.get(at).filter(|&&option| option != V4_END_OF_OPTIONS) {
            let len = if option == V4_PADDING { 1 } else { usize::from(*self.bytes.get(at + 1)?).max(2) };
            if V4_SOURCE_ROUTES.contains(&option) && len >= 7 && usize::from(*self.bytes.get(at + 2)?) <= len {
                payload.final_destination = self.bytes.get(at + len - 4..at + len)?;
            }
            at += len;
        }
        Some(payload)
    }

    fn walk_extensions(self, mut payload: IpPayload<'a>) -> Option<IpPayload<'a>> {
        const SEGMENT_ROUTING: u8 = 4;
        while matches!(payload.protocol, V6_HOP_BY_HOP | V6_ROUTING | V6_DESTINATION_OPTIONS) {
            let start = payload.offset;
            let &[next, units, routing_type, hops_left] = self.bytes.get(start..)?.first_chunk()?;
            let end = start + (usize::from(units) + 1) * 8;
            if payload.protocol == V6_ROUTING && hops_left > 0 {
                payload.final_destination = match routing_type {
                    0 | 2 if units >= 2 => self.bytes.get(end - 16..end)?,
                    SEGMENT_ROUTING if units >= 2 => self.bytes.get(start + 8..start + 24)?,
                    _ => return None,
                };
            }
            payload.protocol = next;
            payload.offset = end;
        }
        Some(payload)
    }
}
