//! What the commands print.

use std::io::{self, Write};

use anyhow::Result;
use clap::Args;

#[derive(Args)]
pub struct OutputFormat {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

/// Unlike `println!`, this survives a closed pipe.
pub fn print(text: &str) -> Result<()> {
    Ok(writeln!(io::stdout(), "{text}")?)
}
