//! A worker without a thread, for a caller with a loop of its own.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::event::{EventfdFlags, epoll, eventfd};

use super::sleeper::Sleeper;
use super::{Ports, Target, Worker, WorkerId};
use crate::{Forwarder, Tick, lock};

/// Its descriptor becomes readable when it has new work. Clones are the same worker.
#[derive(Clone)]
pub struct PolledWorker(Arc<Shared>);

struct Shared {
    worker: Mutex<Worker>,
    /// How many control threads want the lock, which a caller that spins would hardly ever let go.
    visitors: AtomicUsize,
    epoll: OwnedFd,
    bell: Arc<OwnedFd>,
}

impl PolledWorker {
    pub(super) fn new(id: WorkerId, forward: Box<dyn Forwarder>, ports: Arc<Ports>) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let bell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let mut sleeper = Sleeper::in_epoll(epoll.try_clone()?);
        sleeper.watch(bell.clone(), Target::Mailbox)?;
        let worker = Mutex::new(Worker::new(id, forward, ports, sleeper));
        Ok(Self(Arc::new(Shared { worker, visitors: 0.into(), epoll, bell })))
    }

    /// Changes the worker between two steps, and wakes its caller.
    pub(super) fn visit<R>(&self, job: impl FnOnce(&mut Worker) -> R) -> R {
        self.0.visitors.fetch_add(1, Relaxed);
        let result = job(&mut lock(&self.0.worker));
        self.0.visitors.fetch_sub(1, Relaxed);
        // The eventfd is ours alone, and 2^64 visits would be needed to fill it.
        let _ = rustix::io::write(&self.0.bell, &1u64.to_ne_bytes());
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
            worker.sleeper.wait(Some(Duration::ZERO), &mut worker.fired);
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
