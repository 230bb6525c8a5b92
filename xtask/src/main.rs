//! The project's chores, run as `cargo xtask`.

mod check;
mod fuzz;
mod packages;
mod race;
mod shell;

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Install what is missing, then run every lint and test
    Test,
    /// Run the lints alone
    Lint,
    /// Run fuzz targets on nightly Rust
    Fuzz(fuzz::Options),
    /// Race vhost-user switches, each on one core, with the guest on another
    ///
    /// Every contender gets two ports and a guest that keeps frames circling through them. All are started and
    /// frozen; each then runs alone for a short slice, in turn, so that a slow spell of the machine hits them
    /// alike. A ratio is the median over those rounds. It needs root, for huge pages, and two idle cores.
    ///
    /// VUSWITCH names the binary to race; without it, the release binary is built.
    Race(race::Options),
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Test => check::everything(),
        Task::Lint => check::lint(),
        Task::Fuzz(options) => fuzz::run(&options),
        Task::Race(options) => race::run(&options),
    };
    outcome.inspect_err(|error| eprintln!("error: {error:#}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
