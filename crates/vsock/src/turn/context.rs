//! What a turn works with, and how it sends its guest a packet.

use vuswitch_core::{Budget, Fault, TaskProgress, Tick};
use vuswitch_virtqueue::GuestMemory;

use crate::connection::{EndKind, EndState, StreamEnd, StreamKind, VsockConnection, VsockState};
use crate::lane::{BrokenStream, MappedLane};
use crate::packet::PacketHeader;
use crate::queue::PacketQueue;
use crate::socket::IoVectors;
use crate::staging::Staging;

/// The most that is staged for an end that sends no packets.
pub const MOST_STAGED: usize = 64 << 10;

pub struct TurnTools<'a> {
    pub memory: &'a GuestMemory,
    pub to_guest: &'a mut dyn PacketQueue,
    pub scratch: &'a mut [u8],
    pub vectors: &'a mut IoVectors,
    pub done: &'a mut TaskProgress,
    pub budget: Budget,
    pub now: Tick,
    /// Unless it moves something, the connection is not looked at again until it is woken.
    pub parks: bool,
    /// It needed a receive buffer, and found none.
    pub is_starved: bool,
}

impl TurnTools<'_> {
    pub fn room(&self) -> usize {
        self.done.room(self.budget)
    }
}

pub enum StreamFailure {
    /// The connection is to be reset.
    Broken,
    /// The whole port stops.
    Ring(Fault),
}

impl From<BrokenStream> for StreamFailure {
    fn from(_: BrokenStream) -> Self {
        Self::Broken
    }
}

/// A guest's end, taken apart.
pub struct NearSide<'a> {
    pub cid: u32,
    pub kind: StreamKind,
    pub vsock: &'a mut VsockState,
    pub lane: Option<MappedLane<'a>>,
    pub staged: &'a mut Staging,
    pub state: &'a mut EndState,
}

pub struct StreamTurn<'a, 't> {
    pub near: NearSide<'a>,
    pub peer: &'a mut StreamEnd,
    pub tools: &'a mut TurnTools<'t>,
}

impl<'a, 't> StreamTurn<'a, 't> {
    pub fn new(
        connection: &'a mut VsockConnection,
        side: usize,
        tools: &'a mut TurnTools<'t>,
    ) -> Result<Self, BrokenStream> {
        let kind = connection.kind;
        let [StreamEnd { staged, state, kind: EndKind::Guest(guest) }, peer] = connection.seen_from(side) else {
            return Err(BrokenStream);
        };
        let lane = guest.lane.as_mut().map(|lane| lane.map(tools.memory)).transpose()?;
        let near = NearSide { cid: guest.access.cid, kind, vsock: &mut guest.vsock, lane, staged, state };
        Ok(Self { near, peer, tools })
    }
}

impl NearSide<'_> {
    /// The window and the count of forwarded bytes that the guest is to have.
    pub fn credit(&self) -> [u32; 2] {
        let [window, taken] = self.vsock.usage(self.staged, self.lane.as_ref().map(|lane| &*lane.positions));
        [window, self.vsock.received.wrapping_sub(taken)]
    }

    /// Sends as much of the payload as fits in one buffer, and says how much. `flags` are for the packet that ends it.
    pub fn put(
        &mut self,
        to_guest: &mut dyn PacketQueue,
        done: &mut TaskProgress,
        op: u16,
        payload: [&[u8]; 2],
        flags: u32,
    ) -> Result<Option<usize>, StreamFailure> {
        let [window, forwarded] = self.credit();
        let header = PacketHeader { window, forwarded, ..self.vsock.header(self.cid, self.kind, op) };
        let whole = payload[0].len() + payload[1].len();
        let header = &mut |len| PacketHeader { flags: if len == whole { flags } else { 0 }, ..header };
        let mut descriptors = 0;
        let Some(len) = to_guest.put(payload, header, &mut descriptors).map_err(StreamFailure::Ring)? else {
            return Ok(None);
        };
        done.walk(descriptors);
        self.vsock.sent = self.vsock.sent.wrapping_add(len as u32);
        self.vsock.told_window = window;
        self.vsock.told_forwarded = forwarded;
        self.vsock.wants_credit = false;
        Ok(Some(len))
    }

    /// Sends a packet that is no data of the connection, and says whether there was a buffer for it.
    pub fn signal(
        &mut self,
        tools: &mut TurnTools<'_>,
        op: u16,
        payload: &[u8],
        flags: u32,
    ) -> Result<bool, StreamFailure> {
        let is_sent = self.put(tools.to_guest, tools.done, op, [payload, &[]], flags)?.is_some();
        tools.is_starved |= !is_sent;
        if is_sent {
            tools.done.step(0);
        }
        Ok(is_sent)
    }
}
