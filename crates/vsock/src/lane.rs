//! The switch's side of a lane. It keeps its own positions, reads each of the guest's once, and checks it.

use std::sync::atomic::Ordering::{Release, SeqCst};

use serde::{Deserialize, Serialize};
use vuswitch_core::{SharedBytes, SharedBytesMut, Tick};
use vuswitch_guest_abi::lane::{
    DoorbellWishes, GuestFlags, LANE_LEN, LaneHeader, RECEIVE_RING, RING_LEN, ReceiveState, SEND_RING, SwitchFlags,
    spans,
};
use vuswitch_virtqueue::{GuestMemory, OutsideMemory, PinnedPages};

/// A guest has broken the rules of a connection, or asks for its end.
pub struct BrokenStream;

impl From<OutsideMemory> for BrokenStream {
    fn from(_: OutsideMemory) -> Self {
        Self
    }
}

pub struct Lane {
    pub pages: PinnedPages,
    pub positions: LanePositions,
    /// Since when a token has been held back for a guest that spins, and its position then.
    pub token_due: Option<(Tick, u32)>,
}

/// This is a stored form.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct LanePositions {
    /// The agent's name for the lane.
    pub number: u64,
    pub consumed: u32,
    /// On the stream or on the ring, and how much of that the port's counters have.
    pub produced: u32,
    pub counted: u32,
    pub is_on_ring: bool,
    /// How far the ring has been sent again on the stream, once the guest has gone plain.
    pub resent: Option<u32>,
    pub is_retired: bool,
    pub fillers: u32,
    pub holds_filler: bool,
    /// A byte that came on the stream, and must follow what the ring holds.
    pub late: Option<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReceiveRoute {
    Ring,
    Stream,
    /// The ring takes over once the guest has read the stream to its end.
    Wait,
}

/// A lane, while its guest's memory is at hand.
pub struct MappedLane<'a> {
    pub positions: &'a mut LanePositions,
    pub token_due: &'a mut Option<(Tick, u32)>,
    pub header: &'a LaneHeader,
    pages: &'a PinnedPages,
    memory: &'a GuestMemory,
}

impl Lane {
    /// `None`: those pages are no lane.
    pub fn new(runs: &[[u64; 2]], positions: LanePositions) -> Option<Self> {
        let mut pages = PinnedPages::default();
        pages.extend(runs, LANE_LEN).ok()?;
        (pages.len() == LANE_LEN).then_some(Self { pages, positions, token_due: None })
    }

    pub fn map<'a>(&'a mut self, memory: &'a GuestMemory) -> Result<MappedLane<'a>, BrokenStream> {
        let Self { pages, positions, token_due } = self;
        // SAFETY: the header is all atomics.
        let header = unsafe { pages.atomics(memory, 0) }?;
        Ok(MappedLane { positions, token_due, header, pages, memory })
    }
}

fn within_ring(len: u32) -> Result<usize, BrokenStream> {
    Some(len as usize).filter(|&len| len <= RING_LEN).ok_or(BrokenStream)
}

impl<'a> MappedLane<'a> {
    pub fn guest_flags(&self) -> GuestFlags {
        GuestFlags::from_bits_retain(self.header.guest_flags.load(SeqCst))
    }

    pub fn announce(&self, flags: SwitchFlags) {
        if self.header.switch_flags.load(SeqCst) & flags.bits() != flags.bits() {
            self.header.switch_flags.fetch_or(flags.bits(), SeqCst);
        }
    }

    /// Look at the lane once more afterwards. That pairs with the guest's look at the wishes.
    pub fn wish(&self, wishes: DoorbellWishes) {
        self.header.wishes.fetch_or(wishes.bits(), SeqCst);
    }

    pub fn forgo_doorbell(&self) {
        if self.header.wishes.load(SeqCst) & DoorbellWishes::ON_SEND.bits() != 0 {
            self.header.wishes.fetch_and(!DoorbellWishes::ON_SEND.bits(), SeqCst);
        }
    }

