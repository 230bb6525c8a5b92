//! A subset of a batch, in the batch's order.

use super::{Batch, Frame};

/// Some frames of one batch. It iterates over them in order.
#[derive(Clone, Copy)]
pub struct FrameGroup<'a> {
    batch: &'a Batch<'a>,
    set: u64,
}

impl<'a> FrameGroup<'a> {
    #[inline(always)]
    pub(super) fn new(batch: &'a Batch<'a>, set: u64) -> Self {
        Self { batch, set }
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.set.count_ones() as usize
    }

    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.set == 0
    }

    /// The members as a set: bit `n` stands for the batch's frame `n`.
    #[inline(always)]
    pub fn set(self) -> u64 {
        self.set
    }

    /// The members that are also in `set`.
    #[inline(always)]
    pub fn only(self, set: u64) -> Self {
        Self { set: self.set & set, ..self }
    }

    /// The members for which `keep` holds.
    pub fn select(self, mut keep: impl FnMut(Frame<'a>) -> bool) -> Self {
        self.only(self.with_bits().filter(|&(_, frame)| keep(frame)).fold(0, |set, (bit, _)| set | bit))
    }

    #[inline(always)]
    pub fn first(self) -> Option<Frame<'a>> {
        (self.set != 0).then(|| self.batch.frame(self.set.trailing_zeros() as usize))
    }

    #[inline(always)]
    pub fn without_first(self) -> Self {
        self.only(self.set.wrapping_sub(1))
    }

    /// The members after the first `count`.
    #[inline]
    pub fn after(mut self, count: usize) -> Self {
        if count >= self.len() {
            return self.only(0);
        }
        for _ in 0..count {
            self = self.without_first();
        }
        self
    }

    /// Each member with its bit of the set.
    #[inline(always)]
    pub fn with_bits(self) -> impl Iterator<Item = (u64, Frame<'a>)> {
        let mut rest = self.into_iter();
        std::iter::from_fn(move || {
            let bit = rest.0.set & rest.0.set.wrapping_neg();
            Some((bit, rest.next()?))
        })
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

pub struct Frames<'a>(FrameGroup<'a>);

impl<'a> IntoIterator for FrameGroup<'a> {
    type Item = Frame<'a>;
    type IntoIter = Frames<'a>;

    #[inline(always)]
    fn into_iter(self) -> Frames<'a> {
        Frames(self)
    }
}

impl<'a> Iterator for Frames<'a> {
    type Item = Frame<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Frame<'a>> {
        let first = self.0.first()?;
        self.0 = self.0.without_first();
        Some(first)
    }
}
