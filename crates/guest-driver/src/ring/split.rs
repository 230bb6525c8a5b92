//! Where things lie in a split ring (virtio 1.2, section 2.7).

use std::sync::atomic::{Ordering, fence};

use super::parts::{DriverDescriptor, DriverRingAreas, DriverUsedElement, passed};

const FLAGS: usize = 0;
const INDEX: usize = 2;
const ENTRIES: usize = 4;
const AVAILABLE_ENTRY: usize = 2;
const USED_ENTRY: usize = 8;
/// `NO_INTERRUPT` from the driver, `NO_NOTIFY` from the device.
const QUIET: u16 = 1;

#[derive(Default)]
pub(super) struct SplitDriverLayout {
    next_available: u16,
    next_used: u16,
    /// The last reading of the used index, which spares reading a line that the device writes.
    seen_used: u16,
}

impl SplitDriverLayout {
    pub fn area_lens(size: u16) -> [usize; 3] {
        [usize::from(size) * DriverDescriptor::SIZE, event(size, AVAILABLE_ENTRY) + 2, event(size, USED_ENTRY) + 2]
    }

    pub fn used_index(areas: &DriverRingAreas) -> u16 {
        areas.device.load16(INDEX)
    }

    #[inline]
    pub fn append(&mut self, areas: &DriverRingAreas, head: u16) {
        let offset = entry(areas, self.next_available, AVAILABLE_ENTRY);
        if areas.driver.load16(offset) != head {
            areas.driver.store16(offset, head);
        }
        self.next_available = self.next_available.wrapping_add(1);
    }

    #[inline]
    pub fn publish(&mut self, areas: &DriverRingAreas) {
        areas.driver.store16(INDEX, self.next_available);
    }

    #[inline]
    pub fn wants_kick(&self, areas: &DriverRingAreas, added: u16) -> bool {
        if areas.event_idx {
            passed(areas.device.load16(event(areas.size, USED_ENTRY)), self.next_available, added)
        } else {
            areas.device.load16(FLAGS) & QUIET == 0
        }
    }

    #[inline]
    pub fn peek(&mut self, areas: &DriverRingAreas) -> Option<DriverUsedElement> {
        if self.next_used == self.seen_used {
            self.seen_used = Self::used_index(areas);
            // Pairs with the device's releasing store of the used index.
            fence(Ordering::Acquire);
        }
        let offset = entry(areas, self.next_used, USED_ENTRY);
        (self.next_used != self.seen_used)
            .then(|| DriverUsedElement { id: areas.device.load32(offset), len: areas.device.load32(offset + 4) })
    }

    #[inline]
    pub fn advance(&mut self) {
        self.next_used = self.next_used.wrapping_add(1);
    }

    pub fn interrupt_after(&self, areas: &DriverRingAreas, skip: u16) {
        if areas.event_idx {
            areas.driver.store16(event(areas.size, AVAILABLE_ENTRY), self.next_used.wrapping_add(skip));
        } else {
            areas.driver.store16(FLAGS, 0);
        }
    }

    pub fn disable_interrupts(&self, areas: &DriverRingAreas) {
        if areas.event_idx {
            // The flag must stay clear, so name the position farthest from the device's.
            self.interrupt_after(areas, 1 << 15);
        } else {
            areas.driver.store16(FLAGS, QUIET);
        }
    }
}

#[inline]
fn entry(areas: &DriverRingAreas, position: u16, entry_len: usize) -> usize {
    ENTRIES + usize::from(position & (areas.size - 1)) * entry_len
}

/// The offset of the event index, which follows the entries.
#[inline]
fn event(size: u16, entry_len: usize) -> usize {
    ENTRIES + usize::from(size) * entry_len
}
