//! A switch and its guests in this process, with no socket between them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, eventfd};
use vuswitch_core::bridge::Bridge;
use vuswitch_core::{PolledWorker, PortQueues, PortSettings, Sink, Source, SwitchCore, Tick, WorkerId};
use vuswitch_guest_driver::{DriverHeader, DriverRegion, DriverRing, DriverRx, DriverTx, GuestConfig, Mac};
use vuswitch_strategy_copy::Copier;
use vuswitch_virtio_net::{Features, QueuePosition, QueueSetup};
use vuswitch_virtqueue::{GuestMemory, Mapping, RingBase, RingLayout};

use crate::load::ethernet;

/// The driver's side of a guest.
pub struct InProcessGuest {
    pub tx: DriverTx,
    pub rx: DriverRx,
    pub mac: Mac,
}

/// Address `number` of the guest `owner`.
pub fn address(owner: u16, number: u32) -> Mac {
    let [a, b] = owner.to_be_bytes();
    let [_, c, d, e] = number.to_be_bytes();
    [0x02, a, b, c, d, e]
}

/// A guest, and the device's side of its two rings.
pub fn nic(config: &GuestConfig, mac: Mac) -> (InProcessGuest, Box<dyn Source>, Box<dyn Sink>) {
    let len = [&config.rx, &config.tx].iter().map(|queue| queue.ring_memory() + queue.buffer_memory()).sum();
    let region = DriverRegion::new(0, len).expect("there is memory");
    let mut buffers = region.span();
    let mut rings = buffers.take(config.rx.ring_memory() + config.tx.ring_memory());
    let mut rx = DriverRx::new(&config.rx, config.features, &mut rings, &mut buffers);
    let mut tx = DriverTx::new(&config.tx, config.features, &mut rings, &mut buffers);

    let mapping = Arc::new(Mapping::new(region.file(), 0, len as u64).expect("the memory maps"));
    let memory = Arc::new(GuestMemory::new(vec![vuswitch_virtqueue::GuestRegion { address: 0, mapping }]));
    let setup = |number, ring: &mut DriverRing| {
        let kick = Arc::new(eventfd(0, EventfdFlags::CLOEXEC).expect("there are descriptors"));
        let doorbell = kick.clone();
        ring.set_doorbell(move || _ = rustix::io::write(&doorbell, &1u64.to_ne_bytes()));
        ring.disable_interrupts();
        let [descriptors, driver, device] =
            [ring.descriptor_area(), ring.driver_area(), ring.device_area()].map(|area| area.guest_address());
        let layout = RingLayout { size: ring.size().into(), descriptors, driver, device };
        let features = Features(config.features);
        let base = RingBase::Claimed(ring.fresh_base() as u16);
        QueueSetup { number, features, memory: memory.clone(), layout, base, kick, call: None, log: None }
    };
    let sink = setup(0, &mut rx.ring).into_sink(Copier, &QueuePosition::default()).expect("the ring is sound");
    let source = setup(1, &mut tx.ring).into_source(&QueuePosition::default()).expect("the ring is sound");
    rx.refill();
    (InProcessGuest { tx, rx, mac }, source, sink)
}

pub struct InProcessNetwork {
    pub workers: Vec<PolledWorker>,
    switch: SwitchCore,
    ports: Vec<PortQueues>,
    /// It stands still while steps are timed, so that no queue gives up polling.
    now: Tick,
}

impl InProcessNetwork {
    pub fn new(workers: usize) -> Self {
        let switch = SwitchCore::new(Bridge::new(1 << 20));
        let workers = (0..workers).map(|_| switch.add_polled_worker().expect("a worker starts")).collect();
        Self { workers, switch, ports: Vec::new(), now: Tick::now() }
    }

    pub fn join(&mut self, config: &GuestConfig, worker: WorkerId) -> InProcessGuest {
        let settings = PortSettings { worker: Some(worker), ..PortSettings::default() };
        let (nic, source, sink) = nic(config, address(self.ports.len() as u16, 0));
        let mut queues = self.switch.add_port("bench", settings).expect("there is room").connect();
        queues.start_sink(0, sink);
        queues.start_source(1, source);
        self.ports.push(queues);
        nic
    }

    /// Has the switch learn an address, with a frame to itself, which goes nowhere.
    pub fn introduce(&mut self, nic: &mut InProcessGuest, mac: Mac) {
        assert!(nic.tx.push(DriverHeader::default(), &ethernet(mac, mac)).expect("the ring is sound"));
        self.run_until_sent(&mut nic.tx);
    }

    /// Two guests that the switch knows.
    pub fn pair(&mut self, configs: [&GuestConfig; 2], worker: WorkerId) -> [InProcessGuest; 2] {
        configs.map(|config| {
            let mut nic = self.join(config, worker);
            let mac = nic.mac;
            self.introduce(&mut nic, mac);
            nic
        })
    }

    /// Publishes what was pushed, and returns the time that the switch took to move it.
    pub fn run_until_sent(&mut self, tx: &mut DriverTx) -> Duration {
        tx.ring.publish();
        let mut spent = Duration::ZERO;
        // A wide flood goes on after its buffers have been given back.
        let mut has_moved = false;
        while tx.reclaim().expect("the ring is sound") > 0 || has_moved {
            let start = Instant::now();
            has_moved = self.workers.iter().filter(|worker| worker.step(self.now)).count() > 0;
            if has_moved {
                spent += start.elapsed();
            } else {
                // The queue waits for its kick, which a worker collects only as time passes.
                self.now = self.now + Duration::from_micros(5);
            }
        }
        spent
    }
}

impl InProcessGuest {
    /// Throws away what has arrived, and returns how many buffers that was.
    pub fn empty(&mut self) -> usize {
        let buffers = self.rx.discard().expect("the ring is sound");
        self.rx.refill();
        buffers
    }
}
