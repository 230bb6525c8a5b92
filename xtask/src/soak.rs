//! `cargo xtask soak`. The soak itself is the suite's.

use std::hash::{BuildHasher, RandomState};

use anyhow::Result;

use crate::shell::{RunCommand, command};

#[derive(clap::Args)]
pub struct SoakOptions {
    /// How long it lasts
    #[arg(long, default_value_t = 20)]
    minutes: u32,
    /// Makes the choices of an earlier soak again, though not its timing [default: random]
    #[arg(long)]
    seed: Option<u64>,
}

pub fn run(options: &SoakOptions) -> Result<()> {
    let seed = options.seed.unwrap_or_else(|| RandomState::new().hash_one(0) >> 32);
    command("cargo test --package vuswitch-suite --test soak -- --nocapture the_switch_survives")
        .env("VUSWITCH_SOAK_SECONDS", (u64::from(options.minutes) * 60).to_string())
        .env("VUSWITCH_SOAK_SEED", seed.to_string())
        .run()
}
