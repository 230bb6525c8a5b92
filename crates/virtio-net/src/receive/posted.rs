//! Lends a guest's receive buffers out, for a frame whose length is not known yet.

use arrayvec::ArrayVec;
use vuswitch_core::{Fault, PostedBuffers, ScatterWriter, SharedBytesMut, WrittenFrame};
use vuswitch_virtqueue::{ChainWalk, DeviceRing, RingError, UsedElement, WRITE};

use super::mover::HEADER_LEN;
use super::{ByteMover, ReceiveQueue};
use crate::Features;
use crate::queue::Virtqueue;

/// The most pieces that one frame is read into. A system call takes 1,024.
const MOST_ROOMS: usize = 256;

impl<R: DeviceRing, M: ByteMover> PostedBuffers for ReceiveQueue<R, M> {
    fn lend(
        &mut self,
        wanted: usize,
        fill: &mut dyn FnMut(&[SharedBytesMut<'_>]) -> Option<WrittenFrame>,
    ) -> Result<usize, Fault> {
        let Self { queue: Virtqueue { ring, setup, used, recent_region, .. }, header_len, lent, starved, .. } = self;
        let (features, header_len, mut end) = (setup.features, *header_len, ring.cursor());
        let mut memory = setup.memory.translator(*recent_region);
        let (allows_indirect, wanted) = (features.contains(Features::INDIRECT_DESC), header_len + wanted);
        let mut walk = ChainWalk { memory: &mut memory, allows_indirect, direction: WRITE, wanted, descriptors: 0 };
        let mut rooms = Rooms { header_left: header_len, header: Default::default(), frame: Default::default() };
        lent.clear();
        let mut collect = || -> Result<(), RingError> {
            let mut slots = 0;
            while let Some((mut chain, first)) = ring.pop()? {
                let before = walk.wanted;
                walk.buffer(ring, &mut chain, first, |_, room| rooms.add(room))?;
                lent.push((chain, before - walk.wanted, ring.cursor()));
                slots += u32::from(chain.slots);
                let may_merge = features.contains(Features::MRG_RXBUF) && slots < ring.size().into();
                if walk.wanted == 0 || !may_merge || walk.descriptors >= MOST_ROOMS {
                    break;
                }
            }
            Ok(())
        };
        let outcome = collect();

        if outcome.is_ok()
            && !rooms.frame.is_empty()
            && let Some((offload, len)) = fill(&rooms.frame)
        {
            let (mut left, mut count) = (header_len + len, 0u16);
            for &(chain, capacity, cursor) in &*lent {
                let written = capacity.min(left);
                (left, count, end) = (left - written, count + 1, cursor);
                used.push(UsedElement::new(chain, written, left > 0));
                if left == 0 {
                    break;
                }
            }
            let (fields, checksum_offset) = offload.to_words();
            let header = u128::from(fields) | u128::from(checksum_offset) << 64 | u128::from(count) << 80;
            ScatterWriter::new(&rooms.header).write(header.to_le_bytes()[..header_len].into());
            *starved = None;
        }
        ring.rewind(end);
        let descriptors = walk.descriptors;
        *recent_region = memory.recent;
        setup.verdict(outcome).map(|()| descriptors)
    }

    fn publish(&mut self) {
        self.queue.publish();
    }
}

/// The pieces of some buffers, split where the virtio header ends.
struct Rooms<'m> {
    header_left: usize,
    header: ArrayVec<SharedBytesMut<'m>, HEADER_LEN>,
    /// Pieces beyond its capacity stay unused.
    frame: ArrayVec<SharedBytesMut<'m>, MOST_ROOMS>,
}

impl<'m> Rooms<'m> {
    fn add(&mut self, room: SharedBytesMut<'m>) {
        let (header, frame) = room.split_at(self.header_left);
        self.header_left -= header.len();
        self.header.extend((!header.is_empty()).then_some(header));
        self.frame.extend((!frame.is_empty() && !self.frame.is_full()).then_some(frame));
    }
}
