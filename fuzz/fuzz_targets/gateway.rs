//! What a guest can send a gateway, beside another guest's connection.

#![no_main]

#[allow(dead_code)]
#[path = "../../crates/gateway/tests/router/lab.rs"]
mod lab;
#[allow(dead_code)]
#[path = "../../crates/gateway/tests/router/peer.rs"]
mod peer;
#[path = "../../crates/gateway/tests/router/scenario.rs"]
mod scenario;

libfuzzer_sys::fuzz_target!(|choices: &[u8]| {
    scenario::withstand(choices);
});
