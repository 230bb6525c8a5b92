//! The project's chores, run as `cargo xtask`.

mod check;
mod dist;
mod fuzz;
mod packages;
mod race;
mod shell;
mod soak;
mod structure;

use std::path::Path;
use std::process::ExitCode;

use clap::Parser;

use shell::RunCommand;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Chore {
    /// Install what is missing, then run the lints and the tests
    Test(check::TestOptions),
    /// Boot two small Linux guests on a switch with a gateway, and open a shell in one
    Guests,
    /// Run the lints alone
    Lint,
    /// Check that no type name is defined twice, and that no files import each other in a circle
    Structure,
    /// Run the loom models alone
    Loom,
    /// Run fuzz targets on nightly Rust
    Fuzz(fuzz::FuzzOptions),
    /// Race vhost-user switches, each on one core, with the guest on another
    ///
    /// Every contender gets two ports and a guest that keeps frames circling through them. All are started and
    /// frozen; each then runs alone for a short slice, in turn, so that a slow spell of the machine hits them
    /// alike. A ratio is the median over those rounds. It needs root, for huge pages, and two idle cores.
    ///
    /// VUSWITCH names the binary to race; without it, the release binary is built.
    Race(race::RaceOptions),
    /// Keep one switch under verified traffic while guests come, go and misbehave, and it is upgraded
    ///
    /// It fails on a wrong frame, a loss that no counter explains, or growing memory or descriptors.
    ///
    /// VUSWITCH names the binary to soak; without it, one with debug assertions is built.
    Soak(soak::SoakOptions),
    /// Build the Debian packages of the switch, of the guests' tools and of kvm-helper, in target/dist
    ///
    /// VUSWITCH names the binary to pack; without it, the release binary is built.
    Dist(dist::DistOptions),
}

fn guests() -> anyhow::Result<()> {
    packages::install(packages::FOR_GUESTS)?;
    packages::require_lists()?;
    shell::command("cargo run --package vuswitch-suite --bin guests").run()
}

fn main() -> ExitCode {
    let outcome = match Chore::parse() {
        Chore::Test(options) => check::test(&options),
        Chore::Guests => guests(),
        Chore::Lint => check::lint(),
        Chore::Structure => structure::check(Path::new(".")),
        Chore::Loom => check::loom(),
        Chore::Fuzz(options) => fuzz::run(&options),
        Chore::Race(options) => race::run(&options),
        Chore::Soak(options) => soak::run(&options),
        Chore::Dist(options) => dist::run(&options),
    };
    if let Err(error) = outcome {
        eprintln!("error: {error:#}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
