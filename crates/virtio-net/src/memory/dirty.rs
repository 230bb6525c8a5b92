//! The dirty log of live migration: one bit for each guest page that the switch wrote.

use std::sync::atomic::{AtomicU8, Ordering};

use super::Mapping;

const PAGE: u64 = 4096;

pub struct DirtyLog(Mapping);

impl DirtyLog {
    pub fn new(bitmap: Mapping) -> Self {
        Self(bitmap)
    }

    /// Call after the write. Pages beyond the end of the log are left out.
    pub(crate) fn mark(&self, address: u64, len: u64) {
        let Some(last) = len.checked_sub(1).map(|rest| address.saturating_add(rest) / PAGE) else { return };
        let bitmap = self.0.bytes().as_span();
        for page in (address / PAGE..=last).take_while(|page| page / 8 < bitmap.len() as u64) {
            // SAFETY: the byte is within the mapping, which is writable and only accessed atomically.
            let byte = unsafe { AtomicU8::from_ptr(bitmap.as_ptr().add((page / 8) as usize).cast_mut()) };
            // Release: pairs with the front end's exchange of the word, after which it copies the page.
            byte.fetch_or(1 << (page % 8), Ordering::Release);
        }
    }

    pub(crate) fn is_lost(&self) -> bool {
        self.0.is_lost()
    }
}
