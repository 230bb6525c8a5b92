//! The rings that a switch shares with a setter, and the messages between them, from either side.

#![no_main]

#[path = "../../crates/strategy-s2h/tests/garbage/scenario.rs"]
mod scenario;

thread_local! {
    static BENCH: scenario::SetterFixture = scenario::SetterFixture::default();
}

libfuzzer_sys::fuzz_target!(|input: (u8, &[u8])| match input {
    (kind, choices) if kind % 4 < 2 => scenario::ring(choices, kind % 4 == 1),
    (kind, choices) if kind % 4 == 2 => scenario::messages_to_a_setter(choices),
    (_, choices) => BENCH.with(|bench| scenario::hostile_setter(bench, choices)),
});
