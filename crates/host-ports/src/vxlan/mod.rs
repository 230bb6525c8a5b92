//! VXLAN over plain UDP sockets. Each port is one far end of one network.

mod receiver;
mod sink;
mod source;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use vuswitch_core::{Fault, PortHandle, PortQueues};
use vuswitch_port_runtime::{FdExporter, HostDevice, InheritedFds, Link, OpenError, Progress, SavedFd, lock};

use crate::events::LinkEvents;
use crate::queue_numbers;
use receiver::{TunnelEnd, TunnelInbox, VxlanReceiver};
use sink::{SharedFailure, VxlanSink};
use source::VxlanSource;

pub const VXLAN_PORT: u16 = 4789;
/// The reasons for which a tunnel drops frames.
pub const OVER_PATH_MTU: &str = "over_path_mtu";
pub const FAR_END_CLOSED: &str = "far_end_closed";
pub const STRANGER: &str = receiver::STRANGER;

/// A `vxlan:` port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Vxlan {
    pub peer: IpAddr,
    /// A port without one is not valid.
    pub vni: Option<u32>,
    pub local: Option<IpAddr>,
    pub port: u16,
}

struct VxlanLink {
    _queues: PortQueues,
    inbox: TunnelInbox,
    events: Arc<LinkEvents>,
    failure: SharedFailure,
    tunnel: Vxlan,
}

/// Later versions must read this form.
#[derive(Serialize, Deserialize)]
struct SavedVxlan {
    /// All ports that share it name the same.
    socket: SavedFd,
    /// Each with the size of its segments.
    unread: Vec<(Vec<u8>, usize)>,
}

impl Vxlan {
    fn local_end(&self) -> SocketAddr {
        let any = if self.peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        SocketAddr::new(self.local.unwrap_or(any), self.port)
    }

    fn ends(&self) -> [SocketAddr; 2] {
        [SocketAddr::new(self.local_end().ip(), 0), SocketAddr::new(self.peer, self.port)]
    }

    /// The largest MTU of a guest whose every frame fits the path, as far as the host knows that now.
    pub fn guest_mtu(&self) -> io::Result<usize> {
        Ok(sink::longest_frame(&sink::connect(self.ends())?, self.peer) - 14)
    }

    fn link(
        &self,
        receiver: Arc<VxlanReceiver>,
        unread: Vec<(Vec<u8>, usize)>,
        port: &PortHandle,
    ) -> Result<Box<dyn Link>, OpenError> {
        let vni = self.vni.unwrap_or_default();
        let events = Arc::new(LinkEvents::new()?);
        let failure = SharedFailure::default();
        let drops = [OVER_PATH_MTU, FAR_END_CLOSED].map(|reason| port.counter("drops", &[("reason", reason)]));
        let sink = VxlanSink::new(self.ends(), vni, drops, events.clone(), failure.clone())
            .map_err(|error| self.explain(error))?;
        let inbox = receiver.join(TunnelEnd { peer: self.peer, vni }, unread, port)?;
        let mut queues = port.connect();
        let [sink_number, source_number] = queue_numbers(0);
        queues.start_sink(sink_number, Box::new(sink));
        queues.start_source(source_number, Box::new(VxlanSource::new(inbox.reader())?));
        Ok(Box::new(VxlanLink { _queues: queues, inbox, events, failure, tunnel: *self }))
    }

    fn explain(&self, error: io::Error) -> OpenError {
        let local = self.local_end();
        match error.raw_os_error() {
            Some(libc::EADDRNOTAVAIL) if self.local.is_some() => {
                OpenError::Absent(format!("this host has no address {}; add it, or change local=", local.ip()))
            }
            Some(libc::ENETUNREACH | libc::EHOSTUNREACH | libc::EADDRNOTAVAIL | libc::EINVAL) => {
                OpenError::Absent(format!("this host has no route to {}; add one, or name another address", self.peer))
            }
            Some(libc::EACCES) if self.port >= 1024 => {
                OpenError::Refused(format!("{} is a broadcast address; name one host's", self.peer))
            }
            _ => io::Error::other(format!(
                "cannot use UDP at {local}: {error}; if a vxlan device or a port with another local= has it, choose another port="
            ))
            .into(),
        }
    }
}

impl HostDevice for Vxlan {
    fn open(&mut self, port: &PortHandle) -> Result<Box<dyn Link>, OpenError> {
        let receiver = VxlanReceiver::at(self.local_end(), receiver::bind).map_err(|error| self.explain(error))?;
        self.link(receiver, Vec::new(), port)
    }

    fn resume(
        &mut self,
        saved: Value,
        inherited: &mut InheritedFds,
        port: &PortHandle,
    ) -> Result<Box<dyn Link>, OpenError> {
        let SavedVxlan { socket, unread } = serde_json::from_value(saved).map_err(io::Error::from)?;
        self.link(VxlanReceiver::at(self.local_end(), |_| inherited.claim(socket))?, unread, port)
    }
}

impl AsFd for VxlanLink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

impl Link for VxlanLink {
    fn advance(&mut self) -> Result<Progress, Fault> {
        self.events.clear();
        lock(&self.failure).take().map_or(Ok(Progress::Open), |error| Err(self.tunnel.explain(error).into()))
    }

    fn save(&self, exporter: &mut FdExporter) -> io::Result<Value> {
        Ok(serde_json::to_value(SavedVxlan {
            socket: exporter.keep(self.inbox.socket()),
            unread: self.inbox.unread(),
        })?)
    }
}
