//! Backlogs, turns and limits, on a clock that the tests control.

use std::time::Duration;

use crate::testing::*;
use crate::*;

/// A switch that knows `mac(n)` to be at port `n`.
fn acquainted(ports: usize) -> TestNet {
    let mut net = TestNet::with_ports(ports);
    (0..ports).for_each(|port| drop(net.reach(port, BROADCAST, mac(port as u32))));
    net
}

fn numbered(from: u32, to: u32, len: usize, count: u32) -> impl Iterator<Item = Vec<u8>> + Clone {
    (0..count).map(move |number| {
        let mut bytes = frame(mac(to), mac(from), &[], &number.to_be_bytes());
        bytes.resize(len, 0);
        bytes
    })
}

fn arrived(net: &TestNet, port: usize) -> usize {
    net.ports[port].rx.ring().frames.len()
}

#[test]
fn a_backlog_holds_one_mebibyte_and_drains_first_and_in_order() {
    let mut net = acquainted(2);
    net.ports[1].rx.ring().room = 10;
    net.queue(0, numbered(0, 1, 1024, 2000));
    net.settle();
    assert_eq!((net.ports[1].port.report().backlog_frames, net.dropped(1, DropReason::BacklogFull)), (1024, 966));
    net.ports[1].rx.ring().room = usize::MAX;
    net.queue(0, numbered(0, 1, 60, 1));
    net.settle();
    assert!(net.ports[1].rx.drain().into_iter().eq(numbered(0, 1, 1024, 1034).chain(numbered(0, 1, 60, 1))));
}

#[test]
fn a_frame_waits_100_ms_for_a_buffer_and_is_then_counted() {
    let mut net = acquainted(2);
    net.ports[1].rx.ring().room = 0;
    net.queue(0, numbered(0, 1, 60, 5));
    for (wait, expired) in [(0, 0), (99, 0), (2, 5)] {
        net.now = net.now + Duration::from_millis(wait);
        net.settle();
        assert_eq!(net.dropped(1, DropReason::BacklogExpired), expired);
    }
}

#[test]
fn stuck_receivers_stay_under_the_switch_wide_cap_and_leave_room_for_a_burst() {
    let mut net = acquainted(101);
    net.ports.iter().for_each(|port| port.rx.ring().room = 0);
    for stuck in 1..100 {
        net.queue(0, numbered(0, stuck, 8192, 130));
        net.settle();
    }
    net.queue(0, numbered(0, 100, 64, 16));
    net.settle();
    let held: usize = net.ports[..100].iter().map(|port| port.port.report().backlog_frames * 8192).sum();
    assert!((32 << 20..=64 << 20).contains(&held), "{held}");
    assert_eq!(net.ports[100].port.report().backlog_frames, 16);
}

#[test]
fn a_flows_backlog_follows_it_when_its_queue_goes() {
    let mut net = acquainted(2);
    let second = TestQueue::new(0);
    net.ports[1].rx.ring().room = 0;
    net.ports[1].queues.start_sink(2, Box::new(second.clone()));
    let flows = || (100..140).flat_map(|source| numbered(source, 1, 60, 10));
    net.queue(0, flows());
    net.settle();
    net.ports[1].queues.stop(0);
    second.ring().room = usize::MAX;
    net.settle();
    let mut got = second.drain();
    got.sort_by(|a, b| a[6..12].cmp(&b[6..12]));
    assert!(got.into_iter().eq(flows()));
}

#[test]
fn the_queues_of_a_port_over_its_rate_take_turns() {
    let mut net = acquainted(2);
    let queues = [3, 5, 7, 9].map(|number| (number, TestQueue::new(0)));
    let send_rate = Some(crate::Rate::FramesPerSecond(10_000));
    net.set_settings(0, PortSettings { send_rate, ..PortSettings::default() });
    for (number, queue) in &queues {
        queue.ring().frames.extend(numbered(0, 1, 60, 2000));
        net.ports[0].queues.start_source(*number, Box::new(queue.clone()));
    }
    while arrived(&net, 1) < 2000 {
        net.now = net.now + Duration::from_micros(100);
        net.step();
    }
    let sent = queues.map(|(_, queue)| 2000 - queue.ring().frames.len());
    assert!(sent.iter().all(|&frames| frames > 300), "{sent:?}");
}

#[test]
fn busy_senders_share_a_worker_by_priority() {
    let mut net = acquainted(8);
    for (port, priority) in [Priority::High, Priority::Normal, Priority::Normal, Priority::Low].into_iter().enumerate()
    {
        net.set_settings(port, PortSettings { priority, ..PortSettings::default() });
        net.queue(port, numbered(port as u32, port as u32 + 4, 1000, 20_000));
    }
    while arrived(&net, 4) < 18_000 {
        net.step();
    }
    let share = |port| arrived(&net, port) as f64 / arrived(&net, 5) as f64;
    assert!(
        [(4, 4.0), (6, 1.0), (7, 0.25)].into_iter().all(|(port, expected)| (share(port) / expected - 1.0).abs() < 0.1)
    );
}

#[test]
fn a_lone_frame_waits_for_one_batch_however_many_neighbours_are_busy() {
    let mut net = acquainted(11);
    (0..8).for_each(|port| net.queue(port, numbered(port as u32, 8, 1514, 2000)));
    (0..20).for_each(|_| _ = net.step());
    for round in 1..=50 {
        let before = arrived(&net, 8);
        net.queue(9, numbered(9, 10, 60, 1));
        net.step();
        assert_eq!(arrived(&net, 10), round);
        assert!((1..=2 * BATCH).contains(&(arrived(&net, 8) - before)));
    }
    assert!(net.ports[..8].iter().all(|port| port.port.report().sources[0].2.turns_cut_short > 0));
}

