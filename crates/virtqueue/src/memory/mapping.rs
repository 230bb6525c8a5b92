//! A shared mapping of part of a file that someone else controls.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use rustix::fs::{FileType, fstat, fstatfs};
use rustix::mm::munmap;
use vuswitch_core::SharedBytesMut;

use super::guard::SigbusGuard;
use super::page_tables::TouchedBlocks;
use super::pages::map_shared;

pub struct Mapping {
    owner: MappingOwner,
    /// The part of the pages that was asked for.
    start: *mut u8,
    len: usize,
    is_in_ram: bool,
    has_small_pages: bool,
    guard: Option<SigbusGuard>,
    pub(super) touched: Option<TouchedBlocks>,
}

enum MappingOwner {
    /// The whole pages that we mapped.
    Us(NonNull<libc::c_void>, usize),
    /// Keeps the pages mapped until it is dropped.
    Vmm { _owner: Arc<dyn Send + Sync> },
}

// SAFETY: the mapping is only addresses, and every access to its bytes tolerates concurrent writers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps `len` bytes at `offset`, neither of which need be aligned.
    pub fn new(file: BorrowedFd<'_>, offset: u64, len: u64) -> io::Result<Self> {
        let status = fstat(file)?;
        let file_system = fstatfs(file)?;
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
            owner: MappingOwner::Us(pages, mapped_len),
            start: base.cast::<u8>().wrapping_add((offset - first) as usize),
            len: len as usize,
            is_in_ram: !is_regular || is_huge || file_system.f_type as u32 == libc::TMPFS_MAGIC as u32,
            guard: Some(SigbusGuard::new(base.addr(), mapped_len)),
            has_small_pages: is_regular && !is_huge,
            touched: None,
        })
    }

    /// Like `new`, for a part of a guest's memory, whose page tables [`GuestMemory`](super::GuestMemory) bounds.
    pub fn of_guest(file: &Arc<OwnedFd>, offset: u64, len: u64) -> io::Result<Self> {
        let mut mapping = Self::new(file.as_fd(), offset, len)?;
        if let (MappingOwner::Us(pages, len), true) = (&mapping.owner, mapping.has_small_pages) {
            let start = pages.addr().get();
            let first = offset - (mapping.start.addr() - start) as u64;
            mapping.touched = Some(TouchedBlocks::new(file.clone(), first, start, *len, mapping.is_in_ram)?);
        }
        Ok(mapping)
    }

    /// Frees its page tables. A file that cannot be mapped again counts as lost.
    pub(super) fn release_page_tables(&self) {
        if let (Some(guard), Some(touched)) = (&self.guard, &self.touched)
            && !guard.has_fired()
            && touched.release().is_err()
        {
            guard.fire();
        }
    }

    /// Memory that a VMM in this process has mapped.
    ///
    /// # Safety
    /// `len` bytes at `start` must stay readable and writable, with no reference to them, while `owner` lives.
    pub unsafe fn lent(start: *mut u8, len: usize, owner: Arc<dyn Send + Sync>) -> Self {
        Self {
            owner: MappingOwner::Vmm { _owner: owner },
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
        self.guard.as_ref().is_some_and(SigbusGuard::has_fired)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // First, because the addresses may be someone else's as soon as they are unmapped.
        self.guard = None;
        if let MappingOwner::Us(pages, len) = self.owner {
            // SAFETY: these are the pages that `new` mapped, and every view of them borrowed `self`.
            let _ = unsafe { munmap(pages.as_ptr(), len) };
        }
    }
}
