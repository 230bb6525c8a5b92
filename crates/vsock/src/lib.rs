//! The port behind a `vhost-user-vsock` device: plain vsock connections, and lanes in the guest's memory.
//!
//! All of a port's work is one task of a worker. Each connection has two ends under one lock, and each guest's task
//! serves its own end. Only that task touches the guest's virtqueues and reads its lanes. The port's thread opens the
//! host's Unix sockets, and the gateway's child opens all others.
//!
//! Section numbers refer to the virtio 1.2 specification.
//!
//! This crate is internal to vuswitch and makes no promise of stability.

mod access;
mod agent;
mod connection;
mod device;
mod directory;
mod gateway;
mod host;
mod lane;
mod link;
mod packet;
mod queue;
mod requests;
mod rings;
mod saved;
mod socket;
mod staging;
mod table;
mod task;
mod turn;

pub use device::VsockOptions;
pub use directory::{VsockDirectory, VsockPlace};
pub use host::check_host_path;
pub use link::VsockProtocol;
