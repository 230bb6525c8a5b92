//! Back-pressure, and settings that change under a running setter.

use std::time::Instant;

use vuswitch_guest_driver::traffic::TrafficFlow;
use vuswitch_suite::{Signal, eventually};

use crate::support::*;
use crate::{set, switch};

#[test]
fn a_guest_waits_for_a_switch_that_stands_still_and_loses_nothing() {
    for len in [60, 1514] {
        let switch = switch(&["a", "b,strategy=copy"]);
        let mut roomy = split();
        roomy.rx.size = 4096;
        let (mut a, mut b) = (join(&switch, "a", split()), join(&switch, "b", roomy));
        let mut flow = TrafficFlow::new(a.mac, b.mac, len);
        switch.signal(Signal::STOP);
        let is_at_rest = |pid: &u32| {
            let tasks = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
            tasks.map(|task| std::fs::read_to_string(task.path().join("stat")).unwrap()).all(|it| it.contains(") S "))
        };
        eventually("the guest's ring stays full while its setter sleeps", || {
            assert!(flow.sent() < 3000, "the setter takes frames that it has no room for");
            switch.children().iter().all(is_at_rest) && flow.send(a.tx(), 256).unwrap() == 0
        });
        switch.signal(Signal::CONT);
        eventually("every frame arrives", || flow.receive(b.rx()).unwrap() == 0 && flow.under_way() == 0);
        assert_eq!((flow.report().frames, flow.report().corrupt), (flow.sent(), 0));
    }
}

#[test]
fn what_a_stopped_ring_had_given_up_has_crossed_the_switch() {
    let switch = switch(&["a", "b,strategy=copy"]);
    let (mut a, mut b) = (join(&switch, "a", split()), join(&switch, "b", split()));
    for _ in 0..20 {
        let before = a.stop_ring(1).unwrap();
        a.start_ring(1).unwrap();
        (0..100).for_each(|_| _ = a.say(b.mac, 1000));
        let taken = a.stop_ring(1).unwrap() - before;
        assert_eq!(std::iter::from_fn(|| b.try_receive().unwrap()).count(), taken as usize);
        a.start_ring(1).unwrap();
        (taken..100).for_each(|_| _ = b.next_frame());
    }
}

#[test]
fn a_new_mtu_and_rate_reach_a_running_setter() {
    let switch = switch(&["a", "b"]);
    let [mut a, mut b] = ["a", "b"].map(|port| join(&switch, port, split().sending(12_000)));
    set(&switch, "a", "mtu=1000");
    a.say(b.mac, 1100);
    expect_drops(&switch, "a", "oversize", 1);
    ["a", "b"].into_iter().for_each(|port| set(&switch, port, "mtu=12000"));
    a.tell(&mut b, 12_000);

    set(&switch, "a", "send-rate=1kpps");
    let start = Instant::now();
    let sent: Vec<_> = (0..200).map(|_| a.say(b.mac, 100)).collect();
    a.wait_until_sent().unwrap();
    assert!(start.elapsed().as_millis() >= 150, "the guest feels the limit");
    sent.iter().for_each(|bytes| b.expect(bytes));
}

#[test]
fn a_new_priority_reaches_a_running_setter() {
    use vuswitch_strategy_s2h::protocol::ToSetter;
    let switch = switch(&["a,setter=external"]);
    let mut setter = crate::mocks::MockSetter::attach(&switch, "a");
    set(&switch, "a", "priority=high");
    eventually("the setter is told", || match setter.reader.try_receive().unwrap() {
        Some(ToSetter::Configure { settings }) => serde_json::to_value(settings).unwrap()["priority"] == "high",
        _ => false,
    });
}
