//! The part of a batch that is left to its sender's later turns, so that no flood holds up the other ports.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use super::{Inlet, Moved, Pump};
use crate::frame::Retagging;
use crate::offload::Offload;
use crate::port::{Access, SharedPort};
use crate::worker::cost;
use crate::{BATCH, Batch, Budget, DropReason, Routes, Tick};

pub(crate) struct Remainder {
    /// Private copies, each at its place in the batch. One that nobody waits for is empty.
    frames: Vec<(Offload, Vec<u8>)>,
    receivers: VecDeque<Portion>,
    vlans: [u16; BATCH],
}

struct Portion {
    port: Arc<SharedPort>,
    frames: u64,
    /// Those that lose their tag, and those that get one.
    retagged: Option<[u64; 2]>,
}

impl Remainder {
    #[cold]
    pub(super) fn new<'p>(
        batch: &Batch<'_>,
        routes: &Routes,
        receivers: impl Iterator<Item = (&'p Arc<SharedPort>, u64)>,
    ) -> Box<Self> {
        let mut vlans = [0; BATCH];
        let share = |(port, frames): (&Arc<SharedPort>, u64)| {
            let how = routes.retagging(port.id).inspect(|how| vlans = *how.vlans);
            Portion { port: port.clone(), frames, retagged: how.map(|how| [how.stripped, how.tagged]) }
        };
        let receivers: VecDeque<_> = receivers.map(share).collect();
        let wanted = receivers.iter().fold(0, |all, share| all | share.frames);
        let frames = batch.group(batch.all()).with_bits().map(|(bit, frame)| match bit & wanted {
            0 => (Offload::NONE, Vec::new()),
            _ => (*frame.offload(), frame.to_vec()),
        });
        Box::new(Self { frames: frames.collect(), receivers, vlans })
    }

    /// For a sender that has stopped.
    pub fn discard(self) {
        for Portion { port, frames, .. } in self.receivers {
            port.receiver().refuse(frames.count_ones() as usize, DropReason::NoDestination);
        }
    }
}

impl Pump {
    /// Serves the next receivers of the inlet's remainder.
    #[inline(never)]
    pub fn resume_batch(&mut self, inlet: &mut Inlet, now: Tick) -> Moved {
        let Some(mut rest) = inlet.rest.take() else { return Moved::default() };
        let batch = self.store.open(Budget::FULL);
        rest.frames.iter().for_each(|(offload, bytes)| batch.push_pieces(*offload, [bytes[..].into()]));
        batch.snapshot();
        let mut moved = Moved { frames: batch.len(), cost: 0, has_more: true };
        while moved.cost < cost::LONGEST_BATCH
            && let Some(Portion { port, frames, retagged }) = rest.receivers.pop_front()
        {
            let how = retagged.map(|[stripped, tagged]| Retagging { stripped, tagged, vlans: &rest.vlans });
            self.stopwatch.start(&port, now);
            moved.cost += self.courier.deliver(inlet.port.id, &port, batch.group(frames), how, &*self.forward, now);
            // As in `move_batch`.
            fence(Ordering::SeqCst);
            port.receiver().notify(&mut self.interrupts);
            self.stopwatch.lap(&port, Access::Writing, None, now);
            moved.cost += cost::RECEIVER;
        }
        self.interrupts.ring();
        inlet.counters.cost.add(moved.cost);
        inlet.rest = Some(rest).filter(|rest| !rest.receivers.is_empty());
        moved
    }
}
