//! The switch under front ends that we did not write: QEMU with Debian guests, User-Mode Linux, and DPDK's driver.

mod addresses;
mod dpdk;
mod ipxe;
mod lifecycle;
mod memory;
mod nics;
mod qemu_10;
mod queues;
mod remap;
mod uml;
mod users;

use std::process::ExitCode;

use vuswitch_suite::qemu::{GuestNic, LinuxGuest, QemuMachine};
use vuswitch_suite::{TestSwitch, run_where};

/// Bit numbers from the virtio specification.
mod feature {
    pub const CSUM: usize = 0;
    pub const GUEST_CSUM: usize = 1;
    pub const MTU: usize = 3;
    pub const GUEST_TSO4: usize = 7;
    pub const GUEST_TSO6: usize = 8;
    pub const GUEST_ECN: usize = 9;
    pub const HOST_TSO4: usize = 11;
    pub const HOST_TSO6: usize = 12;
    pub const HOST_ECN: usize = 13;
    pub const MRG_RXBUF: usize = 15;
    pub const GUEST_ANNOUNCE: usize = 21;
    pub const MQ: usize = 22;
    pub const INDIRECT_DESC: usize = 28;
    pub const EVENT_IDX: usize = 29;
    pub const VERSION_1: usize = 32;
    pub const RING_PACKED: usize = 34;
    pub const IN_ORDER: usize = 35;
}

/// A machine with QEMU's default NIC on a port.
fn plain(switch: &TestSwitch, port: &str, number: u8) -> QemuMachine {
    QemuMachine::new([GuestNic::new(switch.socket(port), number)])
}

/// A running guest for a part that needs Linux but not QEMU.
fn uml(switch: &TestSwitch, port: &str, number: u8) -> LinuxGuest {
    vuswitch_suite::uml::UmlMachine::new([GuestNic::new(switch.socket(port), number)]).boot()
}

#[track_caller]
fn upgrade(switch: &TestSwitch) {
    assert!(switch.succeed(&["upgrade"]).contains("has taken over"));
}

fn main() -> ExitCode {
    let modules = [
        nics::all,
        lifecycle::all,
        memory::all,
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
