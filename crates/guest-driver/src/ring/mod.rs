//! The driver's side of a virtqueue, in either layout, over any transport.

mod packed;
mod parts;
mod split;

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::{Ordering, fence};

use self::packed::PackedDriverLayout;
pub use self::parts::DriverDescriptor;
use self::parts::{DriverRingAreas, DriverUsedElement};
use self::split::SplitDriverLayout;
use crate::{DriverBytes, PAGE, feature, violation};

/// A chain that the device has finished with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UsedChain {
    /// What was passed to [`DriverRing::add`].
    pub token: u32,
    /// How many bytes the device wrote.
    pub len: u32,
}

enum DriverLayout {
    Split(SplitDriverLayout),
    Packed(PackedDriverLayout),
}

macro_rules! either {
    ($layout:expr, $it:ident => $body:expr) => {
        match $layout {
            DriverLayout::Split($it) => $body,
            DriverLayout::Packed($it) => $body,
        }
    };
}

/// A chain that the device holds. One with no descriptors is not in use.
#[derive(Clone, Copy, Default)]
struct OfferedChain {
    token: u32,
    descriptors: u16,
    last_id: u16,
}

/// A virtqueue. It starts empty, with interrupts off and no doorbell.
pub struct DriverRing {
    areas: DriverRingAreas,
    layout: DriverLayout,
    chains: Vec<OfferedChain>,
    /// Links each id to the next, in a chain or in the free list. That list is first in, first
    /// out, so ids are used in table order for as long as they return in order.
    links: Vec<u16>,
    first_free: u16,
    last_free: u16,
    free: u16,
    /// Under `IN_ORDER`, the ids that the device holds, oldest first.
    order: Option<VecDeque<u16>>,
    /// Under `IN_ORDER`, an entry that also stands for the chains before its own.
    batch_end: Option<DriverUsedElement>,
    unpublished: u16,
    doorbell: Box<dyn FnMut() + Send>,
}

impl DriverRing {
    /// The most that [`DriverRing::new`] takes from its memory.
    pub fn memory_for(size: u16) -> usize {
        SplitDriverLayout::area_lens(size).iter().map(|len| len.next_multiple_of(PAGE)).sum()
    }

    /// Lays out a ring of `size` descriptors at the front of `memory`, which it takes and clears.
    pub fn new(memory: &mut DriverBytes, size: u16, features: u64) -> Self {
        let packed = features & feature::RING_PACKED != 0;
        assert!(size.is_power_of_two() || (packed && (1..=1 << 15).contains(&size)), "no ring has {size} descriptors");
        let lens = if packed { PackedDriverLayout::area_lens(size) } else { SplitDriverLayout::area_lens(size) };
        let [descriptors, driver, device] = lens.map(|len| memory.take(len));
        [&descriptors, &driver, &device].iter().for_each(|area| area.fill(0));
        let mut ring = Self {
            areas: DriverRingAreas { descriptors, driver, device, size, event_idx: features & feature::EVENT_IDX != 0 },
            layout: if packed {
                DriverLayout::Packed(PackedDriverLayout::default())
            } else {
                DriverLayout::Split(SplitDriverLayout::default())
            },
            chains: vec![OfferedChain::default(); size.into()],
            links: (1..=size).map(|next| next % size).collect(),
            first_free: 0,
            last_free: size - 1,
            free: size,
            order: (features & feature::IN_ORDER != 0).then(|| VecDeque::with_capacity(size.into())),
            batch_end: None,
            unpublished: 0,
            doorbell: Box::new(|| {}),
        };
        ring.disable_interrupts();
        ring
    }

    /// Sets how the transport kicks the device.
    pub fn set_doorbell(&mut self, doorbell: impl FnMut() + Send + 'static) {
        self.doorbell = Box::new(doorbell);
    }

    /// How many descriptors it has.
    pub fn size(&self) -> u16 {
        self.areas.size
    }

    /// How many descriptors are free.
    pub fn free(&self) -> u16 {
        self.free
    }

    /// Whether the layout is packed.
    pub fn is_packed(&self) -> bool {
        matches!(self.layout, DriverLayout::Packed(_))
    }

    /// The descriptor table or ring.
    pub fn descriptor_area(&self) -> &DriverBytes {
        &self.areas.descriptors
    }

    /// The available ring, or the driver's event suppression.
    pub fn driver_area(&self) -> &DriverBytes {
        &self.areas.driver
    }

    /// The used ring, or the device's event suppression.
    pub fn device_area(&self) -> &DriverBytes {
        &self.areas.device
    }

