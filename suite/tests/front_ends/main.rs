//! The switch under front ends that we did not write: QEMU with Debian guests, and DPDK's driver.

mod dpdk;
mod lifecycle;
mod memory;
mod nics;
mod queues;
mod remap;
mod users;

use std::process::ExitCode;

use vuswitch_suite::qemu::{Machine, Nic};
use vuswitch_suite::{Switch, run_where};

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
fn plain(switch: &Switch, port: &str, number: u8) -> Machine {
    Machine::new([Nic::new(switch.socket(port), number)])
}

fn main() -> ExitCode {
    let modules = [nics::all, lifecycle::all, memory::all, queues::all, users::all, dpdk::all, remap::all];
    // To a guest without an area remap is copy, so it repeats only the tests of set-up and of memory.
    run_where(modules.iter().flat_map(|tests| tests()).collect(), |strategy, test| match strategy {
        "remap" => ["remap::", "memory::", "users::two_guests"].iter().any(|start| test.starts_with(start)),
        _ => !test.starts_with("remap::"),
    })
}
