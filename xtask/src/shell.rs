//! Runs other programs from the workspace's root.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies inside the workspace")
}

pub fn target_dir() -> PathBuf {
    std::env::var_os("CARGO_TARGET_DIR")
        .and_then(|dir| std::path::absolute(dir).ok())
        .unwrap_or_else(|| root().join("target"))
}

/// A command from fixed words. Paths and a user's text are added with `arg`.
pub fn command(words: &str) -> Command {
    let mut words = words.split_whitespace();
    let mut command = Command::new(words.next().expect("a command names its program"));
    command.args(words).current_dir(root());
    // `cargo run` describes this package in the environment. Build scripts watch some of those variables, so
    // passing them on would rebuild crates that a plain `cargo test` has already built.
    for (name, _) in std::env::vars_os() {
        if name.to_str().is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")) {
            command.env_remove(name);
        }
    }
    command
}

pub trait RunCommand {
    /// Shows the command and its output, and fails if it does.
    fn run(&mut self) -> Result<()>;
    /// Returns the command's standard output, and fails if it does.
    fn read(&mut self) -> Result<String>;
    fn succeeds(&mut self) -> bool;
    fn describe(&self) -> String;
}

impl RunCommand for Command {
    fn run(&mut self) -> Result<()> {
        eprintln!("$ {}", self.describe());
        let status = self.status().with_context(|| format!("cannot start `{}`", self.describe()))?;
        ensure!(status.success(), "`{}` failed: {status}", self.describe());
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self.output().with_context(|| format!("cannot start `{}`", self.describe()))?;
        ensure!(output.status.success(), "`{}` failed: {}", self.describe(), String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    fn succeeds(&mut self) -> bool {
        self.stdout(Stdio::null()).stderr(Stdio::null()).status().is_ok_and(|status| status.success())
    }

    fn describe(&self) -> String {
        let words = std::iter::once(self.get_program()).chain(self.get_args());
        words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
    }
}
