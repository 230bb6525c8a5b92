//! Private copies of frames, first in and first out, each with a time.

use std::collections::VecDeque;

use crate::offload::Offload;
use crate::{Frame, PortId, Tick};

/// What a shorter frame is charged, for its record.
const SMALLEST_CHARGE: usize = 64;
const LARGEST_CHUNK: usize = 32 << 10;

struct HeldFrame {
    time: Tick,
    /// Chunks are numbered from the first that the queue ever had.
    chunk: u32,
    start: u32,
    len: u32,
    sender: PortId,
    offload: Offload,
}

#[derive(Default)]
pub(super) struct HeldFrames {
    frames: VecDeque<HeldFrame>,
    chunks: VecDeque<Vec<u8>>,
    first_chunk: u32,
    charged: usize,
}

impl HeldFrames {
    /// The memory that each frame takes besides its bytes.
    pub const RECORD: usize = size_of::<HeldFrame>();

    pub fn charge_for(len: usize) -> usize {
        len.max(SMALLEST_CHARGE)
    }

    pub fn charged(&self) -> usize {
        self.charged
    }

    pub fn len(&self) -> usize {
        self.frames.len()
    }

    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    pub fn time(&self, index: usize) -> Option<Tick> {
        Some(self.frames.get(index)?.time)
    }

    pub fn sender(&self, index: usize) -> Option<PortId> {
        Some(self.frames.get(index)?.sender)
    }

    pub fn get(&self, index: usize) -> (Offload, &[u8]) {
        let held = &self.frames[index];
        let chunk = &self.chunks[held.chunk.wrapping_sub(self.first_chunk) as usize];
        (held.offload, &chunk[held.start as usize..][..held.len as usize])
    }

    pub fn push(&mut self, sender: PortId, frame: Frame<'_>, time: Tick) {
        if self.chunks.back().is_none_or(|chunk| chunk.capacity() - chunk.len() < frame.len()) {
            // A whole number of frames like this one, so that little of the chunk is wasted.
            let size = self.charged.clamp(1, LARGEST_CHUNK).next_multiple_of(frame.len().max(1));
            if let Some(full) = self.chunks.back_mut().filter(|chunk| chunk.len() < chunk.capacity() / 2) {
                // Or short and long frames in turn would take twice what they are charged.
                full.shrink_to_fit();
            }
            self.chunks.push_back(Vec::with_capacity(size));
        }
        let last = self.chunks.len() - 1;
        let bytes = &mut self.chunks[last];
        let start = bytes.len();
        bytes.resize(start + frame.len(), 0);
        frame.write_to((&mut bytes[start..]).into());
        let chunk = self.first_chunk.wrapping_add(last as u32);
        let offload = *frame.offload();
        self.frames.push_back(HeldFrame { time, chunk, start: start as u32, len: frame.len() as u32, sender, offload });
        self.charged += Self::charge_for(frame.len());
    }

    /// Removes the oldest frame, and returns what it was charged.
    pub fn pop(&mut self) -> usize {
        let charge = self.frames.pop_front().map_or(0, |held| Self::charge_for(held.len as usize));
        self.charged -= charge;
        if let Some(oldest) = self.frames.front().filter(|oldest| oldest.chunk != self.first_chunk) {
            self.chunks.drain(..oldest.chunk.wrapping_sub(self.first_chunk) as usize);
            self.first_chunk = oldest.chunk;
        }
        charge
    }

    /// Frees what a burst has left behind.
    pub fn trim(&mut self) {
        if self.is_empty() && self.chunks.capacity() > 64 {
            *self = Self::default();
        } else if self.frames.capacity() > 4 * self.frames.len().max(64) {
            self.frames.shrink_to(2 * self.frames.len());
        }
    }

    /// For a queue whose times never fall.
    pub fn cap_times(&mut self, latest: Tick) {
        for held in self.frames.iter_mut().rev().take_while(|held| held.time > latest) {
            held.time = latest;
        }
    }
}
