//! AF_XDP ports, on veth pairs.

use rustix::thread::{UnshareFlags, unshare_unsafe};
use vuswitch_suite::{Rig, Signal, TestCase, TestPortRow, eventually, tests};

use crate::host::*;
use crate::packets::{IpAddresses, TestPacket};
use crate::support::*;

pub fn all() -> Vec<TestCase> {
    tests![
        frames_cross_for_many_laps_of_the_rings_and_through_upgrades,
        every_queue_of_the_nic_is_read,
        an_interface_that_the_host_uses_is_refused_unless_forced,
        the_program_is_gone_after_an_exit_and_after_a_crash,
        the_port_follows_its_interface_down_away_and_back,
        a_tag_that_arrives_beside_its_frame_is_kept,
        where_a_tag_cannot_be_kept_the_port_waits_for_the_remedy,
        what_the_socket_drops_is_counted,
    ]
}

fn frames_cross_for_many_laps_of_the_rings_and_through_upgrades(rig: &Rig) {
    isolate();
    add_nic(1);
    let switch = rig.switch(&["a", "xdp:nic"]);
    let (mut a, cable) = (join(&switch, "a", split()), RawSocket::on("far"));
    let lens = [14, 60, 64, 65, 1514].repeat(20);
    for _ in 0..2 {
        (0..12).for_each(|_| cable.converse(&mut a, &lens));
        upgrade(&switch);
    }
    cable.converse(&mut a, &lens);
    let row = switch.port("nic");
    assert_eq!((&*row.strategy, row.mode.as_deref()), ("xdp", Some("copy")));
    assert_eq!([row.rx_frames, row.tx_frames, row.all_dropped()], [2500, 2500, 0]);
    assert!(switch.succeed(&["ports"]).contains("xdp (copy)"));
    assert_eq!(switch.log_lines(&["anew"]), [""; 0]);
    a.say(OUTSIDE, 1515);
    expect_drops(&switch, "nic", "over_mtu", 1);
}

fn every_queue_of_the_nic_is_read(rig: &Rig) {
    isolate();
    add_nic(4);
    let switch = rig.switch(&["a", "xdp:nic"]);
    let (mut a, cable) = (join(&switch, "a", split()), RawSocket::on("far"));
    for port in 0..200 {
        let packet = TestPacket { ports: [port, 9], ..TestPacket::udp(a.mac, OUTSIDE, IpAddresses::V4, 100) };
        cable.send(&packet.finished());
        a.expect(&packet.finished());
        let back = TestPacket { to: OUTSIDE, from: a.mac, ..packet }.finished();
        a.send(&back).unwrap();
        cable.expect(&back);
    }
    let workers: serde_json::Value = switch.json("workers");
    let queues = workers[0]["queues"].as_array().unwrap().iter().filter(|queue| queue["port"] == "nic");
    assert_eq!(queues.filter(|queue| queue["frames"] != 0).count(), 4, "{workers}");
}

fn is_taken() -> bool {
    let link = sh("ip -d link show nic");
    assert_eq!(link.contains("xdp"), link.contains("promiscuity 1"), "{link}");
    link.contains("xdp")
}

fn an_interface_that_the_host_uses_is_refused_unless_forced(rig: &Rig) {
    isolate();
    add_nic(1);
    let switch = rig.switch(&["a"]);
    for (script, cause) in [
        ("ip link add name m0 link nic type macvlan", "the macvlan device m0"),
        ("ip link delete m0; ip link add name br0 type bridge; ip link set nic master br0", "bond or a bridge"),
        (
            "ip link delete br0; echo 0 >/proc/sys/net/ipv6/conf/nic/disable_ipv6; ip a add 2001:db8::2/64 dev nic",
            "::2",
        ),
        ("ip address flush nic; ip address add 192.0.2.2/24 dev nic label nic:1", "192.0.2.2"),
    ] {
        sh(script);
        let complaint = switch.refuse(&["port", "add", "xdp:nic"]);
        assert!(complaint.contains(cause) && complaint.contains("force=on"), "{complaint}");
        assert!(!sh("ip link show nic").contains("xdp"));
    }
    assert!(switch.refuse(&["port", "add", "xdp:lo,force=on"]).contains("not an Ethernet interface"));
    let mut refused = rig.unstarted_switch(&["xdp:nic"]);
    refused.spawn();
    assert!(!refused.wait_for_exit().success() && refused.log().contains("force=on"));

    switch.succeed(&["port", "add", "xdp:nic,force=on"]);
    assert!(is_taken());
    assert!(rig.switch(&[]).refuse(&["port", "add", "xdp:nic,force=on"]).contains("stop the program"));
    switch.succeed(&["port", "remove", "nic"]);
    sh("ip address flush nic; ip address add fe80::2/64 dev nic");
    switch.succeed(&["port", "add", "xdp:nic"]);
    assert_eq!(switch.port("nic").state, "up");
}

