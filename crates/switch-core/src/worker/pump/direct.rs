//! Direct receive: a source on a wire reads its frames straight into the buffers at the other end.
//!
//! A frame's length and offloads are known only once it has been read. One that turns out not to suit the buffers
//! is gathered in private memory, and takes the ordinary way from there. What is checked lies in the receiver's
//! memory, which is safe only because the frame goes to nobody else.

use std::sync::atomic::{Ordering, fence};

use super::{Inlet, Moved, Pump, inspect, inspect_frame};
use crate::frame::ethernet::HEADER;
use crate::offload::{Offload, Offloads, may_pass_unfinished};
use crate::port::Access;
use crate::worker::cost;
use crate::{BatchStore, Budget, Fault, Filled, MAX_FRAME, PostedBuffers, Reader, SharedBytes, SharedBytesMut, Tick};

/// A tagged frame at the usual MTU.
const LEAST_EXPECTED: usize = 1518;
/// How many batches take the ordinary way after a frame that its receiver could not take as it was.
const PAUSE: u8 = 64;

#[derive(Default)]
pub(crate) struct Direct {
    /// How much room to ask for: it jumps up with long frames, and sinks slowly.
    expected: usize,
    pause: u8,
    /// Takes what does not fit the receiver's buffers.
    spare: Vec<u8>,
}

/// What a frame must satisfy to stay where it was read.
#[derive(Clone, Copy)]
struct Terms {
    accepts: Offloads,
    mtu: usize,
}

#[derive(Default)]
struct Outcome {
    frames: usize,
    bytes: usize,
    descriptors: usize,
    is_source_empty: bool,
    /// A frame that lies in `spare`.
    misfit: Option<Filled>,
}

impl Pump {
    /// `None`: nothing was read, and the batch must take the ordinary way.
    #[inline(never)]
    pub(super) fn move_directly(&mut self, inlet: &mut Inlet, budget: Budget, now: Tick) -> Option<Moved> {
        let Inlet { port, source, counters, direct, .. } = inlet;
        let (requests, direct, reader) = (source.requests(), direct.as_mut()?, source.reader()?);
        let to = self.forward.wire_from(port.id)?;
        let to = self.ports.load().get(to.index())?.as_ref()?;
        direct.pause = direct.pause.saturating_sub(1);
        let is_wanted = port.is_direct() || to.is_direct();
        if !is_wanted
            || direct.pause > 0
            || port.is_tapped()
            || to.is_tapped()
            || to.is_faulted()
            || to.stalls.is_suspect(now)
        {
            return None;
        }
        let (store, routes, interrupts) = (&mut self.store, &mut self.routes, &mut self.interrupts);
        self.stopwatch.start(to, now);
        let moved = self.courier.visit(port.id, to, &*self.forward, now, |receiver, converter, delivery| {
            let outlet = &mut receiver.only_clear_lane()?.outlet;
            let terms = Terms { accepts: outlet.accepts, mtu: port.mtu().min(to.mtu()) };
            let mut done = Outcome::default();
            delivery.fault = direct.fill(reader, outlet.posted()?, terms, budget, store, &mut done).err();
            let (mut frames, mut bytes) = (done.frames, done.bytes);
            done.misfit.inspect(|(_, len)| (frames, bytes) = (frames + 1, bytes + len));
            if frames == 0 {
                return done.is_source_empty.then(Moved::default);
            }
            // Before delivery, so that whoever has seen a frame finds it counted.
            counters.frames.add(frames as u64);
            counters.bytes.add(bytes as u64);
            counters.direct_frames.add(done.frames as u64);
            port.limiter.charge(frames, bytes, now);
            outlet.publish_posted(done.frames, done.bytes);
            if let Some((offload, len)) = done.misfit {
                let batch = store.open(Budget::FULL);
                batch.push_pieces(offload, [SharedBytes::from(&direct.spare[..len])]);
                batch.snapshot();
                let sound = inspect(batch, requests, port.mtu(), routes);
                routes.drops().inspect(|drops| counters.add_drops(drops));
                routes.clear();
                receiver.deliver(batch.group(sound), to.mtu(), converter, delivery);
            }
            // As in `move_batch`.
            fence(Ordering::SeqCst);
            receiver.notify(interrupts);
            let cost = cost::of_frames(frames, bytes) + cost::of_descriptors(done.descriptors);
            Some(Moved { frames, cost, has_more: !done.is_source_empty })
        })?;
        self.stopwatch.lap(to, Access::Writing, None, now);
        if moved.frames > 0 {
            self.interrupts.ring();
            counters.batches.add(1);
            counters.times_full.add(moved.has_more.into());
            counters.cost.add(moved.cost);
        }
        Some(moved)
    }
}

impl Direct {
    /// Reads until the source, the buffers or the budget run out, or up to the first misfit.
    fn fill(
        &mut self,
        reader: &mut dyn Reader,
        posted: &mut dyn PostedBuffers,
        terms: Terms,
        budget: Budget,
        store: &mut BatchStore,
        done: &mut Outcome,
    ) -> Result<(), Fault> {
        // One byte too many is enough to count a frame as oversize.
        self.spare.resize(MAX_FRAME + 1, 0);
        while done.frames < budget.frames && done.bytes < budget.bytes && done.descriptors < budget.descriptors {
            let before = done.frames;
            let wanted = self.expected.clamp(LEAST_EXPECTED, MAX_FRAME);
            let walked = posted.lend(wanted, &mut |rooms| self.read(reader, rooms, terms, store, done))?;
            done.descriptors += walked;
            if done.frames == before {
                break;
            }
        }
        Ok(())
    }

    fn read(
        &mut self,
        reader: &mut dyn Reader,
        rooms: &[SharedBytesMut<'_>],
        terms: Terms,
        store: &mut BatchStore,
        done: &mut Outcome,
    ) -> Option<Filled> {
        let capacity = rooms.iter().map(|room| room.len()).sum();
        let (front, spill) = SharedBytesMut::from(&mut self.spare[..]).split_at(capacity);
        let Some((offload, len)) = reader.read_into(rooms, spill) else {
            done.is_source_empty = true;
            return None;
        };
        self.expected = (self.expected - self.expected / 64).max(len + len / 4);
        let pieces = rooms.iter().scan(len, |left, room| {
            let piece = room.as_readable().split_at(*left).0;
            *left -= piece.len();
            (!piece.is_empty()).then_some(piece)
        });
        if len <= capacity {
            if let Some(offload) = terms.check(offload, len, pieces.clone(), store) {
                (done.frames, done.bytes) = (done.frames + 1, done.bytes + len);
                return Some((offload, len));
            }
            self.pause = PAUSE;
        }
        pieces.fold(front, |rest, piece| rest.split_at(rest.fill(piece)).1);
        done.misfit = Some((offload, len.min(self.spare.len())));
        None
    }
}

impl Terms {
    /// The header that the receiver gets, if it can have the frame as it is.
    fn check<'m>(
        self,
        offload: Offload,
        len: usize,
        pieces: impl Iterator<Item = SharedBytes<'m>>,
        store: &'m mut BatchStore,
    ) -> Option<Offload> {
        if !offload.is_requested() && (HEADER..=HEADER + self.mtu).contains(&len) {
            return Some(offload);
        }
        let batch = store.open(Budget::FULL);
        batch.push_pieces(offload, pieces);
        batch.snapshot();
        inspect_frame(batch, 0, self.accepts, self.mtu).ok()?;
        may_pass_unfinished(batch.frame(0), self.accepts).then(|| *batch.frame(0).offload())
    }
}
