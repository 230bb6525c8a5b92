//! The released binary, as it runs, beside today's.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use serde_json::Value;
use vuswitch_guest_driver::Guest;
use vuswitch_suite::qemu::{ChildConsole, UnixUser};
use vuswitch_suite::{Rig, TestCase, binary, eventually_some, released_binary, tests, with_binary};

use crate::recordings::assert_same_ports;
use crate::scene::ReleasedSwitch;
use crate::support::*;

pub fn all() -> Vec<TestCase> {
    tests![
        a_running_switch_is_upgraded_with_every_kind_of_port_and_loses_nothing,
        a_setter_of_either_version_serves_a_switch_of_the_other,
    ]
}

fn a_running_switch_is_upgraded_with_every_kind_of_port_and_loses_nothing(rig: &Rig) {
    let today = fs::canonicalize(binary()).unwrap();
    let scene = with_binary(released_binary(), || ReleasedSwitch::new(rig));
    let switch = &scene.switch;
    let running = || fs::read_link(format!("/proc/{}/exe", switch.pid().as_raw_pid())).unwrap();
    assert_eq!(running(), fs::canonicalize(released_binary()).unwrap());
    let before: Vec<Value> = switch.json("ports");
    let children = |word: &str| {
        let has_word =
            |pid: &u32| fs::read_to_string(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line.contains(word));
        switch.children().into_iter().filter(has_word).collect::<Vec<_>>()
    };
    let setters = children("setter");
    assert_eq!(children("qemu").len(), 1);

    // The second upgrade hands on what today's code made of the first, with the released setters still running.
    for client in [binary(), released_binary()] {
        with_binary(client, || switch.succeed(&["upgrade", "--binary", today.to_str().unwrap()]));
        assert_eq!(running(), today);
        scene.expect_progress();
        with_binary(client, || assert_same_ports(switch, &before, &["socket", "settings", "strategy", "state"]));
        assert_eq!((children("setter"), children("qemu")), (setters.clone(), Vec::new()));
    }
    for old in &before {
        let new = switch.port(old["name"].as_str().unwrap());
        assert!(new.rx_frames >= old["rx_frames"].as_u64().unwrap(), "{new:?}");
        assert!(new.name == "starved" || new.all_dropped() == 0, "{new:?}");
    }
    switch.succeed(&["port", "set", "child", "priority=low"]);
    let (mut http, mut page) = (TcpStream::connect("127.0.0.1:9464").unwrap(), String::new());
    http.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    http.read_to_string(&mut page).unwrap();
    assert!(page.contains("vuswitch_port_frames_total"), "{page}");
    for complaint in ["disconnected", "lost", "anew"] {
        assert_eq!(switch.log_lines(&[complaint]), [""; 0]);
    }
    scene.finish();
}

fn a_setter_of_either_version_serves_a_switch_of_the_other(rig: &Rig) {
    for [daemon, setter] in [[binary(), released_binary()], [released_binary(), binary()]] {
        let switch = with_binary(daemon, || rig.switch(&["a,strategy=s2h,setter=external,disable=uso", "b"]));
        let mut command = Command::new(setter);
        command.arg("setter").arg("--switch").arg(switch.socket("a")).arg("--socket").arg(switch.socket("vm"));
        let _setter = ChildConsole::spawn(command.stderr(Stdio::null()), UnixUser::current());
        let socket = eventually_some("the setter listens", || UnixStream::connect(switch.socket("vm")).ok());
        let (mut a, mut b) = (Guest::over(socket, split()).unwrap(), join(&switch, "b", split()));
        switch.wait_for_state("a", "up");
        switch.succeed(&["port", "set", "a", "mtu=1000", "send-rate=1gbit"]);
        a.say(b.mac, 1500);
        exchange(&mut a, &mut b, 700, 500);
        expect_drops(&switch, "a", "oversize", 1);
    }
}
