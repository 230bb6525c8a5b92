//! The file that keeps run-time changes to ports across restarts. Every later version must read it.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::spec::{PortSpec, StoredPort, StrategyName};

const VERSION: u64 = 1;
const MOST_BYTES: u64 = 256 << 20;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Contents {
    version: u64,
    changes: Vec<Change>,
}

/// What became of one port at run time.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Change {
    pub name: String,
    /// `None`: it was removed.
    pub port: Option<StoredPort>,
    /// The `--port` flag that this overrides, for as long as that flag stays the same.
    pub overrides: Option<StoredPort>,
}

pub struct State {
    path: PathBuf,
    pub changes: Vec<Change>,
}

impl State {
    /// A file that is missing is empty. One that is damaged is refused, and left as it is.
    pub fn load(path: &Path) -> Result<Self> {
        let changes = match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            file => file.map_err(Into::into).and_then(parse),
        };
        let changes =
            changes.with_context(|| format!("the state file {path:?} cannot be used; mend it, or move it away"))?;
        Ok(Self { path: path.to_owned(), changes })
    }

    /// Says whether there was a change to forget.
    pub fn forget(&mut self, name: &str) -> bool {
        self.changes.extract_if(.., |change| change.name == name).count() > 0
    }

    pub fn record(&mut self, change: Change) {
        match self.changes.iter_mut().find(|old| old.name == change.name) {
            Some(old) => *old = change,
            None => self.changes.push(change),
        }
        self.changes.retain(|change| change.port != change.overrides);
    }

    /// Replaces the file in one step, so that a crash leaves the old one or the new.
    pub fn save(&self) -> Result<()> {
        let write = || -> Result<()> {
            // If the path is a link, the file behind it is what must change.
            let path = fs::canonicalize(&self.path).or_else(|_| std::path::absolute(&self.path))?;
            let folder = path.parent().context("it is not a file")?;
            let mut file = tempfile::Builder::new().prefix(".vuswitch-").tempfile_in(folder)?;
            let text = serde_json::to_string_pretty(&Contents { version: VERSION, changes: self.changes.clone() })?;
            writeln!(file, "{text}")?;
            file.as_file().sync_all()?;
            file.persist(&path)?;
            Ok(File::open(folder)?.sync_all()?)
        };
        write().with_context(|| {
            format!("cannot write the state file {:?}; its folder must exist and be writable", self.path)
        })
    }
}

fn parse(file: File) -> Result<Vec<Change>> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u64,
    }
    let mut text = String::new();
    file.take(MOST_BYTES).read_to_string(&mut text)?;
    let text = text.trim_start_matches('\u{feff}');
    let Versioned { version } = serde_json::from_str(text).context("it is damaged")?;
    if version != VERSION {
        bail!("it has version {version}, and this vuswitch reads version {VERSION}; run a newer one");
    }
    let Contents { changes, .. } = serde_json::from_str(text).context("it is damaged")?;
    for Change { name, port, .. } in &changes {
        // A group that has gone, or another default strategy, is no damage: such a port merely cannot start.
        let mut port = port.clone();
        port.iter_mut().for_each(|port| _ = port.settings.remove("group"));
        let spec = port.map(|port| PortSpec::from_stored(&port, StrategyName::S2h)).transpose()?;
        ensure!(spec.is_none_or(|spec| spec.name == *name), "the port under the name {name:?} has another name");
    }
    Ok(changes)
}
