//! The other side of a switch port: a vhost-user front end and a virtio-net driver.
//!
//! **This crate is internal to vuswitch, and makes no promise of stability.** It serves the demo,
//! tests, benchmarks and fuzzers. It shares no code with the switch, so that each checks the other.
//!
//! | layer | job | transport |
//! |---|---|---|
//! | [`DriverRegion`], [`DriverBytes`] | shared memory | any |
//! | [`DriverRing`] | a split or packed virtqueue | any |
//! | [`DriverRx`], [`DriverTx`] | frames in buffers on a ring | any |
//! | [`traffic`] | numbered frames, verified byte by byte | any |
//! | [`FrontEndSocket`] | messages, well formed or not | vhost-user |
//! | [`Guest`] | all of these, set up as a VMM would | vhost-user |
//! | [`pci`] | a NIC and a swap area, from user space in a Linux guest | PCI |
//!
//! ```no_run
//! use std::time::Duration;
//! use vuswitch_guest_driver::{GuestConfig, Guest, traffic};
//!
//! let mut a = Guest::connect("a.sock", GuestConfig::default())?;
//! let mut b = Guest::connect("b.sock", GuestConfig::default())?;
//! let report = traffic::exchange(&mut a, &mut b, 64, Duration::from_secs(1))?;
//! assert_eq!((report.lost, report.corrupt), (0, 0));
//! # Ok::<(), std::io::Error>(())
//! ```

mod buffers;
mod config;
mod connection;
mod control;
mod dirty_log;
mod guest;
mod header;
mod memory;
pub mod pci;
pub mod protocol;
mod queue;
mod ring;
pub mod traffic;

pub use buffers::QueueConfig;
pub use config::{AREA_DEVICE, GuestConfig};
pub use connection::FrontEndSocket;
pub use dirty_log::DirtyBitmap;
pub use guest::{DriverQueuePair, FrontEndVring, Guest, ReceivedFrame};
pub use header::DriverHeader;
pub use memory::{DriverBytes, DriverRegion, PAGE};
pub use protocol::feature;
pub use queue::{DriverRx, DriverTx};
pub use ring::{DriverDescriptor, DriverRing, UsedChain};

/// An Ethernet address.
pub type Mac = [u8; 6];

/// The error for a device that breaks the specification.
#[cold]
fn violation(what: String) -> std::io::Error {
    std::io::Error::new(std::io::ErrorKind::InvalidData, what)
}
