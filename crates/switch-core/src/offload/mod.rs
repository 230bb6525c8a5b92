//! Checksum and segmentation offloads: what a frame asks for, and doing it for receivers that cannot.

mod checksum;
mod convert;
mod headers;
#[cfg(test)]
mod tests;

pub use convert::Converter;

use crate::Frame;
use crate::frame::ethernet;
use headers::Headers;

const NEEDS_CHECKSUM: u8 = 1;
const GSO_TCP4: u8 = 1;
const GSO_TCP6: u8 = 4;
const GSO_UDP: u8 = 5;
const GSO_ECN: u8 = 0x80;

/// A set of offloads that one side of a port can handle.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offloads(u8);

impl Offloads {
    pub const NONE: Self = Self(0);
    pub const CHECKSUM: Self = Self(1);
    pub const TSO4: Self = Self(2);
    pub const TSO6: Self = Self(4);
    pub const ECN: Self = Self(8);
    pub const USO: Self = Self(16);
    pub const ALL: Self = Self(31);

    /// The set with these bits; unknown ones are left out.
    pub fn from_bits(bits: u8) -> Self {
        Self(bits & Self::ALL.0)
    }

    pub fn bits(self) -> u8 {
        self.0
    }

    #[inline]
    pub fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }
}

impl std::ops::BitOr for Offloads {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// The work that a frame leaves to the device: the first ten bytes of its virtio header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Offload {
    flags: u8,
    segmentation: u8,
    header_len: u16,
    segment_size: u16,
    checksum_start: u16,
    checksum_offset: u16,
}

impl Offload {
    pub const LEN: usize = 10;
    pub const NONE: Self = Self::from_bytes([0; Self::LEN]);

    #[inline(always)]
    pub const fn from_bytes(bytes: [u8; Self::LEN]) -> Self {
        Self {
            flags: bytes[0],
            segmentation: bytes[1],
            header_len: u16::from_le_bytes([bytes[2], bytes[3]]),
            segment_size: u16::from_le_bytes([bytes[4], bytes[5]]),
            checksum_start: u16::from_le_bytes([bytes[6], bytes[7]]),
            checksum_offset: u16::from_le_bytes([bytes[8], bytes[9]]),
        }
    }

    /// The header to hand on. Fields that mean nothing are zero, so they carry nothing between guests.
    #[inline(always)]
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        if self.is_requested() {
            (bytes[0], bytes[1]) = (self.flags, self.segmentation);
            bytes[2..4].copy_from_slice(&self.header_len.to_le_bytes());
            bytes[4..6].copy_from_slice(&self.segment_size.to_le_bytes());
            bytes[6..8].copy_from_slice(&self.checksum_start.to_le_bytes());
            bytes[8..].copy_from_slice(&self.checksum_offset.to_le_bytes());
        }
        bytes
    }

    /// Whether the frame asks for anything.
    #[inline(always)]
    pub fn is_requested(&self) -> bool {
        (self.flags & NEEDS_CHECKSUM) | self.segmentation != 0
    }

    #[inline]
    fn is_segmented(&self) -> bool {
        self.segmentation != 0
    }

    /// What a port must be able to handle, to send or receive the frame as it is.
    #[inline]
    pub fn needs(&self) -> Offloads {
        let kind = match self.segmentation & !GSO_ECN {
            GSO_TCP4 => Offloads::TSO4,
            GSO_TCP6 => Offloads::TSO6,
            GSO_UDP => Offloads::USO,
            _ => Offloads::NONE,
        };
        let ecn = if self.segmentation & GSO_ECN == 0 { Offloads::NONE } else { Offloads::ECN };
        if self.is_requested() { Offloads::CHECKSUM | kind | ecn } else { Offloads::NONE }
    }

    /// Holds a requested offload against its frame, and returns it with only its meaningful fields.
    /// `None`: the header lies.
    pub fn checked(frame: Frame<'_>) -> Option<Self> {
        let asked = *frame.offload();
        let (_, network_start) = ethernet::payload(frame.head())?;
        let start = usize::from(asked.checksum_start);
        // A checksum written into the Ethernet header would change addresses after they were checked.
        let in_payload = start >= network_start && start + usize::from(asked.checksum_offset) + 2 <= frame.len();
        if asked.flags & NEEDS_CHECKSUM == 0 || !in_payload {
            return None;
        }
        let (header_len, segment_size) =
            if asked.is_segmented() { (Headers::of(frame)?.len() as u16, asked.segment_size) } else { (0, 0) };
        Some(Self { flags: NEEDS_CHECKSUM, header_len, segment_size, ..asked })
    }
}

/// What an MTU limits: the longest Ethernet payload that a checked frame puts on a wire.
pub(crate) fn payload_on_wire(frame: Frame<'_>) -> usize {
    let offload = frame.offload();
    let segment = usize::from(offload.header_len) + usize::from(offload.segment_size);
    let len = if offload.is_segmented() { segment.min(frame.len()) } else { frame.len() };
    len.saturating_sub(ethernet::payload(frame.head()).map_or(ethernet::HEADER, |(_, start)| start))
}
