//! A second process that keeps the agent's pins if that is killed, until the switch has let go of them.
//!
//! The two share one table of descriptors, so whatever the agent has open stays open while either lives.

use std::io;
use std::os::fd::{BorrowedFd, RawFd};

use nix::sys::signal::SigSet;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::net::{RecvFlags, Shutdown, recv, shutdown};
use rustix::process::{Pid, PidfdFlags, WaitOptions, getpid, pidfd_open, waitpid};

/// `switch` is the number under which the agent has each of its connections to the switch. Both stay open for ever.
pub fn start(listener: RawFd, switch: RawFd) -> io::Result<()> {
    // SAFETY: the number stays open.
    let switch = unsafe { BorrowedFd::borrow_raw(switch) };
    let agent = pidfd_open(getpid(), PidfdFlags::empty())?;
    let spawn = move || {
        // SAFETY: the child has a copy of the memory, and makes only system calls, so it needs no other thread's lock.
        match unsafe { libc::syscall(libc::SYS_clone, libc::CLONE_FILES | libc::SIGCHLD, 0, 0, 0, 0) } {
            0 => keep(&agent, listener, switch),
            pid => Pid::from_raw(pid.max(0) as i32).ok_or_else(io::Error::last_os_error),
        }
    };
    let mut keeper = spawn()?;
    std::thread::Builder::new().spawn(move || {
        loop {
            let _ = retry_on_intr(|| waitpid(Some(keeper), WaitOptions::empty()));
            keeper = spawn().unwrap_or_else(|_| {
                std::thread::sleep(std::time::Duration::from_secs(1));
                keeper
            });
        }
    })?;
    Ok(())
}

fn keep(agent: &impl std::os::fd::AsFd, listener: RawFd, switch: BorrowedFd<'_>) -> ! {
    // Whatever ends the agent by its name, its group or its terminal must not end this too.
    let _ = SigSet::all().thread_block();
    let _ = rustix::process::setsid();
    let _ = rustix::thread::set_name(c"vuswitch-pins");
    let _ = retry_on_intr(|| poll(&mut [PollFd::new(agent, PollFlags::IN)], None));
    // SAFETY: its owner has died, and nothing here uses it. The next agent needs its name.
    unsafe { rustix::io::close(listener) };
    let _ = shutdown(switch, Shutdown::Write);
    while matches!(recv(switch, &mut [0; 4096][..], RecvFlags::empty()), Ok((1.., _)) | Err(rustix::io::Errno::AGAIN)) {
    }
    // SAFETY: it ends the process, and runs no handler of the agent's.
    unsafe { libc::_exit(0) }
}
