//! The licences of the crates that are built into the binary.

use std::collections::BTreeMap;
use std::fs;

use anyhow::Result;

use super::workspace::Crate;

/// These ask for no more than a notice. docs/install.md lists them too.
const PERMITTED: &[&str] = &["Apache-2.0", "MIT", "0BSD", "BSD-2-Clause", "BSD-3-Clause", "ISC", "Unicode-3.0", "Zlib"];

/// Whether an SPDX expression can be met with permitted licences alone.
pub fn is_permitted(expression: &str) -> bool {
    let permits = |it: &spdx::LicenseReq| it.license.id().is_some_and(|id| PERMITTED.contains(&id.name));
    spdx::Expression::parse_mode(expression, spdx::ParseMode::LAX).is_ok_and(|it| it.evaluate(permits))
}

/// Each crate's licence, and then each distinct text under the names of the crates that ship it.
pub fn notices(crates: &[Crate]) -> Result<String> {
    let (mut notices, mut texts) = (String::new(), BTreeMap::<String, Vec<&str>>::new());
    for it in crates {
        notices += &format!("{} {}: {}\n", it.name, it.version, it.license.as_deref().unwrap_or_default());
        for entry in fs::read_dir(it.folder())? {
            let (name, path) = entry.map(|entry| (entry.file_name().to_string_lossy().to_uppercase(), entry.path()))?;
            if path.is_file() && ["LICEN", "COPYING", "COPYRIGHT", "NOTICE"].iter().any(|start| name.starts_with(start))
            {
                texts
                    .entry(String::from_utf8_lossy(&fs::read(path)?).trim_end().to_owned())
                    .or_default()
                    .push(&it.name);
            }
        }
    }
    notices.extend(texts.iter().map(|(text, names)| format!("\n======== {}\n\n{text}\n", names.join(", "))));
    Ok(notices)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_licence_is_permitted_if_one_choice_has_only_permitted_parts() {
        for permitted in ["MIT", "MIT/Apache-2.0", "GPL-2.0-only OR MIT", "(MIT OR Apache-2.0) AND Unicode-3.0"] {
            assert!(is_permitted(permitted), "{permitted}");
        }
        for refused in ["", "GPL-3.0-only", "MIT AND GPL-2.0-only", "see the file"] {
            assert!(!is_permitted(refused), "{refused}");
        }
    }

    #[test]
    fn the_notices_name_every_crate_and_give_a_shared_text_once() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("LICENSE-MIT"), "Do as you like.").unwrap();
        fs::write(folder.path().join("README.md"), "Read me.").unwrap();
        let manifest_path = folder.path().join("Cargo.toml");
        let license = Some("MIT".to_owned());
        let one = Crate { name: "one".into(), version: "1".into(), license, manifest_path, ..Crate::default() };
        let two = Crate { name: "two".into(), ..one.clone() };
        assert_eq!(notices(&[one, two]).unwrap(), "one 1: MIT\ntwo 1: MIT\n\n======== one, two\n\nDo as you like.\n");
    }
}
