//! `cargo xtask dist --check`: what takes too many builds for every run of the tests.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::workspace::{Workspace, release_of};
use crate::packages;
use crate::shell::{RunCommand, command, root, target_dir};

const OTHER_TARGET: &str = "aarch64-unknown-linux-gnu";
const QEMU_TEST: &str = "copy::users::two_guests_ping_and_copy_a_file_without_root_or_huge_pages";

pub fn check(workspace: &Workspace) -> Result<()> {
    let changes = command("git status --porcelain").read()?;
    ensure!(changes.is_empty(), "a release is a commit, so commit or remove these changes:\n{changes}");
    packages::install(packages::FOR_TESTS)?;
    packages::require_lists()?;
    command("rustup toolchain install --no-self-update --profile minimal --target")
        .args([OTHER_TARGET, &oldest()])
        .run()?;
    oldest_cargo("check --locked --all-features --target").arg(OTHER_TARGET).args(workspace.selection()).run()?;

    let outside = TempDir::with_prefix("vuswitch-release-")?;
    let commit = command("git rev-parse HEAD").read()?;
    let url = format!("file://{}", root().display());
    install_and_try(&outside.path().join("from-git"), &["--git", &url, "--rev", commit.trim()], &target_dir())?;

    let registry = outside.path().join("registry");
    fill_registry(workspace, &registry)?;
    let replacement = "source.crates-io.replace-with='packaged'";
    let source = format!("source.packaged.directory={registry:?}");
    // Dependencies from another folder are built anew, and would displace the workspace's own builds of them.
    let builds = outside.path().join("target");
    install_and_try(&outside.path().join("from-crates"), &["--config", replacement, "--config", &source], &builds)
}

fn oldest() -> String {
    release_of(Workspace::minimum_rust()).map(|number| number.to_string()).join(".")
}

fn oldest_cargo(words: &str) -> Command {
    let mut cargo = command(&format!("rustup run {} cargo {words}", oldest()));
    cargo.env("CARGO_TARGET_DIR", target_dir());
    cargo
}

/// Makes a directory source of the packaged crates and all that they depend on.
fn fill_registry(workspace: &Workspace, registry: &Path) -> Result<()> {
    command("cargo vendor --locked --quiet --respect-source-config").arg(registry).run()?;
    oldest_cargo("package --locked --no-verify").args(workspace.selection()).run()?;
    for it in &workspace.published {
        let name = format!("{}-{}", it.name, it.version);
        let package = target_dir().join(format!("package/{name}.crate"));
        command("tar --extract --touch --file").arg(&package).arg("--directory").arg(registry).run()?;
        let listing = command("sha256sum").arg(&package).read()?;
        let checksums = json!({ "files": {}, "package": listing.split(' ').next() });
        fs::write(registry.join(name).join(".cargo-checksum.json"), checksums.to_string())?;
    }
    Ok(())
}

fn install_and_try(prefix: &Path, source: &[&str], builds: &Path) -> Result<()> {
    fs::create_dir(prefix)?;
    let mut install = oldest_cargo("install --locked vuswitch --root");
    install.arg(prefix).arg("--target-dir").arg(builds).args(source).current_dir(prefix).run()?;
    let binary = prefix.join("bin/vuswitch");
    for strategy in ["copy", "remap", "s2h"] {
        let said = Command::new(&binary).args(["demo", "--json", "--strategy", strategy]).current_dir(prefix).read()?;
        let report: Value = serde_json::from_str(&said).context("the demo's report is not JSON")?;
        let is_flawless = report["frames"].as_u64() > Some(0) && report["lost"] == 0 && report["corrupt"] == 0;
        ensure!(is_flawless, "the demo of {strategy} went wrong: {said}");
    }
    let mut qemu = command("cargo test --package vuswitch-suite --test front_ends -- --exact");
    let said = qemu.arg(QEMU_TEST).env("VUSWITCH", &binary).read()?;
    ensure!(said.contains(" 1 passed"), "the suite has no test {QEMU_TEST}:\n{said}");
    eprintln!("{} passed its demos, and connected two QEMU guests", binary.display());
    Ok(())
}
