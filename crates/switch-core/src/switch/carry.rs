//! Carries a port's counters and backlogs over to another switch. Both must be on hold.

use super::PortHandle;
use crate::offload::Offload;
use crate::{BatchStore, Budget, DropReason, Tick, Traffic};

/// Each frame has this before it: its queue, its virtio header and its length, all little-endian.
const RECORD: usize = 2 + Offload::LEN + 4;

impl PortHandle {
    /// Every frame that waits for the port.
    pub fn export_backlogs(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.shared().receiver().visit_backlogs(|queue, offload, frame| {
            let ((first, last), len) = (offload.to_words(), frame.len() as u32);
            let parts =
                [&queue.to_le_bytes()[..], &first.to_le_bytes(), &last.to_le_bytes(), &len.to_le_bytes(), frame];
            parts.into_iter().for_each(|part| bytes.extend_from_slice(part));
        });
        bytes
    }

    /// Call once the port's sinks have started.
    pub fn import_backlogs(&self, mut bytes: &[u8]) {
        let (mut store, now) = (BatchStore::default(), Tick::now());
        while let Some((&[q0, q1, ref offload @ .., l0, l1, l2, l3], rest)) = bytes.split_first_chunk::<RECORD>()
            && let Some((frame, rest)) = rest.split_at_checked(u32::from_le_bytes([l0, l1, l2, l3]) as usize)
        {
            let (batch, mut receiver) = (store.open(Budget::FULL), self.shared().receiver());
            batch.push(offload[..].into(), frame.into());
            match receiver
                .lane(u16::from_le_bytes([q0, q1]))
                .map(|lane| lane.backlog.hold(self.id(), batch.snapshot(), 0, now))
            {
                Some(refused) => receiver.refuse(refused, DropReason::BacklogFull),
                None => receiver.refuse(1, DropReason::ReceiverStopped),
            }
            bytes = rest;
        }
        self.switch().control().assign_drainers(self.shared());
    }

    /// Adds to the counters, as `local_report` gave them in the other switch.
    pub fn import_counters(&self, received: &Traffic, sent: &Traffic) {
        let mut control = self.switch().control();
        let totals = &mut control.port(self.id()).delegated;
        totals[0].add(received);
        totals[1].add(sent);
    }
}
