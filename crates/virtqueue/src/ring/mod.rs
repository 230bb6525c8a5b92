//! The two ring layouts, behind one trait. Buffers are always used in the order in which they came.

#[cfg(all(test, loom))]
mod loom;
mod packed;
mod split;
#[cfg_attr(all(test, loom), path = "loom_words.rs")]
mod words;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::{GuestMemory, RingError};
pub use packed::PackedRing;
pub use split::SplitRing;

const _: () = assert!(cfg!(target_endian = "little"), "rings are read in the machine's byte order");

pub const MAX_RING_SIZE: u32 = 32768;
pub(crate) const DESCRIPTOR_LEN: u64 = 16;

pub(crate) const NEXT: u16 = 1;
pub const WRITE: u16 = 2;
pub(crate) const INDIRECT: u16 = 4;

bitflags::bitflags! {
    /// The feature bits that shape a ring (6).
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct RingFeatures: u64 {
        const EVENT_IDX = 1 << 29;
        const RING_PACKED = 1 << 34;
    }
}

/// Where a ring lies, in guest-physical addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RingLayout {
    pub size: u32,
    pub descriptors: u64,
    /// The available ring, or a packed ring's driver events.
    pub driver: u64,
    /// The used ring, or a packed ring's device events.
    pub device: u64,
}

impl RingLayout {
    /// The addresses of the descriptors, the driver's area and the device's area.
    pub fn areas(&self, features: RingFeatures) -> [Range<u64>; 3] {
        let size = u64::from(self.size);
        let event = if features.contains(RingFeatures::EVENT_IDX) { 2 } else { 0 };
        let (driver, device) = if features.contains(RingFeatures::RING_PACKED) {
            (4, 4)
        } else {
            (4 + 2 * size + event, 4 + 8 * size + event)
        };
        [(self.descriptors, DESCRIPTOR_LEN * size), (self.driver, driver), (self.device, device)]
            .map(|(start, len)| start..start.saturating_add(len))
    }

    /// Checks that no two areas of these rings share a byte.
    pub fn check_apart(rings: impl Iterator<Item = Self>, features: RingFeatures) -> Result<(), RingError> {
        let mut areas: Vec<_> = rings.flat_map(|ring| ring.areas(features)).collect();
        areas.sort_by_key(|area| area.start);
        let overlap = areas.windows(2).find(|pair| pair[0].end > pair[1].start);
        overlap.map_or(Ok(()), |pair| Err(RingError::RingsOverlap(pair[1].start)))
    }
}

/// Where in a ring to start. A packed ring's position has its wrap counter in bit 15.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RingBase {
    /// By the front end, whose word is stale if the back end before us crashed.
    Claimed(u16),
    /// Because we stopped there ourselves.
    Known(u16),
}

impl RingBase {
    pub fn position(self) -> u16 {
        let (Self::Claimed(position) | Self::Known(position)) = self;
        position
    }
}

/// Our copy of a descriptor.
#[derive(Clone, Copy)]
pub struct Descriptor {
    pub address: u64,
    pub len: u32,
    pub flags: u16,
    /// The next descriptor in a split ring; the buffer's id in a packed one.
    pub link: u16,
}

/// A buffer, as the ring needs it back.
#[derive(Clone, Copy)]
pub struct DescriptorChain {
    pub id: u16,
    /// How many of the ring's own descriptors it takes.
    pub slots: u16,
}

/// A buffer that we are finished with. It is one word, because every frame writes and reads two.
#[derive(Clone, Copy, Default)]
pub struct UsedElement(u64);

impl UsedElement {
    /// `is_partial`: the frame goes on in the next buffer, so the driver must not see this one before that.
    #[inline(always)]
    pub fn new(chain: DescriptorChain, written: usize, is_partial: bool) -> Self {
        let extent = u64::from(chain.slots - 1) | u64::from(is_partial) << 15;
        Self(u64::from(written as u32) | u64::from(chain.id) << 32 | extent << 48)
    }

    #[inline(always)]
    fn written(self) -> u32 {
        self.0 as u32
    }

    #[inline(always)]
    fn id(self) -> u16 {
        (self.0 >> 32) as u16
    }

    #[inline(always)]
    fn slots(self) -> u16 {
        (self.0 >> 48) as u16 % (1 << 15) + 1
    }

    #[inline(always)]
    fn is_partial(self) -> bool {
        self.0 >> 63 != 0
    }
}

pub trait DeviceRing: Sized + Send + 'static {
    /// Whether indirect tables are read from start to end, with their flags ignored.
    const IS_PACKED: bool;

    fn open(
        memory: &Arc<GuestMemory>,
        layout: RingLayout,
        features: RingFeatures,
        base: RingBase,
    ) -> Result<Self, RingError>;

    fn size(&self) -> u16;

    fn decode(address: u64, rest: u64) -> Descriptor;

    /// The position of the next buffer.
    fn cursor(&self) -> u16;

    /// Puts back the buffers that were popped since the cursor was there.
    fn rewind(&mut self, cursor: u16);

    /// The next buffer and its first descriptor.
    fn pop(&mut self) -> Result<Option<(DescriptorChain, Descriptor)>, RingError>;

    /// Finds out what the driver has offered, unless `wanted` buffers are known of already.
    fn look_for(&mut self, wanted: usize) -> Result<(), RingError>;

    /// How many buffers there may be from the cursor on, as far as is known.
    fn known(&self) -> usize;

    /// For a number below `known`: that buffer's id and first descriptor, taking each before it to have no other.
    /// `None`: it is bad, or not there.
    fn peek(&self) -> impl Fn(usize) -> Option<(u16, Descriptor)>;

    /// Moves the cursor past buffers of one descriptor each.
    fn skip(&mut self, count: u16);

    /// The descriptor after `last`, which has the `NEXT` flag.
    fn follow(&mut self, chain: &mut DescriptorChain, last: Descriptor) -> Result<Descriptor, RingError>;

    /// Asks early for the cache lines that `publish` and `wants_interrupt` share with the driver.
    fn prepare_to_publish(&self) {}

    /// Hands buffers back to the driver.
    fn publish(&mut self, used: &[UsedElement]);

    /// The position after the last buffer that was handed back.
    fn position(&self) -> u16;

    /// Whether the driver has offered a buffer at `cursor`.
    fn has_buffer_at(&self, cursor: u16) -> bool;

    /// Asks for a kick when the driver offers a buffer at this cursor, or for none.
    fn request_kick(&mut self, at: Option<u16>);

    /// Whether the driver wants an interrupt for what was published since the last call.
    /// The caller has issued a full fence since then.
    fn wants_interrupt(&mut self) -> bool;

    /// Asks for a kick at `cursor`. `false`: the buffer is there already.
    fn arm(&mut self, cursor: u16) -> bool {
        self.request_kick(Some(cursor));
        // Orders our request before our look. Pairs with the driver's fence between offering a buffer and
        // reading the request: at least one of us sees what the other wrote.
        words::fence(Ordering::SeqCst);
        let is_there = self.has_buffer_at(cursor);
        if is_there {
            self.request_kick(None);
        }
        !is_there
    }
}

/// Whether moving from `old` to `new` passed the position at which the other side wants to hear (2.7.7).
#[inline]
fn passed(event: u16, old: u16, new: u16) -> bool {
    new.wrapping_sub(event).wrapping_sub(1) < new.wrapping_sub(old)
}
