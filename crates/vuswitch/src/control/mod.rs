//! The control socket: one line of JSON for each request, and one for its answer.

mod client;
mod paths;
mod protocol;
mod server;

pub use client::{ask, default_switch, hand_over, open};
pub use paths::{prepare_default_path, service_path};
pub use protocol::{Answer, AttachedPort, Request};
pub use server::{Reply, accept_clients, converse};
