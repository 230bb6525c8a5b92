//! What the operator has said about whom a port may talk to.

mod network;
mod port;
mod vlan;

pub use network::Network;
pub(crate) use network::NetworkRegistry;
pub use port::{Policy, PortIdentity, PortRole, Wire};
pub(crate) use vlan::Tagging;
pub use vlan::{VlanSet, Vlans};
