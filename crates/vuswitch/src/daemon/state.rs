//! The file that keeps run-time changes to ports across restarts. Every later version must read it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::keys::{PortSpec, SpecContext, StoredPort, StrategyName};

const VERSION: u64 = 1;
const MOST_BYTES: u64 = 256 << 20;
/// A temporary file's name is this, and some random letters and digits.
const TEMPORARY_PREFIX: &str = ".vuswitch-";
const RANDOM_LEN: usize = 6;

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct FileV1 {
    version: u64,
    changes: Vec<ChangeV1>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    loose_ends: BTreeSet<String>,
}

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct ChangeV1 {
    name: String,
    port: Option<PortV1>,
    overrides: Option<PortV1>,
}

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct PortV1 {
    path: PathBuf,
    settings: BTreeMap<String, String>,
}

/// What became of one port at run time.
#[derive(Clone)]
pub struct Change {
    pub name: String,
    /// `None`: it was removed.
    pub port: Option<StoredPort>,
    /// The `--port` flag that this overrides, for as long as that flag stays the same.
    pub overrides: Option<StoredPort>,
}

impl From<Change> for ChangeV1 {
    fn from(change: Change) -> Self {
        let convert = |port: StoredPort| PortV1 { path: port.path, settings: port.settings };
        Self { name: change.name, port: change.port.map(convert), overrides: change.overrides.map(convert) }
    }
}

impl From<ChangeV1> for Change {
    fn from(change: ChangeV1) -> Self {
        let convert = |port: PortV1| StoredPort { path: port.path, settings: port.settings };
        Self { name: change.name, port: change.port.map(convert), overrides: change.overrides.map(convert) }
    }
}

/// The context of a save that failed for want of room.
#[derive(Debug)]
pub struct DiskFull(PathBuf);

impl std::fmt::Display for DiskFull {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "cannot write the state file {:?}; make room on its disk", self.0)
    }
}

pub struct State {
    path: PathBuf,
    pub changes: Vec<Change>,
    /// The ports whose wire has lost its other end.
    pub loose_ends: BTreeSet<String>,
}

impl State {
    /// A file that is missing is empty. One that is damaged is refused, and left as it is.
    pub fn load(path: &Path) -> Result<Self> {
        let contents = match File::open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Default::default()),
            file => file.map_err(Into::into).and_then(parse).and_then(|it| Ok((checked(it.changes)?, it.loose_ends))),
        };
        let (changes, loose_ends) =
            contents.with_context(|| format!("the state file {path:?} cannot be used; mend it, or move it away"))?;
        Ok(Self { path: path.to_owned(), changes, loose_ends })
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

    /// Replaces the file in one step, so that a crash leaves the old one or the new. A file that has these changes
    /// already is left alone.
    pub fn save(&self) -> Result<()> {
        let changes = self.changes.iter().cloned().map(Into::into).collect();
        let contents = FileV1 { version: VERSION, changes, loose_ends: self.loose_ends.clone() };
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

    fn write(&self, contents: &FileV1) -> io::Result<()> {
        let (path, folder) = self.locate()?;
        let lock = File::open(&folder)?;
        // It keeps another switch's `tidy` away. Where that has the lock now, it has listed the files already.
        let _ = lock.try_lock_shared();
        let mut file = tempfile::Builder::new().prefix(TEMPORARY_PREFIX).rand_bytes(RANDOM_LEN).tempfile_in(folder)?;
        writeln!(file, "{}", serde_json::to_string_pretty(contents)?)?;
        file.as_file().sync_all()?;
        file.persist(&path)?;
        lock.sync_all()
    }

    /// Removes the temporary files that crashes have left beside the state file.
    pub fn tidy(&self) -> io::Result<()> {
        let (own, folder) = self.locate()?;
        let is_temporary = |entry: &fs::DirEntry| {
            let name = entry.file_name();
            let random = name.to_str().and_then(|name| name.strip_prefix(TEMPORARY_PREFIX));
            random.is_some_and(|it| it.len() == RANDOM_LEN && it.bytes().all(|byte| byte.is_ascii_alphanumeric()))
        };
        let entries = fs::read_dir(&folder)?.flatten().filter(is_temporary);
        let leftovers: Vec<_> = entries.map(|entry| entry.path()).collect();
        // If no switch is saving now, none of those listed is still being written.
        let lock = File::open(folder)?;
        lock.try_lock()?;
        leftovers.into_iter().filter(|path| *path != own).try_for_each(fs::remove_file)
    }

    /// The file and its folder. If the path is a link, the file behind it is what must change.
    fn locate(&self) -> io::Result<(PathBuf, PathBuf)> {
        let path = fs::canonicalize(&self.path).or_else(|_| std::path::absolute(&self.path))?;
        let folder = path.parent().ok_or(ErrorKind::IsADirectory)?.to_owned();
        Ok((path, folder))
    }
}

fn parse(file: File) -> Result<FileV1> {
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
    serde_json::from_str(text).context("it is damaged")
}

fn checked(changes: Vec<ChangeV1>) -> Result<Vec<Change>> {
    let changes: Vec<Change> = changes.into_iter().map(Into::into).collect();
    let context =
        SpecContext { directory: None, default_strategy: StrategyName::S2h, custom_strategies: crate::custom::names() };
    for Change { name, port, .. } in &changes {
        // A group that has gone, or another default strategy, is no damage: such a port merely cannot start.
        let mut port = port.clone();
        port.iter_mut().for_each(|port| _ = port.settings.remove("group"));
        let spec = port.map(|port| PortSpec::from_stored(&port, &context)).transpose()?;
        ensure!(spec.is_none_or(|spec| spec.name == *name), "the port under the name {name:?} has another name");
    }
    Ok(changes)
}
