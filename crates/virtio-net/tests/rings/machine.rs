//! A small guest's memory, and the device's side of one queue in it.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::event::{EventfdFlags, eventfd};
use vuswitch_core::{BatchStore, Notifications, Notifier, SharedBytes};
use vuswitch_guest_driver::{self as driver, PAGE};
use vuswitch_virtio_net::{ByteMover, Features, Placement, QueueSetup};
use vuswitch_virtqueue::{DirtyLog, GuestMemory, GuestRegion, Mapping, RingBase, RingLayout};

/// Three pages for a ring, and one for indirect tables.
pub const RINGS_AT: u64 = 0x1000;
/// Two regions, of which the second starts where the first ends.
pub const BUFFERS_AT: u64 = 0x1_0000;
pub const REGION_LEN: usize = 4 * PAGE;

pub struct QueueFixture {
    pub regions: [driver::DriverRegion; 3],
    pub log: driver::DirtyBitmap,
    pub store: BatchStore,
    memory: Arc<GuestMemory>,
    notifier: Notifier,
    call: Arc<OwnedFd>,
}

fn map(region: &driver::DriverRegion) -> Mapping {
    Mapping::new(region.file(), 0, region.span().size() as u64).unwrap()
}

impl Default for QueueFixture {
    fn default() -> Self {
        let addresses = [RINGS_AT, BUFFERS_AT, BUFFERS_AT + REGION_LEN as u64];
        let regions = addresses.map(|address| driver::DriverRegion::new(address, REGION_LEN).unwrap());
        let mapped =
            regions.iter().map(|it| GuestRegion { address: it.span().guest_address(), mapping: map(it).into() });
        Self {
            memory: Arc::new(GuestMemory::new(mapped.collect())),
            regions,
            log: driver::DirtyBitmap::new(BUFFERS_AT + 2 * REGION_LEN as u64).unwrap(),
            store: BatchStore::default(),
            notifier: Notifier::default(),
            call: Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).unwrap()),
        }
    }
}

pub fn layout_of(ring: &driver::DriverRing) -> RingLayout {
    let areas = [ring.descriptor_area(), ring.driver_area(), ring.device_area()];
    let [descriptors, driver, device] = areas.map(|area| area.guest_address());
    RingLayout { size: ring.size().into(), descriptors, driver, device }
}

/// Bytes in which a slip by any distance shows.
pub fn pattern() -> &'static [u8] {
    static PATTERN: std::sync::LazyLock<Vec<u8>> = std::sync::LazyLock::new(|| {
        (0..1u32 << 17).map(|at| (at.wrapping_mul(at).wrapping_mul(0x9e37_79b9) >> 24) as u8).collect()
    });
    &PATTERN
}

impl QueueFixture {
    /// Clears the rings, and fills the buffers with the pattern.
    pub fn reset(&self) {
        self.regions[0].span().fill(0);
        for (region, bytes) in self.regions[1..].iter().zip(pattern().chunks(REGION_LEN)) {
            region.span().write(0, bytes);
        }
    }

    pub fn setup(&self, features: u64, layout: RingLayout, base: RingBase, is_logging: bool) -> QueueSetup {
        QueueSetup {
            number: 0,
            features: Features(features),
            memory: self.memory.clone(),
            layout,
            base,
            kick: self.call.clone(),
            call: Some(vuswitch_core::InterruptLine::Eventfd(self.call.clone())),
            log: is_logging.then(|| (Arc::new(DirtyLog::new(map(self.log.region()))), layout.device)),
        }
    }

    /// A copy of the buffers' regions.
    pub fn buffers(&self) -> Vec<u8> {
        [self.regions[1].span().to_vec(), self.regions[2].span().to_vec()].concat()
    }

    pub fn interrupts(&mut self, queue: &mut dyn Notifications) -> bool {
        queue.notify(self.notifier.after_fence());
        self.notifier.signal();
        rustix::io::read(&self.call, &mut [0; 8]).is_ok()
    }

    pub fn mover(&self) -> CheckedMover {
        CheckedMover(self.memory.clone())
    }
}

/// Copies frames, once it has seen that their rooms fit them and lie in the guest's memory.
pub struct CheckedMover(Arc<GuestMemory>);

impl CheckedMover {
    pub fn assert_inside(&self, span: SharedBytes<'_>) {
        let holds = |address| {
            let start = self.0.bytes(address, REGION_LEN).unwrap().as_readable().as_ptr().addr();
            span.as_ptr().addr() >= start && span.as_ptr().addr() + span.len() <= start + REGION_LEN
        };
        assert!(span.is_empty() || [RINGS_AT, BUFFERS_AT, BUFFERS_AT + REGION_LEN as u64].into_iter().any(holds));
    }
}

impl ByteMover for CheckedMover {
    fn fill<'a>(&mut self, placements: impl Iterator<Item = Placement<'a>>) {
        for placement in placements {
            for room in placement.destinations.iter() {
                self.assert_inside(room.as_readable());
            }
            let room: usize = placement.destinations.iter().map(|room| room.len()).sum();
            assert_eq!(room, placement.header_len + placement.frame.len());
            placement.copy();
        }
    }
}
