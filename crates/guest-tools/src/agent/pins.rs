//! Memory that the switch may use, and the numbers of its pages.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use io_uring::IoUring;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use vuswitch_guest_abi::{PAGE, PageRuns};

use crate::mapping::FileMapping;

/// Its pages stay where they are until this is dropped, whatever a program does to its file.
pub struct PinnedMemory {
    pub file: File,
    pub pages: PageRuns,
    /// `mlock` would not do: the kernel moves locked pages when it compacts memory.
    _pin: IoUring,
}

impl PinnedMemory {
    pub fn new(len: usize) -> io::Result<Self> {
        let file = File::from(memfd_create("vuswitch", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        file.set_len(len as u64)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let mapping = FileMapping::new(&file, len)?;
        let pin = IoUring::new(1)?;
        // SAFETY: the ring is never given a request, so nothing uses the buffer.
        unsafe {
            pin.submitter().register_buffers(&[libc::iovec { iov_base: mapping.start.as_ptr().cast(), iov_len: len }])
        }?;
        let pages = page_runs(&File::open("/proc/self/pagemap")?, mapping.start.addr().get() as u64, len as u64)?;
        Ok(Self { file, pages, _pin: pin })
    }
}

/// The pages that hold `len` bytes at an address of the process whose `pagemap` that is.
pub fn page_runs(pagemap: &File, address: u64, len: u64) -> io::Result<PageRuns> {
    const PRESENT: u64 = 1 << 63;
    const NUMBER: u64 = (1 << 55) - 1;
    let first = address / PAGE as u64;
    let mut entries = vec![[0; 8]; (address % PAGE as u64 + len).div_ceil(PAGE as u64) as usize];
    pagemap.read_exact_at(entries.as_flattened_mut(), first * 8)?;
    let mut runs = PageRuns::new();
    for entry in entries.into_iter().map(u64::from_ne_bytes) {
        match (runs.last_mut(), entry & NUMBER) {
            (_, number) if entry & PRESENT == 0 || number == 0 => return Err(io::Error::other("a page has no number")),
            (Some([start, count]), number) if *start + *count == number => *count += 1,
            (_, number) => runs.push([number, 1]),
        }
    }
    Ok(runs)
}
