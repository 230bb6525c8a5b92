//! Call descriptors, through which a guest is interrupted.
//!
//! The specification allows a pipe or a socket in place of an eventfd. A front end can make a write to those wait for
//! a lock, and their last `close` too. So workers signal an eventfd of ours, and a thread passes the signal on.

use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use nix::sys::signal::{SigSet, Signal};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FileType, fstat, fstatfs};
use rustix::io::{Errno, ReadWriteFlags, pwritev2};
use rustix::net::{SendFlags, send};
use vuswitch_core::eventfd::{self, SIGNAL};

use crate::error::MessageError;
use crate::eventfd_thread::EventfdThread;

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
pub(crate) struct CallFd {
    /// As the front end gave it.
    pub descriptor: Arc<OwnedFd>,
    /// What workers signal.
    pub eventfd: Arc<OwnedFd>,
    kind: CallKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum CallKind {
    Eventfd,
    Pipe,
    Socket,
}

impl CallFd {
    pub fn new(descriptor: OwnedFd) -> Result<Self, MessageError> {
        let descriptor = Arc::new(descriptor);
        if is_eventfd(&descriptor) {
            return Ok(Self { eventfd: descriptor.clone(), descriptor, kind: CallKind::Eventfd });
        }
        let kind = match fstat(&descriptor).map(|status| FileType::from_raw_mode(status.st_mode)) {
            Ok(FileType::Fifo) => CallKind::Pipe,
            Ok(FileType::Socket) => CallKind::Socket,
            _ => return Err(MessageError::BadCall),
        };
        let eventfd = Arc::new(eventfd::create().map_err(MessageError::NoRelay)?);
        Ok(Self { descriptor, eventfd, kind })
    }

    pub fn needs_relay(&self) -> bool {
        self.kind != CallKind::Eventfd
    }

    /// A failure means that the descriptor is full, so that the signal stands already, or that nobody listens.
    fn pass_on(&self) {
        if self.kind == CallKind::Socket {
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
pub(crate) fn relay<'a>(calls: impl Iterator<Item = &'a CallFd>) -> io::Result<Option<EventfdThread>> {
    let calls: Vec<CallFd> = calls.filter(|call| call.needs_relay()).cloned().collect();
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
    EventfdThread::start("call-relay", eventfds, react).map(Some)
}
