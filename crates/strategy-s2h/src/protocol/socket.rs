//! Messages on a stream socket: a little-endian 32-bit length, then that much JSON.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{Shutdown, shutdown};
use serde::Serialize;
use serde::de::DeserializeOwned;
use vuswitch_port_runtime::{MessageReader, Received, send_message};

use super::{Hello, VERSION, plain};

const LONGEST_MESSAGE: usize = 16 << 10;
const MOST_DESCRIPTORS: usize = 4;

#[derive(Debug, thiserror::Error)]
pub enum ProtocolError {
    #[error("the other side hung up")]
    HungUp,
    #[error("the other side did not answer in time")]
    Silent,
    #[error("the other side is not a vuswitch setter or switch; a VMM belongs on its setter's socket")]
    Stranger,
    #[error("the other side speaks version {0} of the setter protocol, and this one {VERSION}; upgrade the older")]
    Version(u32),
    #[error("a message of the setter protocol is garbled: {0}")]
    Garbled(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Sends a message whole, without waiting. If the other side has stopped reading, it hangs up.
pub fn send(socket: impl AsFd, message: &impl Serialize, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
    let body = serde_json::to_vec(message)?;
    let outcome = send_message(&socket, [&(body.len() as u32).to_le_bytes(), &body], descriptors);
    if outcome.is_err() {
        let _ = shutdown(socket, Shutdown::Both);
    }
    Ok(outcome?)
}

/// What becomes of descriptors that come with a message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DescriptorPolicy {
    Keep,
    /// They never enter this process.
    Refuse,
}

/// The reading side of a socket.
pub struct ProtocolReader(pub(crate) MessageReader);

impl ProtocolReader {
    pub fn new(socket: UnixStream, policy: DescriptorPolicy) -> Self {
        Self(MessageReader::new(socket, if policy == DescriptorPolicy::Keep { MOST_DESCRIPTORS } else { 0 }))
    }

    pub fn socket(&self) -> &Arc<UnixStream> {
        &self.0.socket
    }

    /// Those of the last message.
    pub fn take_descriptors(&mut self) -> Vec<OwnedFd> {
        std::mem::take(&mut self.0.descriptors)
    }

    /// `None`: the next message has not all come.
    pub fn try_receive<T: DeserializeOwned>(&mut self) -> Result<Option<T>, ProtocolError> {
        let length_of = |message: &[u8]| match message.first_chunk().map_or(0, |&it| u32::from_le_bytes(it) as usize) {
            length @ ..=LONGEST_MESSAGE => Ok(4 + length),
            length => Err(ProtocolError::Garbled(format!("it claims {length} bytes"))),
        };
        match self.0.receive(length_of)? {
            Received::Message(bytes) => serde_json::from_slice(&bytes[4..])
                .map(Some)
                .map_err(|error| ProtocolError::Garbled(plain(&error.to_string()))),
            Received::NothingYet => Ok(None),
            Received::Closed => Err(ProtocolError::HungUp),
        }
    }

    /// Waits for a message, for ever if there is no deadline.
    pub fn receive<T: DeserializeOwned>(&mut self, deadline: Option<Instant>) -> Result<T, ProtocolError> {
        loop {
            let time_left = deadline.map(|deadline| deadline.checked_duration_since(Instant::now()));
            let time_left = time_left.map(|time| time.ok_or(ProtocolError::Silent)).transpose()?;
            if let Some(message) = self.try_receive()? {
                return Ok(message);
            }
            let timeout = time_left.and_then(|time| Timespec::try_from(time).ok());
            // After a signal, the loop waits again.
            let _ = poll(&mut [PollFd::new(self.socket(), PollFlags::IN)], timeout.as_ref());
        }
    }

    /// Exchanges the first messages.
    pub fn greet(&mut self, deadline: Option<Instant>) -> Result<(), ProtocolError> {
        // If the other side has left, what it said before tells why.
        let _ = send(self.socket(), &Hello { version: VERSION }, &[]);
        match self.receive(deadline) {
            Ok(Hello { version: VERSION }) => Ok(()),
            Ok(Hello { version }) => Err(ProtocolError::Version(version)),
            Err(ProtocolError::Garbled(_)) => Err(ProtocolError::Stranger),
            Err(error) => Err(error),
        }
    }
}
