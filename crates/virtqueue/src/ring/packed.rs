//! Packed rings (2.8).
//!
//! A packed ring has no index in memory, and QEMU's copy of its position is stale after the back end
//! has crashed. So we make the ring describe itself: we set the `USED` bit of *every* slot that we
//! pass to the lap's wrap counter, which leaves exactly one boundary in the ring, at the position.
//! A mark in the device event area says that the ring is kept that way.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::words::{AtomicU32, AtomicU64, Words};
use super::{
    Descriptor, DescriptorChain, DeviceRing, MAX_RING_SIZE, RingBase, RingFeatures, RingLayout, UsedElement, WRITE,
    passed,
};
use crate::{GuestMemory, RingError};

const AVAILABLE: u16 = 1 << 7;
const USED: u16 = 1 << 15;
/// The wrap counter's bit in a position.
const WRAP: u16 = 1 << 15;

const EVENTS_ON: u32 = 0;
const EVENTS_OFF: u32 = 1;
const EVENT_AT_DESCRIPTOR: u32 = 2;
/// Goes in the offset field of the device event area, which drivers read only with `EVENT_AT_DESCRIPTOR`.
const MARK: u32 = 0x7675;

pub struct PackedRing {
    descriptors: Words<AtomicU64>,
    driver_events: Words<AtomicU32>,
    device_events: Words<AtomicU32>,
    has_event_index: bool,
    size: u16,
    next: u16,
    published: u16,
    /// Slots published since we last considered an interrupt. A predecessor may owe one for a whole lap.
    unconsidered: u16,
}

impl PackedRing {
    /// Says that the front end has been told the position, so that the next back end believes it.
    pub fn hand_over(memory: &Arc<GuestMemory>, layout: RingLayout) {
        if let Ok(events) = Words::<AtomicU32>::new(memory, layout.device, 1) {
            events[0].store(EVENTS_ON << 16, Relaxed);
        }
    }

    #[inline(always)]
    fn slot(&self, position: u16) -> &[AtomicU64; 2] {
        &self.descriptors.as_chunks().0[usize::from(position & !WRAP)]
    }

    #[inline(always)]
    fn after(&self, position: u16) -> u16 {
        if (position & !WRAP) + 1 == self.size { !position & WRAP } else { position + 1 }
    }

    #[inline(always)]
    fn is_available(flags: u16, position: u16) -> bool {
        flags & (AVAILABLE | USED) == if position & WRAP != 0 { AVAILABLE } else { USED }
    }

    /// The wrap counter of the lap in which the device last passed a slot, as a position has it.
    fn last_lap(&self, index: u16) -> u16 {
        Self::decode(0, self.slot(index)[1].load(Relaxed)).flags & USED
    }

    /// `None`: the crash came in the middle of publishing a chain.
    fn find_boundary(&self) -> Option<u16> {
        let lap = self.last_lap(0);
        let boundary = (1..self.size).find(|&index| self.last_lap(index) != lap).unwrap_or(self.size);
        let last = (boundary - 1) | lap;
        let position = self.after((boundary - 1) | lap);
        // A chain as long as the ring, published but for its first slot, also leaves one boundary. It shows
        // as a slot that is on offer again before the ones that lie ahead of it.
        let is_torn = self.has_buffer_at(last ^ WRAP) && !self.has_buffer_at(position);
        (!is_torn && (boundary..self.size).all(|index| self.last_lap(index) != lap)).then_some(position)
    }

    /// Takes over from another kind of back end, which has marked only the first slot of each chain or batch.
    /// `None`: the slot at `position` shows that the claim is stale.
    fn adopt(&self, position: u16) -> Option<u16> {
        let is_passed = self.last_lap(position) == position & WRAP;
        // A slot that was skipped a lap ago looks like one that is on offer again for the next lap. But after a
        // crash a front end claims where the ring started, and that is most often its very start.
        if is_passed && (position == WRAP || !self.has_buffer_at(position ^ WRAP)) {
            return None;
        }
        for index in 0..self.size {
            let lap = if index < position & !WRAP { position & WRAP } else { !position & WRAP };
            // One bit, atomically: the driver may be offering this slot, and then gives the bit the same value.
            let word = &self.slot(index)[1];
            let bit = u64::from(USED) << 48;
            if self.last_lap(index) != lap {
                if lap == 0 {
                    word.fetch_and(!bit, Relaxed)
                } else {
                    word.fetch_or(bit, Relaxed)
                };
            }
        }
        Some(position)
    }

    #[inline(always)]
    fn used_word(used: &UsedElement, position: u16) -> u64 {
        let lap = if position & WRAP != 0 { AVAILABLE | USED } else { 0 };
        let flags = lap | if used.written() > 0 { WRITE } else { 0 };
        u64::from(used.written()) | u64::from(used.id()) << 32 | u64::from(flags) << 48
    }
}

impl DeviceRing for PackedRing {
    const IS_PACKED: bool = true;

