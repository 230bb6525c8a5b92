//! Where things lie in a packed ring (virtio 1.2, section 2.8).

use std::sync::atomic::{Ordering, fence};

use super::parts::{DriverDescriptor, DriverRingAreas, DriverUsedElement, passed};

const LEN: usize = 8;
const ID: usize = 12;
const FLAGS: usize = 14;
const AVAILABLE: u16 = 1 << 7;
const USED: u16 = 1 << 15;

const EVENT_WRAP: u32 = 1 << 15;
const EVENTS_ON: u32 = 0;
const EVENTS_OFF: u32 = 1 << 16;
const EVENT_AT_POSITION: u32 = 2 << 16;
const EVENT_MODE: u32 = 3 << 16;

#[derive(Clone, Copy)]
struct PackedPosition {
    slot: u16,
    wrap: bool,
}

impl Default for PackedPosition {
    fn default() -> Self {
        Self { slot: 0, wrap: true }
    }
}

impl PackedPosition {
    #[inline]
    fn after(self, count: u16, size: u16) -> Self {
        match (self.slot + count).checked_sub(size) {
            Some(slot) => Self { slot, wrap: !self.wrap },
            None => Self { slot: self.slot + count, ..self },
        }
    }

    #[inline]
    fn offset(self) -> usize {
        usize::from(self.slot) * DriverDescriptor::SIZE
    }
}

#[derive(Default)]
pub(super) struct PackedDriverLayout {
    next_available: PackedPosition,
    next_used: PackedPosition,
    /// The place and flags of the first unpublished descriptor, which hides all that follow it.
    withheld: Option<(usize, u16)>,
}

impl PackedDriverLayout {
    pub fn area_lens(size: u16) -> [usize; 3] {
        [usize::from(size) * DriverDescriptor::SIZE, 4, 4]
    }

    #[inline]
    pub fn append(&mut self, areas: &DriverRingAreas, descriptor: DriverDescriptor, id: u16) {
        let offset = self.next_available.offset();
        let flags = descriptor.flags | if self.next_available.wrap { AVAILABLE } else { USED };
        areas.descriptors.store64(offset, descriptor.address);
        areas.descriptors.store32(offset + LEN, descriptor.len);
        areas.descriptors.store16(offset + ID, id);
        match self.withheld {
            None => self.withheld = Some((offset + FLAGS, flags)),
            Some(_) => areas.descriptors.store16(offset + FLAGS, flags),
        }
        self.next_available = self.next_available.after(1, areas.size);
    }

    #[inline]
    pub fn publish(&mut self, areas: &DriverRingAreas) {
        if let Some((offset, flags)) = self.withheld.take() {
            areas.descriptors.store16(offset, flags);
        }
    }

    #[inline]
    pub fn wants_kick(&self, areas: &DriverRingAreas, added: u16) -> bool {
        let event = areas.device.load32(0);
        if event & EVENT_MODE != EVENT_AT_POSITION {
            return event & EVENT_MODE != EVENTS_OFF;
        }
        let lap_behind = (event & EVENT_WRAP != 0) != self.next_available.wrap;
        let slot = ((event & (EVENT_WRAP - 1)) as u16).wrapping_sub(if lap_behind { areas.size } else { 0 });
        passed(slot, self.next_available.slot, added)
    }

    #[inline]
    pub fn peek(&mut self, areas: &DriverRingAreas) -> Option<DriverUsedElement> {
        let offset = self.next_used.offset();
        let flags = areas.descriptors.load16(offset + FLAGS);
        if flags & (AVAILABLE | USED) != if self.next_used.wrap { AVAILABLE | USED } else { 0 } {
            return None;
        }
        // Pairs with the device's releasing store of the flags.
        fence(Ordering::Acquire);
        // The length means something only where the device says that it wrote.
        let len = if flags & DriverDescriptor::WRITE == 0 { 0 } else { areas.descriptors.load32(offset + LEN) };
        Some(DriverUsedElement { id: areas.descriptors.load16(offset + ID).into(), len })
    }

    #[inline]
    pub fn advance(&mut self, areas: &DriverRingAreas, descriptors: u16) {
        self.next_used = self.next_used.after(descriptors, areas.size);
    }

    pub fn interrupt_after(&self, areas: &DriverRingAreas, skip: u16) {
        let at = self.next_used.after(skip, areas.size);
        let event = EVENT_AT_POSITION | u32::from(at.slot) | if at.wrap { EVENT_WRAP } else { 0 };
        areas.driver.store32(0, if areas.event_idx { event } else { EVENTS_ON });
    }

    pub fn disable_interrupts(&self, areas: &DriverRingAreas) {
        areas.driver.store32(0, EVENTS_OFF);
    }
}
