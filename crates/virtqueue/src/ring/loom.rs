//! The real rings against a driver on another thread, in every order that the memory model allows.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use loom::sync::atomic::fence;
use loom::thread;
use vuswitch_core::Notifier;

use super::words::{self, AtomicU16, AtomicU32, AtomicU64, Words};
use super::{DeviceRing, PackedRing, RingBase, RingLayout, SplitRing, UsedElement};
use crate::RingFeatures;

const LAYOUT: RingLayout = RingLayout { size: 2, descriptors: 0x1000, driver: 0x2000, device: 0x3000 };
const BUFFER: u64 = 0x4000;
const LEN: u32 = 60;

thread_local! {
    static NOTIFIER: RefCell<Notifier> = RefCell::default();
}

fn array<T: Default + 'static>(address: u64, count: usize) -> Words<T> {
    Words::new(&Arc::default(), address, count).unwrap()
}

/// The driver's side of a ring's first buffer, as the specification has it. Interrupts start off.
trait ModelDriver: Send + 'static {
    type Device: DeviceRing;
    const FEATURES: RingFeatures;

    fn new(has_event_index: bool) -> Self;
    fn offer(&self);
    fn must_kick(&self) -> bool;
    fn enable_interrupts(&self);
    /// The length that the device wrote, once it has used the buffer.
    fn used(&self) -> Option<u32>;
}

struct SplitDriver {
    descriptors: Words<AtomicU64>,
    available_header: Words<AtomicU16>,
    used_header: Words<AtomicU16>,
    used: Words<AtomicU32>,
    /// `used_event` and `avail_event`.
    events: Option<[Words<AtomicU16>; 2]>,
}

impl ModelDriver for SplitDriver {
    type Device = SplitRing;
    const FEATURES: RingFeatures = RingFeatures::empty();

    fn new(has_event_index: bool) -> Self {
        let driver = Self {
            descriptors: array(LAYOUT.descriptors, 4),
            available_header: array(LAYOUT.driver, 2),
            used_header: array(LAYOUT.device, 2),
            used: array(LAYOUT.device + 4, 4),
            events: has_event_index.then(|| [array(LAYOUT.driver + 8, 1), array(LAYOUT.device + 20, 1)]),
        };
        driver.interrupt_word().store(1, Relaxed);
        driver
    }

    fn offer(&self) {
        self.descriptors[0].store(BUFFER, Relaxed);
        self.descriptors[1].store(LEN.into(), Relaxed);
        self.available_header[1].store(1, Release);
    }

    fn must_kick(&self) -> bool {
        self.events.as_ref().map_or(&self.used_header, |events| &events[1])[0].load(Relaxed) == 0
    }

    fn enable_interrupts(&self) {
        self.interrupt_word().store(0, Relaxed);
    }

    fn used(&self) -> Option<u32> {
        (self.used_header[1].load(Acquire) == 1).then(|| self.used[1].load(Relaxed))
    }
}

impl SplitDriver {
    /// As a flag or as an index, 0 asks for an interrupt at the first buffer, and 1 does not.
    fn interrupt_word(&self) -> &AtomicU16 {
        &self.events.as_ref().map_or(&self.available_header, |events| &events[0])[0]
    }
}

struct PackedDriver {
    descriptors: Words<AtomicU64>,
    driver_events: Words<AtomicU32>,
    device_events: Words<AtomicU32>,
    has_event_index: bool,
}

const EVENTS_OFF: u32 = 1 << 16;
const EVENT_AT_FIRST_SLOT: u32 = 2 << 16 | 1 << 15;

impl ModelDriver for PackedDriver {
    type Device = PackedRing;
    const FEATURES: RingFeatures = RingFeatures::RING_PACKED;

    fn new(has_event_index: bool) -> Self {
        let driver_events = array::<AtomicU32>(LAYOUT.driver, 1);
        let device_events = array(LAYOUT.device, 1);
        driver_events[0].store(EVENTS_OFF, Relaxed);
        Self { descriptors: array(LAYOUT.descriptors, 4), driver_events, device_events, has_event_index }
    }

