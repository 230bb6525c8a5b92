//! Carries a port's counters, backlogs and stages over to another switch. Both must be on hold.

use std::collections::BTreeMap;

use super::PortHandle;
use crate::offload::Offload;
use crate::{BatchStore, Budget, DropReason, Stage, Tick, Traffic};

/// Each frame has this before it: its queue, its virtio header and its length, all little-endian.
const RECORD: usize = 2 + Offload::LEN + 4;

impl PortHandle {
    /// The state of each stage that has any, by its name.
    pub fn save_stages(&self) -> BTreeMap<String, Vec<u8>> {
        let save = |(name, stage): &(&str, Box<dyn Stage>)| Some(((*name).to_owned(), stage.save()?));
        self.shared().stages.change(|stages| stages.iter().filter_map(save).collect())
    }

    /// Call once the port is configured.
    pub fn restore_stages(&self, saved: &BTreeMap<String, Vec<u8>>) {
        self.shared().stages.change(|stages| {
            for (name, stage) in stages {
                if let Some(Err(cause)) = saved.get(*name).map(|saved| stage.restore(saved)) {
                    self.log().alert(format_args!("{name} starts afresh: {cause}"));
                }
            }
        });
    }

    /// Every frame that waits for the port.
    pub fn export_backlogs(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.shared().receiver().visit_backlogs(|queue, offload, frame| {
            let (first, last) = offload.to_words();
            let len = frame.len() as u32;
            let parts =
                [&queue.to_le_bytes()[..], &first.to_le_bytes(), &last.to_le_bytes(), &len.to_le_bytes(), frame];
            parts.into_iter().for_each(|part| bytes.extend_from_slice(part));
        });
        bytes
    }

    /// Call once the port's sinks have started.
    pub fn import_backlogs(&self, mut bytes: &[u8]) {
        let mut store = BatchStore::default();
        let now = Tick::now();
        while let Some((&[q0, q1, ref offload @ .., l0, l1, l2, l3], rest)) = bytes.split_first_chunk::<RECORD>()
            && let Some((frame, rest)) = rest.split_at_checked(u32::from_le_bytes([l0, l1, l2, l3]) as usize)
        {
            let batch = store.open(Budget::FULL);
            let mut receiver = self.shared().receiver();
            batch.push(offload[..].into(), frame.into());
            match receiver
                .output(u16::from_le_bytes([q0, q1]))
                .map(|output| output.backlog.hold(self.id(), batch.snapshot(), 0, now))
            {
                Some(refused) => receiver.refuse(refused, DropReason::BacklogFull),
                None => receiver.refuse(1, DropReason::ReceiverStopped),
            }
            bytes = rest;
        }
        self.switch().assign_drainers(self.shared());
    }

    /// Adds to the counters, as `local_report` gave them in the other switch.
    pub fn import_counters(&self, ingress: &Traffic, egress: &Traffic) {
        let mut state = self.switch();
        let totals = &mut state.port(self.id()).carried;
        totals[0].add(ingress);
        totals[1].add(egress);
    }
}
