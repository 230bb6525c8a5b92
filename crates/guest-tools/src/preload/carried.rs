//! A connection that the switch carries. Processes that share it share its lane, and the locks in that.

use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};

use arc_swap::ArcSwap;
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use vuswitch_guest_abi::agent::LaneProtocol;
use vuswitch_guest_abi::lane::{DoorbellWishes, GUEST_AREA, GuestFlags, LANE_LEN, RING_LEN, ReceiveState, SwitchFlags};
use vuswitch_guest_abi::local::{LaneEnds, PLAIN_REASON_LEN};
use vuswitch_guest_abi::rings::LaneRings;

use crate::mapping::FileMapping;
use crate::next::{CallResult, borrow};
use crate::spin::{await_writable, may_block};

const SO_VM_SOCKETS_BUFFER_SIZE: c_int = 0;
pub const SENDING: usize = 0;
pub const RECEIVING: usize = 1;

/// A socket option's level and name, with the value that `getsockopt` gives.
pub type StoredOption = ((c_int, c_int), Vec<u8>);

/// The guest's part of a lane's first page.
#[repr(C)]
pub struct GuestArea {
    _plain_reason: UnsafeCell<[u8; PLAIN_REASON_LEN]>,
    /// By `SENDING` and `RECEIVING`. Nothing waits for a peer while it holds one.
    locks: [UnsafeCell<libc::pthread_mutex_t>; 2],
    pub is_shut: [AtomicBool; 2],
    is_established: AtomicBool,
    doorbells: AtomicU32,
}

pub struct CarriedSocket {
    pub rings: LaneRings,
    pub ends: LaneEnds,
    /// The program's socket was one of IPv6, and sees mapped addresses.
    pub is_v6: bool,
    pub inode: u64,
    pub options: ArcSwap<Vec<StoredOption>>,
    mapping: FileMapping,
}

pub struct LaneLock<'a>(&'a UnsafeCell<libc::pthread_mutex_t>);

impl Drop for LaneLock<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this thread has locked it.
        unsafe { libc::pthread_mutex_unlock(self.0.get()) };
    }
}

impl CarriedSocket {
    pub fn map(memory: impl AsFd, vsock: impl AsFd, ends: LaneEnds, is_v6: bool) -> Option<Self> {
        let mapping = FileMapping::new(memory, LANE_LEN).ok()?;
        // SAFETY: the mapping is a whole lane, and lives as long as the rings.
        let rings = unsafe { LaneRings::new(mapping.start) };
        Some(Self {
            rings,
            ends,
            is_v6,
            inode: rustix::fs::fstat(vsock).ok()?.st_ino,
            options: ArcSwap::default(),
            mapping,
        })
    }

    /// Call on a lane that no process has had before.
    pub fn prepare(&self) {
        for lock in &self.area().locks {
            // SAFETY: the attributes are initialised first, and nobody uses the lock yet.
            unsafe {
                let mut attributes = std::mem::zeroed();
                libc::pthread_mutexattr_init(&raw mut attributes);
                libc::pthread_mutexattr_setpshared(&raw mut attributes, libc::PTHREAD_PROCESS_SHARED);
                libc::pthread_mutexattr_setrobust(&raw mut attributes, libc::PTHREAD_MUTEX_ROBUST);
                // A signal handler then gets an error, and does not wait for its own thread.
                libc::pthread_mutexattr_settype(&raw mut attributes, libc::PTHREAD_MUTEX_ERRORCHECK);
                libc::pthread_mutex_init(lock.get(), &raw const attributes);
            }
        }
    }

    #[inline]
    pub fn area(&self) -> &GuestArea {
        // SAFETY: its fields are atomics and cells of plain bytes, and only `true` is stored in its flags.
        unsafe { self.mapping.at(GUEST_AREA) }
    }

    #[inline]
    pub fn is_udp(&self) -> bool {
        self.ends.protocol == LaneProtocol::Udp
    }

    #[inline]
    pub fn is_plain(&self) -> bool {
        self.rings.guest_flags().contains(GuestFlags::PLAIN)
    }

