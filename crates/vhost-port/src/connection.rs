//! A front end's connection, served in this process.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use vhost::vhost_user::message::FrontendReq as Request;
use vuswitch_core::{Fault, Queues};
use vuswitch_virtio_net::Mover;

use crate::device::Device;
use crate::error::MessageError;
use crate::message::{Channel, Message, Received};
use crate::{Link, Offer, Progress};

/// Maps a guest's memory and runs its rings. `M` is how frames get into its buffers.
pub struct Connection<M> {
    /// Dropped before the socket closes, so a front end that sees the close knows that its rings are free.
    device: Device<M>,
    channel: Channel,
}

impl<M: Mover + Clone> Connection<M> {
    pub fn new(socket: UnixStream, queues: Queues, offer: Offer, mover: M) -> Self {
        Self { device: Device::new(queues, offer, mover), channel: Channel::new(socket) }
    }

    fn serve(&mut self, mut message: Message) -> Result<(), Fault> {
        let request = Request::try_from(message.request);
        let outcome =
            request.map_or(Err(MessageError::Unsupported), |request| self.device.handle(request, &mut message));
        match &outcome {
            Ok(Some(answer)) => self.channel.reply(message.request, answer)?,
            _ if message.needs_reply && self.device.acknowledges() => {
                self.channel.reply(message.request, &u64::from(outcome.is_err()).to_ne_bytes())?;
            }
            _ => {}
        }
        outcome.map(drop).map_err(|error| match request {
            Ok(request) => format!("bad {request:?} message: {error}").into(),
            Err(_) => format!("bad message {}: {error}", message.request).into(),
        })
    }
}

impl<M> AsFd for Connection<M> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.socket.as_fd()
    }
}

impl<M: Mover + Clone> Link for Connection<M> {
    fn advance(&mut self) -> Result<Progress, Fault> {
        match self.channel.receive()? {
            Received::Message(message) => self.serve(message)?,
            Received::NothingYet => {}
            Received::Closed => return Ok(Progress::Closed),
        }
        Ok(Progress::Open)
    }
}
