//! Up to 64 frames, taken from one source in one turn.

use std::sync::atomic::{Ordering, compiler_fence};

use super::loan::Loan;
use super::{Frame, FrameGroup, HEAD, ScatterWriter, SharedBytes, SharedBytesMut, Slot};
use crate::offload::Offload;

/// The most frames in a batch. A set of them is one `u64`.
pub const BATCH: usize = 64;

/// When a batch is full. The frame that crosses a limit still joins, so that every frame can move.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub frames: usize,
    pub bytes: usize,
    pub descriptors: usize,
}

impl Budget {
    pub const FULL: Self = Self { frames: BATCH, bytes: 96 << 10, descriptors: 1024 };
}

/// Frames whose memory stays mapped for `'m`.
pub struct Batch<'m> {
    pub(super) slots: [Slot<'m>; BATCH],
    pub(super) spans: Vec<SharedBytes<'m>>,
    len: usize,
    bytes: usize,
    descriptors: usize,
    budget: Budget,
    shortest: usize,
    longest: usize,
    /// The frames that ask for an offload.
    offloaded: u64,
    /// Some slot has a header, an offload or more pieces. Otherwise `push` finds those fields clear, and skips them.
    pub(super) has_extras: bool,
    pub(super) loan: Option<Loan<'m>>,
}

/// The storage of a batch, reused turn after turn.
pub struct BatchStore(Box<Batch<'static>>);

impl Default for BatchStore {
    fn default() -> Self {
        let slot = Slot {
            head: [0; HEAD],
            first: SharedBytes::EMPTY,
            header: SharedBytes::EMPTY,
            len: 0,
            more: (0, 0),
            offload: Offload::NONE,
        };
        Self(Box::new(Batch {
            slots: [slot; BATCH],
            spans: Vec::new(),
            len: 0,
            bytes: 0,
            descriptors: 0,
            budget: Budget::FULL,
            shortest: 0,
            longest: 0,
            offloaded: 0,
            has_extras: false,
            loan: None,
        }))
    }
}

impl BatchStore {
    /// An empty batch.
    #[inline]
    pub fn open<'m>(&'m mut self, budget: Budget) -> &'m mut Batch<'m> {
        let batch = &mut *self.0;
        if std::mem::take(&mut batch.has_extras) {
            for slot in &mut batch.slots[..batch.len] {
                (slot.header, slot.more, slot.offload) = (SharedBytes::EMPTY, (0, 0), Offload::NONE);
            }
        }
        batch.spans.clear();
        batch.loan = None;
        (batch.len, batch.bytes, batch.descriptors) = (0, 0, 0);
        batch.budget = Budget { frames: budget.frames.min(BATCH), ..budget };
        // SAFETY: only the lifetime changes. Spans are reached through a batch that `open` returned and
        // below its `len`, which is 0 now, and a push replaces the one span that is left in a slot.
        unsafe { &mut *std::ptr::from_mut(batch).cast::<Batch<'m>>() }
    }
}

impl<'m> Batch<'m> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The sum of the frames' lengths.
    #[inline(always)]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline(always)]
    pub(crate) fn descriptors(&self) -> usize {
        self.descriptors
    }

    /// Whether the budget allows another frame.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.len < self.budget.frames && self.bytes < self.budget.bytes && self.descriptors < self.budget.descriptors
    }

    /// Lowers the budget to at most this many frames and bytes.
    #[inline]
    pub fn narrow(&mut self, frames: usize, bytes: usize) {
        (self.budget.frames, self.budget.bytes) = (self.budget.frames.min(frames), self.budget.bytes.min(bytes));
    }

    /// Adds a frame that lies in one piece. `header` is its virtio header, or empty for no offloads.
    ///
    /// # Panics
    /// If the batch holds 64 frames.
    #[inline]
    pub fn push(&mut self, header: SharedBytes<'m>, frame: SharedBytes<'m>) {
        assert!(self.len < BATCH);
        self.filler().push(header, frame);
    }

    /// For adding many frames in a tight loop.
    #[inline(always)]
    pub fn filler(&mut self) -> BatchWriter<'_, 'm> {
        BatchWriter { len: self.len, bytes: self.bytes, most_bytes: self.budget.bytes, batch: self }
    }

    /// Adds a frame that lies in any number of pieces.
    ///
    /// # Panics
    /// If the batch holds 64 frames.
    pub fn push_pieces(&mut self, offload: Offload, pieces: impl IntoIterator<Item = SharedBytes<'m>>) {
        let mut pieces = pieces.into_iter().filter(|piece| !piece.is_empty());
        let first = pieces.next().unwrap_or(SharedBytes::EMPTY);
        self.push(SharedBytes::EMPTY, first);
        let start = self.spans.len();
        self.spans.extend(pieces);
        let more: usize = self.spans[start..].iter().map(|piece| piece.len()).sum();
        let slot = &mut self.slots[self.len - 1];
        slot.len = (first.len() + more).min(u32::MAX as usize) as u32;
        (slot.more, slot.offload) = ((start as u32, self.spans.len() as u32), offload);
        (self.bytes, self.has_extras) = (self.bytes + more, true);
    }

    /// Counts descriptors that were walked beyond the one that each frame is charged.
    #[inline]
    pub fn charge(&mut self, descriptors: usize) {
        self.descriptors += descriptors;
    }

    /// Copies each frame's virtio header and first bytes to private memory, and returns all the frames.
    #[inline]
    pub fn snapshot(&mut self) -> FrameGroup<'_> {
        let (mut shortest, mut longest, mut offloaded) = (u32::MAX, 0, 0);
        for slot in &mut self.slots[..self.len] {
            if let Some(head) = slot.first.read() {
                slot.head = head;
            } else if slot.first.len() >= 32 && slot.first.len() == slot.len as usize {
                SharedBytesMut::from(&mut slot.head[..]).fill(slot.first);
            } else {
                gather(&mut slot.head, slot.first, &self.spans[slot.more.0 as usize..slot.more.1 as usize]);
            }
            (shortest, longest) = (shortest.min(slot.len), longest.max(slot.len));
        }
        for (index, slot) in self.slots[..if self.has_extras { self.len } else { 0 }].iter_mut().enumerate() {
            if !slot.header.is_empty() {
                slot.offload = Offload::read(slot.header);
            }
            offloaded |= u64::from(slot.offload.is_requested()) << index;
        }
        // Stops the compiler from reading the sender's memory again in place of the snapshot.
        compiler_fence(Ordering::SeqCst);
        (self.shortest, self.longest, self.offloaded) = (shortest as usize, longest as usize, offloaded);
        self.group(self.all())
    }

    /// The set of all frames.
    #[inline(always)]
    pub(crate) fn all(&self) -> u64 {
        u64::MAX.checked_shr((BATCH - self.len) as u32).unwrap_or(0)
    }

    /// The frames of a set. Only for a batch whose snapshot is taken.
    #[inline(always)]
    pub(crate) fn group(&self, set: u64) -> FrameGroup<'_> {
        FrameGroup::new(self, set & self.all())
    }

    #[inline(always)]
    pub(crate) fn frame(&self, index: usize) -> Frame<'_> {
        Frame { slot: &self.slots[index % BATCH], batch: self }
    }

    /// The shortest and the longest frame's length.
    #[inline(always)]
    pub(crate) fn length_range(&self) -> (usize, usize) {
        (self.shortest, self.longest)
    }

    #[inline(always)]
    pub(crate) fn offloaded(&self) -> u64 {
        self.offloaded
    }

    pub(crate) fn set_offload(&mut self, index: usize, offload: Offload) {
        (self.slots[..self.len][index].offload, self.has_extras) = (offload, true);
    }
}

