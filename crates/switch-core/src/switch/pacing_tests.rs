//! When a port with a pacer gets its frames.

use std::time::Duration;

use proptest::prelude::*;

use crate::bridge::Policy;
use crate::testing::*;
use crate::*;

const MILLISECOND: Duration = Duration::from_millis(1);

/// Takes each frame's wait in milliseconds and its copies from a list, over and over.
struct ScriptedPacer(Vec<(u32, u8)>, usize);

impl Stage for ScriptedPacer {
    fn needs(&self) -> Needs {
        Needs::EveryFrame
    }

    fn pacer(&mut self) -> Option<&mut dyn Pacer> {
        Some(self)
    }
}

impl Pacer for ScriptedPacer {
    fn needs_segments(&self, _: WireSize) -> bool {
        false
    }

    fn schedule(&mut self, _: WireSize, departure: &mut Departure) {
        let (millis, copies) = self.0[self.1 % self.0.len()];
        self.1 += 1;
        *departure = Departure { wait: MILLISECOND * millis, is_exact: true, copies, ..*departure };
    }

    fn longest_wait(&self, _: Duration) -> Duration {
        Duration::from_secs(1_000_000)
    }
}

fn paced(script: &[(u32, u8)]) -> PortConfig {
    PortConfig { stages: vec![("paced", Box::new(ScriptedPacer(script.to_vec(), 0)))], ..PortConfig::default() }
}

/// Port 1 has the pacer. The clock is so far ahead of the real one that only the test moves it.
fn paced_net(ports: usize, script: &[(u32, u8)]) -> TestNet {
    let mut net = TestNet::with_ports(ports);
    net.now = net.now + Duration::from_secs(3600);
    net.configure(1, paced(script));
    net
}

fn numbered(number: usize, len: usize) -> Vec<u8> {
    let mut bytes = frame(mac(1), mac(0), &[], &number.to_le_bytes());
    bytes.resize(len, 0);
    bytes
}

fn after(net: &mut TestNet, time: Duration) -> Vec<Vec<u8>> {
    net.now = net.now + time;
    net.settle();
    net.ports[1].rx.drain()
}

fn delayed(net: &TestNet, port: usize) -> usize {
    net.ports[port].port.report().delayed_frames
}

#[test]
fn a_frame_arrives_when_it_is_due_and_no_sooner() {
    let mut net = paced_net(2, &[(100, 1)]);
    net.queue(0, [numbered(0, 60)]);
    net.step();
    let due = net.now + 100 * MILLISECOND;
    while net.ports[1].rx.drain().is_empty() {
        assert!(net.now < due);
        net.step();
    }
    assert_eq!(net.now, due);
}

#[test]
fn a_gigabit_passes_with_100_ms_of_delay_in_the_shortest_and_in_full_frames() {
    for len in [64, 1514] {
        let mut net = paced_net(2, &[(100, 1)]);
        let each_millisecond = 125_000 / len + 1;
        let mut arrived = 0;
        for _ in 0..120 {
            net.queue(0, vec![numbered(0, len); each_millisecond]);
            net.settle();
            arrived += after(&mut net, MILLISECOND).len();
        }
        assert_eq!(arrived + after(&mut net, 100 * MILLISECOND).len(), 120 * each_millisecond);
    }
}

#[test]
fn a_full_line_counts_what_it_refuses_and_leaves_other_ports_their_backlogs() {
    let mut net = paced_net(3, &[(1000, 1)]);
    net.reach(1, BROADCAST, mac(1));
    net.reach(2, mac(2), mac(2));
    for _ in 0..90 {
        net.queue(0, vec![numbered(0, 8192); 100]);
        net.settle();
    }
    assert!((8100..8192).contains(&delayed(&net, 1)));
    assert_eq!(delayed(&net, 1) as u64 + net.dropped(1, DropReason::BacklogFull), 9000);
    net.ports[2].rx.ring().room = 0;
    net.queue(0, vec![frame(mac(2), mac(0), &[], &[0; 8192 - 14]); 128]);
    net.settle();
    assert_eq!(net.ports[2].port.report().backlog_frames, 128);
}

