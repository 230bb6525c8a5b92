//! What the commands print.

use std::io::{self, Write};

use anyhow::Result;
use clap::Args;

use crate::api::StatRow;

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

/// Such as `swapped path=batch`.
pub fn stat_title(stat: &StatRow) -> String {
    stat.labels.iter().fold(stat.name.clone(), |title, (label, value)| format!("{title} {label}={value}"))
}
