//! Eventfds.

use std::io::{self, IoSliceMut};
use std::os::fd::OwnedFd;

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{ReadWriteFlags, preadv2};

/// What is written to signal one.
pub const SIGNAL: [u8; 8] = 1u64.to_ne_bytes();

pub fn create() -> io::Result<OwnedFd> {
    Ok(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)
}

/// It fails only if the counter is full, and then the signal stands already.
pub fn signal(eventfd: &OwnedFd) {
    let _ = rustix::io::write(eventfd, &SIGNAL);
}

/// Resets an eventfd's counter, whatever flags a front end has given it.
pub fn clear(eventfd: &OwnedFd) {
    let _ = preadv2(eventfd, &mut [IoSliceMut::new(&mut [0; 8])], u64::MAX, ReadWriteFlags::NOWAIT);
}
