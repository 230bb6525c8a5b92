use std::fs;

/// Each file named `lib.rs` or `main.rs` is a crate's root.
fn findings(files: &[(&str, &str)]) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    let mut roots = Vec::new();
    for (name, text) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        if path.ends_with("lib.rs") || path.ends_with("main.rs") {
            roots.push(path);
        }
    }
    super::findings(folder.path(), &roots).unwrap()
}

/// The imports of the one circle in `files`.
fn circle(files: &[(&str, &str)]) -> Vec<String> {
    let [finding] = &findings(files)[..] else { panic!("not one finding in {files:?}") };
    finding.lines().skip(1).map(|line| line.trim().to_owned()).collect()
}

#[test]
fn a_type_name_defined_twice_is_found_whatever_kind_of_type_it_is() {
    for second in [
        "struct Ring;",
        "enum Ring {}",
        "trait Ring {}",
        "union Ring { a: u8 }",
        "type Ring = u8;",
        "fn f() { struct Ring; }",
        "#[cfg(test)] mod tests { struct Ring; }",
        "bitflags! { pub struct Ring: u8 {} }",
    ] {
        let found = findings(&[("a/lib.rs", "\npub struct Ring;"), ("b/lib.rs", second)]);
        assert_eq!(found, ["`Ring` is defined more than once; give each a specific name: a/lib.rs:2, b/lib.rs:1"]);
    }
}

#[test]
fn alternatives_shared_files_and_associated_types_are_no_duplicates() {
    let root = r#"
        #[cfg(unix)] struct Handle; #[cfg(not(unix))] type Handle = u8;
        #[cfg_attr(loom, path = "model.rs")] mod words;
        mod shared;
        impl Iterator for Handle { type Item = u8; }
        struct Item;"#;
    let files = [
        ("a/lib.rs", root),
        ("a/words.rs", "struct Words;"),
        ("a/model.rs", "struct Words;"),
        ("a/shared.rs", "struct Shared;"),
        ("b/main.rs", r#"#[path = "../a/shared.rs"] mod borrowed;"#),
    ];
    assert_eq!(findings(&files), [""; 0]);
}

#[test]
fn a_circle_is_found_however_the_import_is_spelled() {
    for import in [
        "use crate::b::B;",
        "use super::{b::{B as Other}};",
        "use crate::Exported;",
        "use crate::b::*; fn f(_: B) {}",
        "use crate::b::{self}; fn f(_: b::B) {}",
        "fn f() { crate::b::B::new(); }",
        "fn f() { assert!(self::super::b::B::is_fine()); }",
        "#[arg(value_parser = crate::b::B::parse)] struct Flag;",
        "mod inner { use super::super::b::B; }",
        "#[cfg(test)] fn check() {} #[cfg(any(test, unix))] use crate::b::B;",
    ] {
        let files = [
            ("lib.rs", "mod a; mod b; pub use b::B as Exported;"),
            ("a.rs", &format!("pub struct A; {import}")),
            ("b/mod.rs", "use crate::a::A; pub struct B;"),
        ];
        assert_eq!(circle(&files), ["a.rs -> b/mod.rs: B", "b/mod.rs -> a.rs: A"], "{import}");
    }
}

#[test]
fn a_long_circle_is_printed_without_the_files_that_only_use_it() {
    let files = [
        ("lib.rs", "mod a; mod b; mod c; use a::one;"),
        ("a.rs", "pub fn one() { crate::b::two() }"),
        ("b.rs", "pub fn two() { crate::c::three(crate::c::N) }"),
        ("c.rs", "pub const N: u8 = 0; pub fn three(_: u8) { crate::a::one() }"),
    ];
    assert_eq!(circle(&files), ["a.rs -> b.rs: two", "b.rs -> c.rs: N, three", "c.rs -> a.rs: one"]);
}

#[test]
fn a_parent_may_reexport_a_child_that_uses_it_but_not_use_the_child() {
    let parent = "mod run; pub use run::run; pub struct Shared; fn other(run: u8) -> u8 { run }";
    let child = ("run.rs", "pub fn run(_: super::Shared) {}");
    assert_eq!(findings(&[("lib.rs", parent), child]), [""; 0]);

    let parent = "mod run; pub use run::run; pub struct Shared; fn start() { run(Shared) }";
    assert_eq!(circle(&[("lib.rs", parent), child]), ["lib.rs -> run.rs: run", "run.rs -> lib.rs: Shared"]);
}

#[test]
fn tests_may_import_in_a_circle() {
    for import in [
        "#[cfg(test)] use crate::b::B;",
        "#[cfg(all(test, loom))] mod tests { use crate::b::B; }",
        "#[cfg(test)] mod t;",
    ] {
        let files = [
            ("lib.rs", "mod a; mod b;"),
            ("a.rs", &format!("pub struct A; {import}")),
            ("a/t.rs", "use super::*; use crate::b::B;"),
            ("b.rs", "use crate::a::A; pub struct B;"),
        ];
        assert_eq!(findings(&files), [""; 0], "{import}");
    }
}

#[test]
fn a_missing_file_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path().join("lib.rs");
    fs::write(&root, "mod absent;").unwrap();
    let error = super::findings(folder.path(), &[root]).unwrap_err();
    assert!(error.to_string().contains("absent.rs"), "{error}");
}
