//! Finds a guest's area, and stands between the core and the guest's queues.

use std::sync::{Arc, Weak};

use vuswitch_core::{PortHandle, PortLog};
use vuswitch_virtio_net::{ByteMover, Placement, QueueSetup, SourceHook};
use vuswitch_virtqueue::{Backing, GuestMemory};

use crate::area::{AreaRegion, Leases};
use crate::counters::{BatchCounts, DeliveryPath, RemapCounters};
use crate::delivery;
use crate::transmit::{LeasingHook, RemapGuest};
use crate::view::HelperDevice;

#[derive(Clone)]
pub struct Swapper {
    swap_from: usize,
    tenant: Option<Arc<str>>,
    counters: Arc<RemapCounters>,
    log: PortLog,
    /// The memory that `region` was looked for in.
    memory: Weak<GuestMemory>,
    region: Option<AreaRegion>,
    is_migrating: bool,
}

impl Swapper {
    pub fn new(port: &PortHandle, swap_from: u16, tenant: Option<&str>) -> Self {
        Self {
            swap_from: swap_from.into(),
            tenant: tenant.map(Arc::from),
            counters: Arc::new(RemapCounters::of(port)),
            log: port.log().clone(),
            memory: Weak::new(),
            region: None,
            is_migrating: false,
        }
    }

    fn guest(&self) -> Option<RemapGuest> {
        let leases = Leases::new(self.region.clone()?);
        Some(RemapGuest { leases, tenant: self.tenant.clone(), is_migrating: self.is_migrating })
    }

    fn explain(&self, reason: DeliveryPath, why: &str) {
        if self.counters.should_explain(reason) {
            self.log.info(format_args!("remap copies instead of swapping: {why}"));
        }
    }
}

/// A guest's further areas are ordinary memory.
fn first_area<'a>(mut memory: impl Iterator<Item = Backing<'a>>) -> Result<AreaRegion, String> {
    let device = HelperDevice::find().ok_or("the kvm-helper module is not loaded")?;
    let (file, backing) = memory
        .find_map(|backing| Some((device.area(backing.file)?, backing)))
        .ok_or("the guest has no swap area; give it an ivshmem-plain device backed by /dev/kvm-helper")?;
    AreaRegion::open(file, backing).map_err(|error| format!("the guest's swap area cannot be attached: {error}"))
}

impl ByteMover for Swapper {
    fn fill<'a>(&mut self, placements: impl Iterator<Item = Placement<'a>>) {
        let mut counts = BatchCounts::default();
        match self.guest() {
            Some(receiver) => delivery::deliver(placements, receiver, self.swap_from, &mut counts),
            None => placements.for_each(|placement| {
                placement.copy();
                counts.add(DeliveryPath::NoArea);
            }),
        }
        self.counters.add(&counts);
        if counts.has(DeliveryPath::Layout) {
            self.explain(DeliveryPath::Layout, "a guest's driver does not keep each frame in area pages of its own");
        }
        if counts.has(DeliveryPath::NotFromArea) {
            self.explain(
                DeliveryPath::NotFromArea,
                "a frame was not sent from an area, or had to be converted or to wait",
            );
        }
    }

    fn prepare<'a>(&mut self, queue: &QueueSetup, memory: impl Iterator<Item = Backing<'a>>) {
        self.is_migrating = queue.log.is_some();
        if self.memory.as_ptr() != Arc::as_ptr(&queue.memory) {
            self.memory = Arc::downgrade(&queue.memory);
            self.region = first_area(memory).inspect_err(|why| self.explain(DeliveryPath::NoArea, why)).ok();
        }
    }

    fn source_hook(&self) -> Option<Box<dyn SourceHook>> {
        Some(Box::new(LeasingHook { sender: self.guest()?, header_leases: Leases::new(self.region.clone()?) }))
    }
}
