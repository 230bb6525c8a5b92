//! Copies of a port's frames, for a capture. A slow reader loses copies, never traffic.

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::{FrameGroup, Tick, lock};

const MOST_BYTES: usize = 4 << 20;
const MOST_FRAMES: usize = 32 << 10;

/// Seen from the switch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// Taken from the port, whatever became of it.
    In,
    /// Routed to the port, before its offloads are converted.
    Out,
}

/// The frames since a tap was last read.
pub struct Recording {
    bytes: Vec<u8>,
    frames: Vec<(Tick, Direction, usize)>,
    /// How many more came after these, and found no room.
    pub lost: u64,
}

impl Default for Recording {
    fn default() -> Self {
        Self { bytes: Vec::with_capacity(MOST_BYTES), frames: Vec::with_capacity(MOST_FRAMES), lost: 0 }
    }
}

impl Recording {
    pub fn frames(&self) -> impl Iterator<Item = (Tick, Direction, &[u8])> {
        let mut rest = &self.bytes[..];
        self.frames.iter().map_while(move |&(time, direction, len)| Some((time, direction, rest.split_off(..len)?)))
    }
}

#[derive(Default)]
pub struct Tap {
    recording: Mutex<Recording>,
    has_frames: Condvar,
}

impl Tap {
    pub(crate) fn record(&self, group: FrameGroup<'_>, direction: Direction, now: Tick) {
        let Recording { bytes, frames, lost } = &mut *lock(&self.recording);
        if frames.is_empty() {
            self.has_frames.notify_one();
        }
        for frame in group {
            let start = bytes.len();
            if start + frame.len() > MOST_BYTES || frames.len() == MOST_FRAMES {
                *lost += 1;
                continue;
            }
            bytes.resize(start + frame.len(), 0);
            frame.write_to((&mut bytes[start..]).into());
            frames.push((now, direction, frame.len()));
        }
    }

    /// Waits up to `patience` for a frame, and exchanges what has been recorded for the emptied `recording`.
    pub fn read(&self, recording: &mut Recording, patience: Duration) {
        recording.bytes.clear();
        recording.frames.clear();
        recording.lost = 0;
        let waited = self.has_frames.wait_timeout_while(lock(&self.recording), patience, |it| it.frames.is_empty());
        std::mem::swap(recording, &mut waited.unwrap_or_else(PoisonError::into_inner).0);
    }
}
