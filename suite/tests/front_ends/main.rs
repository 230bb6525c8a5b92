//! The switch under front ends that we did not write: QEMU with Debian guests, User-Mode Linux, and DPDK's driver.

mod addresses;
mod dpdk;
mod feature;
mod ipxe;
mod lifecycle;
mod membership;
mod memory;
mod nics;
mod qemu_10;
mod queues;
mod remap;
mod support;
mod uml;
mod users;

use std::process::ExitCode;

use vuswitch_suite::run_where;

fn main() -> ExitCode {
    let modules = [
        nics::all,
        lifecycle::all,
        memory::all,
        membership::all,
        queues::all,
        qemu_10::all,
        users::all,
        uml::all,
        addresses::all,
        ipxe::all,
        dpdk::all,
        remap::all,
    ];
    run_where(modules.iter().flat_map(|tests| tests()).collect(), |strategy, test| {
        let is_among = |starts: &[&str]| starts.iter().any(|start| test.starts_with(start));
        match strategy {
            "copy" => !is_among(&["remap::"]),
            // To a guest without an area remap is copy, so it repeats only the tests of set-up and of memory.
            "remap" => is_among(&["remap::", "memory::", "users::two_guests", "addresses::a_bond"]),
            // The strategies share the code for addresses and stream ports, and `queues::` and `memory::` have the rest of `qemu_10::`.
            _ => !is_among(&["remap::", "addresses::a_guest", "ipxe::", "qemu_10::"]),
        }
    })
}
