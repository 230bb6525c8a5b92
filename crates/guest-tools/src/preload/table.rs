//! What is known of each descriptor. It takes no lock, so signal handlers and forked children may use it.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicU8, AtomicU32};

use arc_swap::ArcSwapOption;

use crate::carried::CarriedSocket;

/// Higher descriptors stay with the kernel.
const SLOTS: usize = 1 << 16;

pub mod mark {
    pub const CARRIED: u8 = 1 << 0;
    /// A socket that has done nothing yet, and has no other descriptor.
    pub const FRESH_TCP: u8 = 1 << 1;
    pub const FRESH_UDP: u8 = 1 << 2;
    pub const FRESH: u8 = FRESH_TCP | FRESH_UDP;
    /// A listener at which this process has accepted.
    pub const PROVEN: u8 = 1 << 3;
    /// An epoll that watches a socket of ours, and such a socket.
    pub const EPOLL: u8 = 1 << 4;
    pub const WATCHED: u8 = 1 << 5;
    /// Its `connect` has returned before it was open.
    pub const CONNECTING: u8 = 1 << 6;
}

/// A socket's entry in an epoll.
#[derive(Clone, Copy)]
pub struct EpollEntry {
    pub epoll: c_int,
    pub events: u32,
    pub data: u64,
}

static MARKS: [AtomicU8; SLOTS] = [const { AtomicU8::new(0) }; SLOTS];
static SOCKETS: [ArcSwapOption<CarriedSocket>; SLOTS] = [const { ArcSwapOption::const_empty() }; SLOTS];
static ENTRIES: [ArcSwapOption<Vec<EpollEntry>>; SLOTS] = [const { ArcSwapOption::const_empty() }; SLOTS];
static CARRIED: ArcSwapOption<Vec<c_int>> = ArcSwapOption::const_empty();
/// No descriptor from this one on has ever had a mark.
static END: AtomicU32 = AtomicU32::new(0);
/// The process whose table this is.
static OWNER: AtomicI32 = AtomicI32::new(0);

#[used]
#[unsafe(link_section = ".init_array")]
static START: extern "C" fn() = start;

extern "C" fn start() {
    extern "C" fn before_fork() {
        // Two processes will have each, and only one could be given a lane.
        marked().for_each(|fd| unmark(fd, mark::FRESH));
    }
    extern "C" fn own() {
        OWNER.store(rustix::process::getpid().as_raw_pid(), Relaxed);
    }
    own();
    // SAFETY: the handlers touch only atomics.
    unsafe { libc::pthread_atfork(Some(before_fork), None, Some(own)) };
}

/// `false` in a child of `vfork`, which has its parent's table, but descriptors of its own.
pub fn is_ours() -> bool {
    OWNER.load(Relaxed) == rustix::process::getpid().as_raw_pid()
}

#[inline]
pub fn has(fd: c_int, marks: u8) -> bool {
    MARKS.get(fd as usize).is_some_and(|it| it.load(Relaxed) & marks != 0)
}

pub fn fits(fd: c_int) -> bool {
    (fd as usize) < SLOTS
}

pub fn add_mark(fd: c_int, marks: u8) {
    if fits(fd) {
        END.fetch_max(fd as u32 + 1, SeqCst);
        MARKS[fd as usize].fetch_or(marks, SeqCst);
    }
}

pub fn unmark(fd: c_int, marks: u8) {
    if has(fd, marks) {
        MARKS[fd as usize].fetch_and(!marks, SeqCst);
    }
}

pub fn marked() -> impl Iterator<Item = c_int> {
    (0..END.load(SeqCst) as c_int).filter(|&fd| has(fd, u8::MAX))
}

#[inline]
pub fn carried(fd: c_int) -> Option<Arc<CarriedSocket>> {
    if !has(fd, mark::CARRIED) {
        return None;
    }
    // The C library closes a plain one out of our sight, in `fclose`.
    SOCKETS[fd as usize].load_full().filter(|socket| !socket.is_plain() || socket.is_at(fd))
}

pub fn all_carried() -> Option<Arc<Vec<c_int>>> {
    CARRIED.load_full().filter(|all| !all.is_empty())
}

/// The descriptor `fits`.
pub fn set_carried(fd: c_int, socket: Option<Arc<CarriedSocket>>) {
    let is_carried = socket.is_some();
    unmark(fd, mark::CARRIED | mark::FRESH);
    SOCKETS[fd as usize].store(socket);
    add_mark(fd, if is_carried { mark::CARRIED } else { 0 });
    CARRIED.rcu(|all| {
        let others = all.iter().flat_map(|all| all.iter().copied()).filter(|&other| other != fd);
        Some(Arc::new(others.chain(is_carried.then_some(fd)).collect()))
    });
}

pub fn entries(fd: c_int) -> Option<Arc<Vec<EpollEntry>>> {
    has(fd, mark::WATCHED).then(|| ENTRIES[fd as usize].load_full()).flatten()
}

/// The descriptor `fits`.
pub fn set_entry(fd: c_int, epoll: c_int, entry: Option<EpollEntry>) {
    add_mark(fd, mark::WATCHED);
    add_mark(epoll, mark::EPOLL);
    ENTRIES[fd as usize].rcu(|all| {
        let others = all.iter().flat_map(|all| all.iter().copied()).filter(|other| other.epoll != epoll);
        Some(Arc::new(others.chain(entry).collect()))
    });
}

/// Call before a descriptor is closed or replaced, and when the kernel has given its number anew.
#[inline]
pub fn forget(fd: c_int) {
    if has(fd, u8::MAX) && is_ours() {
        if has(fd, mark::EPOLL) {
            marked().filter(|&other| has(other, mark::WATCHED)).for_each(|other| set_entry(other, fd, None));
        }
        if has(fd, mark::CARRIED) {
            set_carried(fd, None);
        }
        ENTRIES[fd as usize].store(None);
        unmark(fd, u8::MAX);
    }
}
