//! Checks of the real daemon's remap strategy. They run inside the emulated host, with the helper loaded.

mod drivers;
mod kvm_guests;

use std::process::ExitCode;

fn main() -> ExitCode {
    vuswitch_suite::run([drivers::all(), kvm_guests::all()].concat())
}
