//! Memory that a guest has pinned and named by its pages, outside of any ring.

use std::sync::{Arc, PoisonError, RwLock};

use vuswitch_core::{SharedBytes, SharedBytesMut};

use crate::GuestMemory;

const PAGE: usize = 4096;
/// [`GuestMemory::bytes`] notes only the two ends of a range as touched.
const LONGEST_PIECE: usize = 1 << 20;

/// A guest's memory, for as long as its device runs. Other ports' workers reach it only through this.
#[derive(Default)]
pub struct MemoryGate(RwLock<Option<Arc<GuestMemory>>>);

impl MemoryGate {
    /// Returns once nobody uses the former memory.
    pub fn set(&self, memory: Option<Arc<GuestMemory>>) {
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = memory;
    }

    /// `None`: the device has stopped, or is about to stop or start. It never waits.
    pub fn with<R>(&self, work: impl FnOnce(&GuestMemory) -> R) -> Option<R> {
        self.0.try_read().ok()?.as_deref().map(work)
    }

    pub fn is_open(&self) -> bool {
        self.with(|_| ()).is_some()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a page is outside the guest's memory")]
pub struct OutsideMemory;

/// Pages that follow each other in a program's address space. Each use looks them up anew.
#[derive(Clone, Debug, Default)]
pub struct PinnedPages {
    /// Each run of adjacent pages: where it starts among ours, and in the guest, in bytes.
    runs: Vec<(usize, u64)>,
    len: usize,
}

impl PinnedPages {
    /// Appends runs, each a page number and a count. It fails if that would make more than `most` bytes.
    pub fn extend(&mut self, runs: &[[u64; 2]], most: usize) -> Result<(), OutsideMemory> {
        for &[first, count] in runs {
            let end = first.checked_add(count).and_then(|end| end.checked_mul(PAGE as u64));
            if end.is_none() || count == 0 || count > (most.saturating_sub(self.len) / PAGE) as u64 {
                return Err(OutsideMemory);
            }
            self.runs.push((self.len, first * PAGE as u64));
            self.len += count as usize * PAGE;
        }
        Ok(())
    }

    /// As `extend` takes them.
    pub fn runs(&self) -> Vec<[u64; 2]> {
        let run = |index: usize| [self.runs[index].1, (self.end_of(index) - self.runs[index].0) as u64];
        (0..self.runs.len()).map(|index| run(index).map(|bytes| bytes / PAGE as u64)).collect()
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    fn end_of(&self, run: usize) -> usize {
        self.runs.get(run + 1).map_or(self.len, |&(start, _)| start)
    }

    /// The first piece of the `len` bytes at `offset`.
    #[inline]
    pub fn piece<'m>(
        &self,
        memory: &'m GuestMemory,
        offset: usize,
        len: usize,
    ) -> Result<SharedBytesMut<'m>, OutsideMemory> {
        if offset >= self.len {
            return Err(OutsideMemory);
        }
        let run = self.runs.partition_point(|&(start, _)| start <= offset) - 1;
        let address = self.runs[run].1 + (offset - self.runs[run].0) as u64;
        let len = len.min(self.end_of(run) - offset).min(LONGEST_PIECE);
        // A run may cross from one region into the next.
        let within_page = || memory.bytes(address, len.min(PAGE - offset % PAGE));
        memory.bytes(address, len).or_else(within_page).ok_or(OutsideMemory)
    }

    /// Visits the `len` bytes at `offset`, piece by piece.
    pub fn visit<'m>(
        &self,
        memory: &'m GuestMemory,
        mut offset: usize,
        len: usize,
        mut visit: impl FnMut(SharedBytesMut<'m>) -> Result<(), OutsideMemory>,
    ) -> Result<(), OutsideMemory> {
        let end = offset.checked_add(len).ok_or(OutsideMemory)?;
        while offset < end {
            let piece = self.piece(memory, offset, end - offset)?;
            visit(piece)?;
            offset += piece.len();
        }
        Ok(())
    }

    pub fn write(&self, memory: &GuestMemory, offset: usize, mut from: SharedBytes<'_>) -> Result<(), OutsideMemory> {
        self.visit(memory, offset, from.len(), |piece| {
            from = from.split_at(piece.fill(from)).1;
            Ok(())
        })
    }

    pub fn read(&self, memory: &GuestMemory, offset: usize, into: &mut [u8]) -> Result<(), OutsideMemory> {
        let mut into = SharedBytesMut::from(into);
        self.visit(memory, offset, into.len(), |piece| {
            into = into.split_at(into.fill(piece.as_readable())).1;
            Ok(())
        })
    }

    /// The words at `offset`, which must lie in one page.
    ///
    /// # Safety
    /// `T` must consist of atomic integers alone.
    pub unsafe fn atomics<'m, T>(&self, memory: &'m GuestMemory, offset: usize) -> Result<&'m T, OutsideMemory> {
        let piece = self.piece(memory, offset, size_of::<T>())?;
        let start = piece.as_readable().as_ptr().cast::<T>();
        // SAFETY: the piece stays mapped for `'m`, and is checked to hold an aligned `T`. Any bytes are a valid one,
        // and others may change them, as the caller vouches.
        (piece.len() == size_of::<T>() && start.is_aligned()).then(|| unsafe { &*start }).ok_or(OutsideMemory)
    }
}
