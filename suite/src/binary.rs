//! Finds the binary under test, and those of earlier releases.

use std::cell::Cell;
use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

/// The commit of the first release.
const RELEASE: &str = "f2d8400e81002977c7c95215debf16f9568af4ab";

thread_local! {
    static REPLACEMENT: Cell<Option<&'static Path>> = const { Cell::new(None) };
}

/// The `vuswitch` binary: `$VUSWITCH`, or else built once from this workspace, optimised if this code is.
pub fn binary() -> &'static Path {
    static BINARY: LazyLock<PathBuf> =
        LazyLock::new(|| env::var_os("VUSWITCH").map_or_else(|| build("vuswitch", "--bin=vuswitch"), PathBuf::from));
    REPLACEMENT.get().unwrap_or(&BINARY)
}

/// Has the switches and commands that `work` starts in this thread run `other`.
pub fn with_binary<T>(other: &'static Path, work: impl FnOnce() -> T) -> T {
    struct BinaryOverride(Option<&'static Path>);
    impl Drop for BinaryOverride {
        fn drop(&mut self) {
            REPLACEMENT.set(self.0);
        }
    }
    let _restore = BinaryOverride(REPLACEMENT.replace(Some(other)));
    work()
}

/// The binary of the first release, built from git's history once for each target folder.
pub fn released_binary() -> &'static Path {
    static BINARY: LazyLock<PathBuf> = LazyLock::new(|| {
        let test_binary = env::current_exe().expect("the test knows its path");
        let target = test_binary.ancestors().nth(3).expect("a test lies in TARGET/PROFILE/deps");
        let folder = target.join("released").join(&RELEASE[..7]);
        fs::create_dir_all(&folder).expect("the target folder is writable");
        let lock = File::create(folder.join("lock")).expect("the cache is writable");
        lock.lock().expect("the cache can be locked");
        let binary = folder.join("vuswitch");
        if !binary.exists() {
            fs::rename(build_release(&folder, target), &binary).expect("cargo made the binary");
        }
        binary
    });
    &BINARY
}

fn build_release(folder: &Path, target: &Path) -> PathBuf {
    const UNPACK: &str = r#"git archive --output "$2/source.tar" "$1" && tar -xf "$2/source.tar" -C "$2""#;
    let mut unpack = Command::new("sh");
    unpack.args(["-c", UNPACK, "sh", RELEASE]).arg(folder).current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    let is_unpacked = unpack.status().expect("sh runs").success();
    assert!(is_unpacked, "the release {RELEASE} is not in git's history; use a clone, and run `git fetch --unshallow`");

    let mut cargo = cargo();
    // With the whole workspace and an example, the dependencies get the features that they have in the tests' build.
    cargo.args(["build", "--quiet", "--locked", "--workspace", "--bin=vuswitch", "--example=paged-blast"]);
    cargo.current_dir(folder).env("CARGO_TARGET_DIR", folder.join("target"));
    // It shares compiled dependencies with today's code. Cargo keeps the crates that a wrapper builds apart.
    cargo.env("CARGO_BUILD_BUILD_DIR", target).env("RUSTC_WORKSPACE_WRAPPER", "env");
    cargo.env("CARGO_PROFILE_DEV_OPT_LEVEL", "0").env("CARGO_INCREMENTAL", "0");
    assert!(cargo.status().expect("cargo runs").success(), "cargo could not build the release {RELEASE}");
    folder.join("target/debug/vuswitch")
}

/// Builds one of the guest driver's examples.
pub fn example(name: &str) -> PathBuf {
    build("vuswitch-guest-driver", &format!("--example={name}"))
}

/// `vuswitch-guest` and its library. They lie beside the workspace's other programs, if `$VUSWITCH` says that those are built.
pub fn guest_tools() -> &'static [PathBuf; 2] {
    static TOOLS: LazyLock<[PathBuf; 2]> = LazyLock::new(|| {
        let built = env::var_os("VUSWITCH").map(|binary| Path::new(&binary).with_file_name("vuswitch-guest"));
        let program = built.filter(|it| it.exists()).unwrap_or_else(|| build("vuswitch-guest", "--locked"));
        [program.with_file_name("libvuswitch_preload.so"), program]
    });
    &TOOLS
}

fn cargo() -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    // Build scripts watch the variables that cargo sets for a test, and would run again.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(&name);
        }
    }
    cargo
}

fn build(package: &str, target: &str) -> PathBuf {
    let output = cargo()
        .args(["build", "--quiet", "--package", package, target])
        .args((!cfg!(debug_assertions)).then_some("--release"))
        .arg("--message-format=json-render-diagnostics")
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .stderr(Stdio::inherit())
        .output()
        .expect("cargo runs");
    assert!(output.status.success(), "cargo could not build {package}");
    String::from_utf8_lossy(&output.stdout)
        .lines()
        .filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok())
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .expect("cargo names the binary that it built")
}
