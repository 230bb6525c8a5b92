//! Split rings (2.7).

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use vuswitch_core::prefetch;

use super::words::{AtomicU16, AtomicU32, AtomicU64, Words};
use super::{
    Descriptor, DescriptorChain, DeviceRing, MAX_RING_SIZE, RingBase, RingFeatures, RingLayout, UsedElement, passed,
};
use crate::{GuestMemory, RingError};

/// The words that the available and the used ring start with.
const FLAGS: usize = 0;
const INDEX: usize = 1;
const NO_INTERRUPT: u16 = 1;
const NO_NOTIFY: u16 = 1;

pub struct SplitRing {
    descriptors: Words<AtomicU64>,
    available_header: Words<AtomicU16>,
    available: Words<AtomicU16>,
    used_header: Words<AtomicU16>,
    used: Words<AtomicU32>,
    /// With `EVENT_IDX`: where the driver wants an interrupt, and where we want a kick.
    events: Option<(Words<AtomicU16>, Words<AtomicU16>)>,
    mask: u16,
    next: u16,
    /// The available index as last read. Reading it costs a cache line from the guest's core.
    offered: u16,
    published: u16,
    /// `published` when we last considered an interrupt. `None`: a predecessor may owe one.
    considered: Option<u16>,
}

impl SplitRing {
    #[inline(always)]
    fn descriptor(&self, index: u16) -> Result<Descriptor, RingError> {
        let words = self.descriptors.as_chunks().0.get(usize::from(index));
        let [address, rest] = words.ok_or(RingError::IndexOutOfRange(index))?;
        Ok(Self::decode(address.load(Relaxed), rest.load(Relaxed)))
    }

    #[inline(always)]
    fn read_index(&mut self) -> Result<(), RingError> {
        // Acquire: pairs with the driver's write barrier between filling in a buffer and storing the index.
        let index = self.available_header[INDEX].load(Acquire);
        let outstanding = index.wrapping_sub(self.published);
        if outstanding > self.size() || outstanding < self.next.wrapping_sub(self.published) {
            return Err(RingError::IndexRanAhead { index, position: self.next });
        }
        self.offered = index;
        Ok(())
    }
}

impl DeviceRing for SplitRing {
    const IS_PACKED: bool = false;

    /// The base is not needed: with buffers used in order, the used index is the position, even after a crash.
    fn open(
        memory: &Arc<GuestMemory>,
        layout: RingLayout,
        features: RingFeatures,
        _: RingBase,
    ) -> Result<Self, RingError> {
        if !layout.size.is_power_of_two() || layout.size > MAX_RING_SIZE {
            return Err(RingError::BadSize(layout.size));
        }
        let size = layout.size as usize;
        let [_, driver, device] = layout.areas(features);
        let used_header = Words::<AtomicU16>::new(memory, device.start, 2)?;
        let position = used_header[INDEX].load(Relaxed);
        let event_at_end_of = |end: u64| Words::new(memory, end.wrapping_sub(2), 1);
        let events = match features.contains(RingFeatures::EVENT_IDX) {
            true => Some((event_at_end_of(driver.end)?, event_at_end_of(device.end)?)),
            false => None,
        };
        let ring = Self {
            descriptors: Words::new(memory, layout.descriptors, 2 * size)?,
            available_header: Words::new(memory, driver.start, 2)?,
            available: Words::new(memory, driver.start.wrapping_add(4), size)?,
            used: Words::new(memory, device.start.wrapping_add(4), 2 * size)?,
            used_header,
            events,
            mask: (size - 1) as u16,
            next: position,
            offered: position,
            published: position,
            considered: (position == 0).then_some(0),
        };
        ring.used_header[FLAGS].store(0, Relaxed);
        Ok(ring)
    }

    #[inline(always)]
    fn size(&self) -> u16 {
        self.mask + 1
    }

    #[inline(always)]
    fn decode(address: u64, rest: u64) -> Descriptor {
        Descriptor { address, len: rest as u32, flags: (rest >> 32) as u16, link: (rest >> 48) as u16 }
    }

