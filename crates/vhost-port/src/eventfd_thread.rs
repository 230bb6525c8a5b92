//! A thread that reacts to eventfds, for work that neither a worker nor the port's own thread may do.

use std::io::{self};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread::JoinHandle;

use rustix::event::{PollFd, PollFlags, poll};
use vuswitch_core::eventfd;

/// Dropping it waits for the thread.
pub(crate) struct EventfdThread {
    stop: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

impl EventfdThread {
    /// Calls `react` with the index of each eventfd that was signalled. While it returns `true`, it is called again.
    pub fn start(
        name: &str,
        eventfds: Vec<Arc<OwnedFd>>,
        mut react: impl FnMut(usize) -> bool + Send + 'static,
    ) -> io::Result<Self> {
        let stop = Arc::new(eventfd::create()?);
        let stopped = stop.clone();
        let run = move || {
            let mut watched: Vec<_> =
                eventfds.iter().chain([&stopped]).map(|it| PollFd::new(it, PollFlags::IN)).collect();
            // Each is looked at once, for what was signalled before the thread ran.
            let mut is_due = vec![true; eventfds.len()];
            while watched[eventfds.len()].revents().is_empty() {
                for (index, is_due) in is_due.iter_mut().enumerate() {
                    if *is_due || !watched[index].revents().is_empty() {
                        eventfd::clear(&eventfds[index]);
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

impl Drop for EventfdThread {
    fn drop(&mut self) {
        eventfd::signal(&self.stop);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
