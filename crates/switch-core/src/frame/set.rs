//! Sets of the frames of one batch.

use std::ops::{BitAnd, BitOr, BitOrAssign, Sub};

/// The most frames in a batch.
pub const BATCH: usize = u64::BITS as usize;

/// Bit `n` stands for the batch's frame `n`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FrameSet(u64);

impl FrameSet {
    pub const EMPTY: Self = Self(0);

    #[inline(always)]
    pub(crate) fn of(index: usize) -> Self {
        Self(1 << index)
    }

    #[inline(always)]
    pub(crate) fn below(len: usize) -> Self {
        Self(u64::MAX.checked_shr((BATCH - len) as u32).unwrap_or(0))
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    #[inline(always)]
    pub(crate) fn contains(self, other: Self) -> bool {
        self & other == other
    }

    #[inline(always)]
    pub(crate) fn first(self) -> Option<usize> {
        (self.0 != 0).then(|| self.0.trailing_zeros() as usize)
    }

    #[inline(always)]
    pub(crate) fn without_first(self) -> Self {
        Self(self.0 & self.0.wrapping_sub(1))
    }

    #[inline(always)]
    pub(crate) fn indices(self) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(self), |rest| Some(rest.without_first())).map_while(Self::first)
    }
}

impl BitAnd for FrameSet {
    type Output = Self;

    #[inline(always)]
    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for FrameSet {
    type Output = Self;

    #[inline(always)]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for FrameSet {
    #[inline(always)]
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

impl Sub for FrameSet {
    type Output = Self;

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}
