//! NAT without privileges: libslirp, in a QEMU that has no machine, at the far end of a stream socket.

mod child;
mod forward;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use vuswitch_core::{Fault, PortHandle};
use vuswitch_port_runtime::{
    ChildProcess, FdExporter, HostDevice, InheritedFds, Link, OpenError, Progress, Reaping, SavedFd,
};

use crate::stream::StreamLink;
pub use forward::PortForward;

/// A `nat` port.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Nat {
    pub forwards: Vec<PortForward>,
}

struct NatLink {
    stream: StreamLink,
    child: ChildProcess,
}

/// Later versions must read this form.
#[derive(Serialize, Deserialize)]
struct SavedNat {
    stream: Value,
    child: SavedChild,
}

#[derive(Serialize, Deserialize)]
struct SavedChild {
    pid: i32,
    lifeline: SavedFd,
}

impl HostDevice for Nat {
    fn open(&mut self, port: &PortHandle) -> Result<Box<dyn Link>, OpenError> {
        let (child, socket) = child::start(&self.forwards)?;
        Ok(Box::new(NatLink { stream: StreamLink::new(socket.into(), port.connect())?, child }))
    }

    fn resume(
        &mut self,
        saved: Value,
        inherited: &mut InheritedFds,
        port: &PortHandle,
    ) -> Result<Box<dyn Link>, OpenError> {
        let SavedNat { stream, child } = serde_json::from_value(saved).map_err(io::Error::from)?;
        let child = ChildProcess::resume(child.pid, child.lifeline, inherited, Reaping::InDrop)?;
        Ok(Box::new(NatLink { stream: StreamLink::resume(stream, inherited, port.connect())?, child }))
    }
}

impl AsFd for NatLink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

impl Link for NatLink {
    fn advance(&mut self) -> Result<Progress, Fault> {
        match self.stream.advance() {
            Ok(Progress::Open) => Ok(Progress::Open),
            _ => Err("its helper ended, and its connections and leases with it; another is being started".into()),
        }
    }

    fn save(&self, exporter: &mut FdExporter) -> io::Result<Value> {
        let (pid, lifeline) = self.child.save(exporter);
        Ok(serde_json::to_value(SavedNat { stream: self.stream.save(exporter)?, child: SavedChild { pid, lifeline } })?)
    }
}
