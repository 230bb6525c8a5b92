//! A switch and its guest, frozen except while they are measured.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use tempfile::TempDir;

use super::guest::Guest;
use super::process::{Group, wait_for};
use super::switch::Switch;
use super::{Options, Programs};

/// A contender's processes, and the folder with their sockets and log.
pub struct Lane {
    // Declared first, so that they end before their folder goes.
    pub processes: Vec<Group>,
    folder: TempDir,
}

impl Lane {
    pub fn new() -> Result<Self> {
        Ok(Self { processes: Vec::new(), folder: TempDir::with_prefix("vuswitch-race-")? })
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn sockets(&self) -> [PathBuf; 2] {
        ["a", "b"].map(|name| self.folder().join(name))
    }

    /// Starts a program whose output goes to the log.
    pub fn spawn(&mut self, command: &mut Command) -> Result<()> {
        let log = File::options().create(true).append(true).open(self.folder().join("log"))?;
        self.processes.push(Group::spawn(command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log))?);
        Ok(())
    }

    pub fn await_file(&mut self, path: &Path) -> Result<()> {
        wait_for(&path.display().to_string(), || {
            for Group(child) in &mut self.processes {
                ensure!(child.try_wait()?.is_none(), "the switch ended");
            }
            sleep(Duration::from_millis(20));
            Ok(path.exists().then_some(()))
        })
    }

    pub fn signal(&self, signal: Signal) {
        self.processes.iter().for_each(|group| group.signal(signal));
    }

    pub fn failure_of(&self, name: &str) -> String {
        let log = fs::read(self.folder().join("log")).unwrap_or_default();
        let tail = String::from_utf8_lossy(&log[log.len().saturating_sub(600)..]);
        format!("{name} did not finish the race\n{}", tail.trim_end())
    }
}

pub struct Contender {
    name: String,
    guest: Guest,
    lane: Lane,
}

impl Contender {
    pub fn start(name: &str, options: &Options, programs: &Programs) -> Result<Self> {
        let switch = Switch::named(name);
        let mut lane = Lane::new()?;
        let started = match options.host {
            Some(race) => race.start(&switch, &mut lane, options, programs),
            None => switch.start(&mut lane, options, programs),
        };
        let guest =
            started.and_then(|()| Guest::start(&mut lane, options, programs)).with_context(|| lane.failure_of(name))?;
        sleep(switch.time_to_notice_queues());
        lane.signal(Signal::STOP);
        Ok(Self { name: name.to_owned(), guest, lane })
    }

    /// Runs one slice, and returns its rate in millions of frames a second.
    pub fn sample(&mut self, size: u16) -> Result<f64> {
        self.lane.signal(Signal::CONT);
        let rate = self.guest.measure(size).with_context(|| self.lane.failure_of(&self.name))?;
        self.lane.signal(Signal::STOP);
        Ok(rate)
    }
}
