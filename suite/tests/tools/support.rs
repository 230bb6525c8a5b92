//! The shipped files, and other programs' output.

use std::path::{Path, PathBuf};
use std::process::Command;

pub fn dist(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../dist").join(file)
}

/// What a command printed, or else its complaint.
pub fn attempt(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}; run `cargo xtask test`"));
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    attempt(command).unwrap_or_else(|complaint| panic!("{command:?} failed: {complaint}"))
}
