//! What the first release stored, and a switch of that release as it runs, under today's code. It takes root.

mod files;
mod handover;
#[allow(dead_code)]
#[path = "../host_ports/host.rs"]
mod host;
mod recordings;
mod scene;
mod setter;
#[allow(dead_code)]
#[path = "../black_box/support.rs"]
mod support;
mod upgrade;

use std::process::ExitCode;

use vuswitch_suite::{released_binary, run_where};

fn main() -> ExitCode {
    if !std::env::args().any(|argument| argument == "--list") {
        // Its dependencies may have to be downloaded, which no test's namespace allows.
        released_binary();
    }
    let modules = [files::all, handover::all, setter::all, upgrade::all];
    run_where(modules.iter().flat_map(|tests| tests()).collect(), |strategy, test| {
        strategy == "copy" || test.starts_with("upgrade::a_running_")
    })
}
