//! Programs from Debian packages that must not be installed, because they would start a service or replace another
//! version. Each is unpacked once for each target folder.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

/// Prometheus's checker.
pub fn promtool() -> Command {
    const UNPACK: &str = "
        apt-get -o Acquire::Retries=3 download promtool || apt-get -o Acquire::Retries=3 download prometheus
        mkdir result
        dpkg --fsys-tarfile ./*.deb | tar -x -C result ./usr/bin/promtool";
    static ROOT: LazyLock<FolderOrError> =
        LazyLock::new(|| make_once("prometheus", |scratch| run_script(UNPACK, scratch)));
    Command::new(made(&ROOT).join("usr/bin/promtool"))
}

/// The root of QEMU 10's files: `usr/bin/qemu-system-x86_64`, and firmware in `usr/share/qemu` and `usr/share/seabios`.
/// It links against the libraries that the installed QEMU brought.
pub fn qemu_10_root() -> &'static Path {
    const UNPACK: &str = include_str!("unpack-qemu-10");
    static ROOT: LazyLock<FolderOrError> =
        LazyLock::new(|| make_once("qemu-10", |scratch| run_script(UNPACK, scratch)));
    made(&ROOT)
}

/// QEMU 10, with its own firmware and modules.
pub fn qemu_10() -> Command {
    let root = qemu_10_root();
    let mut qemu = Command::new(root.join("usr/bin/qemu-system-x86_64"));
    qemu.env("QEMU_MODULE_DIR", root.join("usr/lib/x86_64-linux-gnu/qemu"));
    for firmware in ["usr/share/qemu", "usr/share/seabios"] {
        qemu.arg("-L").arg(root.join(firmware));
    }
    qemu
}

/// iPXE with all its drivers, as an image for QEMU's `-kernel`. Its command line is a script.
pub fn ipxe() -> PathBuf {
    const UNPACK: &str = "apt-get -o Acquire::Retries=3 download ipxe; dpkg -x ./*.deb result";
    static ROOT: LazyLock<FolderOrError> = LazyLock::new(|| make_once("ipxe", |scratch| run_script(UNPACK, scratch)));
    made(&ROOT).join("boot/ipxe.lkrn")
}

/// A folder, or why it could not be made. Each test that needs the folder then fails with that cause.
pub(crate) type FolderOrError = Result<PathBuf, String>;

#[track_caller]
pub(crate) fn made(folder: &FolderOrError) -> &Path {
    folder.as_ref().unwrap_or_else(|complaint| panic!("{complaint}"))
}

/// The folder `name` under the target folder. If it is missing, `make` leaves it as `result` in a scratch folder.
pub(crate) fn make_once(name: &str, make: impl FnOnce(&Path) -> Result<(), String>) -> FolderOrError {
    let program = std::env::current_exe().expect("the test knows its path");
    let profile = program.ancestors().skip(1).find(|folder| !folder.ends_with("deps"));
    let cache = profile.and_then(Path::parent).expect("a test lies in TARGET/PROFILE/deps").join("downloads");
    fs::create_dir_all(&cache).expect("the target folder is writable");
    let lock = File::create(cache.join(format!("{name}.lock"))).expect("the cache is writable");
    lock.lock().expect("the cache can be locked");

    let folder = cache.join(name);
    if !folder.exists() {
        let scratch = tempfile::tempdir_in(&cache).expect("the cache is writable");
        make(scratch.path()).map_err(|complaint| format!("cannot make {}:\n{complaint}", folder.display()))?;
        fs::rename(scratch.path().join("result"), &folder).expect("the result was made");
    }
    Ok(folder)
}

pub(crate) fn run_script(script: &str, folder: &Path) -> Result<(), String> {
    let output = Command::new("sh").args(["-euc", script]).current_dir(folder).output().expect("sh runs");
    if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into_owned()) }
}
