//! Feature bits (5.1.3, 6).

use vuswitch_core::offload::{Offload, Offloads};
use vuswitch_virtqueue::RingFeatures;

/// A set of virtio and vhost feature bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Features(pub u64);

bitflags::bitflags! {
    impl Features: u64 {
        const CSUM = 1 << 0;
        const GUEST_CSUM = 1 << 1;
        const MTU = 1 << 3;
        const GUEST_TSO4 = 1 << 7;
        const GUEST_TSO6 = 1 << 8;
        const GUEST_ECN = 1 << 9;
        const HOST_TSO4 = 1 << 11;
        const HOST_TSO6 = 1 << 12;
        const HOST_ECN = 1 << 13;
        const MRG_RXBUF = 1 << 15;
        const STATUS = 1 << 16;
        const CTRL_VQ = 1 << 17;
        const GUEST_ANNOUNCE = 1 << 21;
        const MQ = 1 << 22;
        const LOG_ALL = 1 << 26;
        const ANY_LAYOUT = 1 << 27;
        const INDIRECT_DESC = 1 << 28;
        const EVENT_IDX = 1 << 29;
        const PROTOCOL_FEATURES = 1 << 30;
        const VERSION_1 = 1 << 32;
        const RING_PACKED = 1 << 34;
        const IN_ORDER = 1 << 35;
        /// For IPv4 and IPv6, which a driver can only have together.
        const GUEST_USO = 3 << 54;
        const HOST_USO = 1 << 56;
        const _ = !0;
    }
}

impl Features {
    pub const fn all_of(sets: &[Self]) -> Self {
        match sets {
            [] => Self::empty(),
            [first, rest @ ..] => first.union(Self::all_of(rest)),
        }
    }

    #[inline]
    pub fn of_ring(self) -> RingFeatures {
        RingFeatures::from_bits_truncate(self.0)
    }

    /// The position of a ring that has never been used.
    pub fn fresh_position(self) -> u16 {
        if self.contains(Self::RING_PACKED) { 1 << 15 } else { 0 }
    }

    /// The length of the header before each frame (5.1.6).
    pub(crate) fn header_len(self) -> usize {
        if self.contains(Self::VERSION_1) || self.contains(Self::MRG_RXBUF) { Offload::LEN + 2 } else { Offload::LEN }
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
        bits.into_iter()
            .zip(meanings)
            .filter(|&(bit, _)| self.contains(bit))
            .fold(Offloads::empty(), |all, (_, one)| all | one)
    }
}