    fn open(
        memory: &Arc<GuestMemory>,
        layout: RingLayout,
        features: RingFeatures,
        base: RingBase,
    ) -> Result<Self, RingError> {
        if !(1..=MAX_RING_SIZE).contains(&layout.size) {
            return Err(RingError::BadSize(layout.size));
        }
        let mut ring = Self {
            descriptors: Words::new(memory, layout.descriptors, 2 * layout.size as usize)?,
            driver_events: Words::new(memory, layout.driver, 1)?,
            device_events: Words::new(memory, layout.device, 1)?,
            has_event_index: features.contains(RingFeatures::EVENT_IDX),
            size: layout.size as u16,
            next: 0,
            published: 0,
            unconsidered: 0,
        };
        let is_ours = ring.device_events[0].load(Relaxed) & 0xffff == MARK;
        let position = match base {
            RingBase::Claimed(_) if is_ours => ring.find_boundary(),
            _ if base.position() & !WRAP >= ring.size => {
                return Err(RingError::IndexOutOfRange(base.position() & !WRAP));
            }
            // User-Mode Linux gives a fresh ring's base without its wrap counter. A ring that really stands at 0
            // has just finished a lap that set `USED` bits.
            RingBase::Claimed(0) if (0..ring.size).all(|index| ring.last_lap(index) == 0) => Some(WRAP),
            RingBase::Claimed(position) => ring.adopt(position),
            RingBase::Known(position) => Some(position),
        };
        let position = position.ok_or(RingError::UnknownPosition)?;
        ring.next = position;
        ring.published = position;
        ring.unconsidered = if is_ours || position != WRAP { ring.size } else { 0 };
        ring.request_kick(Some(position));
        Ok(ring)
    }

    #[inline(always)]
    fn size(&self) -> u16 {
        self.size
    }

    #[inline(always)]
    fn decode(address: u64, rest: u64) -> Descriptor {
        Descriptor { address, len: rest as u32, link: (rest >> 32) as u16, flags: (rest >> 48) as u16 }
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
        let first = self.peek()(0);
        self.skip(first.is_some().into());
        Ok(first.map(|(id, descriptor)| (DescriptorChain { id, slots: 1 }, descriptor)))
    }

    /// Each descriptor says for itself whether it is offered.
    #[inline(always)]
    fn look_for(&mut self, _: usize) -> Result<(), RingError> {
        Ok(())
    }

    #[inline(always)]
    fn known(&self) -> usize {
        if self.has_buffer_at(self.next) { self.size.into() } else { 0 }
    }

    #[inline(always)]
    fn peek(&self) -> impl Fn(usize) -> Option<(u16, Descriptor)> {
        let (wrapped, onward) = self.descriptors.as_chunks().0.split_at(usize::from(self.next & !WRAP));
        let lap = self.next;
        move |number| {
            let ([address, rest], lap) = match onward.get(number) {
                Some(slot) => (slot, lap),
                None => (wrapped.get(number - onward.len())?, !lap),
            };
            // Acquire: pairs with the driver's write barrier before it stores a chain's first flags.
            let first = Some(Self::decode(0, rest.load(Acquire))).filter(|it| Self::is_available(it.flags, lap))?;
            Some((first.link, Descriptor { address: address.load(Relaxed), ..first }))
        }
    }

    #[inline(always)]
    fn skip(&mut self, count: u16) {
        let index = u32::from(self.next & !WRAP) + u32::from(count);
        let size = u32::from(self.size);
        self.next =
            if index < size { self.next & WRAP | index as u16 } else { !self.next & WRAP | (index - size) as u16 };
    }

    #[inline]
    fn follow(&mut self, chain: &mut DescriptorChain, _: Descriptor) -> Result<Descriptor, RingError> {
        let [address, rest] = self.slot(self.next);
        let descriptor = Self::decode(address.load(Relaxed), rest.load(Relaxed));
        self.next = self.after(self.next);
        chain.id = descriptor.link;
        Ok(descriptor)
    }

    #[inline]
    fn publish(&mut self, used: &[UsedElement]) {
        let mut position = self.published;
        let mut slots = usize::from(self.unconsidered);
        // A frame's first slot is stored last: the driver may read, and then reuse, all that follow it.
        let mut held = None;
        for used in used {
            for _ in 0..used.slots() {
                let store = (&self.slot(position)[1], Self::used_word(used, position));
                match held {
                    None => held = Some(store),
                    Some(_) => store.0.store(store.1, Relaxed),
                }
                position = self.after(position);
            }
            if let Some((word, value)) = held.take_if(|_| !used.is_partial()) {
                // Release: pairs with the driver's read barrier after it has seen the flags.
                word.store(value, Release);
            }
            slots += usize::from(used.slots());
        }
        self.published = position;
        self.unconsidered = slots.min(self.size.into()) as u16;
    }

    fn position(&self) -> u16 {
        self.published
    }

    #[inline]
    fn has_buffer_at(&self, cursor: u16) -> bool {
        Self::is_available(Self::decode(0, self.slot(cursor)[1].load(Relaxed)).flags, cursor)
    }

    fn request_kick(&mut self, at: Option<u16>) {
        self.device_events[0].store(MARK | if at.is_some() { EVENTS_ON } else { EVENTS_OFF } << 16, Relaxed);
    }

    #[inline]
    fn wants_interrupt(&mut self) -> bool {
        let count = std::mem::take(&mut self.unconsidered);
        let events = self.driver_events[0].load(Relaxed);
        match events >> 16 & 3 {
            _ if count == 0 => false,
            EVENTS_OFF => false,
            EVENT_AT_DESCRIPTOR if self.has_event_index => {
                let event = events as u16;
                let new = self.published & !WRAP;
                let laps_behind = u16::from(event & WRAP != self.published & WRAP);
                passed((event & !WRAP).wrapping_sub(laps_behind * self.size), new.wrapping_sub(count), new)
            }
            _ => true,
        }
    }
}
