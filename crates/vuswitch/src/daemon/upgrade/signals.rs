//! The signals that stop or reload the switch.
//!
//! `exec` keeps a signal only while it is pending, and not once any thread has taken it for a handler. So every thread
//! blocks these for good, and each stays pending until the switch is about to act on it.

use std::io;

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub struct Signals(AsyncFd<SignalFd>);

#[derive(PartialEq)]
pub enum Order {
    Reload,
    Stop,
}

impl Signals {
    /// Call before any other thread is started.
    pub fn block() -> io::Result<Self> {
        let set = SigSet::from_iter([Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM]);
        set.thread_block()?;
        let signals = SignalFd::with_flags(&set, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        // SAFETY: a `SignalFd` owns its one descriptor until it is dropped.
        Ok(Self(unsafe { AsyncFd::register_with_interest(signals, Interest::READABLE) }?))
    }

    pub async fn next(&self) -> io::Result<Order> {
        let read = |signals: &SignalFd| signals.read_signal()?.ok_or(io::ErrorKind::WouldBlock.into());
        let signal = self.0.async_io(Interest::READABLE, read).await?;
        Ok(if signal.ssi_signo == Signal::SIGHUP as u32 { Order::Reload } else { Order::Stop })
    }
}
