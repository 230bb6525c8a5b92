//! One queue under a driver whose every choice comes from a string of bytes. The fuzzer shares this file.
//!
//! While the driver is honest, one model predicts every frame, used entry and byte of memory, for both layouts.
//! Once it has scribbled on its ring, the device must still stay within the guest's memory and log what it writes.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arbitrary::Unstructured;
use vuswitch_core::offload::Offload;
use vuswitch_core::{Budget, Delivered, Fault, MAX_FRAME, Notifications, SharedBytes, Sink, Source};
use vuswitch_guest_driver::{DriverDescriptor, DriverHeader, DriverRing, PAGE, UsedChain, feature};
use vuswitch_virtio_net::QueuePosition;
use vuswitch_virtqueue::RingBase;

use crate::machine::{BUFFERS_AT, QueueFixture, REGION_LEN, RINGS_AT, layout_of, pattern};

const LARGEST_RING: usize = 32;
const LONGEST_CHAIN: usize = 8;
const TABLES_AT: usize = 3 * PAGE;

#[derive(Clone, Copy, Debug)]
pub struct QueueRole {
    pub is_packed: bool,
    pub is_receiving: bool,
    pub may_lie: bool,
}

enum DeviceQueue {
    Source(Box<dyn Source>),
    Sink(Box<dyn Sink>),
}

impl DeviceQueue {
    fn wake(&mut self) -> &mut dyn Notifications {
        match self {
            Self::Source(source) => &mut **source,
            Self::Sink(sink) => &mut **sink,
        }
    }
}

/// A buffer that the device holds.
struct OfferedBuffer {
    token: u32,
    slots: usize,
    /// As offsets from `BUFFERS_AT`.
    pieces: Vec<Range<usize>>,
}

impl OfferedBuffer {
    fn len(&self) -> usize {
        self.pieces.iter().map(Range::len).sum()
    }
}

struct RingScenario<'a> {
    machine: &'a mut QueueFixture,
    choices: Unstructured<'a>,
    kind: QueueRole,
    features: u64,
    is_logging: bool,
    is_honest: bool,
    ring: DriverRing,
    was_kicked: Arc<AtomicBool>,
    offered: VecDeque<OfferedBuffer>,
    next_token: u32,
    position: QueuePosition,
}

pub fn run(machine: &mut QueueFixture, kind: QueueRole, choices: &[u8]) {
    use feature::{CSUM, EVENT_IDX, INDIRECT_DESC, MRG_RXBUF, RING_PACKED, VERSION_1};
    let mut choices = Unstructured::new(choices);
    let optional = [CSUM, EVENT_IDX, INDIRECT_DESC, MRG_RXBUF, VERSION_1];
    let mut features = optional.into_iter().filter(|_| choices.arbitrary().unwrap()).sum();
    let mut size = choices.int_in_range(1..=LARGEST_RING as u16).unwrap();
    match kind.is_packed {
        true => features |= RING_PACKED | VERSION_1,
        false => size = 1 << size.ilog2(),
    }
    machine.reset();
    let mut ring = DriverRing::new(&mut machine.regions[0].span(), size, features);
    let was_kicked = Arc::default();
    let doorbell: Arc<AtomicBool> = Arc::clone(&was_kicked);
    ring.set_doorbell(move || doorbell.store(true, Relaxed));
    let is_logging = choices.arbitrary().unwrap();
    let is_honest = true;
    let (offered, next_token, position) = Default::default();
    let mut scenario = RingScenario {
        machine,
        choices,
        kind,
        features,
        is_logging,
        is_honest,
        ring,
        was_kicked,
        offered,
        next_token,
        position,
    };
    while !scenario.choices.is_empty() {
        if let Err(fault) = scenario.serve() {
            assert!(!scenario.is_honest, "an honest driver was stopped: {fault}");
            scenario.scribble();
        }
    }
}

