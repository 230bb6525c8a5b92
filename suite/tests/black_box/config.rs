//! The config file, and reloading it.

use std::fs;

use vuswitch_suite::{Rig, Signal, TestCase, TestSwitch, eventually, tests};

use crate::support::*;

pub fn tests() -> Vec<TestCase> {
    tests![
        a_reload_applies_the_difference_and_disturbs_no_other_port,
        a_reload_changes_only_what_changed_in_the_file,
        a_bad_file_changes_nothing,
        a_reload_may_rewire_ports,
        the_far_end_of_a_wire_never_joins_the_bridge_during_a_reload,
        a_reload_does_not_take_a_vmms_own_socket,
    ]
}

/// Each port is a name, then any lines of its table.
pub fn write_config(switch: &TestSwitch, ports: &[&str]) -> String {
    let table = |port: &&str| {
        let (name, keys) = port.split_once('\n').unwrap_or((port, ""));
        format!("[[port]]\npath = '{name}.sock'\n{keys}\n")
    };
    let path = switch.folder().join("config.toml");
    fs::write(&path, ports.iter().map(table).collect::<String>()).unwrap();
    path.display().to_string()
}

pub fn configured(rig: &Rig, flagged: &[&str], ports: &[&str]) -> TestSwitch {
    let mut switch = rig.unstarted_switch(flagged);
    let path = write_config(&switch, ports);
    switch.flags(&["--config", &path]).start();
    switch
}

/// Returns whether the file was taken.
pub fn reload(switch: &TestSwitch, ports: &[&str]) -> bool {
    write_config(switch, ports);
    let (before, refusals) = (switch.log_lines(&["reloaded"]).len(), switch.log_lines(&["not reloaded"]).len());
    switch.signal(Signal::HUP);
    eventually("the reload is logged", || switch.log_lines(&["reloaded"]).len() > before);
    switch.log_lines(&["not reloaded"]).len() == refusals
}

pub fn port_names(switch: &TestSwitch) -> Vec<String> {
    let mut names: Vec<_> = switch.ports().into_iter().map(|port| port.name).collect();
    names.sort();
    names
}

fn a_reload_applies_the_difference_and_disturbs_no_other_port(rig: &Rig) {
    let switch = configured(rig, &["flag"], &["a", "b", "c\nnetwork = 'x'", "old"]);
    switch.succeed(&["port", "add", &switch.socket("added").display().to_string()]);
    let [a, b, mut c] = ["a", "b", "c"].map(|port| join(&switch, port, split()));
    let traffic = talk(a, b);
    assert!(reload(&switch, &["a", "b\npriority = 'high'", "c\nnetwork = 'y'\nmtu = 100", "new\nnetwork = 'y'"]));
    assert_eq!(port_names(&switch), ["a", "added", "b", "c", "flag", "new"]);
    assert!(!switch.socket("old").exists() && switch.port("new").strategy == rig.strategy);
    converse(&mut c, &mut join(&switch, "new", split()));
    c.say(BROADCAST, 200);
    expect_drops(&switch, "c", "oversize", 1);
    assert_flawless(traffic.stop());
}

fn a_reload_changes_only_what_changed_in_the_file(rig: &Rig) {
    let switch = configured(rig, &[], &["a", "b\nmtu = 1400\npriority = 'low'"]);
    let settings = || switch.json::<serde_json::Value>("ports")[0]["settings"].clone();
    switch.succeed(&["port", "remove", "a"]);
    switch.succeed(&["port", "set", "b", "link=down,isolated=on", "mtu=1300"]);
    switch.wait_for_log(&["port b", "link=down,isolated=on,mtu=1300"]);
    let before = settings();
    for command in ["reload", "upgrade", "reload"] {
        switch.succeed(&[command]);
        assert_eq!((port_names(&switch), settings()), (vec!["b".to_owned()], before.clone()));
    }
    assert!(reload(&switch, &["a\nvlan = 2", "b\nmtu = 1200"]));
    assert_eq!(settings(), serde_json::json!({ "link": "down", "isolated": "on", "mtu": "1200" }));
    assert_eq!(port_names(&switch), ["a", "b"]);
    assert!(reload(&switch, &["b\nmtu = 1200\nname = 'c'"]));
    assert_eq!((port_names(&switch), &settings()["link"]), (vec!["c".to_owned()], &"down".into()));
    write_config(&switch, &["a\nvlna = 2"]);
    assert!(switch.refuse(&["reload"]).contains("line 3"));
}

fn a_bad_file_changes_nothing(rig: &Rig) {
    let switch = configured(rig, &["flag"], &["a", "b"]);
    let [mut a, mut b] = ["a", "b"].map(|port| join(&switch, port, split()));
    for bad in ["x\nvlna = 1", "x\nworker = 9", "no/such/folder", "flag", "x\npath"] {
        assert!(!reload(&switch, &["a\nlink = 'down'", "new", bad]), "{bad}");
        assert!(port_names(&switch) == ["a", "b", "flag"] && !switch.socket("new").exists());
        converse(&mut a, &mut b);
    }
    switch.wait_for_log(&["line 9", "nearest is vlan"]);
    assert!(switch.refuse(&["check", &write_config(&switch, &["x\nvlna = 1"])]).contains("line 3"));
    assert!(switch.succeed(&["check", &write_config(&switch, &["x\nvlan = 1"])]).contains("valid"));
}

fn a_reload_may_rewire_ports(rig: &Rig) {
    let switch = configured(rig, &[], &["a\npeer = 'b'", "b", "c\nvlan = 3"]);
    let [mut a, mut b, mut c] = ["a", "b", "c"].map(|port| join(&switch, port, split()));
    assert!(reload(&switch, &["b\npeer = 'c'", "a\nvlan = 3", "c"]));
    a.say(BROADCAST, 60);
    expect_drops(&switch, "a", "no_destination", 1);
    converse(&mut b, &mut c);
}

fn the_far_end_of_a_wire_never_joins_the_bridge_during_a_reload(rig: &Rig) {
    let switch = configured(rig, &[], &["a\npeer = 'b'", "b", "open\ntrunk = 'all'"]);
    let (mut b, _open) = (join(&switch, "b", split()), join(&switch, "open", split()));
    // Other ports to add, which makes the reload take a while.
    let others: Vec<_> = (0..40).map(|number| format!("other{number}")).collect();
    let mut ports: Vec<_> = others.iter().map(String::as_str).collect();
    ports.extend(["a\npeer = 'b'\ndisable = 'uso'", "b", "open\ntrunk = 'all'"]);
    std::thread::scope(|scope| {
        let reloading =
            scope.spawn(|| reload(&switch, &ports) && reload(&switch, &["open\ntrunk = 'all'", "b\nvlan = 10"]));
        while !reloading.is_finished() {
            b.say(BROADCAST, 60);
        }
        assert!(reloading.join().unwrap());
    });
    // In its VLAN, its frames reach a port that has all, but tagged.
    let open = switch.port("open");
    assert_eq!(open.tx_bytes, 64 * open.tx_frames);
}

fn a_reload_does_not_take_a_vmms_own_socket(rig: &Rig) {
    let switch = configured(rig, &[], &["a\nsocket = 'connect'", "b"]);
    let _vmm = std::os::unix::net::UnixListener::bind(switch.socket("a")).unwrap();
    assert!(!reload(&switch, &["a"]));
    assert_eq!(port_names(&switch), ["a", "b"]);
}
