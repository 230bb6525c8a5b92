//! Guests that outlive their switch, and signals at the worst moment.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::Duration;

use vuswitch_guest_driver::{DriverDescriptor, Guest, GuestConfig, feature};
use vuswitch_suite::{Rig, Signal, TestCase, TestSwitch, binary, eventually, tests};

use crate::config::write_config;
use crate::multiqueue::expect_all_pairs_to_carry_traffic;
use crate::support::*;

pub fn tests() -> Vec<TestCase> {
    tests![
        split_rings_carry_on_after_a_crash,
        a_crash_under_traffic_corrupts_nothing,
        all_four_pairs_carry_on_after_a_crash,
        packed_rings_resume_from_a_known_position,
        packed_rings_resume_after_a_crash,
        a_packed_chain_that_a_crash_left_half_used_stops_its_port_until_a_reset,
        a_fresh_packed_ring_may_start_as_dpdk_starts_it,
        a_switch_that_is_killed_during_an_upgrade_can_start_again_at_once,
        no_reload_is_lost_in_an_upgrade,
        no_stop_is_lost_in_an_upgrade,
        a_child_setter_still_ends_at_sigterm,
    ]
}

fn rejoin(switch: &TestSwitch, port: &str, guest: &mut Guest) {
    guest.reconnect(dial(switch, port)).unwrap();
    switch.wait_for_state(port, "up");
}

fn split_rings_carry_on_after_a_crash(rig: &Rig) {
    for config in [split(), split().with(feature::EVENT_IDX | feature::IN_ORDER)] {
        let (mut switch, [mut a, mut b]) = network(rig, [config.clone(), config]);
        for _ in 0..2 {
            exchange(&mut a, &mut b, 100, 1000);
            a.wait_until_sent().unwrap();
            b.wait_until_sent().unwrap();
            switch.kill();
            let meanwhile = a.say(b.mac, 60);
            switch.start();
            rejoin(&switch, "b", &mut b);
            rejoin(&switch, "a", &mut a);
            b.expect(&meanwhile);
        }
        converse(&mut a, &mut b);
    }
}

/// The dead switch leaves kicks turned off, and may have delivered frames that it never gave back.
fn a_crash_under_traffic_corrupts_nothing(rig: &Rig) {
    for config in [split(), split().with(feature::EVENT_IDX)] {
        let (mut switch, [mut a, mut b]) = network(rig, [config.clone(), config]);
        for _ in 0..4 {
            let sent: Vec<_> = (0..200).map(|_| a.say(b.mac, 1000)).collect();
            switch.restart();
            // Make room for the frames that come a second time.
            let mut arrived: Vec<_> = std::iter::from_fn(|| b.try_receive().unwrap()).map(|got| got.bytes).collect();
            rejoin(&switch, "b", &mut b);
            rejoin(&switch, "a", &mut a);
            let last = a.say(b.mac, 60);
            arrived.extend(std::iter::repeat_with(|| b.next_frame().bytes).take_while(|bytes| *bytes != last));
            assert!(arrived.iter().all(|bytes| sent.contains(bytes)), "a frame was changed");
        }
        converse(&mut a, &mut b);
    }
}

fn all_four_pairs_carry_on_after_a_crash(rig: &Rig) {
    let (mut switch, [mut a, mut b]) = network(rig, [GuestConfig { pairs: 4, ..split() }, split()]);
    expect_all_pairs_to_carry_traffic(&mut a, &mut b);
    a.wait_until_sent().unwrap();
    b.wait_until_sent().unwrap();
    switch.restart();
    rejoin(&switch, "a", &mut a);
    rejoin(&switch, "b", &mut b);
    expect_all_pairs_to_carry_traffic(&mut a, &mut b);
}

fn packed_rings_resume_from_a_known_position(rig: &Rig) {
    let (mut switch, [mut a, mut b]) = strangers(rig, [packed(), packed()]);
    // The fourth stop is after two whole laps, where the base is that of a fresh ring.
    for count in [100, 156, 100, 156, 1] {
        (0..count).for_each(|_| converse(&mut a, &mut b));
        a.stop().unwrap();
        b.stop().unwrap();
        switch.restart();
        rejoin(&switch, "a", &mut a);
        rejoin(&switch, "b", &mut b);
    }
    converse(&mut a, &mut b);
}

/// QEMU then sends the base with which it first started the ring.
/// The switch dies with nothing under way, so every ring shows its position, however often it has wrapped.
fn packed_rings_resume_after_a_crash(rig: &Rig) {
    for (count, cuts) in [(0, 0), (1, 0), (100, 0), (256, 0), (300, 0), (512, 0), (600, 0), (100, 2), (300, 2)] {
        let (mut switch, [mut a, mut b]) = strangers(rig, [packed_with_cuts(cuts), split()]);
        for _ in 0..count {
            converse(&mut a, &mut b);
        }
        a.wait_until_sent().unwrap();
        b.wait_until_sent().unwrap();
        switch.restart();
        rejoin(&switch, "b", &mut b);
        rejoin(&switch, "a", &mut a);

        // More than a lap of each ring.
        for _ in 0..300 {
            converse(&mut a, &mut b);
        }
        assert_eq!(switch.port("a").fault, None, "after {count} frames with {cuts} cuts");
    }
}

