//! Attached areas, and the leases that keep a page with its guest while the switch uses it.
//!
//! A guest can post one page any number of times, in queues that different workers serve. So whoever
//! uses a page leases its slot, and only the holder of a slot's sole lease may claim it for a swap.
//! A new lease waits for a claim to end. A claim never waits, and its holder takes no lease.

#[cfg(all(test, loom))]
mod loom;

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};
use std::time::Duration;
#[cfg(not(all(test, loom)))]
use std::{sync::atomic::AtomicU32, thread::yield_now};

#[cfg(all(test, loom))]
use ::loom::{sync::atomic::AtomicU32, thread::yield_now};
use vuswitch_core::{SharedBytes, SharedBytesMut};
use vuswitch_virtqueue::Backing;

use crate::uapi::{self, PAGE};
use crate::view::{AreaFile, HelperView};

const CLAIMED: u32 = 1 << 31;

static VIEW: OnceLock<HelperView> = OnceLock::new();
/// By the helper's id. The NICs of one guest share its area.
static AREAS: Mutex<BTreeMap<u64, Weak<Area>>> = Mutex::new(BTreeMap::new());

#[derive(Default)]
struct AreaSlot {
    /// The number of leases, and `CLAIMED`.
    state: AtomicU32,
    identity: AtomicU32,
}

impl AreaSlot {
    fn lease(&self) {
        // Acquire: pairs with the end of a claim, which may have changed the identity.
        let mut state = self.state.fetch_add(1, Acquire);
        while state & CLAIMED != 0 {
            yield_now();
            state = self.state.load(Acquire);
        }
    }

    fn end_lease(&self) {
        // Release: pairs with a claim, after which the page may be another guest's.
        self.state.fetch_sub(1, Release);
    }

    fn claim(&self) -> bool {
        self.state.compare_exchange(1, 1 | CLAIMED, Acquire, Relaxed).is_ok()
    }

    fn end_claim(&self) {
        self.state.fetch_and(!CLAIMED, Release);
    }
}

pub struct Area {
    file: AreaFile,
    view: &'static HelperView,
    slots: Box<[AreaSlot]>,
}

impl Area {
    fn attach(file: AreaFile) -> io::Result<Arc<Self>> {
        let info = file.info()?;
        // The area's last user may be detaching it just now.
        for _ in 0..100 {
            let mut areas = AREAS.lock().unwrap_or_else(PoisonError::into_inner);
            areas.retain(|_, area| area.strong_count() > 0);
            if let Some(area) = areas.get(&info.area_id).and_then(Weak::upgrade) {
                return Ok(area);
            }
            let view = match VIEW.get() {
                Some(view) => view,
                None => HelperView::new(&file).map(|view| VIEW.get_or_init(|| view))?,
            };
            match view.attach(&file, info.slots as u32) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => drop(areas),
                table => {
                    let slots =
                        table?.into_iter().map(|it| AreaSlot { identity: it.into(), ..AreaSlot::default() }).collect();
                    let area = Arc::new(Self { file, view, slots });
                    areas.insert(info.area_id, Arc::downgrade(&area));
                    return Ok(area);
                }
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Err(ErrorKind::TimedOut.into())
    }

    pub fn identity(&self, slot: u32) -> u32 {
        self.slots[slot as usize].identity.load(Relaxed)
    }

    /// Reserves a leased slot for a swap, unless it has another lease too.
    pub fn claim(&self, slot: u32) -> bool {
        self.slots[slot as usize].claim()
    }

    pub fn end_claim(&self, slot: u32) {
        self.slots[slot as usize].end_claim();
    }

    /// Swaps claimed slots with one ioctl, and ends their claims.
    pub fn swap(areas: [&Self; 2], pairs: &mut [uapi::Pair]) {
        areas[0].view.swap(areas.map(|area| &area.file), pairs);
        for pair in pairs {
            for (side, area) in areas.iter().enumerate() {
                let slot = &area.slots[pair.slot[side] as usize];
                if pair.result > 0 {
                    slot.identity.store(pair.identity[1 - side], Relaxed);
                }
                slot.end_claim();
            }
        }
    }
}

impl Drop for Area {
    fn drop(&mut self) {
        self.view.detach(&self.file);
    }
}

/// The part of an area that one region of a guest's memory shows.
#[derive(Clone)]
pub struct AreaRegion {
    area: Arc<Area>,
    /// Of the region's own mapping.
    addresses: Range<usize>,
    /// Where in the area the region starts.
    offset: usize,
}

impl AreaRegion {
    pub fn open(file: AreaFile, backing: Backing<'_>) -> io::Result<Self> {
        let area = Area::attach(file)?;
        let bytes = backing.mapping.bytes().as_readable();
        let offset = backing.offset as usize;
        if offset + bytes.len() > area.slots.len() * PAGE {
            return Err(io::Error::other("the region is larger than its area"));
        }
        Ok(Self { area, addresses: bytes.as_ptr().addr()..bytes.as_ptr().addr() + bytes.len(), offset })
    }
}

/// Some bytes of a slot's page.
#[derive(Clone, Copy)]
pub struct PagePiece {
    pub slot: u32,
    pub start: usize,
    pub len: usize,
}

/// Leases on the slots of one region, numbered as they were taken. They end when this is cleared or dropped, so whatever
/// borrows from it is leased.
pub struct Leases {
    region: AreaRegion,
    pieces: Vec<PagePiece>,
}

impl Leases {
    pub fn new(region: AreaRegion) -> Self {
        Self { region, pieces: Vec::new() }
    }

