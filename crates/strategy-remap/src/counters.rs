//! How the frames that a port received got there.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use vuswitch_core::{PortHandle, StatCounter};

/// The first two are swaps, by path. The rest are copies, by reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DeliveryPath {
    InPlace,
    Portable,
    Small,
    NoArea,
    NotFromArea,
    Flooded,
    Migrating,
    SameArea,
    Layout,
    PageInUse,
    Refused,
}

const PATHS: usize = 2;
const NAMES: [&str; DeliveryPath::Refused as usize + 1] = [
    "in_place",
    "portable",
    "small",
    "no_area",
    "not_from_area",
    "flooded",
    "migrating",
    "same_area",
    "layout",
    "page_in_use",
    "refused",
];

/// The outcomes of one batch.
#[derive(Default)]
pub(crate) struct BatchCounts([u64; NAMES.len()]);

impl BatchCounts {
    pub fn add(&mut self, outcome: DeliveryPath) {
        self.0[outcome as usize] += 1;
    }

    pub fn has(&self, outcome: DeliveryPath) -> bool {
        self.0[outcome as usize] != 0
    }
}

/// A port's stats `swapped{path}` and `copied{reason}`.
pub(crate) struct RemapCounters {
    frames: [StatCounter; NAMES.len()],
    explained: [AtomicBool; NAMES.len()],
}

impl RemapCounters {
    pub fn of(port: &PortHandle) -> Self {
        let frames = std::array::from_fn(|index| match index {
            ..PATHS => port.counter("swapped", &[("path", NAMES[index])]),
            _ => port.counter("copied", &[("reason", NAMES[index])]),
        });
        Self { frames, explained: Default::default() }
    }

    pub fn add(&self, counts: &BatchCounts) {
        for (total, frames) in self.frames.iter().zip(counts.0).filter(|&(_, frames)| frames != 0) {
            total.add(frames);
        }
    }

    /// True only the first time for each reason.
    pub fn should_explain(&self, reason: DeliveryPath) -> bool {
        let explained = &self.explained[reason as usize];
        !explained.load(Relaxed) && !explained.swap(true, Relaxed)
    }
}
