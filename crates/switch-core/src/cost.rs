//! The scheduler's unit of work: roughly the time to copy one byte. Counting work instead of reading
//! the clock keeps the clock off the data path and makes scheduling repeatable.

use crate::Priority;

const FRAME: u64 = 256;
const DESCRIPTOR: u64 = 128;
/// Of an address that is not in the table at its sender's port.
pub(crate) const LEARNING: u64 = 1024;
/// Of holding a frame's offloads against its headers.
pub(crate) const INSPECTION: u64 = 256;
/// Of each receiver of a batch beyond the first: its lock, its cold ring, and its interrupt.
pub(crate) const RECEIVER: u64 = 4096;

/// A batch that has cost this much leaves its other receivers to later turns.
pub(crate) const LONGEST_BATCH: u64 = 512 << 10;

/// A busy queue is served for at least this much before queues with few frames are looked at again.
pub(crate) const SHORTEST_TURN: u64 = 32 << 10;

/// What a queue in debt is granted for each round in which the others had nothing to do.
pub(crate) const IDLE_GRANT: u64 = 2 << 10;

/// A busy queue is served for at most this much, and one frame, before the next busy one.
#[inline]
pub(crate) fn longest_turn(priority: Priority) -> u64 {
    match priority {
        Priority::High => 512 << 10,
        Priority::Normal => 128 << 10,
        Priority::Low => SHORTEST_TURN,
    }
}

#[inline]
pub(crate) fn of_frames(frames: usize, bytes: usize) -> u64 {
    frames as u64 * FRAME + bytes as u64
}

#[inline]
pub(crate) fn of_descriptors(descriptors: usize) -> u64 {
    descriptors as u64 * DESCRIPTOR
}

/// Of looking at entries of a table.
#[inline]
pub(crate) fn of_lookups(entries: usize) -> u64 {
    entries as u64 * 16
}
