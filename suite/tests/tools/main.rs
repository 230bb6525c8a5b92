//! The commands and files that fit the switch into a host. No strategy matters to them.

mod deb;
mod hook;
mod libvirtd;
mod packaging;
mod show;
mod top;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use vuswitch_suite::run_where;

fn dist(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../dist").join(file)
}

/// What a command printed, or else its complaint.
fn attempt(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}; run `cargo xtask test`"));
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

#[track_caller]
fn succeed(command: &mut Command) -> String {
    attempt(command).unwrap_or_else(|complaint| panic!("{command:?} failed: {complaint}"))
}

fn main() -> ExitCode {
    let modules = [hook::all, show::all, top::all, packaging::all, deb::all];
    run_where(modules.iter().flat_map(|tests| tests()).collect(), |strategy, _| strategy == "copy")
}
