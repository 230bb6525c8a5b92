//! Sets of the frames of one batch.

/// The most frames in a batch.
pub const BATCH: usize = u64::BITS as usize;

bitflags::bitflags! {
    /// Bit `n` stands for the batch's frame `n`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct FrameSet: u64 {
        const EMPTY = 0;
        const _ = !0;
    }
}

impl FrameSet {
    #[inline(always)]
    pub(crate) fn of(index: usize) -> Self {
        Self::from_bits_retain(1 << index)
    }

    #[inline(always)]
    pub(crate) fn below(len: usize) -> Self {
        Self::from_bits_retain(u64::MAX.checked_shr((BATCH - len) as u32).unwrap_or(0))
    }

    #[inline(always)]
    pub(crate) fn count(self) -> usize {
        self.bits().count_ones() as usize
    }

    #[inline(always)]
    pub(crate) fn first(self) -> Option<usize> {
        (!self.is_empty()).then(|| self.bits().trailing_zeros() as usize)
    }

    #[inline(always)]
    pub(crate) fn without_first(self) -> Self {
        self & Self::from_bits_retain(self.bits().wrapping_sub(1))
    }

    #[inline(always)]
    pub(crate) fn indices(self) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(self), |rest| Some(rest.without_first())).map_while(Self::first)
    }
}
