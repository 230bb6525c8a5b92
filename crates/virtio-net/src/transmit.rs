//! A guest's transmit queue, as a source (5.1.6.2).

use std::os::fd::OwnedFd;
use std::sync::Arc;

use vuswitch_core::offload::{Offload, Offloads};
use vuswitch_core::{
    Batch, Fault, Interrupts, MAX_FRAME, Notifications, ScatterWriter, SharedBytes, SharedBytesMut, Source,
};
use vuswitch_virtqueue::{
    ChainWalk, Descriptor, DescriptorChain, DeviceRing, RingError, Translator, UsedElement, pop_plain,
};

use crate::Features;
use crate::queue::Virtqueue;

pub(crate) struct TransmitQueue<R: DeviceRing> {
    queue: Virtqueue<R>,
    format: TransmitFormat,
    requests: Offloads,
}

#[derive(Clone, Copy)]
struct TransmitFormat {
    header_len: usize,
    /// Without offloads the header is not read, which often saves a cache line.
    has_offloads: bool,
    allows_indirect: bool,
}

impl<R: DeviceRing> TransmitQueue<R> {
    pub fn new(queue: Virtqueue<R>) -> Self {
        let features = queue.setup.features;
        let format = TransmitFormat {
            header_len: features.header_len(),
            has_offloads: features.contains(Features::CSUM),
            allows_indirect: features.contains(Features::INDIRECT_DESC),
        };
        Self { queue, format, requests: features.sent_offloads() }
    }
}

impl<R: DeviceRing> Source for TransmitQueue<R> {
    fn requests(&self) -> Offloads {
        self.requests
    }

    fn take<'m>(&'m mut self, into: &mut Batch<'m>) -> Result<(), Fault> {
        let Virtqueue { ring, setup, used, recent_region, .. } = &mut self.queue;
        let mut memory = setup.memory.translator(*recent_region);
        let outcome = take_frames(ring, &mut memory, self.format, used, into);
        *recent_region = memory.recent;
        if !into.is_empty() {
            ring.prepare_to_publish();
        }
        setup.verdict(outcome)
    }

    fn give_back(&mut self) {
        self.queue.publish();
    }
}

#[inline(always)]
fn take_frames<'m, R: DeviceRing>(
    ring: &mut R,
    memory: &mut Translator<'m>,
    format: TransmitFormat,
    used: &mut Vec<UsedElement>,
    batch: &mut Batch<'m>,
) -> Result<(), RingError> {
    let mut pieces = Vec::new();
    while batch.has_room() {
        match (format.has_offloads, memory.is_tracked()) {
            (true, false) => take_plain::<R, true, false>(ring, memory, format.header_len, used, batch)?,
            (false, false) => take_plain::<R, false, false>(ring, memory, format.header_len, used, batch)?,
            (true, true) => take_plain::<R, true, true>(ring, memory, format.header_len, used, batch)?,
            (false, true) => take_plain::<R, false, true>(ring, memory, format.header_len, used, batch)?,
        }
        if ring.known() == 0 || !batch.has_room() {
            break;
        }
        let Some(first) = ring.pop()? else { break };
        used.push(UsedElement::new(take_chained(ring, memory, format, first, &mut pieces, batch)?, 0, false));
    }
    Ok(())
}

/// Takes the frames that lie in one descriptor each, header and all.
#[inline(never)]
fn take_plain<'m, R: DeviceRing, const HAS_OFFLOADS: bool, const IS_TRACKED: bool>(
    ring: &mut R,
    memory: &mut Translator<'m>,
    header_len: usize,
    used: &mut Vec<UsedElement>,
    batch: &mut Batch<'m>,
) -> Result<(), RingError> {
    let mut filler = batch.filler();
    pop_plain::<R, IS_TRACKED>(ring, memory, 0, filler.frames_left(), used, |buffer| {
        if buffer.len() < header_len || !filler.has_bytes_left() {
            return None;
        }
        let (header, frame) = buffer.as_readable().split_at(header_len);
        filler.push(if HAS_OFFLOADS { header } else { SharedBytes::EMPTY }, frame);
        Some(0)
    })
}

#[inline(never)]
fn take_chained<'m, R: DeviceRing>(
    ring: &mut R,
    memory: &mut Translator<'m>,
    format: TransmitFormat,
    (mut chain, first): (DescriptorChain, Descriptor),
    pieces: &mut Vec<SharedBytes<'m>>,
    batch: &mut Batch<'m>,
) -> Result<DescriptorChain, RingError> {
    let mut header = [0; Offload::LEN];
    let header_bytes = [SharedBytesMut::from(&mut header[..if format.has_offloads { Offload::LEN } else { 0 }])];
    let mut header_copy = ScatterWriter::new(&header_bytes);
    let mut header_left = format.header_len;
    // One byte too many is enough for the core to count the frame as oversize.
    let wanted = format.header_len + MAX_FRAME + 1;
    let mut walk = ChainWalk { memory, allows_indirect: format.allows_indirect, direction: 0, wanted, descriptors: 0 };
    walk.buffer(ring, &mut chain, first, |_, piece| {
        let (of_header, of_frame) = piece.as_readable().split_at(header_left);
        header_copy.write(of_header);
        header_left -= of_header.len();
        pieces.push(of_frame);
    })?;
    batch.push_pieces(Offload::read(header[..].into()), pieces.drain(..));
    batch.charge(walk.descriptors.saturating_sub(1));
    Ok(chain)
}

impl<R: DeviceRing> Notifications for TransmitQueue<R> {
    fn kick(&self) -> Arc<OwnedFd> {
        self.queue.setup.kick.clone()
    }

    fn arm(&mut self) -> bool {
        self.queue.arm(self.queue.ring.cursor())
    }

    fn disarm(&mut self) {
        self.queue.disarm();
    }

    fn notify(&mut self, interrupts: &mut Interrupts) {
        self.queue.notify(interrupts);
    }
}
