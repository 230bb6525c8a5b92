//! The switch's side of its gateways.

mod child_socket;
mod device;
mod flow_log;
mod lease_store;
mod link;
mod listeners;
mod queues;
mod registry;
mod resolver_files;
mod state;

pub use child_socket::GatewayCommand;
pub use device::GatewayDevice;
pub use lease_store::LeaseStore;
pub use queues::SenderPort;
pub use registry::{Gateways, WantedGateway};
pub use state::Gateway;
