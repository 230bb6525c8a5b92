//! A lane: a header page and two byte rings, beside a vsock stream that is the program's descriptor.
//!
//! The stream stays a valid plain one, so a program that bypasses the library gets right bytes. Its state makes `poll`
//! true. Positions count a direction's bytes, and wrap.
//!
//! **Sending.** The stream has one byte of credit. When the ring is full the guest spends it on a *filler*, and the
//! switch returns it once half of the ring is free. Any other byte on the stream retires the ring.
//!
//! **Receiving.** Bytes come on the stream until the library has asked for the ring and has read them all. From then
//! on the stream holds one *token* while the ring has data.
//!
//! Any packet on the stream is a *doorbell*, which makes the switch look at the lane.

use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::{CacheLine, PAGE};

pub const RING_LEN: usize = 256 << 10;
pub const SEND_RING: usize = PAGE;
pub const RECEIVE_RING: usize = PAGE + RING_LEN;
pub const LANE_LEN: usize = PAGE + 2 * RING_LEN;
/// The switch ignores the header's page from here on.
pub const GUEST_AREA: usize = PAGE / 2;

/// A UDP lane holds records: a little-endian word with the length, and then the datagram.
pub const RECORD_PREFIX: usize = 4;
pub const LONGEST_DATAGRAM: usize = 65_507;
/// With this bit, the word is an error's number, and nothing follows.
pub const RECORD_ERROR: u32 = 1 << 31;

#[repr(C)]
pub struct LaneHeader {
    pub send_produced: CacheLine<AtomicU32>,
    pub send_consumed: CacheLine<AtomicU32>,
    pub receive_produced: CacheLine<AtomicU32>,
    /// A [`ReceiveState`]. Both sides change it, by compare-and-swap.
    pub receive_state: CacheLine<AtomicU64>,
    /// The switch sets [`DoorbellWishes`], and the guest clears them as it rings.
    pub wishes: CacheLine<AtomicU32>,
    /// [`GuestFlags`].
    pub guest_flags: CacheLine<AtomicU32>,
    /// How many fillers the guest has sent, or is sending.
    pub fillers: AtomicU32,
    /// [`SwitchFlags`].
    pub switch_flags: AtomicU32,
    /// Why connecting has failed.
    pub error: AtomicU32,
}

const _: () = assert!(size_of::<LaneHeader>() <= GUEST_AREA);

bitflags::bitflags! {
    /// Its low half is the guest's position.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct ReceiveState: u64 {
        const POSITION = u32::MAX as u64;
        /// The guest reads through the library.
        const WANTS_RING = 1 << 32;
        /// The guest is reading the stream, so the ring may not take over.
        const READING_STREAM = 1 << 33;
        /// The switch has changed over to the ring.
        const ON_RING = 1 << 34;
        /// The switch sets it as it sends a token, and the guest clears it when it has taken that.
        const TOKEN = 1 << 35;
        /// The guest reads the ring no more, so the switch sends what is left of it on the stream.
        const PLAIN = 1 << 36;
    }

    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct DoorbellWishes: u32 {
        /// The switch does not poll the lane.
        const ON_SEND = 1 << 0;
        /// When half of the receive ring is free, and when all of it is.
        const ON_ROOM = 1 << 1;
        const ON_EMPTY = 1 << 2;
    }

    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct GuestFlags: u32 {
        /// It spins, so a token may be late.
        const PATIENT = 1 << 0;
        /// It writes to the ring no more.
        const PLAIN = 1 << 1;
        /// The connection is to be reset now, or when it is closed.
        const BROKEN = 1 << 2;
        const RESETS_AT_CLOSE = 1 << 3;
    }

    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct SwitchFlags: u32 {
        const CONNECTED = 1 << 0;
        /// Nothing follows what has been produced. Any other end of the stream is a reset.
        const ENDED = 1 << 1;
        /// The far end takes no more.
        const REFUSING = 1 << 2;
        /// It reads the send ring no more.
        const RETIRED = 1 << 3;
    }
}

impl ReceiveState {
    #[inline]
    pub fn position(self) -> u32 {
        self.bits() as u32
    }

    #[inline]
    pub fn advanced(self, len: usize) -> Self {
        (self - Self::POSITION) | Self::from_bits_retain(self.position().wrapping_add(len as u32).into())
    }
}

/// Where the `len` bytes at a position lie in a ring: two offsets, each with a length.
#[inline]
pub fn spans(ring: usize, position: u32, len: usize) -> [(usize, usize); 2] {
    let offset = position as usize % RING_LEN;
    let first = len.min(RING_LEN - offset);
    [(ring + offset, first), (ring, len - first)]
}
