//! Debian packages that belong in the emulated host, and not on the real one.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::host;

/// Downloads a package, unless it is already under `scratch`, and returns its file.
pub fn download(package: &str, scratch: &Path) -> Result<PathBuf> {
    let dir = std::path::absolute(scratch.join("kvm-bed").join(package))?;
    fs::create_dir_all(&dir)?;
    let fetch = r#"apt-get download "$1"; mv ./*.deb package.deb"#;
    host::cached(&dir, package, || host::script(&dir, fetch, &[package]).map(drop))?;
    Ok(dir.join("package.deb"))
}