    #[inline(always)]
    fn cursor(&self) -> u16 {
        self.next
    }

    fn rewind(&mut self, cursor: u16) {
        self.next = cursor;
    }

    #[inline(always)]
    fn pop(&mut self) -> Result<Option<(DescriptorChain, Descriptor)>, RingError> {
        self.look_for(1)?;
        if self.known() == 0 {
            return Ok(None);
        }
        let id = self.available[usize::from(self.next & self.mask)].load(Relaxed);
        self.next = self.next.wrapping_add(1);
        Ok(Some((DescriptorChain { id, slots: 1 }, self.descriptor(id)?)))
    }

    #[inline(always)]
    fn look_for(&mut self, wanted: usize) -> Result<(), RingError> {
        if self.known() < wanted { self.read_index() } else { Ok(()) }
    }

    #[inline(always)]
    fn known(&self) -> usize {
        self.offered.wrapping_sub(self.next).into()
    }

    #[inline(always)]
    fn peek(&self) -> impl Fn(usize) -> Option<(u16, Descriptor)> {
        let available = &*self.available;
        let descriptors = self.descriptors.as_chunks().0;
        let first = usize::from(self.next);
        move |number| {
            let id = available.get((first + number) & available.len().wrapping_sub(1))?.load(Relaxed);
            let [address, rest] = descriptors.get(usize::from(id))?;
            Some((id, Self::decode(address.load(Relaxed), rest.load(Relaxed))))
        }
    }

    #[inline(always)]
    fn skip(&mut self, count: u16) {
        self.next = self.next.wrapping_add(count);
    }

    #[inline]
    fn follow(&mut self, _: &mut DescriptorChain, last: Descriptor) -> Result<Descriptor, RingError> {
        self.descriptor(last.link)
    }

    #[inline(always)]
    fn prepare_to_publish(&self) {
        prefetch::to_write(self.used_header.as_ptr());
        prefetch::to_read(self.available_header.as_ptr());
    }

    #[inline]
    fn publish(&mut self, used: &[UsedElement]) {
        let (wrapped, onward) = self.used.as_chunks().0.split_at(usize::from(self.published & self.mask));
        let (first, rest) = used.split_at(used.len().min(onward.len()));
        for (entries, used) in [(onward, first), (wrapped, rest)] {
            for ([id, written], used) in entries.iter().zip(used) {
                // An entry often holds these values from its last lap. Not storing them keeps its line shared.
                if (id.load(Relaxed), written.load(Relaxed)) != (used.id().into(), used.written()) {
                    id.store(used.id().into(), Relaxed);
                    written.store(used.written(), Relaxed);
                }
            }
        }
        self.published = self.published.wrapping_add(used.len() as u16);
        // Release: pairs with the driver's read barrier between loading the index and reading the entries.
        self.used_header[INDEX].store(self.published, Release);
    }

    fn position(&self) -> u16 {
        self.published
    }

    #[inline]
    fn has_buffer_at(&self, cursor: u16) -> bool {
        self.available_header[INDEX].load(Relaxed) != cursor
    }

    fn request_kick(&mut self, at: Option<u16>) {
        match (&self.events, at) {
            (Some((_, kick_at)), Some(cursor)) => kick_at[0].store(cursor, Relaxed),
            // An event that lies behind asks for one kick in 65,536 buffers.
            (Some((_, kick_at)), None) => kick_at[0].store(self.published.wrapping_sub(1), Relaxed),
            (None, _) => self.used_header[FLAGS].store(if at.is_some() { 0 } else { NO_NOTIFY }, Relaxed),
        }
    }

    #[inline]
    fn wants_interrupt(&mut self) -> bool {
        match (self.considered.replace(self.published), &self.events) {
            (Some(old), _) if old == self.published => false,
            (_, None) => self.available_header[FLAGS].load(Relaxed) & NO_INTERRUPT == 0,
            (Some(old), Some((interrupt_at, _))) => passed(interrupt_at[0].load(Relaxed), old, self.published),
            (None, Some(_)) => true,
        }
    }
}
