//! The NAT port's helper. `guests` has its traffic.

use std::net::{TcpListener, TcpStream};

use rustix::process::{Pid, kill_process, kill_process_group};
use vuswitch_suite::{Rig, Signal, TestCase, eventually, tests};

use crate::host::*;

pub fn all() -> Vec<TestCase> {
    tests![
        the_helper_is_replaced_when_it_dies_and_ends_with_the_switch,
        forwards_listen_on_loopback_and_change_only_if_they_can,
        without_qemu_the_port_says_so_and_the_switch_runs,
    ]
}

fn the_helper_is_replaced_when_it_dies_and_ends_with_the_switch(rig: &Rig) {
    isolate();
    let mut switch = rig.switch(&["nat,forward=2222:22"]);
    let [first] = switch.children()[..] else { panic!("there is one helper") };
    assert_eq!(sh(&format!("grep CapEff /proc/{first}/status")), "CapEff:\t0000000000000400", "only low ports");
    upgrade(&switch);
    kill_process_group(switch.pid(), Signal::HUP).unwrap();
    eventually("the hang-up waits, and is never acted on", || {
        sh(&format!("grep ShdPnd /proc/{first}/status")).ends_with('1') && switch.is_asleep()
    });
    assert_eq!(switch.children(), [first]);
    kill_process(Pid::from_raw(first as i32).unwrap(), Signal::KILL).unwrap();
    switch.wait_for_log(&["port nat", "helper ended"]);
    switch.wait_for_log(&["port nat", "opened"]);
    TcpStream::connect("127.0.0.1:2222").expect("the next helper listens");

    for signal in [Signal::KILL, Signal::TERM] {
        upgrade(&switch);
        switch.signal(signal);
        switch.wait_for_exit();
        switch.start();
    }
    switch.succeed(&["port", "remove", "nat"]);
    eventually("the helper is gone", || switch.children().is_empty());
}

fn forwards_listen_on_loopback_and_change_only_if_they_can(rig: &Rig) {
    isolate();
    let switch = rig.switch(&["nat,forward=2222:22+udp:5353:10.0.2.16:53"]);
    let listening = || sh("ss -Hlntu | awk '{ print $1, $5 }' | sort");
    let before = listening();
    assert_eq!(before, "tcp 127.0.0.1:2222\nudp 127.0.0.1:5353");
    let taken = TcpListener::bind("127.0.0.1:8080").unwrap();
    let complaint = switch.refuse(&["port", "set", "nat", "forward=8080:80"]);
    assert!(complaint.contains("127.0.0.1:8080") && complaint.contains("free port"), "{complaint}");
    drop(taken);
    eventually("the forwards are as they were", || listening() == before);
    switch.succeed(&["port", "set", "nat", "forward=0.0.0.0:8080:80"]);
    assert_eq!(listening(), "tcp 0.0.0.0:8080");
}

fn without_qemu_the_port_says_so_and_the_switch_runs(rig: &Rig) {
    isolate();
    let mut switch = rig.unstarted_switch(&["a", "nat"]);
    let folder = switch.folder().display().to_string();
    switch.env("PATH", &folder).start();
    assert!(switch.port("nat").fault.is_some_and(|fault| fault.contains("install QEMU")));
    sh(&format!("ln -s $(command -v qemu-system-x86_64) {folder}"));
    switch.wait_for_state("nat", "up");
}
