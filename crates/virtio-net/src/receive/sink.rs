//! Delivers a group to a receive queue.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use vuswitch_core::offload::Offloads;
use vuswitch_core::{
    Delivered, Fault, Frame, FrameGroup, Interrupts, Notifications, PostedBuffers, Sink, StreamingStores,
};
use vuswitch_virtqueue::{DescriptorChain, DeviceRing};

use super::footprint::Footprint;
use super::mover::{ByteMover, Placement};
use super::reserve::{ReservedBuffers, Reserver, prefetch_buffer};
use crate::queue::Virtqueue;

/// Frames that are shorter on average have too few whole lines to gain from non-temporal stores.
const STREAM_FROM: usize = 1000;

pub(crate) struct ReceiveQueue<R: DeviceRing, M> {
    pub(super) queue: Virtqueue<R>,
    mover: M,
    /// Of the buffers that long frames have gone to.
    footprint: Option<Box<Footprint>>,
    pub(super) header_len: usize,
    /// Where the ring ran out, and how many bytes it had to offer up to there.
    pub(super) starved: Option<(u16, usize)>,
    /// For direct receive: each buffer that is on loan, its length, and the ring's cursor behind it.
    pub(super) lent: Vec<(DescriptorChain, usize, u16)>,
}

impl<R: DeviceRing, M: ByteMover> ReceiveQueue<R, M> {
    pub fn new(mut queue: Virtqueue<R>, mut mover: M) -> Self {
        mover.start();
        queue.disarm();
        Self {
            header_len: queue.setup.features.header_len(),
            queue,
            mover,
            footprint: None,
            starved: None,
            lent: Vec::new(),
        }
    }

    /// Whether the last search ran out of buffers, and one for this group would end the same way.
    #[inline]
    fn is_still_starved(&self, group: FrameGroup<'_>) -> bool {
        self.starved.is_some_and(|(cursor, offered)| {
            let is_too_long = |frame: Frame<'_>| self.header_len + frame.len() > offered;
            !self.queue.ring.has_buffer_at(cursor) && group.first().is_some_and(is_too_long)
        })
    }

    /// A lone frame has no batch to hide the wait for its buffer behind, so the delivery before it asks.
    #[inline]
    fn prefetch_next_buffer(&self) {
        let Virtqueue { ring, setup, recent_region, .. } = &self.queue;
        if ring.known() > 0
            && let Some((_, next)) = ring.peek()(0)
            && let Some(buffer) = setup.memory.translator(*recent_region).nearby(next.address, next.len as usize)
        {
            prefetch_buffer(buffer, self.header_len);
        }
    }
}

impl<R: DeviceRing, M: ByteMover> Sink for ReceiveQueue<R, M> {
    fn accepts(&self) -> Offloads {
        self.queue.setup.features.received_offloads()
    }

    fn has_room(&self) -> bool {
        self.queue.ring.has_buffer_at(self.queue.ring.cursor())
    }

    fn interrupts_a_guest(&self) -> bool {
        true
    }

    fn deliver(&mut self, group: FrameGroup<'_>, done: &mut Delivered) -> Result<(), Fault> {
        if self.is_still_starved(group) {
            return self.queue.setup.verdict(Ok(()));
        }
        self.starved = None;
        self.queue.ring.prepare_to_publish();
        let Self {
            queue: Virtqueue { ring, setup, used, recent_region, .. },
            mover,
            footprint,
            starved,
            header_len,
            ..
        } = self;
        let header_len = *header_len;
        let features = setup.features;
        let is_logging = setup.log.is_some();
        let mut memory = setup.memory.translator(*recent_region);
        let mut reservation = ReservedBuffers::default();
        let mut reserver = Reserver { ring, used, starved, features, header_len, is_logging };
        let outcome = reserver.reserve(group, &mut memory, &mut reservation, done);
        *recent_region = memory.recent;

        let placed = group.only(reservation.set);
        let ReservedBuffers { whole, spread, .. } = &reservation;
        let bytes = placed.bytes();
        let is_cold = bytes > whole.len() * STREAM_FROM
            && footprint.get_or_insert_default().is_cold(whole.iter().chain(&spread.destinations));
        let streaming = is_cold.then(StreamingStores::default);
        let placements = placed.into_iter().zip(whole).map(|(frame, destination)| Placement {
            frame,
            destinations: std::slice::from_ref(destination),
            header_len,
            buffers: 1,
            streaming: None,
        });
        let mut spread_places = spread.places.iter();
        if spread.places.is_empty() && !is_cold {
            // The same, but the mover's loop is compiled for it.
            mover.fill(placements);
        } else {
            mover.fill(placements.map(|placement| {
                let placement = Placement { streaming: streaming.as_ref(), ..placement };
                match placement.destinations[0].is_empty().then(|| spread_places.next()).flatten() {
                    Some((destinations, buffers)) => Placement {
                        destinations: &spread.destinations[destinations.clone()],
                        buffers: *buffers,
                        ..placement
                    },
                    None => placement,
                }
            }));
        }
        drop(streaming);
        if let Some((log, _)) = &setup.log {
            spread
                .addresses
                .iter()
                .zip(&spread.destinations)
                .for_each(|(&address, destination)| log.mark(address, destination.len() as u64));
        }
        done.frames = whole.len();
        done.bytes = bytes;
        drop(reservation);
        self.queue.publish();
        self.prefetch_next_buffer();
        self.queue.setup.verdict(outcome)
    }

    fn posted(&mut self) -> Option<&mut dyn PostedBuffers> {
        // A read may write to more pages than its frame ends up in, and a migrating guest's log must have them all.
        (M::ALLOWS_DIRECT_RECEIVE && self.queue.setup.log.is_none()).then_some(self)
    }
}

impl<R: DeviceRing, M: ByteMover> Notifications for ReceiveQueue<R, M> {
    fn kick(&self) -> Arc<OwnedFd> {
        self.queue.setup.kick.clone()
    }

    fn arm(&mut self) -> bool {
        self.queue.arm(self.starved.map_or(self.queue.ring.cursor(), |(cursor, _)| cursor))
    }

    fn disarm(&mut self) {
        self.queue.disarm();
    }

    fn notify(&mut self, interrupts: &mut Interrupts) {
        self.queue.notify(interrupts);
    }
}
