//! `cargo xtask structure`: no type name is defined twice, and no files of a crate import each other in a circle.

mod circles;
mod duplicates;
mod parse;
#[cfg(test)]
mod tests;
mod tree;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde::Deserialize;

use crate::shell::{RunCommand, command};

#[derive(Deserialize)]
struct WorkspaceTargets {
    workspace_root: PathBuf,
    packages: Vec<PackageTargets>,
}

#[derive(Deserialize)]
struct PackageTargets {
    targets: Vec<CargoTarget>,
}

#[derive(Deserialize)]
struct CargoTarget {
    src_path: PathBuf,
}

/// Checks the workspace that `folder` lies in.
pub fn check(folder: &Path) -> Result<()> {
    let json = command("cargo metadata --no-deps --format-version 1").current_dir(folder).read()?;
    let workspace: WorkspaceTargets = serde_json::from_str(&json)?;
    let targets = workspace.packages.into_iter().flat_map(|package| package.targets);
    let roots: Vec<_> = targets.map(|target| target.src_path).collect();

    let findings = findings(&workspace.workspace_root, &roots)?;
    for finding in &findings {
        println!("{finding}");
    }
    ensure!(findings.is_empty(), "the structure check has {} findings", findings.len());
    Ok(())
}

/// What is wrong with the crates whose root files are `roots`. Files are named from `base`.
fn findings(base: &Path, roots: &[PathBuf]) -> Result<Vec<String>> {
    let base = base.canonicalize()?;
    let trees = roots.iter().map(|root| parse::read_crate(&base, root)).collect::<Result<Vec<_>>>()?;
    let mut findings = duplicates::find(&trees);
    for circle in trees.iter().flat_map(circles::find) {
        // Some files are part of several crates.
        if !findings.contains(&circle) {
            findings.push(circle);
        }
    }
    Ok(findings)
}
