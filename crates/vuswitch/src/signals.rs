//! The signals that stop a command, or reload the switch.
//!
//! `exec` keeps a signal only while it is pending, and not once any thread has taken it for a handler. So there are no
//! handlers: every thread blocks these signals for good, and each stays pending until it is about to be acted on.

use std::io;
use std::os::fd::{AsRawFd, RawFd};

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

const STOP_SIGNALS: [Signal; 2] = [Signal::SIGINT, Signal::SIGTERM];

/// Has a new thread call `stop` at the first SIGINT or SIGTERM. Call before any other thread is started.
pub fn on_stop_signal(stop: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let set = SigSet::from_iter(STOP_SIGNALS);
    set.thread_block()?;
    let wait = move || {
        if set.wait().is_ok() {
            stop();
        }
    };
    std::thread::Builder::new().name("signals".to_owned()).spawn(wait).map(drop)
}

/// The daemon's signals. Its descriptor is readable while one is pending.
pub struct PendingSignals(SignalFd);

pub enum SignalOrder {
    Reload,
    /// The process had been stopped, as by Ctrl-Z.
    Continue,
    Stop,
}

impl PendingSignals {
    /// Call before any other thread is started.
    pub fn block() -> io::Result<Self> {
        let set = SigSet::from_iter(STOP_SIGNALS) | Signal::SIGHUP | Signal::SIGCONT;
        set.thread_block()?;
        Ok(Self(SignalFd::with_flags(&set, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?))
    }

    pub fn is_empty(&self) -> bool {
        poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&Timespec::default())) == Ok(0)
    }

    pub fn take(&self) -> Option<SignalOrder> {
        let signal = self.0.read_signal().ok()??;
        Some(match Signal::try_from(signal.ssi_signo as i32) {
            Ok(Signal::SIGHUP) => SignalOrder::Reload,
            Ok(Signal::SIGCONT) => SignalOrder::Continue,
            _ => SignalOrder::Stop,
        })
    }
}

impl AsRawFd for PendingSignals {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
