//! A thread that reacts to eventfds, for work that neither a worker nor the port's own thread may do.

use std::io::{self, IoSliceMut};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread::JoinHandle;

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::io::{ReadWriteFlags, preadv2};

/// Dropping it waits for the thread.
pub(crate) struct Poller {
    stop: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

impl Poller {
    /// Calls `react` with the index of each eventfd that was signalled. While it returns `true`, it is called again.
    pub fn start(
        name: &str,
        eventfds: Vec<Arc<OwnedFd>>,
        mut react: impl FnMut(usize) -> bool + Send + 'static,
    ) -> io::Result<Self> {
        let stop = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let stopped = stop.clone();
        let run = move || {
            let mut watched: Vec<_> =
                eventfds.iter().chain([&stopped]).map(|it| PollFd::new(it, PollFlags::IN)).collect();
            // Each is looked at once, for what was signalled before the thread ran.
            let mut is_due = vec![true; eventfds.len()];
            while watched[eventfds.len()].revents().is_empty() {
                for (index, is_due) in is_due.iter_mut().enumerate() {
                    if *is_due || !watched[index].revents().is_empty() {
                        clear(&eventfds[index]);
                        *is_due = react(index);
                    }
                }
                let no_wait = is_due.contains(&true).then(Default::default);
                // After a signal nothing is marked ready, and the loop waits again.
                let _ = poll(&mut watched, no_wait.as_ref());
            }
        };
        let thread = std::thread::Builder::new().name(name.to_owned()).stack_size(128 << 10).spawn(run)?;
        Ok(Self { stop, thread: Some(thread) })
    }
}

impl Drop for Poller {
    fn drop(&mut self) {
        signal(&self.stop);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

/// For an eventfd that is ours alone, and so cannot be full.
pub(crate) fn signal(eventfd: &OwnedFd) {
    let _ = rustix::io::write(eventfd, &1u64.to_ne_bytes());
}

/// Resets an eventfd's counter without waiting, whatever flags a front end has given it.
pub(crate) fn clear(eventfd: &OwnedFd) {
    let _ = preadv2(eventfd, &mut [IoSliceMut::new(&mut [0; 8])], u64::MAX, ReadWriteFlags::NOWAIT);
}
