//! The file that keeps run-time changes to ports across restarts. Every later version must read it.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use vuswitch_port_runtime::{replace_file, tidy_beside};

use crate::keys::{DefaultKeys, GROUP, OWNER, PortSpec, SpecContext, StoredPort, StrategyName};

const VERSION: u64 = 1;
const MOST_BYTES: u64 = 256 << 20;

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StateFileV1 {
    version: u64,
    changes: Vec<SavedChange>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    loose_ends: BTreeSet<String>,
}

/// What became of one port at run time.
#[derive(PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SavedChange {
    pub name: String,
    /// `None`: it was removed.
    pub port: Option<StoredPort>,
    /// The `--port` flag that this overrides, for as long as that flag stays the same.
    pub overrides: Option<StoredPort>,
}

#[derive(Default)]
pub struct SavedCommands {
    pub changes: Vec<SavedChange>,
    /// The ports that another has named as its peer. The next start may find that one gone from the config.
    pub wire_ends: BTreeSet<String>,
}

/// The context of a save that failed for want of room.
#[derive(Debug)]
pub struct DiskFull(PathBuf);

impl std::fmt::Display for DiskFull {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "cannot write the state file {:?}; make room on its disk", self.0)
    }
}

pub struct StateFile {
    path: PathBuf,
}

impl StateFile {
    pub fn new(path: PathBuf) -> Self {
        Self { path }
    }

    /// A file that is missing is empty. One that is damaged is refused, and left as it is.
    pub fn load(&self, context: &SpecContext) -> Result<SavedCommands> {
        let read = || {
            let StateFileV1 { changes, loose_ends, .. } = match File::open(&self.path) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(SavedCommands::default()),
                file => parse(file?)?,
            };
            for SavedChange { name, port, .. } in &changes {
                let spec = port.as_ref().map(|port| spec_of_saved(port, context)).transpose()?;
                ensure!(
                    spec.is_none_or(|spec| spec.name == *name),
                    "the port under the name {name:?} has another name"
                );
            }
            Ok(SavedCommands { changes, wire_ends: loose_ends })
        };
        read().with_context(|| format!("the state file {:?} cannot be used; mend it, or move it away", self.path))
    }

    /// Replaces the file in one step, so that a crash leaves the old one or the new. A file that has these changes
    /// already is left alone.
    pub fn save(&self, state: SavedCommands) -> Result<()> {
        let contents = StateFileV1 { version: VERSION, changes: state.changes, loose_ends: state.wire_ends };
        if File::open(&self.path).is_ok_and(|file| parse(file).is_ok_and(|saved| saved == contents)) {
            return Ok(());
        }
        self.write(&contents).map_err(|error| match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
                anyhow::Error::new(error).context(DiskFull(self.path.clone()))
            }
            _ => anyhow::Error::new(error)
                .context(format!("cannot write the state file {:?}; its folder must exist and be writable", self.path)),
        })
    }

    fn write(&self, contents: &StateFileV1) -> io::Result<()> {
        replace_file(&self.path, format!("{}\n", serde_json::to_string_pretty(contents)?).as_bytes())
    }

    /// Removes the temporary files that crashes have left beside the state file.
    pub fn tidy(&self) -> io::Result<()> {
        tidy_beside(&self.path)
    }

    /// Where the gateways' leases are kept.
    pub fn lease_file(&self) -> PathBuf {
        self.path.with_added_extension("leases")
    }
}

fn parse(file: File) -> Result<StateFileV1> {
    #[derive(Deserialize)]
    struct StateFileVersion {
        version: u64,
    }
    let mut text = String::new();
    file.take(MOST_BYTES).read_to_string(&mut text)?;
    let text = text.trim_start_matches('\u{feff}');
    let StateFileVersion { version } = serde_json::from_str(text).context("it is damaged")?;
    if version != VERSION {
        bail!("it has version {version}, and this vuswitch reads version {VERSION}; run a newer one");
    }
    serde_json::from_str(text).context("it is damaged")
}

/// A spec that says where a saved port belongs and can be stored again, but that must not be started.
///
/// A group or a user that has gone, or other defaults, are no damage: such a port merely cannot start.
pub fn spec_of_saved(port: &StoredPort, context: &SpecContext) -> Result<PortSpec> {
    let mut without_accounts = port.clone();
    without_accounts.settings.remove(GROUP.info.name);
    without_accounts.settings.remove(OWNER.info.name);
    // The default that refuses no key of the port.
    let is_vsock = port.path.as_os_str().as_encoded_bytes().starts_with(b"vsock:");
    let default_strategy = if is_vsock { StrategyName::Copy } else { StrategyName::S2h };
    let lenient = SpecContext { default_strategy, defaults: DefaultKeys::default(), ..context.clone() };
    let mut spec = PortSpec::from_stored(&without_accounts, &lenient)?;
    spec.given.0.clone_from(&port.settings);
    Ok(spec)
}
