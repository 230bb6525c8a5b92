//! A single-producer ring of records, for both directions and both ends.
//!
//! Each end keeps its own position in private memory, reads each word of the other's once, and checks
//! it. A descriptor has a record's offset in its low half, then its length, and `HAS_HEADER` on top.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use vuswitch_core::offload::Offload;
use vuswitch_core::{MAX_FRAME, SharedBytes, SharedBytesMut};

use crate::channel::{Channel, RingId, SLOTS, SharedRing};

/// Records start on cache lines. An offload header has the line before its frame.
const LINE: usize = 64;
const HAS_HEADER: u64 = 1 << 63;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CorruptRing {
    #[error("the other side wrote an impossible position into a ring that switch and setter share")]
    Position,
    #[error("the other side named a frame outside the memory that switch and setter share")]
    Descriptor,
}

pub struct Producer {
    pub(crate) channel: Arc<Channel>,
    pub(crate) ring_id: RingId,
    produced: u32,
    consumed: u32,
    /// Where the next record goes.
    head: usize,
    /// Where each unconsumed record starts.
    starts: Box<[u32; SLOTS]>,
}

impl Producer {
    /// Carries on where the last producer stopped, once its records are consumed.
    pub fn new(channel: Arc<Channel>, ring_id: RingId) -> Self {
        let ring = channel.ring(ring_id);
        let produced = ring.producer.position.load(Relaxed);
        let consumed = produced.wrapping_sub(ring.waiting() as u32);
        Self { channel, ring_id, produced, consumed, head: 0, starts: Box::new([0; SLOTS]) }
    }

    /// The records that were unconsumed at the last look.
    #[inline]
    pub fn waiting(&self) -> usize {
        self.produced.wrapping_sub(self.consumed) as usize
    }

    /// Looks how far the consumer is, and says whether it moved.
    #[inline]
    pub fn look(&mut self) -> Result<bool, CorruptRing> {
        // Acquire: pairs with `Consumer::release`, before the records are overwritten.
        let consumed = self.channel.ring(self.ring_id).consumer.position.load(Acquire);
        let progress = consumed.wrapping_sub(self.consumed) as usize;
        if progress > self.waiting() {
            return Err(CorruptRing::Position);
        }
        self.consumed = consumed;
        if consumed == self.produced {
            self.head = 0;
        }
        Ok(progress > 0)
    }

    /// Where the free bytes after `head` end, and how many more there are at the arena's start.
    #[inline]
    fn free(&self) -> (usize, usize) {
        let size = self.channel.arena(self.ring_id).len();
        let tail = self.starts[self.consumed as usize % SLOTS] as usize;
        match self.waiting() {
            0 => (size, 0),
            _ if self.head > tail => (size, tail),
            _ => (tail, 0),
        }
    }

    /// `frames` frames are sure to fit if all but the last have fewer bytes than this in all.
    #[inline]
    pub fn sure_bytes(&self, frames: usize) -> usize {
        let (end, at_start) = self.free();
        (end - self.head).max(at_start).saturating_sub(MAX_FRAME + frames * 2 * LINE)
    }

    pub fn is_half_full(&self) -> bool {
        let (end, at_start) = self.free();
        self.waiting() >= SLOTS / 2 || end - self.head + at_start <= self.channel.arena(self.ring_id).len() / 2
    }

