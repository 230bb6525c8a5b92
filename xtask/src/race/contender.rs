//! A switch and its guest, frozen except while they are measured.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use tempfile::TempDir;

use super::guest::LoadGenerator;
use super::process::{ProcessGroup, wait_for};
use super::switch::SwitchKind;
use super::{RaceOptions, RacePrograms};

/// A contender's processes, and the folder with their sockets and log.
pub struct ContenderProcesses {
    // Declared first, so that they end before their folder goes.
    pub processes: Vec<ProcessGroup>,
    folder: TempDir,
}

impl ContenderProcesses {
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
        self.processes.push(ProcessGroup::spawn(command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log))?);
        Ok(())
    }

    pub fn await_file(&mut self, path: &Path) -> Result<()> {
        wait_for(&path.display().to_string(), || {
            for ProcessGroup(child) in &mut self.processes {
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
    guest: LoadGenerator,
    processes: ContenderProcesses,
}

impl Contender {
    pub fn start(name: &str, options: &RaceOptions, programs: &RacePrograms) -> Result<Self> {
        let switch = SwitchKind::named(name);
        let mut processes = ContenderProcesses::new()?;
        let started = match options.host {
            Some(race) => race.start(&switch, &mut processes, options, programs),
            None => switch.start(&mut processes, options, programs),
        };
        let guest = started
            .and_then(|()| LoadGenerator::start(&mut processes, options, programs))
            .with_context(|| processes.failure_of(name))?;
        sleep(switch.time_to_notice_queues());
        processes.signal(Signal::STOP);
        Ok(Self { name: name.to_owned(), guest, processes })
    }

    /// Runs one slice, and returns its rate in millions of frames a second.
    pub fn sample(&mut self, size: u16) -> Result<f64> {
        self.processes.signal(Signal::CONT);
        let rate = self.guest.measure(size).with_context(|| self.processes.failure_of(&self.name))?;
        self.processes.signal(Signal::STOP);
        Ok(rate)
    }
}
