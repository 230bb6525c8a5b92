//! Checks what the published crates say about themselves, and what they depend on. It builds nothing.

use anyhow::{Result, ensure};

use super::licences;
use super::workspace::{Crate, Workspace, release_of};
use crate::shell::{RunCommand, command, root};

pub fn check() -> Result<()> {
    let workspace = Workspace::read()?;
    let mut problems = Vec::new();
    for it in &workspace.published {
        let files = command("cargo package --list --allow-dirty --package").arg(&it.name).read()?;
        problems.extend(gaps(it, &files).into_iter().map(|gap| format!("{} lacks {gap}", it.name)));
    }
    problems.extend(workspace.dependencies.iter().filter_map(objection));
    let claim = format!("Rust {} or newer", Workspace::minimum_rust());
    if !std::fs::read_to_string(root().join("docs/install.md"))?.contains(&claim) {
        problems.push(format!("docs/install.md does not say \"{claim}\""));
    }
    ensure!(problems.is_empty(), "the crates are not fit to publish:\n{}", problems.join("\n"));
    Ok(())
}

/// `files` are those of its package, one a line.
fn gaps(it: &Crate, files: &str) -> Vec<&'static str> {
    let has_file = |name| files.lines().any(|file| file == name);
    let needs = [
        ("a description", it.description.is_some()),
        ("license.workspace", it.license.as_deref() == Some(env!("CARGO_PKG_LICENSE"))),
        ("rust-version.workspace", it.rust_version.as_deref() == Some(Workspace::minimum_rust())),
        ("readme.workspace", it.readme.is_some() && has_file("README.md")),
        ("keywords.workspace", !it.keywords.is_empty()),
        ("categories.workspace", !it.categories.is_empty()),
        ("a link to LICENSE-APACHE", has_file("LICENSE-APACHE")),
        ("a link to LICENSE-MIT", has_file("LICENSE-MIT")),
        ("`publish = false`, as it lies outside crates/", it.folder().starts_with(root().join("crates"))),
    ];
    needs.into_iter().filter(|(_, is_met)| !is_met).map(|(need, _)| need).collect()
}

fn objection(Crate { name, license, rust_version, .. }: &Crate) -> Option<String> {
    let license = license.as_deref().unwrap_or("none");
    if !licences::is_permitted(license) {
        return Some(format!("the licence of {name} is not among the permitted ones: {license}"));
    }
    let newer = rust_version.as_ref().filter(|needed| release_of(needed) > release_of(Workspace::minimum_rust()));
    newer.map(|needed| format!("{name} needs Rust {needed}, which is newer than rust-version"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bare_crate_lacks_all_but_the_file_that_it_has() {
        let bare = Crate { manifest_path: root().join("tool/Cargo.toml"), ..Crate::default() };
        let gaps = gaps(&bare, "Cargo.toml\nLICENSE-MIT\n");
        assert!(gaps.len() == 8 && !gaps.contains(&"a link to LICENSE-MIT"), "{gaps:?}");
    }

    #[test]
    fn a_dependency_is_refused_for_its_licence_or_for_needing_a_newer_rust() {
        let objects = |license: &str, rust: &str| {
            objection(&Crate { license: Some(license.into()), rust_version: Some(rust.into()), ..Crate::default() })
        };
        assert_eq!(objects("MIT", &format!("{}.0", Workspace::minimum_rust())), None);
        assert!(objects("MIT", "1.1000").is_some_and(|it| it.contains("needs Rust 1.1000")));
        assert!(objects("GPL-3.0-only", "1.60").is_some_and(|it| it.contains("GPL-3.0-only")));
    }
}
