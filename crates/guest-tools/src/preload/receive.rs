//! A program's reads.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv, recvmsg};
use vuswitch_guest_abi::lane::{GuestFlags, RECORD_ERROR, RECORD_PREFIX, RING_LEN, ReceiveState, SwitchFlags};

use crate::buffers::UserBuffers;
use crate::carried::{CarriedSocket, RECEIVING};
use crate::next::{CallResult, borrow, from_c};
use crate::spin::{may_block, spin_for, spin_time};
use crate::table;

fn is_edge_triggered(fd: c_int) -> bool {
    table::entries(fd).is_some_and(|all| all.iter().any(|it| it.events & libc::EPOLLET as u32 != 0))
}

impl CarriedSocket {
    /// Returns a datagram's whole length, even if less of it has fitted.
    pub fn receive(&self, fd: c_int, buffers: UserBuffers<'_>, flags: c_int) -> CallResult<usize> {
        match flags {
            _ if flags & libc::MSG_ERRQUEUE != 0 => return Err(Errno::AGAIN),
            _ if flags & libc::MSG_OOB != 0 || flags & libc::MSG_TRUNC != 0 && !self.is_udp() => {
                return Err(Errno::INVAL);
            }
            _ => self.await_open(fd, flags)?,
        }
        let wanted = buffers.len();
        let wants_all = flags & libc::MSG_WAITALL != 0 && !self.is_udp();
        // Such programs wait for more while they leave bytes unread, and a token does not come twice.
        if flags & libc::MSG_PEEK != 0 && !self.is_udp() && (wants_all || self.has_ring_data() && is_edge_triggered(fd))
        {
            self.go_plain(fd, "its program waits for more while it peeks");
        }
        let mut done = 0;
        while done < wanted || self.is_udp() {
            match self.receive_some(fd, buffers, done, flags) {
                Ok(len @ 1..) if wants_all && flags & libc::MSG_PEEK == 0 => done += len,
                Ok(len) => return Ok(done + len),
                Err(_) if done > 0 => break,
                Err(error) => return Err(if error == Errno::NOTCONN { Errno::CONNRESET } else { error }),
            }
        }
        Ok(done)
    }

    #[inline]
    pub fn has_ring_data(&self) -> bool {
        self.rings.state() & (ReceiveState::ON_RING | ReceiveState::PLAIN) == ReceiveState::ON_RING
            && self.rings.unread() > 0
    }

    #[inline]
    fn receive_some(&self, fd: c_int, buffers: UserBuffers<'_>, skip: usize, flags: c_int) -> CallResult<usize> {
        let mut has_spun = false;
        loop {
            let lock = self.lock(fd, RECEIVING)?;
            let state = self.rings.state();
            if state.contains(ReceiveState::PLAIN) {
                drop(lock);
                let flags = flags & (libc::MSG_DONTWAIT | libc::MSG_PEEK | libc::MSG_WAITALL);
                return self.judge_end(from_c(buffers.as_message(skip, |message| next!(recvmsg(fd, message, flags))))?);
            }
            let found = match state.contains(ReceiveState::ON_RING) {
                true => self.read_ring(fd, buffers, skip, flags & libc::MSG_PEEK != 0),
                false => self.read_stream(fd, buffers, skip, flags & libc::MSG_PEEK),
            };
            drop(lock);
            if let Some(found) = found {
                return found;
            }
            if !std::mem::replace(&mut has_spun, true) && !spin_time().is_zero() && may_block(fd, flags) {
                self.rings.set_guest_flag(GuestFlags::PATIENT, true);
                if spin_for(spin_time(), || {
                    self.rings.unread() > 0 || self.rings.switch_flags().contains(SwitchFlags::ENDED)
                }) {
                    continue;
                }
                self.rings.set_guest_flag(GuestFlags::PATIENT, false);
            }
            // The kernel knows of timeouts, signals and the connection's end.
            let mut byte = 0u8;
            let peeked = from_c(next!(recv(fd, &raw mut byte, 1usize, libc::MSG_PEEK | flags & libc::MSG_DONTWAIT)));
            if peeked != Ok(1) && !self.has_ring_data() {
                return self.judge_end(peeked?);
            }
        }
    }

    /// For `SO_ERROR` of a connection that has been open.
    pub fn take_error(&self, fd: c_int) -> Option<Errno> {
        let _lock = self.lock(fd, RECEIVING).ok()?;
        if self.is_udp() && self.has_ring_data() {
            self.first_record().err()?;
            // SAFETY: the list is empty.
            return self.read_ring(fd, unsafe { UserBuffers::new([].as_ptr(), 0) }, 0, false)?.err();
        }
        let mut ended = [PollFd::from_borrowed_fd(borrow(fd), PollFlags::RDHUP)];
        (poll(&mut ended, Some(&Timespec::default())) == Ok(1)).then(|| self.judge_end(0).err())?
    }

