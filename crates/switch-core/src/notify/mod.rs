//! How a worker tells the other end of a queue that it has published something.

mod aio;
mod interrupts;
mod moderation;
mod yielding;

pub use interrupts::{InterruptLine, Interrupts, Notifier};
#[cfg(test)]
pub(crate) use moderation::INTERRUPT_SPACING;
pub(crate) use moderation::InterruptTimer;
pub(crate) use yielding::Yielding;
