//! Receivers that are slow, paused or stopped, and the counting of what they miss.

use vuswitch_guest_driver::traffic::TrafficFlow;
use vuswitch_guest_driver::{Guest, GuestConfig};
use vuswitch_suite::{Rig, TestCase, TestPortRow, TestSwitch, eventually, eventually_some};

use crate::support::*;

pub fn tests() -> Vec<TestCase> {
    over_layouts![
        a_burst_beyond_the_ring_is_absorbed_in_order,
        a_frame_waits_until_enough_buffers_are_posted,
        beyond_the_backlog_every_frame_is_delivered_or_counted,
        frames_that_wait_too_long_are_dropped,
        a_paused_guest_holds_up_nobody,
        frames_for_a_guest_that_leaves_are_counted,
    ]
}

/// Repeats `attempt` until this process is quick enough that no frame expires in port b's
/// backlog. The attempt returns whether its frames arrived, which they must unless some expired.
fn before_expiry(switch: &TestSwitch, mut attempt: impl FnMut(&dyn Fn() -> bool) -> bool) {
    eventually("an attempt in which no frame expires", || {
        let expired = || switch.wait_for_port("b", "has an empty backlog", |port| port.backlog_frames == 0);
        let before = expired().dropped("backlog_expired");
        attempt(&|| switch.port("b").dropped("backlog_expired") > before)
    });
}

/// Sends `count` frames of a flow, and waits until the switch has taken them.
fn burst(flow: &mut TrafficFlow, sender: &mut Guest, count: u64) {
    let goal = flow.sent() + count;
    while flow.sent() < goal {
        flow.send(sender.tx(), (goal - flow.sent()) as usize).unwrap();
        sender.wait_until_sent().unwrap();
    }
}

/// Port b's row once it accounts for `sent` frames, none of them in the backlog.
fn settled(switch: &TestSwitch, sent: u64) -> TestPortRow {
    let done = |port: &TestPortRow| port.backlog_frames == 0 && port.tx_frames + port.all_dropped() >= sent;
    let port = switch.wait_for_port("b", "accounts for every frame", done);
    assert_eq!(port.tx_frames + port.all_dropped(), sent, "{port:?}");
    port
}

fn a_burst_beyond_the_ring_is_absorbed_in_order(rig: &Rig, config: GuestConfig) {
    let (switch, [mut a, mut b]) = network(rig, [split(), config]);
    before_expiry(&switch, |some_expired| {
        b.rx().discard().unwrap();
        b.rx().refill();
        let mut flow = TrafficFlow::new(a.mac, b.mac, 500);
        burst(&mut flow, &mut a, 700);
        eventually("the burst arrives", || {
            flow.receive(b.rx()).unwrap() == 0 && (flow.under_way() == 0 || some_expired())
        });
        assert_eq!(flow.report().corrupt, 0);
        flow.report().frames == 700
    });
    assert_eq!(switch.port("b").dropped("backlog_full"), 0);
}

/// The switch is asleep when the last buffer comes, so it must have asked for that kick.
fn a_frame_waits_until_enough_buffers_are_posted(rig: &Rig, config: GuestConfig) {
    for features in [0, vuswitch_guest_driver::feature::EVENT_IDX] {
        let receiver = GuestConfig { refill: false, ..config.clone().with(features) };
        let (switch, [mut a, mut b]) = strangers(rig, [split().sending(5000), receiver]);
        before_expiry(&switch, |some_expired| {
            b.reset().unwrap();
            let sent = a.say(b.mac, 5000);
            a.wait_until_sent().unwrap();
            for _ in 0..3 {
                assert_eq!(b.try_receive().unwrap(), None);
                eventually("the switch sleeps", || switch.is_asleep());
                b.rx().post(1);
            }
            let arrived = eventually_some("the frame arrives", || match b.try_receive().unwrap() {
                None => some_expired().then_some(None),
                got => Some(got),
            });
            arrived.inspect(|got| assert_same(&got.bytes, &sent)).is_some()
        });
    }
}

fn beyond_the_backlog_every_frame_is_delivered_or_counted(rig: &Rig, config: GuestConfig) {
    let (switch, [mut a, mut b]) = strangers(rig, [split(), config]);
    let mut flow = TrafficFlow::new(a.mac, b.mac, 1500);
    eventually("the backlog overflows", || {
        burst(&mut flow, &mut a, 3000);
        let port = switch.port("b");
        assert!(port.backlog_frames * 1500 <= 1 << 20, "{port:?}");
        port.dropped("backlog_full") > 0
    });
    eventually("the backlog drains", || flow.receive(b.rx()).unwrap() == 0 && switch.port("b").backlog_frames == 0);
    let port = settled(&switch, flow.sent());
    flow.receive(b.rx()).unwrap();
    flow.give_up();
    let report = flow.report();
    assert_eq!((report.frames, report.lost, report.corrupt), (port.tx_frames, port.all_dropped(), 0));
    assert_eq!(port.all_dropped(), port.dropped("backlog_full") + port.dropped("backlog_expired"));
    assert_eq!(switch.port("a").rx_frames, flow.sent());
}

fn frames_that_wait_too_long_are_dropped(rig: &Rig, config: GuestConfig) {
    let (switch, [mut a, mut b]) = strangers(rig, [split(), GuestConfig { refill: false, ..config }]);
    burst(&mut TrafficFlow::new(a.mac, b.mac, 100), &mut a, 10);
    assert_eq!(settled(&switch, 10).dropped("backlog_expired"), 10);
    b.rx().refill();
    a.tell(&mut b, 60);
}

fn a_paused_guest_holds_up_nobody(rig: &Rig, config: GuestConfig) {
    let (switch, [mut a, mut b, mut c]) = network(rig, [split(), config, split()]);
    // First its processors stand still, and then its VMM stops the rings.
    for stopped in [false, true] {
        if stopped {
            b.stop().unwrap();
        }
        for _ in 0..200 {
            (0..10).for_each(|_| _ = a.say(b.mac, 1500));
            let sent = a.say(c.mac, 100);
            // Frames for a stopped guest may be flooded.
            while c.next_frame().bytes != sent {}
        }
    }
    assert!(switch.port("b").all_dropped() > 0);
    b.start().unwrap();
    a.reach(&mut b);
}

fn frames_for_a_guest_that_leaves_are_counted(rig: &Rig, config: GuestConfig) {
    let (switch, [mut a, b]) = strangers(rig, [split(), GuestConfig { refill: false, ..config }]);
    burst(&mut TrafficFlow::new(a.mac, b.mac, 100), &mut a, 50);
    switch.wait_for_port("b", "holds the frames", |port| port.backlog_frames + port.all_dropped() == 50);
    drop(b);
    // The next guest is somebody else, and must not get them.
    let mut next = join(&switch, "b", split());
    let port = settled(&switch, 50);
    assert_eq!(port.dropped("receiver_stopped") + port.dropped("backlog_expired"), 50, "{port:?}");
    a.tell(&mut next, 60);
}
