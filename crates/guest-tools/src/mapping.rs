//! A shared mapping of a file.

use std::io;
use std::os::fd::AsFd;
use std::ptr::{self, NonNull};

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

pub struct FileMapping {
    pub start: NonNull<u8>,
    pub len: usize,
}

// SAFETY: it is only an address, and its users order their accesses.
unsafe impl Send for FileMapping {}
// SAFETY: as above.
unsafe impl Sync for FileMapping {}

impl FileMapping {
    pub fn new(file: impl AsFd, len: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so the mapping replaces nothing.
        let start = unsafe { mmap(ptr::null_mut(), len, access, MapFlags::SHARED | MapFlags::POPULATE, file, 0) }?;
        Ok(Self { start: NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?, len })
    }

    /// # Safety
    /// Any bytes must be a valid `T`, which others may change.
    pub unsafe fn at<T>(&self, offset: usize) -> &T {
        assert!(offset + size_of::<T>() <= self.len && offset.is_multiple_of(align_of::<T>()));
        // SAFETY: it lies within the mapping and is aligned, and the caller vouches for the rest.
        unsafe { self.start.add(offset).cast().as_ref() }
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.len);
        // SAFETY: the range lies within the mapping, into which no slice points.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.start.add(offset).as_ptr(), bytes.len()) }
    }

    pub fn read(&self, offset: usize, into: &mut [u8]) {
        assert!(offset + into.len() <= self.len);
        // SAFETY: as in `write`.
        unsafe { ptr::copy_nonoverlapping(self.start.add(offset).as_ptr(), into.as_mut_ptr(), into.len()) }
    }
}

impl Drop for FileMapping {
    fn drop(&mut self) {
        // SAFETY: these are the pages that `new` mapped, and every view of them borrowed `self`.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), self.len) };
    }
}
