//! Memory shared with a device. All of this crate's access to it is here.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering};

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

/// The size of a guest's page, and of the dirty log's unit.
pub const PAGE: usize = 4096;
const HUGE_PAGE: usize = 2 << 20;

#[derive(Debug)]
struct RegionMapping {
    file: OwnedFd,
    address: usize,
    len: usize,
}

impl Drop for RegionMapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `DriverRegion::map` mapped, and every span of it holds an `Arc`
        // of `self`, so none is left.
        let _ = unsafe { munmap(ptr::with_exposed_provenance_mut(self.address), self.len) };
    }
}

/// A mapped part of a file, at a place in the guest's physical address space.
#[derive(Clone, Debug)]
pub struct DriverRegion {
    whole: DriverBytes,
    file_offset: u64,
}

impl DriverRegion {
    /// Zeroed memory of at least `len` bytes.
    pub fn new(guest_address: u64, len: usize) -> io::Result<Self> {
        Self::create(guest_address, len.next_multiple_of(PAGE), MemfdFlags::empty())
    }

    /// Zeroed huge pages, which the host must have reserved.
    pub fn huge(guest_address: u64, len: usize) -> io::Result<Self> {
        Self::create(guest_address, len.next_multiple_of(HUGE_PAGE), MemfdFlags::HUGETLB).map_err(|error| {
            io::Error::new(error.kind(), format!("no huge pages ({error}); raise the sysctl vm.nr_hugepages"))
        })
    }

    fn create(guest_address: u64, len: usize, flags: MemfdFlags) -> io::Result<Self> {
        let file = memfd_create("guest", flags | MemfdFlags::CLOEXEC)?;
        ftruncate(&file, len as u64)?;
        Self::map(file, 0, guest_address, len)
    }

    /// Maps `len` bytes of any file, such as a PCI resource. `file_offset` need not be aligned.
    pub fn map(file: OwnedFd, file_offset: u64, guest_address: u64, len: usize) -> io::Result<Self> {
        let skip = file_offset as usize % PAGE;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so the mapping replaces nothing.
        let start =
            unsafe { mmap(ptr::null_mut(), skip + len, access, MapFlags::SHARED, &file, file_offset - skip as u64) }?;
        let address = start.expose_provenance();
        let mapping = Arc::new(RegionMapping { file, address, len: skip + len });
        Ok(Self { whole: DriverBytes { mapping, address: address + skip, guest_address, len }, file_offset })
    }

    /// The file, to hand to a device.
    pub fn file(&self) -> BorrowedFd<'_> {
        self.whole.mapping.file.as_fd()
    }

    /// All of the region.
    pub fn span(&self) -> DriverBytes {
        self.whole.clone()
    }

    /// Its entry in a vhost-user memory table: guest address, size, host address and file offset.
    pub fn table_entry(&self) -> [u64; 4] {
        [self.whole.guest_address, self.whole.len as u64, self.whole.host_address(), self.file_offset]
    }
}

/// A range within a region. An access that is outside it, or misaligned, panics.
#[derive(Clone, Debug)]
pub struct DriverBytes {
    mapping: Arc<RegionMapping>,
    address: usize,
    guest_address: u64,
    len: usize,
}

macro_rules! word_access {
    ($($load:ident, $store:ident, $word:ty, $atomic:ty;)*) => {$(
        /// Reads a little-endian word, with no ordering.
        #[inline]
        pub fn $load(&self, offset: usize) -> $word {
            // SAFETY: `word` checks bounds and alignment, and `self.mapping` keeps the memory mapped.
            <$word>::from_le(unsafe { <$atomic>::from_ptr(self.word(offset)) }.load(Ordering::Relaxed))
        }

        /// Writes a little-endian word, with no ordering.
        #[inline]
        pub fn $store(&self, offset: usize, value: $word) {
            // SAFETY: `word` checks bounds and alignment, and `self.mapping` keeps the memory mapped.
            unsafe { <$atomic>::from_ptr(self.word(offset)) }.store(value.to_le(), Ordering::Relaxed);
        }
    )*};
}

impl DriverBytes {
    /// Where the guest sees it: the address in descriptors.
    #[inline]
    pub fn guest_address(&self) -> u64 {
        self.guest_address
    }

    /// Where this process sees it: the address in `SET_VRING_ADDR`.
    pub fn host_address(&self) -> u64 {
        self.address as u64
    }

    /// Its length in bytes.
    pub fn size(&self) -> usize {
        self.len
    }

    /// A part of it.
    pub fn part(&self, offset: usize, len: usize) -> Self {
        let address = self.bytes(offset, len).addr();
        Self { mapping: self.mapping.clone(), address, guest_address: self.guest_address + offset as u64, len }
    }

    /// Cuts `len` bytes off the front, starting at the guest's next page.
    pub fn take(&mut self, len: usize) -> Self {
        let skip = (self.guest_address.next_multiple_of(PAGE as u64) - self.guest_address) as usize;
        let taken = self.part(skip, len);
        *self = self.part(skip + len, self.len - skip - len);
        taken
    }

    #[inline]
    fn bytes(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(len <= self.len && offset <= self.len - len, "access outside a span");
        ptr::with_exposed_provenance_mut(self.address + offset)
    }

    #[inline]
    fn word<T>(&self, offset: usize) -> *mut T {
        let word = self.bytes(offset, size_of::<T>()).cast::<T>();
        assert!(word.is_aligned(), "misaligned access to a span");
        word
    }

    word_access! {
        load8, store8, u8, AtomicU8;
        load16, store16, u16, AtomicU16;
        load32, store32, u32, AtomicU32;
        load64, store64, u64, AtomicU64;
    }

    /// Copies bytes out.
    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        // SAFETY: `bytes` checks the bounds, and no slice points into shared memory to overlap it.
        unsafe { ptr::copy_nonoverlapping(self.bytes(offset, into.len()), into.as_mut_ptr(), into.len()) }
    }

    /// Copies bytes in.
    #[inline]
    pub fn write(&self, offset: usize, from: &[u8]) {
        // SAFETY: `bytes` checks the bounds, and no slice points into shared memory to overlap it.
        unsafe { ptr::copy_nonoverlapping(from.as_ptr(), self.bytes(offset, from.len()), from.len()) }
    }

    /// Sets every byte.
    pub fn fill(&self, byte: u8) {
        // SAFETY: the span lies within `self.mapping`.
        unsafe { self.bytes(0, self.len).write_bytes(byte, self.len) }
    }

    /// A private copy of it.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut copy = vec![0; self.len];
        self.read(0, &mut copy);
        copy
    }

    /// Starts to fetch the cache line at `offset`.
    #[inline]
    pub(crate) fn prefetch(&self, offset: usize) {
        let _line = self.bytes(offset, 0);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 has SSE, and a prefetch accesses no memory.
        unsafe {
            std::arch::x86_64::_mm_prefetch(_line.cast(), std::arch::x86_64::_MM_HINT_T0);
        }
    }
}
