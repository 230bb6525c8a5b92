//! A guest's receive queue, as a sink (5.1.6.4).
//!
//! A group is delivered in three passes: reserve buffers for every frame, have the strategy move the
//! bytes, and publish. The first pass's prefetches are under way by the time the second needs them.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use arrayvec::ArrayVec;
use vuswitch_core::offload::{Offload, Offloads};
use vuswitch_core::{BATCH, Bells, Budget, Delivered, Fault, Frame, Group, Room, Scatter, Sink, Wake};

use crate::chain::Walk;
use crate::memory::Translator;
use crate::queue::Queue;
use crate::ring::{Chain, Descriptor, INDIRECT, NEXT, Ring, Used, WRITE};
use crate::{Features, RingError};

/// How frames get into a guest's buffers: the part of delivery that a strategy decides.
pub trait Mover: Send + 'static {
    /// Puts each frame, behind its header, in its rooms.
    fn fill<'a>(&mut self, landings: impl Iterator<Item = Landing<'a>>);
}

/// A frame, and the part of the guest's buffers that it goes to.
#[derive(Clone, Copy)]
pub struct Landing<'a> {
    pub frame: Frame<'a>,
    /// Together exactly as long as header and frame.
    pub rooms: &'a [Room<'a>],
    pub header_len: usize,
    buffers: u16,
}

impl Landing<'_> {
    /// The virtio header; legacy drivers get only the first `header_len` bytes.
    #[inline(always)]
    pub fn header(&self) -> [u8; Offload::LEN + 2] {
        let mut header = [0; Offload::LEN + 2];
        header[..Offload::LEN].copy_from_slice(&self.frame.offload().to_bytes());
        header[Offload::LEN..].copy_from_slice(&self.buffers.to_le_bytes());
        header
    }

    /// Copies header and frame.
    #[inline(always)]
    pub fn copy(&self) {
        let header = self.header();
        if let ([room], true) = (self.rooms, self.header_len == header.len()) {
            let (before, rest) = room.split_at(header.len());
            before.update(header);
            self.frame.write_to(rest);
        } else {
            let mut rooms = Scatter::new(self.rooms);
            rooms.write(header[..self.header_len].into());
            self.frame.scatter(&mut rooms);
        }
    }
}

pub(crate) struct Receive<R: Ring, M> {
    queue: Queue<R>,
    mover: M,
    header_len: usize,
    /// Where the ring ran out, and how many bytes it had to offer up to there.
    starved: Option<(u16, usize)>,
}

enum Place<'m> {
    Whole(Room<'m>),
    Spread { rooms: Range<u32>, buffers: u16 },
}

enum Search {
    Found { buffers: u16 },
    NeverFits,
    Starved,
}

/// The buffers that one group's frames got.
#[derive(Default)]
struct Reservation<'m> {
    /// The frames that have a place, in the order of `places`.
    set: u64,
    places: ArrayVec<Place<'m>, BATCH>,
    spread: Spread<'m>,
}

#[derive(Default)]
struct Spread<'m> {
    rooms: Vec<Room<'m>>,
    /// Each room's guest address, while the guest migrates.
    addresses: Vec<u64>,
}

/// The search for buffers, with the parts of a queue that it changes.
struct Reserver<'q, R> {
    ring: &'q mut R,
    used: &'q mut Vec<Used>,
    starved: &'q mut Option<(u16, usize)>,
    features: Features,
    header_len: usize,
    is_logging: bool,
}