    /// Links `chain` and queues it for [`DriverRing::publish`]. Panics unless the ring has room.
    #[inline]
    pub fn add(&mut self, chain: &[DriverDescriptor], token: u32) {
        assert!((1..=self.free.into()).contains(&chain.len()), "the ring has no room for the chain");
        let head = self.first_free;
        let mut last_id = head;
        for (index, descriptor) in chain.iter().enumerate() {
            last_id = self.first_free;
            self.first_free = self.links[usize::from(last_id)];
            let descriptor = descriptor.linked(index + 1 < chain.len());
            match &mut self.layout {
                DriverLayout::Split(_) => {
                    descriptor.write_split(&self.areas.descriptors, last_id.into(), self.first_free)
                }
                DriverLayout::Packed(packed) => packed.append(&self.areas, descriptor, head),
            }
        }
        let descriptors = chain.len() as u16;
        self.unpublished += match &mut self.layout {
            DriverLayout::Split(split) => {
                split.append(&self.areas, head);
                1
            }
            DriverLayout::Packed(_) => descriptors,
        };
        self.free -= descriptors;
        self.chains[usize::from(head)] = OfferedChain { token, descriptors, last_id };
        if let Some(order) = &mut self.order {
            order.push_back(head);
        }
    }

    /// Writes `chain` as an indirect table at `offset` in `tables`. Returns the descriptor to add.
    pub fn write_table(&self, tables: &DriverBytes, offset: usize, chain: &[DriverDescriptor]) -> DriverDescriptor {
        let first = offset / DriverDescriptor::SIZE;
        for (index, descriptor) in chain.iter().enumerate() {
            if self.is_packed() {
                descriptor.write_packed(tables, first + index, 0);
            } else {
                // After the head, the chain runs backwards, so a device has to follow the links.
                let slot = |index| (chain.len() - index) % chain.len();
                descriptor.linked(index + 1 < chain.len()).write_split(
                    tables,
                    first + slot(index),
                    slot(index + 1) as u16,
                );
            }
        }
        let len = (chain.len() * DriverDescriptor::SIZE) as u32;
        DriverDescriptor { address: tables.guest_address() + offset as u64, len, flags: DriverDescriptor::INDIRECT }
    }

    /// Shows the device what has been added, and kicks it if it asks for that.
    #[inline]
    pub fn publish(&mut self) {
        let added = std::mem::take(&mut self.unpublished);
        if added == 0 {
            return;
        }
        // Descriptors and frames come before the store that shows them. Pairs with the device's
        // acquiring load of that index or those flags.
        fence(Ordering::Release);
        either!(&mut self.layout, it => it.publish(&self.areas));
        // Pairs with the device's fence between enabling kicks and looking at the ring again.
        fence(Ordering::SeqCst);
        if either!(&self.layout, it => it.wants_kick(&self.areas, added)) {
            self.kick();
        }
    }

    /// Kicks the device, whether it asks for that or not.
    pub fn kick(&mut self) {
        (self.doorbell)();
    }

    /// Takes the next used chain. It is an error if the device uses one that it does not hold.
    #[inline]
    pub fn pop(&mut self) -> io::Result<Option<UsedChain>> {
        let entry = self.batch_end.take().or_else(|| either!(&mut self.layout, it => it.peek(&self.areas)));
        let Some(entry) = entry else { return Ok(None) };
        if self.chains.get(entry.id as usize).is_none_or(|chain| chain.descriptors == 0) {
            return Err(violation(format!("the device used buffer {}, which it did not hold", entry.id)));
        }
        let id = self.order.as_mut().and_then(VecDeque::pop_front).unwrap_or(entry.id as u16);
        let mut len = entry.len;
        if u32::from(id) != entry.id {
            // A device skips the entries of buffers whose length says nothing: those it only read.
            (self.batch_end, len) = (Some(entry), 0);
        }
        let chain = std::mem::take(&mut self.chains[usize::from(id)]);
        match &mut self.layout {
            DriverLayout::Split(split) => split.advance(),
            DriverLayout::Packed(packed) => packed.advance(&self.areas, chain.descriptors),
        }
        if self.free == 0 {
            self.first_free = id;
        } else {
            self.links[usize::from(self.last_free)] = id;
        }
        self.last_free = chain.last_id;
        self.free += chain.descriptors;
        Ok(Some(UsedChain { token: chain.token, len }))
    }

    /// Whether a used chain is waiting.
    pub fn has_used(&mut self) -> bool {
        self.batch_end.is_some() || either!(&mut self.layout, it => it.peek(&self.areas)).is_some()
    }

    /// Asks for an interrupt at the next used chain. Returns false if one is waiting already.
    pub fn enable_interrupts(&mut self) -> bool {
        self.interrupt_after(0);
        !self.has_used()
    }

    /// Asks for an interrupt once `skip` chains of one descriptor, and one more, have been used.
    /// Without `EVENT_IDX`, every chain interrupts.
    pub fn interrupt_after(&mut self, skip: u16) {
        either!(&self.layout, it => it.interrupt_after(&self.areas, skip));
        // Pairs with the device's fence between publishing used entries and reading this request.
        fence(Ordering::SeqCst);
    }

    /// Asks for no interrupts.
    pub fn disable_interrupts(&mut self) {
        either!(&self.layout, it => it.disable_interrupts(&self.areas));
    }

    /// The base that a front end can work out from memory alone. A packed ring has none.
    pub fn base_in_memory(&self) -> Option<u32> {
        (!self.is_packed()).then(|| SplitDriverLayout::used_index(&self.areas).into())
    }

    /// The base of a ring that was never used, as QEMU sends it.
    pub fn fresh_base(&self) -> u32 {
        if self.is_packed() { 0x8000_8000 } else { 0 }
    }
}
