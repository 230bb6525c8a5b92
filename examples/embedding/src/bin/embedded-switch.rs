//! A VMM with two guests and a switch of its own. No socket lies between them.
//!
//! `main` is the VMM's part. The rest stands in for vCPUs and a virtio transport.

use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use virtio_queue::QueueT;
use vm_memory::{FileOffset, GuestAddress, GuestMemoryMmap};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};
use vuswitch::{Memory, Queue, Switch};
use vuswitch_guest_driver::traffic::TrafficFlow;
use vuswitch_guest_driver::{DriverRegion, DriverRing, DriverRx, DriverTx, QueueConfig, feature};

fn main() -> Result<()> {
    let switch = Switch::new()?;
    let mut guests = [BootedGuest::boot(vuswitch::features())?, BootedGuest::boot(vuswitch::features())?];
    let mut ports = Vec::new();
    for (name, guest) in ["a", "b"].into_iter().zip(&guests) {
        let mut port = switch.add_port(name, Memory::from_vm_memory(&guest.memory))?;
        for (index, (queue, kick, call)) in (0..).zip(&guest.queues) {
            let queue = Queue::from_virtio_queue(queue, kick)?.interrupt_by_eventfd(call)?;
            port.start_queue(index, guest.accepted_features, queue)?;
        }
        ports.push(port);
    }

    let frames = run_vcpus(&mut guests)?;
    println!("{frames} frames arrived intact, and the switch delivered {}", ports[1].report().tx_frames);
    Ok(())
}

/// What a VMM knows of a guest whose driver has started its NIC, and that driver.
struct BootedGuest {
    memory: GuestMemoryMmap,
    accepted_features: u64,
    /// Each with its ioeventfd and its irqfd.
    queues: Vec<(virtio_queue::Queue, EventFd, EventFd)>,
    rx: DriverRx,
    tx: DriverTx,
}

impl BootedGuest {
    fn boot(offered_features: u64) -> Result<Self> {
        const HALF: usize = 4 << 20;
        let ram = DriverRegion::new(0, 2 * HALF)?;
        let file = FileOffset::new(File::from(ram.file().try_clone_to_owned()?), 0);
        let memory = GuestMemoryMmap::from_ranges_with_files([(GuestAddress(0), 2 * HALF, Some(file))])?;

        let accepted_features = offered_features & (feature::VERSION_1 | feature::MRG_RXBUF | feature::EVENT_IDX);
        let (mut rings, mut buffers) = (ram.span().part(0, HALF), ram.span().part(HALF, HALF));
        let mut rx = DriverRx::new(&QueueConfig::default(), accepted_features, &mut rings, &mut buffers);
        let mut tx = DriverTx::new(&QueueConfig::default(), accepted_features, &mut rings, &mut buffers);
        let queues = vec![transport(&mut rx.ring)?, transport(&mut tx.ring)?];
        rx.refill();
        Ok(Self { memory, accepted_features, queues, rx, tx })
    }
}

/// Does what the driver's writes to the device's registers would.
fn transport(ring: &mut DriverRing) -> Result<(virtio_queue::Queue, EventFd, EventFd)> {
    let mut queue = virtio_queue::Queue::new(ring.size())?;
    queue.try_set_desc_table_address(GuestAddress(ring.descriptor_area().guest_address()))?;
    queue.try_set_avail_ring_address(GuestAddress(ring.driver_area().guest_address()))?;
    queue.try_set_used_ring_address(GuestAddress(ring.device_area().guest_address()))?;
    queue.set_ready(true);
    let (kick, call) = (EventFd::new(EFD_NONBLOCK)?, EventFd::new(EFD_NONBLOCK)?);
    let doorbell = kick.try_clone()?;
    ring.set_doorbell(move || _ = doorbell.write(1));
    Ok((queue, kick, call))
}

/// One guest sends numbered frames, and the other checks every byte.
fn run_vcpus([sender, receiver]: &mut [BootedGuest; 2]) -> Result<u64> {
    let (mut flow, start) = (TrafficFlow::new([2, 0, 0, 0, 0, 1], [2, 0, 0, 0, 0, 2], 1514), Instant::now());
    while flow.sent() < 100_000 || flow.under_way() > 0 {
        if flow.pump(&mut sender.tx, &mut receiver.rx, flow.sent() < 100_000)? == 0 {
            std::thread::yield_now();
        }
        ensure!(start.elapsed() < Duration::from_secs(60), "the frames stopped coming");
    }
    let report = flow.report();
    ensure!(report.lost + report.corrupt + report.foreign == 0, "not every frame arrived intact: {report:?}");
    Ok(report.frames)
}
