//! What cargo says about the crates that users get.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::shell::{RunCommand, command};

#[derive(Clone, Default, Deserialize)]
pub struct Crate {
    pub name: String,
    pub version: String,
    pub description: Option<String>,
    pub license: Option<String>,
    pub readme: Option<String>,
    pub keywords: Vec<String>,
    pub categories: Vec<String>,
    pub rust_version: Option<String>,
    pub manifest_path: PathBuf,
    /// `None` for the workspace's own.
    pub source: Option<String>,
    /// The registries that it may go to, if not all.
    pub publish: Option<Vec<String>>,
}

impl Crate {
    pub fn folder(&self) -> &Path {
        self.manifest_path.parent().expect("a manifest lies in a folder")
    }
}

pub struct Workspace {
    pub published: Vec<Crate>,
    /// The crates of others that are built into those, on this platform.
    pub dependencies: Vec<Crate>,
}

impl Workspace {
    pub fn read() -> Result<Self> {
        #[derive(Deserialize)]
        struct Metadata {
            packages: Vec<Crate>,
        }
        let json =
            command("cargo metadata --locked --all-features --format-version 1 --filter-platform host-tuple").read()?;
        let (own, others): (Vec<_>, Vec<_>) =
            serde_json::from_str::<Metadata>(&json)?.packages.into_iter().partition(|it| it.source.is_none());
        let published = own.into_iter().filter(|it| it.publish.is_none()).collect();
        let mut workspace = Self { published, dependencies: others };

        // The metadata has the tests' dependencies too.
        let tree = "cargo tree --locked --all-features --edges normal,build --prefix none";
        let tree = command(tree).args(workspace.selection()).read()?;
        let used: BTreeSet<_> = tree.lines().map(|line| line.split(' ').take(2).collect::<Vec<_>>()).collect();
        workspace.dependencies.retain(|it| used.contains(&vec![&*it.name, &format!("v{}", it.version)]));
        workspace.dependencies.first().context("cargo tree's output is not understood")?;
        Ok(workspace)
    }

    /// The arguments that make cargo work on the published crates.
    pub fn selection(&self) -> Vec<String> {
        self.published.iter().map(|it| format!("--package={}", it.name)).collect()
    }

    /// The oldest Rust that the workspace claims to build with.
    pub fn minimum_rust() -> &'static str {
        env!("CARGO_PKG_RUST_VERSION")
    }
}

/// The numbers of a version such as 1.95, with zeros for those left out.
pub fn release_of(version: &str) -> [u32; 3] {
    let mut numbers = version.split('.').map(|number| number.parse().unwrap_or(u32::MAX));
    [(); 3].map(|()| numbers.next().unwrap_or(0))
}
