//! The gateway's process, and changes to its port.

use std::fs;
use std::net::{TcpListener, TcpStream};

use rustix::process::{Pid, kill_process, kill_process_group};
use vuswitch_suite::{Rig, Signal, TestCase, eventually, tests};

use super::world::*;
use crate::host::*;

pub fn all() -> Vec<TestCase> {
    tests![
        the_child_has_no_privilege_is_replaced_when_it_dies_and_ends_with_the_switch,
        connections_outlast_changes_and_an_upgrade_and_then_the_child_makes_way,
        forwards_change_only_if_they_can,
        a_forward_that_is_busy_at_the_start_is_named_and_tried_again,
        a_network_has_one_gateway,
    ]
}

fn listening() -> String {
    sh("ss -Hlntu | awk '{ print $1, $5 }' | sort")
}

fn the_child_has_no_privilege_is_replaced_when_it_dies_and_ends_with_the_switch(rig: &Rig) {
    isolate();
    let mut switch = rig.switch(&["nat,forward=22:22"]);
    let [first] = switch.children()[..] else { panic!("there is one child") };
    let status = sh(&format!("grep -E '^(Uid|CapPrm|NoNewPrivs|Seccomp):' /proc/{first}/status | cut -f 2"));
    assert_eq!(status, "65534\n0000000000000000\n1\n2");
    kill_process_group(switch.pid(), Signal::HUP).unwrap();
    eventually("the hang-up waits, and is never acted on", || {
        sh(&format!("grep ShdPnd /proc/{first}/status")).ends_with('1') && switch.is_asleep()
    });
    assert_eq!(switch.children(), [first]);
    kill_process(Pid::from_raw(first as i32).unwrap(), Signal::KILL).unwrap();
    switch.wait_for_log(&["port nat", "it died"]);
    TcpStream::connect("127.0.0.1:22").expect("the forward stays open");
    switch.wait_for_log(&["port nat", "opened"]);

    for signal in [Signal::KILL, Signal::TERM] {
        upgrade(&switch);
        switch.signal(signal);
        switch.wait_for_exit();
        switch.start();
    }
    switch.succeed(&["port", "remove", "nat"]);
    eventually("the child is gone", || switch.children().is_empty());
    assert_eq!(listening(), "");
}

fn connections_outlast_changes_and_an_upgrade_and_then_the_child_makes_way(rig: &Rig) {
    in_world(rig, &["a"], "nat,forward=2222:7", |world| {
        let switch = &world.switch;
        let guest = world.booted("a", 1);
        world.outside(|| echo_at("[::]:7"));
        guest.run(|| echo_at("[::]:7"));
        let open = [guest.connect(&format!("{SERVER}:7")).unwrap(), TcpStream::connect("127.0.0.1:2222").unwrap()];
        assert!(open.iter().all(echoes));
        let child = switch.children();
        for key in
            ["forward=2223:7", "lease=b:10.0.2.20", "allow-to=192.0.2.0/24:7", "allow-host=1", "serve=all", "mtu=1500"]
        {
            switch.succeed(&["port", "set", "nat", key]);
        }
        for _ in 0..2 {
            upgrade(switch);
            assert!(open.iter().all(echoes));
        }
        assert_eq!(switch.children(), child);
        drop(open);
        eventually("the new binary's child runs", || switch.children().first().is_some_and(|now| *now != child[0]));
        assert!(
            echoes(&guest.connect(&format!("{SERVER}:7")).unwrap())
                && echoes(&TcpStream::connect("127.0.0.1:2223").unwrap())
        );
    });
}

fn forwards_change_only_if_they_can(rig: &Rig) {
    isolate();
    let mut switch = rig.unstarted_switch(&[]);
    let config = switch.folder().join("config.toml");
    let write = |forwards| {
        fs::write(&config, format!("[[port]]\npath = 'nat'\nflow-log = 'flows'\nforward = '{forwards}'\n")).unwrap()
    };
    write("2222:22+udp:5353:10.0.2.16:53");
    switch.flags(&["--config", config.to_str().unwrap()]).start();
    let before = (listening(), switch.children());
    assert_eq!(before.0, "tcp 127.0.0.1:2222\nudp 127.0.0.1:5353");
    assert!(switch.folder().join("flows").exists());

    let taken = TcpListener::bind("127.0.0.1:8080").unwrap();
    write("2224:22+8080:80");
    for change in [&["port", "set", "nat", "forward=2224:22+8080:80"][..], &["reload"]] {
        let complaint = switch.refuse(change);
        assert!(complaint.contains("127.0.0.1:8080") && complaint.contains("free port"), "{complaint}");
    }
    assert!(switch.refuse(&["port", "set", "nat", "flow-log=/nowhere/flows"]).contains("folder"));
    assert!(switch.refuse(&["port", "add", "nat,name=b,network=b,forward=2222:22"]).contains("free port"));
    drop(taken);
    assert_eq!((listening(), switch.children()), before);
    switch.succeed(&["port", "set", "nat", "forward=0.0.0.0:2222:80+udp:5353:web:53"]);
    assert_eq!((listening(), switch.children()), ("tcp 0.0.0.0:2222\nudp 127.0.0.1:5353".to_owned(), before.1));
}

fn a_forward_that_is_busy_at_the_start_is_named_and_tried_again(rig: &Rig) {
    isolate();
    let taken = TcpListener::bind("127.0.0.1:8080").unwrap();
    let switch = rig.switch(&["nat,forward=8080:80+2222:22"]);
    eventually("doctor names it", || diagnosis(&switch).contains("127.0.0.1:8080"));
    assert_eq!(switch.port("nat").state, "up");
    drop(taken);
    eventually("it listens", || !diagnosis(&switch).contains("8080"));
    assert_eq!(listening(), "tcp 127.0.0.1:2222\ntcp 127.0.0.1:8080");
}

fn a_network_has_one_gateway(rig: &Rig) {
    isolate();
    let switch = rig.switch(&["a,peer=wired", "nat", "nat,name=wired", "nat,name=ten,vlan=10"]);
    for change in [&["port", "add", "nat,name=second"][..], &["port", "set", "ten", "vlan=none"]] {
        assert!(switch.refuse(change).contains("port nat is the gateway of that network already"));
    }
    let config = switch.folder().join("config.toml");
    fs::write(&config, "[[port]]\npath = 'nat'\n[[port]]\npath = 'nat'\nname = 'second'\n").unwrap();
    assert!(switch.refuse(&["check", config.to_str().unwrap()]).contains("line 3: port nat is the gateway"));
}
