//! TAP ports.

use std::net::UdpSocket;
use std::os::fd::AsRawFd;

use vuswitch_guest_driver::{DriverHeader, Guest, GuestConfig, feature};
use vuswitch_suite::qemu::UnixUser;
use vuswitch_suite::{PATIENCE, Rig, TestCase, tests};

use crate::host::*;
use crate::packets::{IpAddresses, TestPacket, ports_and_payload};
use crate::support::*;

pub fn all() -> Vec<TestCase> {
    tests![
        frames_of_every_size_cross_and_the_device_lasts_through_an_upgrade,
        offloads_pass_through_whole_or_are_finished_for_a_guest_without_them,
        every_queue_carries_flows_both_ways,
        the_port_follows_its_device_down_away_and_back,
        a_device_that_the_switch_made_is_made_again_and_goes_with_the_port,
        without_the_privilege_the_port_waits_for_a_device_made_for_its_user,
        a_device_that_is_no_tap_or_is_taken_is_refused,
        what_the_device_drops_is_counted,
        under_the_units_restrictions_the_remedy_is_to_edit_the_unit,
    ]
}

fn frames_of_every_size_cross_and_the_device_lasts_through_an_upgrade(rig: &Rig) {
    isolate();
    let switch = rig.switch(&["a", "tap:t0"]);
    sh("ip link set t0 mtu 9000; ip address add 192.0.2.2/24 dev t0");
    let mut config = split().sending(9014);
    config.tx.cuts = vec![5, 40, 100];
    let (mut a, cable) = (join(&switch, "a", config), RawSocket::on("t0"));
    let lens = [14, 42, 64, 65, 256, 257, 1514, 9014];
    cable.converse(&mut a, &lens);

    let before = sh("ip -o address show dev t0");
    upgrade(&switch);
    assert_eq!(sh("ip -o address show dev t0"), before);
    cable.converse(&mut a, &lens);
    let row = switch.port("t0");
    assert_eq!((&*row.state, &*row.strategy, row.all_dropped()), ("up", "tap", 0));
    assert_eq!([row.rx_frames, row.tx_frames, row.direct_frames], [16, 16, 0]);
}

pub fn offloading() -> GuestConfig {
    let sent = feature::CSUM | feature::HOST_TSO4 | feature::HOST_USO;
    let received = feature::GUEST_CSUM | feature::GUEST_TSO4 | feature::GUEST_USO4 | feature::GUEST_USO6;
    split().with(sent | received).sending(66_000)
}

/// The host as 192.0.2.2 on `t0`, with a socket that sends to `guest` in segments of 1,000 bytes.
pub fn udp_host(guest: &Guest) -> UdpSocket {
    sh(&format!("ip link set t0 address {}; ip address replace 192.0.2.2/24 dev t0", mac_text(OUTSIDE)));
    sh(&format!("ip neighbour replace 192.0.2.1 lladdr {} dev t0", mac_text(guest.mac)));
    let socket = UdpSocket::bind("192.0.2.2:5000").unwrap();
    socket.connect("192.0.2.1:4000").unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let size: libc::c_int = 1000;
    // SAFETY: the option reads an `int`.
    let set =
        unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_UDP, libc::UDP_SEGMENT, (&raw const size).cast(), 4) };
    assert_eq!(set, 0);
    socket
}

/// The next frames must be `payload` in finished datagrams of 1,000 bytes.
#[track_caller]
pub fn expect_segments(guest: &mut Guest, payload: &[u8]) {
    for segment in payload.chunks(1000) {
        let got = guest.next_frame();
        assert_eq!((got.header, ports_and_payload(&got.bytes).1), (DriverHeader::default(), segment));
        // Addresses and ports may change places without changing the sum.
        let alike = TestPacket { payload: segment.to_vec(), ..TestPacket::udp(guest.mac, OUTSIDE, IpAddresses::V4, 0) };
        assert_eq!(got.bytes[40..42], alike.finished()[40..42], "the checksum");
    }
}

