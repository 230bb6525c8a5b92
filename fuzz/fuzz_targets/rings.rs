//! Split and packed rings, in both directions, under a driver that may turn hostile.

#![no_main]

#[path = "../../crates/virtio-net/tests/rings/machine.rs"]
mod machine;
#[path = "../../crates/virtio-net/tests/rings/scenario.rs"]
mod scenario;

use std::cell::RefCell;

thread_local! {
    static MACHINE: RefCell<machine::QueueFixture> = RefCell::default();
}

libfuzzer_sys::fuzz_target!(|input: (bool, bool, &[u8])| {
    let (is_packed, is_receiving, choices) = input;
    let kind = scenario::QueueRole { is_packed, is_receiving, may_lie: true };
    MACHINE.with_borrow_mut(|machine| scenario::run(machine, kind, choices));
});
