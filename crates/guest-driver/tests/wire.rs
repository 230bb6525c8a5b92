//! The driver over plain memory, with `virtio-queue` as a device that wires it to itself.

use std::fs::File;
use std::io::{Read, Write};

use virtio_queue::{Queue, QueueT};
use vm_memory::{FileOffset, GuestAddress, GuestMemoryMmap};
use vuswitch_guest_driver::traffic::TrafficFlow;
use vuswitch_guest_driver::{DriverHeader, DriverRegion, DriverRing, DriverRx, DriverTx, QueueConfig, feature};

const FRAME_LEN: usize = 100;

struct LoopbackDevice {
    memory: GuestMemoryMmap,
    rx: DriverRx,
    tx: DriverTx,
    device_rx: Queue,
    device_tx: Queue,
    flow: TrafficFlow,
}

fn device_side(ring: &DriverRing) -> Queue {
    let mut queue = Queue::new(ring.size()).unwrap();
    queue.try_set_desc_table_address(GuestAddress(ring.descriptor_area().guest_address())).unwrap();
    queue.try_set_avail_ring_address(GuestAddress(ring.driver_area().guest_address())).unwrap();
    queue.try_set_used_ring_address(GuestAddress(ring.device_area().guest_address())).unwrap();
    queue.set_ready(true);
    queue
}

impl LoopbackDevice {
    fn new(config: &QueueConfig, features: u64) -> Self {
        let region = DriverRegion::new(1 << 20, 2 * (config.ring_memory() + config.buffer_memory())).unwrap();
        let mut buffers = region.span();
        let file = FileOffset::new(File::from(region.file().try_clone_to_owned().unwrap()), 0);
        let ranges = [(GuestAddress(buffers.guest_address()), buffers.size(), Some(file))];
        let mut rings = buffers.take(2 * config.ring_memory());
        let mut rx = DriverRx::new(config, feature::VERSION_1 | features, &mut rings, &mut buffers);
        let tx = DriverTx::new(config, feature::VERSION_1 | features, &mut rings, &mut buffers);
        rx.refill();
        Self {
            memory: GuestMemoryMmap::from_ranges_with_files(ranges).unwrap(),
            device_rx: device_side(&rx.ring),
            device_tx: device_side(&tx.ring),
            rx,
            tx,
            flow: TrafficFlow::new([2, 0, 0, 0, 0, 1], [2, 0, 0, 0, 0, 2], FRAME_LEN),
        }
    }

    /// Sends `count` frames, lets `meddle` at them on the way, and verifies what arrives.
    fn carry(&mut self, count: usize, meddle: impl FnOnce(&mut Vec<Vec<u8>>)) {
        assert_eq!(self.flow.send(&mut self.tx, count).unwrap(), count);
        let mut frames = Vec::new();
        while let Some(chain) = self.device_tx.pop_descriptor_chain(&self.memory) {
            let head = chain.head_index();
            let mut bytes = Vec::new();
            chain.reader(&self.memory).unwrap().read_to_end(&mut bytes).unwrap();
            self.device_tx.add_used(&self.memory, head, 0).unwrap();
            frames.push(bytes.split_off(12));
        }
        meddle(&mut frames);
        for frame in frames {
            let chain = self.device_rx.pop_descriptor_chain(&self.memory).unwrap();
            let bytes = [&[0; 10][..], &1u16.to_le_bytes(), &frame].concat();
            let head = chain.head_index();
            chain.writer(&self.memory).unwrap().write_all(&bytes).unwrap();
            self.device_rx.add_used(&self.memory, head, bytes.len() as u32).unwrap();
        }
        self.flow.receive(&mut self.rx).unwrap();
    }

    /// Good, lost and corrupt frames.
    fn counts(&mut self) -> [u64; 3] {
        self.flow.give_up();
        let report = self.flow.report();
        [report.frames, report.lost, report.corrupt]
    }
}

#[test]
fn frames_pass_in_every_shape() {
    for (cuts, indirect_from) in [(vec![], None), (vec![5, 20], None), (vec![12, 1, 9], Some(0)), (vec![3; 4], Some(2))]
    {
        for features in [0, feature::IN_ORDER] {
            let mut wire = LoopbackDevice::new(
                &QueueConfig { size: 32, cuts: cuts.clone(), indirect_from, ..Default::default() },
                features,
            );
            for _ in 0..30 {
                wire.carry(7, |_| {});
            }
            assert_eq!(wire.counts(), [210, 0, 0]);
        }
    }
}

#[test]
fn a_change_to_any_byte_is_noticed() {
    for at in 0..FRAME_LEN {
        let mut wire = LoopbackDevice::new(&QueueConfig::default(), 0);
        wire.carry(3, |frames| frames[1][at] ^= 0x10);
        assert_eq!(wire.counts()[..2], [2, 1], "byte {at}");
    }
}

#[test]
fn frames_that_vanish_repeat_swap_or_change_length_are_counted() {
    let counts = |meddle: fn(&mut Vec<Vec<u8>>)| {
        let mut wire = LoopbackDevice::new(&QueueConfig::default(), 0);
        wire.carry(5, meddle);
        wire.counts()
    };
    assert_eq!(counts(|frames| drop(frames.remove(1))), [4, 1, 0]);
    assert_eq!(counts(|frames| frames.truncate(3)), [3, 2, 0]);
    assert_eq!(counts(|frames| frames.insert(1, frames[0].clone())), [5, 0, 1]);
    assert_eq!(counts(|frames| frames.swap(1, 2)), [4, 1, 1]);
    assert_eq!(counts(|frames| frames[2].push(0)), [4, 1, 1]);
}

#[test]
fn a_device_that_uses_a_buffer_twice_is_caught() {
    let mut wire = LoopbackDevice::new(&QueueConfig::default(), 0);
    wire.carry(1, |_| {});
    wire.device_tx.add_used(&wire.memory, 0, 0).unwrap();
    assert!(wire.tx.reclaim().unwrap_err().to_string().contains("did not hold"));
}

#[test]
fn in_order_one_used_entry_may_stand_for_a_batch() {
    let mut wire = LoopbackDevice::new(&QueueConfig::default(), feature::IN_ORDER);
    for _ in 0..5 {
        assert!(wire.tx.push(DriverHeader::default(), &[0; 60]).unwrap());
    }
    wire.tx.ring.publish();
    // The first entry names the third buffer, and the index moves on by three.
    wire.tx.ring.device_area().store32(4, 2);
    wire.tx.ring.device_area().store16(2, 3);
    assert_eq!(wire.tx.reclaim().unwrap(), 2);
}
