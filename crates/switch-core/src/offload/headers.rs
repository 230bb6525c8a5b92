//! The headers of a frame to be segmented: a private copy, parsed once and rewritten for each segment.

use super::checksum::Checksum;
use crate::frame::offload::{GSO_ECN, GSO_TCP4, GSO_TCP6, GSO_UDP};
use crate::packet::ethernet::set_field;
use crate::packet::ip::{self, IpPacket};
use crate::packet::transport::*;
use crate::{Frame, SharedBytesMut};

/// The most header bytes, Ethernet to TCP, in a frame to be segmented.
pub(super) const MAX_HEADERS: usize = 1024;

/// Linux's smallest TCP segment size, and its most segments in a UDP send. A frame may pass one of
/// the two, not both, which bounds the work that a few bytes can cause.
const SMALLEST_SEGMENT: usize = 48;
const MOST_SMALL_SEGMENTS: usize = 128;

const FIN_AND_PSH: u8 = 0x09;
const CWR: u8 = 0x80;

pub(super) struct SegmentHeaders {
    bytes: [u8; MAX_HEADERS],
    network: usize,
    transport: usize,
    len: usize,
    is_ipv4: bool,
    protocol: u8,
    /// The pseudo-header, without its length.
    pseudo: Checksum,
}

impl SegmentHeaders {
    /// `None`: the frame is not what its virtio header says.
    pub fn of(frame: Frame<'_>) -> Option<Self> {
        let offload = frame.offload();
        let transport = offload.checksum_start();
        let mut bytes = [0; MAX_HEADERS];
        let copied = &mut bytes[..(transport + LONGEST_TCP_HEADER).min(frame.len()).min(MAX_HEADERS)];
        frame.write_to(SharedBytesMut::from(&mut *copied));

        let packet = IpPacket::of_frame(copied.get(..transport)?)?;
        let IpPacket { start: network, is_v4: is_ipv4, .. } = packet;
        let ip::IpPayload { protocol, final_destination, .. } = packet.payload()?;
        let kind = if protocol == TCP { offload.segmentation() & !GSO_ECN } else { offload.segmentation() };
        let transport_len = match (kind, is_ipv4, protocol, offload.checksum_offset) {
            (GSO_TCP4, true, TCP, TCP_CHECKSUM_AT) | (GSO_TCP6, false, TCP, TCP_CHECKSUM_AT) => {
                tcp_header_len(&copied[transport..])?
            }
            (GSO_UDP, _, UDP, UDP_CHECKSUM_AT) => UDP_HEADER,
            _ => return None,
        };
        let len = transport + transport_len;
        let size = offload.segment_size();
        let payload = frame.len().checked_sub(len)?;
        let is_bounded = size >= SMALLEST_SEGMENT || (size > 0 && payload <= size * MOST_SMALL_SEGMENTS);
        let counted_from = if is_ipv4 { network } else { network + ip::V6_HEADER };
        let fits_length_field = len - counted_from + size.min(payload) <= 0xffff;
        if len > copied.len() || !is_bounded || !fits_length_field {
            return None;
        }

        let mut pseudo = Checksum::default();
        pseudo.add_bytes(&packet.addresses()[..final_destination.len()]);
        pseudo.add_bytes(final_destination);
        pseudo.add_bytes(&[0, protocol]);
        Some(Self { bytes, network, transport, len, is_ipv4, protocol, pseudo })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_tcp(&self) -> bool {
        self.protocol == TCP
    }

    /// Writes the finished headers of one segment to `out`, which is `self.len()` long.
    pub fn write(&self, segment: &Segment, out: &mut [u8]) {
        out.copy_from_slice(&self.bytes[..self.len]);
        let (ip, transport) = out[self.network..].split_at_mut(self.transport - self.network);
        let transport_len = (transport.len() + segment.len) as u16;
        if self.is_ipv4 {
            set_field(ip, ip::V4_LENGTH_AT, ip.len() as u16 + transport_len);
            let id = u16::from_be_bytes([ip[ip::V4_ID_AT], ip[ip::V4_ID_AT + 1]]);
            set_field(ip, ip::V4_ID_AT, id.wrapping_add(segment.number as u16));
            set_field(ip, ip::V4_CHECKSUM_AT, 0);
            let mut sum = Checksum::default();
            sum.add_bytes(ip);
            ip[ip::V4_CHECKSUM_AT..][..2].copy_from_slice(&sum.finish());
        } else {
            set_field(ip, ip::V6_LENGTH_AT, (ip.len() - ip::V6_HEADER) as u16 + transport_len);
        }

        let checksum_at = usize::from(if self.protocol == TCP {
            let sequence = &mut transport[TCP_SEQUENCE_AT..].as_chunks_mut().0[0];
            *sequence = u32::from_be_bytes(*sequence).wrapping_add(segment.offset as u32).to_be_bytes();
            if !segment.is_last {
                transport[TCP_FLAGS_AT] &= !FIN_AND_PSH;
            }
            if segment.number > 0 {
                transport[TCP_FLAGS_AT] &= !CWR;
            }
            TCP_CHECKSUM_AT
        } else {
            set_field(transport, UDP_LENGTH_AT, transport_len);
            UDP_CHECKSUM_AT
        });
        set_field(transport, checksum_at, 0);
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
