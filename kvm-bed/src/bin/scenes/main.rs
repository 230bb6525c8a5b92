//! Checks of the real daemon's remap strategy. They run inside the emulated host, with the helper loaded.

mod drivers;
mod kvm_guests;

use std::process::ExitCode;

use vuswitch_suite::TestSwitch;

/// Checks how many frames have reached a port, by path or by reason.
#[track_caller]
fn expect_outcomes(switch: &TestSwitch, port: &str, expected: &[(&str, u64)]) {
    let row = switch.port(port);
    let mut outcomes = row.swapped;
    outcomes.extend(row.copied);
    assert_eq!(outcomes, expected.iter().map(|&(name, frames)| (name.to_owned(), frames)).collect());
}

fn main() -> ExitCode {
    vuswitch_suite::run([drivers::all(), kvm_guests::all()].concat())
}
