//! The setter's side: a switch whose ports come in pairs, a guest's and its uplink.

mod backpressure;
mod control_link;
mod copier;
mod forwarder;
mod port;
mod routes;
mod run;
mod session;
mod shared;

pub use run::{EmbeddedSetter, run_child, run_external};
