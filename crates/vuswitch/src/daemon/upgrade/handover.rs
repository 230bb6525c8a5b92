//! What one version of the switch tells the next. Every later version must read this form.
//!
//! It is a memory file: a line of JSON, then each port's backlogs. The environment names its descriptor.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::os::fd::RawFd;

use anyhow::{Context, Result, ensure};
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};
use vuswitch_core::MacAddr;
use vuswitch_core::bridge::{AddressUsage, FirstAddress};
use vuswitch_port_runtime::{InheritedFds, SavedFd, SavedServer, SavedSocket};
use vuswitch_strategy_s2h::protocol::Counts;

use super::exec;
use crate::config::{Options, Workers};
use crate::keys::{StoredPort, StrategyName};
use crate::logging::LogFormat;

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
    pub options: SavedOptions,
    pub ports: Vec<StoredPort>,
}

#[derive(Serialize, Deserialize)]
pub struct Saved {
    pub options: SavedOptions,
    /// The names of the config file's ports.
    pub configured: Vec<String>,
    /// Those that commands have changed or removed, as the file had them.
    #[serde(default)]
    pub as_configured: BTreeMap<String, StoredPort>,
    /// The ports whose wire has lost its other end. `None` from a binary that did not hand them over.
    pub loose_ends: Option<BTreeSet<String>>,
    /// Each network's name with the VLANs that its ports name. `None` from a binary that kept nobody out of those.
    pub named_vlans: Option<Vec<(Option<String>, Vec<u16>)>>,
    pub workers: Vec<SavedWorker>,
    pub ports: Vec<SavedPort>,
    pub control: SavedSocket,
    pub metrics: Option<SavedFd>,
    /// Who asked for the upgrade.
    pub client: SavedFd,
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
    pub id: u16,
    pub cpu: Option<usize>,
    /// `--workers auto` added it, and may remove it.
    pub is_automatic: bool,
}

#[derive(Serialize, Deserialize)]
pub struct SavedPort {
    pub port: StoredPort,
    pub strategy: String,
    pub server: SavedServer,
    pub received: Counts,
    pub sent: Counts,
    pub remapped: BTreeMap<String, u64>,
    /// Each with its VLAN and its age in seconds.
    pub addresses: Vec<([u8; 6], u16, u32)>,
    /// `None` from a binary without owners of addresses.
    pub usage: Option<SavedUsage>,
    /// The addresses that other ports have taken from it, each with its serial and its time in seconds.
    #[serde(default)]
    pub losses: Vec<([u8; 6], u64, u32)>,
    /// Each source's number and worker.
    pub sources: Vec<(u16, u16)>,
    pub backlog_bytes: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedUsage {
    /// With its place among all ports' first addresses.
    first: Option<([u8; 6], u64)>,
    former: Option<([u8; 6], u64)>,
    has_spoken: bool,
    uses_assigned: bool,
}

impl From<AddressUsage> for SavedUsage {
    fn from(AddressUsage { first, former, has_spoken, uses_assigned }: AddressUsage) -> Self {
        let [first, former] = [first, former].map(|claim| claim.map(|it| (it.mac.0, it.serial)));
        Self { first, former, has_spoken, uses_assigned }
    }
}

impl From<SavedUsage> for AddressUsage {
    fn from(SavedUsage { first, former, has_spoken, uses_assigned }: SavedUsage) -> Self {
        let claim = |(mac, serial)| FirstAddress { mac: MacAddr(mac), serial };
        Self { first: first.map(claim), former: former.map(claim), has_spoken, uses_assigned }
    }
}

#[derive(Serialize, Deserialize)]
pub struct SavedOptions {
    strategy: Option<String>,
    workers: Option<SavedWorkerCount>,
    addresses_per_port: Option<usize>,
    metrics: Option<String>,
    log_format: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum SavedWorkerCount {
    Fixed(u8),
    Auto,
}

impl From<&Options> for SavedOptions {
    fn from(options: &Options) -> Self {
        Self {
            strategy: options.strategy.map(|strategy| strategy.to_string()),
            workers: options.workers.map(|workers| match workers {
                Workers::Fixed(count) => SavedWorkerCount::Fixed(count),
                Workers::Auto => SavedWorkerCount::Auto,
            }),
            addresses_per_port: options.addresses_per_port,
            metrics: options.metrics.clone(),
            log_format: options.log_format.map(|format| match format {
                LogFormat::Plain => "plain".to_owned(),
                LogFormat::Json => "json".to_owned(),
            }),
        }
    }
}

impl TryFrom<SavedOptions> for Options {
    type Error = anyhow::Error;

    fn try_from(saved: SavedOptions) -> Result<Self> {
        let custom_strategies = crate::custom::names();
        Ok(Self {
            strategy: saved
                .strategy
                .map(|name| StrategyName::parse(&name, &custom_strategies))
                .transpose()
                .context("there is no such strategy")?,
            workers: saved.workers.map(|workers| match workers {
                SavedWorkerCount::Fixed(count) => Workers::Fixed(count),
                SavedWorkerCount::Auto => Workers::Auto,
            }),
            addresses_per_port: saved.addresses_per_port,
            metrics: saved.metrics,
            log_format: saved.log_format.as_deref().map(crate::config::parse_log_format).transpose()?,
            custom_strategies,
        })
    }
}

pub struct Handover {
    pub saved: Saved,
    pub backlogs: Vec<u8>,
    pub inherited: InheritedFds,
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
            let inherited = InheritedFds(adopted.collect::<Result<_>>()?);
            Ok(Self { saved, backlogs, inherited })
        };
        read().map(Some).context("cannot take over from the old binary; start the switch again")
    }
}
