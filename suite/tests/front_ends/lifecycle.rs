//! Drivers that reload, guests that pause, and a switch that crashes.

use serde_json::json;
use vuswitch_suite::qemu::{GUEST_PATIENCE, Machine, Nic, Stream, boot};
use vuswitch_suite::{Rig, Test, tests, within};

use crate::feature::RING_PACKED;
use crate::plain;

pub fn all() -> Vec<Test> {
    tests![
        a_guest_is_reachable_after_each_of_50_driver_reloads_under_a_flood,
        a_paused_guest_holds_up_nobody_and_carries_on_afterwards,
        after_a_crash_packed_rings_resume_or_say_that_their_position_is_unknown,
    ]
}

const BROADCAST: &str = "ff:ff:ff:ff:ff:ff";

fn a_guest_is_reachable_after_each_of_50_driver_reloads_under_a_flood(rig: &Rig) {
    let switch = rig.switch(&["a", "b"]);
    let [a, b] = boot([plain(&switch, "a", 1), plain(&switch, "b", 2)]);
    a.run(&format!("flood {BROADCAST} 2000000 2000 &"));
    switch.wait_for_port("b", "is flooded", |port| port.tx_frames > 100);

    for _ in 0..50 {
        b.reload_driver();
        b.ping(a.nic(0));
    }
    a.run("grep 'Running: eth0' /proc/net/pktgen/kpktgend_0");
    b.assert_unharmed();
    assert_eq!(switch.log_lines(&["stopped:"]), [""; 0]);
}

fn a_paused_guest_holds_up_nobody_and_carries_on_afterwards(rig: &Rig) {
    let switch = rig.switch(&["a", "b", "paused"]);
    let sleeper = Machine::new([Nic::new(switch.socket("paused"), 3).with("packed=on")]);
    let [a, b, paused] = boot([plain(&switch, "a", 1), plain(&switch, "b", 2), sleeper]);
    let interrupted = Stream::start(&b, &paused, &paused.nic(0).ipv4());

    paused.monitor("stop", json!({}));
    let delivered = switch.wait_for_state("paused", "connected").tx_frames;
    // More than a ring and a backlog hold, so the sender finishes only if its buffers keep coming back.
    a.run(&format!("flood {} 3000 100000", paused.nic(0).mac()));
    Stream::start(&a, &b, &b.nic(0).ipv4()).finish();
    assert_eq!(switch.port("paused").tx_frames, delivered, "a stopped guest's memory was written");

    paused.monitor("cont", json!({}));
    interrupted.await_progress();
    interrupted.finish();
    paused.assert_unharmed();
}

/// QEMU keeps no record of a packed ring's position that outlasts its back end.
fn after_a_crash_packed_rings_resume_or_say_that_their_position_is_unknown(rig: &Rig) {
    let mut switch = rig.switch(&["a", "packed"]);
    let [a, packed] =
        boot([plain(&switch, "a", 1), Machine::new([Nic::new(switch.socket("packed"), 2).with("packed=on")])]);
    assert!(packed.negotiated(0, RING_PACKED));
    let ping = format!("ping -c 1 -W 1 {}", packed.nic(0).ipv4());

    // The rings stop within their first lap, and then within their second, where the wrap counters differ.
    for frames in [20, 300] {
        a.run(&format!("ping -q -A -c {frames} {}", packed.nic(0).ipv4()));
        switch.restart();
        let fault = within(GUEST_PATIENCE, "traffic resumes or the port says why not", || {
            if a.try_run(&ping).is_ok() { Some(None) } else { switch.port("packed").fault.map(Some) }
        });
        packed.assert_unharmed();
        if let Some(cause) = fault {
            assert!(cause.contains("position"), "{cause}");
            switch.wait_for_log(&["port packed:", "position"]);
            packed.reload_driver();
        }
        packed.ping(a.nic(0));
    }
    for (from, to) in [(&a, &packed), (&packed, &a)] {
        Stream::start(from, to, &to.nic(0).ipv4()).finish();
        to.assert_unharmed();
    }
}
