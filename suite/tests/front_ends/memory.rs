//! Guest memory that is private, grows, or moves to another QEMU.

use std::fs;

use serde_json::json;
use vuswitch_suite::qemu::{GUEST_PATIENCE, LinuxGuest, MEMORY_BYTES, QemuMachine, TcpTransfer, TestNic, boot};
use vuswitch_suite::{Rig, TestCase, TestSwitch, eventually, tests, within};

use crate::feature::GUEST_ANNOUNCE;
use crate::support::{plain, uml};

pub fn all() -> Vec<TestCase> {
    tests![
        a_guest_migrates_during_a_transfer_with_all_its_pages_and_addresses,
        memory_is_plugged_in_during_a_transfer,
        the_log_names_share_on_when_a_guests_memory_is_private,
    ]
}

fn the_log_names_share_on_when_a_guests_memory_is_private(rig: &Rig) {
    let switch = rig.switch(&["private"]);
    let [guest] = boot([plain(&switch, "private", 1).with_private_memory()]);
    within(GUEST_PATIENCE, "the log names the remedy", || {
        guest.try_run("arping -c 1 -w 1 -I eth0 192.0.2.2").expect_err("nobody has that address");
        switch.log_lines(&["port private:", "share=on"]).pop()
    });
}

fn memory_is_plugged_in_during_a_transfer(rig: &Rig) {
    // More than the eight regions that one SET_MEM_TABLE can hold.
    const MODULES: usize = 9;
    let switch = rig.switch(&["a", "b"]);
    let growing = plain(&switch, "b", 2).arguments(&["-m", &format!("slots={MODULES},maxmem=2G")]);
    let ([b], a) = (boot([growing]), uml(&switch, "a", 1));
    // The new memory becomes the kernel's Normal zone, from which it prefers to take its buffers.
    b.run("echo online_kernel >/sys/devices/system/memory/auto_online_blocks");
    let blocks = || b.run("cat /sys/devices/system/memory/memory*/state | grep -c online").parse().unwrap_or(0_usize);
    let blocks_before = blocks();

    let streams = [TcpTransfer::start(&a, &b, &b.nic(0).ipv4()), TcpTransfer::start(&b, &a, &a.nic(0).ipv4())];
    for module in 0..MODULES {
        let id = format!("module{module}");
        b.monitor(
            "object-add",
            json!({ "qom-type": "memory-backend-memfd", "id": id, "size": 128 << 20, "share": true }),
        );
        b.monitor("device_add", json!({ "driver": "pc-dimm", "memdev": id }));
    }
    within(GUEST_PATIENCE, "the guest uses the memory", || (blocks() == blocks_before + MODULES).then_some(()));
    streams.iter().for_each(TcpTransfer::await_progress);
    streams.into_iter().for_each(TcpTransfer::finish);
    b.assert_unharmed();

    // This moves the rings into the new memory too.
    b.reload_driver();
    b.ping(a.nic(0));
    assert_eq!(switch.log_lines(&["stopped:"]), [""; 0]);
}

/// The guest receives on split rings and then, moving on, on packed ones. Its two other NICs are silent, so that
/// only the driver's announcement and the switch's RARP can move their addresses.
fn a_guest_migrates_during_a_transfer_with_all_its_pages_and_addresses(rig: &Rig) {
    const NICS: [&str; 4] = ["packed=off", "packed=on", "guest_announce=on", "guest_announce=off"];
    let port = |host: &str, index: usize| format!("{host}{index}");
    let mut ports: Vec<_> = (0..NICS.len()).flat_map(|index| [port("here", index), port("there", index)]).collect();
    ports.push("peer".to_owned());
    let switch = rig.switch(&ports.iter().map(String::as_str).collect::<Vec<_>>());
    let machine = |host: &str| {
        QemuMachine::new(
            (0..NICS.len()).map(|i| TestNic::new(switch.socket(&port(host, i)), 10 + i as u8).with(NICS[i])),
        )
    };
    let ([mut guest], peer) = (boot([machine("here")]), uml(&switch, "peer", 1));
    assert!(guest.negotiated(2, GUEST_ANNOUNCE) && !guest.negotiated(3, GUEST_ANNOUNCE));
    for index in 1..NICS.len() {
        guest.bring_up(index);
        peer.ping(guest.nic(index));
    }

    for (busy, host) in [(0, "there"), (1, "here")] {
        // Neither guest may go on to check its neighbours through the silent NICs.
        peer.run("ip neigh flush dev eth0");
        guest.run("ip neigh flush dev eth2; ip neigh flush dev eth3");
        let target = machine(host).arguments(&["-S", "-incoming", "defer"]).launch();
        TcpTransfer::start(&peer, &guest, &guest.nic(busy).ipv4());
        migrate(&guest, &target);
        assert_same_memory(&guest, &target);
        target.monitor("cont", json!({}));
        // QEMU's own announcements ended while the guest was held.
        target.monitor("announce-self", json!({ "initial": 50, "max": 550, "rounds": 20, "step": 100 }));

        let stream = TcpTransfer { sender: &peer, receiver: &target };
        stream.await_progress();
        stream.finish();
        for index in 0..NICS.len() {
            await_address(&switch, target.nic(index), &port(host, index));
        }
        target.assert_unharmed();
        guest = target;
    }
}

pub fn migrate(source: &LinuxGuest, target: &LinuxGuest) {
    let uri = json!({ "uri": format!("unix:{}", target.folder().join("migration").display()) });
    target.monitor("migrate-incoming", uri.clone());
    // Allow no pause at first, so that the switch writes to pages that have been sent already.
    source.monitor("migrate-set-parameters", json!({ "downtime-limit": 1, "max-bandwidth": 1 << 30 }));
    source.monitor("migrate", uri);
    within(GUEST_PATIENCE, "the migration completes", || {
        let progress = source.monitor("query-migrate", json!({}));
        assert_ne!(progress["status"], "failed", "{progress}");
        if progress["ram"]["dirty-sync-count"].as_u64() > Some(3) {
            source.monitor("migrate-set-parameters", json!({ "downtime-limit": 10_000 }));
        }
        (progress["status"] == "completed").then_some(())
    });
    within(GUEST_PATIENCE, "the target has the guest", || {
        (target.monitor("query-status", json!({}))["status"] == "paused").then_some(())
    });
}

/// Both guests are stopped, so a page that differs was written without a mark in the dirty log.
pub fn assert_same_memory(source: &LinuxGuest, target: &LinuxGuest) {
    const PAGE: usize = 4096;
    let [sent, received] = [source, target].map(|guest| {
        let dump = guest.folder().join("memory");
        guest.monitor("pmemsave", json!({ "val": 0, "size": MEMORY_BYTES, "filename": dump }));
        let memory = fs::read(&dump).expect("QEMU wrote the dump");
        fs::remove_file(dump).expect("the dump is ours");
        memory
    });
    assert_eq!([sent.len() as u64, received.len() as u64], [MEMORY_BYTES; 2]);
    let pages = sent.chunks(PAGE).zip(received.chunks(PAGE)).enumerate();
    let stale: Vec<_> = pages
        .filter(|(_, (sent, received))| sent != received)
        .map(|(page, (sent, received))| page * PAGE + sent.iter().zip(received).take_while(|(a, b)| a == b).count())
        .collect();
    assert!(stale.is_empty(), "pages were left behind, which first differ at {stale:x?}");
}

pub fn await_address(switch: &TestSwitch, nic: &TestNic, port: &str) {
    eventually(&format!("{} moves to {port}", nic.mac()), || {
        switch.fdb().iter().any(|entry| entry.mac == nic.mac() && entry.port == port)
    });
}
