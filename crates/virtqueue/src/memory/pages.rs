//! The one way in which guests' files are mapped.

use std::io;
use std::os::fd::AsFd;
use std::ptr::{self, NonNull};

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap};

/// Maps whole pages, at an address that the kernel chooses.
pub(super) fn map_shared(file: impl AsFd, offset: u64, len: usize) -> io::Result<NonNull<libc::c_void>> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    let flags = MapFlags::SHARED | MapFlags::NORESERVE;
    // SAFETY: the kernel chooses the address, so nothing is replaced.
    let pages = unsafe { mmap(ptr::null_mut(), len, access, flags, file, offset) }?;
    for advice in [Advice::LinuxDontDump, Advice::LinuxDontFork] {
        // SAFETY: neither advice changes what the range holds. They keep guests' memory out of core
        // dumps and children, where the kernel allows.
        let _ = unsafe { madvise(pages, len, advice) };
    }
    Ok(NonNull::new(pages).ok_or(io::ErrorKind::OutOfMemory)?)
}
