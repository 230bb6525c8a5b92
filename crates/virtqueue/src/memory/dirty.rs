//! The dirty log of live migration: one bit for each guest page that the switch wrote.

use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};

use super::mapping::Mapping;

const PAGE: u64 = 4096;

enum DirtyRecord {
    Bitmap(Mapping),
    /// Takes a guest address and a length.
    Callback(Box<dyn Fn(u64, u64) + Send + Sync>),
}

pub struct DirtyLog {
    record: DirtyRecord,
    has_missed_a_page: AtomicBool,
}

impl DirtyLog {
    pub fn new(bitmap: Mapping) -> Self {
        Self { record: DirtyRecord::Bitmap(bitmap), has_missed_a_page: false.into() }
    }

    /// For a VMM in this process, which keeps the bits itself.
    pub fn calling(mark: impl Fn(u64, u64) + Send + Sync + 'static) -> Self {
        Self { record: DirtyRecord::Callback(Box::new(mark)), has_missed_a_page: false.into() }
    }

    /// Call after the write.
    pub fn mark(&self, address: u64, len: u64) {
        let Some(last) = len.checked_sub(1).map(|rest| address.saturating_add(rest) / PAGE) else { return };
        let bitmap = match &self.record {
            DirtyRecord::Bitmap(bitmap) => bitmap.bytes().as_readable(),
            DirtyRecord::Callback(mark) => return mark(address, len),
        };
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
        matches!(&self.record, DirtyRecord::Bitmap(bitmap) if bitmap.is_lost())
    }

    /// Whether a page was written that lies beyond the end of the log.
    #[inline]
    pub fn has_missed_a_page(&self) -> bool {
        self.has_missed_a_page.load(Ordering::Relaxed)
    }
}
