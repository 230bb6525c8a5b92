//! The core of vuswitch: frames, MAC learning, offload conversion, backlogs and the poll loop.
//!
//! It knows no delivery strategy and no socket. A port is any set of [`Source`]s and [`Sink`]s,
//! handed to a [`SwitchCore`] through the port's [`PortQueues`].
//!
//! This crate is internal to vuswitch and makes no promise of stability.

pub mod balance;
pub mod bridge;
mod counters;
mod delegate;
mod forward;
mod frame;
pub mod offload;
mod port;
pub mod prefetch;
mod queue;
mod switch;
#[cfg(test)]
mod testing;
mod time;
mod worker;

pub use counters::{DropReason, Drops, QueueMode, QueueReport, Traffic};
pub use delegate::{LogOutlet, QueueObserver, RemoteHalf, RouteWatcher};
pub use forward::{Forwarder, GuestId, PortId, Presence, Routes};
pub use frame::{
    BATCH, Batch, BatchStore, BatchWriter, Budget, Frame, FrameGroup, MAX_FRAME, MacAddr, ScatterWriter, SharedBytes,
    SharedBytesMut,
};
pub use port::{DEFAULT_MTU, Direction, PortLog, PortSettings, Priority, Rate, Recording, Tap};
pub use queue::{Delivered, Fault, Filled, Notifications, PostedBuffers, Reader, Sink, Source};
pub use switch::{
    MAX_PORTS, MtuTooLarge, PortHandle, PortQueues, PortReport, PortState, SwitchCore, SwitchError, WorkerReport,
};
pub use time::Tick;
pub use worker::{InterruptLine, Interrupts, PolledWorker, WorkerId};

/// Locks a mutex whose data every holder leaves consistent, so that a panic elsewhere does not spread.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
