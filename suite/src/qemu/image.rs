//! Builds the guests' kernel and initramfs from Debian's packages, once for each target folder.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use crate::downloads::{FolderOrError, made, make_once, run_script};

const GUEST_PROGRAMS: [(&str, &str); 5] = [
    ("socket-cases.c", include_str!("programs/socket-cases.c")),
    ("verbs-cases.c", include_str!("programs/verbs-cases.c")),
    ("init", include_str!("guest/init")),
    ("bin/flood", include_str!("guest/flood")),
    ("bin/stream", include_str!("guest/stream")),
];

/// The folder that holds `vmlinuz` and `initramfs`.
pub fn folder() -> &'static Path {
    static FOLDER: LazyLock<FolderOrError> = LazyLock::new(|| build("qemu-guest", include_str!("build-image")));
    made(&FOLDER)
}

/// The same for a guest with vsock, soft RoCE and real programs.
pub fn full_folder() -> &'static Path {
    static FOLDER: LazyLock<FolderOrError> = LazyLock::new(|| build("full-guest", include_str!("build-full-image")));
    made(&FOLDER)
}

/// Appends programs, and the one library that the image lacks for them, to the `initramfs` in `folder`.
pub fn add_programs(folder: &Path, programs: &[PathBuf]) {
    const APPEND: &str = r#"
        mkdir -p more/bin more/lib
        cp "$@" more/bin
        strip --strip-debug more/bin/*
        cp "$(cc -print-file-name=libgcc_s.so.1)" more/lib
        cd more
        find bin lib | cpio --quiet -o -H newc -R 0:0 >>../initramfs"#;
    let status = Command::new("sh").args(["-ec", APPEND, "sh"]).args(programs).current_dir(folder).status();
    assert!(status.expect("sh runs").success(), "cannot add {programs:?} to the guest");
}

/// Runs `script` beside a folder `root` that holds the guest's own programs, unless the same recipe has run before.
pub(crate) fn build(name: &str, script: &str) -> FolderOrError {
    let script = [include_str!("image.sh"), script].concat();
    let mut recipe = DefaultHasher::new();
    (&script, GUEST_PROGRAMS).hash(&mut recipe);
    make_once(&format!("{name}-{:016x}", recipe.finish()), |scratch| {
        fs::create_dir_all(scratch.join("root/bin")).expect("the cache is writable");
        for (name, text) in GUEST_PROGRAMS {
            let path = scratch.join("root").join(name);
            fs::write(&path, text).expect("the cache is writable");
            fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).expect("the file is ours");
        }
        run_script(&script, scratch)
    })
}
