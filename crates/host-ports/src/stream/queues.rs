//! A stream socket as a source and a sink.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use rustix::buffer::spare_capacity;
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use vuswitch_core::offload::Offloads;
use vuswitch_core::{Batch, Delivered, Fault, FrameGroup, Interrupts, Notifications, Sink, Source};
use vuswitch_port_runtime::lock;

use crate::arena::Arena;
use crate::events::{EpollKick, LinkEvents, wake_by_kick};

const PREFIX: usize = 4;
/// What QEMU allows. Any longer length means that the peer speaks something else.
const LONGEST: usize = 4096 + 65_536;
/// Shorter frames are padded as on a wire, since some emulated NICs ignore them.
const SHORTEST: usize = 60;

/// What the link shares with its source and its sink.
pub(super) struct SharedStream {
    pub socket: OwnedFd,
    pub events: LinkEvents,
    pub inbox: Mutex<ReceiveBuffer>,
    /// What counts as delivered, but has not fitted into the socket yet.
    pub outbox: Mutex<Vec<u8>>,
    /// Why the source reads no more: the peer left, or a fault.
    pub ending: Mutex<Option<Result<(), Fault>>>,
}

/// Bytes that have come, but have not been taken as frames.
pub(super) struct ReceiveBuffer {
    bytes: Vec<u8>,
    taken: usize,
}

impl ReceiveBuffer {
    pub fn holding(mut bytes: Vec<u8>) -> Self {
        bytes.reserve(2 * LONGEST);
        Self { bytes, taken: 0 }
    }

    pub fn unread(&self) -> &[u8] {
        &self.bytes[self.taken..]
    }

    /// The first frame, if all of it is here.
    fn first(&self) -> Result<Option<&[u8]>, Fault> {
        let Some((prefix, rest)) = self.unread().split_first_chunk::<PREFIX>() else { return Ok(None) };
        match u32::from_be_bytes(*prefix) as usize {
            len @ ..=LONGEST => Ok(rest.get(..len)),
            len => Err(format!(
                "its peer announced a frame of {len} bytes, but the most is {LONGEST}; \
                 connect QEMU with -netdev stream, or give a vhost-user NIC a port without stream:"
            )
            .into()),
        }
    }

    /// Copies as much of the next frame as fits. The error is how the stream has ended.
    fn next(&mut self, socket: &OwnedFd, destination: &mut [u8]) -> Result<Option<usize>, Result<(), Fault>> {
        loop {
            if let Some(frame) = self.first().map_err(Err)? {
                let len = frame.len().min(destination.len());
                destination[..len].copy_from_slice(&frame[..len]);
                self.taken += PREFIX + frame.len();
                return Ok(Some(len));
            }
            self.bytes.drain(..std::mem::take(&mut self.taken));
            match recv(socket, spare_capacity(&mut self.bytes), RecvFlags::DONTWAIT) {
                Ok((0, _)) | Err(Errno::CONNRESET) => return Err(Ok(())),
                Ok(_) => {}
                Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
                Err(error) => return Err(Err(format!("cannot read from its peer: {error}").into())),
            }
        }
    }
}

pub(super) struct StreamSource {
    connection: Arc<SharedStream>,
    kick: EpollKick,
    arena: Arena,
    has_ended: bool,
}

impl StreamSource {
    pub fn new(connection: Arc<SharedStream>) -> io::Result<Self> {
        Ok(Self { connection, kick: EpollKick::when_readable()?, arena: Arena::default(), has_ended: false })
    }
}

impl Source for StreamSource {
    fn requests(&self) -> Offloads {
        Offloads::empty()
    }

    fn take<'m>(&'m mut self, into: &mut Batch<'m>) -> Result<(), Fault> {
        let Self { connection, arena, has_ended: has_ended @ false, .. } = self else { return Ok(()) };
        let mut inbox = lock(&connection.inbox);
        arena.fill(into, 0, |destination| {
            inbox.next(&connection.socket, destination).unwrap_or_else(|ending| {
                *has_ended = true;
                *lock(&connection.ending) = Some(ending);
                connection.events.wake();
                None
            })
        });
        Ok(())
    }

    fn give_back(&mut self) {}
}

impl Notifications for StreamSource {
    fn kick(&self) -> Arc<OwnedFd> {
        self.kick.fd()
    }

    fn arm(&mut self) -> bool {
        let needs_more = || matches!(lock(&self.connection.inbox).first(), Ok(None));
        self.has_ended || needs_more() && self.kick.arm(&self.connection.socket)
    }

    fn disarm(&mut self) {
        self.kick.disarm(&self.connection.socket);
    }

    fn notify(&mut self, _: &mut Interrupts) {}
}

impl SharedStream {
    /// Sends what fits, and has the port's thread see to the rest. `false`: the peer reads no more.
    pub(super) fn flush(&self, outbox: &mut Vec<u8>) -> bool {
        if outbox.is_empty() {
            self.events.remove(&self.socket);
            return true;
        }
        let (sent, is_open) = match send(&self.socket, outbox, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
            Ok(sent) => (sent, true),
            Err(Errno::AGAIN | Errno::INTR | Errno::NOBUFS | Errno::NOMEM) => (0, true),
            Err(_) => (outbox.len(), false),
        };
        outbox.drain(..sent);
        if !outbox.is_empty() {
            // If the kernel refuses the watch, the rest goes out ahead of the next frame.
            let _ = self.events.add(&self.socket, EventFlags::OUT);
        }
        is_open
    }
}

pub(super) struct StreamSink {
    connection: Arc<SharedStream>,
    kick: EpollKick,
}

impl StreamSink {
    pub fn new(connection: Arc<SharedStream>) -> io::Result<Self> {
        Ok(Self { connection, kick: EpollKick::when_writable()? })
    }
}

impl Sink for StreamSink {
    fn accepts(&self) -> Offloads {
        Offloads::empty()
    }

    fn has_room(&self) -> bool {
        self.connection.outbox.try_lock().is_ok_and(|outbox| outbox.is_empty())
    }

    fn deliver(&mut self, group: FrameGroup<'_>, done: &mut Delivered) -> Result<(), Fault> {
        // If the port's thread has the lock, the outbox is not empty.
        let Ok(mut outbox) = self.connection.outbox.try_lock() else { return Ok(()) };
        if !outbox.is_empty() {
            self.connection.flush(&mut outbox);
        }
        if !outbox.is_empty() {
            return Ok(());
        }
        for frame in group {
            let len = frame.len().max(SHORTEST);
            outbox.extend((len as u32).to_be_bytes());
            let start = outbox.len();
            outbox.resize(start + len, 0);
            frame.write_to((&mut outbox[start..]).into());
        }
        match self.connection.flush(&mut outbox) {
            true => {
                done.frames = group.len();
                done.bytes = group.bytes();
            }
            false => done.refused = group.len(),
        }
        Ok(())
    }
}

wake_by_kick!(StreamSink, connection.socket);
