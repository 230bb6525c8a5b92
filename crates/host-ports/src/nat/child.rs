//! The process that runs libslirp.

use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use vuswitch_port_runtime::{ChildProcess, Reaping};

use super::forward::PortForward;

const LONGEST_START: Duration = Duration::from_secs(20);
const F_SETSIG: libc::c_int = 10;
const CAP_NET_BIND_SERVICE: libc::c_ulong = 10;

/// An ARP probe for the gateway, behind its length. Its sender has no IP address, so nothing is learned from it.
const PROBE: &[u8; 46] = b"\0\0\0\x2a\xff\xff\xff\xff\xff\xff\x02\0\0\0\0\0\x08\x06\
                           \0\x01\x08\0\x06\x04\0\x01\x02\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x0a\0\x02\x02";

/// Returns once the child answers on the socket, and so listens on its forwarded ports.
pub(super) fn start(forwards: &[PortForward]) -> io::Result<(ChildProcess, UnixStream)> {
    let (mut socket, theirs) = UnixStream::pair()?;
    let (stderr, their_stderr) = io::pipe()?;
    let usual = format!("qemu-system-{}", std::env::consts::ARCH);
    let spawn = |program: &str| {
        let mut qemu = command(program, forwards, theirs.as_raw_fd());
        qemu.stderr(their_stderr.try_clone()?);
        ChildProcess::spawn(qemu, "PATH", Reaping::InDrop)
    };
    // The second is where Red Hat keeps it.
    let child = spawn(&usual).or_else(|error| spawn("/usr/libexec/qemu-kvm").map_err(|_| error));
    let child = child.map_err(|error| {
        io::Error::other(format!("cannot run {usual}, which does the NAT: {error}; install QEMU, or mend PATH"))
    })?;
    drop((theirs, their_stderr));
    if await_answer(&mut socket).is_err() {
        drop(child);
        return Err(failure(stderr));
    }
    // What it says from now on is about guests' packets, and goes nowhere.
    Ok((child, socket))
}

fn command(program: &str, forwards: &[PortForward], socket: RawFd) -> Command {
    let mut qemu = Command::new(program);
    qemu.args(["-name", "vuswitch-nat", "-machine", "none", "-nodefaults", "-no-user-config", "-display", "none"]);
    // It runs no code, but insists on a buffer for some. A service may not have memory that is writable and executable.
    qemu.args(["-accel", "tcg,tb-size=1,split-wx=on"]);
    qemu.args(["-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"]);
    let forwards: String = forwards.iter().map(PortForward::qemu_option).collect();
    qemu.args(["-netdev", &format!("user,id=nat{forwards}"), "-netdev", &format!("socket,id=switch,fd={socket}")]);
    qemu.args(["-netdev", "hubport,id=a,hubid=0,netdev=nat", "-netdev", "hubport,id=b,hubid=0,netdev=switch"]);
    // SAFETY: `prepare` makes only system calls, and neither allocates nor takes a lock.
    unsafe { qemu.pre_exec(move || prepare(socket)) };
    qemu
}

/// Runs in the child, and has the kernel kill it when its standard input, the lifeline, closes.
fn prepare(socket: RawFd) -> io::Result<()> {
    let fcntl = |fd, command, argument: libc::c_int| {
        // SAFETY: each command below takes a number, and touches no memory.
        if unsafe { libc::fcntl(fd, command, argument) } < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    };
    vuswitch_sandbox::unblock_stop_signals()?;
    fcntl(socket, libc::F_SETFD, 0)?;
    fcntl(libc::STDIN_FILENO, libc::F_SETOWN, rustix::process::getpid().as_raw_pid())?;
    fcntl(libc::STDIN_FILENO, F_SETSIG, libc::SIGKILL)?;
    fcntl(libc::STDIN_FILENO, libc::F_SETFL, libc::O_ASYNC)?;
    // It parses what guests send, so it gets no privilege that the switch has for other ports. Dropping from the
    // bounding set matters only to root, and is refused to others.
    for capability in (0..64).filter(|&capability| capability != CAP_NET_BIND_SERVICE) {
        let lower = libc::PR_CAP_AMBIENT_LOWER as libc::c_ulong;
        let none: libc::c_ulong = 0;
        // SAFETY: both calls take numbers, and touch no memory.
        unsafe {
            libc::prctl(libc::PR_CAP_AMBIENT, lower, capability, none, none);
            libc::prctl(libc::PR_CAPBSET_DROP, capability, none, none, none);
        }
    }
    Ok(rustix::thread::set_no_new_privs(true)?)
}

fn await_answer(socket: &mut UnixStream) -> io::Result<()> {
    socket.set_read_timeout(Some(LONGEST_START))?;
    socket.write_all(PROBE)?;
    let mut len = [0; 4];
    socket.read_exact(&mut len)?;
    io::copy(&mut socket.take(u32::from_be_bytes(len).into()), &mut io::sink()).map(drop)
}

fn failure(stderr: io::PipeReader) -> io::Error {
    let mut output = Vec::new();
    // Whatever the program started may still have the pipe.
    let _ = rustix::fs::fcntl_setfl(&stderr, rustix::fs::OFlags::NONBLOCK);
    let _ = stderr.take(64 << 10).read_to_end(&mut output);
    let output = String::from_utf8_lossy(&output);
    let last = output.lines().last().unwrap_or_default();
    io::Error::other(match last.split_once("forwarding rule ") {
        Some((_, rule)) => format!(
            "cannot listen for the forward {}; choose a free port from 1024 up, on an address of this host",
            rule.escape_debug().to_string().replace("\\'", "")
        ),
        None => format!("QEMU did not start the NAT, and said {last:?}; install one that has libslirp and seccomp"),
    })
}
