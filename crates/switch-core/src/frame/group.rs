//! A subset of a batch, in the batch's order.

use super::{BATCH, Batch, Frame, FrameSet};

impl Batch<'_> {
    /// Copies each frame's virtio header and first bytes to private memory, and returns all the frames.
    #[inline]
    pub fn snapshot(&mut self) -> FrameGroup<'_> {
        self.copy_heads();
        self.group(self.all())
    }

    /// Only for a batch whose snapshot is taken.
    #[inline(always)]
    pub(crate) fn group(&self, set: FrameSet) -> FrameGroup<'_> {
        FrameGroup { batch: self, set: set & self.all() }
    }

    #[inline(always)]
    pub(crate) fn frame(&self, index: usize) -> Frame<'_> {
        Frame { slot: &self.slots[index % BATCH], batch: self }
    }
}

/// Some frames of one batch. It iterates over them in order.
#[derive(Clone, Copy)]
pub struct FrameGroup<'a> {
    batch: &'a Batch<'a>,
    set: FrameSet,
}

impl<'a> FrameGroup<'a> {
    #[inline(always)]
    pub fn len(self) -> usize {
        self.set.count()
    }

    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.set.is_empty()
    }

    #[inline(always)]
    pub fn set(self) -> FrameSet {
        self.set
    }

    /// The members that are also in `set`.
    #[inline(always)]
    pub fn only(self, set: FrameSet) -> Self {
        Self { set: self.set & set, ..self }
    }

    /// The members for which `keep` holds.
    pub fn select(self, mut keep: impl FnMut(Frame<'a>) -> bool) -> Self {
        self.only(self.with_bits().filter(|&(_, frame)| keep(frame)).fold(FrameSet::EMPTY, |set, (bit, _)| set | bit))
    }

    #[inline(always)]
    pub fn first(self) -> Option<Frame<'a>> {
        Some(self.batch.frame(self.set.first()?))
    }

    #[inline(always)]
    pub fn without_first(self) -> Self {
        Self { set: self.set.without_first(), ..self }
    }

    /// The members after the first `count`.
    #[inline]
    pub fn after(mut self, count: usize) -> Self {
        if count >= self.len() {
            return self.only(FrameSet::EMPTY);
        }
        for _ in 0..count {
            self = self.without_first();
        }
        self
    }

    /// Each member with the set that holds only it.
    #[inline(always)]
    pub fn with_bits(self) -> impl Iterator<Item = (FrameSet, Frame<'a>)> {
        self.set.indices().map(|index| (FrameSet::of(index), self.batch.frame(index)))
    }

    #[inline(always)]
    pub(crate) fn batch(self) -> &'a Batch<'a> {
        self.batch
    }

    /// The sum of the members' lengths.
    #[inline]
    pub fn bytes(self) -> usize {
        if self.set == self.batch.all() { self.batch.bytes() } else { self.into_iter().map(Frame::len).sum() }
    }
}

pub struct FrameIter<'a>(FrameGroup<'a>);

impl<'a> IntoIterator for FrameGroup<'a> {
    type Item = Frame<'a>;
    type IntoIter = FrameIter<'a>;

    #[inline(always)]
    fn into_iter(self) -> FrameIter<'a> {
        FrameIter(self)
    }
}

impl<'a> Iterator for FrameIter<'a> {
    type Item = Frame<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Frame<'a>> {
        let first = self.0.first()?;
        self.0 = self.0.without_first();
        Some(first)
    }
}
