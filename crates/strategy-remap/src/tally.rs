//! How the frames that a port received got there.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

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

/// A port's totals, over all its connections.
#[derive(Default)]
pub struct Tally {
    frames: [AtomicU64; NAMES.len()],
    explained: [AtomicBool; NAMES.len()],
}

impl Tally {
    /// Each path that was taken, with its number of frames.
    pub fn swapped(&self) -> impl Iterator<Item = (&'static str, u64)> {
        self.named().take(PATHS).filter(|&(_, frames)| frames != 0)
    }

    /// Each reason for a copy that occurred, with its number of frames.
    pub fn copied(&self) -> impl Iterator<Item = (&'static str, u64)> {
        self.named().skip(PATHS).filter(|&(_, frames)| frames != 0)
    }

    /// Adds frames that were counted before an upgrade, under their path or reason.
    pub fn import(&self, name: &str, frames: u64) {
        NAMES.iter().position(|&known| known == name).map(|index| self.frames[index].fetch_add(frames, Relaxed));
    }

    fn named(&self) -> impl Iterator<Item = (&'static str, u64)> {
        NAMES.into_iter().zip(self.frames.iter().map(|frames| frames.load(Relaxed)))
    }

    pub(crate) fn add(&self, counts: &BatchCounts) {
        for (total, frames) in self.frames.iter().zip(counts.0).filter(|&(_, frames)| frames != 0) {
            total.fetch_add(frames, Relaxed);
        }
    }

    /// True only the first time for each reason.
    pub(crate) fn should_explain(&self, reason: DeliveryPath) -> bool {
        let explained = &self.explained[reason as usize];
        !explained.load(Relaxed) && !explained.swap(true, Relaxed)
    }
}
