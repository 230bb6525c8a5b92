//! A guest's receive queue, as a sink (5.1.6.4).
//!
//! A group is delivered in three passes: reserve buffers for every frame, have the strategy move the
//! bytes, and publish. The first pass's prefetches are under way by the time the second needs them.

mod posted;

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use arrayvec::ArrayVec;
use vuswitch_core::offload::{Offload, Offloads};
use vuswitch_core::{BATCH, Bells, Budget, Delivered, Fault, Frame, Group, Posted, Room, Scatter, Sink, Source, Wake};

use crate::chain::Walk;
use crate::memory::Translator;
use crate::queue::Queue;
use crate::ring::{Descriptor, INDIRECT, NEXT, Ring, Used, WRITE};
use crate::{Backing, Features, QueueSetup, RingError};

const HEADER_LEN: usize = Offload::LEN + 2;

/// How frames get into a guest's buffers: the part of delivery that a strategy decides.
pub trait Mover: Send + 'static {
    /// Whether the kernel may write frames to the guest's buffers in place of `fill`.
    const ALLOWS_DIRECT_RECEIVE: bool = false;

    /// Puts each frame, behind its header, in its rooms.
    fn fill<'a>(&mut self, landings: impl Iterator<Item = Landing<'a>>);

    /// Called before each queue starts, and so before the mover is cloned for it.
    fn prepare<'a>(&mut self, _queue: &QueueSetup, _memory: impl Iterator<Item = Backing<'a>>) {}

    /// Called on a receive queue's own mover, before a worker gets it.
    fn start(&mut self) {}

    /// Lets the mover stand between the core and a transmit queue of the same guest.
    fn adopt(&self, source: Box<dyn Source>) -> Box<dyn Source> {
        source
    }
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
        match self.rooms {
            [room] if self.header_len == HEADER_LEN && room.len() >= HEADER_LEN => {
                let (start, end) = self.header_words();
                room.update(start);
                room.split_at(start.len()).1.update(end);
                self.frame.write_to(room.split_at(HEADER_LEN).1);
            }
            _ => self.scatter(),
        }
    }

    #[inline(never)]
    fn scatter(self) {
        let mut rooms = Scatter::new(self.rooms);
        rooms.write(self.header()[..self.header_len].into());
        self.frame.scatter(&mut rooms);
    }
}

