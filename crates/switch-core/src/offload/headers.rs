//! The headers of a frame to be segmented: a private copy, parsed once and rewritten for each segment.

use std::ops::Range;

use super::checksum::Checksum;
use super::{GSO_ECN, GSO_TCP4, GSO_TCP6, GSO_UDP};
use crate::frame::ethernet::{self, IPV4, IPV6, field};
use crate::{Frame, SharedBytesMut};

/// The most header bytes, Ethernet to TCP, in a frame to be segmented.
pub(super) const MAX_HEADERS: usize = 1024;

/// Linux's smallest TCP segment size, and its most segments in a UDP send. A frame may pass one of
/// the two, not both, which bounds the work that a few bytes can cause.
const SMALLEST_SEGMENT: usize = 48;
const MOST_SMALL_SEGMENTS: usize = 128;

const TCP: u8 = 6;
const UDP: u8 = 17;
const LONGEST_TCP_HEADER: usize = 60;
const TCP_FLAGS_AT: usize = 13;
const FIN_AND_PSH: u8 = 0x09;
const CWR: u8 = 0x80;

pub(super) struct Headers {
    bytes: [u8; MAX_HEADERS],
    network: usize,
    transport: usize,
    len: usize,
    is_ipv4: bool,
    protocol: u8,
    /// The pseudo-header, without its length.
    pseudo: Checksum,
}

/// What the IP headers say.
struct Network {
    protocol: u8,
    len: usize,
    source: Range<usize>,
    /// The final destination, which a source route moves out of the fixed header.
    destination: Range<usize>,
}

