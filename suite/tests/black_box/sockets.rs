//! The ports' socket files, in both roles.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixListener;
use std::process::Command;

use vuswitch_guest_driver::{FrontEndSocket, Guest};
use vuswitch_suite::{Rig, Signal, TestCase, eventually_some, tests};

use crate::support::*;

pub fn tests() -> Vec<TestCase> {
    tests![
        a_second_connection_to_a_busy_socket_is_refused_and_logged,
        a_reconnection_right_after_a_close_is_accepted,
        a_socket_left_by_a_crash_is_replaced,
        the_socket_of_a_live_switch_is_refused,
        a_regular_file_is_refused_and_untouched,
        no_socket_is_world_writable_and_a_group_may_be_let_in,
        the_switch_connects_to_a_listening_front_end_again_and_again,
        a_signal_ends_the_daemon_and_removes_its_sockets,
    ]
}

fn a_second_connection_to_a_busy_socket_is_refused_and_logged(rig: &Rig) {
    let (switch, [mut a, mut b]) = network(rig, [split(), split()]);
    FrontEndSocket::new(dial(&switch, "a")).unwrap().wait_for_close().unwrap();
    switch.wait_for_log(&["port a:", "refused"]);
    converse(&mut a, &mut b);
}

fn a_reconnection_right_after_a_close_is_accepted(rig: &Rig) {
    let switch = rig.switch(&["a"]);
    for round in 0..100 {
        if round % 2 == 0 {
            drop(FrontEndSocket::new(dial(&switch, "a")).unwrap());
        }
        drop(Guest::connect(switch.socket("a"), split()).unwrap());
    }
    assert_eq!(switch.log_lines(&["refused"]), [""; 0]);
}

fn a_socket_left_by_a_crash_is_replaced(rig: &Rig) {
    let mut switch = rig.switch(&["a", "b"]);
    switch.kill();
    assert!(switch.socket("a").exists() && switch.control().exists());
    switch.start();
    converse(&mut join(&switch, "a", split()), &mut join(&switch, "b", split()));
}

fn the_socket_of_a_live_switch_is_refused(rig: &Rig) {
    let first = rig.switch(&["a", "b"]);
    let mut b = join(&first, "b", split());
    for port in ["a", "b"] {
        let mut second = rig.unstarted_switch(&[first.folder().join(port).to_str().unwrap()]);
        second.spawn();
        assert!(!second.wait_for_exit().success());
        second.wait_for_log(&[first.socket(port).to_str().unwrap()]);
    }
    converse(&mut join(&first, "a", split()), &mut b);
}

fn a_regular_file_is_refused_and_untouched(rig: &Rig) {
    let mut switch = rig.unstarted_switch(&["a", "b"]);
    for path in [switch.socket("b"), switch.control()] {
        fs::write(&path, "precious").unwrap();
        switch.spawn();
        assert!(!switch.wait_for_exit().success());
        switch.wait_for_log(&[path.to_str().unwrap()]);
        assert_eq!(fs::read_to_string(&path).unwrap(), "precious");
        assert!(!switch.socket("a").exists(), "a failed start left a socket");
        fs::remove_file(path).unwrap();
    }
}

/// The rig starts the daemon with a umask of 0.
fn no_socket_is_world_writable_and_a_group_may_be_let_in(rig: &Rig) {
    // Root may give a file to any group, and others to those that they are in.
    let whose = if rustix::process::geteuid().is_root() { &["daemon"][..] } else { &[] };
    let last_group = |flag| {
        let output = Command::new("id").arg(flag).args(whose).output().unwrap();
        String::from_utf8(output.stdout).unwrap().split_whitespace().last().unwrap().to_owned()
    };
    let switch = rig.switch(&["a", &format!("b,group={}", last_group("-Gn"))]);
    for path in [switch.socket("a"), switch.socket("b"), switch.control()] {
        let file = fs::metadata(&path).unwrap();
        assert!(file.file_type().is_socket() && file.mode() & 0o002 == 0, "{path:?} has mode {:o}", file.mode());
    }
    let shared = fs::metadata(switch.socket("b")).unwrap();
    assert_eq!((shared.gid().to_string(), shared.mode() & 0o060), (last_group("-G"), 0o060));
}

fn the_switch_connects_to_a_listening_front_end_again_and_again(rig: &Rig) {
    let mut switch = rig.switch(&["a,socket=connect", "b"]);
    let mut b = join(&switch, "b", split());
    assert_eq!(switch.port("a").state, "waiting");
    let listener = UnixListener::bind(switch.socket("a")).unwrap();
    listener.set_nonblocking(true).unwrap();
    for _ in 0..2 {
        let (stream, _) = eventually_some("the switch connects", || listener.accept().ok());
        let mut a = Guest::over(stream, split()).unwrap();
        converse(&mut a, &mut b);
    }
    switch.signal(Signal::TERM);
    switch.wait_for_exit();
    assert!(switch.socket("a").exists(), "the switch removed the front end's socket");
}

fn a_signal_ends_the_daemon_and_removes_its_sockets(rig: &Rig) {
    for signal in [Signal::TERM, Signal::INT] {
        let (mut switch, [a, b, c]) = network(rig, [split(), split(), split()]);
        let _flood = flood(a, b.mac);
        c.connection.send_raw(&[1, 0, 0], &[]).unwrap();
        switch.signal(signal);
        assert!(switch.wait_for_exit().success());
        b.connection.wait_for_close().unwrap();
        let left: Vec<_> = fs::read_dir(switch.folder()).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        assert_eq!(left, ["log"]);
    }
}
