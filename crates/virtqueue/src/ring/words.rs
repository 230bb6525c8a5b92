//! The words of a ring, which the guest reads and writes at the same time as we do.

use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;
pub(crate) use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, fence};

use crate::{GuestMemory, RingError};

/// # Safety
/// Every bit pattern is valid, and every access is atomic.
pub(crate) unsafe trait Word: Sync {}
// SAFETY: an atomic integer.
unsafe impl Word for AtomicU16 {}
// SAFETY: an atomic integer.
unsafe impl Word for AtomicU32 {}
// SAFETY: an atomic integer.
unsafe impl Word for AtomicU64 {}

/// An array in guest memory, checked once and kept mapped.
pub(crate) struct Words<T> {
    words: NonNull<[T]>,
    _memory: Arc<GuestMemory>,
}

// SAFETY: it only hands out shared references to atomics.
unsafe impl<T: Word> Send for Words<T> {}

impl<T: Word> Words<T> {
    pub fn new(memory: &Arc<GuestMemory>, address: u64, count: usize) -> Result<Self, RingError> {
        let start = memory
            .bytes(address, count * size_of::<T>())
            .map(|destination| destination.as_readable().as_ptr().cast::<T>());
        let start = start.filter(|start| start.is_aligned()).and_then(|start| NonNull::new(start.cast_mut()));
        let start = start.ok_or(RingError::BadRingAddress(address))?;
        Ok(Self { words: NonNull::slice_from_raw_parts(start, count), _memory: memory.clone() })
    }
}

impl<T: Word> Deref for Words<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        // SAFETY: `new` checked range and alignment, `_memory` keeps the range mapped, and a `Word`
        // may change under a shared reference.
        unsafe { self.words.as_ref() }
    }
}
