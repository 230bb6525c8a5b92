//! The sandboxes of vuswitch's workers, setters and gateways. A forbidden system call fails with `EPERM`.
//!
//! This crate is internal to vuswitch and makes no promise of stability.

mod calls;

use std::io;

use landlock::{ABI, Access, AccessFs, AccessNet, BitFlags, Ruleset, RulesetAttr, RulesetError, RulesetStatus, Scope};
use nix::sys::signal::{SigSet, Signal};
use rustix::process::{DumpableBehavior, Gid, Uid, geteuid, set_dumpable_behavior};
use rustix::thread::{
    CapabilitySet, CapabilitySets, set_capabilities, set_thread_gid, set_thread_groups, set_thread_uid,
};
use seccompiler::BpfProgram;

pub use calls::SetterSockets;

const KNOWN: ABI = ABI::V6;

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
    confine_process("setter", AccessNet::from_all(KNOWN), start, || calls::of_setter(sockets))
}

/// Like [`confine_setter`], for a gateway, which may open IP sockets and no others. If it is root, it becomes nobody.
pub fn confine_gateway<T>(start: impl FnOnce() -> io::Result<T>) -> io::Result<(T, Vec<String>)> {
    const NOBODY: u32 = 65_534;
    if geteuid().is_root() {
        // These fail for a root without those capabilities, and in a user namespace that has no other user.
        let _ = set_thread_groups(&[]);
        let _ = set_thread_gid(Gid::from_raw(NOBODY));
        let _ = set_thread_uid(Uid::from_raw(NOBODY));
    }
    confine_process("gateway", AccessNet::BindTcp.into(), start, || Ok([calls::of_gateway()?]))
}

fn confine_process<T, const N: usize>(
    who: &str,
    forbidden: BitFlags<AccessNet>,
    start: impl FnOnce() -> io::Result<T>,
    filters: impl FnOnce() -> Result<[BpfProgram; N], seccompiler::Error>,
) -> io::Result<(T, Vec<String>)> {
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let none = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    let mut gaps = Vec::new();
    if !matches!(forbid_files(forbidden), Ok(RulesetStatus::FullyEnforced | RulesetStatus::PartiallyEnforced)) {
        gaps.push(format!("Landlock is not available, so only seccomp keeps the {who} from files"));
    }
    let started = start()?;
    if let Err(error) =
        filters().and_then(|all| all.iter().try_for_each(|it| seccompiler::apply_filter_all_threads(it)))
    {
        gaps.push(format!("seccomp is not available ({error}), so the {who} may make any system call"));
    }
    Ok((started, gaps))
}

/// Call in a child of the switch, which inherits `SIGINT` and `SIGTERM` blocked. It is safe between `fork` and `exec`.
pub fn unblock_stop_signals() -> io::Result<()> {
    Ok(SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]).thread_unblock()?)
}

fn forbid_files(also: BitFlags<AccessNet>) -> Result<RulesetStatus, RulesetError> {
    let rules = Ruleset::default().handle_access(AccessFs::from_all(KNOWN))?.handle_access(also)?;
    Ok(rules.scope(Scope::from_all(KNOWN))?.create()?.restrict_self()?.ruleset)
}
