//! One frame of a batch.

use super::batch::{Batch, FrameSlot, HEAD};
use super::offload::Offload;
use super::{ScatterWriter, SharedBytes, SharedBytesMut};
use crate::packet::ethernet::FrameStart;

/// One frame of a batch. Its first bytes come from a snapshot, because the sender can rewrite its
/// buffer at any moment: what was checked is what is delivered.
#[derive(Clone, Copy)]
pub struct Frame<'a> {
    pub(super) slot: &'a FrameSlot<'a>,
    pub(super) batch: &'a Batch<'a>,
}

impl<'a> Frame<'a> {
    #[inline(always)]
    pub fn len(self) -> usize {
        self.slot.len as usize
    }

    pub fn is_empty(self) -> bool {
        self.slot.len == 0
    }

    #[inline(always)]
    pub fn offload(self) -> &'a Offload {
        &self.slot.offload
    }

    /// The snapshot of the first 64 bytes, or of all of a shorter frame.
    #[inline(always)]
    pub fn head(self) -> &'a [u8] {
        &self.slot.head[..self.len().min(HEAD)]
    }

    #[inline(always)]
    pub fn start(self) -> FrameStart {
        FrameStart(u128::from_le_bytes(self.slot.head.as_chunks().0[0]))
    }

    /// Where the whole frame lies in the sender's memory, its first bytes included.
    #[inline]
    pub fn origin(self) -> impl Iterator<Item = SharedBytes<'a>> + Clone {
        let (start, end) = self.slot.more;
        std::iter::once(self.slot.first).chain(self.batch.pieces[start as usize..end as usize].iter().copied())
    }

    /// The frame's bytes in order: the snapshot, then the rest where it lies.
    pub fn pieces(self) -> impl Iterator<Item = SharedBytes<'a>> + Clone {
        let mut skip = self.head().len();
        let rest = self.origin().filter_map(move |piece| {
            let (skipped, kept) = piece.split_at(skip);
            skip -= skipped.len();
            (!kept.is_empty()).then_some(kept)
        });
        std::iter::once(SharedBytes::from(self.head())).chain(rest)
    }

    /// Copies as much of the frame as fits into one buffer.
    #[inline(always)]
    pub fn write_to(self, buffer: SharedBytesMut<'_>) {
        let Some(head) = buffer.part(0, HEAD).filter(|_| self.len() >= HEAD) else {
            buffer.fill(self.head().into());
            return;
        };
        head.fill(SharedBytes::from(&self.slot.head[..]));
        if self.len() == HEAD {
            return;
        }
        match self.slot.first.len() == self.len() {
            true => _ = buffer.split_at(HEAD).1.fill(self.slot.first.split_at(HEAD).1),
            false => self.gather_to(buffer),
        }
    }

    #[inline(never)]
    fn gather_to(self, buffer: SharedBytesMut<'_>) {
        self.scatter(&mut ScatterWriter::new(&[buffer]));
    }

    /// Copies as much of the frame as fits into a chain of buffers.
    #[inline(never)]
    pub fn scatter(self, into: &mut ScatterWriter<'_, '_>) {
        self.pieces().for_each(|piece| into.write(piece));
    }

    /// A private copy of the whole frame. Not for the data path.
    pub fn to_vec(self) -> Vec<u8> {
        let mut bytes = vec![0; self.len()];
        self.write_to(bytes.as_mut_slice().into());
        bytes
    }
}
