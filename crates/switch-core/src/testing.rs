//! Ports made of plain queues, and a switch whose clock the test controls.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};

use crate::bridge::{Bridge, Policy, PortIdentity};
use crate::offload::Offloads;
use crate::sync::lock;
use crate::*;

pub const BROADCAST: [u8; 6] = [0xff; 6];

pub fn mac(number: u32) -> [u8; 6] {
    let [a, b, c, d] = number.to_be_bytes();
    [2, 0, a, b, c, d]
}

/// `tags` are 16-bit words to put between the addresses and the type.
pub fn frame(to: [u8; 6], from: [u8; 6], tags: &[u16], payload: &[u8]) -> Vec<u8> {
    let words = tags.iter().chain(&[0x88b5]).flat_map(|word| word.to_be_bytes());
    to.into_iter().chain(from).chain(words).chain(payload.iter().copied()).collect()
}

#[derive(Default)]
pub struct TestRing {
    pub frames: VecDeque<Vec<u8>>,
    /// How many more frames a sink takes.
    pub room: usize,
    /// How many descriptors each frame costs beyond its first.
    pub chain: usize,
    /// How long a page fault takes, each time that frames are touched.
    pub stall: Duration,
}

impl TestRing {
    fn touch(&self) {
        if !self.stall.is_zero() {
            // So large that it comes fresh from the kernel.
            std::hint::black_box(vec![0u8; 64 << 20])[32 << 20] = 1;
            std::thread::sleep(self.stall);
        }
    }
}

/// Either end of a ring. It never sleeps, so no test depends on a kick.
#[derive(Clone)]
pub struct TestQueue {
    ring: Arc<Mutex<TestRing>>,
    taken: Vec<Vec<u8>>,
    kick: Arc<OwnedFd>,
}

impl TestQueue {
    pub fn new(room: usize) -> Self {
        let (ring, kick) = (TestRing { room, ..TestRing::default() }, eventfd(0, EventfdFlags::CLOEXEC).unwrap());
        Self { ring: Arc::new(Mutex::new(ring)), taken: Vec::new(), kick: Arc::new(kick) }
    }

    pub fn ring(&self) -> MutexGuard<'_, TestRing> {
        lock(&self.ring)
    }

    pub fn drain(&self) -> Vec<Vec<u8>> {
        self.ring().frames.drain(..).collect()
    }
}

impl Notifications for TestQueue {
    fn kick(&self) -> Arc<OwnedFd> {
        self.kick.clone()
    }

    fn arm(&mut self) -> bool {
        false
    }

    fn disarm(&mut self) {}

    fn notify(&mut self, _: &mut Interrupts) {}
}

impl Source for TestQueue {
    fn requests(&self) -> Offloads {
        Offloads::empty()
    }

    fn take<'m>(&'m mut self, into: &mut Batch<'m>) -> Result<(), Fault> {
        let mut ring = lock(&self.ring);
        self.taken = ring.frames.iter().take(BATCH).cloned().collect();
        for frame in &self.taken {
            if into.has_room() {
                into.push(SharedBytes::EMPTY, frame[..].into());
                into.charge(ring.chain);
                ring.touch();
                ring.frames.pop_front();
            }
        }
        Ok(())
    }

    fn give_back(&mut self) {}
}

impl Sink for TestQueue {
    fn accepts(&self) -> Offloads {
        Offloads::empty()
    }

    fn deliver(&mut self, group: FrameGroup<'_>, done: &mut Delivered) -> Result<(), Fault> {
        let mut ring = self.ring();
        for frame in group {
            if ring.room > 0 && done.descriptors < Budget::FULL.descriptors {
                ring.frames.push_back(frame.to_vec());
                ring.room -= 1;
                ring.touch();
                (done.frames, done.bytes) = (done.frames + 1, done.bytes + frame.len());
                done.descriptors += 1 + ring.chain;
            }
        }
        Ok(())
    }
}

pub struct TestPort {
    pub queues: PortQueues,
    pub port: PortHandle,
    pub tx: TestQueue,
    pub rx: TestQueue,
}

