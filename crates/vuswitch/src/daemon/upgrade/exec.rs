//! The system calls around an `exec` that keeps descriptors.

use std::ffi::{CString, OsStr, OsString};
use std::io::{self, Read};
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{
    Pid, Signal, WaitOptions, getpid, getppid, kill_process, set_parent_process_death_signal, waitpid,
};

/// Replaces this process with `binary`, with the same command line and one more variable. It returns
/// only if that fails, with everything as it was. `descriptors` must be open, and stay so meanwhile.
pub fn exec(binary: &Path, (name, value): (&str, String), descriptors: &[RawFd]) -> io::Error {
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

/// Takes a descriptor that the old binary kept open. Each number must be adopted once, and before this
/// process has opened anything that could have it.
pub fn adopt(number: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: setting the flags of a descriptor that is not open only fails.
    if number <= libc::STDERR_FILENO || unsafe { libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC) } < 0 {
        return Err(io::Error::other(format!("descriptor {number} is not open")));
    }
    // SAFETY: it is open, it came through the `exec`, and nothing else in this process knows of it.
    Ok(unsafe { OwnedFd::from_raw_fd(number) })
}

/// The file that this process was started from. A link in its path may lead elsewhere by now.
pub fn own_file() -> Option<PathBuf> {
    std::path::absolute(OsStr::from_bytes(rustix::param::linux_execfn().to_bytes())).ok()
}

/// A child that shares this process's address space, and only sleeps.
///
/// Tearing down guests' mappings and the AIO contexts takes tens of milliseconds. While the child has
/// the address space, that does not happen within the `exec`, but when the child is ended afterwards.
/// It has no descriptor and ends with this process, so that it keeps nothing from a switch that starts after a crash.
pub struct Holder {
    pub pid: Pid,
    _stack: Vec<u8>,
}

impl Holder {
    /// Call with the switch's signals blocked, so that none of them ends the child.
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
        // SAFETY: the child runs `sleep` on a stack that outlives it. The only other memory that it can touch is this
        // thread's `errno`, while this thread waits for it below.
        let pid = unsafe { libc::clone(sleep, top.cast(), libc::CLONE_VM | libc::SIGCHLD, parent) };
        let holder = Self { pid: Pid::from_raw(pid.max(0))?, _stack: stack };
        // The pipe ends once the child has closed its descriptors.
        drop(open);
        let _ = closed.read_to_end(&mut Vec::new());
        Some(holder)
    }

    /// The one that the old binary started.
    pub fn inherit(pid: i32) -> Option<Self> {
        Some(Self { pid: Pid::from_raw(pid.max(0))?, _stack: Vec::new() })
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        // It is our child and has not been waited for, so the id is still its own.
        let _ = kill_process(self.pid, Signal::KILL);
        while waitpid(Some(self.pid), WaitOptions::empty()).is_err_and(|error| error == rustix::io::Errno::INTR) {}
    }
}
