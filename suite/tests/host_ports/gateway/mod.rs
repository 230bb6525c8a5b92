//! The gateway, between real programs on Linux's own stack. `guests` has it serve virtual machines.

mod guards;
mod leases;
mod operation;
mod traffic;
pub mod world;

use vuswitch_suite::TestCase;

pub fn all() -> Vec<TestCase> {
    [traffic::all(), leases::all(), guards::all(), operation::all()].concat()
}
