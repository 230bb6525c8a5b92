//! The `vuswitch` command.

mod capture;
mod cli;
mod commands;
mod config;
mod control;
mod daemon;
mod demo;
mod libvirt_hook;
mod logging;
mod manual;
mod setter;
mod show;
mod spec;
mod tables;
mod top;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    match commands::run(cli::Cli::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever read our output has seen enough.
        Err(error) if error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == io::ErrorKind::BrokenPipe) => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            let _ = writeln!(io::stderr(), "vuswitch: {error:#}");
            ExitCode::FAILURE
        }
    }
}
