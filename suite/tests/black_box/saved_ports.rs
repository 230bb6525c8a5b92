//! The state file.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use serde_json::{Value, json};
use vuswitch_suite::{Rig, TestCase, TestSwitch, tests};

use crate::config::{port_names, write_config};
use crate::support::*;

pub fn tests() -> Vec<TestCase> {
    tests![
        changes_survive_a_crash,
        the_config_wins_and_the_log_says_so,
        version_one_opens_whole,
        the_switch_starts_on_a_full_disk,
        temporary_files_of_a_crash_are_removed,
        a_saved_port_that_cannot_start_keeps_others_out_of_its_vlan,
        a_damaged_file_is_refused_and_kept,
        a_saved_port_that_cannot_start_stops_no_other_and_leaves_its_peer_off_the_bridge,
    ]
}

fn with_state(rig: &Rig, flagged: &[&str]) -> (TestSwitch, String) {
    let mut switch = rig.unstarted_switch(flagged);
    let path = switch.folder().join("state.json").display().to_string();
    switch.flags(&["--state", &path]);
    (switch, path)
}

fn add(switch: &TestSwitch, name: &str, keys: &str) {
    switch.succeed(&["port", "add", &format!("{}{keys}", switch.socket(name).display())]);
}

fn settings(switch: &TestSwitch, name: &str) -> Value {
    switch.json::<Vec<Value>>("ports").iter().find(|port| port["name"] == name).unwrap()["settings"].clone()
}

fn changes_survive_a_crash(rig: &Rig) {
    let (mut switch, _) = with_state(rig, &["changed", "removed", "same"]);
    switch.start();
    add(&switch, "added", ",vlan=5");
    add(&switch, "brief", "");
    for command in [
        "workers add",
        "port set added worker=1",
        "port set changed mtu=1400",
        "port remove removed",
        "port remove brief",
    ] {
        switch.succeed(&command.split(' ').collect::<Vec<_>>());
    }
    for _ in 0..2 {
        switch.restart();
        assert_eq!(port_names(&switch), ["added", "changed", "same"]);
        assert_eq!(settings(&switch, "added"), json!({ "vlan": "5", "worker": "1" }));
        assert_eq!(settings(&switch, "changed"), json!({ "mtu": "1400" }));
    }
}

fn the_config_wins_and_the_log_says_so(rig: &Rig) {
    let (mut switch, state) = with_state(rig, &[]);
    let config = write_config(&switch, &["a\nvlan = 1"]);
    switch.flags(&["--state", &state, "--config", &config]).start();
    switch.succeed(&["port", "set", "a", "vlan=2"]);
    add(&switch, "b", ",vlan=2");
    write_config(&switch, &["a\nvlan = 1", "b"]);
    switch.restart();
    assert_eq!([settings(&switch, "a"), settings(&switch, "b")], [json!({ "vlan": "1" }), json!({})]);
    ["port a", "port b"].into_iter().for_each(|port| drop(switch.wait_for_log(&[port, "the config wins"])));
}

/// This text is what the first release wrote. Never change it: add a test for each new version instead.
fn version_one_opens_whole(rig: &Rig) {
    let (mut switch, state) = with_state(rig, &["gone"]);
    let text = r#"{"version": 1, "changes": [
        {"name": "web", "overrides": null, "port": {"path": "FOLDER/a.sock", "settings":
            {"name": "web", "trunk": "20+30-40", "allow-mac": "02:ab:00:00:00:01", "send-rate": "100Mbit", "disable": "packed"}}},
        {"name": "later", "overrides": null, "port": {"path": "FOLDER/not-yet/later.sock", "settings": {}}},
        {"name": "gone", "overrides": {"path": "FOLDER/gone.sock", "settings": {}}, "port": null}]}"#;
    let text = text.replace("FOLDER", switch.folder().to_str().unwrap());
    fs::write(&state, &text).unwrap();
    switch.start();
    assert_eq!(port_names(&switch), ["web"]);
    assert_eq!(
        settings(&switch, "web"),
        serde_json::from_str::<Value>(&text).unwrap()["changes"][0]["port"]["settings"]
    );
    switch.wait_for_log(&["later", "stays in the state file"]);
    add(&switch, "new", "");
    fs::create_dir(switch.folder().join("not-yet")).unwrap();
    switch.restart();
    assert_eq!(port_names(&switch), ["later", "new", "web"]);
}

