//! The poll loop, and the threads that run it.

mod drains;
mod handle;
#[cfg(test)]
mod interrupt_tests;
mod pacing;
mod patience;
mod poll_loop;
mod polled;
mod releases;
mod schedule;
mod waiter;

pub(crate) use handle::WorkerHandle;
pub use patience::Polling;
pub use polled::PolledWorker;
