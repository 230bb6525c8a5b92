//! DPDK's virtio-user driver, which has a code path for each mix of features.

use std::collections::HashMap;

use etherparse::PacketBuilder;
use vuswitch_suite::qemu::GUEST_PATIENCE;
use vuswitch_suite::testpmd::{PortFrames, Testpmd};
use vuswitch_suite::{Rig, TestCase, eventually, tests, within};

use crate::feature::{IN_ORDER, MRG_RXBUF, RING_PACKED};

pub fn all() -> Vec<TestCase> {
    tests![
        split_rings_carry_frames_intact_in_order_or_not_and_mergeable_or_not,
        packed_rings_carry_frames_intact_in_order_or_not_and_mergeable_or_not,
        each_flow_keeps_to_one_of_four_queues,
    ]
}

const PORTS: [&str; 2] = ["a", "b"];
const RING: usize = 256;
const FLOWS: usize = 64;
/// Enough for several laps of every ring.
const FRAMES_A_QUEUE: usize = 5 * RING;

#[derive(Clone, Copy, Debug)]
struct DpdkDriver {
    packed: bool,
    in_order: bool,
    mergeable: bool,
    pairs: usize,
}

fn split_rings_carry_frames_intact_in_order_or_not_and_mergeable_or_not(rig: &Rig) {
    exchange_on_every_path(rig, false);
}

fn packed_rings_carry_frames_intact_in_order_or_not_and_mergeable_or_not(rig: &Rig) {
    exchange_on_every_path(rig, true);
}

fn each_flow_keeps_to_one_of_four_queues(rig: &Rig) {
    for packed in [false, true] {
        exchange(rig, DpdkDriver { packed, in_order: true, mergeable: true, pairs: 4 });
    }
}

fn exchange_on_every_path(rig: &Rig, packed: bool) {
    for (in_order, mergeable) in [(true, true), (true, false), (false, true), (false, false)] {
        exchange(rig, DpdkDriver { packed, in_order, mergeable, pairs: 1 });
    }
}

/// Sends frames both ways at once. Each must arrive unchanged, unless a starved receiver made the switch count it.
fn exchange(rig: &Rig, driver: DpdkDriver) {
    let switch = rig.switch(&PORTS);
    let sent = [0, 1].map(|port| frames_from(port, driver));
    let wishes = [
        ("packed_vq", RING_PACKED, driver.packed),
        ("in_order", IN_ORDER, driver.in_order),
        ("mrg_rxbuf", MRG_RXBUF, driver.mergeable),
    ];
    let options = wishes.map(|(option, _, on)| format!("{option}={}", u8::from(on))).join(",");
    let testpmd = Testpmd::start(PORTS.map(|port| switch.socket(port)), &format!("queue_size={RING},{options}"), &sent);
    for (option, bit, on) in wishes {
        assert_eq!(testpmd.features() >> bit & 1 == 1, on, "{option} of {driver:?}");
    }
    // The driver enables its queues without waiting for an answer.
    eventually("the switch has read every message", || switch.is_asleep());
    for port in PORTS {
        switch.wait_for_state(port, "up");
    }

    testpmd.send();
    for (from, to) in [(0, 1), (1, 0)] {
        let received = within(GUEST_PATIENCE, &format!("every frame of {driver:?} is accounted for"), || {
            let (port, received) = (switch.port(PORTS[to]), testpmd.received(to));
            assert_eq!(port.fault, None, "{driver:?}");
            let late = (port.dropped("backlog_full") + port.dropped("backlog_expired")) as usize;
            let arrived: usize = received.iter().map(Vec::len).sum();
            (arrived + late == FRAMES_A_QUEUE * driver.pairs).then_some(received)
        });
        assert!(received.iter().map(Vec::len).sum::<usize>() > 2 * RING, "too little arrived with {driver:?}");
        assert_flows_intact(&sent[from], &received, driver);
    }
}

/// Frames of many sizes. Each flow is sent through one queue.
fn frames_from(port: u8, driver: DpdkDriver) -> PortFrames {
    let frame = |queue: usize, number: usize| {
        let size =
            if driver.mergeable && number.is_multiple_of(50) { 9014 - number * 5 } else { 60 + number * 101 % 1455 };
        let flow = (queue * FLOWS + number % FLOWS) as u16;
        let headers = PacketBuilder::ethernet2([2, 0, 0, 0, 0, 1 + port], [2, 0, 0, 0, 0, 2 - port])
            .ipv4([192, 0, 2, 1 + port], [192, 0, 2, 2 - port], 64)
            .udp(1000 + flow, 9);
        let filler = (number..).map(|n| (n % 251) as u8);
        let payload: Vec<_> = number.to_be_bytes().into_iter().chain(filler).take(size - headers.size(0)).collect();
        let mut frame = Vec::new();
        headers.write(&mut frame, &payload).expect("the payload fits");
        frame
    };
    (0..driver.pairs).map(|queue| (0..FRAMES_A_QUEUE).map(|number| frame(queue, number)).collect()).collect()
}

fn assert_flows_intact(sent: &PortFrames, received: &PortFrames, driver: DpdkDriver) {
    const UDP_SOURCE_PORT: std::ops::Range<usize> = 34..36;
    let places: HashMap<_, _> = sent.iter().flatten().zip(0..).collect();
    let mut latest = HashMap::new();
    for (queue, frames) in received.iter().enumerate() {
        assert!(!frames.is_empty(), "queue {queue} of {driver:?} got nothing");
        for frame in frames {
            let place = *places.get(frame).unwrap_or_else(|| panic!("{driver:?} got a frame never sent: {frame:02x?}"));
            if let Some((earlier_queue, earlier_place)) = latest.insert(&frame[UDP_SOURCE_PORT], (queue, place)) {
                assert_eq!(earlier_queue, queue, "a flow of {driver:?} changed its queue");
                assert!(earlier_place < place, "a flow of {driver:?} is out of order, or has a frame twice");
            }
        }
    }
}
