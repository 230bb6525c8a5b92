//! A strategy's second question: how do bytes move?

use vuswitch_core::offload::Offload;
use vuswitch_core::{Frame, ScatterWriter, SharedBytesMut, StreamingStores};
use vuswitch_virtqueue::Backing;

use crate::hook::SourceHook;
use crate::queue::QueueSetup;

pub(super) const HEADER_LEN: usize = Offload::LEN + 2;

/// How frames get into a guest's buffers: copied, or swapped.
pub trait ByteMover: Send + 'static {
    /// Whether the kernel may write frames to the guest's buffers in place of `fill`.
    const ALLOWS_DIRECT_RECEIVE: bool = false;

    /// Puts each frame, behind its header, in its destination.
    fn fill<'a>(&mut self, placements: impl Iterator<Item = Placement<'a>>);

    /// Called before each queue starts, and so before the mover is cloned for it.
    fn prepare<'a>(&mut self, _queue: &QueueSetup, _memory: impl Iterator<Item = Backing<'a>>) {}

    /// Called on a receive queue's own mover, before a worker gets it.
    fn start(&mut self) {}

    /// What the mover adds to a transmit queue of the same guest, which is about to start.
    fn source_hook(&self) -> Option<Box<dyn SourceHook>> {
        None
    }
}

/// A frame, and the part of the guest's buffers that it goes to.
#[derive(Clone, Copy)]
pub struct Placement<'a> {
    pub frame: Frame<'a>,
    /// Together exactly as long as header and frame.
    pub destinations: &'a [SharedBytesMut<'a>],
    pub header_len: usize,
    pub(super) buffers: u16,
    /// For destinations that are in no cache.
    pub(super) streaming: Option<&'a StreamingStores>,
}

impl Placement<'_> {
    /// The virtio header; legacy drivers get only the first `header_len` bytes.
    pub fn header(&self) -> [u8; HEADER_LEN] {
        let (start, end) = self.header_words();
        std::array::from_fn(|index| if index < start.len() { start[index] } else { end[index - start.len()] })
    }

    #[inline(always)]
    fn header_words(&self) -> ([u8; 8], [u8; 4]) {
        let (fields, checksum_offset) = self.frame.offload().to_words();
        (fields.to_le_bytes(), (u32::from(checksum_offset) | u32::from(self.buffers) << 16).to_le_bytes())
    }

    /// Copies header and frame.
    #[inline(always)]
    pub fn copy(self) {
        match self.destinations {
            [destination]
                if self.streaming.is_none() && self.header_len == HEADER_LEN && destination.len() >= HEADER_LEN =>
            {
                let (start, end) = self.header_words();
                destination.update(start);
                destination.split_at(start.len()).1.update(end);
                self.frame.write_to(destination.split_at(HEADER_LEN).1);
            }
            destinations => scatter(self.frame, destinations, self.header_len, self.buffers, self.streaming),
        }
    }
}

/// It takes a placement's parts, which fit in registers. A whole one would be stored for each frame.
#[inline(never)]
fn scatter(
    frame: Frame<'_>,
    destinations: &[SharedBytesMut<'_>],
    header_len: usize,
    buffers: u16,
    streaming: Option<&StreamingStores>,
) {
    let mut into = ScatterWriter::new(destinations);
    into.write(Placement { frame, destinations, header_len, buffers, streaming }.header()[..header_len].into());
    match streaming {
        Some(stores) => {
            into.write(frame.snapshot().into());
            for piece in frame.beyond_snapshot() {
                into.place(piece, |piece, buffer| stores.fill(buffer, piece));
            }
        }
        None => frame.scatter(&mut into),
    }
}
