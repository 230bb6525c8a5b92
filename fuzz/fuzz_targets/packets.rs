//! The parser that guards decide by, against etherparse's reading of what arrives.

#![no_main]

#[path = "../../crates/switch-core/src/packet/tests/scenario.rs"]
mod scenario;

use vuswitch_core::offload::{Converter, Offload, Offloads, validate_frame};
use vuswitch_core::packet::summary::{FrameSummary, IpSummary, TransportSummary};
use vuswitch_core::{BatchStore, Budget, SharedBytesMut};

libfuzzer_sys::fuzz_target!(|choices: &[u8]| {
    scenario::summarise_a_frame(choices);
});
