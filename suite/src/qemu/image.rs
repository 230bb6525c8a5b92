//! Builds the guests' kernel and initramfs from Debian's packages, once for each target folder.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

const BUILD: &str = include_str!("build-image");
const GUEST_PROGRAMS: [(&str, &str); 3] = [
    ("init", include_str!("guest/init")),
    ("bin/flood", include_str!("guest/flood")),
    ("bin/stream", include_str!("guest/stream")),
];

/// The folder that holds `vmlinuz` and `initramfs`.
pub fn folder() -> &'static Path {
    static FOLDER: LazyLock<Result<PathBuf, String>> = LazyLock::new(cached);
    FOLDER.as_ref().unwrap_or_else(|complaint| panic!("cannot build the guest image:\n{complaint}"))
}

/// Appends a program, and the one library that the image lacks for it, to the `initramfs` in `folder`.
pub fn add_program(folder: &Path, program: &Path) {
    const APPEND: &str = r#"
        mkdir -p more/bin more/lib
        cp "$1" more/bin
        cp "$(cc -print-file-name=libgcc_s.so.1)" more/lib
        cd more
        find bin lib | cpio --quiet -o -H newc -R 0:0 >>../initramfs"#;
    let status = Command::new("sh").args(["-ec", APPEND, "sh"]).arg(program).current_dir(folder).status();
    assert!(status.expect("sh runs").success(), "cannot add {} to the guest", program.display());
}

fn cached() -> Result<PathBuf, String> {
    let test_binary = std::env::current_exe().expect("the test knows its path");
    let cache = test_binary.ancestors().nth(3).expect("a test lies in TARGET/PROFILE/deps").join("guest-image");
    let mut recipe = DefaultHasher::new();
    (BUILD, GUEST_PROGRAMS).hash(&mut recipe);
    let image = cache.join(format!("{:016x}", recipe.finish()));

    fs::create_dir_all(&cache).expect("the target folder is writable");
    let lock = File::create(cache.join("lock")).expect("the cache is writable");
    lock.lock().expect("the cache can be locked");
    if !image.exists() {
        let scratch = tempfile::tempdir_in(&cache).expect("the cache is writable");
        build(scratch.path())?;
        fs::rename(scratch.path().join("image"), &image).expect("the script made the image");
    }
    Ok(image)
}

fn build(scratch: &Path) -> Result<(), String> {
    fs::create_dir_all(scratch.join("root/bin")).expect("the cache is writable");
    for (name, text) in GUEST_PROGRAMS {
        let path = scratch.join("root").join(name);
        fs::write(&path, text).expect("the cache is writable");
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).expect("the file is ours");
    }
    let output = Command::new("sh").args(["-c", BUILD]).current_dir(scratch).output().expect("sh runs");
    if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into_owned()) }
}