fn offloads_pass_through_whole_or_are_finished_for_a_guest_without_them(rig: &Rig) {
    isolate();
    let switch = rig.switch(&["a", "plain", "tap:t0"]);
    let mut a = join(&switch, "a", offloading());
    let (host, packet) = (udp_host(&a), TestPacket::udp(OUTSIDE, a.mac, IpAddresses::V4, 30_500));
    let (header, bytes) = packet.large(1000);
    a.send_on(0, header, &bytes).unwrap();
    for segment in packet.payload.chunks(1000) {
        let mut got = [0; 2000];
        let len = host.recv(&mut got).expect("Linux accepts the segment");
        assert_same(&got[..len], segment);
    }
    assert_eq!(switch.port("t0").tx_frames, 1);

    host.send(&packet.payload).unwrap();
    let got = a.next_frame();
    assert_eq!((got.header.gso_type, got.header.gso_size), (DriverHeader::GSO_UDP_L4, 1000));
    assert_same(&got.bytes[42..], &packet.payload);

    drop(host);
    let mut plain = join(&switch, "plain", split());
    udp_host(&plain).send(&packet.payload).unwrap();
    expect_segments(&mut plain, &packet.payload);
}

fn every_queue_carries_flows_both_ways(rig: &Rig) {
    isolate();
    let switch = rig.switch(&["a", "tap:t0,queues=4"]);
    let (mut a, cable) = (join(&switch, "a", split()), RawSocket::on("t0"));
    for port in 0..200 {
        let out = TestPacket { ports: [port, 9], ..TestPacket::udp(OUTSIDE, a.mac, IpAddresses::V4, 100) };
        a.send(&out.finished()).unwrap();
        cable.expect(&out.finished());
        let back = TestPacket { to: a.mac, from: OUTSIDE, ..out }.finished();
        cable.send(&back);
        a.expect(&back);
    }
    let workers: serde_json::Value = switch.json("workers");
    let queues = workers[0]["queues"].as_array().unwrap().iter().filter(|queue| queue["port"] == "t0");
    assert_eq!(queues.filter(|queue| queue["frames"] != 0).count(), 4, "{workers}");
}

fn the_port_follows_its_device_down_away_and_back(rig: &Rig) {
    isolate();
    sh("ip tuntap add t0 mode tap");
    let switch = rig.switch(&["a", "b,network=n", "c,network=n", "flood", "tap:t0"]);
    let [mut a, b, c] = ["a", "b", "c"].map(|port| join(&switch, port, split()));
    let bystanders = talk(b, c);
    let mut expect_outage = |words: &[&str], remedy: &str| {
        let waiting = switch.wait_for_port("t0", "says why it waits", |row| {
            row.state == "waiting" && row.fault.as_ref().is_some_and(|fault| fault.contains(words[0]))
        });
        switch.wait_for_log(words);
        assert!(diagnosis(&switch).contains(&waiting.fault.unwrap()));
        sh(remedy);
        switch.wait_for_state("t0", "up");
        RawSocket::on("t0").converse(&mut a, &[60, 1514]);
    };
    let under_traffic = |script: &str| {
        let (sent, flood) = (switch.port("t0").tx_frames, flood(join(&switch, "flood", split()), OUTSIDE));
        switch.wait_for_port("t0", "is flooded", |row| row.tx_frames > sent + 100);
        sh(script);
        drop(flood.stop());
        switch.wait_for_state("flood", "waiting");
    };
    // Without this, the flood would reach `a` once the device's address is forgotten.
    ["a", "flood"].iter().for_each(|port| drop(switch.succeed(&["port", "set", port, "isolated=on"])));
    expect_outage(&["is down", "ip link set t0 up"], "ip link set t0 up");
    under_traffic("ip link set t0 down");
    expect_outage(&["is down"], "ip link set t0 up");
    under_traffic("ip link delete t0");
    expect_outage(&["was deleted", "ip tuntap add t0"], "ip tuntap add t0 mode tap multi_queue; ip link set t0 up");
    assert_flawless(bystanders.stop());
}

