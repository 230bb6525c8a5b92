//! `cargo xtask dist`.

mod installs;
mod licences;
pub mod manifests;
mod workspace;

use std::fs;
use std::path::PathBuf;

use anyhow::Result;

use crate::packages;
use crate::shell::{RunCommand, command, root, target_dir};
use workspace::Workspace;

#[derive(clap::Args)]
pub struct DistOptions {
    /// The packages' Debian revision
    #[arg(long, default_value = "1")]
    revision: String,
    /// First check the last commit as a release: on the oldest Rust, for aarch64, and installed in both of cargo's ways
    #[arg(long)]
    check: bool,
}

pub fn run(options: &DistOptions) -> Result<()> {
    packages::install(&[packages::C_COMPILER, packages::DPKG_DEV])?;
    manifests::check()?;
    let workspace = Workspace::read()?;
    let folder = target_dir().join("dist");
    if options.check {
        installs::check(&workspace)?;
    }
    let binary = match std::env::var_os("VUSWITCH") {
        Some(given) => std::path::absolute(PathBuf::from(given))?,
        None => {
            command("cargo build --locked --release -p vuswitch").env("CARGO_TARGET_DIR", target_dir()).run()?;
            target_dir().join("release/vuswitch")
        }
    };
    let has_guest_tools = cfg!(target_arch = "x86_64");
    if has_guest_tools {
        command("cargo build --locked --release -p vuswitch-guest").env("CARGO_TARGET_DIR", target_dir()).run()?;
    }
    fs::create_dir_all(&folder)?;
    let notices = folder.join("THIRD-PARTY");
    fs::write(&notices, licences::notices(&workspace.dependencies)?)?;
    command("sh")
        .arg(root().join("dist/build-debs"))
        .args([&binary, &notices])
        .arg(&options.revision)
        .arg(folder)
        .args(has_guest_tools.then(|| target_dir().join("release")))
        .run()
}
