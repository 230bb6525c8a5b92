//! Signals eventfds that belong to someone who may want the worker to hang.
//!
//! A `write` to a full, blocking eventfd waits, and the other side can fill it and clear `O_NONBLOCK`
//! at any time. The completion of a Linux AIO request signals an eventfd from inside the kernel,
//! which never waits. So each signal is an empty read of a private file, with the eventfd attached.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{MemfdFlags, memfd_create};

/// Requests in flight. It counts against the host-wide `fs.aio-max-nr`.
pub(super) const DEPTH: usize = 32;

/// The kernel's `struct iocb`, on a little-endian machine.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct AioRequest {
    data_and_key: [u64; 2],
    opcode: u16,
    priority: i16,
    file: u32,
    buffer_length_offset_reserved: [u64; 4],
    flags: u32,
    eventfd: u32,
}

const IOCB_FLAG_RESFD: u32 = 1;

pub(super) struct AioContext {
    context: libc::c_ulong,
    empty_file: OwnedFd,
    unreaped: usize,
}

impl AioContext {
    pub fn new() -> io::Result<Self> {
        let empty_file = memfd_create("vuswitch-interrupts", MemfdFlags::CLOEXEC)?;
        let mut context: libc::c_ulong = 0;
        // SAFETY: the kernel writes only the context's id, to a valid address.
        if unsafe { libc::syscall(libc::SYS_io_setup, DEPTH, &raw mut context) } < 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(Self { context, empty_file, unreaped: 0 })
    }

    pub fn signal(&mut self, eventfds: &[Arc<OwnedFd>]) {
        if self.unreaped + eventfds.len() > DEPTH {
            self.reap();
        }
        let mut requests = [AioRequest::default(); DEPTH];
        let mut list = [std::ptr::null_mut(); DEPTH];
        for ((request, entry), eventfd) in requests.iter_mut().zip(&mut list).zip(eventfds) {
            // Opcode 0 is a read, here of no bytes.
            request.file = self.empty_file.as_raw_fd() as u32;
            request.flags = IOCB_FLAG_RESFD;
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

impl Drop for AioContext {
    fn drop(&mut self) {
        // SAFETY: the context is ours, and nothing uses it afterwards.
        unsafe { libc::syscall(libc::SYS_io_destroy, self.context) };
    }
}
