//! A queue's frame buffers, and the chains that describe them.

use std::ops::Range;

use crate::{DriverBytes, DriverDescriptor, DriverHeader, DriverRing, PAGE};

const CACHE_LINE: usize = 64;
/// Unused bytes between the pieces of a buffer, so that a device cannot treat them as one.
const GAP: usize = 3;

/// The shape of one queue.
#[derive(Clone, Debug)]
pub struct QueueConfig {
    /// Descriptors in the ring.
    pub size: u16,
    /// Bytes in a buffer, the header included. A frame that is sent must fit in one.
    pub buffer_len: usize,
    /// The lengths of a chain's first descriptors. One more takes whatever is left.
    pub cuts: Vec<usize>,
    /// Which descriptor of a chain is the first in an indirect table. Packed rings allow only 0.
    pub indirect_from: Option<usize>,
    /// Each buffer has a slot that starts at a multiple of this: [`PAGE`] puts one in a page.
    pub align: usize,
    /// Where a buffer starts in its slot. By default, that puts the frame on a cache line.
    pub headroom: usize,
}

impl Default for QueueConfig {
    fn default() -> Self {
        let headroom = CACHE_LINE - DriverHeader::MAX_LEN;
        Self { size: 256, buffer_len: 2048, cuts: Vec::new(), indirect_from: None, align: CACHE_LINE, headroom }
    }
}

impl QueueConfig {
    /// Buffers of whole pages that hold nothing else, as the remap strategy needs them.
    pub fn paged(size: u16, buffer_len: usize) -> Self {
        Self { size, buffer_len: buffer_len.next_multiple_of(PAGE), align: PAGE, headroom: 0, ..Self::default() }
    }

    /// How many buffers the ring holds at once.
    pub fn buffers(&self) -> usize {
        usize::from(self.size) / (self.indirect_from.unwrap_or(usize::MAX).min(self.cuts.len()) + 1)
    }

    /// The memory that the ring and its indirect tables need.
    pub fn ring_memory(&self) -> usize {
        DriverRing::memory_for(self.size) + (self.buffers() * self.table_len()).next_multiple_of(PAGE)
    }

    /// The memory that the frame buffers need.
    pub fn buffer_memory(&self) -> usize {
        (self.buffers() * self.stride()).next_multiple_of(PAGE)
    }

    fn table_len(&self) -> usize {
        self.indirect_from.map_or(0, |_| (self.cuts.len() + 1) * DriverDescriptor::SIZE)
    }

    fn stride(&self) -> usize {
        (self.headroom + self.buffer_len + self.cuts.len() * GAP).next_multiple_of(self.align)
    }
}

/// Numbered buffers. Offsets count a buffer's own bytes, whatever pieces it lies in.
pub(crate) struct FrameBuffers {
    pub config: QueueConfig,
    pub count: usize,
    memory: DriverBytes,
    tables: DriverBytes,
    stride: usize,
    pieces: Vec<Range<usize>>,
    chain: Vec<DriverDescriptor>,
}

impl FrameBuffers {
    pub fn new(config: &QueueConfig, rings: &mut DriverBytes, buffers: &mut DriverBytes) -> Self {
        let mut pieces = Vec::new();
        let mut start = 0;
        for cut in &config.cuts {
            pieces.push(start..start + cut);
            start += cut;
        }
        assert!(start <= config.buffer_len, "the cuts are longer than the buffer");
        pieces.push(start..config.buffer_len);
        Self {
            config: config.clone(),
            count: config.buffers(),
            memory: buffers.take(config.buffer_memory()),
            tables: rings.take(config.buffers() * config.table_len()),
            stride: config.stride(),
            chain: Vec::with_capacity(pieces.len()),
            pieces,
        }
    }

    #[inline]
    fn start(&self, buffer: u32) -> usize {
        buffer as usize * self.stride + self.config.headroom
    }

    /// Calls `visit` with each place in memory, and the part of the `len` bytes that lies there.
    #[inline]
    fn locate(&self, buffer: u32, offset: usize, len: usize, mut visit: impl FnMut(usize, Range<usize>)) {
        assert!(offset + len <= self.config.buffer_len, "the frame is longer than the queue's buffer_len");
        if self.pieces.len() == 1 {
            return visit(self.start(buffer) + offset, 0..len);
        }
        for (index, piece) in self.pieces.iter().enumerate() {
            let (from, to) = (piece.start.max(offset), piece.end.min(offset + len));
            if from < to {
                visit(self.start(buffer) + index * GAP + from, from - offset..to - offset);
            }
        }
    }

    #[inline]
    pub fn write(&self, buffer: u32, offset: usize, bytes: &[u8]) {
        self.locate(buffer, offset, bytes.len(), |at, part| self.memory.write(at, &bytes[part]));
    }

    #[inline]
    pub fn read(&self, buffer: u32, offset: usize, bytes: &mut [u8]) {
        self.locate(buffer, offset, bytes.len(), |at, part| self.memory.read(at, &mut bytes[part]));
    }

    /// Starts to fetch the first lines of a buffer that holds `len` bytes.
    #[inline]
    pub fn prefetch(&self, buffer: u32, len: usize) {
        let start = self.start(buffer);
        for line in start / CACHE_LINE..(start + len.min(4 * CACHE_LINE)).div_ceil(CACHE_LINE) {
            self.memory.prefetch(line * CACHE_LINE);
        }
    }

    /// Adds the first `len` bytes of a buffer to `ring`, with its number as the token.
    #[inline]
    pub fn add_to(&mut self, ring: &mut DriverRing, buffer: u32, len: usize, flags: u16) {
        let address = self.memory.guest_address() + self.start(buffer) as u64;
        if self.pieces.len() == 1 && self.config.indirect_from.is_none() {
            ring.add(&[DriverDescriptor { address, len: len as u32, flags }], buffer);
        } else {
            self.add_chain(ring, buffer, DriverDescriptor { address, len: len as u32, flags });
        }
    }

    fn add_chain(&mut self, ring: &mut DriverRing, buffer: u32, whole: DriverDescriptor) {
        let len = whole.len as usize;
        self.chain.clear();
        for (index, piece) in self.pieces.iter().enumerate().take_while(|(_, piece)| piece.start < len) {
            let address = whole.address + (index * GAP + piece.start) as u64;
            self.chain.push(DriverDescriptor { address, len: (piece.end.min(len) - piece.start) as u32, ..whole });
        }
        if let Some(direct) = self.config.indirect_from.filter(|&direct| direct < self.chain.len()) {
            let table =
                ring.write_table(&self.tables, buffer as usize * self.config.table_len(), &self.chain[direct..]);
            self.chain.truncate(direct);
            self.chain.push(table);
        }
        ring.add(&self.chain, buffer);
    }
}