#[test]
fn frames_that_fall_due_together_wait_for_a_slow_receiver_but_not_for_a_stuck_one() {
    let mut net = paced_net(2, &[(50, 1)]);
    net.ports[1].rx.ring().room = 0;
    net.queue(0, (0..3000).map(|number| numbered(number, 1500)));
    net.settle();
    let mut got = after(&mut net, 50 * MILLISECOND);
    for _ in 0..60 {
        net.ports[1].rx.ring().room = 100;
        got.extend(after(&mut net, MILLISECOND));
    }
    assert!(got.into_iter().eq((0..3000).map(|number| numbered(number, 1500))));

    net.ports[1].rx.ring().room = 0;
    net.queue(0, vec![numbered(0, 1500); 3000]);
    net.settle();
    after(&mut net, 151 * MILLISECOND);
    assert_eq!(delayed(&net, 1), 0);
}

#[test]
fn without_the_pacer_what_it_held_arrives_at_once_and_first() {
    let mut net = paced_net(2, &[(10_000, 1)]);
    net.queue(0, (0..500).map(|number| numbered(number, 1500)));
    net.settle();
    net.configure(1, PortConfig::default());
    net.queue(0, [numbered(500, 1500)]);
    assert!(after(&mut net, Duration::ZERO).into_iter().eq((0..501).map(|number| numbered(number, 1500))));
    assert_eq!(net.reach(0, mac(1), mac(0)), [1]);
    assert!(!net.ports[1].port.shared().is_paced());
}

#[test]
fn a_slow_receiver_loses_nothing_when_a_long_delay_ends() {
    let mut net = paced_net(2, &[(10_000, 1)]);
    net.queue(0, vec![numbered(0, 1500); 3000]);
    net.settle();
    net.configure(1, PortConfig::default());
    let mut arrived = 0;
    for _ in 0..300 {
        net.ports[1].rx.ring().room = 10;
        arrived += after(&mut net, MILLISECOND).len();
    }
    assert_eq!(arrived, 3000);
}

#[test]
fn held_frames_reach_neither_the_next_guest_nor_another_network() {
    type Change = fn(&mut TestNet);
    fn set(net: &TestNet, policy: Policy) {
        net.configure(1, PortConfig { policy, ..paced(&[(10, 1)]) });
    }
    let changes: [(Change, _); 3] = [
        (|net| net.reconnect(1), DropReason::ReceiverStopped),
        (|net| set(net, Policy { is_down: true, ..Policy::default() }), DropReason::LinkDown),
        (
            |net| set(net, Policy { network: net.switch.network(Some("x")), ..Policy::default() }),
            DropReason::NoDestination,
        ),
    ];
    for (change, reason) in changes {
        let mut net = paced_net(2, &[(10, 1)]);
        net.carry(0, numbered(0, 60));
        change(&mut net);
        assert!(after(&mut net, 20 * MILLISECOND).is_empty());
        assert_eq!(net.dropped(1, reason), 1);
    }
}

#[test]
fn a_line_outlasts_its_worker_and_moves_to_another_switch() {
    let mut net = paced_net(2, &[(10, 1)]);
    net.carry(0, numbered(0, 60));
    let mut saved = Vec::new();
    net.ports[1].port.export_delayed(net.now, &mut saved);
    net.workers = vec![net.switch.add_polled_worker().unwrap()];
    net.switch.remove_worker(0).unwrap();
    assert_eq!(after(&mut net, 10 * MILLISECOND), [numbered(0, 60)]);

    let mut new = paced_net(2, &[(10, 1)]);
    new.ports[1].port.import_delayed(&saved);
    assert_eq!(after(&mut new, Duration::ZERO), [numbered(0, 60)]);
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn each_frame_arrives_as_often_as_it_should_once_it_and_all_before_it_are_due(
        script in prop::collection::vec((0..4u32, 0..3u8), 1..40),
        bursts in prop::collection::vec(0..70usize, 1..10),
    ) {
        let mut net = paced_net(2, &script);
        let mut model = std::collections::VecDeque::new();
        let mut sent = 0;
        for (round, burst) in (0..).zip(bursts.into_iter().chain([0; 4])) {
            for number in sent..sent + burst {
                let (millis, copies) = script[number % script.len()];
                let bytes = numbered(number, 60 + number * 37 % 2000);
                model.extend(vec![(round + millis, bytes.clone()); copies.into()]);
                net.queue(0, [bytes]);
            }
            sent += burst;
            let due = model.iter().take_while(|(due, _)| *due <= round).count();
            let expected: Vec<_> = model.drain(..due).map(|(_, bytes)| bytes).collect();
            prop_assert_eq!(after(&mut net, MILLISECOND), expected);
        }
        prop_assert_eq!(delayed(&net, 1), 0);
    }
}