impl RingScenario<'_> {
    fn below(&mut self, limit: usize) -> usize {
        self.choices.choose_index(limit).unwrap()
    }

    /// Up to `most`, but often around the lengths of headers.
    fn length(&mut self, most: usize) -> usize {
        let limit = [16, 100, 2000, most][self.below(4)];
        self.below(limit + 1)
    }

    /// Starts the queue, after a pause or with the stale base of a crash, and runs it for a while.
    fn serve(&mut self) -> Result<(), Fault> {
        let base = match self.next_token > 0 && self.below(2) == 0 {
            true => RingBase::Known(self.position.get()),
            false => RingBase::Claimed(self.ring.fresh_base() as u16),
        };
        let setup = self.machine.setup(self.features, layout_of(&self.ring), base, self.is_logging);
        let mut queue = self.watch_writes(|it| match it.kind.is_receiving {
            true => setup.into_sink(it.machine.mover(), &it.position).map(DeviceQueue::Sink),
            false => setup.into_source(&it.position).map(DeviceQueue::Source),
        })?;
        while !self.choices.is_empty() {
            match self.below(32) {
                0..16 => self.offer(),
                16..28 => self.turn(&mut queue)?,
                28..30 => self.sleep(&mut queue),
                30 if self.kind.may_lie => self.scribble(),
                _ => break,
            }
        }
        Ok(())
    }

    fn offer(&mut self) {
        let count = if self.below(2) == 0 { 1 } else { 1 + self.below(LONGEST_CHAIN) };
        let direct = match self.features & feature::INDIRECT_DESC != 0 && self.below(2) == 0 {
            true if self.kind.is_packed => 0,
            true => self.below(count),
            false => count,
        };
        let slots = count.min(direct + 1);
        if slots > self.ring.free().into() {
            return;
        }
        let piece = |_| {
            let len = self.length(2 * REGION_LEN);
            let start = self.below(2 * REGION_LEN - len + 1);
            start..start + len
        };
        let pieces: Vec<_> = (0..count).map(piece).collect();
        let flags = if self.kind.is_receiving { DriverDescriptor::WRITE } else { 0 };
        let describe = |piece: &Range<usize>| DriverDescriptor {
            address: BUFFERS_AT + piece.start as u64,
            len: piece.len() as u32,
            flags,
        };
        let mut chain: Vec<_> = pieces.iter().map(describe).collect();
        if direct < count {
            let at = TABLES_AT + self.next_token as usize % LARGEST_RING * LONGEST_CHAIN * DriverDescriptor::SIZE;
            let table = self.ring.write_table(&self.machine.regions[0].span(), at, &chain.split_off(direct));
            chain.push(table);
        }
        self.ring.add(&chain, self.next_token);
        self.ring.publish();
        self.offered.push_back(OfferedBuffer { token: self.next_token, slots, pieces });
        self.next_token += 1;
    }

    fn scribble(&mut self) {
        self.is_honest = false;
        let rings = self.machine.regions[0].span();
        let page = self.below(4) * PAGE;
        let at = page + self.below(if page == TABLES_AT { PAGE } else { 16 * usize::from(self.ring.size()) });
        let near = [RINGS_AT, BUFFERS_AT, BUFFERS_AT + 2 * REGION_LEN as u64, 0][self.below(4)];
        match self.below(4) {
            0 => rings.store16(at & !1, rings.load16(at & !1) ^ 1 << self.below(16)),
            1 => rings.store16(at & !1, self.choices.arbitrary().unwrap()),
            2 => rings.store64(at & !7, self.choices.arbitrary().unwrap()),
            _ => rings.store64(at & !15, near.wrapping_add_signed(self.choices.arbitrary::<i16>().unwrap().into())),
        }
    }

    /// A device that may sleep has seen every buffer, and is kicked for the next.
    fn sleep(&mut self, queue: &mut DeviceQueue) {
        let may_sleep = self.watch_writes(|_| queue.wake().arm());
        assert!(!self.is_honest || may_sleep || !self.offered.is_empty(), "an empty ring keeps the device awake");
        assert!(!self.is_honest || !may_sleep || self.offered.is_empty() || self.kind.is_receiving);
        let before = self.next_token;
        self.was_kicked.store(false, Relaxed);
        self.offer();
        assert!(!self.is_honest || !may_sleep || self.next_token == before || self.was_kicked.load(Relaxed));
        self.watch_writes(|_| queue.wake().disarm());
    }

    /// Every page that `work` changes must be in the log, and a source changes only its ring.
    fn watch_writes<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        self.machine.log.clear();
        let before = self.machine.regions.each_ref().map(|region| region.span().to_vec());
        let result = work(self);
        let mut logged = None;
        for (span, before) in self.machine.regions.iter().map(|region| region.span()).zip(before) {
            let after = span.to_vec();
            let addresses = (span.guest_address()..).step_by(PAGE);
            let pages = before.chunks(PAGE).zip(after.chunks(PAGE)).zip(addresses);
            for (_, address) in pages.filter(|((before, after), _)| before != after) {
                let own = if self.kind.is_packed { self.ring.descriptor_area() } else { self.ring.device_area() };
                let is_own = [own, self.ring.device_area()].iter().any(|area| area.guest_address() == address);
                assert!(is_own || self.kind.is_receiving && (address >= BUFFERS_AT || !self.is_honest));
                let logged = logged.get_or_insert_with(|| self.machine.log.pages());
                assert!(!self.is_logging || logged.contains(&(address / PAGE as u64)), "{address:#x} is not logged");
            }
        }
        result
    }

    fn turn(&mut self, queue: &mut DeviceQueue) -> Result<(), Fault> {
        let wants_interrupt = self.below(2) == 0;
        match wants_interrupt {
            true => self.ring.interrupt_after(0),
            false => self.ring.disable_interrupts(),
        }
        let expected = self.watch_writes(|it| match queue {
            DeviceQueue::Source(source) => it.transmit(&mut **source),
            DeviceQueue::Sink(sink) => it.receive(&mut **sink),
        })?;
        let interrupts = self.machine.interrupts(queue.wake());
        let used: Vec<_> = std::iter::from_fn(|| self.ring.pop().ok()?).collect();
        if self.is_honest {
            assert_eq!(used, expected);
            assert!(interrupts || !wants_interrupt || used.is_empty(), "an interrupt was lost");
        }
        Ok(())
    }

    fn transmit(&mut self, source: &mut dyn Source) -> Result<Vec<UsedChain>, Fault> {
        let budget = Budget { frames: 1 + self.below(LARGEST_RING), ..Budget::FULL };
        let mover = self.machine.mover();
        let header_len = DriverHeader::len_for(self.features);
        let batch = self.machine.store.open(budget);
        let outcome = source.take(batch);
        assert!(batch.len() <= budget.frames);
        assert!(!self.is_honest || batch.len() == self.offered.len() || !batch.has_room(), "a frame was left behind");
        let mut used = Vec::new();
        for frame in batch.snapshot() {
            for span in frame.origin() {
                mover.assert_inside(span);
            }
            assert!(frame.len() <= MAX_FRAME + 1);
            if self.is_honest {
                let OfferedBuffer { token, pieces, .. } = self.offered.pop_front().expect("the frame was sent");
                let sent = pieces.into_iter().map(|piece| &pattern()[piece]).collect::<Vec<_>>().concat();
                let (header, bytes) = sent.split_at(header_len.min(sent.len()));
                assert!(frame.to_vec() == bytes[..bytes.len().min(MAX_FRAME + 1)]);
                let header = if self.features & feature::CSUM != 0 { header } else { &[] };
                assert!(bytes.is_empty() || *frame.offload() == Offload::read(header.into()));
                used.push(UsedChain { token, len: 0 });
            }
        }
        source.give_back();
        outcome.map(|()| used)
    }

    fn receive(&mut self, sink: &mut dyn Sink) -> Result<Vec<UsedChain>, Fault> {
        let count = 1 + self.length(63) % 64 / 4;
        let frames: Vec<_> = (0..count).map(|n| &pattern()[n + 1..][..14 + self.length(MAX_FRAME - 14)]).collect();
        let mut memory = self.machine.buffers();
        let mut done = Delivered::default();
        let cut = self.length(MAX_FRAME);
        let batch = self.machine.store.open(Budget::FULL);
        for &frame in frames.iter() {
            batch.push_pieces(Offload::NONE, <[_; 2]>::from(SharedBytes::from(frame).split_at(cut)))
        }
        sink.deliver(batch.snapshot(), &mut done)?;
        let (served, left) = frames.split_at(done.frames + done.too_big);
        let mut used = Vec::new();
        if self.is_honest {
            let mut expected = Delivered { descriptors: done.descriptors, ..Delivered::default() };
            for frame in served {
                match self.buffers_for(frame).expect("there was no room for a frame") {
                    0 => expected.too_big += 1,
                    buffers => {
                        self.land(frame, buffers, &mut memory, &mut used);
                        expected.frames += 1;
                        expected.bytes += frame.len();
                    }
                }
            }
            assert_eq!(done, expected);
            let is_spent = done.descriptors >= Budget::FULL.descriptors;
            assert!(is_spent || left.first().is_none_or(|frame| self.buffers_for(frame).is_none()));
            assert!(memory == self.machine.buffers(), "the guest's buffers hold something else");
        }
        Ok(used)
    }

    /// How many buffers a frame takes: 0 if it can never fit, and `None` if it has to wait.
    fn buffers_for(&self, frame: &[u8]) -> Option<usize> {
        let mut room = 0;
        let mut slots = 0;
        self.offered.iter().zip(1..).find_map(|(buffer, count)| {
            room += buffer.len();
            slots += buffer.slots;
            let is_last = self.features & feature::MRG_RXBUF == 0 || slots == usize::from(self.ring.size());
            (room >= DriverHeader::len_for(self.features) + frame.len()).then_some(count).or(is_last.then_some(0))
        })
    }

    fn land(&mut self, frame: &[u8], buffers: usize, memory: &mut [u8], used: &mut Vec<UsedChain>) {
        let header = [&[0; 10][..], &(buffers as u16).to_le_bytes()].concat();
        let mut rest = &[&header[..DriverHeader::len_for(self.features)], frame].concat()[..];
        for OfferedBuffer { token, pieces, .. } in self.offered.drain(..buffers) {
            let before = rest.len();
            for piece in pieces {
                let part = rest.split_off(..piece.len().min(rest.len())).unwrap();
                memory[piece][..part.len()].copy_from_slice(part);
            }
            used.push(UsedChain { token, len: (before - rest.len()) as u32 });
        }
    }
}
