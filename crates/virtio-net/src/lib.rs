//! A guest's memory and virtio-net rings, as sources and sinks.
//!
//! Nothing here trusts the guest: each field is read once, checked, and then used from the copy.
//! Section numbers refer to the virtio 1.2 specification.
//!
//! This crate is internal to vuswitch and makes no promise of stability.

mod chain;
mod control;
mod error;
mod features;
mod memory;
mod queue;
mod receive;
mod ring;
mod transmit;

pub use control::ControlQueue;
pub use error::RingError;
pub use features::Features;
pub use memory::{Backing, DirtyLog, GuestMemory, Mapping, Region, survive_shrinking_memory};
pub use queue::{Position, QueueSetup};
pub use receive::{Mover, Placement};
pub use ring::{Base, MAX_RING_SIZE, RingLayout};
