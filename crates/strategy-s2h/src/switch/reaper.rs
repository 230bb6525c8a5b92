//! Waits for setters that have been killed. The kernel takes tens of milliseconds to end a process that has
//! an AIO context, so each gets a thread.

use std::collections::BTreeSet;
use std::sync::Mutex;

use rustix::io::retry_on_intr;
use rustix::process::{Pid, WaitOptions, waitpid};

use crate::{lock, spawn};

static DYING: Mutex<BTreeSet<i32>> = Mutex::new(BTreeSet::new());

/// Waits for a child in the background.
pub fn reap_setter(pid: i32) {
    let Some(child) = Pid::from_raw(pid.max(0)) else { return };
    lock(&DYING).insert(pid);
    let reap = move || {
        // It fails only if the last binary's thread had just succeeded.
        let _ = retry_on_intr(|| waitpid(Some(child), WaitOptions::empty()));
        lock(&DYING).remove(&pid);
    };
    if let Err(error) = spawn("reaper", reap) {
        tracing::warn!("cannot wait for a setter that has ended: {error}");
    }
}

/// The children that are still waited for. An upgrade ends those threads, so the next binary must reap them.
pub fn dying_setters() -> Vec<i32> {
    lock(&DYING).iter().copied().collect()
}
