//! Finds buffers for a group of frames.

use std::ops::Range;

use arrayvec::ArrayVec;
use vuswitch_core::{BATCH, Budget, Delivered, FrameGroup, FrameSet, SharedBytesMut};
use vuswitch_virtqueue::{ChainWalk, DeviceRing, RingError, Translator, UsedElement, WRITE, pop_plain};

use crate::Features;

enum BufferSearch {
    Found { buffers: u16 },
    NeverFits,
    Starved,
}

/// The buffers that one group's frames got.
#[derive(Default)]
pub(super) struct ReservedBuffers<'m> {
    /// The frames that have a place.
    pub set: FrameSet,
    /// For each of them in order: its destination, or an empty one if its place is in `spread`.
    pub whole: ArrayVec<SharedBytesMut<'m>, BATCH>,
    pub spread: ScatteredBuffers<'m>,
}

#[derive(Default)]
pub(super) struct ScatteredBuffers<'m> {
    /// For each of these frames in order: which of `destinations` are its, and how many buffers they make.
    pub places: Vec<(Range<usize>, u16)>,
    pub destinations: Vec<SharedBytesMut<'m>>,
    /// Each destination's guest address, while the guest migrates.
    pub addresses: Vec<u64>,
}

/// The search for buffers, with the parts of a queue that it changes.
pub(super) struct Reserver<'q, R> {
    pub ring: &'q mut R,
    pub used: &'q mut Vec<UsedElement>,
    pub starved: &'q mut Option<(u16, usize)>,
    pub features: Features,
    pub header_len: usize,
    pub is_logging: bool,
}

impl<R: DeviceRing> Reserver<'_, R> {
    #[inline(always)]
    pub fn reserve<'m>(
        &mut self,
        mut rest: FrameGroup<'_>,
        memory: &mut Translator<'m>,
        reservation: &mut ReservedBuffers<'m>,
        done: &mut Delivered,
    ) -> Result<(), RingError> {
        loop {
            if !self.is_logging {
                let before = rest.set();
                let used = self.used.len();
                rest = match memory.is_tracked() {
                    true => self.reserve_plain::<true>(rest, memory, &mut reservation.whole)?,
                    false => self.reserve_plain::<false>(rest, memory, &mut reservation.whole)?,
                };
                reservation.set |= before - rest.set();
                done.descriptors += self.used.len() - used;
            }
            let Some(frame) = rest.first().filter(|_| done.descriptors < Budget::FULL.descriptors) else {
                return Ok(());
            };
            let spread = &mut reservation.spread;
            let start = self.ring.cursor();
            let first_destination = spread.destinations.len();
            let first_used = self.used.len();
            let search = self.search(self.header_len + frame.len(), memory, spread, done);
            if let Ok(BufferSearch::Found { buffers }) = search {
                reservation.whole.push(SharedBytesMut::EMPTY);
                spread.places.reserve(rest.len());
                spread.places.push((first_destination..spread.destinations.len(), buffers));
                reservation.set |= rest.set() - rest.without_first().set();
            } else {
                self.ring.rewind(start);
                self.used.truncate(first_used);
                spread.destinations.truncate(first_destination);
                spread.addresses.truncate(first_destination);
                let BufferSearch::NeverFits = search? else { return Ok(()) };
                done.too_big += 1;
            }
            rest = rest.without_first();
        }
    }

    /// Places the first frames for as long as each fits one descriptor, and returns the others.
    #[inline(never)]
    fn reserve_plain<'m, 'g, const IS_TRACKED: bool>(
        &mut self,
        mut rest: FrameGroup<'g>,
        memory: &mut Translator<'m>,
        whole: &mut ArrayVec<SharedBytesMut<'m>, BATCH>,
    ) -> Result<FrameGroup<'g>, RingError> {
        let header_len = self.header_len;
        pop_plain::<R, IS_TRACKED>(self.ring, memory, WRITE, rest.len(), self.used, |buffer| {
            let destination = buffer.part(0, header_len + rest.first()?.len())?;
            prefetch_buffer(destination, header_len);
            whole.try_push(destination).ok()?;
            rest = rest.without_first();
            Some(destination.len())
        })?;
        Ok(rest)
    }

    /// Collects `needed` bytes from a chain, and from further buffers if they are mergeable.
    #[inline(never)]
    fn search<'m>(
        &mut self,
        needed: usize,
        memory: &mut Translator<'m>,
        spread: &mut ScatteredBuffers<'m>,
        done: &mut Delivered,
    ) -> Result<BufferSearch, RingError> {
        let allows_indirect = self.features.contains(Features::INDIRECT_DESC);
        let mut walk = ChainWalk { memory, allows_indirect, direction: WRITE, wanted: needed, descriptors: 0 };
        let mut buffers = 0;
        let mut slots = 0;
        spread.destinations.reserve(BATCH.saturating_sub(spread.destinations.len()));
        let search = loop {
            let before = walk.wanted;
            let Some((mut chain, first)) = self.ring.pop()? else {
                *self.starved = Some((self.ring.cursor(), needed - before));
                break BufferSearch::Starved;
            };
            walk.buffer(self.ring, &mut chain, first, |address, destination| {
                // Later buffers may get non-temporal stores, which a cached line would slow down.
                if buffers == 0 {
                    destination.prefetch();
                }
                spread.destinations.push(destination);
                spread.addresses.extend(self.is_logging.then_some(address));
            })?;
            self.used.push(UsedElement::new(chain, before - walk.wanted, walk.wanted > 0));
            buffers += 1;
            slots += u32::from(chain.slots);
            if walk.wanted == 0 {
                break BufferSearch::Found { buffers };
            }
            if !self.features.contains(Features::MRG_RXBUF) || slots >= self.ring.size().into() {
                break BufferSearch::NeverFits;
            }
        };
        done.descriptors += walk.descriptors;
        Ok(search)
    }
}

#[inline(always)]
pub(super) fn prefetch_buffer(buffer: SharedBytesMut<'_>, header_len: usize) {
    // The header is only read, if it is right already.
    buffer.as_readable().prefetch();
    buffer.split_at(header_len).1.prefetch();
    // Behind the header, even the shortest frame reaches into a second line.
    if buffer.len() > 64 {
        buffer.split_at(header_len + 63).1.prefetch();
    }
}
