//! Where the control socket is when nobody says.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::process::geteuid;

const SYSTEM_FOLDER: &str = "/run/vuswitch";
const FILE_NAME: &str = "control.sock";

/// Best first.
fn own_folders() -> impl Iterator<Item = PathBuf> {
    let runtime = std::env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from).filter(|folder| folder.is_absolute());
    let system = geteuid().is_root().then(|| PathBuf::from(SYSTEM_FOLDER));
    let temporary = std::env::temp_dir().join(format!("vuswitch-{}", geteuid().as_raw()));
    [runtime.map(|folder| folder.join("vuswitch")), system, Some(temporary)].into_iter().flatten()
}

/// In a shared place such as /tmp, someone else may have made the folder first.
fn is_private(folder: &Path) -> bool {
    fs::symlink_metadata(folder).is_ok_and(|it| it.is_dir() && it.uid() == geteuid().as_raw() && it.mode() & 0o022 == 0)
}

/// The path for a new switch, with its folder made.
pub fn prepare_default_path() -> Result<PathBuf> {
    let folder =
        own_folders().find(|folder| DirBuilder::new().mode(0o700).create(folder).is_ok() || is_private(folder));
    Ok(folder.context("there is no private folder for the control socket; name one with --control")?.join(FILE_NAME))
}

/// Where a running switch may be, best first.
pub fn places_to_look() -> Vec<PathBuf> {
    let own = own_folders().filter(|folder| is_private(folder) && folder != Path::new(SYSTEM_FOLDER));
    own.chain([SYSTEM_FOLDER.into()]).map(|folder| folder.join(FILE_NAME)).collect()
}
