//! `vuswitch run`: a [`Switch`](crate::Switch) with a config file, a state file, a control socket, metrics and upgrades.
//!
//! The main thread is the control thread, which owns the `Daemon` and makes one change at a time. A second thread
//! serves the sockets. Whatever may wait for a setter or a front end runs on neither.

mod admission;
mod clients;
mod controller;
mod event_stream;
mod metrics;
mod origins;
mod recorder;
mod service;
mod state;
mod status;
mod threads;
mod upgrade;

pub use service::run;
pub use upgrade::answer_takeover_question;
