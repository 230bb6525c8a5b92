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
    FdExporter, InheritedFds, Link, Progress, SavedFd, SocketProtocol, check_descriptor_reserve, lock,
};

use crate::events::{LinkEvents, readiness};
use crate::queue_numbers;
use queues::{ReceiveBuffer, SharedStream, StreamSink, StreamSource};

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

pub(crate) struct StreamLink {
    _queues: PortQueues,
    connection: Arc<SharedStream>,
}

/// Later versions must read this form.
#[derive(Serialize, Deserialize)]
struct SavedStream {
    socket: SavedFd,
    inbox: Vec<u8>,
    outbox: Vec<u8>,
}

impl StreamLink {
    pub fn new(socket: OwnedFd, queues: PortQueues) -> io::Result<Self> {
        Self::start(socket, Vec::new(), Vec::new(), queues)
    }

    pub fn resume(saved: Value, inherited: &mut InheritedFds, queues: PortQueues) -> io::Result<Self> {
        let SavedStream { socket, inbox, outbox } = serde_json::from_value(saved)?;
        Self::start(inherited.claim(socket)?, inbox, outbox, queues)
    }

    fn start(socket: OwnedFd, inbox: Vec<u8>, outbox: Vec<u8>, mut queues: PortQueues) -> io::Result<Self> {
        let inbox = Mutex::new(ReceiveBuffer::holding(inbox));
        let outbox = Mutex::new(outbox);
        let connection =
            Arc::new(SharedStream { socket, events: LinkEvents::new()?, inbox, outbox, ending: Mutex::default() });
        connection.flush(&mut lock(&connection.outbox));
        let [sink, source] = queue_numbers(0);
        queues.start_sink(sink, Box::new(StreamSink::new(connection.clone())?));
        queues.start_source(source, Box::new(StreamSource::new(connection.clone())?));
        Ok(Self { _queues: queues, connection })
    }
}

impl AsFd for StreamLink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.connection.events.as_fd()
    }
}

impl Link for StreamLink {
    fn advance(&mut self) -> Result<Progress, Fault> {
        let connection = &self.connection;
        connection.events.clear();
        connection.flush(&mut lock(&connection.outbox));
        lock(&connection.ending).take().map_or(Ok(Progress::Open), |ending| ending.map(|()| Progress::Closed))
    }

    /// A source that is over its rate may be far from the end of what a peer left behind.
    fn confirm(&mut self) -> Result<Progress, Fault> {
        let has_left = !readiness(&self.connection.socket, PollFlags::RDHUP).is_empty();
        Ok(if has_left { Progress::Closed } else { Progress::Open })
    }

    fn save(&self, exporter: &mut FdExporter) -> io::Result<Value> {
        let SharedStream { socket, inbox, outbox, .. } = &*self.connection;
        let inbox = lock(inbox).unread().to_vec();
        let outbox = lock(outbox).clone();
        Ok(serde_json::to_value(SavedStream { socket: exporter.keep(socket), inbox, outbox })?)
    }
}