    /// A vsock that is reset seems to end cleanly.
    fn judge_end(&self, len: usize) -> CallResult<usize> {
        let is_clean =
            || self.rings.switch_flags().contains(SwitchFlags::ENDED) || self.area().is_shut[RECEIVING].load(Relaxed);
        if len > 0 || is_clean() { Ok(len) } else { Err(Errno::CONNRESET) }
    }

    /// `None`: there is nothing yet.
    #[inline]
    fn read_ring(&self, fd: c_int, buffers: UserBuffers<'_>, skip: usize, peeks: bool) -> Option<CallResult<usize>> {
        // First, since bytes come before the end.
        let has_ended = self.rings.switch_flags().contains(SwitchFlags::ENDED);
        let unread = self.rings.unread();
        if unread == 0 {
            return has_ended.then_some(Ok(0));
        }
        let (prefix, result) = if self.is_udp() {
            (RECORD_PREFIX, self.first_record())
        } else {
            (0, Ok(unread.min(buffers.len() - skip)))
        };
        let len = result.unwrap_or(0);
        buffers.fill(skip, len, |at, piece| self.rings.get(prefix + at, piece));
        if !peeks || result.is_err() {
            if self.rings.consume(prefix + len) {
                self.ring(fd);
            }
            // Even if bytes are left or have come meanwhile: the next token is the edge that the program expects.
            if prefix + len == unread || self.rings.state().contains(ReceiveState::TOKEN) && is_edge_triggered(fd) {
                self.take_token(fd);
            }
        }
        Some(result)
    }

    fn first_record(&self) -> CallResult<usize> {
        let mut prefix = [0; RECORD_PREFIX];
        self.rings.get(0, &mut prefix);
        match u32::from_le_bytes(prefix) {
            word if word & RECORD_ERROR != 0 => Err(Errno::from_raw_os_error((word % 4096).max(1) as i32)),
            len => Ok(len as usize),
        }
    }

    /// Before the ring has taken over. `None`: there is nothing yet, or it just has.
    fn read_stream(&self, fd: c_int, buffers: UserBuffers<'_>, skip: usize, peek: c_int) -> Option<CallResult<usize>> {
        // The switch holds further bytes back for a program that wants the ring, but one that peeks may need them.
        let before = self.start_reading_stream(peek == 0)?;
        // Not by the C library, which could cancel the thread in the middle of this.
        let flags = RecvFlags::from_bits_retain(peek as u32) | RecvFlags::DONTWAIT;
        let read = recvmsg(borrow(fd), &mut buffers.slices(skip), &mut Default::default(), flags).map(|it| it.bytes);
        let len = if peek == 0 { read.unwrap_or(0) } else { 0 };
        let _ = self.rings.change_state(|state| Some(state.advanced(len) - ReceiveState::READING_STREAM));
        if len > 0 || peek != 0 && before.contains(ReceiveState::WANTS_RING) {
            self.ring(fd);
        }
        (read != Err(Errno::AGAIN)).then(|| self.judge_end(read?))
    }

    /// Returns the former state. `None`: the ring has taken over.
    fn start_reading_stream(&self, wants_ring: bool) -> Option<ReceiveState> {
        let start = |mut state: ReceiveState| {
            state.set(ReceiveState::WANTS_RING, wants_ring);
            (!state.contains(ReceiveState::ON_RING)).then_some(state | ReceiveState::READING_STREAM)
        };
        self.rings.change_state(start).ok()
    }

    /// For `FIONREAD`, which a vsock lacks.
    pub fn readable_len(&self, fd: c_int) -> CallResult<usize> {
        let _lock = self.lock(fd, RECEIVING)?;
        let before = if self.is_plain() { None } else { self.start_reading_stream(false) };
        if before.is_none() && !self.is_plain() {
            let unread = self.rings.unread();
            return Ok(if self.is_udp() && unread > 0 { self.first_record().unwrap_or(0) } else { unread });
        }
        let peeked = recv(borrow(fd), &mut vec![0; RING_LEN][..], RecvFlags::PEEK | RecvFlags::DONTWAIT);
        let _ = self.rings.change_state(|state| Some(state - ReceiveState::READING_STREAM));
        if before.is_some_and(|state| state.contains(ReceiveState::WANTS_RING)) {
            self.ring(fd);
        }
        Ok(peeked.map_or(0, |(len, _)| len))
    }
}
