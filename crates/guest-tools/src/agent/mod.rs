//! `vuswitch-guest agent`: it pins memory for programs, and speaks for them to the switch.
//!
//! Each request has a thread of its own. The main thread keeps the session with the switch.

mod keeper;
mod lanes;
mod listeners;
mod pins;
mod serve;
mod session;
mod state;
mod verbs;

pub use serve::run;