    fn visit(
        &self,
        ring: usize,
        position: u32,
        len: usize,
        mut visit: impl FnMut(SharedBytesMut<'a>),
    ) -> Result<(), BrokenStream> {
        for (offset, len) in spans(ring, position, len) {
            self.pages.visit(self.memory, offset, len, |piece| {
                visit(piece);
                Ok(())
            })?;
        }
        Ok(())
    }

    fn copy_out(&self, ring: usize, position: u32, into: &mut [u8]) -> Result<(), BrokenStream> {
        let mut into = SharedBytesMut::from(into);
        self.visit(ring, position, into.len(), |piece| into = into.split_at(into.fill(piece.as_readable())).1)
    }

    /// How many bytes the guest has sent that are still in its ring.
    pub fn unsent(&self) -> Result<usize, BrokenStream> {
        match self.positions.is_retired {
            true => Ok(0),
            false => within_ring(self.header.send_produced.load(SeqCst).wrapping_sub(self.positions.consumed)),
        }
    }

    /// The `len` bytes at `skip` among those.
    pub fn sent_pieces(
        &self,
        skip: usize,
        len: usize,
        visit: impl FnMut(SharedBytesMut<'a>),
    ) -> Result<(), BrokenStream> {
        self.visit(SEND_RING, self.positions.consumed.wrapping_add(skip as u32), len, visit)
    }

    pub fn read_sent(&self, into: &mut [u8]) -> Result<(), BrokenStream> {
        self.copy_out(SEND_RING, self.positions.consumed, into)
    }

    pub fn consume(&mut self, len: usize) {
        self.positions.consumed = self.positions.consumed.wrapping_add(len as u32);
        // Pairs with the guest's load before it writes there again.
        self.header.send_consumed.store(self.positions.consumed, Release);
    }

    /// Takes a byte that came on the stream, and says whether it was a filler.
    pub fn take_filler(&mut self) -> bool {
        let is_filler = self.header.fillers.load(SeqCst) != self.positions.fillers;
        if is_filler {
            self.positions.fillers = self.positions.fillers.wrapping_add(1);
            self.positions.holds_filler = true;
        }
        is_filler
    }

    pub fn state(&self) -> ReceiveState {
        ReceiveState::from_bits_retain(self.header.receive_state.load(SeqCst))
    }

    fn add_to_state(&self, state: ReceiveState, flag: ReceiveState) -> bool {
        self.header.receive_state.compare_exchange(state.bits(), (state | flag).bits(), SeqCst, SeqCst).is_ok()
    }

    /// For a lane of datagrams, which has no other route.
    pub fn start_on_ring(&mut self) {
        self.header.receive_state.store(ReceiveState::ON_RING.bits(), SeqCst);
        self.positions.is_on_ring = true;
    }

    /// Where the next bytes go. `is_stream_read`: the guest's kernel says that it holds none.
    pub fn route(&mut self, is_stream_read: bool) -> ReceiveRoute {
        let state = self.state();
        let is_reading = state.contains(ReceiveState::READING_STREAM);
        if state.contains(ReceiveState::PLAIN) || self.positions.resent.is_some() {
            return ReceiveRoute::Stream;
        }
        if !self.positions.is_on_ring && state.contains(ReceiveState::WANTS_RING) {
            if state.position() != self.positions.produced {
                // If something has read past the library, the two counts never meet.
                return if is_stream_read && !is_reading { ReceiveRoute::Stream } else { ReceiveRoute::Wait };
            }
            self.positions.is_on_ring = !is_reading && self.add_to_state(state, ReceiveState::ON_RING);
        }
        if self.positions.is_on_ring { ReceiveRoute::Ring } else { ReceiveRoute::Stream }
    }

    /// How many bytes are in the receive ring.
    pub fn unread(&self) -> Result<usize, BrokenStream> {
        let LanePositions { produced, resent, is_on_ring, .. } = *self.positions;
        if is_on_ring { within_ring(produced.wrapping_sub(resent.unwrap_or(self.state().position()))) } else { Ok(0) }
    }

    /// Like `unread`, for a guest that has gone plain. Its position counts no more from now on.
    pub fn left_over(&mut self) -> Result<usize, BrokenStream> {
        if self.positions.is_on_ring && self.positions.resent.is_none() {
            self.positions.resent = Some(self.state().position());
        }
        self.unread()
    }

    pub fn read_left_over(&self, into: &mut [u8]) -> Result<(), BrokenStream> {
        self.copy_out(RECEIVE_RING, self.positions.resent.ok_or(BrokenStream)?, into)
    }

    /// Counts bytes that have gone on the stream, as left over or as new.
    pub fn count_resent(&mut self, len: usize) {
        self.positions.resent = self.positions.resent.map(|position| position.wrapping_add(len as u32));
    }

    /// The `len` free bytes at `skip` behind what has been produced.
    pub fn free_pieces(
        &self,
        skip: usize,
        len: usize,
        visit: impl FnMut(SharedBytesMut<'a>),
    ) -> Result<(), BrokenStream> {
        self.visit(RECEIVE_RING, self.positions.produced.wrapping_add(skip as u32), len, visit)
    }

    pub fn write(&self, skip: usize, mut bytes: SharedBytes<'_>) -> Result<(), BrokenStream> {
        self.free_pieces(skip, bytes.len(), |piece| bytes = bytes.split_at(piece.fill(bytes)).1)
    }

    pub fn produce(&mut self, len: usize) {
        self.positions.produced = self.positions.produced.wrapping_add(len as u32);
        self.header.receive_produced.store(self.positions.produced, SeqCst);
    }

    /// Whether the ring has bytes that `poll` in the guest would not see.
    pub fn lacks_token(&self) -> bool {
        self.needs_token(self.state())
    }

    fn needs_token(&self, state: ReceiveState) -> bool {
        self.positions.is_on_ring
            && state.position() != self.positions.produced
            && !state.intersects(ReceiveState::TOKEN | ReceiveState::PLAIN)
    }

    /// `true`: a token must now be sent. The guest has been reading if it is not.
    pub fn promise_token(&self) -> bool {
        let state = self.state();
        self.needs_token(state) && self.add_to_state(state, ReceiveState::TOKEN)
    }
}
