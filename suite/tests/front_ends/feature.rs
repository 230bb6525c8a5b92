//! Bit numbers from the virtio specification.

pub const CSUM: usize = 0;
pub const GUEST_CSUM: usize = 1;
pub const MTU: usize = 3;
pub const GUEST_TSO4: usize = 7;
pub const GUEST_TSO6: usize = 8;
pub const GUEST_ECN: usize = 9;
pub const HOST_TSO4: usize = 11;
pub const HOST_TSO6: usize = 12;
pub const HOST_ECN: usize = 13;
pub const MRG_RXBUF: usize = 15;
pub const GUEST_ANNOUNCE: usize = 21;
pub const MQ: usize = 22;
pub const INDIRECT_DESC: usize = 28;
pub const EVENT_IDX: usize = 29;
pub const VERSION_1: usize = 32;
pub const RING_PACKED: usize = 34;
pub const IN_ORDER: usize = 35;
