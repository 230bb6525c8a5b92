//! Bounds the page tables that a guest's memory costs the switch.
//!
//! One byte that is touched costs a page table for the 2 MiB around it, and the kernel frees those only with their
//! mapping. So in a large guest we note which of these blocks were touched, and map them afresh when they are too many.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::fs::{Stat, fstat};
use rustix::mm::{MremapFlags, mremap_fixed, munmap};

use super::pages::map_shared;

/// What one page table covers.
const BLOCK: usize = 2 << 20;
/// What a table of the next level covers.
const GROUP: usize = 1 << 30;
const WORDS_A_GROUP: usize = GROUP / BLOCK / 64;
/// The blocks that any guest may have touched. With the tables above them, they cost at most 32 MiB.
const FREE_BLOCKS: u64 = 4096;
/// A guest may touch one block more for each so many bytes that its files really hold.
const BYTES_A_FURTHER_BLOCK: u64 = BLOCK as u64 / 4;
/// A guest with no more memory than this cannot exceed its allowance.
pub(super) const LARGEST_UNTRACKED: u64 = FREE_BLOCKS * BLOCK as u64;

/// The touched blocks of one mapping.
pub(super) struct TouchedBlocks {
    file: Arc<OwnedFd>,
    file_offset: u64,
    start: usize,
    len: usize,
    /// From the start of the first group on.
    bits: Box<[AtomicU64]>,
    count: AtomicU64,
    identity: (u64, u64),
    /// What the file held at the last look.
    file_bytes: AtomicU64,
    /// A look at any other file could keep a worker waiting.
    is_in_ram: bool,
}

fn bytes_held(status: &Stat) -> u64 {
    (status.st_blocks as u64).saturating_mul(512)
}

impl TouchedBlocks {
    /// `len` bytes at `start` show the file from `file_offset` on.
    pub fn new(file: Arc<OwnedFd>, file_offset: u64, start: usize, len: usize, is_in_ram: bool) -> io::Result<Self> {
        let status = fstat(&file)?;
        let groups = (start + len).div_ceil(GROUP) - start / GROUP;
        Ok(Self {
            bits: (0..groups * WORDS_A_GROUP).map(|_| AtomicU64::new(0)).collect(),
            count: AtomicU64::new(0),
            identity: (status.st_dev, status.st_ino),
            file_bytes: bytes_held(&status).into(),
            file,
            file_offset,
            start,
            len,
            is_in_ram,
        })
    }

    /// Notes the block of an address of ours, and says whether it is new.
    #[inline]
    pub fn note(&self, address: usize) -> bool {
        let block = address.wrapping_sub(self.start / GROUP * GROUP) / BLOCK;
        let Some(word) = self.bits.get(block / 64) else { return false };
        let bit = 1 << (block % 64);
        let is_new = word.load(Relaxed) & bit == 0 && word.fetch_or(bit, Relaxed) & bit == 0;
        if is_new {
            self.count.fetch_add(1, Relaxed);
        }
        is_new
    }

    /// Frees the page tables. The addresses show the same bytes throughout, so other threads may be using them.
    pub fn release(&self) -> io::Result<()> {
        for (number, words) in self.bits.chunks(WORDS_A_GROUP).enumerate() {
            let blocks: u32 = words.iter().map(|word| word.swap(0, Relaxed).count_ones()).sum();
            if blocks > 0 {
                self.count.fetch_sub(blocks.into(), Relaxed);
                let group = (self.start / GROUP + number) * GROUP;
                self.map_afresh(group.max(self.start), (group + GROUP).min(self.start + self.len))?;
            }
        }
        Ok(())
    }

    /// It maps elsewhere first: `MAP_FIXED` leaves a hole if it fails, and a VMM can make it fail by sealing its file.
    fn map_afresh(&self, start: usize, end: usize) -> io::Result<()> {
        let len = end - start;
        let fresh = map_shared(&*self.file, self.file_offset + (start - self.start) as u64, len)?.as_ptr();
        let place = std::ptr::without_provenance_mut(start);
        // SAFETY: the place lies within the mapping that owns `self`, and gets the pages that it had.
        let moved = unsafe { mremap_fixed(fresh, len, len, MremapFlags::MAYMOVE, place) };
        if moved.is_err() {
            // SAFETY: nothing else knows of this mapping.
            let _ = unsafe { munmap(fresh, len) };
        }
        Ok(moved.map(drop)?)
    }
}

/// Whether the mappings of one guest have more page tables than they may.
pub(super) fn are_too_many<'a>(mappings: impl Iterator<Item = &'a TouchedBlocks> + Clone) -> bool {
    let touched = mappings.clone().fold(0u64, |sum, it| sum.wrapping_add(it.count.load(Relaxed)));
    let exceeds_allowance = || {
        let files: BTreeMap<_, _> = mappings.clone().map(|it| (it.identity, it.file_bytes.load(Relaxed))).collect();
        touched > FREE_BLOCKS + files.values().map(|bytes| bytes / BYTES_A_FURTHER_BLOCK).sum::<u64>()
    };
    if touched <= FREE_BLOCKS || !exceeds_allowance() {
        return false;
    }
    for mapping in mappings.clone().filter(|it| it.is_in_ram) {
        mapping.file_bytes.store(fstat(&mapping.file).map_or(0, |status| bytes_held(&status)), Relaxed);
    }
    exceeds_allowance()
}
