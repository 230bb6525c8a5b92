//! Finds the binary under test.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

/// The `vuswitch` binary: `$VUSWITCH`, or else built once from this workspace, optimised if this code is.
pub fn binary() -> &'static Path {
    static BINARY: LazyLock<PathBuf> =
        LazyLock::new(|| env::var_os("VUSWITCH").map_or_else(|| build("vuswitch", "--bin=vuswitch"), PathBuf::from));
    &BINARY
}

/// Builds one of the guest driver's examples.
pub fn example(name: &str) -> PathBuf {
    build("vuswitch-guest-driver", &format!("--example={name}"))
}

fn build(package: &str, target: &str) -> PathBuf {
    let mut cargo = Command::new(env!("CARGO"));
    // Build scripts watch the variables that cargo sets for a test, and would run again.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(&name);
        }
    }
    let output = cargo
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
