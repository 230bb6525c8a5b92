//! The config's `[defaults]`.

use std::fs;

use serde_json::{Value, json};
use vuswitch_suite::{Rig, TestCase, TestSwitch, tests};

use crate::support::*;

pub fn tests() -> Vec<TestCase> {
    tests![every_guest_port_follows_them_through_a_reload_an_upgrade_and_a_restart]
}

fn write(switch: &TestSwitch, defaults: &str) -> String {
    let path = switch.folder().join("config.toml");
    let ports = "[[port]]\npath = 'a.sock'\n[[port]]\npath = 'router.sock'\nisolated = false\n";
    fs::write(&path, format!("[defaults]\n{defaults}\n{ports}")).unwrap();
    path.display().to_string()
}

#[track_caller]
fn expect_keys(switch: &TestSwitch, ports: &[&str], keys: Value) {
    let rows: Vec<Value> = switch.json("ports");
    for port in ports {
        assert_eq!(rows.iter().find(|row| row["name"] == *port).unwrap()["settings"], keys, "{port}");
    }
}

fn every_guest_port_follows_them_through_a_reload_an_upgrade_and_a_restart(rig: &Rig) {
    let mut switch = rig.unstarted_switch(&["flagged", "stream:s"]);
    let config = write(&switch, "isolated = true\nvlan = 10");
    let state = switch.folder().join("state.json");
    switch.flags(&["--config", &config, "--state", state.to_str().unwrap()]).start();
    let add =
        |port: &str, keys: &str| switch.succeed(&["port", "add", &format!("{}{keys}", switch.socket(port).display())]);
    add("added", "");
    expect_keys(&switch, &["a", "flagged", "added"], json!({ "isolated": "true", "vlan": "10" }));
    expect_keys(&switch, &["s"], json!({}));

    let [mut a, mut added, mut router] = ["a", "added", "router"].map(|port| join(&switch, port, split()));
    a.tell(&mut router, 60);
    added.say(a.mac, 60);
    expect_drops(&switch, "added", "isolated", 1);

    // A wire has no use for those keys, whichever end names it.
    add("left", "");
    add("right", ",peer=left");
    let [mut left, mut right] = ["left", "right"].map(|port| join(&switch, port, split()));
    converse(&mut left, &mut right);

    write(&switch, "mtu = 1400");
    switch.succeed(&["upgrade"]);
    add("later", "");
    expect_keys(&switch, &["a", "flagged", "added", "later"], json!({ "isolated": "true", "vlan": "10" }));
    switch.succeed(&["reload"]);
    add("last", "");
    expect_keys(&switch, &["a", "flagged", "added", "later", "last"], json!({ "mtu": "1400" }));
    converse(&mut added, &mut a);
    assert_eq!(switch.log_lines(&["need a restart"]), [""; 0]);

    switch.succeed(&["port", "set", "later", "mtu=1400"]);
    write(&switch, "mtu = 1300");
    switch.restart();
    expect_keys(&switch, &["a", "flagged", "added"], json!({ "mtu": "1300" }));
    expect_keys(&switch, &["later"], json!({ "mtu": "1400" }));
}
