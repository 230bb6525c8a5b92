//! What Linux guests do with their addresses, on ports that have no keys.

use vuswitch_suite::qemu::{LinuxGuest, TcpTransfer, TestNic};
use vuswitch_suite::uml::UmlMachine;
use vuswitch_suite::{Rig, TestCase, TestSwitch, eventually, tests};

use crate::support::uml;

pub fn all() -> Vec<TestCase> {
    tests![
        a_guest_that_bridges_two_ports_costs_bystanders_no_ping_and_is_named,
        a_guest_that_bridges_two_ports_gains_no_address_that_a_bystander_has_changed_to,
        a_bond_over_two_ports_needs_no_key_unless_setters_hide_that_it_is_one_guest,
        a_guest_may_change_its_address_but_not_to_a_neighbours,
        a_guest_is_reachable_after_a_reboot,
    ]
}

/// The ports `left` and `right`. Neither NIC has an IP address, or has sent anything.
fn guest_with_two_nics(switch: &TestSwitch) -> LinuxGuest {
    let guest =
        UmlMachine::new([TestNic::new(switch.socket("left"), 3), TestNic::new(switch.socket("right"), 4)]).boot();
    guest.bring_up(1);
    guest.run("ip address flush dev eth0 && ip address flush dev eth1");
    guest
}

/// What `vuswitch doctor` says, whatever its exit status.
fn diagnosis(switch: &TestSwitch) -> String {
    String::from_utf8_lossy(&switch.command(&["doctor"]).stdout).into_owned()
}

/// The answers are counted by the kernel, since `ping` would not wait for a late one.
#[track_caller]
fn assert_no_ping_is_lost(from: &LinuxGuest, to: &LinuxGuest) {
    const PINGS: u64 = 100;
    let answers = || {
        let count = from.run(
            "awk '/^Icmp: [a-zA-Z]/ { while ($++n != \"InEchoReps\"); } /^Icmp: [0-9]/ { print $n }' /proc/net/snmp",
        );
        count.parse::<u64>().expect("a count is a number")
    };
    let before = answers();
    let report = from.run(&format!("ping -q -c {PINGS} -i 0.005 {}", to.nic(0).ipv4()));
    eventually(&format!("every ping is answered:\n{report}"), || answers() >= before + PINGS);
}

#[track_caller]
fn assert_no_address_was_taken(switch: &TestSwitch) {
    for port in switch.ports() {
        assert_eq!(port.dropped("address_taken"), 0, "{port:?}");
    }
}

fn a_guest_that_bridges_two_ports_costs_bystanders_no_ping_and_is_named(rig: &Rig) {
    for bridge_speaks_first in [false, true] {
        let switch = rig.switch(&["a", "b", "left", "right"]);
        let (a, b, bridge) = (uml(&switch, "a", 1), uml(&switch, "b", 2), guest_with_two_nics(&switch));
        // With snooping, the bridge would send a report as it comes up.
        bridge.run("modprobe bridge && brctl addbr br0 && echo 0 >/sys/class/net/br0/bridge/multicast_snooping");
        bridge.run("brctl addif br0 eth0 && brctl addif br0 eth1 && ifconfig br0 192.0.2.3 up");
        assert!(switch.ports().iter().all(|port| port.rx_frames == 0), "somebody has spoken already");

        let (first, port) = if bridge_speaks_first { (&bridge, "left") } else { (&a, "a") };
        first.run("ping -q -c 3000 -i 0.05 192.0.2.255 >/dev/null &");
        switch.wait_for_port(port, "has sent a broadcast", |row| row.rx_frames > 0);
        assert_no_ping_is_lost(&a, &b);
        assert_no_ping_is_lost(&b, &a);
        eventually("the doctor names the loop and its ports", || {
            diagnosis(&switch).lines().any(|line| ["loop", "left", "right"].iter().all(|word| line.contains(word)))
        });
    }
}

fn a_guest_that_bridges_two_ports_gains_no_address_that_a_bystander_has_changed_to(rig: &Rig) {
    let switch = rig.switch(&["a", "b", "left", "right"]);
    let (a, b, bridge) = (uml(&switch, "a", 1), uml(&switch, "b", 2), guest_with_two_nics(&switch));
    a.ping(b.nic(0));
    a.run("ip link set eth0 address 02:00:00:00:00:aa");
    a.ping(b.nic(0));
    bridge.run("modprobe bridge && brctl addbr br0 && echo 0 >/sys/class/net/br0/bridge/multicast_snooping");
    bridge.run("brctl addif br0 eth0 && brctl addif br0 eth1 && ifconfig br0 up");
    a.run("ping -q -c 3000 -i 0.05 192.0.2.255 >/dev/null &");
    switch.wait_for_port("left", "has repeated a frame", |port| port.rx_frames > 0);
    assert_no_ping_is_lost(&a, &b);
}

