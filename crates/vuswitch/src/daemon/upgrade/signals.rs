//! Carries the signals that stop or reload the switch across an upgrade.
//!
//! `exec` keeps a signal only while it is blocked and pending, and not once any thread's handler has taken it.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use nix::sys::signal::{SigSet, Signal, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// These have handlers. Blocking them for good would make the switch's children deaf to them.
const STOPS: [Signal; 2] = [Signal::SIGINT, Signal::SIGTERM];

static MUST_STOP: AtomicBool = AtomicBool::new(false);
static IS_DEFERRED: AtomicBool = AtomicBool::new(false);

/// SIGHUP. Every thread blocks it, so it stays pending until a reload is about to begin.
pub struct HangUps(AsyncFd<SignalFd>);

impl HangUps {
    pub async fn next(&self) -> io::Result<()> {
        let read = |signals: &SignalFd| signals.read_signal()?.map(drop).ok_or(io::ErrorKind::WouldBlock.into());
        self.0.async_io(Interest::READABLE, read).await
    }
}

/// Call in the main thread, before it starts any other.
pub fn note_signals() -> io::Result<HangUps> {
    for signal in STOPS {
        // SAFETY: `note_stop` uses only atomics and system calls, which a signal handler may.
        unsafe { signal_hook::low_level::register(signal as _, note_stop) }?;
    }
    let hang_up = SigSet::from(Signal::SIGHUP);
    hang_up.thread_block()?;
    let signals = SignalFd::with_flags(&hang_up, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
    // SAFETY: a `SignalFd` owns its one descriptor until it is dropped.
    Ok(HangUps(unsafe { AsyncFd::register_with_interest(signals, Interest::READABLE) }?))
}

fn note_stop() {
    MUST_STOP.store(true, SeqCst);
    if IS_DEFERRED.load(SeqCst) {
        let main_thread = rustix::process::getpid().as_raw_pid();
        // SAFETY: the call takes numbers, and touches no memory.
        unsafe { libc::syscall(libc::SYS_tgkill, main_thread, main_thread, libc::SIGTERM) };
    }
}

/// Keeps a request to stop waiting for the main thread, while the process has no handlers.
pub(super) fn defer_signals(is_deferred: bool) {
    // The flag is set only while the signals are blocked, or this thread's handler would signal itself for ever.
    // Changing the mask fails only for arguments that are not valid.
    if is_deferred {
        let _ = SigSet::from_iter(STOPS).thread_block();
        IS_DEFERRED.store(true, SeqCst);
    } else {
        IS_DEFERRED.store(false, SeqCst);
        let _ = SigSet::from_iter(STOPS).thread_unblock();
    }
}

/// Has a request to stop that a handler took earlier wait again. The signals must be deferred.
pub(super) fn repeat_signals() {
    if MUST_STOP.load(SeqCst) {
        let _ = raise(Signal::SIGTERM);
    }
}
