//! Memory regions, and the checked way to their bytes.

use std::sync::atomic::{Ordering, fence};

use arrayvec::ArrayVec;
use foldhash::HashMap;
use vuswitch_guest_abi::PAGE;
use vuswitch_guest_abi::verbs::{GatherEntry, LONGEST_TAIL, RegionTerms};
use vuswitch_virtqueue::{GuestMemory, OutsideMemory, PinnedPages};
use zerocopy::FromBytes;

const MOST_PIECES: usize = LONGEST_TAIL as usize / size_of::<GatherEntry>();

pub struct MemoryRegion {
    pub terms: RegionTerms,
    pub pages: PinnedPages,
}

/// By their owner and their key.
pub type RegionTable = HashMap<(u64, u32), MemoryRegion>;

impl MemoryRegion {
    /// `None`: the pages do not hold such a region.
    pub fn new(terms: RegionTerms, pages: PinnedPages) -> Option<Self> {
        let end = terms.len.checked_add(terms.virtual_address % PAGE as u64)?;
        (end <= pages.len() as u64 && terms.address.checked_add(terms.len).is_some()).then_some(Self { terms, pages })
    }
}

/// The regions that one queue pair may use.
#[derive(Clone, Copy)]
pub struct ProtectionDomain<'a> {
    pub regions: &'a RegionTable,
    pub memory: &'a GuestMemory,
    pub owner: u64,
    pub number: u32,
}

/// Bytes that a request may touch.
pub struct CheckedBytes<'a> {
    memory: &'a GuestMemory,
    /// Each with its offset and length.
    pieces: ArrayVec<(&'a PinnedPages, usize, usize), MOST_PIECES>,
}

impl<'a> ProtectionDomain<'a> {
    /// `None`: a key, a domain, an access flag or a bound is wrong.
    pub fn check(self, entries: impl IntoIterator<Item = GatherEntry>, access: u32) -> Option<CheckedBytes<'a>> {
        let mut pieces = ArrayVec::new();
        for GatherEntry { address, len, key } in entries.into_iter().filter(|entry| entry.len > 0) {
            let MemoryRegion { terms, pages } = self.regions.get(&(self.owner, key))?;
            let offset = address.checked_sub(terms.address)?;
            let is_inside = offset.checked_add(len.into())? <= terms.len;
            if !is_inside || terms.domain != self.number || terms.access & access != access {
                return None;
            }
            pieces.try_push((pages, (offset + terms.virtual_address % PAGE as u64) as usize, len as usize)).ok()?;
        }
        Some(CheckedBytes { memory: self.memory, pieces })
    }

    /// For a gather list as a request has it.
    pub fn check_list(self, list: &[u8], access: u32) -> Option<CheckedBytes<'a>> {
        let entries = list.chunks_exact(size_of::<GatherEntry>());
        self.check(entries.filter_map(|entry| GatherEntry::read_from_bytes(entry).ok()), access)
    }
}

impl<'a> CheckedBytes<'a> {
    /// The inline data of a request, where it lies in its queue.
    pub fn inline(memory: &'a GuestMemory, queue: &'a PinnedPages, offset: usize, len: usize) -> Self {
        Self { memory, pieces: ArrayVec::from_iter([(queue, offset, len)]) }
    }

    pub fn len(&self) -> usize {
        self.pieces.iter().map(|&(_, _, len)| len).sum()
    }

    /// The parts of its pieces that hold the `len` bytes at `skip`.
    fn parts(&self, mut skip: usize, mut len: usize) -> impl Iterator<Item = (&'a PinnedPages, usize, usize)> {
        self.pieces.iter().filter_map(move |&(pages, offset, whole)| {
            let skipped = skip.min(whole);
            let part = len.min(whole - skipped);
            skip -= skipped;
            len -= part;
            (part > 0).then_some((pages, offset + skipped, part))
        })
    }

    pub fn write(&self, at: usize, mut bytes: vuswitch_core::SharedBytes<'_>) -> Result<(), OutsideMemory> {
        self.parts(at, bytes.len()).try_for_each(|(pages, offset, len)| {
            let part;
            (part, bytes) = bytes.split_at(len);
            pages.write(self.memory, offset, part)
        })
    }

    /// Copies the `len` bytes at `at` to the same place in `to`. Programs watch the last byte, so it comes last.
    pub fn copy_to(&self, to: &Self, mut at: usize, len: usize) -> Result<(), OutsideMemory> {
        for len in [len.saturating_sub(1), len.min(1)] {
            for (pages, offset, len) in self.parts(at, len) {
                pages.visit(self.memory, offset, len, |piece| {
                    at += piece.len();
                    to.write(at - piece.len(), piece.as_readable())
                })?;
            }
            fence(Ordering::Release);
        }
        Ok(())
    }

    /// `None` if it is no aligned word.
    pub fn word(&self) -> Option<&'a std::sync::atomic::AtomicU64> {
        let &(pages, offset, _) = self.pieces.first().filter(|piece| piece.2 == size_of::<u64>())?;
        // SAFETY: the type is an atomic integer.
        unsafe { pages.atomics(self.memory, offset) }.ok()
    }
}
