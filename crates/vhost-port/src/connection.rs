//! A front end's connection, served in this process.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use serde_json::Value;
use vhost::vhost_user::message::FrontendReq as Request;
use vuswitch_core::{Fault, Warning, WarningKind};

use crate::device::VirtioDevice;
use crate::error::MessageError;
use crate::memory::ReserveClass;
use crate::message::{VhostMessage, VhostSocket};
use crate::requests::RequestHandler;
use crate::saved::SavedConnection;
use vuswitch_port_runtime::{FdExporter, InheritedFds, Link, Progress, Received};
use vuswitch_port_runtime::{Quota, Shortage};

/// Maps a guest's memory and runs its rings.
pub struct VhostConnection<D> {
    /// Dropped before the socket closes, so a front end that sees the close knows that its rings are free.
    handler: RequestHandler<D>,
    channel: VhostSocket,
    descriptors: Quota,
    /// How many it held after the last message.
    descriptors_held: u64,
}

impl<D: VirtioDevice> VhostConnection<D> {
    pub fn new(socket: UnixStream, device: D) -> Self {
        Self::over(VhostSocket::new(socket), RequestHandler::new(device))
    }

    fn over(channel: VhostSocket, handler: RequestHandler<D>) -> Self {
        Self { handler, channel, descriptors: Quota::new(Shortage::Descriptors), descriptors_held: 0 }
    }

    /// Takes over from what `save` returned.
    pub fn resume(saved: Value, inherited: &mut InheritedFds, device: D) -> io::Result<Self> {
        let SavedConnection { channel, rings } = serde_json::from_value(saved)?;
        let mut it = Self::over(VhostSocket::resume(channel, inherited)?, RequestHandler::new(device));
        it.handler.rings.restore(rings, inherited).map_err(io::Error::other)?;
        it.descriptors_held = it.count_descriptors();
        it.descriptors.grant(it.descriptors_held);
        Ok(it)
    }

    fn count_descriptors(&self) -> u64 {
        (self.channel.descriptor_count() + self.handler.rings.descriptor_count()) as u64
    }

    /// Fails if the connection has gained descriptors that the switch cannot spare.
    fn admit_descriptors(&mut self) -> Result<(), Shortage> {
        let held = self.count_descriptors();
        if held <= std::mem::replace(&mut self.descriptors_held, held) {
            return Ok(());
        }
        self.descriptors.admit(held, self.handler.rings.memory.reserve_class == ReserveClass::HasRun)
    }

    fn serve(&mut self, mut message: VhostMessage) -> Result<(), Fault> {
        let request = Request::try_from(message.request);
        let outcome =
            request.map_or(Err(MessageError::Unsupported), |request| self.handler.handle(request, &mut message));
        let outcome = outcome.and_then(|answer| Ok(self.admit_descriptors().map(|()| answer)?));
        match &outcome {
            Ok(Some(answer)) => self.channel.reply(message.request, answer)?,
            _ if message.needs_reply && self.handler.acknowledges() => {
                self.channel.reply(message.request, &u64::from(outcome.is_err()).to_ne_bytes())?;
            }
            _ => {}
        }
        let Err(error) = outcome else { return Ok(()) };
        let text = match request {
            _ if matches!(error, MessageError::Shortage(_)) => error.to_string(),
            Ok(request) => format!("bad {request:?} message: {error}"),
            Err(_) => format!("bad message {}: {error}", message.request),
        };
        let kind =
            if matches!(error, MessageError::NoMemory) { WarningKind::MemoryNotShared } else { WarningKind::Other };
        Err(Warning { kind, text }.into())
    }
}

impl<D> AsFd for VhostConnection<D> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

impl<D: VirtioDevice> Link for VhostConnection<D> {
    fn save(&self, exporter: &mut FdExporter) -> io::Result<Value> {
        let saved = SavedConnection { channel: self.channel.save(exporter), rings: self.handler.rings.save(exporter) };
        Ok(serde_json::to_value(saved)?)
    }

    fn advance(&mut self) -> Result<Progress, Fault> {
        match self.channel.receive()? {
            Received::Message(message) => self.serve(message)?,
            Received::NothingYet => self.admit_descriptors()?,
            Received::Closed => return Ok(Progress::Closed),
        }
        Ok(Progress::Open)
    }
}
