//! `cargo xtask fuzz`.

use anyhow::{Context, Result, ensure};

use crate::packages;
use crate::shell::{RunCommand, command};

pub const MANIFEST: &str = "fuzz/Cargo.toml";

#[derive(clap::Args)]
pub struct FuzzOptions {
    /// How long each target runs
    #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// The targets to run [default: all]
    #[arg(value_name = "TARGET")]
    targets: Vec<String>,
}

pub fn run(options: &FuzzOptions) -> Result<()> {
    packages::install(&[packages::CXX_COMPILER])?;
    if !command("rustup run nightly cargo --version").succeeds() {
        command("rustup toolchain install nightly --profile minimal").run().context("fuzzing needs nightly Rust")?;
    }
    if !command("cargo fuzz --version").succeeds() {
        command("cargo install --locked cargo-fuzz").run()?;
    }

    let listing = command("cargo fuzz list").read()?;
    let known: Vec<_> = listing.lines().map(str::to_owned).collect();
    let targets = if options.targets.is_empty() { &known } else { &options.targets };
    ensure!(!targets.is_empty(), "{MANIFEST} has no targets");
    for target in targets {
        ensure!(known.contains(target), "there is no fuzz target {target:?}; choose from: {}", known.join(", "));
    }
    for target in targets {
        // An input that takes ten seconds is a hang, which a guest could cause too. Inputs are long from the
        // start, because a scenario takes hundreds of choices to get anywhere.
        command("rustup run nightly cargo fuzz run")
            .args([target, "--", "-timeout=10", "-len_control=0", "-max_len=1024"])
            .arg(format!("-max_total_time={}", options.seconds))
            .run()?;
    }
    Ok(())
}