    /// Whether the descriptor is still its vsock.
    pub fn is_at(&self, fd: c_int) -> bool {
        rustix::fs::fstat(borrow(fd))
            .is_ok_and(|status| status.st_ino == self.inode && status.st_mode & libc::S_IFMT == libc::S_IFSOCK)
    }

    #[inline]
    pub fn lock(&self, fd: c_int, direction: usize) -> CallResult<LaneLock<'_>> {
        let lock = &self.area().locks[direction];
        // SAFETY: `prepare` has initialised it.
        match unsafe { libc::pthread_mutex_lock(lock.get()) } {
            0 => Ok(LaneLock(lock)),
            libc::EDEADLK => Err(Errno::DEADLK),
            error => {
                // Its holder has died, perhaps between a system call and the note of it. Unlocked thus, it stays unusable.
                drop((error == libc::EOWNERDEAD).then(|| LaneLock(lock)));
                self.rings.set_guest_flag(GuestFlags::BROKEN, true);
                self.ring(fd);
                Err(Errno::CONNRESET)
            }
        }
    }

    /// Has the switch look at the lane. Linux sends a packet, and no byte, whenever a vsock's buffer changes its size.
    #[cold]
    pub fn ring(&self, fd: c_int) {
        let size = RING_LEN as u64 - 1 - u64::from(self.area().doorbells.fetch_add(1, Relaxed) % 1024);
        let _: c_int =
            next!(setsockopt(fd, libc::AF_VSOCK, SO_VM_SOCKETS_BUFFER_SIZE, &raw const size, 8 as libc::socklen_t));
    }

    /// Returns once it has connected, and fails if it never will.
    #[inline]
    pub fn await_open(&self, fd: c_int, flags: c_int) -> CallResult<()> {
        if !self.area().is_established.load(Relaxed) {
            await_writable(fd, may_block(fd, flags))?;
            if !self.rings.switch_flags().contains(SwitchFlags::CONNECTED) {
                return Err(self.connect_error());
            }
            self.area().is_established.store(true, Relaxed);
        }
        Ok(())
    }

    /// To its vsock, every failure is a reset.
    pub fn connect_error(&self) -> Errno {
        match self.rings.header().error.load(SeqCst) {
            number @ 1..4096 => Errno::from_raw_os_error(number as i32),
            _ => Errno::CONNRESET,
        }
    }

    /// Call with the receiving lock. A token that has been promised is on its way, unless the connection has ended.
    #[inline]
    pub fn take_token(&self, fd: c_int) {
        if self.rings.state().contains(ReceiveState::TOKEN) {
            self.await_token(fd);
        }
    }

    fn await_token(&self, fd: c_int) {
        let mut readable = [rustix::event::PollFd::from_borrowed_fd(borrow(fd), rustix::event::PollFlags::IN)];
        while matches!(recv(borrow(fd), &mut [0; 1][..], RecvFlags::DONTWAIT), Err(Errno::AGAIN | Errno::INTR)) {
            let _ = rustix::event::poll(&mut readable, None);
        }
        let _ = self.rings.change_state(|state| Some(state - ReceiveState::TOKEN));
        if self.rings.unread() > 0 && self.rings.grant(DoorbellWishes::ON_SEND) {
            self.ring(fd);
        }
    }

    /// Makes a TCP connection its vsock alone, for good. It is safe after `vfork`.
    pub fn go_plain(&self, fd: c_int, reason: &str) {
        let (Ok(_sending), Ok(_receiving)) = (self.lock(fd, SENDING), self.lock(fd, RECEIVING)) else { return };
        if self.is_plain() {
            return;
        }
        let leave = |state: ReceiveState| (!state.contains(ReceiveState::TOKEN)).then_some(state | ReceiveState::PLAIN);
        while self.rings.change_state(leave).is_err() {
            self.await_token(fd);
        }
        self.rings.set_guest_flag(GuestFlags::PLAIN, true);
        self.mapping.write(GUEST_AREA, &reason.as_bytes()[..reason.len().min(PLAIN_REASON_LEN)]);
        self.ring(fd);
    }
}