fn a_device_that_the_switch_made_is_made_again_and_goes_with_the_port(rig: &Rig) {
    let (elsewhere, home) = (isolate(), isolate());
    let switch = rig.switch(&["a", "tap:t0"]);
    let mut a = join(&switch, "a", split());
    sh("ip link delete t0");
    switch.wait_for_log(&["t0", "makes it again"]);
    switch.wait_for_log(&["t0", "opened"]);
    RawSocket::on("t0").converse(&mut a, &[60]);

    sh(&format!("ip link set t0 netns {}", elsewhere.path()));
    switch.wait_for_state("t0", "waiting");
    elsewhere.enter();
    sh("ip link set t0 up");
    switch.wait_for_state("t0", "up");
    RawSocket::on("t0").converse(&mut a, &[60]);
    switch.succeed(&["port", "remove", "t0"]);
    for namespace in [elsewhere, home] {
        namespace.enter();
        assert!(!sh("ip link").contains(" t0:"));
    }
}

fn without_the_privilege_the_port_waits_for_a_device_made_for_its_user(rig: &Rig) {
    isolate();
    add_nic(1);
    let mut switch = rig.unstarted_switch(&["a", "tap:t0"]);
    switch.run_by(UnixUser::unprivileged()).start();
    let mut a = join(&switch, "a", split());
    for spec in ["tap:t1", "xdp:nic"] {
        assert!(switch.refuse(&["port", "add", spec]).contains("CAP_NET_ADMIN"));
    }
    assert_eq!(switch.ports().len(), 2);
    let complaint = switch.wait_for_log(&["port t0", "CAP_NET_ADMIN"]);
    sh(complaint.split('`').nth(1).expect("it names a command"));
    switch.wait_for_state("t0", "up");
    RawSocket::on("t0").converse(&mut a, &[60, 1514]);
}

fn a_device_that_is_no_tap_or_is_taken_is_refused(rig: &Rig) {
    isolate();
    add_nic(1);
    sh("ip tuntap add single mode tap");
    let (owner, switch) = (rig.switch(&["tap:t0", "tap:multi,queues=2"]), rig.switch(&[]));
    for spec in ["tap:multi", "tap:multi,queues=2"] {
        assert!(switch.refuse(&["port", "add", spec]).contains("another program"));
    }
    owner.succeed(&["port", "set", "multi", "queues=3"]);
    for (spec, remedy) in [("tap:nic", "xdp:nic"), ("tap:t0", "another program"), ("tap:single,queues=2", "queues=")] {
        let complaint = switch.refuse(&["port", "add", spec]);
        assert!(complaint.contains(remedy), "{complaint}");
    }
    assert!(switch.ports().is_empty());
}

fn what_the_device_drops_is_counted(rig: &Rig) {
    isolate();
    let switch = rig.switch(&["a", "tap:t0"]);
    expect_host_drops(&switch, "t0", &RawSocket::on("t0"), &join(&switch, "a", split()), 3000);
}

fn under_the_units_restrictions_the_remedy_is_to_edit_the_unit(rig: &Rig) {
    use seccompiler::{SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule};
    // As RestrictAddressFamilies= does. The thread ends with the test, and its filter with it.
    let restricted = || {
        isolate();
        let netlink = SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, libc::AF_NETLINK as u64);
        let rules = [(libc::SYS_socket, vec![SeccompRule::new(vec![netlink.unwrap()]).unwrap()])].into();
        let (refusal, machine) = (SeccompAction::Errno(libc::EAFNOSUPPORT as u32), std::env::consts::ARCH.try_into());
        let filter = SeccompFilter::new(rules, SeccompAction::Allow, refusal, machine.unwrap()).unwrap();
        seccompiler::apply_filter(&seccompiler::BpfProgram::try_from(filter).unwrap()).unwrap();
        let complaint = rig.switch(&[]).refuse(&["port", "add", "tap:vu0"]);
        for words in ["systemctl edit vuswitch", "RestrictAddressFamilies=AF_NETLINK", "DeviceAllow=/dev/net/tun rw"] {
            assert!(complaint.contains(words), "{complaint}");
        }
    };
    std::thread::scope(|scope| drop(scope.spawn(restricted)));
}
