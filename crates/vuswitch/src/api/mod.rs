//! The public [`Switch`], which the daemon and other programs both use.
//!
//! Every change takes one road. An edit turns the running [`PortSet`] into the wanted one, `plan` compares the two,
//! and `RunningPorts::apply` carries the plan out.

mod attach;
mod balancer;
mod builder;
mod capture;
mod doctor;
mod error;
mod events;
mod frame_port;
mod guest_nics;
#[cfg(feature = "daemon")]
pub mod handover;
mod limits;
mod pending;
mod periodic;
mod plan;
mod port_set;
mod reach;
mod recent;
mod reports;
mod rows;
mod running;
mod switch;
mod table;
#[cfg(feature = "vsock")]
mod vsock;
#[cfg(not(feature = "vsock"))]
mod without_vsock;

pub use builder::{Poller, SwitchBuilder};
pub use capture::{Capture, CapturedFrame};
pub use error::{Error, ErrorKind};
pub use events::{Event, EventKind, Events};
pub use frame_port::FramePort;
pub use pending::PendingChange;
pub use port_set::PortSet;
pub use rows::{AddressRow, Finding, ForwardRow, GuestRow, LeaseRow, PortRow, QueueRow, StatRow, WorkerRow};
pub use switch::{SocketPort, Switch};
pub use table::OnFailure;
