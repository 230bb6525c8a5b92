//! Guest memory, and the checked translation of guest addresses.

mod dirty;
mod guard;
mod mapping;
mod page_tables;
mod pages;

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use vuswitch_core::SharedBytesMut;

pub use dirty::DirtyLog;
pub use guard::survive_shrinking_memory;
pub use mapping::Mapping;

/// A mapping, and the guest-physical address at which the guest sees it.
#[derive(Clone)]
pub struct GuestRegion {
    pub address: u64,
    pub mapping: Arc<Mapping>,
}

/// A region's mapping, and the part of a file that it shows.
#[derive(Clone, Copy)]
pub struct Backing<'a> {
    pub mapping: &'a Mapping,
    pub file: BorrowedFd<'a>,
    pub offset: u64,
}

/// A guest's memory at one moment. A change makes a new one.
#[derive(Default)]
pub struct GuestMemory {
    /// By address.
    regions: Vec<GuestRegion>,
    /// It is large enough to cost more page tables than it may.
    is_tracked: bool,
}

impl GuestMemory {
    /// Where regions overlap, an address belongs to the one that starts nearest below it.
    pub fn new(mut regions: Vec<GuestRegion>) -> Self {
        regions.sort_by_key(|region| region.address);
        let trackable = regions.iter().filter(|region| region.mapping.touched.is_some());
        let bytes: u64 = trackable.map(|region| region.mapping.bytes().len() as u64).sum();
        Self { regions, is_tracked: bytes > page_tables::LARGEST_UNTRACKED }
    }

    #[cold]
    fn bound_page_tables(&self) {
        if page_tables::are_too_many(self.regions.iter().filter_map(|region| region.mapping.touched.as_ref())) {
            self.regions.iter().for_each(|region| region.mapping.release_page_tables());
        }
    }

    /// The `len` bytes at `address`, if one region holds them all.
    pub fn bytes(&self, address: u64, len: usize) -> Option<SharedBytesMut<'_>> {
        let region = Translator::for_address(self, address);
        let bytes = region.nearby(address, len)?;
        if self.is_tracked {
            region.note_use(bytes);
            region.note_use(bytes.split_at(len.saturating_sub(1)).1);
        }
        Some(bytes)
    }

    /// Where this process has the guest's lowest address.
    pub fn host_address(&self) -> Option<usize> {
        Some(self.regions.first()?.mapping.bytes().as_readable().as_ptr().addr())
    }

    /// `recent` is where the last translator ended up.
    #[inline]
    pub fn translator(&self, recent: usize) -> Translator<'_> {
        let (start, bytes) =
            self.regions.get(recent).map_or((0, SharedBytesMut::EMPTY), |it| (it.address, it.mapping.bytes()));
        Translator { memory: self, recent, start, bytes }
    }

    #[inline]
    pub fn is_lost(&self, log: Option<&DirtyLog>) -> bool {
        guard::any_has_fired()
            && (self.regions.iter().any(|region| region.mapping.is_lost()) || log.is_some_and(DirtyLog::is_lost))
    }
}

/// Translates addresses, and remembers the last region, where the next address most likely lies too.
#[derive(Clone, Copy)]
pub struct Translator<'m> {
    memory: &'m GuestMemory,
    pub recent: usize,
    start: u64,
    bytes: SharedBytesMut<'m>,
}

impl<'m> Translator<'m> {
    /// The bytes from `address` to the end of its region; none if it lies in no region.
    #[inline(always)]
    pub fn onward(&mut self, address: u64) -> SharedBytesMut<'m> {
        if address.wrapping_sub(self.start) >= self.bytes.len() as u64 {
            *self = Self::for_address(self.memory, address);
        }
        self.bytes.split_at(address.wrapping_sub(self.start) as usize).1
    }

    /// The `len` bytes at `address`, if they lie in the last region.
    #[inline(always)]
    pub fn nearby(&self, address: u64, len: usize) -> Option<SharedBytesMut<'m>> {
        self.bytes.part(address.wrapping_sub(self.start) as usize, len)
    }

    /// Whether `note_use` must be called.
    #[inline(always)]
    pub fn is_tracked(&self) -> bool {
        self.memory.is_tracked
    }

    /// Call before a frame's worth of these bytes of the last region is touched.
    #[inline]
    pub fn note_use(&self, bytes: SharedBytesMut<'_>) {
        const MOST_USED: usize = 2 * vuswitch_core::MAX_FRAME;
        let Some(touched) = self.memory.regions.get(self.recent).and_then(|it| it.mapping.touched.as_ref()) else {
            return;
        };
        let first = bytes.as_readable().as_ptr().addr();
        if touched.note(first) | touched.note(first + bytes.len().clamp(1, MOST_USED) - 1) {
            self.memory.bound_page_tables();
        }
    }

    /// Turns to the region of `address`, and says whether that is another.
    pub fn turn_to(&mut self, address: u64) -> bool {
        std::mem::replace(self, Self::for_address(self.memory, address)).recent != self.recent
    }

    #[cold]
    fn for_address(memory: &'m GuestMemory, address: u64) -> Self {
        memory.translator(memory.regions.partition_point(|region| region.address <= address).wrapping_sub(1))
    }
}
