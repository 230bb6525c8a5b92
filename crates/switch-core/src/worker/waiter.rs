//! Where an idle worker waits for kicks: io_uring, or epoll where that is refused.
//!
//! Both watch edges, so no descriptor is ever read: a read could be made to block.

use std::collections::HashMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Once};
use std::time::Duration;

use io_uring::register::Restriction;
use io_uring::{IoUring, cqueue, opcode, squeue, types};
use rustix::event::{PollFd, PollFlags, Timespec, epoll, poll};

use crate::id::QueueKey;

/// Whom a descriptor's edge is for.
#[derive(Clone, Copy)]
pub(crate) enum WakeTarget {
    Mailbox,
    Source(QueueKey),
    Sink(QueueKey),
}

/// Names one watch. Never used twice, so a late event cannot be taken for another watch's.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct WatchId(u64);

const NO_WATCH: u64 = 0;

pub(crate) struct KickWaiter {
    kernel: WaitBackend,
    watches: HashMap<WatchId, (Arc<OwnedFd>, WakeTarget)>,
    last_id: u64,
    /// Each watch that fired, and whether it is still in place.
    fired: Vec<(WatchId, bool)>,
}

enum WaitBackend {
    Uring(Box<IoUring>),
    Epoll(OwnedFd),
}

impl KickWaiter {
    /// For a worker with a thread of its own: io_uring ties a watch to the thread that placed it.
    pub fn for_this_thread() -> io::Result<Self> {
        static NOTE: Once = Once::new();
        let is_off = std::env::var_os("VUSWITCH_IO_URING").is_some_and(|value| value == "off");
        match if is_off { Err(io::Error::other("VUSWITCH_IO_URING=off")) } else { restricted_uring() } {
            Ok(uring) => Ok(Self::with(WaitBackend::Uring(Box::new(uring)))),
            Err(error) => {
                NOTE.call_once(|| tracing::info!("io_uring is not available ({error}), so workers sleep in epoll"));
                Ok(Self::in_epoll(epoll::create(epoll::CreateFlags::CLOEXEC)?))
            }
        }
    }

    /// Any thread may wait in it.
    pub fn in_epoll(epoll: OwnedFd) -> Self {
        Self::with(WaitBackend::Epoll(epoll))
    }

    fn with(kernel: WaitBackend) -> Self {
        Self { kernel, watches: HashMap::new(), last_id: NO_WATCH, fired: Vec::new() }
    }

    /// If the descriptor is readable already, that counts as an edge.
    pub fn watch(&mut self, fd: Arc<OwnedFd>, target: WakeTarget) -> io::Result<WatchId> {
        self.last_id += 1;
        let id = WatchId(self.last_id);
        self.kernel.add(&fd, id)?;
        self.watches.insert(id, (fd, target));
        Ok(id)
    }

    pub fn unwatch(&mut self, id: WatchId) {
        let Some((fd, _)) = self.watches.remove(&id) else { return };
        // If the kernel refuses, the watch's events are ignored from now on.
        let _ = match &mut self.kernel {
            WaitBackend::Uring(uring) => submit(uring, &opcode::PollRemove::new(id.0).build().user_data(NO_WATCH)),
            WaitBackend::Epoll(epoll) => epoll::delete(epoll, &fd).map_err(Into::into),
        };
    }

    /// Whether `may_have_news` can tell, as io_uring can without a system call.
    #[inline]
    pub fn knows_of_news(&self) -> bool {
        matches!(self.kernel, WaitBackend::Uring(_))
    }

    /// Whether `wait` could find anything.
    #[inline]
    pub fn may_have_news(&mut self) -> bool {
        match &mut self.kernel {
            WaitBackend::Uring(uring) => {
                let is_pending = {
                    let submission = uring.submission();
                    submission.taskrun() || submission.cq_overflow()
                };
                is_pending || !uring.completion().is_empty()
            }
            WaitBackend::Epoll(..) => true,
        }
    }

    /// Waits for an edge or the timeout, and appends the targets that fired. It may return early.
    pub fn wait(&mut self, timeout: Option<Duration>, targets: &mut Vec<WakeTarget>) {
        self.kernel.wait(timeout, &mut self.fired);
        for (id, is_in_place) in self.fired.drain(..) {
            if let Some((fd, target)) = self.watches.get(&id) {
                targets.push(*target);
                if !is_in_place && let Err(error) = self.kernel.add(fd, id) {
                    tracing::error!("a worker can no longer wait for one of its queues: {error}");
                }
            }
        }
    }
}

impl WaitBackend {
    fn add(&mut self, fd: &OwnedFd, id: WatchId) -> io::Result<()> {
        match self {
            Self::Uring(uring) => {
                let poll = opcode::PollAdd::new(types::Fd(fd.as_raw_fd()), libc::POLLIN as u32).multi(true);
                submit(uring, &poll.build().user_data(id.0))
            }
            Self::Epoll(epoll) => {
                let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
                Ok(epoll::add(epoll, fd, epoll::EventData::new_u64(id.0), flags)?)
            }
        }
    }

    /// An error is a timeout or a signal. Either way the worker looks around and waits again.
    fn wait(&mut self, timeout: Option<Duration>, fired: &mut Vec<(WatchId, bool)>) {
        match self {
            Self::Uring(uring) => {
                let _ = match timeout.map(|timeout| (timeout.is_zero(), types::Timespec::from(timeout))) {
                    None => uring.submit_and_wait(1),
                    Some((true, _)) => uring.submit(),
                    Some((_, time)) => uring.submitter().submit_with_args(1, &types::SubmitArgs::new().timespec(&time)),
                };
                fired.extend(uring.completion().map(|done| (WatchId(done.user_data()), cqueue::more(done.flags()))));
            }
            Self::Epoll(epoll) => {
                let mut timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
                if let Some(time) = timeout.filter(|&time| time != Timespec::default()) {
                    // Epoll's own timeout is in whole milliseconds.
                    let _ = poll(&mut [PollFd::new(epoll, PollFlags::IN)], Some(&time));
                    timeout = Some(Timespec::default());
                }
                let mut events = [MaybeUninit::uninit(); 256];
                if let Ok((events, _)) = epoll::wait(&*epoll, &mut events, timeout.as_ref()) {
                    fired.extend(events.iter().map(|event| (WatchId(event.data.u64()), true)));
                }
            }
        }
    }
}

/// A ring that can only poll, because seccomp does not see what io_uring does.
fn restricted_uring() -> io::Result<IoUring> {
    // With cooperative task running, a kick sets a flag instead of interrupting a busy worker.
    let uring =
        IoUring::builder().setup_cqsize(1024).setup_coop_taskrun().setup_taskrun_flag().setup_r_disabled().build(8)?;
    let mut allowed = [opcode::PollAdd::CODE, opcode::PollRemove::CODE].map(Restriction::sqe_op);
    uring.submitter().register_restrictions(&mut allowed)?;
    uring.submitter().register_enable_rings()?;
    Ok(uring)
}

fn submit(uring: &mut IoUring, entry: &squeue::Entry) -> io::Result<()> {
    // SAFETY: poll requests point to no memory, and the kernel takes its own reference to the file below.
    unsafe { uring.submission().push(entry) }.map_err(io::Error::other)?;
    uring.submit().map(drop)
}
