//! Vsock ports, their lanes and RDMA, and shared memory.

mod lanes;
mod linux;
mod rdma;
mod rules;
mod shared;

use vuswitch_suite::TestCase;

pub fn all() -> Vec<TestCase> {
    [linux::all, lanes::all, rdma::all, rules::all, shared::all].into_iter().flat_map(|tests| tests()).collect()
}
