//! The guest's side of a lane's rings. It makes no system call: where one is due, it tells its caller.

use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

use crate::lane::{
    DoorbellWishes, GuestFlags, LaneHeader, RECEIVE_RING, RING_LEN, ReceiveState, SEND_RING, SwitchFlags, spans,
};

/// At most one thread sends at a time, and one receives.
#[derive(Clone, Copy)]
pub struct LaneRings(NonNull<u8>);

// SAFETY: it is only an address, and the header's words order every access to the rings.
unsafe impl Send for LaneRings {}
// SAFETY: as above.
unsafe impl Sync for LaneRings {}

impl LaneRings {
    /// # Safety
    /// A whole lane must stay mapped at this page for as long as the result is used.
    pub unsafe fn new(start: NonNull<u8>) -> Self {
        Self(start)
    }

    #[inline]
    pub fn header(&self) -> &LaneHeader {
        // SAFETY: the lane starts with its header, which is all atomics.
        unsafe { self.0.cast().as_ref() }
    }

    #[inline]
    pub fn switch_flags(&self) -> SwitchFlags {
        SwitchFlags::from_bits_retain(self.header().switch_flags.load(Acquire))
    }

    #[inline]
    pub fn guest_flags(&self) -> GuestFlags {
        GuestFlags::from_bits_retain(self.header().guest_flags.load(Relaxed))
    }

    #[inline]
    pub fn set_guest_flag(&self, flag: GuestFlags, is_on: bool) {
        match is_on {
            _ if self.guest_flags().contains(flag) == is_on => 0,
            true => self.header().guest_flags.fetch_or(flag.bits(), SeqCst),
            false => self.header().guest_flags.fetch_and(!flag.bits(), SeqCst),
        };
    }

    #[inline]
    pub fn state(&self) -> ReceiveState {
        ReceiveState::from_bits_retain(self.header().receive_state.load(SeqCst))
    }

    /// Returns the former state, as an error if `change` has declined.
    #[inline]
    pub fn change_state(
        &self,
        change: impl Fn(ReceiveState) -> Option<ReceiveState>,
    ) -> Result<ReceiveState, ReceiveState> {
        let change = |bits| change(ReceiveState::from_bits_retain(bits)).map(|state| state.bits());
        let former = self.header().receive_state.fetch_update(SeqCst, SeqCst, change);
        former.map(ReceiveState::from_bits_retain).map_err(ReceiveState::from_bits_retain)
    }

    /// How many bytes may be sent now.
    #[inline]
    pub fn room(&self) -> usize {
        let header = self.header();
        // Acquire: pairs with the switch's store after it has read those bytes.
        let used = header.send_produced.load(Relaxed).wrapping_sub(header.send_consumed.load(Acquire));
        RING_LEN.saturating_sub(used as usize)
    }

    /// Copies bytes to `offset` behind what has been sent. They must fit in the `room`.
    #[inline]
    pub fn put(&self, offset: usize, mut bytes: &[u8]) {
        let position = self.header().send_produced.load(Relaxed).wrapping_add(offset as u32);
        for (at, len) in spans(SEND_RING, position, bytes.len().min(RING_LEN)) {
            // SAFETY: a span lies within its ring, and the two are no longer than `bytes`.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.0.add(at).as_ptr(), len) };
            bytes = &bytes[len..];
        }
    }

    /// Sends what was `put`. Says whether a doorbell is due.
    #[inline]
    #[must_use]
    pub fn produce(&self, len: usize) -> bool {
        // Pairs with the switch's fence between setting its wishes and looking again.
        self.header().send_produced.fetch_add(len as u32, SeqCst);
        self.grant(DoorbellWishes::ON_SEND)
    }

    /// How many bytes the switch has produced that were not read, on the ring or on the stream.
    #[inline]
    pub fn unread(&self) -> usize {
        let position = self.state().position();
        (self.header().receive_produced.load(SeqCst).wrapping_sub(position) as usize).min(RING_LEN)
    }

    /// Copies bytes from `offset` among the `unread` ones.
    #[inline]
    pub fn get(&self, offset: usize, mut into: &mut [u8]) {
        let position = self.state().position().wrapping_add(offset as u32);
        for (at, len) in spans(RECEIVE_RING, position, into.len().min(RING_LEN)) {
            // SAFETY: a span lies within its ring, and the two are no longer than `into`.
            unsafe { ptr::copy_nonoverlapping(self.0.add(at).as_ptr(), into.as_mut_ptr(), len) };
            into = &mut into[len..];
        }
    }

    /// Frees bytes of the receive ring. Says whether a doorbell is due.
    #[inline]
    #[must_use]
    pub fn consume(&self, len: usize) -> bool {
        let _ = self.change_state(|state| Some(state.advanced(len)));
        match self.unread() {
            0 => self.grant(DoorbellWishes::ON_ROOM | DoorbellWishes::ON_EMPTY),
            unread => unread <= RING_LEN / 2 && self.grant(DoorbellWishes::ON_ROOM),
        }
    }

    /// Clears these wishes, and says whether the switch had any of them.
    #[inline]
    #[must_use]
    pub fn grant(&self, wishes: DoorbellWishes) -> bool {
        let word = &self.header().wishes;
        word.load(SeqCst) & wishes.bits() != 0 && word.fetch_and(!wishes.bits(), SeqCst) & wishes.bits() != 0
    }
}
