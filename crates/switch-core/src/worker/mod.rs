//! The poll loop, and the threads that run it.

mod drains;
mod handle;
mod poll_loop;
mod polled;
mod releases;
mod schedule;
mod waiter;

pub(crate) use handle::WorkerHandle;
pub use polled::PolledWorker;
