//! Feature bits (5.1.3, 6).

use std::ops::{BitAnd, BitOr, Not};

use vuswitch_core::offload::{Offload, Offloads};

/// A set of virtio and vhost feature bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Features(pub u64);

impl Features {
    pub const NONE: Self = Self(0);
    pub const CSUM: Self = Self(1 << 0);
    pub const GUEST_CSUM: Self = Self(1 << 1);
    pub const MTU: Self = Self(1 << 3);
    pub const GUEST_TSO4: Self = Self(1 << 7);
    pub const GUEST_TSO6: Self = Self(1 << 8);
    pub const GUEST_ECN: Self = Self(1 << 9);
    pub const HOST_TSO4: Self = Self(1 << 11);
    pub const HOST_TSO6: Self = Self(1 << 12);
    pub const HOST_ECN: Self = Self(1 << 13);
    pub const MRG_RXBUF: Self = Self(1 << 15);
    pub const STATUS: Self = Self(1 << 16);
    pub const CTRL_VQ: Self = Self(1 << 17);
    pub const GUEST_ANNOUNCE: Self = Self(1 << 21);
    pub const MQ: Self = Self(1 << 22);
    pub const LOG_ALL: Self = Self(1 << 26);
    pub const ANY_LAYOUT: Self = Self(1 << 27);
    pub const INDIRECT_DESC: Self = Self(1 << 28);
    pub const EVENT_IDX: Self = Self(1 << 29);
    pub const PROTOCOL_FEATURES: Self = Self(1 << 30);
    pub const VERSION_1: Self = Self(1 << 32);
    pub const RING_PACKED: Self = Self(1 << 34);
    pub const IN_ORDER: Self = Self(1 << 35);
    /// For IPv4 and IPv6, which a driver can only have together.
    pub const GUEST_USO: Self = Self(3 << 54);
    pub const HOST_USO: Self = Self(1 << 56);

    pub const fn union(sets: &[Self]) -> Self {
        match sets {
            [] => Self::NONE,
            [first, rest @ ..] => Self(first.0 | Self::union(rest).0),
        }
    }

    #[inline]
    pub fn has(self, all: Self) -> bool {
        self & all == all
    }

    /// The position of a ring that has never been used.
    pub fn fresh_position(self) -> u16 {
        if self.has(Self::RING_PACKED) { 1 << 15 } else { 0 }
    }

    /// The length of the header before each frame (5.1.6).
    pub(crate) fn header_len(self) -> usize {
        if self.has(Self::VERSION_1) || self.has(Self::MRG_RXBUF) { Offload::LEN + 2 } else { Offload::LEN }
    }

    /// What the guest may leave undone in frames that it sends.
    pub(crate) fn sent_offloads(self) -> Offloads {
        self.offloads([Self::CSUM, Self::HOST_TSO4, Self::HOST_TSO6, Self::HOST_ECN, Self::HOST_USO])
    }

    /// What may be left undone in frames that it receives.
    pub(crate) fn received_offloads(self) -> Offloads {
        self.offloads([Self::GUEST_CSUM, Self::GUEST_TSO4, Self::GUEST_TSO6, Self::GUEST_ECN, Self::GUEST_USO])
    }

    fn offloads(self, bits: [Self; 5]) -> Offloads {
        let meanings = [Offloads::CHECKSUM, Offloads::TSO4, Offloads::TSO6, Offloads::ECN, Offloads::USO];
        bits.into_iter().zip(meanings).filter(|&(bit, _)| self.has(bit)).fold(Offloads::NONE, |all, (_, one)| all | one)
    }
}

impl BitOr for Features {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitAnd for Features {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl Not for Features {
    type Output = Self;

    fn not(self) -> Self {
        Self(!self.0)
    }
}