pub(crate) struct Receive<R: Ring, M> {
    queue: Queue<R>,
    mover: M,
    header_len: usize,
    /// Where the ring ran out, and how many bytes it had to offer up to there.
    starved: Option<(u16, usize)>,
    lent: posted::Scratch,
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
        mut rest: Group<'_>,
        memory: &mut Translator<'m>,
        reservation: &mut Reservation<'m>,
        done: &mut Delivered,
    ) -> Result<(), RingError> {
        loop {
            if !self.is_logging {
                let (before, count) = (rest.set(), self.reserve_plain(&mut rest, memory, &mut reservation.places)?);
                reservation.set |= before ^ rest.set();
                done.descriptors += count;
            }
            let Some(frame) = rest.first().filter(|_| done.descriptors < Budget::FULL.descriptors) else {
                return Ok(());
            };
            let (spread, start) = (&mut reservation.spread, self.ring.cursor());
            let (first_room, first_used) = (spread.rooms.len(), self.used.len());
            let search = self.search(self.header_len + frame.len(), memory, spread, done);
            if let Ok(Search::Found { buffers }) = search {
                let rooms = first_room as u32..spread.rooms.len() as u32;
                reservation.places.push(Place::Spread { rooms, buffers });
                reservation.set |= rest.set() ^ rest.without_first().set();
            } else {
                self.ring.rewind(start);
                self.used.truncate(first_used);
                spread.rooms.truncate(first_room);
                spread.addresses.truncate(first_room);
                let Search::NeverFits = search? else { return Ok(()) };
                done.too_big += 1;
            }
            rest = rest.without_first();
        }
    }

    /// Places the frames that fit in one descriptor each, takes them off `frames`, and returns how many.
    #[inline(never)]
    fn reserve_plain<'m>(
        &mut self,
        frames: &mut Group<'_>,
        translator: &mut Translator<'m>,
        places: &mut ArrayVec<Place<'m>, BATCH>,
    ) -> Result<usize, RingError> {
        let (mut rest, mut memory, header_len) = (*frames, *translator, self.header_len);
        let count = self.ring.pop_plain(rest.len(), self.used, |Descriptor { address, len, flags, .. }| {
            let needed = header_len + rest.first()?.len();
            if flags & (NEXT | INDIRECT | WRITE) != WRITE {
                return None;
            }
            let room = memory.contiguous(address, len as usize)?.part(0, needed)?;
            // The header is only read, if it is right already.
            room.as_span().prefetch();
            room.split_at(header_len).1.prefetch();
            places.try_push(Place::Whole(room)).ok()?;
            rest = rest.without_first();
            Some(needed)
        })?;
        (*frames, *translator) = (rest, memory);
        Ok(count)
    }

    /// Collects `needed` bytes from a chain, and from further buffers if they are mergeable.
    #[inline(never)]
    fn search<'m>(
        &mut self,
        needed: usize,
        memory: &mut Translator<'m>,
        spread: &mut Spread<'m>,
        done: &mut Delivered,
    ) -> Result<Search, RingError> {
        let allows_indirect = self.features.has(Features::INDIRECT_DESC);
        let mut walk = Walk { memory, allows_indirect, direction: WRITE, wanted: needed, descriptors: 0 };
        let (mut buffers, mut slots) = (0, 0);
        let search = loop {
            let before = walk.wanted;
            let Some((mut chain, first)) = self.ring.pop()? else {
                *self.starved = Some((self.ring.cursor(), needed - before));
                break Search::Starved;
            };
            spread.rooms.reserve(BATCH);
            walk.buffer(self.ring, &mut chain, first, |address, room| {
                room.prefetch();
                spread.rooms.push(room);
                spread.addresses.extend(self.is_logging.then_some(address));
            })?;
            self.used.push(Used::new(chain, before - walk.wanted, walk.wanted > 0));
            (buffers, slots) = (buffers + 1, slots + u32::from(chain.slots));
            if walk.wanted == 0 {
                break Search::Found { buffers };
            }
            if !self.features.has(Features::MRG_RXBUF) || slots >= self.ring.size().into() {
                break Search::NeverFits;
            }
        };
        done.descriptors += walk.descriptors;
        Ok(search)
    }
}

impl<R: Ring, M: Mover> Receive<R, M> {
    pub fn new(mut queue: Queue<R>, mut mover: M) -> Self {
        mover.start();
        queue.disarm();
        Self { header_len: queue.setup.features.header_len(), queue, mover, starved: None, lent: Default::default() }
    }

    /// Whether the last search ran out of buffers, and one for this group would end the same way.
    #[inline]
    fn is_still_starved(&self, group: Group<'_>) -> bool {
        self.starved.is_some_and(|(cursor, offered)| {
            let is_too_long = |frame: Frame<'_>| self.header_len + frame.len() > offered;
            !self.queue.ring.has_buffer_at(cursor) && group.first().is_some_and(is_too_long)
        })
    }
}

impl<R: Ring, M: Mover> Sink for Receive<R, M> {
    fn accepts(&self) -> Offloads {
        self.queue.setup.features.received_offloads()
    }

    fn has_room(&self) -> bool {
        self.queue.ring.has_buffer_at(self.queue.ring.cursor())
    }

    fn deliver(&mut self, group: Group<'_>, done: &mut Delivered) -> Result<(), Fault> {
        if self.is_still_starved(group) {
            return self.queue.setup.verdict(Ok(()));
        }
        self.starved = None;
        let Self { queue: Queue { ring, setup, used, recent_region, .. }, mover, starved, header_len, .. } = self;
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

    fn posted(&mut self) -> Option<&mut dyn Posted> {
        // A read may write to more pages than its frame ends up in, and a migrating guest's log must have them all.
        (M::ALLOWS_DIRECT_RECEIVE && self.queue.setup.log.is_none()).then_some(self)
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