fn a_packed_chain_that_a_crash_left_half_used_stops_its_port_until_a_reset(rig: &Rig) {
    /// `AVAIL` and `USED`, as the device sets them in the first lap.
    const USED_FLAGS: u16 = 0x8080;
    const FLAGS_AT: usize = 14;
    let (mut switch, [mut a, mut b]) = strangers(rig, [packed_with_cuts(2), split()]);
    switch.kill();
    // The switch hands a chain's first slot back last.
    a.say(b.mac, 60);
    a.tx().ring.descriptor_area().write(DriverDescriptor::SIZE + FLAGS_AT, &USED_FLAGS.to_le_bytes());
    switch.start();
    rejoin(&switch, "b", &mut b);
    a.reconnect(dial(&switch, "a")).unwrap();

    switch.wait_for_log(&["port a: stopped:", "position"]);
    assert_eq!(switch.wait_for_port("a", "has a fault", |port| port.fault.is_some()).rx_frames, 0);
    a.reset().unwrap();
    a.reach(&mut b);
    b.reach(&mut a);
}

fn packed_with_cuts(cuts: usize) -> GuestConfig {
    let mut config = packed();
    config.rx.cuts = vec![20; cuts];
    config.tx.cuts = vec![20; cuts];
    config
}

fn a_fresh_packed_ring_may_start_as_dpdk_starts_it(rig: &Rig) {
    let switch = rig.switch(&["a", "b"]);
    let mut a = Guest::unstarted(dial(&switch, "a"), packed()).unwrap();
    a.vrings.iter_mut().for_each(|vring| vring.base = 0x8000);
    a.start().unwrap();
    converse(&mut a, &mut join(&switch, "b", split()));
}

/// A new binary that runs a line of shell between the old one's `exec` and its own start.
fn interposed(switch: &TestSwitch, line: &str) -> String {
    let path = switch.folder().join("interposed").display().to_string();
    let text = format!("#!/bin/bash\n[ $1 = can-take-over ] || {line}\nexec {:?} \"$@\"\n", binary());
    // Written by another process, so that no child of this one can hold it open for writing.
    let written = Command::new("sh").args(["-c", r#"printf %s "$0" >"$1"; chmod +x "$1""#, &text, &path]).status();
    assert!(written.unwrap().success());
    path
}

fn a_switch_that_is_killed_during_an_upgrade_can_start_again_at_once(rig: &Rig) {
    let (mut switch, [mut a, mut b]) = network(rig, [split(), split()]);
    // The command would wait for as long as anything held its connection.
    let request =
        serde_json::json!({ "version": 1, "command": "upgrade", "binary": interposed(&switch, "kill -KILL $$") });
    let mut client = UnixStream::connect(switch.control()).unwrap();
    writeln!(client, "{request}").unwrap();
    eventually("the switch has died", || !switch.is_running());
    // It takes the dead switch's sockets, without waiting for that one's children to end.
    let mut successor = rig.unstarted_switch(&[]);
    let [path_a, path_b] = ["a", "b"].map(|port| switch.socket(port).display().to_string());
    successor.flags(&["--port", &path_a, "--port", &path_b]).start();
    for (port, guest) in [("b", &mut b), ("a", &mut a)] {
        guest.reconnect(dial(&switch, port)).unwrap();
        successor.wait_for_state(port, "up");
    }
    a.reach(&mut b);
    switch.wait_for_exit();
}

/// Sends `signal` while an upgrade is under way. Rounds differ in how long after its last line in the log.
fn signal_an_upgrade(switch: &TestSwitch, signal: Signal, round: u64) {
    let before = switch.log_lines(&["upgrading to"]).len();
    std::thread::scope(|scope| {
        let upgrade = scope.spawn(|| switch.command(&["upgrade"]));
        while switch.log_lines(&["upgrading to"]).len() == before && !upgrade.is_finished() {
            std::thread::yield_now();
        }
        std::thread::sleep(Duration::from_micros(round * 100));
        switch.signal(signal);
    });
}

fn no_reload_is_lost_in_an_upgrade(rig: &Rig) {
    let mut switch = rig.unstarted_switch(&[]);
    let config = write_config(&switch, &["a"]);
    switch.flags(&["--config", &config]).start();
    for round in 0..30 {
        signal_an_upgrade(&switch, Signal::HUP, round);
        eventually("the reload is logged", || switch.log_lines(&["reloaded"]).len() as u64 > round);
    }
    // No sample of moments shows that there is no bad one. A signal that no thread takes outlasts any `exec`.
    for thread in std::fs::read_dir(format!("/proc/{}/task", switch.pid().as_raw_pid())).unwrap().flatten() {
        let Ok(status) = std::fs::read_to_string(thread.path().join("status")) else { continue };
        let blocked = status.lines().find_map(|line| line.strip_prefix("SigBlk:")).unwrap();
        assert_eq!(u64::from_str_radix(blocked.trim(), 16).unwrap() & 1 << (Signal::HUP.as_raw() - 1), 1, "{status}");
    }
}

fn no_stop_is_lost_in_an_upgrade(rig: &Rig) {
    let mut switch = rig.unstarted_switch(&["a"]);
    for round in 0..20 {
        switch.start();
        signal_an_upgrade(&switch, if round % 2 == 0 { Signal::TERM } else { Signal::INT }, round);
        assert!(switch.wait_for_exit().success() && !switch.socket("a").exists());
    }
}

fn a_child_setter_still_ends_at_sigterm(rig: &Rig) {
    let switch = rig.switch(&["a,strategy=s2h"]);
    let guest = join(&switch, "a", split());
    let setter = rustix::process::Pid::from_raw(switch.children()[0] as i32).unwrap();
    rustix::process::kill_process(setter, Signal::TERM).unwrap();
    guest.connection.wait_for_close().unwrap();
}
