//! The gateway behind a `nat` port.
//!
//! [`router`] is all that it does with packets, and has neither I/O nor a clock. A confined child runs that on the
//! host's sockets. The switch starts the child, does for it whatever needs a file or a privilege, and distrusts it.
//!
//! This crate is internal to vuswitch and makes no promise of stability.

mod child;
mod client;
mod forward;
pub mod lane_protocol;
mod lease;
mod protocol;
mod refusal;
pub mod router;
mod settings;
mod subnets;
mod switch;

pub use child::run_child;
pub use client::{ClientLease, take_lease};
pub use forward::{ForwardTarget, HostPort, PortForward};
pub use lease::Lease;
pub use protocol::{FlowOutcome, FlowRecord, FromGateway, ResolverFiles, RouterSetup, ToGateway};
pub use refusal::Refusal;
pub use settings::{GatewaySettings, KEYS};
pub use subnets::GATEWAY_MACS;
pub use switch::{Gateway, GatewayCommand, GatewayDevice, Gateways, LeaseStore, SenderPort, WantedGateway};
