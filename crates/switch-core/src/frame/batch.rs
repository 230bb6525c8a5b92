//! Up to 64 frames, taken from one source in one turn.

use std::any::Any;
use std::cell::{Cell, OnceCell};
use std::sync::atomic::{Ordering, compiler_fence};

use super::offload::Offload;
use super::{BATCH, FrameSet, ScatterWriter, SharedBytes, SharedBytesMut};

/// The longest frame: 64 KiB of IP payload, an IPv6 header, and an Ethernet header with two tags.
pub const MAX_FRAME: usize = 65_535 + 40 + 22;

/// How many bytes of each frame are copied to private memory before anything is decided.
pub(crate) const HEAD: usize = 64;

/// How many are, of a frame whose headers a stage must read further.
pub const LONG_HEAD: usize = 256;

/// A batch's record of one frame.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(super) struct FrameSlot<'m> {
    /// Bytes past the frame's end are left over from other ports' frames, and must never leave.
    pub head: [u8; HEAD],
    pub first: SharedBytes<'m>,
    /// The virtio header, until the snapshot reads it into `offload`. Empty if there is none to read.
    pub header: SharedBytes<'m>,
    pub len: u32,
    /// Where in the batch's list the pieces after `first` lie.
    pub more: (u32, u32),
    pub offload: Offload,
}

/// Offers a batch's memory to sinks that know what its lender is.
#[derive(Clone, Copy)]
pub(super) struct Loan<'m> {
    pub lender: &'m (dyn Any + Sync),
    /// The frames that more than one port gets.
    pub shared: FrameSet,
}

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
    pub(super) slots: [FrameSlot<'m>; BATCH],
    pub(super) pieces: Vec<SharedBytes<'m>>,
    len: usize,
    bytes: usize,
    descriptors: usize,
    budget: Budget,
    shortest: usize,
    longest: usize,
    /// The frames that ask for an offload.
    offloaded: FrameSet,
    /// Some slot has a header, an offload or more pieces. Otherwise `push` finds those fields clear, and skips them.
    pub(super) has_extras: bool,
    pub(super) loan: Option<Loan<'m>>,
    /// For each slot, the longer snapshot, once it has been asked for.
    pub(super) long_heads: Box<[OnceCell<[u8; LONG_HEAD]>; BATCH]>,
    pub(super) has_long_heads: Cell<bool>,
}

/// The storage of a batch, reused turn after turn.
pub struct BatchStore(Box<Batch<'static>>);

impl Default for BatchStore {
    fn default() -> Self {
        let slot = FrameSlot {
            head: [0; HEAD],
            first: SharedBytes::EMPTY,
            header: SharedBytes::EMPTY,
            len: 0,
            more: (0, 0),
            offload: Offload::NONE,
        };
        Self(Box::new(Batch {
            slots: [slot; BATCH],
            pieces: Vec::new(),
            len: 0,
            bytes: 0,
            descriptors: 0,
            budget: Budget::FULL,
            shortest: 0,
            longest: 0,
            offloaded: FrameSet::EMPTY,
            has_extras: false,
            loan: None,
            long_heads: Box::new([const { OnceCell::new() }; BATCH]),
            has_long_heads: Cell::new(false),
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
                slot.header = SharedBytes::EMPTY;
                slot.more = (0, 0);
                slot.offload = Offload::NONE;
            }
        }
        if batch.has_long_heads.take() {
            for long_head in &mut batch.long_heads[..batch.len] {
                long_head.take();
            }
        }
        batch.pieces.clear();
        batch.loan = None;
        batch.len = 0;
        batch.bytes = 0;
        batch.descriptors = 0;
        batch.budget = Budget { frames: budget.frames.min(BATCH), ..budget };
        // SAFETY: only the lifetime changes. Pieces are reached through a batch that `open` returned and
        // below its `len`, which is 0 now, and a push replaces the one piece that is left in a slot.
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
        self.budget.frames = self.budget.frames.min(frames);
        self.budget.bytes = self.budget.bytes.min(bytes);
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
        let start = self.pieces.len();
        self.pieces.extend(pieces);
        let more: usize = self.pieces[start..].iter().map(|piece| piece.len()).sum();
        let slot = &mut self.slots[self.len - 1];
        slot.len = (first.len() + more).min(u32::MAX as usize) as u32;
        slot.more = (start as u32, self.pieces.len() as u32);
        slot.offload = offload;
        self.bytes += more;
        self.has_extras = true;
    }

    /// Counts descriptors that were walked beyond the one that each frame is charged.
    #[inline]
    pub fn charge(&mut self, descriptors: usize) {
        self.descriptors += descriptors;
    }

    /// Copies each frame's virtio header and first bytes to private memory.
    #[inline]
    pub(super) fn copy_heads(&mut self) {
        let mut shortest = u32::MAX;
        let mut longest = 0;
        let mut offloaded = FrameSet::EMPTY;
        for slot in &mut self.slots[..self.len] {
            if let Some(head) = slot.first.read() {
                slot.head = head;
            } else if slot.first.len() >= 32 && slot.first.len() == slot.len as usize {
                SharedBytesMut::from(&mut slot.head[..]).fill(slot.first);
            } else {
                gather(&mut slot.head, slot.first, &self.pieces[slot.more.0 as usize..slot.more.1 as usize]);
            }
            shortest = shortest.min(slot.len);
            longest = longest.max(slot.len);
        }
        for (index, slot) in self.slots[..if self.has_extras { self.len } else { 0 }].iter_mut().enumerate() {
            if !slot.header.is_empty() {
                slot.offload = Offload::read(slot.header);
            }
            if slot.offload.is_requested() {
                offloaded |= FrameSet::of(index);
            }
        }
        // Stops the compiler from reading the sender's memory again in place of the snapshot.
        compiler_fence(Ordering::SeqCst);
        self.shortest = shortest as usize;
        self.longest = longest as usize;
        self.offloaded = offloaded;
    }

    /// The set of all frames.
    #[inline(always)]
    pub(crate) fn all(&self) -> FrameSet {
        FrameSet::below(self.len)
    }

    /// The shortest and the longest frame's length.
    #[inline(always)]
    pub(crate) fn length_range(&self) -> (usize, usize) {
        (self.shortest, self.longest)
    }

    #[inline(always)]
    pub(crate) fn offloaded(&self) -> FrameSet {
        self.offloaded
    }

    pub(crate) fn set_offload(&mut self, index: usize, offload: Offload) {
        self.slots[..self.len][index].offload = offload;
        self.has_extras = true;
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
            // Behind a header, the snapshot reaches into a second line.
            frame.split_at(HEAD - 1).1.prefetch();
            slot.header = header;
            self.batch.has_extras = true;
        }
        slot.first = frame;
        slot.len = frame.len().min(u32::MAX as usize) as u32;
        self.len += 1;
        self.bytes += frame.len();
    }
}

impl Drop for BatchWriter<'_, '_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.batch.descriptors += self.len - self.batch.len;
        self.batch.len = self.len;
        self.batch.bytes = self.bytes;
    }
}

#[cold]
fn gather(head: &mut [u8; HEAD], first: SharedBytes<'_>, more: &[SharedBytes<'_>]) {
    head.fill(0);
    let buffers = [SharedBytesMut::from(&mut head[..])];
    let mut scatter = ScatterWriter::new(&buffers);
    scatter.write(first);
    more.iter().take(HEAD).for_each(|&piece| scatter.write(piece));
}
