//! A program's writes.

use std::ffi::c_int;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rustix::io::Errno;
use rustix::net::{SendFlags, send};
use vuswitch_guest_abi::lane::{LONGEST_DATAGRAM, RECORD_PREFIX, RING_LEN, SwitchFlags};

use crate::buffers::UserBuffers;
use crate::carried::{CarriedSocket, SENDING};
use crate::next::{CallResult, borrow, from_c};
use crate::spin::{await_writable, may_block, spin_for, spin_time};

impl CarriedSocket {
    pub fn send(&self, fd: c_int, buffers: UserBuffers<'_>, flags: c_int) -> CallResult<usize> {
        if flags & libc::MSG_OOB != 0 {
            return Err(Errno::OPNOTSUPP);
        }
        if self.is_udp() && buffers.len() > LONGEST_DATAGRAM {
            return Err(Errno::MSGSIZE);
        }
        self.await_open(fd, flags)?;
        let mut done = 0;
        match self.send_all(fd, buffers, flags, &mut done) {
            Err(_) if done > 0 => Ok(done),
            Err(Errno::NOTCONN) => Err(Errno::CONNRESET),
            Err(Errno::PIPE) if flags & libc::MSG_NOSIGNAL == 0 && !self.is_udp() => {
                // SAFETY: it takes no pointer.
                unsafe { libc::raise(libc::SIGPIPE) };
                Err(Errno::PIPE)
            }
            outcome => outcome.map(|()| done),
        }
    }

    #[inline]
    fn send_all(&self, fd: c_int, buffers: UserBuffers<'_>, flags: c_int, done: &mut usize) -> CallResult<()> {
        let mut waits = None;
        loop {
            let lock = self.lock(fd, SENDING)?;
            let switch = self.rings.switch_flags();
            if switch.contains(SwitchFlags::REFUSING) || self.area().is_shut[SENDING].load(Relaxed) {
                return Err(Errno::PIPE);
            }
            if self.is_plain() || switch.contains(SwitchFlags::RETIRED) {
                drop(lock);
                let flags = flags & libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
                *done += from_c(buffers.as_message(*done, |message| next!(sendmsg(fd, message, flags))))?;
                return Ok(());
            }
            if self.fill_ring(fd, buffers, done) {
                // Or `poll` would promise room that a blocking write does not find.
                return if self.rings.room() < RING_LEN / 8 { self.send_filler(fd) } else { Ok(()) };
            }
            let waits = *waits.get_or_insert_with(|| may_block(fd, flags));
            let has_room = || self.rings.room() >= RING_LEN / 4 + RECORD_PREFIX;
            if waits && spin_for(spin_time(), has_room) {
                continue;
            }
            self.send_filler(fd)?;
            drop(lock);
            if waits { await_writable(fd, true) } else { Err(Errno::AGAIN) }?;
        }
    }

    /// Says whether all is sent.
    #[inline]
    fn fill_ring(&self, fd: c_int, buffers: UserBuffers<'_>, done: &mut usize) -> bool {
        let (left, room) = (buffers.len() - *done, self.rings.room());
        let prefix = if self.is_udp() { RECORD_PREFIX } else { 0 };
        if self.is_udp() {
            if prefix + left > room {
                return false;
            }
            self.rings.put(0, &(left as u32).to_le_bytes());
        }
        let len = left.min(room);
        buffers.read(*done, len, |at, piece| self.rings.put(prefix + at, piece));
        if prefix + len > 0 && self.rings.produce(prefix + len) {
            self.ring(fd);
        }
        *done += len;
        len == left
    }

    /// Call with the sending lock. It makes the vsock unwritable until the ring has room.
    fn send_filler(&self, fd: c_int) -> CallResult<()> {
        let fillers = &self.rings.header().fillers;
        fillers.fetch_add(1, SeqCst);
        let sent = send(borrow(fd), &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        if sent.is_err() {
            fillers.fetch_sub(1, SeqCst);
        }
        // The last one is still held.
        if sent == Err(Errno::AGAIN) { Ok(()) } else { sent.map(drop) }
    }
}
