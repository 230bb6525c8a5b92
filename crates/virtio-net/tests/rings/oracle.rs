//! Split rings against `virtio-queue`, which serves a copy of the same ring.

use proptest::collection::vec;
use proptest::prelude::*;
use virtio_queue::{Queue, QueueT};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use vuswitch_core::{Budget, Delivered, Notifications, SharedBytes};
use vuswitch_guest_driver::{DriverDescriptor, PAGE, feature};
use vuswitch_virtio_net::QueuePosition;
use vuswitch_virtqueue::{RingBase, RingLayout};

use crate::for_all;
use crate::machine::{BUFFERS_AT, QueueFixture, REGION_LEN, RINGS_AT, pattern};

const HEADER: [u8; 12] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0];
const SIZE: u16 = 32;
const AVAILABLE: usize = PAGE;
const USED: usize = 2 * PAGE;
const TABLES: usize = 3 * PAGE;
const TABLE_LEN: usize = SIZE as usize * DriverDescriptor::SIZE;
const LAYOUT: RingLayout = RingLayout {
    size: SIZE as u32,
    descriptors: RINGS_AT,
    driver: RINGS_AT + AVAILABLE as u64,
    device: RINGS_AT + USED as u64,
};

#[derive(Clone, Debug)]
struct OracleCase {
    start: u16,
    /// With `EVENT_IDX`: how far from `start` the driver wants an interrupt.
    interrupt_at: Option<i16>,
    /// The order in which descriptors are taken.
    ids: Vec<u16>,
    /// Each chain's offsets and lengths, and how many of them come before an indirect table.
    chains: Vec<(Vec<(usize, usize)>, usize)>,
}

fn cases() -> impl Strategy<Value = OracleCase> {
    let start = prop_oneof![any::<u16>(), 65_528..=u16::MAX];
    let ids = Just(Vec::from_iter(0..SIZE)).prop_shuffle();
    let chain = (vec((0..2 * REGION_LEN - 3000, prop_oneof![0..16usize, 0..3000usize]), 1..=4), 0..6usize);
    (start, prop::option::of(-2..10i16), ids, vec(chain, 1..=8))
        .prop_map(|(start, interrupt_at, ids, chains)| OracleCase { start, interrupt_at, ids, chains })
}

impl OracleCase {
    fn features(&self) -> u64 {
        feature::VERSION_1 | feature::INDIRECT_DESC | self.interrupt_at.map_or(0, |_| feature::EVENT_IDX)
    }

    fn lay_out(&self, machine: &QueueFixture, flags: u16) {
        machine.reset();
        let rings = machine.regions[0].span();
        let mut ids = &self.ids[..];
        let link = |table_at: usize, chain: &[DriverDescriptor], ids: &[u16]| {
            for (index, &descriptor) in chain.iter().enumerate() {
                let next = ids[..chain.len()].get(index + 1);
                let flags = descriptor.flags | next.map_or(0, |_| DriverDescriptor::NEXT);
                let table = rings.part(table_at, TABLE_LEN);
                DriverDescriptor { flags, ..descriptor }.write_split(
                    &table,
                    ids[index].into(),
                    *next.unwrap_or(&0xbad),
                );
            }
        };
        for (number, (pieces, direct)) in self.chains.iter().enumerate() {
            let describe = |&(at, len)| DriverDescriptor { address: BUFFERS_AT + at as u64, len: len as u32, flags };
            let mut chain: Vec<_> = pieces.iter().map(describe).collect();
            // Every buffer holds a header and a frame.
            chain.last_mut().unwrap().len = chain.last().unwrap().len.max(26);
            if *direct < chain.len() {
                let at = TABLES + number * TABLE_LEN;
                let order: Vec<_> = [0].into_iter().chain(self.ids.iter().copied().filter(|&id| id != 0)).collect();
                link(at, &chain.split_off(*direct), &order);
                chain.push(DriverDescriptor::of(&rings.part(at, TABLE_LEN), DriverDescriptor::INDIRECT));
            }
            rings.store16(AVAILABLE + 4 + 2 * ((usize::from(self.start) + number) % usize::from(SIZE)), ids[0]);
            link(0, &chain, ids.split_off(..chain.len()).unwrap());
        }
        rings.store16(AVAILABLE + 2, self.start.wrapping_add(self.chains.len() as u16));
        let event = self.start.wrapping_add_signed(self.interrupt_at.unwrap_or(0));
        rings.store16(AVAILABLE + 4 + 2 * usize::from(SIZE), event);
        rings.store16(USED + 2, self.start);
    }
}

