//! Carries a port's counters, backlogs, delay line and stages over to another switch. Both must be on hold.

use std::collections::BTreeMap;
use std::time::Duration;

use super::PortHandle;
use crate::offload::Offload;
use crate::{BatchStore, Budget, DropReason, FrameGroup, Stage, Tick, Traffic};

impl PortHandle {
    /// The state of each stage that has any, by its name.
    pub fn save_stages(&self) -> BTreeMap<String, Vec<u8>> {
        let save = |(name, stage): &(&str, Box<dyn Stage>)| Some(((*name).to_owned(), stage.save()?));
        self.shared().stages.change(|stages| stages.iter().filter_map(save).collect())
    }

    /// Call once the port is configured.
    pub fn restore_stages<'a>(&self, saved: impl Fn(&str) -> Option<&'a [u8]>) {
        self.shared().stages.change(|stages| {
            for (name, stage) in stages {
                if let Some(Err(cause)) = saved(name).map(|saved| stage.restore(saved)) {
                    self.log().alert(format_args!("{name} starts afresh: {cause}"));
                }
            }
        });
    }

    /// Every frame that waits for the port's buffers, each behind its queue's number.
    pub fn export_backlogs(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        let write = |queue: u16, offload, frame: &[u8]| write_record(&mut bytes, &queue.to_le_bytes(), offload, frame);
        self.shared().receiver().visit_backlogs(write);
        bytes
    }

    /// Call once the port's sinks have started.
    pub fn import_backlogs(&self, bytes: &[u8]) {
        let now = Tick::now();
        read_records(bytes, |queue, frame| {
            let mut receiver = self.shared().receiver();
            match receiver.output(u16::from_le_bytes(queue)).map(|output| output.backlog.hold(self.id(), frame, 0, now))
            {
                Some(refused) => receiver.refuse(refused, DropReason::BacklogFull),
                None => receiver.refuse(1, DropReason::ReceiverStopped),
            }
        });
        self.switch().assign_drainers(self.shared());
    }

    /// Appends every frame of the port's delay line, each behind the nanoseconds that it had yet to wait at `held_at`.
    pub fn export_delayed(&self, held_at: Tick, bytes: &mut Vec<u8>) {
        for (wait, offload, frame) in self.shared().delay_line().iter(held_at) {
            write_record(bytes, &(wait.as_nanos() as u64).to_le_bytes(), offload, frame);
        }
    }

    /// Call once the port's sinks have started. The pause does not count as waiting, so no burst follows it.
    pub fn import_delayed(&self, bytes: &[u8]) {
        let port = self.shared();
        let now = Tick::now();
        let mut line = port.delay_line();
        read_records(bytes, |wait, frames| {
            for frame in frames {
                line.push(port.id, frame, now + Duration::from_nanos(u64::from_le_bytes(wait)));
            }
        });
        line.settle();
        drop(line);
        if !port.receiver().has_queues() {
            port.discard_delayed(DropReason::ReceiverStopped);
        }
        port.review_pacing();
        self.switch().assign_line_drainer(port);
    }

    /// Adds to the counters, as `local_report` gave them in the other switch.
    pub fn import_counters(&self, ingress: &Traffic, egress: &Traffic) {
        let mut state = self.switch();
        let totals = &mut state.port(self.id()).carried;
        totals[0].add(ingress);
        totals[1].add(egress);
    }
}

/// A record is a prefix, the frame's virtio header, its length and its bytes. Numbers are little-endian.
fn write_record(bytes: &mut Vec<u8>, prefix: &[u8], offload: Offload, frame: &[u8]) {
    let (first, last) = offload.to_words();
    let len = frame.len() as u32;
    for part in [prefix, &first.to_le_bytes(), &last.to_le_bytes(), &len.to_le_bytes(), frame] {
        bytes.extend_from_slice(part);
    }
}

fn read_records<const PREFIX: usize>(mut bytes: &[u8], mut visit: impl FnMut([u8; PREFIX], FrameGroup<'_>)) {
    let mut store = None;
    while let Some((&prefix, rest)) = bytes.split_first_chunk()
        && let Some((offload, rest)) = rest.split_at_checked(Offload::LEN)
        && let Some((&len, rest)) = rest.split_first_chunk()
        && let Some((frame, rest)) = rest.split_at_checked(u32::from_le_bytes(len) as usize)
    {
        let batch = store.get_or_insert_with(BatchStore::default).open(Budget::FULL);
        batch.push(offload.into(), frame.into());
        visit(prefix, batch.snapshot());
        bytes = rest;
    }
}
