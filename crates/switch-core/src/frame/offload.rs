//! The virtio header's requests for checksums and segmentation.

use std::ops::Range;

use super::SharedBytes;
use crate::packet::transport::{TCP_CHECKSUM_AT, UDP_CHECKSUM_AT, UDP_HEADER};

const NEEDS_CHECKSUM: u8 = 1;
pub(crate) const GSO_TCP4: u8 = 1;
pub(crate) const GSO_TCP6: u8 = 4;
pub(crate) const GSO_UDP: u8 = 5;
pub(crate) const GSO_ECN: u8 = 0x80;

bitflags::bitflags! {
    /// The offloads that one side of a port can handle.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Offloads: u8 {
        const CHECKSUM = 1;
        const TSO4 = 2;
        const TSO6 = 4;
        const ECN = 8;
        const USO = 16;
    }
}

/// The work that a frame leaves to the device: the first ten bytes of its virtio header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offload {
    /// Flags, segmentation type, header length, segment size and checksum start. As one word, they
    /// move in one load and one store.
    fields: u64,
    pub(crate) checksum_offset: u16,
}

impl Offload {
    pub const LEN: usize = 10;
    pub const NONE: Self = Self { fields: 0, checksum_offset: 0 };

    /// Reads a virtio header. One that is too short or asks for nothing gives `NONE`, so that its
    /// other fields carry nothing between guests.
    #[inline(always)]
    pub fn read(header: SharedBytes<'_>) -> Self {
        match (header.read_once::<8>(), header.split_at(8).1.read_once::<2>()) {
            (Some(fields), Some(offset)) if fields & (0xff00 | u64::from(NEEDS_CHECKSUM)) != 0 => {
                Self { fields, checksum_offset: offset as u16 }
            }
            _ => Self::NONE,
        }
    }

    /// Asks for the checksum of a TCP segment whose header has this start and length, and with a size also for its
    /// segmentation.
    pub fn of_tcp(is_v4: bool, start: usize, header_len: usize, segment_size: Option<u16>) -> Self {
        let kind = if is_v4 { GSO_TCP4 } else { GSO_TCP6 };
        Self::of_transport(kind, start..start + header_len, TCP_CHECKSUM_AT, segment_size)
    }

    pub(crate) fn of_udp(start: usize, segment_size: Option<u16>) -> Self {
        Self::of_transport(GSO_UDP, start..start + UDP_HEADER, UDP_CHECKSUM_AT, segment_size)
    }

    fn of_transport(kind: u8, header: Range<usize>, checksum_offset: u16, segment_size: Option<u16>) -> Self {
        let segmentation = |size: u16| u64::from(kind) << 8 | (header.end as u64) << 16 | u64::from(size) << 32;
        let fields = u64::from(NEEDS_CHECKSUM) | segment_size.map_or(0, segmentation) | (header.start as u64) << 48;
        Self { fields, checksum_offset }
    }

    pub(crate) fn with_segment_size(self, size: u16) -> Self {
        Self { fields: self.fields & !(0xffff << 32) | u64::from(size) << 32, ..self }
    }

    #[inline(always)]
    pub fn to_bytes(self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        bytes[..8].copy_from_slice(&self.fields.to_le_bytes());
        bytes[8..].copy_from_slice(&self.checksum_offset.to_le_bytes());
        bytes
    }

    /// The header's first eight bytes and its last two, as little-endian numbers.
    #[inline(always)]
    pub fn to_words(&self) -> (u64, u16) {
        (self.fields, self.checksum_offset)
    }

    /// Whether the frame asks for anything.
    #[inline(always)]
    pub fn is_requested(&self) -> bool {
        self.fields != 0
    }

    #[inline]
    pub(crate) fn segmentation(&self) -> u8 {
        (self.fields >> 8) as u8
    }

    #[inline]
    pub(crate) fn is_segmented(&self) -> bool {
        self.segmentation() != 0
    }

    pub(crate) fn header_len(&self) -> usize {
        usize::from((self.fields >> 16) as u16)
    }

    pub(crate) fn segment_size(&self) -> usize {
        usize::from((self.fields >> 32) as u16)
    }

    pub(crate) fn checksum_start(&self) -> usize {
        usize::from((self.fields >> 48) as u16)
    }

    /// What a port must be able to handle, to send or receive the frame as it is.
    #[inline]
    pub fn needs(&self) -> Offloads {
        let kind = match self.segmentation() & !GSO_ECN {
            GSO_TCP4 => Offloads::TSO4,
            GSO_TCP6 => Offloads::TSO6,
            GSO_UDP => Offloads::USO,
            _ => Offloads::empty(),
        };
        let ecn = if self.segmentation() & GSO_ECN == 0 { Offloads::empty() } else { Offloads::ECN };
        if self.is_requested() { Offloads::CHECKSUM | kind | ecn } else { Offloads::empty() }
    }

    /// For the same frame with this many bytes more before its IP header.
    pub(crate) fn shifted(&self, by: i16) -> Self {
        let moved = |field: usize| if field == 0 { 0 } else { u64::from((field as u16).saturating_add_signed(by)) };
        let kept = self.fields & 0x0000_ffff_0000_ffff;
        Self { fields: kept | moved(self.header_len()) << 16 | moved(self.checksum_start()) << 48, ..*self }
    }

    /// Whether it asks for a checksum alone, and has no field set that means nothing.
    #[inline(always)]
    pub(crate) fn is_bare_checksum(&self) -> bool {
        self.fields << 16 == u64::from(NEEDS_CHECKSUM) << 16
    }

    /// With only its meaningful fields. `header_len` is that of a frame to be segmented, and else 0.
    pub(crate) fn normalised(&self, header_len: usize) -> Option<Self> {
        let sizes = if self.is_segmented() { header_len | self.segment_size() << 16 } else { 0 };
        let kind = u16::from_le_bytes([NEEDS_CHECKSUM, self.segmentation()]);
        let fields = u64::from(kind) | (sizes as u64) << 16 | (self.checksum_start() as u64) << 48;
        (self.fields as u8 & NEEDS_CHECKSUM != 0).then_some(Self { fields, ..*self })
    }
}
