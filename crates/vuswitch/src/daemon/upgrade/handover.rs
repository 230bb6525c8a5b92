//! What one version of the switch tells the next. Every later version must read this form.
//!
//! It is a memory file: a line of JSON, then each port's backlogs. The environment names its descriptor.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::os::fd::RawFd;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};
use vuswitch_core::Polling;
use vuswitch_port_runtime::{InheritedFds, SavedFd, SavedSocket};

use super::exec;
use crate::api::handover::{NamedVlans, SavedPort, SavedWorker};
use crate::config::{Options, Workers};
use crate::keys::{DefaultKeys, StoredPort, StrategyName};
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
pub struct SavedDaemon {
    pub options: SavedOptions,
    /// The names of the config file's ports.
    pub configured: Vec<String>,
    /// Those that commands have changed or removed, as the file had them.
    #[serde(default)]
    pub as_configured: BTreeMap<String, StoredPort>,
    /// The ports that are or were the named end of a wire. `None` from a binary that did not hand them over.
    pub loose_ends: Option<BTreeSet<String>>,
    /// Each network's name with the VLANs that its ports name. `None` from a binary that kept nobody out of those.
    pub named_vlans: Option<NamedVlans>,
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
    pub dying_setters: Vec<i32>,
    /// When the workers were held, in nanoseconds of the monotonic clock.
    pub held_at: u64,
}

#[derive(Serialize, Deserialize)]
pub struct SavedOptions {
    strategy: Option<String>,
    workers: Option<SavedWorkerCount>,
    poll: Option<SavedPolling>,
    addresses_per_port: Option<usize>,
    metrics: Option<String>,
    log_format: Option<String>,
    /// The keys of `[defaults]`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    defaults: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum SavedWorkerCount {
    Fixed(u8),
    Auto,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum SavedPolling {
    Auto,
    For(Duration),
    Always,
}

impl From<&Options> for SavedOptions {
    fn from(options: &Options) -> Self {
        Self {
            strategy: options.strategy.map(|strategy| strategy.to_string()),
            workers: options.workers.map(|workers| match workers {
                Workers::Fixed(count) => SavedWorkerCount::Fixed(count),
                Workers::Auto => SavedWorkerCount::Auto,
            }),
            poll: options.poll.map(|polling| match polling {
                Polling::Adaptive => SavedPolling::Auto,
                Polling::For(time) => SavedPolling::For(time),
                Polling::Always => SavedPolling::Always,
            }),
            addresses_per_port: options.addresses_per_port,
            metrics: options.metrics.clone(),
            log_format: options.log_format.map(|format| match format {
                LogFormat::Plain => "plain".to_owned(),
                LogFormat::Json => "json".to_owned(),
            }),
            defaults: options.defaults.settings().clone(),
        }
    }
}

impl SavedOptions {
    pub fn restore(self, custom_strategies: &[&'static str]) -> Result<Options> {
        let mut options = Options {
            strategy: self
                .strategy
                .map(|name| StrategyName::parse(&name, custom_strategies))
                .transpose()
                .context("there is no such strategy")?,
            workers: self.workers.map(|workers| match workers {
                SavedWorkerCount::Fixed(count) => Workers::Fixed(count),
                SavedWorkerCount::Auto => Workers::Auto,
            }),
            poll: self.poll.map(|polling| match polling {
                SavedPolling::Auto => Polling::Adaptive,
                SavedPolling::For(time) => Polling::For(time),
                SavedPolling::Always => Polling::Always,
            }),
            addresses_per_port: self.addresses_per_port,
            metrics: self.metrics,
            log_format: self.log_format.as_deref().map(crate::config::parse_log_format).transpose()?,
            custom_strategies: custom_strategies.to_vec(),
            defaults: DefaultKeys::default(),
        };
        let keys = self.defaults.iter().map(|(key, value)| (&**key, &**value));
        options.defaults = DefaultKeys::parse(keys, &options.spec_context(None)).context("[defaults]")?;
        Ok(options)
    }
}

pub struct Handover {
    pub saved: SavedDaemon,
    pub backlogs: Vec<u8>,
    pub inherited: InheritedFds,
}

impl Handover {
    pub(super) fn write(saved: &SavedDaemon, backlogs: &[u8]) -> Result<File> {
        let mut file = File::from(memfd_create("vuswitch-handover", MemfdFlags::CLOEXEC)?);
        file.write_all((serde_json::to_string(saved)? + "\n").as_bytes())?;
        file.write_all(backlogs)?;
        file.rewind()?;
        Ok(file)
    }

    /// `None` on an ordinary start.
    pub fn receive() -> Result<Option<Self>> {
        let Ok(value) = std::env::var(VARIABLE) else { return Ok(None) };
        // The variable stays in the environment, where a child must not take it for its own.
        let Some(number) = value.strip_prefix(&format!("{}:", std::process::id())) else { return Ok(None) };
        // SAFETY: the variable names this process, so the old binary left these open, and only this record knows of them.
        let adopt = |number| unsafe { exec::adopt(number) };
        let read = || {
            let mut file = BufReader::new(File::from(adopt(number.parse()?)?));
            let mut line = String::new();
            file.read_line(&mut line)?;
            let mut backlogs = Vec::new();
            file.read_to_end(&mut backlogs)?;
            let saved: SavedDaemon = serde_json::from_str(&line)?;
            let adopted = saved.descriptors.iter().map(|&number| Ok((number, adopt(number)?)));
            let inherited = InheritedFds(adopted.collect::<Result<_>>()?);
            anyhow::Ok(Self { saved, backlogs, inherited })
        };
        read().map(Some).context("cannot take over from the old binary; start the switch again")
    }
}
