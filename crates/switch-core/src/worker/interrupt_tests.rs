//! The spacing of interrupts, on a clock that the tests control.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use proptest::prelude::*;

use crate::notify::INTERRUPT_SPACING;
use crate::offload::Offloads;
use crate::sync::lock;
use crate::testing::*;
use crate::*;

const STEP: Duration = Duration::from_micros(1);
const SENDER: usize = 0;
const RECEIVER: usize = 1;
const NEIGHBOURS: [usize; 2] = [2, 3];

/// What a guest that sleeps after each interrupt has seen.
#[derive(Default)]
struct Sleeper {
    unannounced: usize,
    interrupts: usize,
}

#[derive(Clone)]
struct SleepersQueue(Arc<Mutex<Sleeper>>, TestQueue);

impl Notifications for SleepersQueue {
    fn kick(&self) -> Arc<OwnedFd> {
        self.1.kick()
    }

    fn arm(&mut self) -> bool {
        false
    }

    fn disarm(&mut self) {}

    fn notify(&mut self, interrupts: &mut Interrupts) {
        let guest = self.0.clone();
        if lock(&self.0).unannounced > 0 {
            interrupts.add_line(&InterruptLine::Callback(Arc::new(move || {
                let mut guest = lock(&guest);
                *guest = Sleeper { unannounced: 0, interrupts: guest.interrupts + 1 };
            })));
        }
    }
}

impl Sink for SleepersQueue {
    fn accepts(&self) -> Offloads {
        Offloads::empty()
    }

    fn interrupts_a_guest(&self) -> bool {
        true
    }

    fn deliver(&mut self, group: FrameGroup<'_>, done: &mut Delivered) -> Result<(), Fault> {
        self.1.deliver(group, done)?;
        lock(&self.0).unannounced += done.frames;
        Ok(())
    }
}

struct SleepersNet {
    net: TestNet,
    queue: SleepersQueue,
}

impl SleepersNet {
    fn new() -> Self {
        let mut net = TestNet::with_ports(4);
        for port in 0..4 {
            net.reach(port, BROADCAST, mac(port as u32));
        }
        let queue = SleepersQueue(Arc::default(), TestQueue::new(usize::MAX));
        net.ports[RECEIVER].queues.start_sink(0, Box::new(queue.clone()));
        Self { net, queue }
    }

    fn send(&self, [from, to]: [usize; 2]) {
        self.net.queue(from, [frame(mac(to as u32), mac(from as u32), &[], b"hello")]);
    }

    fn step(&mut self) {
        let now = self.net.now + STEP;
        self.net.now = now;
        for worker in &self.net.workers {
            worker.visit(|worker| {
                worker.now = now;
                worker.step_as_thread();
            });
        }
    }

    fn unannounced(&self) -> usize {
        lock(&self.queue.0).unannounced
    }

    fn interrupts(&self) -> usize {
        lock(&self.queue.0).interrupts
    }
}

#[test]
fn a_stream_gets_one_interrupt_in_each_spacing_and_the_last_once_the_worker_is_idle() {
    let mut net = SleepersNet::new();
    let steps = 10 * (INTERRUPT_SPACING.as_nanos() / STEP.as_nanos()) as usize;
    for _ in 0..steps {
        net.send([SENDER, RECEIVER]);
        net.step();
    }
    assert!((9..=11).contains(&net.interrupts()) && net.unannounced() > 0, "{}", net.interrupts());
    while !net.net.ports[SENDER].tx.ring().frames.is_empty() {
        net.step();
    }
    net.step();
    assert_eq!(net.unannounced(), 0);
}

#[test]
fn a_lone_frame_is_announced_in_its_own_step_however_busy_the_worker_is() {
    let mut net = SleepersNet::new();
    for frames in 1..=5 {
        for _ in 0..INTERRUPT_SPACING.as_micros() {
            net.send(NEIGHBOURS);
            net.step();
        }
        net.send([SENDER, RECEIVER]);
        net.send(NEIGHBOURS);
        net.step();
        assert_eq!((net.interrupts(), net.unannounced()), (frames, 0));
    }
}

#[derive(Clone, Copy, Debug)]
enum Mishap {
    None,
    Frame,
    /// As for a new memory table, or the start of a migration.
    QueueRestarts,
    /// As for an upgrade.
    WorkersHold,
    SenderMoves(WorkerId),
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn no_interrupt_is_lost_or_held_past_its_spacing(
        mishaps in prop::collection::vec(prop_oneof![
            12 => Just(Mishap::None),
            4 => Just(Mishap::Frame),
            1 => prop_oneof![
                Just(Mishap::QueueRestarts),
                Just(Mishap::WorkersHold),
                (0..2u16).prop_map(Mishap::SenderMoves),
            ],
        ], 200),
    ) {
        let mut net = SleepersNet::new();
        net.net.workers.push(net.net.switch.add_polled_worker().unwrap());
        let mut last_quiet = net.net.now;
        for mishap in mishaps {
            match mishap {
                Mishap::None => {}
                Mishap::Frame => net.send([SENDER, RECEIVER]),
                Mishap::QueueRestarts => {
                    net.net.ports[RECEIVER].queues.pause(0);
                    prop_assert_eq!(net.unannounced(), 0);
                    net.net.ports[RECEIVER].queues.start_sink(0, Box::new(net.queue.clone()));
                }
                Mishap::WorkersHold => {
                    net.net.switch.hold(true);
                    prop_assert_eq!(net.unannounced(), 0);
                    net.net.switch.hold(false);
                }
                Mishap::SenderMoves(to) => net.net.switch.move_source(net.net.ports[SENDER].port.id(), 1, to),
            }
            net.send(NEIGHBOURS);
            let before = net.interrupts();
            net.step();
            // One worker may deliver a frame just after the other's interrupt.
            if net.unannounced() == 0 || net.interrupts() > before {
                last_quiet = net.net.now;
            }
            prop_assert!(net.net.now - last_quiet <= INTERRUPT_SPACING);
        }
    }
}
