//! Private copies of the frames that a receiver had no room for.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use crate::offload::Offload;
use crate::{Batch, Frame, Group, Span, Tick};

pub(crate) const MOST_BYTES: usize = 1 << 20;
pub(crate) const LONGEST_WAIT: Duration = Duration::from_millis(100);
const SWITCH_WIDE_BYTES: usize = 64 << 20;
/// What a shorter frame is charged, for its record.
const SMALLEST_CHARGE: usize = 64;
const CHUNK_BYTES: std::ops::RangeInclusive<usize> = 2 << 10..=32 << 10;

/// The bytes that all backlogs of one switch hold.
#[derive(Default)]
pub(crate) struct Pool(AtomicUsize);

impl Pool {
    /// How much more a port that holds `held` bytes may take. It never holds more than stays free,
    /// so stuck receivers cannot use up what the others need for their bursts.
    pub fn allowance(&self, held: usize) -> usize {
        SWITCH_WIDE_BYTES.saturating_sub(self.0.load(Relaxed)).saturating_sub(held) / 2
    }
}

struct Held {
    since: Tick,
    /// Chunks are numbered from the first that this backlog ever had.
    chunk: u32,
    start: u32,
    len: u32,
    offload: Offload,
}

pub(crate) struct Backlog {
    frames: VecDeque<Held>,
    chunks: VecDeque<Vec<u8>>,
    first_chunk: u32,
    charged: usize,
    pool: Arc<Pool>,
}

impl Backlog {
    pub fn new(pool: Arc<Pool>) -> Self {
        Self { frames: VecDeque::new(), chunks: VecDeque::new(), first_chunk: 0, charged: 0, pool }
    }

    /// Moves the frames out, and leaves this backlog empty.
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self::new(self.pool.clone()))
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    pub fn len(&self) -> usize {
        self.frames.len()
    }

    pub fn bytes(&self) -> usize {
        self.charged
    }

    /// When the oldest frame has waited too long.
    pub fn deadline(&self) -> Tick {
        self.frames.front().map_or(Tick::NEVER, |oldest| oldest.since + LONGEST_WAIT)
    }

    /// Keeps the frames that fit, and returns how many did not. `elsewhere` is what the port's other
    /// backlogs hold.
    pub fn hold(&mut self, frames: Group<'_>, elsewhere: usize, now: Tick) -> usize {
        let before = self.charged;
        let limit = MOST_BYTES.min(before + self.pool.allowance(before + elsewhere));
        let mut refused = 0;
        for frame in frames {
            let charged = self.charged + frame.len().max(SMALLEST_CHARGE);
            if charged <= limit {
                self.append(frame, now);
                self.charged = charged;
            } else {
                refused += 1;
            }
        }
        if self.charged != before {
            self.pool.0.fetch_add(self.charged - before, Relaxed);
        }
        refused
    }

    fn append(&mut self, frame: Frame<'_>, since: Tick) {
        if self.chunks.back().is_none_or(|chunk| chunk.capacity() - chunk.len() < frame.len()) {
            let size = self.charged.clamp(*CHUNK_BYTES.start(), *CHUNK_BYTES.end());
            // A whole number of frames like this one, so that little of the chunk is wasted.
            self.chunks.push_back(Vec::with_capacity(size.next_multiple_of(frame.len().max(1))));
        }
        let last = self.chunks.len() - 1;
        let bytes = &mut self.chunks[last];
        let start = bytes.len();
        bytes.resize(start + frame.len(), 0);
        frame.write_to((&mut bytes[start..]).into());
        let (chunk, offload) = (self.first_chunk.wrapping_add(last as u32), *frame.offload());
        self.frames.push_back(Held { since, chunk, start: start as u32, len: frame.len() as u32, offload });
    }

    /// Oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (Offload, &[u8])> {
        self.frames.iter().map(|held| {
            let chunk = &self.chunks[held.chunk.wrapping_sub(self.first_chunk) as usize];
            (held.offload, &chunk[held.start as usize..][..held.len as usize])
        })
    }

    /// Shows the oldest frames, without removing them.
    pub fn peek<'m>(&'m self, into: &mut Batch<'m>) {
        let mut frames = self.iter();
        while into.has_room()
            && let Some((offload, frame)) = frames.next()
        {
            into.push_pieces(offload, [Span::from(frame)]);
        }
    }

    /// Removes the oldest frames, and frees what only they used.
    pub fn release(&mut self, count: usize) {
        if count == 0 {
            return;
        }
        let freed: usize = self.frames.drain(..count).map(|held| (held.len as usize).max(SMALLEST_CHARGE)).sum();
        self.charged -= freed;
        self.pool.0.fetch_sub(freed, Relaxed);
        match self.frames.front() {
            Some(oldest) => {
                self.chunks.drain(..oldest.chunk.wrapping_sub(self.first_chunk) as usize);
                self.first_chunk = oldest.chunk;
            }
            None => (self.frames, self.chunks) = Default::default(),
        }
    }

    /// Removes the frames that have waited too long, and returns how many.
    pub fn expire(&mut self, now: Tick) -> usize {
        let count = self.frames.iter().take_while(|held| held.since + LONGEST_WAIT <= now).count();
        self.release(count);
        count
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        self.release(self.frames.len());
    }
}