    /// Publishes the records that `write` adds.
    #[inline(always)]
    pub fn produce(&mut self, write: impl FnOnce(&mut RecordWriter<'_>)) -> Result<(), CorruptRing> {
        self.look()?;
        let (end, at_start) = self.free();
        let mut writer = RecordWriter {
            ring: self.channel.ring(self.ring_id),
            arena: self.channel.arena(self.ring_id),
            starts: &mut self.starts,
            produced: self.produced,
            last: self.consumed.wrapping_add(SLOTS as u32),
            head: self.head,
            end,
            at_start,
        };
        write(&mut writer);
        if writer.produced != self.produced {
            // Release: pairs with `Consumer::consume`, before the records are read.
            writer.ring.producer.position.store(writer.produced, Release);
            self.produced = writer.produced;
            self.head = writer.head;
        }
        Ok(())
    }
}

pub struct RecordWriter<'a> {
    ring: &'a SharedRing,
    arena: SharedBytesMut<'a>,
    starts: &'a mut [u32; SLOTS],
    produced: u32,
    last: u32,
    head: usize,
    end: usize,
    at_start: usize,
}

impl<'a> RecordWriter<'a> {
    /// Adds a record, whose bytes the caller must fill in. `None`: the ring is full.
    #[inline(always)]
    pub fn add(&mut self, len: usize, offload: &Offload) -> Option<SharedBytesMut<'a>> {
        let (lead, flag) = if offload.is_requested() { (LINE, HAS_HEADER) } else { (0, 0) };
        let size = lead + len.max(1).div_ceil(LINE) * LINE;
        if self.produced == self.last {
            return None;
        }
        if self.head + size > self.end {
            if size > self.at_start {
                return None;
            }
            self.head = 0;
            self.end = self.at_start;
            self.at_start = 0;
        }
        let (header, bytes) = self.arena.part(self.head, lead + len)?.split_at(lead);
        if offload.is_requested() {
            let (first, last) = offload.to_words();
            header.fill((u128::from(first) | u128::from(last) << 64).to_le_bytes()[..].into());
        }
        let slot = self.produced as usize % SLOTS;
        self.ring.descriptors[slot].store(self.head as u64 | (len as u64) << 32 | flag, Relaxed);
        self.starts[slot] = self.head as u32;
        self.produced = self.produced.wrapping_add(1);
        self.head += size;
        Some(bytes)
    }
}

pub struct Consumer {
    pub(crate) channel: Arc<Channel>,
    pub(crate) ring_id: RingId,
    taken: u32,
}

impl Consumer {
    /// Carries on where the last consumer stopped.
    pub fn new(channel: Arc<Channel>, ring_id: RingId) -> Self {
        Self { taken: channel.ring(ring_id).consumer.position.load(Relaxed), channel, ring_id }
    }

    pub fn is_empty(&self) -> bool {
        self.channel.ring(self.ring_id).producer.position.load(Relaxed) == self.taken
    }

    /// Shows `take` each waiting record's offload header, if it has one, and its bytes, until it refuses one.
    #[inline(always)]
    pub fn consume<'m>(
        &'m mut self,
        mut take: impl FnMut(SharedBytes<'m>, SharedBytes<'m>) -> bool,
    ) -> Result<(), CorruptRing> {
        let ring = self.channel.ring(self.ring_id);
        let arena = self.channel.arena(self.ring_id);
        let produced = ring.producer.position.load(Acquire);
        let mut taken = self.taken;
        if produced.wrapping_sub(taken) as usize > SLOTS {
            return Err(CorruptRing::Position);
        }
        let mut outcome = Ok(());
        while taken != produced {
            let descriptor = ring.descriptors[taken as usize % SLOTS].load(Relaxed);
            let lead = if descriptor & HAS_HEADER == 0 { 0 } else { LINE };
            let Some(record) =
                arena.part(descriptor as u32 as usize, lead + ((descriptor & !HAS_HEADER) >> 32) as usize)
            else {
                outcome = Err(CorruptRing::Descriptor);
                break;
            };
            let (header, bytes) = record.as_readable().split_at(lead);
            if !take(header, bytes) {
                break;
            }
            taken = taken.wrapping_add(1);
        }
        self.taken = taken;
        outcome
    }

    /// Lets the producer overwrite what was consumed.
    #[inline]
    pub fn release(&self) {
        self.channel.ring(self.ring_id).consumer.position.store(self.taken, Release);
    }
}
