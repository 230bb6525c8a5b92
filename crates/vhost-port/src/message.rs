//! Reads and answers vhost-user messages without ever blocking.
//!
//! The `vhost` crate supplies the request codes and bodies. Its own reader spins on a socket that is
//! not ready, rejects a body that comes in pieces, and hangs up on requests that QEMU's NIC sends.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendFlags, recvmsg, send};
use vhost::vhost_user::message::{MAX_ATTACHED_FD_ENTRIES, MAX_MSG_SIZE, VhostUserHeaderFlag as Flag};
use vm_memory::ByteValued;

use crate::error::MessageError;
use crate::saved::SavedChannel;
use vuswitch_port_runtime::{FdExporter, InheritedFds};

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

pub(crate) enum Received {
    Message(VhostMessage),
    NothingYet,
    Closed,
}

/// A socket, and the part of a message that has come so far.
pub(crate) struct VhostSocket {
    pub socket: UnixStream,
    bytes: Vec<u8>,
    descriptors: Vec<OwnedFd>,
}

impl VhostSocket {
    pub fn new(socket: UnixStream) -> Self {
        Self { socket, bytes: Vec::new(), descriptors: Vec::new() }
    }

    /// The socket, and those that came with a part of a message.
    pub fn descriptor_count(&self) -> usize {
        1 + self.descriptors.len()
    }

    pub fn save(&self, exporter: &mut FdExporter) -> SavedChannel {
        let descriptors = self.descriptors.iter().map(|fd| exporter.keep(fd)).collect();
        SavedChannel { socket: exporter.keep(&self.socket), bytes: self.bytes.clone(), descriptors }
    }

    pub fn resume(saved: SavedChannel, inherited: &mut InheritedFds) -> io::Result<Self> {
        let descriptors = saved.descriptors.into_iter().map(|fd| inherited.claim(fd)).collect::<io::Result<_>>()?;
        Ok(Self { socket: inherited.claim(saved.socket)?.into(), bytes: saved.bytes, descriptors })
    }

    /// Reads no further than the end of one message, so that descriptors stay with their own.
    pub fn receive(&mut self) -> Result<Received, MessageError> {
        loop {
            let header = self.header()?;
            let len = HEADER_LEN + header.map_or(0, |[_, _, size]| size as usize);
            if let Some([request, flags, _]) = header.filter(|_| self.bytes.len() == len) {
                let body = std::mem::take(&mut self.bytes).split_off(HEADER_LEN);
                let (needs_reply, descriptors) =
                    (flags & Flag::NEED_REPLY.bits() != 0, std::mem::take(&mut self.descriptors));
                return Ok(Received::Message(VhostMessage { request, needs_reply, body, descriptors }));
            }
            match self.read_up_to(len)? {
                None => return Ok(Received::NothingYet),
                Some(0) if self.bytes.is_empty() => return Ok(Received::Closed),
                Some(0) => return Err(MessageError::Truncated),
                Some(_) => {}
            }
        }
    }

    fn header(&self) -> Result<Option<[u32; 3]>, MessageError> {
        let Some(words) = self.bytes.as_chunks().0.first_chunk::<3>() else { return Ok(None) };
        match words.map(u32::from_ne_bytes) {
            [_, flags, _] if flags & !Flag::NEED_REPLY.bits() != VERSION => Err(MessageError::BadFlags(flags)),
            [_, _, size] if size as usize > MAX_MSG_SIZE => Err(MessageError::TooLong(size)),
            header => Ok(Some(header)),
        }
    }

    fn read_up_to(&mut self, len: usize) -> Result<Option<usize>, MessageError> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_ATTACHED_FD_ENTRIES))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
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
        match outcome {
            Ok(read)
                if read.flags.contains(ReturnFlags::CTRUNC) || self.descriptors.len() > MAX_ATTACHED_FD_ENTRIES =>
            {
                Err(MessageError::TooManyDescriptors)
            }
            Ok(read) => Ok(Some(read.bytes)),
            Err(Errno::AGAIN | Errno::INTR) => Ok(None),
            Err(Errno::CONNRESET) => Ok(Some(0)),
            Err(error) => Err(io::Error::from(error).into()),
        }
    }

    pub fn reply(&self, request: u32, body: &[u8]) -> Result<(), MessageError> {
        let header = [request, VERSION | Flag::REPLY.bits(), body.len() as u32].map(u32::to_ne_bytes);
        let bytes = [header.as_flattened(), body].concat();
        match send(self.socket.as_fd(), &bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
            Ok(sent) if sent == bytes.len() => Ok(()),
            Ok(_) | Err(Errno::AGAIN) => Err(MessageError::RepliesUnread),
            // The front end has left, as the next read shows.
            Err(Errno::PIPE | Errno::CONNRESET) => Ok(()),
            Err(error) => Err(io::Error::from(error).into()),
        }
    }
}
