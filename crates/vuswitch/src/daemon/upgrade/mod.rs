//! Replaces the running binary in place.
//!
//! The old binary asks the new one whether it can take over, freezes the ports' threads, holds the
//! workers, writes down its state without changing any of it, and calls `exec`. If any step fails, it
//! lets go and runs on. The new binary rebuilds everything with its workers on hold, and releases them.

mod exec;
mod handover;
mod new_binary;
mod old_binary;
mod resources;

pub use handover::Handover;
pub use new_binary::{answer_takeover_question, flagged_ports, take_over};
pub use old_binary::hand_over;
pub use resources::{DaemonResources, hide_metrics};
