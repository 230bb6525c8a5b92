//! A guest's receive queue, as a sink (5.1.6.4).
//!
//! A group is delivered in three passes: reserve buffers for every frame, have the strategy move the
//! bytes, and publish. The first pass's prefetches are under way by the time the second needs them.

mod footprint;
mod mover;
mod posted;
mod reserve;
mod sink;

pub use mover::{ByteMover, Placement};
pub(crate) use sink::ReceiveQueue;
