//! The virtio-net header that precedes each frame.

use crate::feature;

/// A frame's offload requests. The default asks for none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DriverHeader {
    pub flags: u8,
    pub gso_type: u8,
    pub hdr_len: u16,
    pub gso_size: u16,
    pub csum_start: u16,
    pub csum_offset: u16,
}

impl DriverHeader {
    pub const NEEDS_CSUM: u8 = 1;
    pub const DATA_VALID: u8 = 2;

    pub const GSO_TCPV4: u8 = 1;
    pub const GSO_TCPV6: u8 = 4;
    pub const GSO_UDP_L4: u8 = 5;
    pub const GSO_ECN: u8 = 0x80;

    /// The length with `num_buffers`, which only a legacy driver without mergeable buffers lacks.
    pub(crate) const MAX_LEN: usize = 12;

    /// The header's length under these features.
    pub fn len_for(features: u64) -> usize {
        if features & (feature::VERSION_1 | feature::MRG_RXBUF) == 0 { 10 } else { Self::MAX_LEN }
    }

    /// The header as it is sent, with `num_buffers` zero.
    #[inline]
    pub fn to_bytes(self) -> [u8; Self::MAX_LEN] {
        let mut bytes = [0; Self::MAX_LEN];
        bytes[..2].copy_from_slice(&[self.flags, self.gso_type]);
        for (index, field) in [self.hdr_len, self.gso_size, self.csum_start, self.csum_offset].iter().enumerate() {
            bytes[2 + 2 * index..][..2].copy_from_slice(&field.to_le_bytes());
        }
        bytes
    }

    /// The header and its `num_buffers`.
    #[inline]
    pub(crate) fn parse(bytes: [u8; Self::MAX_LEN]) -> (Self, u16) {
        let [hdr_len, gso_size, csum_start, csum_offset, num_buffers] =
            [2, 4, 6, 8, 10].map(|at| u16::from_le_bytes([bytes[at], bytes[at + 1]]));
        (Self { flags: bytes[0], gso_type: bytes[1], hdr_len, gso_size, csum_start, csum_offset }, num_buffers)
    }
}
