//! A worker without a thread, for a caller with a loop of its own.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::event::{EventfdFlags, epoll, eventfd};

use super::poll_loop::Worker;
use super::waiter::{KickWaiter, WakeTarget};
use crate::port::PortTable;
use crate::sync::lock;
use crate::{Forwarder, Tick, WorkerId};

/// Its descriptor becomes readable when it has new work. Clones are the same worker.
#[derive(Clone)]
pub struct PolledWorker(Arc<PolledState>);

struct PolledState {
    worker: Mutex<Worker>,
    /// How many control threads want the lock, which a caller that spins would hardly ever let go.
    visitors: AtomicUsize,
    epoll: OwnedFd,
    wakeup: Arc<OwnedFd>,
}

impl PolledWorker {
    pub(super) fn new(id: WorkerId, forwarder: Box<dyn Forwarder>, ports: Arc<PortTable>) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let wakeup = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let mut waiter = KickWaiter::in_epoll(epoll.try_clone()?);
        waiter.watch(wakeup.clone(), WakeTarget::Mailbox)?;
        let worker = Mutex::new(Worker::new(id, forwarder, ports, waiter));
        Ok(Self(Arc::new(PolledState { worker, visitors: 0.into(), epoll, wakeup })))
    }

    /// Changes the worker between two steps, and wakes its caller.
    pub(super) fn visit<R>(&self, job: impl FnOnce(&mut Worker) -> R) -> R {
        self.0.visitors.fetch_add(1, Relaxed);
        let result = job(&mut lock(&self.0.worker));
        self.0.visitors.fetch_sub(1, Relaxed);
        crate::eventfd::signal(&self.0.wakeup);
        result
    }

    /// Serves every queue that is due once, and says whether any frame moved or waits for its turn. It never sleeps.
    pub fn step(&self, now: Tick) -> bool {
        let mut worker = lock(&self.0.worker);
        worker.now = now;
        worker.step_alone()
    }

    /// Like `step`, but returns how long the caller may wait for the descriptor. `None`: for ever.
    pub fn step_before_waiting(&self) -> Option<Duration> {
        if self.0.visitors.load(Relaxed) > 0 {
            std::thread::yield_now();
            return Some(Duration::ZERO);
        }
        let worker = &mut *lock(&self.0.worker);
        if !worker.is_polling() {
            worker.waiter.wait(Some(Duration::ZERO), &mut worker.fired);
        }
        worker.now = Tick::now();
        worker.step_alone();
        if worker.is_polling() { Some(Duration::ZERO) } else { worker.longest_sleep() }
    }
}

impl AsFd for PolledWorker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.epoll.as_fd()
    }
}
