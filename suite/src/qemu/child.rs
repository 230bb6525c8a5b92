//! A program that a test talks to, line by line.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, geteuid, kill_process_group, set_parent_process_death_signal};

/// How long an emulated machine may take over one step, on a host that is busy with much else.
pub const GUEST_PATIENCE: Duration = Duration::from_secs(120);

/// Whom a program runs as.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct UnixUser {
    pub uid: u32,
    pub gid: u32,
}

impl UnixUser {
    /// The user of the tests.
    pub fn current() -> Self {
        Self { uid: geteuid().as_raw(), gid: rustix::process::getegid().as_raw() }
    }

    /// `nobody` if the tests run as root. Anyone else is unprivileged already, and can be nobody else.
    pub fn unprivileged() -> Self {
        if geteuid().is_root() { Self { uid: 65534, gid: 65534 } } else { Self::current() }
    }

    pub fn take_over(self, path: &Path) {
        std::os::unix::fs::chown(path, Some(self.uid), Some(self.gid)).expect("the file is ours to give");
    }
}

/// A child that is killed on drop, with its process group if it leads one, or when the thread that started it ends.
pub struct ChildConsole {
    name: String,
    process: process::Child,
    lines: Receiver<String>,
}

impl ChildConsole {
    pub fn spawn(command: &mut Command, user: UnixUser) -> Self {
        Self::spawn_with_death_signal(command, user, Signal::KILL)
    }

    /// The child gets `signal` when the thread that started it ends.
    pub(crate) fn spawn_with_death_signal(command: &mut Command, user: UnixUser, signal: Signal) -> Self {
        let name = command.get_program().to_string_lossy().into_owned();
        command.uid(user.uid).gid(user.gid).stdin(Stdio::piped()).stdout(Stdio::piped());
        // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
        unsafe { command.pre_exec(move || Ok(set_parent_process_death_signal(Some(signal))?)) };
        let mut process = command
            .spawn()
            .unwrap_or_else(|error| panic!("cannot run {name}: {error}; `cargo xtask test` installs it"));

        let output = BufReader::new(process.stdout.take().expect("it is piped"));
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            let mut lines = output.split(b'\n').map_while(Result::ok);
            lines.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).trim_end().to_owned()))
        });
        Self { name, process, lines }
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }

    #[track_caller]
    pub fn say(&self, line: &str) {
        let mut input = self.process.stdin.as_ref().expect("it is piped");
        input.write_all(format!("{line}\n").as_bytes()).expect("the program is running");
    }

    /// Reads up to a line that contains `marker`. Returns what came before that line, and what follows the marker.
    #[track_caller]
    pub fn read_until(&self, marker: &str) -> (String, String) {
        let deadline = Instant::now() + GUEST_PATIENCE;
        let mut before = String::new();
        loop {
            let line = match self.lines.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(line) => line,
                Err(error) => panic!("{} never said {marker:?} ({error}), but only:\n{before}", self.name),
            };
            if let Some((_, rest)) = line.split_once(marker) {
                return (before, rest.to_owned());
            }
            before += &line;
            before.push('\n');
        }
    }
}

impl Drop for ChildConsole {
    fn drop(&mut self) {
        // Errors mean that it is gone already, or leads no group. It is not reaped yet, so the id is still its own.
        let _ = kill_process_group(Pid::from_child(&self.process), Signal::KILL);
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Shows the end of a log if the test has failed.
pub fn show_on_failure(title: &str, log: &Path) {
    if thread::panicking() {
        let text = String::from_utf8_lossy(&std::fs::read(log).unwrap_or_default()).into_owned();
        let lines: Vec<_> = text.lines().collect();
        eprintln!("--- {title} ---\n{}", lines[lines.len().saturating_sub(30)..].join("\n"));
    }
}
