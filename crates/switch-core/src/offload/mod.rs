//! Checksum and segmentation offloads: what a frame asks for, and doing it for receivers that cannot.

mod checksum;
mod convert;
mod headers;
#[cfg(test)]
mod tests;

pub use convert::Converter;

use crate::frame::ethernet;
use crate::{Frame, ScatterWriter, SharedBytes, SharedBytesMut};
use headers::Headers;

const NEEDS_CHECKSUM: u8 = 1;
const GSO_TCP4: u8 = 1;
const GSO_TCP6: u8 = 4;
const GSO_UDP: u8 = 5;
const GSO_ECN: u8 = 0x80;
const UDP_CHECKSUM_OFFSET: u16 = 6;
/// The servers' and the clients' ports, for IPv4 and for IPv6.
const DHCP_PORTS: [u16; 4] = [67, 68, 547, 546];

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
pub struct Offload {
    /// Flags, segmentation type, header length, segment size and checksum start. As one word, they
    /// move in one load and one store.
    fields: u64,
    checksum_offset: u16,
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
    fn segmentation(&self) -> u8 {
        (self.fields >> 8) as u8
    }

    #[inline]
    fn is_segmented(&self) -> bool {
        self.segmentation() != 0
    }

    fn header_len(&self) -> usize {
        usize::from((self.fields >> 16) as u16)
    }

    fn segment_size(&self) -> usize {
        usize::from((self.fields >> 32) as u16)
    }

    fn checksum_start(&self) -> usize {
        usize::from((self.fields >> 48) as u16)
    }

    /// What a port must be able to handle, to send or receive the frame as it is.
    #[inline]
    pub fn needs(&self) -> Offloads {
        let kind = match self.segmentation() & !GSO_ECN {
            GSO_TCP4 => Offloads::TSO4,
            GSO_TCP6 => Offloads::TSO6,
            GSO_UDP => Offloads::USO,
            _ => Offloads::NONE,
        };
        let ecn = if self.segmentation() & GSO_ECN == 0 { Offloads::NONE } else { Offloads::ECN };
        if self.is_requested() { Offloads::CHECKSUM | kind | ecn } else { Offloads::NONE }
    }

    /// For the same frame with this many bytes more before its IP header.
    pub(crate) fn shifted(&self, by: i16) -> Self {
        let moved = |field: usize| if field == 0 { 0 } else { u64::from((field as u16).saturating_add_signed(by)) };
        let kept = self.fields & 0x0000_ffff_0000_ffff;
        Self { fields: kept | moved(self.header_len()) << 16 | moved(self.checksum_start()) << 48, ..*self }
    }

    /// Holds a requested offload against its frame, and returns it with only its meaningful fields.
    /// `None`: the header lies.
    pub fn checked(frame: Frame<'_>) -> Option<Self> {
        let asked = *frame.offload();
        let (_, network_start) = ethernet::payload(frame.head())?;
        let start = asked.checksum_start();
        // A checksum written into the Ethernet header would change addresses after they were checked.
        let in_payload = start >= network_start && start + usize::from(asked.checksum_offset) + 2 <= frame.len();
        if asked.fields as u8 & NEEDS_CHECKSUM == 0 || !in_payload {
            return None;
        }
        let sizes = if asked.is_segmented() { Headers::of(frame)?.len() | asked.segment_size() << 16 } else { 0 };
        let kind = u16::from_le_bytes([NEEDS_CHECKSUM, asked.segmentation()]);
        Some(Self { fields: u64::from(kind) | (sizes as u64) << 16 | (start as u64) << 48, ..asked })
    }
}

/// Whether a receiver that accepts these offloads may get a checked frame as it is.
#[inline]
pub(crate) fn may_pass_unfinished(frame: Frame<'_>, accepts: Offloads) -> bool {
    let offload = frame.offload();
    // DHCP clients read from packet sockets, and many check the sum there without asking whether it is finished.
    let is_udp = offload.checksum_offset == UDP_CHECKSUM_OFFSET && !offload.is_segmented();
    accepts.contains(offload.needs()) && !(is_udp && DHCP_PORTS.contains(&destination_port(frame)))
}

/// Of the transport header at which a checked frame's checksum starts.
#[inline]
fn destination_port(frame: Frame<'_>) -> u16 {
    let at = frame.offload().checksum_start() + 2;
    ethernet::field(frame.head(), at).unwrap_or_else(|| field_beyond_head(frame, at))
}

#[cold]
fn field_beyond_head(frame: Frame<'_>, mut at: usize) -> u16 {
    let mut field = [0; 2];
    let rooms = [SharedBytesMut::from(&mut field[..])];
    let mut copy = ScatterWriter::new(&rooms);
    for piece in frame.pieces() {
        let (before, rest) = piece.split_at(at);
        at -= before.len();
        copy.write(rest);
    }
    u16::from_be_bytes(field)
}

/// What an MTU limits: the longest Ethernet payload that a checked frame puts on a wire.
pub(crate) fn payload_on_wire(frame: Frame<'_>) -> usize {
    let offload = frame.offload();
    let segment = offload.header_len() + offload.segment_size();
    let len = if offload.is_segmented() { segment.min(frame.len()) } else { frame.len() };
    len.saturating_sub(ethernet::payload(frame.head()).map_or(ethernet::HEADER, |(_, start)| start))
}
