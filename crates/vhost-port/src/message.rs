//! Reads and answers vhost-user messages without ever blocking.
//!
//! The `vhost` crate supplies the request codes and bodies. Its own reader spins on a socket that is
//! not ready, rejects a body that comes in pieces, and hangs up on requests that QEMU's NIC sends.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::Errno;
use vhost::vhost_user::message::{MAX_ATTACHED_FD_ENTRIES, MAX_MSG_SIZE, VhostUserHeaderFlag as Flag};
use vm_memory::ByteValued;

use crate::error::MessageError;
use crate::saved::SavedChannel;
use vuswitch_port_runtime::{FdExporter, InheritedFds, MessageReader, Received, send_message};

const HEADER_LEN: usize = 12;
const VERSION: u32 = 1;

pub(crate) struct VhostMessage {
    pub request: u32,
    pub needs_reply: bool,
    pub body: Vec<u8>,
    pub descriptors: Vec<OwnedFd>,
}

impl VhostMessage {
    /// The body, which must be exactly a `T`.
    pub fn parse<T: ByteValued + Default>(&self) -> Result<T, MessageError> {
        self.parse_at(0)
            .ok()
            .filter(|_| self.body.len() == size_of::<T>())
            .ok_or(MessageError::BadSize(self.body.len()))
    }

    pub fn parse_at<T: ByteValued + Default>(&self, offset: usize) -> Result<T, MessageError> {
        let bytes = self.body.get(offset..offset + size_of::<T>()).ok_or(MessageError::BadSize(self.body.len()))?;
        let mut value = T::default();
        value.as_mut_slice().copy_from_slice(bytes);
        Ok(value)
    }

    pub fn take_descriptors(&mut self, needed: usize) -> Result<Vec<OwnedFd>, MessageError> {
        match self.descriptors.len() {
            got if got == needed => Ok(std::mem::take(&mut self.descriptors)),
            got => Err(MessageError::DescriptorCount { needed, got }),
        }
    }

    pub fn take_descriptor(&mut self) -> Result<OwnedFd, MessageError> {
        Ok(self.take_descriptors(1)?.remove(0))
    }
}

pub(crate) struct VhostSocket(MessageReader);

/// The request, the flags and the size of the body.
fn header(message: &[u8]) -> Option<[u32; 3]> {
    message.as_chunks().0.first_chunk().map(|words| words.map(u32::from_ne_bytes))
}

fn length_of(message: &[u8]) -> Result<usize, MessageError> {
    match header(message) {
        Some([_, flags, _]) if flags & !Flag::NEED_REPLY.bits() != VERSION => Err(MessageError::BadFlags(flags)),
        Some([_, _, size]) if size as usize > MAX_MSG_SIZE => Err(MessageError::TooLong(size)),
        Some([_, _, size]) => Ok(HEADER_LEN + size as usize),
        None => Ok(HEADER_LEN),
    }
}

impl VhostSocket {
    pub fn new(socket: UnixStream) -> Self {
        Self(MessageReader::new(socket, MAX_ATTACHED_FD_ENTRIES))
    }

    /// The socket, and those that came with a part of a message.
    pub fn descriptor_count(&self) -> usize {
        1 + self.0.descriptors.len()
    }

    pub fn save(&self, exporter: &mut FdExporter) -> SavedChannel {
        let descriptors = self.0.descriptors.iter().map(|fd| exporter.keep(fd)).collect();
        SavedChannel { socket: exporter.keep(self), bytes: self.0.bytes.clone(), descriptors }
    }

    pub fn resume(saved: SavedChannel, inherited: &mut InheritedFds) -> io::Result<Self> {
        let mut socket = Self::new(inherited.claim(saved.socket)?.into());
        socket.0.descriptors = inherited.claim_all(saved.descriptors)?;
        socket.0.bytes = saved.bytes;
        Ok(socket)
    }

    pub fn receive(&mut self) -> Result<Received<VhostMessage>, MessageError> {
        let received = self.0.receive(length_of);
        if self.0.has_excess_descriptors {
            return Err(MessageError::TooManyDescriptors);
        }
        match received? {
            Received::Message(mut bytes) => {
                let [request, flags, _] = header(&bytes).ok_or(MessageError::Truncated)?;
                let needs_reply = flags & Flag::NEED_REPLY.bits() != 0;
                let descriptors = std::mem::take(&mut self.0.descriptors);
                let body = bytes.split_off(HEADER_LEN);
                Ok(Received::Message(VhostMessage { request, needs_reply, body, descriptors }))
            }
            Received::NothingYet => Ok(Received::NothingYet),
            Received::Closed if self.0.bytes.is_empty() => Ok(Received::Closed),
            Received::Closed => Err(MessageError::Truncated),
        }
    }

    pub fn reply(&self, request: u32, body: &[u8]) -> Result<(), MessageError> {
        let header = [request, VERSION | Flag::REPLY.bits(), body.len() as u32].map(u32::to_ne_bytes);
        match send_message(self, [header.as_flattened(), body], &[]) {
            Err(Errno::AGAIN) => Err(MessageError::RepliesUnread),
            // If the front end has left, the next read shows it.
            Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => Ok(()),
            Err(error) => Err(io::Error::from(error).into()),
        }
    }
}

impl AsFd for VhostSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.socket.as_fd()
    }
}
