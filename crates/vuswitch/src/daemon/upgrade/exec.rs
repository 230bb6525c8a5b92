//! The system calls around an `exec` that keeps descriptors.

use std::ffi::{CString, OsString};
use std::io::{self, Read};
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use nix::sys::signal::{SigSet, SigmaskHow};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, getpid, getppid, set_parent_process_death_signal, waitid};
use vuswitch_port_runtime::{Reaping, kill_child};

/// Replaces this process with `binary`, with the same command line and one more variable. It returns
/// only if that fails, with everything as it was.
///
/// # Safety
/// `descriptors` must be open, and stay so until it returns.
pub unsafe fn exec(binary: &Path, (name, value): (&str, String), descriptors: &[RawFd]) -> io::Error {
    let set_flags = |flags| {
        // SAFETY: the caller keeps the descriptors open.
        descriptors.iter().try_for_each(|&fd| fcntl_setfd(unsafe { BorrowedFd::borrow_raw(fd) }, flags))
    };
    let variables = std::env::vars_os().filter(|(other, _)| other != name).chain([(name.into(), value.into())]);
    let environment = variables.map(|(name, value)| [name, value].join("=".as_ref()));
    let attempt = || {
        let c_string = |text: OsString| CString::new(text.into_vec());
        let arguments = std::env::args_os().map(c_string).collect::<Result<Vec<_>, _>>()?;
        let environment = environment.map(c_string).collect::<Result<Vec<_>, _>>()?;
        set_flags(FdFlags::empty())?;
        // `Command::exec` would reset `SIGPIPE` for good, even if it failed.
        Ok(nix::unistd::execve(&c_string(binary.into())?, &arguments, &environment)?)
    };
    let Err(error) = attempt();
    let _ = set_flags(FdFlags::CLOEXEC);
    error
}

/// Takes a descriptor that the old binary kept open. It refuses one that this program has opened or taken already,
/// which it tells by close-on-exec.
///
/// # Safety
/// Nothing else in this process may know of a descriptor that lacks close-on-exec and has that number.
pub unsafe fn adopt(number: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: reading the flags of a descriptor that is not open only fails.
    if number <= libc::STDERR_FILENO || unsafe { libc::fcntl(number, libc::F_GETFD) } != 0 {
        return Err(io::Error::other(format!("descriptor {number} was not handed over, or is named twice")));
    }
    // SAFETY: it is open, and the caller promises that it has no other owner.
    let descriptor = unsafe { OwnedFd::from_raw_fd(number) };
    fcntl_setfd(&descriptor, FdFlags::CLOEXEC)?;
    Ok(descriptor)
}

/// A child that shares this process's address space, and only sleeps.
///
/// Tearing down guests' mappings and the AIO contexts takes tens of milliseconds. While the child has
/// the address space, that does not happen within the `exec`, but when the child is ended afterwards.
/// It has no descriptor and ends with this process, so that it keeps nothing from a switch that starts after a crash.
pub struct AddressSpaceChild {
    pub pid: Pid,
    _stack: Vec<u8>,
}

impl AddressSpaceChild {
    pub fn start() -> Option<Self> {
        // Bare system calls only, because the child has no thread-local storage of its own.
        extern "C" fn sleep(parent: *mut libc::c_void) -> libc::c_int {
            let is_tied = set_parent_process_death_signal(Some(Signal::KILL)).is_ok()
                && getppid().is_some_and(|pid| pid.as_raw_pid() as usize == parent.addr());
            // SAFETY: the child has a table of descriptors of its own, and uses none of them.
            if is_tied && unsafe { libc::syscall(libc::SYS_close_range, 0, libc::c_uint::MAX, 0) } == 0 {
                let _ = rustix::thread::nanosleep(&rustix::time::Timespec { tv_sec: 10, tv_nsec: 0 });
            }
            0
        }
        let (mut closed, open) = io::pipe().ok()?;
        let mut stack = vec![0; 64 << 10];
        let top = stack.as_mut_ptr_range().end.map_addr(|address| address & !15);
        let parent = std::ptr::without_provenance_mut(getpid().as_raw_pid() as usize);
        // The child inherits this mask, so that no handler ever runs in it.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK).ok()?;
        // SAFETY: the child runs `sleep` on a stack that outlives it. The only other memory that it can touch is this
        // thread's `errno`, while this thread waits for it below.
        let pid = unsafe { libc::clone(sleep, top.cast(), libc::CLONE_VM | libc::SIGCHLD, parent) };
        let _ = mask.thread_set_mask();
        let child = Self { pid: Pid::from_raw(pid.max(0))?, _stack: stack };
        // The pipe ends once the child has closed its descriptors.
        drop(open);
        let _ = closed.read_to_end(&mut Vec::new());
        Some(child)
    }

    /// The one that the old binary started. `None` if that is no child of this process.
    pub fn inherit(pid: i32) -> Option<Self> {
        let pid = Pid::from_raw(pid.max(0))?;
        waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT).ok()?;
        Some(Self { pid, _stack: Vec::new() })
    }
}

impl Drop for AddressSpaceChild {
    fn drop(&mut self) {
        // It is our child and has not been waited for, so the id is still its own.
        kill_child(self.pid, Reaping::InDrop);
    }
}
