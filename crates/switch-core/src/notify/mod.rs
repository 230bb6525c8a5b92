//! How a worker tells the other end of a queue that it has published something.

mod aio;
mod interrupts;
mod yielding;

pub use interrupts::{InterruptLine, Interrupts, Notifier};
pub(crate) use yielding::Yielding;
