//! Vhost-user messages in any order and state of repair, with traffic and a bystander.

#![no_main]

#[path = "../../crates/vhost-port/tests/messages/front_end.rs"]
mod front_end;
#[path = "../../crates/vhost-port/tests/messages/scenario.rs"]
mod scenario;

thread_local! {
    static BENCH: front_end::TwoPortSwitch = front_end::TwoPortSwitch::default();
}

libfuzzer_sys::fuzz_target!(|choices: &[u8]| BENCH.with(|bench| scenario::run(bench, choices)));
