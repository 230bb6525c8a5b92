//! Collects a turn's interrupts, and signals them outside all locks.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering;
#[cfg(not(loom))]
use std::sync::atomic::fence;
use std::sync::{Arc, Once};

#[cfg(loom)]
use loom::sync::atomic::fence;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::aio::{AioContext, DEPTH};
use super::moderation::HeldInterrupts;
use super::yielding::CoreSharing;
use crate::id::QueueKey;

#[derive(Clone)]
pub enum InterruptLine {
    Eventfd(Arc<OwnedFd>),
    /// For a VMM in this process.
    Callback(Arc<dyn Fn() + Send + Sync>),
}

impl InterruptLine {
    /// For a thread that is no worker. A front end that fills its eventfd at the right moment can make this wait.
    pub fn signal(&self) {
        match self {
            Self::Eventfd(eventfd) => write_unless_full(eventfd),
            Self::Callback(callback) => callback(),
        }
    }
}

/// The interrupts that are due. Only [`Notifier::after_fence`] gives access to it.
#[derive(Default)]
pub struct Interrupts {
    eventfds: Vec<Arc<OwnedFd>>,
    callbacks: Vec<Arc<dyn Fn() + Send + Sync>>,
    deferred: Vec<Arc<OwnedFd>>,
    pub core_sharing: CoreSharing,
    pub(crate) held: HeldInterrupts,
    /// The sinks whose other ends have been woken, and may answer.
    pub(crate) woken: Vec<QueueKey>,
}

impl Interrupts {
    #[inline]
    pub fn add(&mut self, eventfd: &Arc<OwnedFd>) {
        self.eventfds.push(eventfd.clone());
    }

    #[inline]
    pub fn add_line(&mut self, line: &InterruptLine) {
        match line {
            InterruptLine::Eventfd(eventfd) => self.add(eventfd),
            InterruptLine::Callback(callback) => self.callbacks.push(callback.clone()),
        }
    }

    /// Like `add`, but for when the worker next gives up its core. Only for a peer that shares that core.
    pub fn defer(&mut self, eventfd: &Arc<OwnedFd>) {
        self.deferred.push(eventfd.clone());
    }

    #[inline]
    fn len(&self) -> usize {
        self.eventfds.len() + self.callbacks.len()
    }

    #[inline]
    pub(crate) fn deferred(&self) -> usize {
        self.deferred.len()
    }

    #[inline]
    pub(crate) fn count_added(&mut self, add: impl FnOnce(&mut Self)) -> u64 {
        let before = self.len();
        add(self);
        (self.len() - before) as u64
    }
}

pub struct Notifier {
    due: Interrupts,
    aio: Option<AioContext>,
}

impl Default for Notifier {
    fn default() -> Self {
        static WARNING: Once = Once::new();
        let aio = AioContext::new().inspect_err(|error| {
            WARNING.call_once(|| {
                tracing::warn!(
                    "Linux AIO is not available ({error}), so a hostile front end could stall a worker through \
                     its interrupt eventfd; allow io_setup, or raise fs.aio-max-nr"
                );
            });
        });
        Self::with(aio.ok())
    }
}

impl Notifier {
    fn with(aio: Option<AioContext>) -> Self {
        Self { due: Interrupts::default(), aio }
    }

    /// Orders the stores that published a batch before the loads of the guests' wishes for interrupts.
    /// Pairs with a driver's fence between asking for an interrupt and looking again.
    #[inline]
    pub fn after_fence(&mut self) -> &mut Interrupts {
        fence(Ordering::SeqCst);
        &mut self.due
    }

    #[inline]
    pub(crate) fn core_sharing(&mut self) -> &mut CoreSharing {
        &mut self.due.core_sharing
    }

    #[inline]
    pub(crate) fn held(&mut self) -> &mut HeldInterrupts {
        &mut self.due.held
    }

    #[inline]
    pub(crate) fn next_woken(&mut self) -> Option<QueueKey> {
        self.due.woken.pop()
    }

    /// Signals what was added, but not what was deferred.
    #[inline]
    pub fn signal(&mut self) {
        if self.due.len() > 0 {
            self.signal_due();
        }
    }

    #[inline]
    pub fn signal_all(&mut self) {
        self.due.eventfds.append(&mut self.due.deferred);
        self.signal();
    }

    fn signal_due(&mut self) {
        match &mut self.aio {
            Some(aio) => self.due.eventfds.chunks(DEPTH).for_each(|eventfds| aio.signal(eventfds)),
            None => self.due.eventfds.iter().for_each(|eventfd| write_unless_full(eventfd)),
        }
        self.due.eventfds.clear();
        self.due.callbacks.drain(..).for_each(|callback| callback());
    }
}

fn write_unless_full(eventfd: &OwnedFd) {
    let mut state = [PollFd::new(eventfd, PollFlags::OUT)];
    // A counter that the kernel has overflowed is ready too, but with an error, and a write to it waits.
    if poll(&mut state, Some(&Timespec::default())).is_ok() && state[0].revents().contains(PollFlags::OUT) {
        crate::eventfd::signal(eventfd);
    }
}

#[cfg(test)]
mod tests {
    use rustix::event::{EventfdFlags, eventfd};

    use super::*;

    #[test]
    fn a_full_blocking_eventfd_neither_hangs_the_worker_nor_silences_other_interrupts() {
        let [full, honest] = [(); 2].map(|()| Arc::new(eventfd(0, EventfdFlags::CLOEXEC).unwrap()));
        rustix::io::write(&full, &(u64::MAX - 1).to_ne_bytes()).unwrap();
        for mut notifier in [Notifier::default(), Notifier::with(None)] {
            for _ in 0..1000 {
                notifier.after_fence().add(&full);
                notifier.after_fence().add(&honest);
                notifier.signal();
            }
            let mut count = [0; 8];
            rustix::io::read(&honest, &mut count).unwrap();
            assert_eq!(u64::from_ne_bytes(count), 1000);
        }
    }
}
