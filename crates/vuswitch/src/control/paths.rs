//! Where the control socket is when nobody says.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::process::geteuid;

const SYSTEM_FOLDER: &str = "/run/vuswitch";
const FILE_NAME: &str = "control.sock";

/// Best first.
fn folders() -> impl Iterator<Item = PathBuf> {
    let runtime = std::env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from).filter(|folder| folder.is_absolute());
    let temporary = std::env::temp_dir().join(format!("vuswitch-{}", geteuid().as_raw()));
    [runtime.map(|folder| folder.join("vuswitch")), Some(SYSTEM_FOLDER.into()), Some(temporary)].into_iter().flatten()
}

/// In a shared place such as /tmp, someone else may have made the folder first.
fn is_private(folder: &Path) -> bool {
    fs::symlink_metadata(folder).is_ok_and(|it| it.is_dir() && it.uid() == geteuid().as_raw() && it.mode() & 0o022 == 0)
}

/// The path for a new switch, with its folder made.
pub fn prepare_default_path() -> Result<PathBuf> {
    let mut allowed = folders().filter(|folder| geteuid().is_root() || folder != Path::new(SYSTEM_FOLDER));
    let folder = allowed.find(|folder| DirBuilder::new().mode(0o700).create(folder).is_ok() || is_private(folder));
    Ok(folder.context("there is no private folder for the control socket; name one with --control")?.join(FILE_NAME))
}

/// The system service's.
pub fn service_path() -> PathBuf {
    Path::new(SYSTEM_FOLDER).join(FILE_NAME)
}

/// Where a running switch may be, best first. Only root can make the system's folder, so its owner is trusted.
pub fn places_to_look() -> Vec<PathBuf> {
    let folders = folders().filter(|folder| folder == Path::new(SYSTEM_FOLDER) || is_private(folder));
    folders.map(|folder| folder.join(FILE_NAME)).collect()
}
