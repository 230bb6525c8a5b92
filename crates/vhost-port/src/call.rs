//! Call descriptors, through which a guest is interrupted.
//!
//! The specification allows a pipe or a socket in place of an eventfd. A front end can make a write to those wait for
//! a lock, and their last `close` too. So workers signal an eventfd of ours, and a thread passes the signal on.

use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use nix::sys::signal::{SigSet, Signal};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::fs::{FileType, fstat, fstatfs};
use rustix::io::{Errno, ReadWriteFlags, pwritev2};
use rustix::net::{SendFlags, send};

use crate::error::MessageError;
use crate::poller::Poller;

const SIGNAL: [u8; 8] = 1u64.to_ne_bytes();

/// Anything else could do what it likes to a worker that polls or signals it.
pub(crate) fn is_eventfd(fd: &OwnedFd) -> bool {
    const ANON_INODE_FS_MAGIC: u32 = 0x0904_1934;
    match std::fs::read_link(format!("/proc/self/fd/{}", fd.as_raw_fd())) {
        Ok(name) => name.as_os_str() == "anon_inode:[eventfd]",
        // Without /proc, this at least keeps out files, pipes, sockets and devices.
        Err(_) => fstatfs(fd).is_ok_and(|status| status.f_type as u32 == ANON_INODE_FS_MAGIC),
    }
}

#[derive(Clone)]
pub(crate) struct Call {
    /// As the front end gave it.
    pub descriptor: Arc<OwnedFd>,
    /// What workers signal.
    pub eventfd: Arc<OwnedFd>,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Eventfd,
    Pipe,
    Socket,
}

impl Call {
    pub fn new(descriptor: OwnedFd) -> Result<Self, MessageError> {
        let descriptor = Arc::new(descriptor);
        if is_eventfd(&descriptor) {
            return Ok(Self { eventfd: descriptor.clone(), descriptor, kind: Kind::Eventfd });
        }
        let kind = match fstat(&descriptor).map(|status| FileType::from_raw_mode(status.st_mode)) {
            Ok(FileType::Fifo) => Kind::Pipe,
            Ok(FileType::Socket) => Kind::Socket,
            _ => return Err(MessageError::BadCall),
        };
        let eventfd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let eventfd = Arc::new(eventfd.map_err(|error| MessageError::NoRelay(error.into()))?);
        Ok(Self { descriptor, eventfd, kind })
    }

    pub fn needs_relay(&self) -> bool {
        self.kind != Kind::Eventfd
    }

    /// A failure means that the descriptor is full, so that the signal stands already, or that nobody listens.
    fn pass_on(&self) {
        if self.kind == Kind::Socket {
            let _ = send(&self.descriptor, &SIGNAL, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
            return;
        }
        let written = pwritev2(&self.descriptor, &[IoSlice::new(&SIGNAL)], u64::MAX, ReadWriteFlags::NOWAIT);
        // Named pipes lack that flag, as all pipes do before Linux 6.4.
        if written == Err(Errno::OPNOTSUPP) && has_room(&self.descriptor) {
            let _ = rustix::io::write(&self.descriptor, &SIGNAL);
        }
    }
}

fn has_room(pipe: &OwnedFd) -> bool {
    let mut state = [PollFd::new(pipe, PollFlags::OUT)];
    poll(&mut state, Some(&Timespec::default())).is_ok() && state[0].revents() == PollFlags::OUT
}

/// Starts the thread for those of `calls` that need it. It begins by interrupting once through each, in case an
/// upgrade has lost a signal on its way.
pub(crate) fn relay<'a>(calls: impl Iterator<Item = &'a Call>) -> io::Result<Option<Poller>> {
    let calls: Vec<Call> = calls.filter(|call| call.needs_relay()).cloned().collect();
    if calls.is_empty() {
        return Ok(None);
    }
    let eventfds = calls.iter().map(|call| call.eventfd.clone()).collect();
    let mut blocks_sigpipe = false;
    let react = move |index: usize| {
        // A pipe without a reader raises it in this thread, and a program that embeds the switch may not ignore it.
        blocks_sigpipe = blocks_sigpipe || SigSet::from(Signal::SIGPIPE).thread_block().is_ok();
        calls[index].pass_on();
        false
    };
    Poller::start("call-relay", eventfds, react).map(Some)
}
