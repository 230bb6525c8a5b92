//! A connection's buffers, which cost memory only where they have been written.

use std::cell::RefCell;
use std::io;
use std::ptr::{self, NonNull};

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

#[derive(Clone, Copy)]
pub enum BufferSide {
    FromGuest,
    ToGuest,
}

/// Mapping and faulting are a good part of a short connection's cost, so a few buffers that were hardly used are kept.
const MOST_SPARE: usize = 64;

thread_local! {
    static SPARE: RefCell<Vec<SocketBuffers>> = const { RefCell::new(Vec::new()) };
}

pub struct SocketBuffers {
    start: NonNull<u8>,
    /// Of each side. It is a whole number of pages.
    pub size: usize,
    /// Few of its pages are resident.
    pub is_reusable: bool,
}

impl SocketBuffers {
    pub fn new(size: usize) -> io::Result<Self> {
        let size = size.next_multiple_of(rustix::param::page_size());
        if let Some(spare) = SPARE.with_borrow_mut(|spare| spare.pop_if(|it| it.size == size)) {
            return Ok(spare);
        }
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel chooses the place, so nothing is replaced.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), 2 * size, ProtFlags::READ | ProtFlags::WRITE, flags) }?;
        // SAFETY: this advice changes no contents. Neighbouring mappings merge, and could then get huge pages.
        let _ = unsafe { madvise(start, 2 * size, Advice::LinuxNoHugepage) };
        Ok(Self { start: NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?, size, is_reusable: false })
    }

    fn start_of(&self, side: BufferSide) -> *mut u8 {
        self.start.as_ptr().wrapping_add(side as usize * self.size)
    }

    /// # Safety
    /// Call it once for each side, and drop the result before `self`.
    pub unsafe fn lend(&self, side: BufferSide) -> &'static mut [u8] {
        // SAFETY: the side is mapped and initialised, and the caller keeps the borrow unique and within the mapping's life.
        unsafe { std::slice::from_raw_parts_mut(self.start_of(side), self.size) }
    }

    /// Gives a side's memory back to the host.
    ///
    /// # Safety
    /// Its borrower must not be running, and must write each byte before it next reads it.
    pub unsafe fn release(&self, side: BufferSide) {
        // SAFETY: the side stays mapped, and by the caller's promise nobody sees its bytes turn to zero.
        let _ = unsafe { madvise(self.start_of(side).cast(), self.size, Advice::LinuxDontNeed) };
    }
}

impl Drop for SocketBuffers {
    fn drop(&mut self) {
        if self.is_reusable && SPARE.with_borrow(Vec::len) < MOST_SPARE {
            return SPARE.with_borrow_mut(|spare| spare.push(Self { is_reusable: false, ..*self }));
        }
        // SAFETY: this is the mapping that `new` made, and what was lent has been dropped.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), 2 * self.size) };
    }
}