impl Headers {
    /// `None`: the frame is not what its virtio header says.
    pub fn of(frame: Frame<'_>) -> Option<Self> {
        let offload = frame.offload();
        let transport = offload.checksum_start();
        let mut bytes = [0; MAX_HEADERS];
        let copied = &mut bytes[..(transport + LONGEST_TCP_HEADER).min(frame.len()).min(MAX_HEADERS)];
        frame.write_to(SharedBytesMut::from(&mut *copied));

        let (ether_type, network) = ethernet::payload(copied)?;
        let packet = copied.get(network..transport)?;
        let ip = match ether_type {
            IPV4 => ipv4(packet)?,
            IPV6 => ipv6(packet)?,
            _ => return None,
        };
        let kind = if ip.protocol == TCP { offload.segmentation() & !GSO_ECN } else { offload.segmentation() };
        let transport_len = match (kind, ether_type, ip.protocol, offload.checksum_offset) {
            (GSO_TCP4, IPV4, TCP, 16) | (GSO_TCP6, IPV6, TCP, 16) => {
                Some(usize::from(copied.get(transport + 12)? >> 4) * 4).filter(|&len| len >= 20)?
            }
            (GSO_UDP, _, UDP, 6) => 8,
            _ => return None,
        };
        let len = transport + transport_len;
        let (size, payload) = (offload.segment_size(), frame.len().checked_sub(len)?);
        let is_bounded = size >= SMALLEST_SEGMENT || (size > 0 && payload <= size * MOST_SMALL_SEGMENTS);
        let counted_from = if ether_type == IPV4 { network } else { network + 40 };
        let fits_length_field = len - counted_from + size.min(payload) <= 0xffff;
        if network + ip.len != transport || len > copied.len() || !is_bounded || !fits_length_field {
            return None;
        }

        let mut pseudo = Checksum::default();
        pseudo.add_bytes(&packet[ip.source]);
        pseudo.add_bytes(packet.get(ip.destination)?);
        pseudo.add_bytes(&[0, ip.protocol]);
        Some(Self { bytes, network, transport, len, is_ipv4: ether_type == IPV4, protocol: ip.protocol, pseudo })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Writes the finished headers of one segment to `out`, which is `self.len()` long.
    pub fn write(&self, segment: &Segment, out: &mut [u8]) {
        out.copy_from_slice(&self.bytes[..self.len]);
        let (ip, transport) = out[self.network..].split_at_mut(self.transport - self.network);
        let transport_len = (transport.len() + segment.len) as u16;
        if self.is_ipv4 {
            put(ip, 2, ip.len() as u16 + transport_len);
            put(ip, 4, u16::from_be_bytes([ip[4], ip[5]]).wrapping_add(segment.number as u16));
            put(ip, 10, 0);
            let mut sum = Checksum::default();
            sum.add_bytes(ip);
            ip[10..12].copy_from_slice(&sum.finish());
        } else {
            put(ip, 4, ip.len() as u16 - 40 + transport_len);
        }

        let checksum_at = if self.protocol == TCP {
            let sequence = u32::from_be_bytes([transport[4], transport[5], transport[6], transport[7]]);
            transport[4..8].copy_from_slice(&sequence.wrapping_add(segment.offset as u32).to_be_bytes());
            if !segment.is_last {
                transport[TCP_FLAGS_AT] &= !FIN_AND_PSH;
            }
            if segment.number > 0 {
                transport[TCP_FLAGS_AT] &= !CWR;
            }
            16
        } else {
            put(transport, 4, transport_len);
            6
        };
        put(transport, checksum_at, 0);
        let mut sum = self.pseudo;
        sum.add_bytes(&transport_len.to_be_bytes());
        sum.add_bytes(transport);
        sum.add_bytes(&segment.payload.finish().map(|byte| !byte));
        let checksum = if self.protocol == TCP { sum.finish() } else { sum.finish_nonzero() };
        transport[checksum_at..][..2].copy_from_slice(&checksum);
    }
}

/// One piece of a large frame's payload.
pub(super) struct Segment {
    pub number: usize,
    pub offset: usize,
    pub len: usize,
    pub is_last: bool,
    pub payload: Checksum,
}

fn put(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

fn ipv4(packet: &[u8]) -> Option<Network> {
    const END: u8 = 0;
    const PADDING: u8 = 1;
    const SOURCE_ROUTES: [u8; 2] = [131, 137];
    let fixed = packet.first_chunk::<20>()?;
    let is_fragment = field(fixed, 6)? & 0x3fff != 0;
    if fixed[0] >> 4 != 4 || is_fragment {
        return None;
    }
    let (mut at, mut destination) = (20, 16..20);
    while let Some(&option) = packet.get(at).filter(|&&option| option != END) {
        let len = if option == PADDING { 1 } else { usize::from(*packet.get(at + 1)?).max(2) };
        if SOURCE_ROUTES.contains(&option) && len >= 7 && usize::from(*packet.get(at + 2)?) <= len {
            destination = at + len - 4..at + len;
        }
        at += len;
    }
    Some(Network { protocol: fixed[9], len: usize::from(fixed[0] & 0xf) * 4, source: 12..16, destination })
}

fn ipv6(packet: &[u8]) -> Option<Network> {
    const HOP_BY_HOP: u8 = 0;
    const ROUTING: u8 = 43;
    const DESTINATION_OPTIONS: u8 = 60;
    const SEGMENT_ROUTING: u8 = 4;
    let fixed = packet.first_chunk::<40>().filter(|fixed| fixed[0] >> 4 == 6)?;
    let (mut protocol, mut len, mut destination) = (fixed[6], 40, 24..40);
    while matches!(protocol, HOP_BY_HOP | ROUTING | DESTINATION_OPTIONS) {
        let &[next, units, routing_type, hops_left] = packet.get(len..)?.first_chunk()?;
        let end = len + (usize::from(units) + 1) * 8;
        if protocol == ROUTING && hops_left > 0 {
            destination = match routing_type {
                0 | 2 if units >= 2 => end - 16..end,
                SEGMENT_ROUTING if units >= 2 => len + 8..len + 24,
                _ => return None,
            };
        }
        (protocol, len) = (next, end);
    }
    Some(Network { protocol, len, source: 8..24, destination })
}
