//! The vhost-user protocol: the messages of a front end, and the queues that they start.
//!
//! A strategy answers two questions, each with a trait: who maps the guest ([`GuestMapper`]), and how bytes move
//! ([`ByteMover`](vuswitch_virtio_net::ByteMover)).
//!
//! This crate is internal to vuswitch and makes no promise of stability.

mod call;
mod config_space;
mod connection;
mod device;
mod error;
mod eventfd_thread;
mod mapper;
mod memory;
mod message;
mod negotiated;
mod nic;
mod offer;
mod requests;
mod rings;
mod saved;
mod sharing;

pub use connection::VhostConnection;
pub use device::VirtioDevice;
pub use mapper::{GuestMapper, InProcess, VhostUser};
pub use nic::VhostNic;
pub use offer::FeatureOffer;
pub use vhost::vhost_user::message::VhostUserProtocolFeatures;

const MAX_REGIONS: usize = 509;
/// Mapping costs address space, which all guests share.
const MAX_BYTES: u64 = 8 << 40;