pub struct TestNet {
    pub ports: Vec<TestPort>,
    pub bridge: Bridge,
    pub switch: SwitchCore,
    pub workers: Vec<PolledWorker>,
    pub now: Tick,
}

impl TestNet {
    pub fn with_ports(count: usize) -> Self {
        Self::with_quota(count, 8192)
    }

    pub fn with_quota(count: usize, addresses_per_port: usize) -> Self {
        let bridge = Bridge::new(addresses_per_port);
        let switch = SwitchCore::new(bridge.clone());
        let workers = vec![switch.add_polled_worker().unwrap()];
        let port = |number: usize| {
            let port = switch.add_port(&number.to_string(), PortSettings::default()).unwrap();
            let (mut queues, tx, rx) = (port.connect(), TestQueue::new(0), TestQueue::new(usize::MAX));
            queues.start_sink(0, Box::new(rx.clone()));
            queues.start_source(1, Box::new(tx.clone()));
            TestPort { queues, port, tx, rx }
        };
        Self { ports: (0..count).map(port).collect(), bridge, switch, workers, now: Tick::now() }
    }

    pub fn with_policies(policies: &[Policy]) -> Self {
        let net = Self::with_ports(policies.len());
        policies.iter().enumerate().for_each(|(port, policy)| net.set_policy(port, policy.clone()));
        net
    }

    pub fn configure(&self, port: usize, config: PortConfig) {
        self.switch.configure(vec![(self.ports[port].port.clone(), config)]).unwrap().wait();
    }

    pub fn set_policy(&self, port: usize, policy: Policy) {
        self.configure(port, PortConfig { policy, ..PortConfig::default() });
    }

    pub fn set_identity(&self, port: usize, identity: PortIdentity) {
        self.set_policy(port, Policy { identity, ..Policy::default() });
    }

    pub fn set_settings(&self, port: usize, settings: PortSettings) {
        self.configure(port, PortConfig { settings, ..PortConfig::default() });
    }

    /// As a guest's driver stops.
    pub fn stop(&mut self, port: usize) {
        [0, 1].into_iter().for_each(|queue| self.ports[port].queues.stop(queue));
    }

    pub fn restart(&mut self, port: usize) {
        self.stop(port);
        let TestPort { queues, tx, rx, .. } = &mut self.ports[port];
        queues.start_sink(0, Box::new(rx.clone()));
        queues.start_source(1, Box::new(tx.clone()));
    }

    /// Gives the port another guest.
    pub fn reconnect(&mut self, port: usize) {
        self.ports[port].queues = self.ports[port].port.connect();
        self.restart(port);
    }

    pub fn step(&mut self) -> bool {
        self.now = self.now + Duration::from_micros(1);
        self.workers.iter().filter(|worker| worker.step(self.now)).count() > 0
    }

    pub fn settle(&mut self) {
        while self.step() {}
    }

    pub fn queue(&self, from: usize, frames: impl IntoIterator<Item = Vec<u8>>) {
        self.ports[from].tx.ring().frames.extend(frames);
    }

    /// Sends one frame, and returns each port that got something, with what it got.
    pub fn carry(&mut self, from: usize, frame: Vec<u8>) -> Vec<(usize, Vec<u8>)> {
        self.queue(from, [frame]);
        self.settle();
        let got = self.ports.iter().enumerate().map(|(to, port)| port.rx.drain().into_iter().map(move |it| (to, it)));
        got.flatten().collect()
    }

    /// Sends an untagged frame, and returns the ports that got it.
    pub fn reach(&mut self, from: usize, to: [u8; 6], source: [u8; 6]) -> Vec<usize> {
        self.carry(from, frame(to, source, &[], b"hello")).into_iter().map(|(port, _)| port).collect()
    }

    pub fn dropped(&self, port: usize, reason: DropReason) -> u64 {
        let report = self.ports[port].port.report();
        report.ingress.drops.get(reason) + report.egress.drops.get(reason)
    }
}

pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
