//! Messages on a stream socket: a little-endian 32-bit length, then that much JSON.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    recvmsg, sendmsg,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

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
pub fn send(socket: &UnixStream, message: &impl Serialize, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
    let body = serde_json::to_vec(message)?;
    let length = (body.len() as u32).to_le_bytes();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(descriptors));
    }
    let parts = [IoSlice::new(&length), IoSlice::new(&body)];
    match sendmsg(socket, &parts, &mut control, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
        Ok(sent) if sent == length.len() + body.len() => Ok(()),
        outcome => {
            let _ = socket.shutdown(Shutdown::Both);
            Err(outcome.err().unwrap_or(Errno::AGAIN).into())
        }
    }
}

/// What becomes of descriptors that come with a message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Descriptors {
    Keep,
    /// They never enter this process.
    Refuse,
}

/// The reading side of a socket, and the part of a message that has come so far.
pub struct Inbox {
    pub socket: Arc<UnixStream>,
    pub(crate) bytes: Vec<u8>,
    policy: Descriptors,
    /// Those of the last message.
    pub descriptors: Vec<OwnedFd>,
}

impl Inbox {
    pub fn new(socket: UnixStream, policy: Descriptors) -> Self {
        Self { socket: Arc::new(socket), bytes: Vec::new(), policy, descriptors: Vec::new() }
    }

    /// Reads no further than the end of one message. `None`: it has not all come.
    pub fn try_receive<T: DeserializeOwned>(&mut self) -> Result<Option<T>, ProtocolError> {
        if self.bytes.is_empty() {
            self.descriptors.clear();
        }
        loop {
            let length = self.bytes.first_chunk().map(|&length| u32::from_le_bytes(length) as usize);
            match length {
                Some(length) if length > LONGEST_MESSAGE => {
                    return Err(ProtocolError::Garbled(format!("it claims {length} bytes")));
                }
                Some(length) if self.bytes.len() == 4 + length => {
                    let message = serde_json::from_slice(&std::mem::take(&mut self.bytes)[4..]);
                    return message.map(Some).map_err(|error| ProtocolError::Garbled(plain(&error.to_string())));
                }
                _ if self.read_up_to(4 + length.unwrap_or(0))? => {}
                _ => return Ok(None),
            }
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
            let _ = poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], timeout.as_ref());
        }
    }

    /// Exchanges the first messages.
    pub fn greet(&mut self, deadline: Option<Instant>) -> Result<(), ProtocolError> {
        // If the other side has left, what it said before tells why.
        let _ = send(&self.socket, &Hello { version: VERSION }, &[]);
        match self.receive(deadline) {
            Ok(Hello { version: VERSION }) => Ok(()),
            Ok(Hello { version }) => Err(ProtocolError::Version(version)),
            Err(ProtocolError::Garbled(_)) => Err(ProtocolError::Stranger),
            Err(error) => Err(error),
        }
    }

    /// `false`: nothing has come.
    fn read_up_to(&mut self, len: usize) -> Result<bool, ProtocolError> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS))];
        let mut control = match self.policy {
            Descriptors::Keep if self.descriptors.is_empty() => RecvAncillaryBuffer::new(&mut space),
            _ => RecvAncillaryBuffer::default(),
        };
        let have = self.bytes.len();
        self.bytes.resize(len, 0);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let outcome = recvmsg(&self.socket, &mut [IoSliceMut::new(&mut self.bytes[have..])], &mut control, flags);
        self.bytes.truncate(have + outcome.as_ref().map_or(0, |read| read.bytes));
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                self.descriptors.extend(descriptors);
            }
        }
        match outcome.map(|read| read.bytes) {
            Ok(0) | Err(Errno::CONNRESET) => Err(ProtocolError::HungUp),
            Ok(_) => Ok(true),
            Err(Errno::AGAIN | Errno::INTR) => Ok(false),
            Err(error) => Err(io::Error::from(error).into()),
        }
    }
}
