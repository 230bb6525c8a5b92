//! Drivers that reload, guests that pause, and a switch that crashes.

use serde_json::json;
use vuswitch_suite::qemu::{GUEST_PATIENCE, QemuMachine, TcpTransfer, TestNic, boot};
use vuswitch_suite::{Rig, TestCase, slow, tests, within};

use crate::feature::RING_PACKED;
use crate::support::{plain, uml};

pub fn all() -> Vec<TestCase> {
    let quick = tests![
        a_paused_guest_holds_up_nobody_and_carries_on_afterwards,
        after_a_crash_packed_rings_resume_or_say_that_their_position_is_unknown,
    ];
    [quick, slow(tests![guests_are_reachable_after_each_of_50_driver_reloads_under_a_flood])].concat()
}

fn guests_are_reachable_after_each_of_50_driver_reloads_under_a_flood(rig: &Rig) {
    let switch = rig.switch(&["peer", "qemu", "uml"]);
    let ([qemu], peer) = (boot([plain(&switch, "qemu", 2)]), uml(&switch, "peer", 1));
    // Each ping is four frames, to a network that nobody is in.
    peer.run("ip address add 198.51.100.1/24 broadcast + dev eth0");
    peer.run("ping -q -c 500000 -i 0.002 -s 5000 198.51.100.255 >/dev/null &");

    // QEMU stops the rings for a reset, and User-Mode Linux only disables them.
    for (port, guest) in [("qemu", qemu), ("uml", uml(&switch, "uml", 3))] {
        switch.wait_for_port(port, "is flooded", |port| port.tx_frames > 100);
        for _ in 0..25 {
            guest.reload_driver();
            guest.ping(peer.nic(0));
        }
        guest.assert_unharmed();
    }
    peer.run("pidof ping");
    assert_eq!(switch.log_lines(&["stopped:"]), [""; 0]);
}

fn a_paused_guest_holds_up_nobody_and_carries_on_afterwards(rig: &Rig) {
    let switch = rig.switch(&["a", "b", "paused"]);
    let sleeper = QemuMachine::new([TestNic::new(switch.socket("paused"), 3).with("packed=on")]);
    let ([paused], a, b) = (boot([sleeper]), uml(&switch, "a", 1), uml(&switch, "b", 2));
    let interrupted = TcpTransfer::start(&b, &paused, &paused.nic(0).ipv4());

    paused.monitor("stop", json!({}));
    let delivered = switch.wait_for_state("paused", "connected").tx_frames;
    // More than a ring and a backlog hold, so the sender gets so far only if its buffers keep coming back.
    a.run(&format!("arp -s {} {}", paused.nic(0).ipv4(), paused.nic(0).mac()));
    a.run(&format!("ping -q -c 20000 -i 0.005 -s 30000 {} >/dev/null &", paused.nic(0).ipv4()));
    switch.wait_for_port("a", "has sent 3,000 frames", |port| port.rx_frames >= 3000);
    a.run("kill $(pidof ping)");
    TcpTransfer::start(&a, &b, &b.nic(0).ipv4()).finish();
    assert_eq!(switch.port("paused").tx_frames, delivered, "a stopped guest's memory was written");

    paused.monitor("cont", json!({}));
    interrupted.await_progress();
    interrupted.finish();
    paused.assert_unharmed();
}

/// QEMU keeps no record of a packed ring's position that outlasts its back end.
fn after_a_crash_packed_rings_resume_or_say_that_their_position_is_unknown(rig: &Rig) {
    let mut switch = rig.switch(&["a", "packed"]);
    let [packed] = boot([QemuMachine::new([TestNic::new(switch.socket("packed"), 2).with("packed=on")])]);
    let mut a = uml(&switch, "a", 1);
    assert!(packed.negotiated(0, RING_PACKED));
    let ping = format!("ping -c 1 -W 1 {}", packed.nic(0).ipv4());

    // The rings stop within their first lap, and then within their second, where the wrap counters differ.
    for frames in [20, 300] {
        a.run(&format!("ping -q -A -c {frames} {}", packed.nic(0).ipv4()));
        drop(a);
        switch.restart();
        // User-Mode Linux does not reconnect.
        a = uml(&switch, "a", 1);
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
        TcpTransfer::start(from, to, &to.nic(0).ipv4()).finish();
        to.assert_unharmed();
    }
}
