//! The child processes of ports: setters and gateways.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::sync::Mutex;

use nix::sys::signal::{SigSet, SigmaskHow, Signal::SIGHUP};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::handover::{FdExporter, InheritedFds, SavedFd};
use crate::sync::{lock, spawn_thread};

static UNREAPED: Mutex<BTreeSet<i32>> = Mutex::new(BTreeSet::new());

/// Who waits for a child that has been killed.
#[derive(Clone, Copy)]
pub enum Reaping {
    /// Whoever drops it, so that what the child held is free afterwards.
    InDrop,
    /// A thread of its own. The kernel takes tens of milliseconds to end a process that has an AIO context.
    InBackground,
}

/// Dropping it kills the child.
pub struct ChildProcess {
    /// Not waited for until this is dropped, so the id stays its own.
    pid: Pid,
    /// The other end of its standard input. The child must end when this closes: a parent-death signal would not
    /// last through an upgrade.
    pub lifeline: OwnedFd,
    reaping: Reaping,
}

impl ChildProcess {
    /// The child gets no way to write to the switch's standard output, and of the environment, which may hold
    /// secrets, only `kept_variable`. A reload that is sent to the switch's whole process group leaves it running.
    pub fn spawn(mut command: Command, kept_variable: &str, reaping: Reaping) -> io::Result<Self> {
        let (lifeline, theirs) = UnixStream::pair()?;
        command.env_clear().envs(std::env::vars_os().filter(|(name, _)| name == kept_variable));
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        // The child inherits this thread's mask, and so is covered from its first instruction on.
        let mask = SigSet::from(SIGHUP).thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let child = command.spawn();
        // It fails only for arguments that are not valid.
        let _ = mask.thread_set_mask();
        Ok(Self { pid: Pid::from_child(&child?), lifeline: lifeline.into(), reaping })
    }

    pub fn pid(&self) -> i32 {
        self.pid.as_raw_pid()
    }

    pub fn save(&self, exporter: &mut FdExporter) -> (i32, SavedFd) {
        (self.pid(), exporter.keep(&self.lifeline))
    }

    pub fn resume(pid: i32, lifeline: SavedFd, inherited: &mut InheritedFds, reaping: Reaping) -> io::Result<Self> {
        let pid = Pid::from_raw(pid.max(0)).ok_or(io::ErrorKind::InvalidData)?;
        Ok(Self { pid, lifeline: inherited.claim(lifeline)?, reaping })
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        kill_child(self.pid, self.reaping);
    }
}

/// Nobody may have waited for the child, or the id could be another's.
pub fn kill_child(pid: Pid, reaping: Reaping) {
    let _ = kill_process(pid, Signal::KILL);
    match reaping {
        Reaping::InDrop => reap(pid),
        Reaping::InBackground => reap_in_background(pid.as_raw_pid()),
    }
}

fn reap(pid: Pid) {
    // It fails only if the last binary's thread had just succeeded.
    let _ = retry_on_intr(|| waitpid(Some(pid), WaitOptions::empty()));
}

pub fn reap_in_background(pid: i32) {
    let Some(child) = Pid::from_raw(pid.max(0)) else { return };
    lock(&UNREAPED).insert(pid);
    let reaper = spawn_thread("reaper", move || {
        reap(child);
        lock(&UNREAPED).remove(&pid);
    });
    if let Err(error) = reaper {
        tracing::warn!("cannot wait for a child process that has ended: {error}");
    }
}

/// The children that are still waited for. An upgrade ends those threads, so the next binary must reap them.
pub fn unreaped_children() -> Vec<i32> {
    lock(&UNREAPED).iter().copied().collect()
}
