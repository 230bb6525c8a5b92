//! The commands and files that fit the switch into a host. No strategy matters to them.

mod deb;
mod hook;
mod libvirtd;
mod packaging;
mod show;
mod support;
mod top;

use std::process::ExitCode;

use vuswitch_suite::run_where;

fn main() -> ExitCode {
    let modules = [hook::all, show::all, top::all, packaging::all, deb::all];
    run_where(modules.iter().flat_map(|tests| tests()).collect(), |strategy, _| strategy == "copy")
}
