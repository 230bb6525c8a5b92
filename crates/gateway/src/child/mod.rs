//! The confined process that runs a router on the host's sockets.

mod channel;
mod io;
mod routes;
mod run;
mod sockets;

pub use run::run_child;
