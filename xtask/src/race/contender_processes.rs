//! One contender's processes.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::process::Signal;
use tempfile::TempDir;

use super::process::{ProcessGroup, wait_for};

/// A contender's processes, and the folder with their sockets and log.
pub struct ContenderProcesses {
    // Declared first, so that they end before their folder goes.
    pub groups: Vec<ProcessGroup>,
    folder: TempDir,
}

impl ContenderProcesses {
    pub fn new() -> Result<Self> {
        Ok(Self { groups: Vec::new(), folder: TempDir::with_prefix("vuswitch-race-")? })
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
        self.groups.push(ProcessGroup::spawn(command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log))?);
        Ok(())
    }

    pub fn await_file(&mut self, path: &Path) -> Result<()> {
        wait_for(&path.display().to_string(), || {
            for ProcessGroup(child) in &mut self.groups {
                ensure!(child.try_wait()?.is_none(), "the switch ended");
            }
            sleep(Duration::from_millis(20));
            Ok(path.exists().then_some(()))
        })
    }

    pub fn signal(&self, signal: Signal) {
        for group in &self.groups {
            group.signal(signal);
        }
    }

    /// Of every process but the guest, which was started last.
    pub fn switch_cpu_time(&self) -> Result<Duration> {
        self.groups.iter().rev().skip(1).map(|group| cpu_time(group.0.id())).sum()
    }

    pub fn failure_of(&self, name: &str) -> String {
        let log = fs::read(self.folder().join("log")).unwrap_or_default();
        let tail = String::from_utf8_lossy(&log[log.len().saturating_sub(600)..]);
        format!("{name} did not finish the race\n{}", tail.trim_end())
    }
}

/// Of a process and its descendants.
fn cpu_time(pid: u32) -> Result<Duration> {
    let mut total = Duration::ZERO;
    for task in fs::read_dir(format!("/proc/{pid}/task"))? {
        let task = task?.path();
        let times = fs::read_to_string(task.join("schedstat"))?;
        total += Duration::from_nanos(times.split(' ').next().unwrap_or_default().parse()?);
        for child in fs::read_to_string(task.join("children"))?.split_whitespace() {
            total += cpu_time(child.parse()?)?;
        }
    }
    Ok(total)
}
