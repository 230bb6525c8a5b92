//! Keeps a contender's devices away from the host's.

use std::fs::{self, File};
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

/// A network namespace, which lasts while this or anything in it does.
pub struct RaceNamespace(pub File);

impl RaceNamespace {
    /// Moves this thread, and what it starts from now on, into a new one.
    pub fn enter_new() -> Result<Self> {
        // SAFETY: the table of descriptors stays shared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.context("cannot make a namespace: run the race as root")?;
        // Devices then send nothing unasked. A kernel without IPv6 has no such file.
        let _ = fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1");
        Self::current()
    }

    pub fn current() -> Result<Self> {
        Ok(Self(File::open("/proc/thread-self/ns/net")?))
    }

    pub fn enter(&self) -> Result<()> {
        Ok(move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network))?)
    }
}
