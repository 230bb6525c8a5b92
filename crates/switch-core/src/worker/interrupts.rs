//! Signals eventfds that belong to someone who may want the worker to hang.
//!
//! A `write` to a full, blocking eventfd waits, and the other side can fill it and clear `O_NONBLOCK`
//! at any time. The completion of a Linux AIO request signals an eventfd from inside the kernel,
//! which never waits. So each bell is an empty read of a private file, with the eventfd attached.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Once};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::{Priority, Tick};

/// Requests in flight. It counts against the host-wide `fs.aio-max-nr`.
const DEPTH: usize = 32;

/// How a guest is interrupted.
#[derive(Clone)]
pub enum InterruptLine {
    Eventfd(Arc<OwnedFd>),
    /// For a VMM in this process.
    Callback(Arc<dyn Fn() + Send + Sync>),
}

/// The bells to ring at the end of a turn, outside all locks.
pub struct Interrupts {
    pending: Vec<Arc<OwnedFd>>,
    callbacks: Vec<Arc<dyn Fn() + Send + Sync>>,
    /// For peers with few frames, which can wait for the end of the round.
    deferred: Vec<Arc<OwnedFd>>,
    aio: Option<Aio>,
    pub(super) sharing: Option<Priority>,
    pub(super) gives_way_until: Tick,
    pub(super) is_urged: bool,
}

