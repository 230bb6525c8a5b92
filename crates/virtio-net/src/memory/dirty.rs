//! The dirty log of live migration: one bit for each guest page that the switch wrote.

use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};

use super::Mapping;

const PAGE: u64 = 4096;

pub struct DirtyLog {
    bitmap: Mapping,
    has_missed_a_page: AtomicBool,
}

impl DirtyLog {
    pub fn new(bitmap: Mapping) -> Self {
        Self { bitmap, has_missed_a_page: false.into() }
    }

    /// Call after the write.
    pub(crate) fn mark(&self, address: u64, len: u64) {
        let Some(last) = len.checked_sub(1).map(|rest| address.saturating_add(rest) / PAGE) else { return };
        let bitmap = self.bitmap.bytes().as_span();
        if last / 8 >= bitmap.len() as u64 {
            return self.has_missed_a_page.store(true, Ordering::Relaxed);
        }
        for page in address / PAGE..=last {
            // SAFETY: the byte is within the mapping, which is writable and only accessed atomically.
            let byte = unsafe { AtomicU8::from_ptr(bitmap.as_ptr().add((page / 8) as usize).cast_mut()) };
            // Release: pairs with the front end's exchange of the word, after which it copies the page.
            byte.fetch_or(1 << (page % 8), Ordering::Release);
        }
    }

    pub(crate) fn is_lost(&self) -> bool {
        self.bitmap.is_lost()
    }

    /// Whether a page was written that lies beyond the end of the log.
    pub(crate) fn has_missed_a_page(&self) -> bool {
        self.has_missed_a_page.load(Ordering::Relaxed)
    }
}
