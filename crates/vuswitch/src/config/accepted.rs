//! The service's copy of the config that it last accepted, from which it starts again after a crash.
//!
//! Without it, an edit that a reload refused would keep every guest offline after the next crash.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use tracing::warn;

use super::file::Config;
use super::options::Options;
use super::text::ConfigText;
use crate::unit;

const FILE_NAME: &str = "accepted.toml";

/// It does nothing unless the switch is a service with a config file.
#[derive(Clone)]
pub struct AcceptedCopy(Option<CopyPaths>);

#[derive(Clone)]
struct CopyPaths {
    config: PathBuf,
    copy: PathBuf,
}

impl AcceptedCopy {
    pub fn new(config: Option<&Path>, control: Option<&Path>) -> Self {
        // A switch that some other service starts inherits the variable, and has its control socket elsewhere.
        let folder = unit::runtime_folder().filter(|folder| control.and_then(Path::parent) == Some(folder));
        Self(
            config
                .zip(folder)
                .map(|(config, folder)| CopyPaths { config: config.to_owned(), copy: folder.join(FILE_NAME) }),
        )
    }

    /// The copy if a crash left one, or else the file. The copy gets one try, in case it is what cannot start.
    pub fn source_at_start(&self, config: &Path) -> Result<ConfigText> {
        let copy = self.0.as_ref().and_then(|paths| fs::read_to_string(&paths.copy).ok());
        self.discard();
        copy.map_or_else(|| ConfigText::read(config), |text| Ok(ConfigText { path: config.to_owned(), text }))
    }

    /// Call once the switch runs with `source`.
    pub fn keep(&self, source: &ConfigText) {
        let Some(CopyPaths { config, copy }) = &self.0 else { return };
        let write = || -> io::Result<()> {
            let unfinished = copy.with_extension("new");
            fs::File::create(&unfinished)?.write_all(source.text.as_bytes())?;
            fs::rename(unfinished, copy)
        };
        if let Err(error) = write() {
            warn!("cannot write {copy:?}: {error}; after a crash the switch starts from {config:?} as it is then");
            self.discard();
        }
        if !ConfigText::read(config).is_ok_and(|now| now.text == source.text) {
            warn!("{config:?} has changed since the switch last accepted it; `vuswitch reload` applies the changes");
        }
    }

    /// Call after an upgrade, since the first release kept no copy. A sound file is the nearest thing to one.
    pub fn keep_file_if_missing(&self, flags: &Options) {
        if let Some(CopyPaths { config, copy }) = &self.0
            && !copy.exists()
            && let Ok(source) = ConfigText::read(config)
            && Config::parse(&source, flags, &[]).is_ok()
        {
            self.keep(&source);
        }
    }

    /// Keeps the file if `reload` succeeds.
    pub fn around_reload<T>(&self, reload: impl FnOnce() -> Result<T>) -> Result<T> {
        let source = self.0.as_ref().and_then(|paths| ConfigText::read(&paths.config).ok());
        let outcome = reload()?;
        if let Some(source) = source {
            self.keep(&source);
        }
        Ok(outcome)
    }

    /// Call when the switch is told to stop, so that the next start reads the file.
    pub fn discard(&self) {
        if let Some(paths) = &self.0 {
            let _ = fs::remove_file(&paths.copy);
        }
    }
}