impl<R: Ring> Reserver<'_, R> {
    #[inline(always)]
    fn reserve<'m>(
        &mut self,
        group: Group<'_>,
        memory: &mut Translator<'m>,
        reservation: &mut Reservation<'m>,
        done: &mut Delivered,
    ) -> Result<(), RingError> {
        for (bit, frame) in group.with_bits() {
            let (needed, start) = (self.header_len + frame.len(), self.ring.cursor());
            let Some((chain, first)) = self.ring.pop()? else {
                *self.starved = Some((start, 0));
                break;
            };
            let is_plain = first.flags & (NEXT | INDIRECT | WRITE) == WRITE && first.len as usize >= needed;
            if is_plain
                && !self.is_logging
                && let Some(buffer) = memory.contiguous(first.address, first.len as usize)
            {
                let room = buffer.split_at(needed).0;
                room.as_span().prefetch();
                room.split_at(self.header_len).1.prefetch();
                reservation.places.push(Place::Whole(room));
                self.used.push(Used { chain, written: needed as u32, is_partial: false });
                done.descriptors += 1;
            } else {
                let spread = &mut reservation.spread;
                let (first_room, first_used) = (spread.rooms.len(), self.used.len());
                let search = self.search(needed, *memory, (chain, first), spread, done);
                if let Ok(Search::Found { buffers }) = search {
                    let rooms = first_room as u32..spread.rooms.len() as u32;
                    reservation.places.push(Place::Spread { rooms, buffers });
                } else {
                    self.ring.rewind(start);
                    self.used.truncate(first_used);
                    spread.rooms.truncate(first_room);
                    spread.addresses.truncate(first_room);
                    let Search::NeverFits = search? else { break };
                    done.too_big += 1;
                    if done.descriptors >= Budget::FULL.descriptors {
                        break;
                    }
                    continue;
                }
            }
            reservation.set |= bit;
            if done.descriptors >= Budget::FULL.descriptors {
                break;
            }
        }
        Ok(())
    }

    /// Collects `needed` bytes from a chain, and from further buffers if they are mergeable.
    #[inline(never)]
    fn search<'m>(
        &mut self,
        needed: usize,
        mut memory: Translator<'m>,
        (mut chain, mut first): (Chain, Descriptor),
        spread: &mut Spread<'m>,
        done: &mut Delivered,
    ) -> Result<Search, RingError> {
        let allows_indirect = self.features.has(Features::INDIRECT_DESC);
        let mut walk = Walk { memory: &mut memory, allows_indirect, direction: WRITE, wanted: needed, descriptors: 0 };
        let (mut buffers, mut slots) = (0, 0);
        spread.rooms.reserve(BATCH);
        let search = loop {
            let before = walk.wanted;
            walk.buffer(self.ring, &mut chain, first, |address, room| {
                room.prefetch();
                spread.rooms.push(room);
                spread.addresses.extend(self.is_logging.then_some(address));
            })?;
            self.used.push(Used { chain, written: (before - walk.wanted) as u32, is_partial: walk.wanted > 0 });
            (buffers, slots) = (buffers + 1, slots + u32::from(chain.slots));
            if walk.wanted == 0 {
                break Search::Found { buffers };
            }
            if !self.features.has(Features::MRG_RXBUF) || slots >= self.ring.size().into() {
                break Search::NeverFits;
            }
            let Some(next) = self.ring.pop()? else {
                *self.starved = Some((self.ring.cursor(), needed - walk.wanted));
                break Search::Starved;
            };
            (chain, first) = next;
        };
        done.descriptors += walk.descriptors;
        Ok(search)
    }
}

impl<R: Ring, M: Mover> Receive<R, M> {
    pub fn new(mut queue: Queue<R>, mover: M) -> Self {
        queue.disarm();
        Self { header_len: queue.setup.features.header_len(), queue, mover, starved: None }
    }

    /// Whether the last search ran out of buffers, and one for this group would end the same way.
    #[inline]
    fn is_still_starved(&self, group: Group<'_>) -> bool {
        self.starved.is_some_and(|(cursor, offered)| {
            let is_too_long = |frame: Frame<'_>| self.header_len + frame.len() > offered;
            !self.queue.ring.has_buffer_at(cursor) && group.into_iter().next().is_some_and(is_too_long)
        })
    }
}

impl<R: Ring, M: Mover> Sink for Receive<R, M> {
    fn accepts(&self) -> Offloads {
        self.queue.setup.features.received_offloads()
    }

    fn deliver(&mut self, group: Group<'_>, done: &mut Delivered) -> Result<(), Fault> {
        if self.is_still_starved(group) {
            return self.queue.setup.verdict(Ok(()));
        }
        self.starved = None;
        let Self { queue: Queue { ring, setup, used, recent_region, .. }, mover, starved, header_len } = self;
        let (header_len, features, is_logging) = (*header_len, setup.features, setup.log.is_some());
        let (mut memory, mut reservation) = (setup.memory.translator(*recent_region), Reservation::default());
        let mut reserver = Reserver { ring, used, starved, features, header_len, is_logging };
        let outcome = reserver.reserve(group, &mut memory, &mut reservation, done);
        *recent_region = memory.recent;

        let (placed, spread) = (group.only(reservation.set), &reservation.spread);
        mover.fill(placed.into_iter().zip(&reservation.places).map(|(frame, place)| match place {
            Place::Whole(room) => Landing { frame, rooms: std::slice::from_ref(room), header_len, buffers: 1 },
            Place::Spread { rooms, buffers } => {
                let rooms = &spread.rooms[rooms.start as usize..rooms.end as usize];
                Landing { frame, rooms, header_len, buffers: *buffers }
            }
        }));
        if let Some((log, _)) = &setup.log {
            spread
                .addresses
                .iter()
                .zip(&spread.rooms)
                .for_each(|(&address, room)| log.mark(address, room.len() as u64));
        }
        (done.frames, done.bytes) = (reservation.places.len(), placed.bytes());
        drop(reservation);
        self.queue.publish();
        self.queue.setup.verdict(outcome)
    }
}

impl<R: Ring, M: Mover> Wake for Receive<R, M> {
    fn kick(&self) -> Arc<OwnedFd> {
        self.queue.setup.kick.clone()
    }

    fn arm(&mut self) -> bool {
        self.queue.arm(self.starved.map_or(self.queue.ring.cursor(), |(cursor, _)| cursor))
    }

    fn disarm(&mut self) {
        self.queue.disarm();
    }

    fn notify(&mut self, bells: &mut Bells) {
        self.queue.notify(bells);
    }
}
