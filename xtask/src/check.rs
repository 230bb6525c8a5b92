//! `cargo xtask test` and `cargo xtask lint`.

use anyhow::{Result, ensure};

use crate::shell::{RunCommand, command, root, target_dir};
use crate::{dist, fuzz, packages, race, structure};

#[derive(clap::Args)]
pub struct TestOptions {
    /// Also run the slow tests, which are marked as ignored
    #[arg(long)]
    all: bool,
}

pub fn test(options: &TestOptions) -> Result<()> {
    packages::install(packages::FOR_TESTS)?;
    packages::require_lists()?;
    lint()?;
    // With every target named, cargo builds the programs once, with the features that their tests have.
    command("cargo build --workspace --lib --bins --examples --tests").run()?;
    let program = |name| target_dir().join("debug").join(name);
    let selection = options.all.then_some("--include-ignored");
    command("cargo test --workspace --no-fail-fast --").args(selection).env("VUSWITCH", program("vuswitch")).run()?;
    command("cargo test --workspace --test black_box --")
        .args(selection)
        .env("VUSWITCH", program("fourth-strategy"))
        .env("VUSWITCH_STRATEGIES", "staged")
        .run()?;
    loom()
}

/// The library builds without the daemon, pulls in none of its crates, and has sound documentation.
fn lint_library() -> Result<()> {
    let alone = "--package vuswitch --no-default-features --features vhost-user-backend";
    command(&format!("cargo clippy {alone} -- -D warnings")).run()?;
    let tree = command(&format!("cargo tree {alone} --edges normal --prefix none")).read()?;
    for heavy in ["tokio", "clap", "crossterm", "ratatui", "comfy-table", "signal-hook"] {
        ensure!(!tree.lines().any(|line| line.starts_with(heavy)), "the library pulls in {heavy}; make it optional");
    }
    command("cargo doc --workspace --no-deps --lib").env("RUSTDOCFLAGS", "-D warnings").run()
}

pub fn lint() -> Result<()> {
    packages::rust_component("rustfmt", "fmt")?;
    packages::rust_component("clippy", "clippy")?;
    packages::install(&[packages::C_COMPILER, packages::SPARSE, packages::VERBS_HEADERS])?;

    command("cargo fmt --all --check").run()?;
    dist::manifests::check()?;
    structure::check(root())?;
    command("cargo clippy --workspace --all-targets -- -D warnings").run()?;
    lint_library()?;
    command("cargo fmt --check --manifest-path").arg(fuzz::MANIFEST).run()?;
    // The default feature builds libFuzzer, which takes a C++ compiler.
    command("cargo clippy --all-targets --no-default-features --manifest-path")
        .args([fuzz::MANIFEST, "--", "-D", "warnings"])
        .env("CARGO_TARGET_DIR", target_dir())
        .run()?;
    let of_guests =
        ["socket-cases", "verbs-cases"].map(|name| root().join(format!("suite/src/qemu/programs/{name}.c")));
    for source in race::C_PROGRAMS.map(race::source_of).into_iter().chain(of_guests) {
        command("cc -O2 -Wall -Wextra -Werror -c -o /dev/null").arg(&source).run()?;
        // sparse does not find the C library's headers for this architecture unaided.
        let architecture = command("cc -print-multiarch").read()?;
        command("sparse -Wsparse-error -multiarch-dir").arg(architecture.trim()).arg(&source).run()?;
    }
    Ok(())
}

/// The packages that have loom models, and the module that holds each one's.
const LOOM_MODELS: [(&str, &str); 4] = [
    ("vuswitch-core", "bridge::table::loom::"),
    ("vuswitch-virtqueue", "ring::loom::"),
    ("vuswitch-strategy-remap", "area::loom::"),
    ("vuswitch-strategy-s2h", "channel::loom::"),
];

/// `--cfg loom` changes every crate's flags, so it builds in a folder of its own and spares the ordinary build.
pub fn loom() -> Result<()> {
    let loom = |arguments: &str| {
        let packages = LOOM_MODELS.map(|(package, _)| format!("--package {package}")).join(" ");
        let mut cargo = command(&format!("cargo test {packages} --lib --no-fail-fast ::loom:: {arguments}"));
        cargo.env("RUSTFLAGS", "--cfg loom").env("CARGO_TARGET_DIR", target_dir().join("loom"));
        // The models are tiny, so optimising would take longer than running them.
        cargo.env("CARGO_PROFILE_DEV_OPT_LEVEL", "0");
        cargo
    };
    loom("").run()?;
    let listed = loom("-- --list").read()?;
    for (package, module) in LOOM_MODELS {
        ensure!(listed.lines().any(|test| test.starts_with(module)), "{package} has no model in `{module}`");
    }
    Ok(())
}
