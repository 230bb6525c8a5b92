//! What every kind of port runs on: its thread, its socket, its child processes, and their handover in an upgrade.
//!
//! Each port has a thread of its own. Whatever its peer can make slow (half a message, a huge mapping, a descriptor
//! that blocks when closed) then holds up only that port.
//!
//! This crate is internal to vuswitch and makes no promise of stability.

mod child;
mod files;
mod handover;
mod link;
mod messages;
mod owner;
mod reserve;
mod server;
mod socket;
mod sync;
mod thread;

pub use child::{ChildProcess, Reaping, kill_child, reap_in_background, unreaped_children};
pub use files::{replace_file, tidy_beside};
pub use handover::{FdExporter, InheritedFds, SavedFd};
pub use link::{HostDevice, Link, OpenError, Progress, SocketProtocol};
pub use messages::{MessageReader, Received, receive_descriptor, send_message};
pub use reserve::{CountedMapping, Quota, Shortage, check_descriptor_reserve, descriptor_ceiling};
pub use server::{Endpoint, PausedServer, PortServer, SavedServer};
pub use socket::{SavedSocket, SocketError, SocketFile, connect_without_waiting, unix_socket};
pub use sync::{lock, spawn_thread};

/// The most queue pairs of one port.
pub const MAX_QUEUE_PAIRS: usize = 64;
