//! The control socket: one line of JSON for each request, and one for its answer.

mod client;
mod paths;
mod protocol;
mod refusal;
mod server;

pub use client::{ask, default_switch, hand_over, open};
pub use paths::{prepare_default_path, service_path};
pub use protocol::{AttachedPort, EventLine, NetworkSummary, Request, SwitchStatus, result_line, to_line};
pub use refusal::{RefusalCode, RequestRefusal};
pub use server::{Reply, accept_clients, converse};