fn the_program_is_gone_after_an_exit_and_after_a_crash(rig: &Rig) {
    isolate();
    add_nic(1);
    let mut switch = rig.unstarted_switch(&["xdp:nic"]);
    for signal in [Signal::KILL, Signal::TERM] {
        switch.start();
        assert!(is_taken());
        switch.signal(signal);
        switch.wait_for_exit();
        eventually("the interface is the host's again", || {
            let link = sh("ip -d link show nic");
            !link.contains("xdp") && link.contains("promiscuity 0")
        });
    }
}

fn the_port_follows_its_interface_down_away_and_back(rig: &Rig) {
    isolate();
    let switch = rig.switch(&["a,isolated=on", "flood,isolated=on", "xdp:nic"]);
    let mut a = join(&switch, "a", split().sending(3014));
    let await_cause = |cause: &str| {
        switch.wait_for_port("nic", cause, |row| row.fault.as_ref().is_some_and(|fault| fault.contains(cause)));
        assert!(diagnosis(&switch).contains(cause));
    };
    let mut expect_return = |len: usize| {
        switch.wait_for_state("nic", "up");
        RawSocket::on("far").converse(&mut a, &[60, len]);
    };
    let under_traffic = |script: &str| {
        let (sent, flood) = (switch.port("nic").tx_frames, flood(join(&switch, "flood", split()), OUTSIDE));
        switch.wait_for_port("nic", "is flooded", |row| row.tx_frames > sent + 100);
        sh(script);
        drop(flood.stop());
        switch.wait_for_state("flood", "waiting");
    };
    await_cause("there is no interface nic");
    add_nic(1);
    expect_return(1514);
    under_traffic("ip link set nic down");
    await_cause("ip link set nic up");
    sh("ip link set nic mtu 9000 up");
    await_cause("MTU of 9000");
    sh("ip link set far mtu 3000; ip link set nic mtu 3000");
    expect_return(3014);
    under_traffic("ip link set far down");
    switch.wait_for_log(&["no carrier"]);
    under_traffic("ip link delete nic");
    await_cause("there is no interface nic");
    add_nic(2);
    expect_return(1514);
}

fn a_tag_that_arrives_beside_its_frame_is_kept(rig: &Rig) {
    isolate();
    add_nic(1);
    // Linux takes the tag out of a frame that it receives, and a bridge passes it on that way.
    sh("ip link add in type veth peer name out; ip link add name br0 type bridge mcast_snooping 0
        ip link set far master br0; ip link set out master br0; for it in in out br0; do ip link set $it up; done");
    eventually("the bridge forwards", || sh("bridge link").matches("state forwarding").count() == 2);
    let switch = rig.switch(&["twenty,vlan=20", "xdp:nic"]);
    let mut twenty = join(&switch, "twenty", split());
    if switch.port("nic").fault.is_some() {
        // Before Linux 6.8, a program cannot ask for the tag.
        sh(switch.wait_for_log(&["port nic", "txvlan off"]).split('`').nth(1).unwrap());
        switch.wait_for_state("nic", "up");
    }
    let cable = RawSocket::on("in");
    for len in [60, 1000, 1514] {
        cable.say(BROADCAST, len);
        let sent = frame(BROADCAST, OUTSIDE, len);
        cable.send(&tagged(&sent, &[0x8100, 0x6000 | 20]));
        twenty.expect(&sent);
        upgrade(&switch);
    }
}

fn where_a_tag_cannot_be_kept_the_port_waits_for_the_remedy(rig: &Rig) {
    // The thread ends with the test, and its mounts with it.
    let on_an_old_kernel = || {
        isolate();
        // SAFETY: the table of descriptors stays shared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::FS) }.unwrap();
        sh("mount --make-rprivate /; [ ! -d /sys/kernel/btf ] || mount -t tmpfs none /sys/kernel/btf");
        add_nic(1);
        sh("ethtool -K far txvlan on");
        let switch = rig.switch(&["xdp:nic"]);
        let says_why = |row: &TestPortRow| row.fault.as_ref().is_some_and(|fault| fault.contains("far txvlan off"));
        let fault = switch.wait_for_port("nic", "names the remedy", says_why).fault.unwrap();
        sh(fault.split('`').nth(1).unwrap());
        switch.wait_for_state("nic", "up");
        sh("ethtool -K far txvlan on");
        switch.wait_for_port("nic", "waits again", says_why);
    };
    std::thread::scope(|scope| drop(scope.spawn(on_an_old_kernel)));
}

fn what_the_socket_drops_is_counted(rig: &Rig) {
    isolate();
    add_nic(1);
    let switch = rig.switch(&["a", "xdp:nic"]);
    expect_host_drops(&switch, "nic", &RawSocket::on("far"), &join(&switch, "a", split()), 3000);
}
