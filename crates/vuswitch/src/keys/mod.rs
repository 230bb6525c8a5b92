//! A port's settings, as users write them: `PATH,key=value,...`.
//!
//! Each key is declared beside the setting that it sets, and `table` joins them to the keys of the features.

mod attachment;
mod defaults;
mod gateways;
mod kind;
mod neighbours;
mod parse;
mod policy;
mod scheduling;
mod spec;
mod strategy;
mod table;
#[cfg(test)]
mod tests;
mod vsock;

pub use attachment::{Attachment, GROUP, SOCKET, SetterHome, SocketRole, parse_group};
pub use gateways::{GatewayNetworks, describe_surplus, wanted_gateway};
pub use kind::AttachmentKind;
pub use neighbours::Neighbours;
pub use parse::{SpecContext, split_settings};
pub use policy::{ALLOW_MAC, ISOLATED, LinkState, MAC, NETWORK, TRUNK, VLAN};
pub use scheduling::MTU;
pub use spec::{DefaultKeys, NAME, OWNER, PortSpec, STRATEGY, StoredPort, address_of_socket};
pub use strategy::StrategyName;
#[cfg(any(feature = "daemon", test))]
pub use table::kinds_of;
pub use table::{all_keys, is_placing_key, no_such_key};
pub use vsock::VsockSettings;
pub use vuswitch_keys::{normal_key, quoted};
