//! A guest's memory, and the device's side of its virtqueues, whatever kind of device they belong to.
//!
//! Nothing here trusts the guest: each field is read once, checked, and then used from the copy.
//! Section numbers refer to the virtio 1.2 specification.
//!
//! This crate is internal to vuswitch and makes no promise of stability.

mod chain;
mod error;
mod memory;
mod pinned;
mod ring;

pub use chain::{ChainWalk, EITHER_DIRECTION, pop_plain};
pub use error::RingError;
pub use memory::{Backing, DirtyLog, GuestMemory, GuestRegion, Mapping, Translator, survive_shrinking_memory};
pub use pinned::{MemoryGate, OutsideMemory, PinnedPages};
pub use ring::{
    Descriptor, DescriptorChain, DeviceRing, MAX_RING_SIZE, PackedRing, RingBase, RingFeatures, RingLayout, SplitRing,
    UsedElement, WRITE,
};
