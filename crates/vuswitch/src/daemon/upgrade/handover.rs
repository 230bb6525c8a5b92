//! What one version of the switch tells the next. Every later version must read this form.
//!
//! It is a memory file: a line of JSON, then each port's backlogs. The environment names its descriptor.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::os::fd::RawFd;

use anyhow::{Context, Result, ensure};
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};
use vuswitch_core::WorkerId;
use vuswitch_strategy_s2h::protocol::Counts;
use vuswitch_vhost_port::{Inherited, Kept, SavedServer, SavedSocket};

use super::exec;
use crate::config::Options;
use crate::spec::StoredPort;

pub const VERSION: u32 = 1;
pub const VARIABLE: &str = "VUSWITCH_HANDOVER";
/// What the new binary prints if it can take over.
pub const CONSENT: &str = "vuswitch can take over";

/// Sent to the new binary beforehand, on its standard input.
#[derive(Serialize, Deserialize)]
pub struct Question {
    pub version: u32,
    /// The command line, which it will be started with.
    pub arguments: Vec<String>,
    pub options: Options,
    pub ports: Vec<StoredPort>,
}

#[derive(Serialize, Deserialize)]
pub struct Saved {
    pub options: Options,
    pub configured: Vec<String>,
    pub workers: Vec<SavedWorker>,
    pub ports: Vec<SavedPort>,
    pub control: SavedSocket,
    pub metrics: Option<Kept>,
    /// Who asked for the upgrade.
    pub client: Kept,
    pub descriptors: Vec<RawFd>,
    /// The process that keeps the old address space.
    pub holder: Option<i32>,
    /// Children that were killed, and have yet to be waited for.
    #[serde(default)]
    pub dying_setters: Vec<i32>,
    /// When the workers were held, in nanoseconds of the monotonic clock.
    pub held_at: u64,
}

#[derive(Serialize, Deserialize)]
pub struct SavedWorker {
    pub id: WorkerId,
    pub cpu: Option<usize>,
    /// `--workers auto` added it, and may remove it.
    pub is_automatic: bool,
}

#[derive(Serialize, Deserialize)]
pub struct SavedPort {
    pub port: StoredPort,
    pub strategy: crate::spec::StrategyName,
    pub server: SavedServer,
    pub received: Counts,
    pub sent: Counts,
    pub remapped: BTreeMap<String, u64>,
    /// Each with its VLAN and its age in seconds.
    pub addresses: Vec<([u8; 6], u16, u32)>,
    /// Each source's number and worker.
    pub sources: Vec<(u16, WorkerId)>,
    pub backlog_bytes: usize,
}

pub struct Handover {
    pub saved: Saved,
    pub backlogs: Vec<u8>,
    pub inherited: Inherited,
}

impl Handover {
    pub(super) fn write(saved: &Saved, backlogs: &[u8]) -> Result<File> {
        let mut file = File::from(memfd_create("vuswitch-handover", MemfdFlags::CLOEXEC)?);
        file.write_all((serde_json::to_string(saved)? + "\n").as_bytes())?;
        file.write_all(backlogs)?;
        file.rewind()?;
        Ok(file)
    }

    /// `None` on an ordinary start. Call before any descriptor is opened.
    pub fn receive() -> Result<Option<Self>> {
        let Ok(value) = std::env::var(VARIABLE) else { return Ok(None) };
        // The variable stays in the environment, where a child must not take it for its own.
        let Some(number) = value.strip_prefix(&format!("{}:", std::process::id())) else { return Ok(None) };
        let read = || {
            let mut file = BufReader::new(File::from(exec::adopt(number.parse()?)?));
            let (mut line, mut backlogs) = (String::new(), Vec::new());
            file.read_line(&mut line)?;
            file.read_to_end(&mut backlogs)?;
            let saved: Saved = serde_json::from_str(&line)?;
            ensure!(saved.descriptors.is_sorted_by(|a, b| a < b), "a descriptor is named twice");
            let adopted = saved.descriptors.iter().map(|&number| Ok((number, exec::adopt(number)?)));
            let inherited = Inherited(adopted.collect::<Result<_>>()?);
            Ok(Self { saved, backlogs, inherited })
        };
        read().map(Some).context("cannot take over from the old binary; start the switch again")
    }
}
