//! The control side of a switch: its ports and workers, and which worker reads which queue.

mod core;
mod error;
mod handover;
#[cfg(test)]
mod pacing_tests;
mod port;
mod queues;
#[cfg(test)]
mod stage_tests;
mod state;
#[cfg(test)]
mod tests;

pub use core::{PortConfig, SwitchCore, Unconfirmed};

pub use error::SwitchError;
pub use port::PortHandle;
pub use queues::{MtuTooLarge, PortQueues};
