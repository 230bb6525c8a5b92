//! Checksums and segmentation, of frames that are sound and of frames that lie.

#![no_main]

#[path = "../../crates/switch-core/src/offload/tests/packet.rs"]
mod packet;
#[path = "../../crates/switch-core/src/offload/tests/scenario.rs"]
mod scenario;

use vuswitch_core::offload::{Converter, Offload, Offloads};
use vuswitch_core::{BatchStore, Budget, SharedBytes};

libfuzzer_sys::fuzz_target!(|input: (bool, &[u8])| match input {
    (false, choices) => scenario::convert_sound_frames(choices),
    (true, choices) => scenario::convert_a_lying_frame(choices),
});
