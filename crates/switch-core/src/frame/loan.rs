//! Frames whose memory a sink may take from their source, instead of copying it.

use std::any::Any;

use super::batch::Loan;
use super::offload::Offload;
use super::{Batch, Frame, FrameSet, MAX_FRAME, SharedBytes};

impl<'m> Batch<'m> {
    /// Reads each virtio header with `header`, and replaces each piece of a frame with those that `place`
    /// appends, which must show the same bytes. Call before the snapshot.
    pub fn relocate(
        &mut self,
        mut header: impl FnMut(SharedBytes<'m>) -> Offload,
        mut place: impl FnMut(SharedBytes<'m>, &mut Vec<SharedBytes<'m>>),
    ) {
        let len = self.len();
        self.has_extras = true;
        // An oversize frame is dropped unread, however many pages it spans.
        for slot in self.slots[..len].iter_mut().filter(|slot| slot.len as usize <= MAX_FRAME) {
            if !slot.header.is_empty() {
                slot.offload = header(slot.header);
                slot.header = SharedBytes::EMPTY;
            }
            let start = self.pieces.len();
            place(slot.first, &mut self.pieces);
            (slot.more.0..slot.more.1).for_each(|index| place(self.pieces[index as usize], &mut self.pieces));
            if let Some(&first) = self.pieces.get(start) {
                slot.first = first;
                slot.more = (start as u32 + 1, self.pieces.len() as u32);
            }
        }
    }

    /// Offers the frames' memory to sinks that know what `lender` is. Once such a sink has delivered a
    /// frame, nothing but its snapshot may be read.
    pub fn lend(&mut self, lender: &'m (dyn Any + Sync)) {
        self.loan = Some(Loan { lender, shared: FrameSet::all() });
    }

    /// Names each receiver's frames. Until then, every frame of a loan counts as shared.
    #[inline]
    pub(crate) fn seal(&mut self, deliveries: impl Iterator<Item = FrameSet>) {
        let Some(loan) = &mut self.loan else { return };
        let mut seen = FrameSet::EMPTY;
        loan.shared = FrameSet::EMPTY;
        for frames in deliveries {
            loan.shared |= seen & frames;
            seen |= frames;
        }
    }
}

impl<'a> Frame<'a> {
    /// What its source passed to [`Batch::lend`]. A converted or backlogged frame has none.
    pub fn lender(self) -> Option<&'a dyn Any> {
        self.batch.loan.map(|loan| loan.lender as &dyn Any)
    }

    /// Whether its memory is lent, and no other port needs it.
    pub fn may_be_taken(self) -> bool {
        self.batch.loan.is_some_and(|loan| !loan.shared.contains(FrameSet::of(self.index())))
    }
}
