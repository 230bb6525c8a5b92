//! Replacing the running binary.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use vuswitch_guest_driver::protocol::request;
use vuswitch_guest_driver::traffic::TrafficFlow;
use vuswitch_guest_driver::{GuestConfig, feature};
use vuswitch_suite::{Rig, Signal, TestCase, TestSwitch, binary, eventually, tests};

use crate::support::*;

pub fn tests() -> Vec<TestCase> {
    let both = over_layouts![no_frame_is_lost_and_nothing_leaks];
    let others = tests![
        frames_that_wait_through_an_upgrade_are_not_overtaken,
        the_table_counters_settings_and_workers_carry_over,
        frames_in_a_backlog_carry_over,
        half_a_message_and_a_dirty_log_carry_over,
        a_binary_that_cannot_take_over_changes_nothing,
        a_signal_during_an_upgrade_is_not_lost,
        an_upgrade_follows_a_link_that_has_changed,
        a_command_during_an_upgrade_is_answered_by_the_new_binary,
        a_peer_that_never_existed_is_no_wires_end_afterwards,
    ];
    [both, others].concat()
}

fn upgrade(switch: &TestSwitch) {
    assert!(switch.succeed(&["upgrade"]).contains("has taken over"));
}

fn no_frame_is_lost_and_nothing_leaks(rig: &Rig, mut config: GuestConfig) {
    config.tx.cuts = vec![12, 30];
    let mut switch = rig.switch(&["a,tenant=t", "b,tenant=t", "c", "d", "spare"]);
    let guests = ["a", "b", "c", "d"].map(|port| join(&switch, port, config.clone().with(feature::EVENT_IDX)));
    let [a, b, c, d] = introduced(guests);
    let (pairs, children) = ([(a, b), (c, d)], switch.children());
    let (traffic, resources) = (pairs.map(|(one, other)| talk(one, other)), switch.resources());

    let copy = switch.folder().join("new binary");
    assert!(Command::new("install").arg(binary()).arg(&copy).status().unwrap().success());
    switch.succeed(&["upgrade", "--binary", copy.to_str().unwrap()]);
    assert_eq!(fs::read_link(format!("/proc/{}/exe", switch.pid().as_raw_pid())).unwrap(), copy);
    for _ in 0..5 {
        let before = switch.port("d").tx_frames;
        upgrade(&switch);
        switch.wait_for_port("d", "gets more frames", |port| port.tx_frames > before + 1000);
    }
    eventually("no more is held than before", || switch.resources().descriptors <= resources.descriptors);
    assert_eq!((switch.children(), switch.log_lines(&["disconnected"])), (children, vec![]));
    traffic.into_iter().for_each(|traffic| assert_flawless(traffic.stop()));

    let _newcomer = join(&switch, "spare", split());
    switch.signal(Signal::TERM);
    assert!(switch.wait_for_exit().success() && !switch.socket("a").exists() && !switch.control().exists());
}

fn the_table_counters_settings_and_workers_carry_over(rig: &Rig) {
    let (switch, [mut a, mut b, mut c]) = network(rig, [split(), packed(), split()]);
    for command in [
        "workers add",
        "workers add",
        "port set b worker=2 mtu=1000",
        "workers remove 0",
        "port set c vlan=5",
        "port set a trunk=all",
    ] {
        switch.succeed(&command.split(' ').collect::<Vec<_>>());
    }
    converse(&mut a, &mut b);
    a.say(b.mac, 1500);
    c.say(BROADCAST, 60);
    assert_eq!(a.next_frame().bytes.len(), 64);
    expect_drops(&switch, "b", "over_mtu", 1);
    let view = || {
        let fdb: Vec<_> = switch.fdb().into_iter().map(|entry| (entry.mac, entry.vlan, entry.port)).collect();
        (switch.json::<serde_json::Value>("ports"), fdb)
    };
    let before = view();
    upgrade(&switch);
    assert_eq!(view(), before);
    converse(&mut a, &mut b);
    assert_eq!(switch.port("a").rx_frames, before.0[0]["rx_frames"].as_u64().unwrap() + 1);
}

fn frames_in_a_backlog_carry_over(rig: &Rig) {
    let mut starved = split();
    starved.refill = false;
    let (switch, [mut a, mut b]) = strangers(rig, [split(), starved]);
    // A frame waits only 100 ms, so on a slow machine an attempt can end with its frames expired and counted.
    eventually("a backlog survives an upgrade", || {
        let (mut flow, expired) = (TrafficFlow::new(a.mac, b.mac, 500), switch.port("b").dropped("backlog_expired"));
        assert_eq!(flow.send(a.tx(), 50).unwrap(), 50);
        a.wait_until_sent().unwrap();
        upgrade(&switch);
        b.rx().post(50);
        let mut frame = Vec::new();
        eventually("every frame arrives or is counted", || {
            while let Some(header) = b.rx().pop(&mut frame).unwrap() {
                flow.verify(header, &frame);
            }
            flow.report().frames + switch.port("b").dropped("backlog_expired") - expired == 50
        });
        b.reset().unwrap();
        switch.wait_for_state("b", "up");
        flow.report().frames == 50
    });
}

