//! A shared mapping of part of a file that someone else controls.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rustix::fs::{FileType, fstat, fstatfs};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};
use vuswitch_core::SharedBytesMut;

use super::guard::Guard;
use super::page_tables::TouchedBlocks;

pub struct Mapping {
    owner: Owner,
    /// The part of the pages that was asked for.
    start: *mut u8,
    len: usize,
    is_in_ram: bool,
    has_small_pages: bool,
    guard: Option<Guard>,
    pub(super) touched: Option<TouchedBlocks>,
}

enum Owner {
    /// The whole pages that we mapped.
    Us(NonNull<libc::c_void>, usize),
    /// Keeps the pages mapped until it is dropped.
    Vmm { _keeper: Arc<dyn Send + Sync> },
}

// SAFETY: the mapping is only addresses, and every access to its bytes tolerates concurrent writers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps `len` bytes at `offset`, neither of which need be aligned.
    pub fn new(file: BorrowedFd<'_>, offset: u64, len: u64) -> io::Result<Self> {
        let (status, file_system) = (fstat(file)?, fstatfs(file)?);
        let end = offset.checked_add(len).filter(|&end| len > 0 && end < 1 << 62);
        let end =
            end.ok_or_else(|| io::Error::other(format!("{len} bytes at offset {offset} is not a valid range")))?;
        let is_regular = FileType::from_raw_mode(status.st_mode) == FileType::RegularFile;
        if is_regular && (status.st_size as u64) < end {
            return Err(io::Error::other(format!("its file has {} bytes, not the {end} named", status.st_size)));
        }
        let is_huge = file_system.f_type as u32 == libc::HUGETLBFS_MAGIC as u32;
        let page = if is_huge { file_system.f_bsize as u64 } else { rustix::param::page_size() as u64 };
        let first = offset - offset % page;
        let mapped_len = (end.next_multiple_of(page) - first) as usize;

        let pages = map_shared(file, first, mapped_len)?;
        let base = pages.as_ptr();
        Ok(Self {
            owner: Owner::Us(pages, mapped_len),
            start: base.cast::<u8>().wrapping_add((offset - first) as usize),
            len: len as usize,
            is_in_ram: !is_regular || is_huge || file_system.f_type as u32 == libc::TMPFS_MAGIC as u32,
            guard: Some(Guard::new(base.addr(), mapped_len)),
            has_small_pages: is_regular && !is_huge,
            touched: None,
        })
    }

    /// Like `new`, for a part of a guest's memory, whose page tables [`GuestMemory`](super::GuestMemory) bounds.
    pub fn of_guest(file: &Arc<OwnedFd>, offset: u64, len: u64) -> io::Result<Self> {
        let mut mapping = Self::new(file.as_fd(), offset, len)?;
        if let (Owner::Us(pages, len), true) = (&mapping.owner, mapping.has_small_pages) {
            let start = pages.addr().get();
            let first = offset - (mapping.start.addr() - start) as u64;
            mapping.touched = Some(TouchedBlocks::new(file.clone(), first, start, *len, mapping.is_in_ram)?);
        }
        Ok(mapping)
    }

    /// Frees its page tables. A file that cannot be mapped again counts as lost.
    pub(super) fn release_page_tables(&self) {
        if !self.is_lost() && self.touched.as_ref().is_some_and(|touched| touched.release().is_err()) {
            self.guard.iter().for_each(Guard::fire);
        }
    }

    /// Memory that a VMM in this process has mapped.
    ///
    /// # Safety
    /// `len` bytes at `start` must stay readable and writable, with no reference to them, while `exporter` lives.
    pub unsafe fn lent(start: *mut u8, len: usize, exporter: Arc<dyn Send + Sync>) -> Self {
        Self {
            owner: Owner::Vmm { _keeper: exporter },
            start,
            len,
            is_in_ram: true,
            has_small_pages: false,
            guard: None,
            touched: None,
        }
    }

    #[inline]
    pub fn bytes(&self) -> SharedBytesMut<'_> {
        // SAFETY: the range stays mapped and writable while `self` lives, if need be by the guard's
        // replacement, and no reference points into it.
        unsafe { SharedBytesMut::new(self.start, self.len) }
    }

    /// `false`: touching it can wait for a disk.
    pub fn is_in_ram(&self) -> bool {
        self.is_in_ram
    }

    /// Whether the file let us down, so that the mapping may now hold zeroes of its own.
    #[inline]
    pub fn is_lost(&self) -> bool {
        self.guard.as_ref().is_some_and(Guard::has_fired)
    }
}

/// Maps whole pages, at an address that the kernel chooses.
pub(super) fn map_shared(file: impl AsFd, offset: u64, len: usize) -> io::Result<NonNull<libc::c_void>> {
    let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::NORESERVE);
    // SAFETY: the kernel chooses the address, so nothing is replaced.
    let pages = unsafe { mmap(ptr::null_mut(), len, access, flags, file, offset) }?;
    for advice in [Advice::LinuxDontDump, Advice::LinuxDontFork] {
        // SAFETY: neither advice changes what the range holds. They keep guests' memory out of core
        // dumps and children, where the kernel allows.
        let _ = unsafe { madvise(pages, len, advice) };
    }
    Ok(NonNull::new(pages).ok_or(io::ErrorKind::OutOfMemory)?)
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // First, because the addresses may be someone else's as soon as they are unmapped.
        self.guard = None;
        if let Owner::Us(pages, len) = self.owner {
            // SAFETY: these are the pages that `new` mapped, and every view of them borrowed `self`.
            let _ = unsafe { munmap(pages.as_ptr(), len) };
        }
    }
}
