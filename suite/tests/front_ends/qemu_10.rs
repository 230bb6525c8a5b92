//! QEMU 10, with MSI-X and several queue pairs.

use serde_json::json;
use vuswitch_suite::qemu::{GUEST_PATIENCE, LinuxGuest, QemuMachine, TcpTransfer, TestNic, boot};
use vuswitch_suite::{Rig, TestCase, tests, within};

use crate::memory::{assert_same_memory, await_address, migrate};
use crate::support::{uml, upgrade};

pub fn all() -> Vec<TestCase> {
    tests![a_guest_with_four_pairs_outlasts_an_upgrade_a_migration_a_crash_and_a_reboot]
}

const PAIRS: u16 = 4;

fn a_guest_with_four_pairs_outlasts_an_upgrade_a_migration_a_crash_and_a_reboot(rig: &Rig) {
    let mut switch = rig.switch(&["peer", "here", "there"]);
    // The first port has the strongest claim to this address, and the guest must still take it along.
    let flags = switch.succeed(&["port", "show", "here", "--for", "qemu"]);
    let mac = flags.split(',').find_map(|property| property.strip_prefix("mac=")).expect("the flags have an address");
    let machine =
        |port| QemuMachine::new([TestNic::new(switch.socket(port), 2).with_mac(mac).pairs(PAIRS)]).on_qemu_10();
    let ([guest], peer) = (boot([machine("here")]), uml(&switch, "peer", 1));
    assert!(guest.monitor("query-version", json!({}))["qemu"]["major"].as_u64() >= Some(10));
    guest.run(&format!("ethtool -L eth0 combined {PAIRS}"));
    every_queue_interrupts(&peer, &guest);

    let stream = TcpTransfer::start(&guest, &peer, &peer.nic(0).ipv4());
    upgrade(&switch);
    stream.await_progress();
    stream.finish();
    every_queue_interrupts(&peer, &guest);

    let target = machine("there").arguments(&["-S", "-incoming", "defer"]).launch();
    TcpTransfer::start(&peer, &guest, &guest.nic(0).ipv4());
    migrate(&guest, &target);
    assert_same_memory(&guest, &target);
    target.monitor("cont", json!({}));
    // QEMU's own announcements ended while the guest was held.
    target.monitor("announce-self", json!({ "initial": 50, "max": 550, "rounds": 20, "step": 100 }));
    let stream = TcpTransfer { sender: &peer, receiver: &target };
    stream.await_progress();
    stream.finish();
    await_address(&switch, target.nic(0), "there");
    every_queue_interrupts(&peer, &target);
    drop((guest, peer));

    switch.restart();
    // User-Mode Linux does not reconnect.
    let peer = uml(&switch, "peer", 1);
    every_queue_interrupts(&peer, &target);
    target.assert_unharmed();

    target.reboot();
    peer.ping(target.nic(0));
    assert_eq!(switch.port("there").dropped("address_taken"), 0);
}

/// The peer tries connections of many flows, until the vector of each receive queue has fired.
#[track_caller]
fn every_queue_interrupts(peer: &LinuxGuest, guest: &LinuxGuest) {
    let interrupts = || -> Vec<u64> {
        let counts = guest.run("awk '/MSI.*virtio0-input/ { print $2 }' /proc/interrupts");
        counts.lines().map(|count| count.parse().expect("a count is a number")).collect()
    };
    peer.ping(guest.nic(0));
    let before = interrupts();
    assert_eq!(before.len(), usize::from(PAIRS), "each receive queue has an MSI-X vector");
    within(GUEST_PATIENCE, "every receive queue interrupts", || {
        peer.run(&format!("for port in $(seq 16); do ! nc -w 1 {} $port; done", guest.nic(0).ipv4()));
        interrupts().iter().zip(&before).all(|(after, before)| after > before).then_some(())
    });
}
