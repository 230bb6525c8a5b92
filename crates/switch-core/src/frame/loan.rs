//! Frames whose memory a sink may take from their source, instead of copying it.

use std::any::Any;

use super::{Batch, Frame, MAX_FRAME, SharedBytes, Slot};
use crate::Routes;
use crate::offload::Offload;

#[derive(Clone, Copy)]
pub(super) struct Loan<'m> {
    lender: &'m (dyn Any + Sync),
    /// The frames that more than one port gets.
    shared: u64,
}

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
                (slot.offload, slot.header) = (header(slot.header), SharedBytes::EMPTY);
            }
            let start = self.spans.len();
            place(slot.first, &mut self.spans);
            (slot.more.0..slot.more.1).for_each(|index| place(self.spans[index as usize], &mut self.spans));
            if let Some(&first) = self.spans.get(start) {
                (slot.first, slot.more) = (first, (start as u32 + 1, self.spans.len() as u32));
            }
        }
    }

    /// Offers the frames' memory to sinks that know what `lender` is. Once such a sink has delivered a
    /// frame, nothing but its snapshot may be read.
    pub fn lend(&mut self, lender: &'m (dyn Any + Sync)) {
        self.loan = Some(Loan { lender, shared: u64::MAX });
    }

    /// Until this is called, every frame of a loan counts as shared.
    #[inline]
    pub(crate) fn note_routes(&mut self, routes: &Routes) {
        if let Some(loan) = &mut self.loan {
            loan.shared = routes.iter().fold((0, 0), |(seen, twice), (_, set)| (seen | set, twice | seen & set)).1;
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
        let index = (std::ptr::from_ref(self.slot).addr() - self.batch.slots.as_ptr().addr()) / size_of::<Slot<'_>>();
        self.batch.loan.is_some_and(|loan| loan.shared & 1 << index == 0)
    }
}
