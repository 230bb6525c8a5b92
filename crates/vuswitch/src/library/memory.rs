//! A guest's memory, as its VMM hands it over.

use std::sync::Arc;

use vm_memory::bitmap::Bitmap;
use vm_memory::{GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};
use vuswitch_virtqueue::{GuestMemory, GuestRegion, Mapping};

/// A guest's memory at one moment. It stays mapped for as long as a port uses it.
#[derive(Clone)]
pub struct Memory(pub(super) Arc<GuestMemory>);

/// A range of guest memory that this process has mapped.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    /// Where the guest sees it.
    pub guest_address: u64,
    /// Where this process sees it.
    pub host_address: *mut u8,
    /// Its length in bytes.
    pub len: usize,
}

impl Memory {
    /// Takes the regions of a `vm-memory` map. To the switch, those that are not writable are not there.
    ///
    /// The map's bitmap is left alone: see [`Port::track_dirty_pages`](crate::Port::track_dirty_pages).
    pub fn from_vm_memory<B: Bitmap + Send + Sync + 'static>(memory: &GuestMemoryMmap<B>) -> Self {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let regions = memory.iter().filter(|region| region.prot() & access == access).map(|region| {
            // SAFETY: the `MmapRegion` keeps this range mapped with that access, and hands out no reference to it.
            let mapping = unsafe { Mapping::lent(region.as_ptr(), region.size(), region.get_mmap()) };
            (region.start_addr().0, mapping)
        });
        Self::of(regions)
    }

    /// Takes plain regions. `owner` is dropped once the switch has let go of them all.
    ///
    /// # Safety
    /// While `owner` lives, each region must stay mapped, readable and writable, and no Rust reference may point
    /// into it.
    pub unsafe fn from_regions(regions: &[Region], owner: impl Send + Sync + 'static) -> Self {
        let owner = Arc::new(owner);
        // SAFETY: the caller vouches for each region.
        let lend = |it: &Region| (it.guest_address, unsafe { Mapping::lent(it.host_address, it.len, owner.clone()) });
        Self::of(regions.iter().map(lend))
    }

    pub(super) fn of(mappings: impl IntoIterator<Item = (u64, Mapping)>) -> Self {
        let regions = mappings.into_iter().map(|(address, mapping)| GuestRegion { address, mapping: mapping.into() });
        Self(Arc::new(GuestMemory::new(regions.collect())))
    }
}

super::opaque_debug!(Memory);

/// Installs a `SIGBUS` handler, so that a vhost-user front end that shrinks its memory file stops its own port and
/// not this process. Call it if front ends that you do not trust connect to a [`SocketPort`](crate::SocketPort), a
/// [`Setter`](crate::Setter) or a `Backend`.
///
/// Faults anywhere else, in a [`Memory`] too, go to the handler that was there before. No thread that runs a
/// worker may block the signal.
pub fn survive_shrinking_memory() {
    vuswitch_virtqueue::survive_shrinking_memory();
}
