//! A thread that does the same work again and again.

use std::io;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// Dropping it ends the thread.
pub struct PeriodicThread {
    stop: mpsc::Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl PeriodicThread {
    pub fn start(name: &str, period: Duration, mut work: impl FnMut() + Send + 'static) -> io::Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let thread = thread::Builder::new().name(name.to_owned()).spawn(move || {
            while stopped.recv_timeout(period) == Err(RecvTimeoutError::Timeout) {
                work();
            }
        })?;
        Ok(Self { stop, thread: Some(thread) })
    }
}

impl Drop for PeriodicThread {
    fn drop(&mut self) {
        let _ = self.stop.send(());
        // The work itself may drop the last handle on its owner.
        if let Some(thread) = self.thread.take().filter(|it| it.thread().id() != thread::current().id()) {
            let _ = thread.join();
        }
    }
}
