//! The part of a batch that is left to its sender's later turns, so that no flood holds up the other ports.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::frame::{Retagging, TagChanges};
use crate::offload::Offload;
use crate::port::SharedPort;
use crate::{BATCH, Batch, DropReason, FrameSet, Routes};

pub(crate) struct Remainder {
    /// Private copies, each at its place in the batch. One that nobody waits for is empty.
    pub(super) frames: Vec<(Offload, Vec<u8>)>,
    pub(super) receivers: VecDeque<WaitingReceiver>,
    pub(super) vlans: [u16; BATCH],
}

pub(super) struct WaitingReceiver {
    pub port: Arc<SharedPort>,
    pub frames: FrameSet,
    retagged: Option<TagChanges>,
}

impl WaitingReceiver {
    pub fn retagging<'r>(&self, vlans: &'r [u16; BATCH]) -> Option<Retagging<'r>> {
        self.retagged.map(|changes| Retagging { changes, vlans })
    }
}

impl Remainder {
    #[cold]
    pub(super) fn new<'p>(
        batch: &Batch<'_>,
        routes: &Routes,
        receivers: impl Iterator<Item = (&'p Arc<SharedPort>, FrameSet)>,
    ) -> Box<Self> {
        let mut vlans = [0; BATCH];
        let share = |(port, frames): (&Arc<SharedPort>, FrameSet)| {
            let how = routes.retagging(port.id);
            if let Some(how) = how {
                vlans = *how.vlans;
            }
            WaitingReceiver { port: port.clone(), frames, retagged: how.map(|how| how.changes) }
        };
        let receivers: VecDeque<_> = receivers.map(share).collect();
        let wanted = receivers.iter().fold(FrameSet::EMPTY, |all, share| all | share.frames);
        let frames = batch.group(batch.all()).with_bits().map(|(bit, frame)| match wanted.contains(bit) {
            false => (Offload::NONE, Vec::new()),
            true => (*frame.offload(), frame.to_vec()),
        });
        Box::new(Self { frames: frames.collect(), receivers, vlans })
    }

    /// For a sender that has stopped.
    pub fn discard(self) {
        for WaitingReceiver { port, frames, .. } in self.receivers {
            port.receiver().refuse(frames.count(), DropReason::NoDestination);
        }
    }
}