/// It takes root, for a disk of its own.
fn the_switch_starts_on_a_full_disk(rig: &Rig) {
    let scene = || {
        // SAFETY: the table of descriptors stays shared.
        unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNS) }.expect("the test runs as root");
        let (mut switch, disk) = (rig.unstarted_switch(&[]), tempfile::tempdir().unwrap());
        let sh =
            |script| assert!(Command::new("sh").args(["-ec", script]).arg(disk.path()).status().unwrap().success());
        sh(r#"mount --make-rprivate /; mount -t tmpfs -o size=16k tmpfs "$0""#);
        let state = disk.path().join("state.json").display().to_string();
        switch.flags(&["--state", &state]).start();
        add(&switch, "a", ",vlan=5");
        fs::write(disk.path().join("filler"), [1; 16 << 10]).expect_err("the disk fills");
        let inode = fs::metadata(&state).unwrap().ino();

        switch.restart();
        assert_eq!(settings(&switch, "a"), json!({ "vlan": "5" }));
        assert_eq!((fs::metadata(&state).unwrap().ino(), switch.log_lines(&["state file"])), (inode, vec![]));
        assert!(switch.refuse(&["port", "set", "a", "vlan=6"]).contains("make room"));
        // The config takes the port over, which the file cannot record.
        let config = write_config(&switch, &["a\nvlan = 7"]);
        switch.flags(&["--state", &state, "--config", &config]).restart();
        assert_eq!(settings(&switch, "a"), json!({ "vlan": "7" }));
        sh(r#"umount "$0""#);
    };
    std::thread::scope(|scope| scope.spawn(scene).join().unwrap());
}

fn temporary_files_of_a_crash_are_removed(rig: &Rig) {
    let (mut switch, _) = with_state(rig, &[]);
    let files = [".vuswitch-a1B2c3", ".vuswitch-notes.txt"].map(|name| switch.folder().join(name));
    files.iter().for_each(|file| fs::write(file, "{").unwrap());
    switch.start();
    assert_eq!(files.map(|file| file.exists()), [false, true]);
}

fn a_saved_port_that_cannot_start_keeps_others_out_of_its_vlan(rig: &Rig) {
    let (mut switch, state) = with_state(rig, &["b", "c,trunk=all"]);
    let port = json!({ "path": switch.socket("a"), "settings": { "group": "no-such-group", "vlan": "10" } });
    fs::write(&state, json!({ "version": 1, "changes": [{ "name": "a", "port": port }] }).to_string()).unwrap();
    switch.start();
    let [mut b, mut c] = ["b", "c"].map(|port| join(&switch, port, split()));
    let in_ten = tagged(&frame(BROADCAST, b.mac, 60), &[0x8100, 10]);
    for (count, command) in [(1, &["upgrade"][..]), (2, &["port", "remove", "a"])] {
        b.send(&in_ten).unwrap();
        expect_drops(&switch, "b", "wrong_vlan", count);
        switch.succeed(command);
    }
    b.send(&in_ten).unwrap();
    c.expect(&in_ten);
}

fn a_damaged_file_is_refused_and_kept(rig: &Rig) {
    let bad_key = r#"{"version":1,"changes":[{"name":"a","port":{"path":"/a","settings":{"warp":"9"}}}]}"#;
    for (text, complaint) in [
        ("", "damaged"),
        (r#"{"version":1,"changes":[{"#, "damaged"),
        (r#"{"version":2}"#, "version 2"),
        (bad_key, "warp"),
    ] {
        let (mut switch, state) = with_state(rig, &["a"]);
        fs::write(&state, text).unwrap();
        switch.spawn();
        assert!(!switch.wait_for_exit().success() && !switch.socket("a").exists());
        switch.wait_for_log(&["state.json", complaint, "move it away"]);
        assert_eq!(fs::read_to_string(&state).unwrap(), text);
    }
}

fn a_saved_port_that_cannot_start_stops_no_other_and_leaves_its_peer_off_the_bridge(rig: &Rig) {
    let (mut switch, state) = with_state(rig, &["b", "c"]);
    let port = json!({ "path": switch.socket("a"), "settings": { "group": "no-such-group", "peer": "b" } });
    fs::write(&state, json!({ "version": 1, "changes": [{ "name": "a", "port": port }] }).to_string()).unwrap();
    switch.start();
    switch.succeed(&["upgrade"]);
    let [mut b, mut c] = ["b", "c"].map(|port| join(&switch, port, split()));
    b.say(BROADCAST, 60);
    expect_drops(&switch, "b", "no_destination", 1);
    assert!(String::from_utf8(switch.command(&["doctor"]).stdout).unwrap().contains("peer could not start"));
    assert!(fs::read_to_string(&state).unwrap().contains("no-such-group"));
    switch.succeed(&["port", "remove", "a"]);
    switch.succeed(&["port", "set", "b", "peer=none"]);
    converse(&mut b, &mut c);
}