    fn offer(&self) {
        const AVAILABLE: u64 = 1 << 55;
        self.descriptors[0].store(BUFFER, Relaxed);
        self.descriptors[1].store(AVAILABLE | u64::from(LEN), Release);
    }

    fn must_kick(&self) -> bool {
        let events = self.device_events[0].load(Relaxed);
        events >> 16 == 0 || (self.has_event_index && events == EVENT_AT_FIRST_SLOT)
    }

    fn enable_interrupts(&self) {
        self.driver_events[0].store(if self.has_event_index { EVENT_AT_FIRST_SLOT } else { 0 }, Relaxed);
    }

    fn used(&self) -> Option<u32> {
        Some(self.descriptors[1].load(Acquire)).filter(|word| word >> 63 == 1).map(|word| word as u32)
    }
}

/// Whether the buffer goes unnoticed, when the device goes to sleep just as it is offered.
fn loses_a_kick<D: ModelDriver>(driver: D, mut device: D::Device) -> bool {
    device.request_kick(None);
    let guest = thread::spawn(move || {
        driver.offer();
        fence(SeqCst);
        driver.must_kick()
    });
    let sleeps = device.arm(device.cursor());
    if !sleeps {
        let (_, descriptor) = device.pop().unwrap().expect("the buffer that keeps the device awake is there");
        assert_eq!((descriptor.address, descriptor.len), (BUFFER, LEN));
    }
    !guest.join().unwrap() && sleeps
}

/// Whether the buffer goes unnoticed, when the driver goes to sleep just as it is used.
fn loses_an_interrupt<D: ModelDriver>(driver: D, mut device: D::Device) -> bool {
    driver.offer();
    let (chain, _) = device.pop().unwrap().unwrap();
    let guest = thread::spawn(move || {
        driver.enable_interrupts();
        fence(SeqCst);
        let used = driver.used();
        assert!(used.is_none_or(|len| len == LEN - 1));
        used.is_none()
    });
    device.publish(&[UsedElement::new(chain, LEN as usize - 1, false)]);
    if words::has_fences() {
        // The poll loop cannot notify a queue but through this, which it calls once for all the queues of a batch.
        NOTIFIER.with_borrow_mut(|notifier| _ = notifier.after_fence());
    }
    let interrupts = device.wants_interrupt();
    guest.join().unwrap() && !interrupts
}

/// With and without `EVENT_IDX`, no execution loses the buffer, and one does once the device has no fences.
fn check<D: ModelDriver>(loses: fn(D, D::Device) -> bool) {
    for (event_index, has_fences) in
        [RingFeatures::empty(), RingFeatures::EVENT_IDX].into_iter().flat_map(|it| [(it, true), (it, false)])
    {
        let was_lost = Arc::new(AtomicBool::new(false));
        let record = was_lost.clone();
        loom::model(move || {
            words::reset(has_fences);
            let driver = D::new(event_index == RingFeatures::EVENT_IDX);
            let device =
                DeviceRing::open(&Arc::default(), LAYOUT, D::FEATURES | event_index, RingBase::Claimed(1 << 15));
            record.fetch_or(loses(driver, device.unwrap()), Relaxed);
        });
        assert_eq!(was_lost.load(Relaxed), !has_fences, "{event_index:?}, fences: {has_fences}");
    }
}

#[test]
fn a_split_ring_loses_a_kick_only_without_the_fence() {
    check::<SplitDriver>(loses_a_kick);
}

#[test]
fn a_packed_ring_loses_a_kick_only_without_the_fence() {
    check::<PackedDriver>(loses_a_kick);
}

#[test]
fn a_split_ring_loses_an_interrupt_only_without_the_fence() {
    check::<SplitDriver>(loses_an_interrupt);
}

#[test]
fn a_packed_ring_loses_an_interrupt_only_without_the_fence() {
    check::<PackedDriver>(loses_an_interrupt);
}
