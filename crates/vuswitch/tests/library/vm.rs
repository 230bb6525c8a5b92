//! A guest of this process, handed to the library as plain regions and ring addresses.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, eventfd};
use vuswitch::{Memory, Port, Queue, Region, Switch};
use vuswitch_guest_driver::traffic::TrafficFlow;
use vuswitch_guest_driver::{self as driver, DriverRing, DriverRx, DriverTx, QueueConfig, feature};

pub const SPLIT: u64 = feature::VERSION_1 | feature::MRG_RXBUF | feature::EVENT_IDX;
pub const PACKED: u64 = SPLIT | feature::RING_PACKED;
pub const RAM_AT: u64 = 1 << 30;
pub const RAM_LEN: usize = 4 << 20;

pub struct Vm {
    pub port: Port,
    pub ram: driver::DriverRegion,
    pub features: u64,
    pub queues: [Queue; 2],
    pub rx: DriverRx,
    pub tx: DriverTx,
}

/// The memory, whose keeper holds a clone of `witness`.
pub fn lend(ram: &driver::DriverRegion, witness: &Arc<()>) -> Memory {
    let host_address = std::ptr::with_exposed_provenance_mut(ram.span().host_address() as usize);
    let region = Region { guest_address: RAM_AT, host_address, len: RAM_LEN };
    // SAFETY: the keeper's clone keeps the region mapped, and the driver makes no reference into it.
    unsafe { Memory::from_regions(&[region], (ram.clone(), witness.clone())) }
}

fn describe(ring: &mut DriverRing) -> Queue {
    let kick: OwnedFd = eventfd(0, EventfdFlags::CLOEXEC).unwrap();
    let areas = [ring.descriptor_area(), ring.driver_area(), ring.device_area()].map(|area| area.guest_address());
    let queue = Queue::from_addresses(ring.size(), areas, &kick).unwrap();
    ring.set_doorbell(move || _ = rustix::io::write(&kick, &1u64.to_ne_bytes()));
    queue
}

impl Vm {
    pub fn boot(switch: &Switch, features: u64) -> Self {
        assert_eq!(features & !vuswitch::features(), 0);
        let ram = driver::DriverRegion::new(RAM_AT, RAM_LEN).unwrap();
        let mut buffers = ram.span();
        let mut rings = buffers.take(1 << 20);
        let mut rx = DriverRx::new(&QueueConfig::default(), features, &mut rings, &mut buffers);
        let mut tx = DriverTx::new(&QueueConfig::default(), features, &mut rings, &mut buffers);
        let queues = [describe(&mut rx.ring), describe(&mut tx.ring)];
        rx.refill();
        let mut port = switch.add_port("vm", lend(&ram, &Arc::default())).unwrap();
        (0..).zip(queues.clone()).for_each(|(index, queue)| port.start_queue(index, features, queue).unwrap());
        Self { port, ram, features, queues, rx, tx }
    }
}

pub fn flow() -> TrafficFlow {
    TrafficFlow::new([2, 0, 0, 0, 0, 1], [2, 0, 0, 0, 0, 2], 300)
}

#[track_caller]
pub fn until(mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < Duration::from_secs(30), "it never happened");
        std::thread::yield_now();
    }
}

/// Sends `count` more frames, and checks that all so far have arrived intact.
#[track_caller]
pub fn carry(flow: &mut TrafficFlow, from: &mut DriverTx, to: &mut DriverRx, count: u64, mut meanwhile: impl FnMut()) {
    let total = flow.sent() + count;
    until(|| {
        let room = (total - flow.sent()).min(128u64.saturating_sub(flow.under_way() as u64));
        flow.send(from, room as usize).unwrap();
        meanwhile();
        flow.receive(to).unwrap();
        flow.sent() == total && flow.under_way() == 0
    });
    let report = flow.report();
    assert_eq!((report.frames, report.lost, report.corrupt, report.foreign), (total, 0, 0, 0));
}
