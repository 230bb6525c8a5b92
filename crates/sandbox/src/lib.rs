//! The sandboxes of vuswitch's workers and setters. A forbidden system call fails with `EPERM`.
//!
//! This crate is internal to vuswitch and makes no promise of stability.

mod calls;

use std::io;

use landlock::{ABI, Access, AccessFs, AccessNet, Ruleset, RulesetAttr, RulesetError, RulesetStatus, Scope};
use nix::sys::signal::{SigSet, Signal};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};

pub use calls::SetterSockets;

/// Limits the calling thread to what a worker needs.
pub fn confine_worker() -> Result<(), String> {
    let apply = || seccompiler::apply_filter(&calls::of_worker()?);
    apply().map_err(|error| format!("seccomp is not available ({error}), so workers may make any system call"))
}

/// Closes this process to /proc and ptrace, and takes its privileges and the file system from it.
/// Then it calls `start`, and limits every thread to the system calls that a setter needs.
///
/// The process must have one thread. Besides what `start` made, it returns a sentence for each
/// mechanism that the kernel lacks.
pub fn confine_setter<T>(
    sockets: SetterSockets,
    start: impl FnOnce() -> io::Result<T>,
) -> io::Result<(T, Vec<String>)> {
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let none = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    let mut gaps = Vec::new();
    if !matches!(forbid_files(), Ok(RulesetStatus::FullyEnforced | RulesetStatus::PartiallyEnforced)) {
        gaps.push("Landlock is not available, so only seccomp keeps the setter from files".to_owned());
    }
    let started = start()?;
    let apply = || calls::of_setter(sockets)?.iter().try_for_each(|it| seccompiler::apply_filter_all_threads(it));
    if let Err(error) = apply() {
        gaps.push(format!("seccomp is not available ({error}), so the setter may make any system call"));
    }
    Ok((started, gaps))
}

/// Call in a child of the switch, which inherits `SIGINT` and `SIGTERM` blocked. It is safe between `fork` and `exec`.
pub fn unblock_stop_signals() -> io::Result<()> {
    Ok(SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]).thread_unblock()?)
}

fn forbid_files() -> Result<RulesetStatus, RulesetError> {
    const KNOWN: ABI = ABI::V6;
    let rules =
        Ruleset::default().handle_access(AccessFs::from_all(KNOWN))?.handle_access(AccessNet::from_all(KNOWN))?;
    Ok(rules.scope(Scope::from_all(KNOWN))?.create()?.restrict_self()?.ruleset)
}
