//! How workers and a port's thread wait for descriptors.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use vuswitch_core::eventfd;

const NOW: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };

/// A queue's kick. It watches the queue's descriptor only while it is armed: a watch costs the kernel a wake-up for
/// every frame, and a worker watches nothing but readability.
pub struct EpollKick {
    epoll: Arc<OwnedFd>,
    events: EventFlags,
}

impl EpollKick {
    pub fn when_readable() -> io::Result<Self> {
        Self::on(EventFlags::IN)
    }

    pub fn when_writable() -> io::Result<Self> {
        Self::on(EventFlags::OUT)
    }

    fn on(events: EventFlags) -> io::Result<Self> {
        Ok(Self { epoll: Arc::new(epoll::create(CreateFlags::CLOEXEC)?), events })
    }

    /// For a descriptor that is seldom ready, and so costs nothing to watch.
    pub fn always_watch(&self, fd: impl AsFd) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, fd, EventData::new_u64(0), self.events)?)
    }

    pub fn fd(&self) -> Arc<OwnedFd> {
        self.epoll.clone()
    }

    /// A descriptor that is ready already kicks at once. `false`: it cannot be watched, and must be polled.
    pub fn arm(&self, fd: impl AsFd) -> bool {
        self.disarm(&fd);
        epoll::add(&self.epoll, fd, EventData::new_u64(0), self.events).is_ok()
    }

    pub fn disarm(&self, fd: impl AsFd) {
        // It fails if the kick is not armed.
        let _ = epoll::delete(&self.epoll, fd);
    }
}

/// Implements `Notifications` for a queue that has a `kick`, for the descriptor at this path of fields.
macro_rules! wake_by_kick {
    ($queue:ty, $($field:ident).+ $(, unless $is_over:ident)?) => {
        impl vuswitch_core::Notifications for $queue {
            fn kick(&self) -> std::sync::Arc<std::os::fd::OwnedFd> {
                self.kick.fd()
            }

            fn arm(&mut self) -> bool {
                $(self.$is_over ||)? self.kick.arm(&self.$($field).+)
            }

            fn disarm(&mut self) {
                self.kick.disarm(&self.$($field).+);
            }

            fn notify(&mut self, _: &mut vuswitch_core::Interrupts) {}
        }
    };
}
pub(crate) use wake_by_kick;

/// What a port's thread waits for: a wake-up from a worker, and the edges of other descriptors.
pub struct LinkEvents {
    epoll: OwnedFd,
    wakeup: OwnedFd,
}

impl LinkEvents {
    pub fn new() -> io::Result<Self> {
        let wakeup = eventfd::create()?;
        let events = Self { epoll: epoll::create(CreateFlags::CLOEXEC)?, wakeup };
        events.add(&events.wakeup, EventFlags::IN)?;
        Ok(events)
    }

    pub fn add(&self, fd: impl AsFd, events: EventFlags) -> io::Result<()> {
        match epoll::add(&self.epoll, fd, EventData::new_u64(0), events | EventFlags::ET) {
            Ok(()) | Err(Errno::EXIST) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    pub fn remove(&self, fd: impl AsFd) {
        // It fails if the descriptor is not watched.
        let _ = epoll::delete(&self.epoll, fd);
    }

    pub fn wake(&self) {
        eventfd::signal(&self.wakeup);
    }

    /// Forgets the edges so far. Look at their causes afterwards.
    pub fn clear(&self) {
        let _ = epoll::wait(&self.epoll, &mut [MaybeUninit::uninit(); 8], Some(&NOW));
    }
}

impl AsFd for LinkEvents {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

/// Which of these events hold now, with errors and hang-ups.
pub fn readiness(fd: impl AsFd, events: PollFlags) -> PollFlags {
    let mut watched = [PollFd::new(&fd, events)];
    let _ = rustix::io::retry_on_intr(|| poll(&mut watched, Some(&NOW)));
    watched[0].revents()
}