impl Default for Interrupts {
    fn default() -> Self {
        static WARNING: Once = Once::new();
        let aio = Aio::new().inspect_err(|error| {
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

impl Interrupts {
    fn with(aio: Option<Aio>) -> Self {
        let (pending, callbacks, deferred) = Default::default();
        Self { pending, callbacks, deferred, aio, sharing: None, gives_way_until: Tick(0), is_urged: false }
    }

    /// For a thread that is no worker. A front end that fills its eventfd at the right moment can make this wait.
    pub fn ring_now(bell: &InterruptLine) {
        match bell {
            InterruptLine::Eventfd(eventfd) => write_unless_full(eventfd),
            InterruptLine::Callback(callback) => callback(),
        }
    }

    /// Says that a queue's other end may need this worker's core. `class` is the worker's own among them.
    #[inline]
    pub fn share_core(&mut self, class: Priority) {
        self.sharing = Some(class);
    }

    /// Says that until then, a peer of high priority wants the core too.
    #[inline]
    pub fn give_way_until(&mut self, until: Tick) {
        self.gives_way_until = self.gives_way_until.max(until);
    }

    /// Has a worker that shares its core end its round now.
    #[inline]
    pub fn end_round(&mut self) {
        self.is_urged = true;
    }

    /// Like `add`, but for the end of the round. Only with `share_core`.
    pub fn defer(&mut self, eventfd: &Arc<OwnedFd>) {
        self.deferred.push(eventfd.clone());
    }

    #[inline]
    pub(super) fn ring_deferred(&mut self) {
        self.pending.append(&mut self.deferred);
        self.ring();
    }

    #[inline]
    pub fn add(&mut self, eventfd: &Arc<OwnedFd>) {
        self.pending.push(eventfd.clone());
    }

    #[inline]
    pub fn add_line(&mut self, bell: &InterruptLine) {
        match bell {
            InterruptLine::Eventfd(eventfd) => self.add(eventfd),
            InterruptLine::Callback(callback) => self.callbacks.push(callback.clone()),
        }
    }

    #[inline]
    fn len(&self) -> usize {
        self.pending.len() + self.callbacks.len()
    }

    #[inline]
    pub(crate) fn count_added(&mut self, add: impl FnOnce(&mut Self)) -> u64 {
        let before = self.len();
        add(self);
        (self.len() - before) as u64
    }

    /// Signals everything that was added.
    #[inline]
    pub fn ring(&mut self) {
        if self.len() > 0 {
            self.ring_pending();
        }
    }

    fn ring_pending(&mut self) {
        match &mut self.aio {
            Some(aio) => self.pending.chunks(DEPTH).for_each(|eventfds| aio.signal(eventfds)),
            None => self.pending.iter().for_each(|eventfd| write_unless_full(eventfd)),
        }
        self.pending.clear();
        self.callbacks.drain(..).for_each(|callback| callback());
    }
}

fn write_unless_full(eventfd: &OwnedFd) {
    let mut state = [PollFd::new(eventfd, PollFlags::OUT)];
    // A counter that the kernel has overflowed is ready too, but with an error, and a write to it waits.
    if poll(&mut state, Some(&Timespec::default())).is_ok() && state[0].revents().contains(PollFlags::OUT) {
        // A failure means that the counter is full, and so the signal already stands.
        let _ = rustix::io::write(eventfd, &1u64.to_ne_bytes());
    }
}

/// The kernel's `struct iocb`, on a little-endian machine.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Request {
    data_and_key: [u64; 2],
    opcode: u16,
    priority: i16,
    file: u32,
    buffer_length_offset_reserved: [u64; 4],
    flags: u32,
    eventfd: u32,
}

const IOCB_FLAG_RESFD: u32 = 1;

struct Aio {
    context: libc::c_ulong,
    empty_file: OwnedFd,
    unreaped: usize,
}

impl Aio {
    fn new() -> io::Result<Self> {
        let empty_file = memfd_create("vuswitch-bells", MemfdFlags::CLOEXEC)?;
        let mut context: libc::c_ulong = 0;
        // SAFETY: the kernel writes only the context's id, to a valid address.
        if unsafe { libc::syscall(libc::SYS_io_setup, DEPTH, &raw mut context) } < 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(Self { context, empty_file, unreaped: 0 })
    }

    fn signal(&mut self, eventfds: &[Arc<OwnedFd>]) {
        if self.unreaped + eventfds.len() > DEPTH {
            self.reap();
        }
        let mut requests = [Request::default(); DEPTH];
        let mut list = [std::ptr::null_mut(); DEPTH];
        for ((request, entry), eventfd) in requests.iter_mut().zip(&mut list).zip(eventfds) {
            // Opcode 0 is a read, here of no bytes.
            (request.file, request.flags) = (self.empty_file.as_raw_fd() as u32, IOCB_FLAG_RESFD);
            request.eventfd = eventfd.as_raw_fd() as u32;
            *entry = std::ptr::from_mut(request);
        }
        let mut rest = &list[..eventfds.len()];
        while !rest.is_empty() {
            // SAFETY: the list points to valid requests. They name no buffer, and complete within the call.
            let submitted = unsafe { libc::syscall(libc::SYS_io_submit, self.context, rest.len(), rest.as_ptr()) };
            self.unreaped += submitted.max(0) as usize;
            // A request that the kernel refuses must not silence those behind it.
            rest = &rest[submitted.max(1) as usize..];
        }
    }

    fn reap(&mut self) {
        let mut events = [[0u64; 4]; DEPTH];
        let no_wait = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: `events` has room for `DEPTH` of the kernel's 32-byte `struct io_event`.
        let reaped = unsafe {
            libc::syscall(libc::SYS_io_getevents, self.context, 0usize, DEPTH, &raw mut events, &raw const no_wait)
        };
        self.unreaped = self.unreaped.saturating_sub(reaped.max(0) as usize);
    }
}

impl Drop for Aio {
    fn drop(&mut self) {
        // SAFETY: the context is ours, and nothing uses it afterwards.
        unsafe { libc::syscall(libc::SYS_io_destroy, self.context) };
    }
}

#[cfg(test)]
mod tests {
    use rustix::event::{EventfdFlags, eventfd};

    use super::*;

    #[test]
    fn a_full_blocking_eventfd_neither_hangs_the_ringer_nor_silences_other_bells() {
        let [full, honest] = [(); 2].map(|()| Arc::new(eventfd(0, EventfdFlags::CLOEXEC).unwrap()));
        rustix::io::write(&full, &(u64::MAX - 1).to_ne_bytes()).unwrap();
        for mut interrupts in [Interrupts::default(), Interrupts::with(None)] {
            for _ in 0..1000 {
                interrupts.add(&full);
                interrupts.add(&honest);
                interrupts.ring();
            }
            let mut count = [0; 8];
            rustix::io::read(&honest, &mut count).unwrap();
            assert_eq!(u64::from_ne_bytes(count), 1000);
        }
    }
}
