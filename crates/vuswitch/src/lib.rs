//! A fast virtio-net switch for virtual machines, as a library.
//!
//! | to | use |
//! |---|---|
//! | switch frames between guests of this process | [`Switch`], [`Port`], [`Memory`], [`Queue`] |
//! | do that in the VMM's own event loop | [`Poller`] |
//! | add any port that the daemon can have, and set its keys | [`Switch::add`], [`Switch::set`], [`Switch::change`] |
//! | send and receive plain frames | [`FramePort`] |
//! | see what the switch does | [`Switch::ports`], [`Switch::doctor`], [`Capture`], [`Events`] |
//! | choose its options, or move bytes in another way | [`SwitchBuilder`], [`Strategy`] |
//! | join a switch in another process, which never maps the guest's memory | [`Setter`] |
//! | serve vhost-user with the `vhost-user-backend` crate | `Backend`, with the feature of that name |
//! | build the `vuswitch` command with such a strategy | `run_command_line_with`, with the default feature `daemon` |
//!
//! A VMM wants `default-features = false`, which leaves out the command with its tokio, clap and terminal crates.
//! The library logs through `tracing`, and installs no signal handler or seccomp filter unless asked to.
//!
//! ```
//! use virtio_queue::Queue as VirtioQueue;
//! use vm_memory::GuestMemoryMmap;
//! use vuswitch::{Memory, Port, Queue, Switch};
//! # type EventFd = std::fs::File;
//!
//! /// Call when the driver of a NIC that offered `vuswitch::features()` has started it.
//! fn activate(
//!     switch: &Switch,
//!     memory: &GuestMemoryMmap,
//!     accepted_features: u64,
//!     queues: &[(VirtioQueue, EventFd, EventFd)],
//! ) -> std::io::Result<Port> {
//!     let mut port = switch.add_port("vm0", Memory::from_vm_memory(memory))?;
//!     for (index, (queue, kick, call)) in (0..).zip(queues) {
//!         let queue = Queue::from_virtio_queue(queue, kick)?.interrupt_by_eventfd(call)?;
//!         port.start_queue(index, accepted_features, queue)?;
//!     }
//!     Ok(port)
//! }
//!
//! let switch = Switch::new()?;
//! # Ok::<(), std::io::Error>(())
//! ```

#![warn(missing_docs, missing_debug_implementations)]

mod api;
mod library;

#[cfg(feature = "daemon")]
mod cli;
#[cfg(feature = "daemon")]
mod config;
#[cfg(feature = "daemon")]
mod control;
mod custom;
#[cfg(feature = "daemon")]
mod daemon;
// The command uses more of these than the library does.
#[cfg_attr(not(feature = "daemon"), allow(dead_code, unused_imports))]
mod keys;
#[cfg(feature = "daemon")]
mod logging;
#[cfg(feature = "daemon")]
mod setter;
#[cfg(feature = "daemon")]
mod signals;
#[cfg_attr(not(feature = "daemon"), allow(dead_code))]
mod text;
#[cfg(feature = "daemon")]
mod unit;

pub use api::{
    AddressRow, Capture, CapturedFrame, Error, ErrorKind, Event, EventKind, Events, Finding, ForwardRow, FramePort,
    GuestRow, LeaseRow, OnFailure, PendingChange, Poller, PortRow, PortSet, QueueRow, SocketPort, StatRow, Switch,
    SwitchBuilder, WorkerRow,
};
#[cfg(feature = "daemon")]
pub use cli::{run_command_line, run_command_line_with};
pub use custom::{Strategy, Transfer};
#[cfg(feature = "vhost-user-backend")]
pub use library::backend::{Backend, Vring};
pub use library::memory::{Memory, Region, survive_shrinking_memory};
pub use library::port::{Port, Report, features};
pub use library::queue::Queue;
pub use library::setter::Setter;
pub use vuswitch_core::Polling;
