//! Polling for a while, and then waiting as the kernel would.

use std::ffi::c_int;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::sockopt::{Timeout, socket_timeout};
use vuswitch_guest_abi::local::SPIN_VARIABLE;

use crate::next::{CallResult, borrow, errno};

pub fn spin_time() -> Duration {
    static TIME: OnceLock<Duration> = OnceLock::new();
    let read = || std::env::var(SPIN_VARIABLE).ok()?.parse().ok();
    *TIME.get_or_init(|| Duration::from_nanos(read().unwrap_or(0)))
}

/// Says whether `is_ready` has come true within `time`.
pub fn spin_for(time: Duration, mut is_ready: impl FnMut() -> bool) -> bool {
    if time.is_zero() {
        return false;
    }
    let start = Instant::now();
    loop {
        // The clock can cost a system call.
        for _ in 0..16 {
            if is_ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        if start.elapsed() >= time {
            return false;
        }
    }
}

pub fn may_block(fd: c_int, flags: c_int) -> bool {
    flags & libc::MSG_DONTWAIT == 0
        && rustix::fs::fcntl_getfl(borrow(fd)).is_ok_and(|it| !it.contains(rustix::fs::OFlags::NONBLOCK))
}

/// Whether a blocking call would go on after a signal. Which signal it was is not known, so all handlers must agree.
pub fn restarts() -> bool {
    (1..=libc::SIGRTMAX()).all(|signal| {
        // SAFETY: all zeroes are a valid `sigaction`, and the call only fills it.
        let action = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &raw mut action);
            action
        };
        let is_fatal = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGABRT].contains(&signal);
        is_fatal
            || [libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction)
            || action.sa_flags & libc::SA_RESTART != 0
    })
}

/// Waits until a vsock is writable or has failed, as a blocking write would. `AGAIN`: its timeout has passed.
pub fn await_writable(fd: c_int, waits: bool) -> CallResult<()> {
    let timeout = if waits { socket_timeout(borrow(fd), Timeout::Send)? } else { Some(Duration::ZERO) };
    let millis = timeout.map_or(-1, |time| time.as_millis().min(c_int::MAX as u128) as c_int);
    loop {
        let mut entry = libc::pollfd { fd, events: libc::POLLOUT, revents: 0 };
        match next!(poll(&raw mut entry, 1 as libc::nfds_t, millis)) {
            0i32 => return Err(Errno::AGAIN),
            1.. => return Ok(()),
            _ if errno() == Errno::INTR && timeout.is_none() && restarts() => {}
            _ => return Err(errno()),
        }
    }
}
