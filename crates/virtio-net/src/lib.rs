//! A guest's virtio-net queues, as sources and sinks.
//!
//! Section numbers refer to the virtio 1.2 specification.
//!
//! This crate is internal to vuswitch and makes no promise of stability.

mod control;
mod features;
mod hook;
mod nic;
mod queue;
mod receive;
mod start;
mod transmit;

pub use control::ControlQueue;
pub use features::Features;
pub use hook::SourceHook;
pub use nic::NicQueues;
pub use queue::{QueuePosition, QueueSetup};
pub use receive::{ByteMover, Placement};
