//! The library that `vuswitch-guest run` preloads. It wraps the C library's socket calls, and libibverbs.
//!
//! A connection that the switch carries has a vsock under the program's descriptor, and a lane beside it. Wherever the
//! library would lose sight of the descriptor, the connection first goes *plain*: it becomes that vsock alone.
//! [`vuswitch_guest_abi::lane`] has the protocol.
//!
//! On other processors it is empty, so all stays on the NIC.

#![cfg(target_arch = "x86_64")]

#[macro_use]
mod next;

mod agent;
mod buffers;
mod carried;
mod descriptors;
mod escapes;
mod io;
#[path = "../local_socket.rs"]
mod local_socket;
#[path = "../mapping.rs"]
mod mapping;
mod names;
mod opening;
mod options;
mod receive;
mod replace;
mod send;
mod spin;
mod table;
mod verbs;
mod waits;
