//! What a transmit and a receive queue have in common.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use vuswitch_core::{Fault, InterruptLine, Interrupts};
use vuswitch_virtqueue::{DeviceRing, DirtyLog, GuestMemory, PackedRing, RingBase, RingError, RingLayout, UsedElement};

use crate::Features;

/// Everything that a queue runs on. To change any of it, stop the queue and start another.
#[derive(Clone)]
pub struct QueueSetup {
    /// For messages.
    pub number: u16,
    pub features: Features,
    pub memory: Arc<GuestMemory>,
    pub layout: RingLayout,
    pub base: RingBase,
    pub kick: Arc<OwnedFd>,
    pub call: Option<InterruptLine>,
    /// While the guest migrates: the log, and the address under which the ring's device area is logged.
    pub log: Option<(Arc<DirtyLog>, u64)>,
}

/// Where a queue stands. It is up to date between batches.
#[derive(Clone, Default)]
pub struct QueuePosition(Arc<AtomicU16>);

impl QueuePosition {
    pub fn get(&self) -> u16 {
        self.0.load(Relaxed)
    }
}

impl QueueSetup {
    pub(crate) fn is_packed(&self) -> bool {
        self.features.contains(Features::RING_PACKED)
    }

    /// Call when the front end has been told a stopped ring's position, to pass it on to another back end.
    pub fn hand_over(&self) {
        if self.is_packed() {
            PackedRing::hand_over(&self.memory, self.layout);
            self.log_ring();
        }
    }

    /// Whether the driver has written nothing that we can see to the ring's first descriptor or index.
    pub fn looks_unused(&self) -> bool {
        let is_zero = |address, len| {
            let mut copy = [0; 4];
            self.memory
                .bytes(address, len)
                .map(|bytes| vuswitch_core::SharedBytesMut::from(&mut copy[..]).fill(bytes.as_readable()));
            copy == [0; 4]
        };
        is_zero(self.layout.descriptors.wrapping_add(8), 4) && (self.is_packed() || is_zero(self.layout.driver, 4))
    }

    /// Logs all of the ring that a device writes. It is a page or two, and saves tracking each store.
    #[inline]
    fn log_ring(&self) {
        if let Some((log, device_address)) = &self.log {
            let [descriptors, _, device] = self.layout.areas(self.features.of_ring());
            log.mark(*device_address, device.end - device.start);
            if self.is_packed() {
                log.mark(descriptors.start, descriptors.end - descriptors.start);
            }
        }
    }
}

pub(crate) struct Virtqueue<R: DeviceRing> {
    pub ring: R,
    pub setup: QueueSetup,
    /// Finished with, but not yet published.
    pub used: Vec<UsedElement>,
    pub recent_region: usize,
    position: QueuePosition,
}

impl<R: DeviceRing> Virtqueue<R> {
    pub fn open(setup: QueueSetup, position: &QueuePosition) -> Result<Self, RingError> {
        let ring = R::open(&setup.memory, setup.layout, setup.features.of_ring(), setup.base)?;
        setup.log_ring();
        position.0.store(ring.position(), Relaxed);
        Ok(Self { ring, setup, used: Vec::new(), recent_region: 0, position: position.clone() })
    }

    #[inline]
    pub fn publish(&mut self) {
        if !self.used.is_empty() {
            self.ring.publish(&self.used);
            self.used.clear();
            self.position.0.store(self.ring.position(), Relaxed);
            self.setup.log_ring();
        }
    }

    pub fn arm(&mut self, cursor: u16) -> bool {
        let may_sleep = self.ring.arm(cursor);
        self.setup.log_ring();
        may_sleep && !self.setup.is_lost()
    }

    pub fn disarm(&mut self) {
        self.ring.request_kick(None);
        self.setup.log_ring();
    }

    #[inline]
    pub fn notify(&mut self, interrupts: &mut Interrupts) {
        if self.ring.wants_interrupt()
            && let Some(call) = &self.setup.call
        {
            interrupts.add_line(call);
        }
    }
}

impl QueueSetup {
    #[inline]
    fn is_lost(&self) -> bool {
        self.memory.is_lost(self.log.as_ref().map(|(log, _)| &**log))
    }

    /// Lost memory reads as zeroes, so it explains any other error.
    #[inline]
    pub(crate) fn verdict(&self, outcome: Result<(), RingError>) -> Result<(), Fault> {
        match &self.log {
            _ if self.is_lost() => Err(RingError::MemoryLost),
            Some((log, _)) if log.has_missed_a_page() => Err(RingError::LogTooShort),
            _ => outcome,
        }
        .map_err(|error| error.in_queue(self.number))
    }
}
