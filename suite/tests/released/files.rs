//! A config that the release accepted, and a state file that it wrote.

use std::fs;
use std::net::TcpStream;

use serde_json::Value;
use vuswitch_suite::{Rig, TestCase, TestSwitch, tests};

use crate::host::{add_nic, isolate};
use crate::recordings::{assert_same_ports, recorded};

pub fn all() -> Vec<TestCase> {
    tests![a_config_with_every_key_gives_the_same_ports, a_state_file_gives_the_same_ports_also_once_it_is_rewritten]
}

#[track_caller]
fn expect_ports(switch: &TestSwitch, listing: &str) {
    let old: Vec<Value> = serde_json::from_str(&recorded(listing, switch)).unwrap();
    assert_same_ports(switch, &old, &["socket", "settings", "strategy", "state"]);
}

/// Puts a recorded file in the switch's folder, and returns its path.
fn install(switch: &TestSwitch, name: &str) -> String {
    let path = switch.folder().join(name);
    fs::write(&path, recorded(name, switch)).unwrap();
    path.display().to_string()
}

fn a_config_with_every_key_gives_the_same_ports(rig: &Rig) {
    isolate();
    add_nic(1);
    let mut switch = rig.unstarted_switch(&[]);
    let config = install(&switch, "config.toml");
    assert!(switch.succeed(&["check", &config]).contains("valid"));
    switch.flags(&["--config", &config]).start();
    expect_ports(&switch, "config.ports.json");
    assert_eq!(switch.json::<Vec<Value>>("workers").len(), 2);
    TcpStream::connect("127.0.0.1:9464").expect("the metrics are served");
    serde_json::from_str::<Value>(&switch.wait_for_log(&["running"])).expect("the log is JSON");
}

fn a_state_file_gives_the_same_ports_also_once_it_is_rewritten(rig: &Rig) {
    isolate();
    add_nic(1);
    let mut switch = rig.unstarted_switch(&["same", "changed,mtu=1400", "removed"]);
    let state = install(&switch, "state.json");
    switch.flags(&["--state", &state]).start();
    expect_ports(&switch, "state.ports.json");

    switch.succeed(&["port", "add", switch.socket("brief").to_str().unwrap()]);
    switch.succeed(&["port", "remove", "brief"]);
    switch.signal(vuswitch_suite::Signal::TERM);
    switch.wait_for_exit();
    switch.start();
    expect_ports(&switch, "state.ports.json");
}
