//! Guards between two of Linux's stacks, under nmap, arping, ping and iperf3.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::process::Command;

use vuswitch_suite::qemu::{ChildConsole, UnixUser};
use vuswitch_suite::{PATIENCE, Rig, TestCase, TestSwitch, eventually, tests};

use crate::host::*;

pub fn all() -> Vec<TestCase> {
    tests![linux_speaks_only_for_its_own_addresses, linux_is_reached_only_where_its_rules_allow]
}

/// The guarded stack, behind port t0, and the other, behind t1. The thread is left in the second.
fn two_stacks(rig: &Rig, keys: &str) -> (TestSwitch, [TestNamespace; 2]) {
    let stacks = [isolate(), isolate()];
    isolate();
    let switch = rig.switch(&[&format!("tap:t0,{keys}"), "tap:t1"]);
    for (number, stack) in stacks.iter().enumerate() {
        sh(&format!(
            "ip link add far{number} type veth peer name eth0 netns {}; ip link add join{number} type bridge mcast_snooping 0
             for link in far{number} t{number}; do ip link set $link master join{number} up; done
             ip link set join{number} up",
            stack.path()
        ));
    }
    for (host, stack) in (1..).zip(&stacks) {
        stack.enter();
        sh(&format!(
            "echo 0 >/proc/sys/net/ipv6/conf/eth0/accept_dad; echo 0 >/proc/sys/net/ipv6/conf/eth0/disable_ipv6
             ip link set eth0 up; ip address add 192.0.2.{host}/24 dev eth0; ip address add 2001:db8::{host}/64 dev eth0"
        ));
    }
    (switch, stacks)
}

fn succeeds(command: &str) -> bool {
    Command::new("sh").args(["-c", command]).output().expect("sh runs").status.success()
}

#[track_caller]
fn reach(command: &str) {
    eventually(command, || succeeds(command));
}

/// The command must fail, and the guarded port count a drop.
#[track_caller]
fn is_stopped(switch: &TestSwitch, command: &str, reason: &str) {
    let before = switch.port("t0").dropped(reason);
    eventually(reason, || {
        assert!(!succeeds(command), "`{command}` got through");
        switch.port("t0").dropped(reason) > before
    });
}

fn linux_speaks_only_for_its_own_addresses(rig: &Rig) {
    let (switch, [guarded, other]) = two_stacks(rig, "allow-ip=192.0.2.1+2001:db8::1");
    guarded.enter();
    for target in ["192.0.2.2", "2001:db8::2"] {
        reach(&format!("ping -c 1 -W 1 {target} && ping -c 1 -W 1 -s 5000 {target}"));
    }
    reach("arping -c 1 -I eth0 192.0.2.2");
    assert_eq!(diagnosis(&switch).matches("recent frames").count(), 0, "{:?}", switch.port("t0"));

    sh("ip address add 192.0.2.9/24 dev eth0; ip address add 2001:db8::9/64 dev eth0");
    is_stopped(&switch, "ping -c 1 -W 0.1 -I 192.0.2.9 192.0.2.2", "ip_not_allowed");
    is_stopped(&switch, "arping -c 1 -w 1 -s 192.0.2.9 -I eth0 192.0.2.2", "ip_not_allowed");
    other.enter();
    is_stopped(&switch, "ping -c 1 -W 0.1 2001:db8::9", "ip_not_allowed");
    assert!(!sh("ip neighbour").lines().any(|line| line.contains("9 dev eth0 lladdr")));
}

fn linux_is_reached_only_where_its_rules_allow(rig: &Rig) {
    let (switch, [guarded, other]) = two_stacks(rig, "allow-in=22+5201+udp:53+icmp,allow-out=udp:123");
    for target in ["192.0.2.1", "2001:db8::1"] {
        reach(&format!("ping -c 1 -W 1 -s 5000 {target}"));
    }
    guarded.enter();
    let [ssh, _telnet] = [22, 23].map(|port| TcpListener::bind(("::", port)).unwrap());
    let server = ChildConsole::spawn(Command::new("iperf3").args(["--server", "--forceflush"]), UnixUser::current());
    server.read_until("Server listening");
    is_stopped(&switch, "ping -c 1 -W 0.1 192.0.2.2", "out_not_allowed");
    // The error that a closed port causes is related, and comes back.
    let client = UdpSocket::bind("192.0.2.1:0").unwrap();
    client.connect("192.0.2.2:123").unwrap();
    client.set_read_timeout(Some(PATIENCE)).unwrap();
    client.send(b"time?").unwrap();
    assert_eq!(client.recv(&mut [0; 9]).unwrap_err().kind(), ErrorKind::ConnectionRefused);

    other.enter();
    let scans = ["-sS 192.0.2.1", "-sS -g 67 --ip-options R 192.0.2.1", "-sS --mtu 24 --data-length 60 192.0.2.1"];
    for scan in scans.into_iter().chain(["-6 -sS 2001:db8::1"]) {
        eventually(scan, || {
            let found = sh(&format!("nmap -n -Pn -p 22-23 --max-retries 0 --max-rtt-timeout 100ms -oG - {scan}"));
            assert!(!found.contains("23/open") && !found.contains("23/closed"), "{found}");
            found.contains("22/open")
        });
    }
    sh("iperf3 --client 192.0.2.1 --bytes 4M --reverse");

    let mut ours = TcpStream::connect("192.0.2.1:22").unwrap();
    let mut theirs = ssh.accept().unwrap().0;
    upgrade(&switch);
    theirs.write_all(b"1").unwrap();
    ours.set_read_timeout(Some(PATIENCE)).unwrap();
    ours.read_exact(&mut [0]).unwrap();
    switch.succeed(&["port", "set", "t0", "allow-in=icmp", "allow-out=all"]);
    let before = switch.port("t0").dropped("in_not_allowed");
    theirs.write_all(b"2").unwrap();
    switch.wait_for_port("t0", "ends the connection", |row| row.dropped("in_not_allowed") > before);
    ours.set_nonblocking(true).unwrap();
    assert_eq!(ours.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
}
