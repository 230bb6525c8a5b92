//! What a kind of port gives the port's thread: a way to make links, and the links themselves.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use serde_json::Value;
use vuswitch_core::{Fault, PortHandle, PortQueues};

use crate::handover::{FdExporter, InheritedFds};

/// The protocol of a port that has a socket. It makes a link of each connection.
pub trait SocketProtocol: Send {
    /// Takes a connection of which nothing has been read.
    fn attach(&mut self, connection: UnixStream, queues: PortQueues) -> io::Result<Box<dyn Link>>;

    /// Takes over a connection after an upgrade, from what [`Link::save`] returned.
    fn resume(&mut self, _saved: Value, _: &mut InheritedFds, _: PortQueues) -> io::Result<Box<dyn Link>> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// What a port has in place of a socket, if nobody connects to it.
pub trait HostDevice: Send {
    /// Called until it succeeds, and again whenever the link has ended.
    fn open(&mut self, port: &PortHandle) -> Result<Box<dyn Link>, OpenError>;

    /// As [`SocketProtocol::resume`].
    fn resume(
        &mut self,
        saved: Value,
        inherited: &mut InheritedFds,
        port: &PortHandle,
    ) -> Result<Box<dyn Link>, OpenError>;

    /// Called in place of `resume`, for a port that had no link.
    fn resume_without_link(&mut self) {}

    /// Whether its port goes when it does, so that its end is worth no warning.
    fn is_meant_to_end(&self) -> bool {
        false
    }
}

/// Why a device did not open. Each text names its remedy.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    /// The device is missing or down, which may well pass.
    #[error("{0}")]
    Absent(String),
    /// The port must not have this device.
    #[error("{0}")]
    Refused(String),
    /// Something that the operator has to mend, such as a privilege.
    #[error(transparent)]
    Failed(#[from] io::Error),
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
