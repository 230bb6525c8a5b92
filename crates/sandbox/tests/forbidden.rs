//! What each sandbox forbids works before it, and fails inside it.

use std::fs::File;
use std::io;
use std::net::UdpSocket;
use std::os::unix::net::UnixDatagram;
use std::process::Command;
use std::sync::{LazyLock, mpsc};
use std::thread;

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use rustix::process::{Pid, getppid, test_kill_process};
use vuswitch_sandbox::{SetterSockets, confine_setter, confine_worker};

type ForbiddenCall = (&'static str, fn() -> io::Result<()>);

static PARENT: LazyLock<Pid> = LazyLock::new(|| getppid().expect("there is a parent"));

const FORBIDDEN: [ForbiddenCall; 6] = [
    ("open a file", open_a_file),
    ("make an IP socket", || UdpSocket::bind("127.0.0.1:0").map(drop)),
    ("make a Unix socket", || UnixDatagram::unbound().map(drop)),
    ("run a program", || Command::new("true").status().map(drop)),
    ("signal another process", || Ok(test_kill_process(*PARENT)?)),
    ("map executable memory", || {
        let access = ProtFlags::READ | ProtFlags::EXEC;
        // SAFETY: the kernel chooses the address, and the page is never used.
        Ok(unsafe { mmap_anonymous(std::ptr::null_mut(), 4096, access, MapFlags::PRIVATE) }.map(drop)?)
    }),
];

fn open_a_file() -> io::Result<()> {
    File::open("/etc/passwd").map(drop)
}

fn expect_all_to_fail() {
    for (what, attempt) in FORBIDDEN {
        assert_eq!(attempt().map_err(|error| error.raw_os_error()), Err(Some(libc::EPERM)), "{what}");
    }
}

fn expect_all_to_work() {
    for (what, attempt) in FORBIDDEN {
        attempt().expect(what);
    }
}

fn a_worker_is_confined_and_other_threads_are_not() {
    let worker = thread::spawn(|| {
        confine_worker().unwrap();
        expect_all_to_fail();
    });
    worker.join().unwrap();
    expect_all_to_work();
}

fn every_thread_of_a_setter_is_confined() {
    let (go, wait) = mpsc::channel();
    let start = || {
        assert_eq!(open_a_file().unwrap_err().raw_os_error(), Some(libc::EACCES), "Landlock holds without seccomp");
        Ok(thread::spawn(move || wait.recv().map(|()| expect_all_to_fail())))
    };
    let (earlier, gaps) = confine_setter(SetterSockets::Given, start).unwrap();
    assert_eq!(gaps, [""; 0]);
    expect_all_to_fail();
    go.send(()).unwrap();
    earlier.join().unwrap().unwrap();
    thread::spawn(expect_all_to_fail).join().unwrap();
}

fn main() {
    expect_all_to_work();
    a_worker_is_confined_and_other_threads_are_not();
    every_thread_of_a_setter_is_confined();
}
