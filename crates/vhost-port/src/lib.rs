//! One vhost-user port: its socket, the messages of its front end, and the queues that they start.
//!
//! Each port has a thread of its own for all this. Whatever a front end can make slow (half a
//! message, a huge mapping, a descriptor that blocks when closed) then holds up only that port.
//!
//! This crate is internal to vuswitch and makes no promise of stability.

mod call;
mod config_space;
mod connection;
mod device;
mod error;
mod handover;
mod memory;
mod message;
mod offer;
mod poller;
mod reserve;
mod rings;
mod saved;
mod server;
mod sharing;
mod socket;
mod thread;

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use serde_json::Value;
use vuswitch_core::{Fault, PortHandle, PortQueues};

pub use connection::Connection;
pub use handover::{FdExporter, InheritedFds, SavedFd};
pub use offer::FeatureOffer;
pub use reserve::{Shortage, check_descriptor_reserve};
pub use server::{Endpoint, PausedServer, PortServer, SavedServer};
pub use socket::{SavedSocket, SocketError, SocketFile};

/// The most queue pairs of one port.
pub const MAX_QUEUE_PAIRS: usize = 64;

/// Turns a port's guests into queues. Each port has one.
pub trait Strategy: Send {
    /// Takes a front end's connection, of which nothing has been read.
    fn attach(&mut self, connection: UnixStream, queues: PortQueues) -> io::Result<Box<dyn Link>>;

    /// Takes over a connection after an upgrade, from what [`Link::save`] returned.
    fn resume(&mut self, _saved: Value, _: &mut InheritedFds, _: PortQueues) -> io::Result<Box<dyn Link>> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// What a port has in place of a socket and a strategy, if nobody connects to it.
pub trait HostDevice: Send {
    /// Called until it succeeds, and again whenever the link has ended. An error names its remedy.
    fn open(&mut self, port: &PortHandle) -> io::Result<Box<dyn Link>>;

    /// As [`Strategy::resume`].
    fn resume(&mut self, saved: Value, inherited: &mut InheritedFds, port: &PortHandle) -> io::Result<Box<dyn Link>>;
}

/// One connection, as its port's thread drives it. Dropping it disconnects.
pub trait Link: AsFd + Send {
    /// Does a bounded amount of work, when the descriptor is readable. An error ends the connection.
    fn advance(&mut self) -> Result<Progress, Fault>;

    /// Like `advance`, but makes sure that the front end is still there, before a second one is refused.
    fn confirm(&mut self) -> Result<Progress, Fault> {
        Ok(Progress::Open)
    }

    /// A word for the operator on how a device's link works, where it could work in several ways.
    fn mode(&self) -> Option<&'static str> {
        None
    }

    /// Brings up to date the counters that a device keeps by itself.
    fn refresh_counters(&self) {}

    /// Describes the connection for an upgrade, while the workers are on hold. It changes nothing,
    /// so the link carries on if the upgrade fails.
    fn save(&self, _: &mut FdExporter) -> io::Result<Value> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Open,
    Closed,
}