    pub fn area(&self) -> &Area {
        &self.region.area
    }

    pub fn pieces(&self) -> &[PagePiece] {
        &self.pieces
    }

    /// The whole page that a lease's slot holds now.
    pub fn page(&self, lease: usize) -> SharedBytesMut<'_> {
        let area = self.area();
        // SAFETY: the slot is leased and its area attached until `self` is borrowed mutably. Only the lease's holder
        // can swap the page away, and then into another area that it holds.
        unsafe { area.view.page(area.identity(self.pieces[lease].slot)) }
    }

    /// The part of that page that was asked for.
    pub fn bytes(&self, lease: usize) -> SharedBytesMut<'_> {
        let PagePiece { start, len, .. } = self.pieces[lease];
        self.page(lease).split_at(start).1.split_at(len).0
    }

    /// Leases the pages under `bytes` of the region's own mapping, and returns the leases' numbers.
    /// `None`: the bytes lie elsewhere.
    pub fn take(&mut self, bytes: SharedBytes<'_>) -> Option<Range<usize>> {
        let AreaRegion { area, addresses, offset } = &self.region;
        let address = bytes.as_ptr().addr();
        if address < addresses.start || address + bytes.len() > addresses.end {
            return None;
        }
        let pieces = &mut self.pieces;
        let first = pieces.len();
        let mut at = address - addresses.start + offset;
        let end = at + bytes.len();
        while at < end {
            let piece = PagePiece { slot: (at / PAGE) as u32, start: at % PAGE, len: (PAGE - at % PAGE).min(end - at) };
            area.slots[at / PAGE].lease();
            pieces.push(piece);
            at += piece.len;
        }
        Some(first..pieces.len())
    }

    pub fn clear(&mut self) {
        for piece in self.pieces.drain(..) {
            self.region.area.slots[piece.slot as usize].end_lease();
        }
    }
}

impl Drop for Leases {
    fn drop(&mut self) {
        self.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_that_two_users_lease_cannot_be_claimed() {
        let slot = AreaSlot::default();
        slot.lease();
        slot.lease();
        assert!(!slot.claim());
        slot.end_lease();
        assert!(slot.claim());
    }

    #[test]
    fn a_slots_page_never_changes_under_another_threads_lease() {
        let slot = AreaSlot::default();
        let work = || {
            for _ in 0..20_000 {
                slot.lease();
                let identity = slot.identity.load(Relaxed);
                (0..20).for_each(|_| assert_eq!(slot.identity.load(Relaxed), identity));
                if slot.claim() {
                    slot.identity.store(identity + 1, Relaxed);
                    slot.end_claim();
                }
                slot.end_lease();
            }
        };
        std::thread::scope(|threads| (0..3).for_each(|_| drop(threads.spawn(work))));
        assert_eq!(slot.state.load(Relaxed), 0);
    }
}