struct OracleQueue {
    memory: GuestMemoryMmap,
    queue: Queue,
}

impl OracleQueue {
    fn new(machine: &QueueFixture, case: &OracleCase) -> Self {
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(RINGS_AT), REGION_LEN)]).unwrap();
        memory.write_slice(&machine.regions[0].span().to_vec(), GuestAddress(RINGS_AT)).unwrap();
        let mut queue = Queue::new(SIZE).unwrap();
        queue.try_set_desc_table_address(GuestAddress(LAYOUT.descriptors)).unwrap();
        queue.try_set_avail_ring_address(GuestAddress(LAYOUT.driver)).unwrap();
        queue.try_set_used_ring_address(GuestAddress(LAYOUT.device)).unwrap();
        queue.set_event_idx(case.interrupt_at.is_some());
        queue.set_next_avail(case.start);
        queue.set_next_used(case.start);
        queue.set_ready(true);
        Self { memory, queue }
    }

    /// Uses every chain. `serve` gets the offset of each of its bytes, and says how many it wrote.
    fn drain(&mut self, mut serve: impl FnMut(Vec<usize>) -> usize) {
        while let Some(chain) = self.queue.pop_descriptor_chain(&self.memory) {
            let head = chain.head_index();
            let offsets = chain.flat_map(|it| ((it.addr().0 - BUFFERS_AT) as usize..).take(it.len() as usize));
            self.queue.add_used(&self.memory, head, serve(offsets.collect()) as u32).unwrap();
        }
    }

    fn assert_same_outcome(mut self, machine: &mut QueueFixture, ours: &mut dyn Notifications) {
        let mut index_and_entries = [0; 2 + 8 * SIZE as usize];
        self.memory.read_slice(&mut index_and_entries, GuestAddress(LAYOUT.device + 2)).unwrap();
        assert_eq!(machine.regions[0].span().part(USED + 2, index_and_entries.len()).to_vec(), index_and_entries);
        assert_eq!(machine.interrupts(ours), self.queue.needs_notification(&self.memory).unwrap());
    }
}

#[test]
fn a_transmit_ring_gives_what_virtio_queue_finds() {
    for_all(300, cases(), |machine, case| {
        case.lay_out(machine, 0);
        let mut oracle = OracleQueue::new(machine, &case);
        let mut expected = Vec::<Vec<u8>>::new();
        oracle.drain(|offsets| {
            expected.push(offsets[HEADER.len()..].iter().map(|&at| pattern()[at]).collect());
            0
        });
        assert_eq!(expected.len(), case.chains.len());

        let setup = machine.setup(case.features(), LAYOUT, RingBase::Claimed(!case.start), false);
        let mut source = setup.into_source(&QueuePosition::default()).unwrap();
        // The one that a predecessor may owe.
        machine.interrupts(&mut *source);
        let batch = machine.store.open(Budget::FULL);
        source.take(batch).unwrap();
        assert!(Vec::from_iter(batch.snapshot().into_iter().map(|frame| frame.to_vec())) == expected);
        source.give_back();
        oracle.assert_same_outcome(machine, &mut *source);
    });
}

#[test]
fn a_receive_ring_is_filled_where_virtio_queue_says() {
    for_all(300, (cases(), 14..9000usize), |machine, (case, longest)| {
        case.lay_out(machine, DriverDescriptor::WRITE);
        let mut oracle = OracleQueue::new(machine, &case);
        let mut expected = machine.buffers();
        let mut frames = Vec::new();
        oracle.drain(|offsets| {
            let frame = &pattern()[1 + frames.len()..][..longest.min(offsets.len() - HEADER.len())];
            for (&at, &byte) in offsets.iter().zip(HEADER.iter().chain(frame)) {
                expected[at] = byte;
            }
            frames.push(frame);
            HEADER.len() + frame.len()
        });

        let setup = machine.setup(case.features(), LAYOUT, RingBase::Claimed(!case.start), false);
        let mut sink = setup.into_sink(machine.mover(), &QueuePosition::default()).unwrap();
        let mut done = Delivered::default();
        machine.interrupts(&mut *sink);
        let batch = machine.store.open(Budget::FULL);
        for frame in frames {
            batch.push(SharedBytes::EMPTY, frame.into());
        }
        sink.deliver(batch.snapshot(), &mut done).unwrap();
        assert_eq!(done.frames, case.chains.len());
        assert!(machine.buffers() == expected);
        oracle.assert_same_outcome(machine, &mut *sink);
    });
}