fn a_bond_over_two_ports_needs_no_key_unless_setters_hide_that_it_is_one_guest(rig: &Rig) {
    const BOND: &str = "192.0.2.3";
    let ping = format!("ping -c 1 -W 1 {BOND}");
    let bond = |guest: &LinuxGuest, mode: &str| {
        guest.run(&format!("rmmod bonding; modprobe bonding mode={mode} && ifconfig bond0 {BOND} up"));
        guest.run("for nic in eth0 eth1; do ifconfig $nic down && echo +$nic >/sys/class/net/bond0/bonding/slaves || exit; done");
    };
    let activate =
        |guest: &LinuxGuest, nic: &str| guest.run(&format!("echo {nic} >/sys/class/net/bond0/bonding/active_slave"));

    let mut ports = ["peer", "left", "right"];
    if rig.strategy == "s2h" {
        let switch = rig.switch(&ports);
        let (peer, guest) = (uml(&switch, "peer", 1), guest_with_two_nics(&switch));
        bond(&guest, "active-backup");
        peer.run_until_it_succeeds(&ping);
        activate(&guest, "eth1");
        guest.run(&format!("ping -q -c 1000 -i 0.1 {} >/dev/null &", peer.nic(0).ipv4()));
        eventually("the doctor names the key", || diagnosis(&switch).contains("tenant="));
        ports = ["peer", "left,tenant=web", "right,tenant=web"];
    }

    let switch = rig.switch(&ports);
    let (peer, guest) = (uml(&switch, "peer", 1), guest_with_two_nics(&switch));
    bond(&guest, "active-backup");
    let stream = TcpTransfer::start(&peer, &guest, BOND);
    for (nic, port) in [("eth1", "right"), ("eth0", "left"), ("eth1", "right")] {
        let before = switch.port(port).tx_frames;
        activate(&guest, nic);
        stream.await_progress();
        assert!(switch.port(port).tx_frames > before, "{port} is idle");
    }
    stream.finish();

    // Here the address moves with every frame, which is no loop.
    bond(&guest, "balance-rr");
    TcpTransfer::start(&guest, &peer, &peer.nic(0).ipv4()).finish();
    guest.run("ip neigh flush dev bond0");
    guest.ping(peer.nic(0));
    assert!(!diagnosis(&switch).contains("loop"), "{}", diagnosis(&switch));
    assert_no_address_was_taken(&switch);
}

fn a_guest_may_change_its_address_but_not_to_a_neighbours(rig: &Rig) {
    let switch = rig.switch(&["a", "b", "changing"]);
    let (a, b, changing) = (uml(&switch, "a", 1), uml(&switch, "b", 2), uml(&switch, "changing", 3));
    let change_to = |mac: &str| changing.run(&format!("ip link set eth0 address {mac}"));
    a.ping(b.nic(0));
    for mac in [&changing.nic(0).mac(), "02:00:00:00:00:aa", "02:00:00:00:00:bb", &changing.nic(0).mac()] {
        change_to(mac);
        assert_no_ping_is_lost(&changing, &a);
        assert!(switch.fdb().iter().any(|entry| entry.mac == mac && entry.port == "changing"));
    }
    assert_no_address_was_taken(&switch);

    change_to(&b.nic(0).mac());
    changing.run("ping -q -c 10000 -i 0.002 192.0.2.255 >/dev/null &");
    switch.wait_for_port("changing", "is refused the address", |port| port.dropped("address_taken") > 0);
    assert_no_ping_is_lost(&a, &b);
}

fn a_guest_is_reachable_after_a_reboot(rig: &Rig) {
    let switch = rig.switch(&["peer", "a"]);
    let (peer, guest) = (uml(&switch, "peer", 1), uml(&switch, "a", 2));
    peer.ping(guest.nic(0));
    guest.run("touch /tmp/old");
    guest.reboot();
    guest.run("test ! -e /tmp/old");
    switch.wait_for_state("a", "up");
    assert_no_ping_is_lost(&peer, &guest);
    assert_no_address_was_taken(&switch);
}
