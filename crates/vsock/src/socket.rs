//! A socket of the host, as one end of a connection. Nothing here waits.

use std::os::fd::{AsRawFd, OwnedFd};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use vuswitch_core::{SharedBytes, SharedBytesMut};

pub struct HostSocket {
    pub fd: OwnedFd,
    pub state: HostSocketState,
    pub is_readable: bool,
    pub is_writable: bool,
    /// What epoll has said so far.
    pub events: EventFlags,
}

/// This is a stored form.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct HostSocketState {
    /// The gateway's name for it, if it is lent by one.
    pub loan: Option<u64>,
    /// A program of the host has called, and is told when the guest answers.
    pub awaits_greeting: bool,
    /// A call has already been told of a reset, so the end that follows is no clean one.
    pub was_reset: bool,
    pub is_shut: [bool; 2],
    pub sent: u64,
    pub received: u64,
}

/// Pieces of memory for one system call. It is kept from call to call.
#[derive(Default)]
pub struct IoVectors(Vec<libc::iovec>);

// SAFETY: each use clears it first, so no address in it is used by another thread than its writer.
unsafe impl Send for IoVectors {}

/// Pieces that stay mapped for `'m`, and are writable if `IS_WRITABLE`.
pub struct IoPieces<'m, const IS_WRITABLE: bool>(&'m mut Vec<libc::iovec>);

impl IoVectors {
    pub fn start<const IS_WRITABLE: bool>(&mut self) -> IoPieces<'_, IS_WRITABLE> {
        self.0.clear();
        IoPieces(&mut self.0)
    }
}

impl<'m> IoPieces<'m, false> {
    pub fn push(&mut self, piece: SharedBytes<'m>) {
        self.0.push(libc::iovec { iov_base: piece.as_ptr().cast_mut().cast(), iov_len: piece.len() });
    }
}

impl<'m> IoPieces<'m, true> {
    pub fn push(&mut self, piece: SharedBytesMut<'m>) {
        self.0.push(libc::iovec { iov_base: piece.as_readable().as_ptr().cast_mut().cast(), iov_len: piece.len() });
    }
}

fn message_of(pieces: &mut [libc::iovec]) -> libc::msghdr {
    // SAFETY: all zeroes are a valid `msghdr`.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    message.msg_iov = pieces.as_mut_ptr();
    message.msg_iovlen = pieces.len() as _;
    message
}

fn outcome(result: isize) -> Result<usize, Errno> {
    usize::try_from(result).map_err(|_| Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO))
}

impl HostSocket {
    /// It is tried only once epoll has spoken of it.
    pub fn new(fd: OwnedFd, state: HostSocketState) -> Self {
        Self { fd, state, is_readable: false, is_writable: false, events: EventFlags::empty() }
    }

    pub fn note(&mut self, events: EventFlags) {
        self.events |= events;
        self.is_readable |= events.intersects(!EventFlags::OUT);
        self.is_writable |= events.intersects(EventFlags::OUT | EventFlags::ERR | EventFlags::HUP);
    }

    /// `None`: it has no room.
    pub fn send(&mut self, pieces: IoPieces<'_, false>) -> Option<Result<usize, Errno>> {
        let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
        // SAFETY: the pieces are readable while they are borrowed.
        let sent = outcome(unsafe { libc::sendmsg(self.fd.as_raw_fd(), &message_of(pieces.0), flags) });
        self.is_writable = sent != Err(Errno::AGAIN);
        self.state.was_reset |= sent.is_err_and(|error| error != Errno::AGAIN && error != Errno::PIPE);
        self.state.sent += sent.unwrap_or(0) as u64;
        self.is_writable.then_some(sent)
    }

    /// `None`: it has nothing. A message that does not fit is an error.
    pub fn receive(&mut self, pieces: IoPieces<'_, true>) -> Option<Result<usize, Errno>> {
        let mut message = message_of(pieces.0);
        // SAFETY: the pieces are writable while they are borrowed, and no reference points into them.
        let received = outcome(unsafe { libc::recvmsg(self.fd.as_raw_fd(), &raw mut message, libc::MSG_DONTWAIT) });
        self.is_readable = received != Err(Errno::AGAIN);
        self.state.received += received.unwrap_or(0) as u64;
        self.is_readable.then_some(if message.msg_flags & libc::MSG_TRUNC == 0 {
            received
        } else {
            Err(Errno::MSGSIZE)
        })
    }
}

/// Has a port's epoll name the connection at each of the socket's edges.
pub fn watch_socket(epoll: &OwnedFd, socket: &OwnedFd, connection: u64) -> rustix::io::Result<()> {
    let events = EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::ET;
    epoll::add(epoll, socket, EventData::new_u64(connection), events)
}
