//! Running the real host's tools, and caching what they make.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

pub(crate) const PACKAGES: &str = "qemu-system-x86 busybox-static cpio xz-utils sparse make gcc libc6-dev libelf1";

/// Returns the command's standard output, or an error with all that it printed.
pub(crate) fn run(command: &mut Command) -> Result<String> {
    let output = command
        .env("LC_ALL", "C")
        .stdin(Stdio::null())
        .output()
        .with_context(|| format!("cannot run {command:?}; the test bed needs these Debian packages: {PACKAGES}"))?;
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} failed ({}):\n{stdout}{stderr}", output.status);
    Ok(stdout)
}

/// Runs a bash script in `dir`. Values go in as arguments, so that none needs quoting.
pub(crate) fn script(dir: &Path, text: &str, arguments: &[&str]) -> Result<String> {
    run(Command::new("bash").current_dir(dir).args(["-euo", "pipefail", "-c", text, "bash"]).args(arguments))
}

/// Excludes other threads and processes until the file is dropped.
pub(crate) fn lock(path: &Path) -> Result<File> {
    let file = File::create(path).with_context(|| format!("cannot create {}", path.display()))?;
    file.lock()?;
    Ok(file)
}

/// Fills `dir` unless an earlier call with the same `key` finished doing so.
pub(crate) fn cached(dir: &Path, key: &str, fill: impl FnOnce() -> Result<()>) -> Result<()> {
    let _lock = lock(&dir.with_added_extension("lock"))?;
    let stamp = dir.join("complete");
    if fs::read_to_string(&stamp).is_ok_and(|stamped| stamped == key) {
        return Ok(());
    }
    if dir.exists() {
        fs::remove_dir_all(dir)?;
    }
    fs::create_dir(dir)?;
    fill()?;
    Ok(fs::write(stamp, key)?)
}
