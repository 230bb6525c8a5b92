//! The RDMA engine's requests, against a model, and then from a hostile guest.

#![no_main]

#[path = "../../crates/rdma/tests/requests/scenario.rs"]
mod scenario;

libfuzzer_sys::fuzz_target!(|choices: &[u8]| drop(scenario::run(choices)));