#[test]
fn the_longest_chains_get_no_more_of_a_worker_than_a_neighbour() {
    for is_senders_chain in [true, false] {
        let mut net = acquainted(4);
        if is_senders_chain { net.ports[0].tx.ring() } else { net.ports[1].rx.ring() }.chain = 32_767;
        net.queue(0, numbered(0, 1, 60, 1000));
        net.queue(2, numbered(2, 3, 60, 100_000));
        while arrived(&net, 3) < 100_000 {
            net.step();
        }
        // The neighbour's frames cost as much as about 350,000 descriptors.
        assert!((3..=25).contains(&arrived(&net, 1)), "{} long chains were served", arrived(&net, 1));
    }
}

#[test]
fn a_port_over_its_rate_is_read_slowly_and_loses_nothing() {
    for rate in [Rate::FramesPerSecond(2000), Rate::BitsPerSecond(2000 * 500 * 8)] {
        let mut net = acquainted(2);
        net.set_settings(0, PortSettings { send_rate: Some(rate), ..PortSettings::default() });
        net.now = Tick::now();
        net.queue(0, numbered(0, 1, 500, 5000));
        for _ in 0..10_000 {
            net.now = net.now + Duration::from_micros(99);
            net.step();
        }
        assert!((1980..=2020).contains(&arrived(&net, 1)), "{} frames in a second", arrived(&net, 1));
        assert_eq!(arrived(&net, 1) + net.ports[0].tx.ring().frames.len(), 5000);
    }
}

#[test]
fn a_removed_worker_hands_on_its_queues_and_backlogs() {
    let mut net = acquainted(2);
    net.workers.push(net.switch.add_polled_worker().unwrap());
    net.ports[1].rx.ring().room = 0;
    net.queue(0, numbered(0, 1, 60, 300));
    net.step();
    assert!(net.ports[1].port.report().backlog_frames > 0 && !net.ports[0].tx.ring().frames.is_empty());
    net.switch.remove_worker(0).unwrap();
    net.workers.remove(0);
    net.ports[1].rx.ring().room = usize::MAX;
    net.settle();
    assert!(net.ports[1].rx.drain().into_iter().eq(numbered(0, 1, 60, 300)));
    assert!(matches!(net.switch.remove_worker(1), Err(SwitchError::LastWorker(1))));
}

#[test]
fn one_port_too_many_is_refused_and_a_free_number_is_used_again() {
    let net = TestNet::with_ports(0);
    let add = || net.switch.add_port("p", PortSettings::default());
    let mut ports: Vec<_> = (0..MAX_PORTS).map(|_| add().unwrap()).collect();
    assert!(matches!(add(), Err(SwitchError::TooManyPorts)));
    ports.swap_remove(17);
    assert_eq!(add().unwrap().id(), PortId(17));
}

#[test]
fn a_full_backlog_drops_the_frames_of_the_sender_that_holds_the_most() {
    let mut net = acquainted(3);
    net.ports[2].rx.ring().room = 0;
    for quiet in numbered(1, 2, 200, 500) {
        net.now = net.now + Duration::from_millis(2);
        net.queue(0, numbered(0, 2, 1500, 100));
        net.settle();
        net.queue(1, [quiet]);
        net.settle();
        net.ports[2].rx.ring().room = 4;
        net.settle();
    }
    let quiet = net.ports[2].rx.drain().into_iter().filter(|frame| frame.len() == 200);
    assert!(quiet.eq(numbered(1, 2, 200, 500)) && net.dropped(2, DropReason::BacklogFull) > 10_000);
}

#[test]
fn stuck_receivers_leave_another_network_its_share() {
    let mut net = acquainted(202);
    net.ports.iter().for_each(|port| port.rx.ring().room = 0);
    // It is sent frames all the same, since the bridge is not told.
    net.ports[201]
        .port
        .shared()
        .receiver()
        .set_share(net.ports[0].port.switch().pool.share_of(port::BacklogOwner::Network(1)));
    for stuck in 1..=201 {
        net.queue(0, numbered(0, stuck, 8192, 128));
        net.settle();
    }
    assert_eq!([200, 201].map(|port| net.ports[port].port.report().backlog_frames == 128), [false, true]);
}

#[test]
fn a_wide_flood_is_cut_into_turns_and_arrives_whole_and_in_order() {
    let mut net = acquainted(203);
    let flood = || numbered(0, 999, 1500, 64).chain(numbered(0, 998, 60, 1));
    net.queue(0, flood());
    net.step();
    let served = (1..203).filter(|&port| arrived(&net, port) > 0).count();
    assert!((1..20).contains(&served), "{served} receivers were served in one step");
    net.queue(201, numbered(201, 202, 60, 1));
    net.step();
    assert!(net.ports[202].rx.drain().into_iter().eq(numbered(201, 202, 60, 1)));
    let source = net.ports[0].tx.clone();
    net.ports[0].queues.start_source(1, Box::new(source));
    net.settle();
    assert!(net.ports[1..].iter().all(|port| port.rx.drain().into_iter().eq(flood())));
}

#[test]
fn a_port_whose_memory_stalls_a_worker_is_paused_and_its_partner_is_not() {
    for (slow, other) in [(0, 1), (1, 0)] {
        let mut net = acquainted(2);
        if slow == 0 { net.ports[0].tx.ring() } else { net.ports[1].rx.ring() }.stall = Duration::from_millis(50);
        for _ in 0..10 {
            net.now = Tick::now();
            net.queue(0, numbered(0, 1, 60, 1));
            net.settle();
        }
        assert!(arrived(&net, 1) <= 2, "it stalled the worker {} times", arrived(&net, 1));
        assert_eq!([slow, other].map(|port| net.ports[port].port.recent_stall().is_some()), [true, false]);
    }
}