/// Adds frames to a batch, with the totals in registers until it is dropped.
pub struct BatchWriter<'b, 'm> {
    batch: &'b mut Batch<'m>,
    len: usize,
    bytes: usize,
    most_bytes: usize,
}

impl<'m> BatchWriter<'_, 'm> {
    /// How many more frames the budget allows, if their bytes fit too.
    #[inline(always)]
    pub fn frames_left(&self) -> usize {
        self.batch.budget.frames.saturating_sub(self.len)
    }

    #[inline(always)]
    pub fn has_bytes_left(&self) -> bool {
        self.bytes < self.most_bytes
    }

    /// As [`Batch::push`], but a frame beyond the 64th is ignored.
    #[inline(always)]
    pub fn push(&mut self, header: SharedBytes<'m>, frame: SharedBytes<'m>) {
        let Some(slot) = self.batch.slots.get_mut(self.len) else { return };
        frame.prefetch();
        if !header.is_empty() {
            header.prefetch();
            (slot.header, self.batch.has_extras) = (header, true);
        }
        (slot.first, slot.len) = (frame, frame.len().min(u32::MAX as usize) as u32);
        self.len += 1;
        self.bytes += frame.len();
    }
}

impl Drop for BatchWriter<'_, '_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.batch.descriptors += self.len - self.batch.len;
        (self.batch.len, self.batch.bytes) = (self.len, self.bytes);
    }
}

#[cold]
fn gather(head: &mut [u8; HEAD], first: SharedBytes<'_>, more: &[SharedBytes<'_>]) {
    head.fill(0);
    let rooms = [SharedBytesMut::from(&mut head[..])];
    let mut scatter = ScatterWriter::new(&rooms);
    scatter.write(first);
    more.iter().take(HEAD).for_each(|&piece| scatter.write(piece));
}
