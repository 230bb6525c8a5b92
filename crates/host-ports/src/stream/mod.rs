//! Frames on a stream socket, each behind its length as four big-endian bytes. That is QEMU's format.

mod queues;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use rustix::event::PollFlags;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use vuswitch_core::{Fault, PortQueues};
use vuswitch_port_runtime::{
    FdExporter, InheritedFds, Link, Progress, SavedFd, SocketProtocol, check_descriptor_reserve,
};

use crate::watch::{Watch, readiness};
use crate::{lock, queue_numbers};
use queues::{Inbox, StreamSink, StreamSource};

/// Serves whoever connects to a `stream:` port.
pub struct StreamProtocol;

impl SocketProtocol for StreamProtocol {
    fn attach(&mut self, connection: UnixStream, queues: PortQueues) -> io::Result<Box<dyn Link>> {
        check_descriptor_reserve().map_err(io::Error::other)?;
        Ok(Box::new(StreamLink::new(connection.into(), queues)?))
    }

    fn resume(&mut self, saved: Value, inherited: &mut InheritedFds, queues: PortQueues) -> io::Result<Box<dyn Link>> {
        Ok(Box::new(StreamLink::resume(saved, inherited, queues)?))
    }
}

/// What the link shares with its source and its sink.
struct Connection {
    socket: OwnedFd,
    watch: Watch,
    inbox: Mutex<Inbox>,
    /// What counts as delivered, but has not fitted into the socket yet.
    outbox: Mutex<Vec<u8>>,
    /// Why the source reads no more: the peer left, or a fault.
    ending: Mutex<Option<Result<(), Fault>>>,
}

pub(crate) struct StreamLink {
    _queues: PortQueues,
    connection: Arc<Connection>,
}

/// Later versions must read this form.
#[derive(Serialize, Deserialize)]
struct Saved {
    socket: SavedFd,
    inbox: Vec<u8>,
    outbox: Vec<u8>,
}

impl StreamLink {
    pub fn new(socket: OwnedFd, queues: PortQueues) -> io::Result<Self> {
        Self::start(socket, Vec::new(), Vec::new(), queues)
    }

    pub fn resume(saved: Value, inherited: &mut InheritedFds, queues: PortQueues) -> io::Result<Self> {
        let Saved { socket, inbox, outbox } = serde_json::from_value(saved)?;
        Self::start(inherited.claim(socket)?, inbox, outbox, queues)
    }

    fn start(socket: OwnedFd, inbox: Vec<u8>, outbox: Vec<u8>, mut queues: PortQueues) -> io::Result<Self> {
        let (inbox, outbox) = (Mutex::new(Inbox::holding(inbox)), Mutex::new(outbox));
        let connection = Arc::new(Connection { socket, watch: Watch::new()?, inbox, outbox, ending: Mutex::default() });
        connection.flush(&mut lock(&connection.outbox));
        let [sink, source] = queue_numbers(0);
        queues.start_sink(sink, Box::new(StreamSink::new(connection.clone())?));
        queues.start_source(source, Box::new(StreamSource::new(connection.clone())?));
        Ok(Self { _queues: queues, connection })
    }
}

impl AsFd for StreamLink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.connection.watch.as_fd()
    }
}

impl Link for StreamLink {
    fn advance(&mut self) -> Result<Progress, Fault> {
        let connection = &self.connection;
        connection.watch.clear();
        connection.flush(&mut lock(&connection.outbox));
        lock(&connection.ending).take().map_or(Ok(Progress::Open), |ending| ending.map(|()| Progress::Closed))
    }

    /// A source that is over its rate may be far from the end of what a peer left behind.
    fn confirm(&mut self) -> Result<Progress, Fault> {
        let has_left = !readiness(&self.connection.socket, PollFlags::RDHUP).is_empty();
        Ok(if has_left { Progress::Closed } else { Progress::Open })
    }

    fn save(&self, exporter: &mut FdExporter) -> io::Result<Value> {
        let Connection { socket, inbox, outbox, .. } = &*self.connection;
        let (inbox, outbox) = (lock(inbox).unread().to_vec(), lock(outbox).clone());
        Ok(serde_json::to_value(Saved { socket: exporter.keep(socket), inbox, outbox })?)
    }
}
