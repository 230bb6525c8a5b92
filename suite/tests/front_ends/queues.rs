//! Guests with several queue pairs.

use vuswitch_suite::qemu::{GUEST_PATIENCE, LinuxGuest, QemuMachine, TcpTransfer, TestNic, boot};
use vuswitch_suite::{Rig, TestCase, TestSwitch, eventually, tests, within};

use crate::feature::MQ;

pub fn all() -> Vec<TestCase> {
    tests![the_enabled_queues_carry_traffic_through_ethtool_changes_and_a_crash_of_the_switch]
}

const PAIRS: u16 = 4;

fn the_enabled_queues_carry_traffic_through_ethtool_changes_and_a_crash_of_the_switch(rig: &Rig) {
    let mut switch = rig.switch(&["a", "b"]);
    let machine = |port, number| QemuMachine::new([TestNic::new(switch.socket(port), number).pairs(PAIRS)]);
    let [a, b] = boot([machine("a", 1).on_qemu_10(), machine("b", 2)]);
    assert!(b.negotiated(0, MQ));
    a.run(&format!("ethtool -L eth0 combined {PAIRS}"));
    // With one CPU, Linux starts with one pair.
    every_flow_arrives_on_enabled_queues(&switch, &a, &b, 1);

    let stream = TcpTransfer::start(&a, &b, &b.nic(0).ipv4());
    for pairs in [4, 1, 3, 2, 4] {
        b.run(&format!("ethtool -L eth0 combined {pairs}"));
        stream.await_progress();
    }
    stream.finish();
    for pairs in [2, 1, PAIRS] {
        b.run(&format!("ethtool -L eth0 combined {pairs}"));
        every_flow_arrives_on_enabled_queues(&switch, &a, &b, pairs);
    }

    let stream = TcpTransfer::start(&a, &b, &b.nic(0).ipv4());
    switch.restart();
    stream.await_progress();
    stream.finish();
    for (from, to) in [(&a, &b), (&b, &a)] {
        every_flow_arrives_on_enabled_queues(&switch, from, to, PAIRS);
        to.assert_unharmed();
    }
}

/// The sender uses all of its queues. Fewer frames than one ring holds are sent, so none has an excuse to be lost.
#[track_caller]
fn every_flow_arrives_on_enabled_queues(switch: &TestSwitch, sender: &LinuxGuest, receiver: &LinuxGuest, pairs: u16) {
    const FRAMES: u64 = 128;
    // The flood's frames are the only ones for an address that is not the guest's.
    let arrived = || {
        let count = receiver.run("awk '/^Ip: [0-9]/ { print $6 }' /proc/net/snmp");
        count.parse::<u64>().expect("InAddrErrors is a number")
    };
    sender.ping(receiver.nic(0));
    // QEMU 7.2 enables queues without waiting for an answer.
    eventually("the switch has read every message", || switch.is_asleep());
    let (arrived_before, before) = (arrived(), frames_by_queue(receiver));
    sender.run(&format!("flood {} {FRAMES} 10000", receiver.nic(0).mac()));
    within(GUEST_PATIENCE, "every frame arrives", || (arrived() >= arrived_before + FRAMES).then_some(()));
    assert_eq!(arrived(), arrived_before + FRAMES);

    let after = frames_by_queue(receiver);
    assert_eq!(after.len(), usize::from(pairs));
    assert!(after.iter().zip(&before).all(|(after, before)| after > before), "a queue is idle: {before:?}, {after:?}");
}

/// The driver lists its enabled queues alone.
fn frames_by_queue(guest: &LinuxGuest) -> Vec<u64> {
    let counts = guest.run("ethtool -S eth0 | awk '/rx_queue_[0-9]+_packets/ { print $2 }'");
    counts.lines().map(|count| count.parse().expect("a count is a number")).collect()
}
