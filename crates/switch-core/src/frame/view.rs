//! One frame of a batch.

use std::sync::atomic::{Ordering, compiler_fence};

use super::batch::{Batch, FrameSlot, HEAD, LONG_HEAD};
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

    /// Extends the snapshot to the first 256 bytes, and returns it. Every later receiver gets these very bytes.
    pub fn long_head(self) -> &'a [u8] {
        if self.len() > HEAD {
            self.batch.long_heads[self.index()].get_or_init(|| {
                let mut bytes = [0; LONG_HEAD];
                self.write_to(bytes.as_mut_slice().into());
                // Stops the compiler from reading the sender's memory again in place of the copy.
                compiler_fence(Ordering::SeqCst);
                bytes
            });
            self.batch.has_long_heads.set(true);
        }
        self.snapshot()
    }

    /// All of the frame that is private: its head, or its long head if that has been asked for.
    #[inline]
    pub fn snapshot(self) -> &'a [u8] {
        match self.batch.has_long_heads.get().then(|| self.batch.long_heads[self.index()].get()) {
            Some(Some(long_head)) => &long_head[..self.len().min(LONG_HEAD)],
            _ => self.head(),
        }
    }

    /// Its place in its batch.
    #[inline]
    pub(super) fn index(self) -> usize {
        (std::ptr::from_ref(self.slot).addr() - self.batch.slots.as_ptr().addr()) / size_of::<FrameSlot<'_>>()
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

    /// The frame's bytes in order: the head, any more of the snapshot, and then the rest where it lies.
    pub fn pieces(self) -> impl Iterator<Item = SharedBytes<'a>> + Clone {
        let (head, extension) = self.snapshot().split_at(self.head().len());
        let private = [head, extension].map(SharedBytes::from).into_iter().take(1 + usize::from(!extension.is_empty()));
        private.chain(self.beyond_snapshot())
    }

    /// The pieces that follow the snapshot.
    #[inline(always)]
    pub fn beyond_snapshot(self) -> impl Iterator<Item = SharedBytes<'a>> + Clone {
        let mut skip = self.snapshot().len();
        self.origin().filter_map(move |piece| {
            let (skipped, kept) = piece.split_at(skip);
            skip -= skipped.len();
            (!kept.is_empty()).then_some(kept)
        })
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
        match self.slot.first.len() == self.len() && !self.batch.has_long_heads.get() {
            true => _ = buffer.split_at(HEAD).1.fill(self.slot.first.split_at(HEAD).1),
            false => self.gather_to(buffer),
        }
    }

    #[inline(never)]
    fn gather_to(self, buffer: SharedBytesMut<'_>) {
        if self.slot.first.len() != self.len() {
            return self.scatter(&mut ScatterWriter::new(&[buffer]));
        }
        let private = buffer.fill(self.snapshot().into());
        buffer.split_at(private).1.fill(self.slot.first.split_at(private).1);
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{BatchStore, Budget};

    #[test]
    fn what_a_sender_rewrites_within_the_snapshot_never_arrives() {
        let mut store = BatchStore::default();
        for len in [14, 64, 65, 255, 256, 257, 1514] {
            for (cut, is_long) in [len, 100, 10].into_iter().flat_map(|cut| [(cut, true), (cut, false)]) {
                let mut memory = vec![1; len];
                let shared = SharedBytesMut::from(&mut memory[..]);
                let batch = store.open(Budget::FULL);
                batch.push_pieces(Offload::NONE, <[_; 2]>::from(shared.as_readable().split_at(cut)));
                let frame = batch.snapshot().first().unwrap();
                let private = if is_long { frame.long_head() } else { frame.head() };
                assert_eq!(private.len(), len.min(if is_long { LONG_HEAD } else { HEAD }));
                shared.fill(vec![2; len][..].into());

                let expected = [vec![1; private.len()], vec![2; len - private.len()]].concat();
                let mut scattered = vec![0; len];
                frame.scatter(&mut ScatterWriter::new(&[scattered.as_mut_slice().into()]));
                assert_eq!(scattered, expected);
                assert_eq!(frame.to_vec(), expected);
                assert_eq!(frame.snapshot(), private);
                assert_eq!(frame.pieces().next().unwrap().len(), frame.head().len());
            }
        }
    }
}