fn half_a_message_and_a_dirty_log_carry_over(rig: &Rig) {
    let (switch, [mut a, mut b]) = network(rig, [split().with(feature::LOG_ALL), split()]);
    let log = crate::migration::start_logging(&mut a);
    let message = [request::SET_OWNER, 1, 0].map(u32::to_ne_bytes);
    let (first, second) = message.as_flattened().split_at(5);
    a.connection.stream().write_all(first).unwrap();
    upgrade(&switch);
    a.connection.stream().write_all(second).unwrap();
    log.clear();
    b.tell(&mut a, 60);
    a.stop().unwrap();
    assert!(log.pages().iter().any(|page| page * 4096 >= a.regions[1].span().guest_address()));
}

fn a_binary_that_cannot_take_over_changes_nothing(rig: &Rig) {
    let (switch, [a, b]) = network(rig, [split(), packed()]);
    let traffic = talk(a, b);
    let script = |name: &str, text: &str| script(&switch, name, text);
    let vanishing = script("vanishing", "#!/bin/sh\nrm \"$0\"\necho vuswitch can take over\n");
    for (binary, complaint) in [
        ("/nowhere", "No such file"),
        ("/bin/true", "cannot take over"),
        (&script("older", "#!/bin/sh\necho too old >&2\nexit 2\n"), "too old"),
        (&vanishing, "cannot run"),
    ] {
        let said = switch.refuse(&["upgrade", "--binary", binary]);
        assert!(said.contains(complaint) && said.contains("runs on"), "{said}");
    }
    let before = switch.port("a").tx_frames;
    switch.wait_for_port("a", "gets more frames", |port| port.tx_frames > before + 1000);
    upgrade(&switch);
    assert_flawless(traffic.stop());
}

fn script(switch: &TestSwitch, name: &str, text: &str) -> String {
    let path = switch.folder().join(name);
    // Written by another process, so that no child of this one can hold it open for writing.
    Command::new("sh").args(["-c", "printf %s \"$1\" >\"$2\"", "sh", text]).arg(&path).status().unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
    path.display().to_string()
}

fn a_signal_during_an_upgrade_is_not_lost(rig: &Rig) {
    let mut switch = rig.switch(&["a"]);
    let text = format!("#!/bin/bash\n[ $1 = can-take-over ] && kill -TERM $PPID\nexec {:?} \"$@\"\n", binary());
    switch.succeed(&["upgrade", "--binary", &script(&switch, "interrupting", &text)]);
    assert!(switch.wait_for_exit().success() && !switch.socket("a").exists());
}

fn an_upgrade_follows_a_link_that_has_changed(rig: &Rig) {
    let switch = rig.switch(&["a"]);
    let link = switch.folder().join("current");
    std::os::unix::fs::symlink(binary(), &link).unwrap();
    switch.succeed(&["upgrade", "--binary", link.to_str().unwrap()]);
    fs::remove_file(&link).unwrap();
    std::os::unix::fs::symlink("/bin/true", &link).unwrap();
    assert!(switch.refuse(&["upgrade"]).contains("cannot take over"));
}

fn a_command_during_an_upgrade_is_answered_by_the_new_binary(rig: &Rig) {
    let switch = rig.switch(&["a"]);
    let asked = switch.folder().join("asked");
    let slow = script(&switch, "slow", &format!("#!/bin/bash\ntouch {asked:?}; sleep 0.3; exec {:?} \"$@\"", binary()));
    std::thread::scope(|scope| {
        scope.spawn(|| switch.succeed(&["upgrade", "--binary", &slow]));
        eventually("the upgrade is under way", || asked.exists());
        switch.succeed(&["port", "set", "a", "mtu=1400"]);
    });
    assert!(switch.succeed(&["ports", "--json"]).contains("1400"));
}

fn a_peer_that_never_existed_is_no_wires_end_afterwards(rig: &Rig) {
    let switch = rig.switch(&["a,peer=e", "b"]);
    upgrade(&switch);
    switch.succeed(&["port", "remove", "a"]);
    switch.succeed(&["port", "add", switch.socket("e").to_str().unwrap()]);
    let [mut b, mut e] = ["b", "e"].map(|port| join(&switch, port, split()));
    b.reach(&mut e);
}

fn frames_that_wait_through_an_upgrade_are_not_overtaken(rig: &Rig) {
    let (switch, [mut a, mut b]) = network(rig, [split(), split()]);
    let mut flow = vuswitch_guest_driver::traffic::TrafficFlow::new(a.mac, b.mac, 60);
    for _ in 0..5 {
        let sender = BackgroundThread::start(move |go_on| {
            while go_on() {
                flow.send(a.tx(), 16).unwrap();
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
            (flow, a)
        });
        eventually("frames wait", || switch.ports().iter().any(|port| port.backlog_frames > 100));
        switch.succeed(&["upgrade"]);
        (flow, a) = sender.stop();
        while b.wait_for_used(&[0], std::time::Duration::from_millis(30)).is_ok() {
            flow.receive(b.rx()).unwrap();
        }
    }
    assert!(flow.report().corrupt == 0 && flow.report().frames > 1000, "{:?}", flow.report());
}
