//! Wires that lose an end, and links that are unplugged.

use std::io::Read;
use std::os::unix::net::UnixStream;

use serde_json::{Value, json};
use vuswitch_suite::{Rig, TestCase, TestSwitch, tests};

use crate::config::{configured, reload, write_config};
use crate::support::*;

pub fn tests() -> Vec<TestCase> {
    tests![
        a_wires_other_end_stays_dark_until_a_key_places_it,
        a_wire_whose_new_peer_cannot_start_stays_dark_through_an_upgrade,
        a_wires_end_stays_dark_if_its_peer_leaves_the_config_while_the_switch_is_down,
        a_peer_that_is_refused_changes_nothing,
        an_unplugged_port_hangs_up_and_accepts_nobody,
    ]
}

/// Port b must exchange nothing with port c.
#[track_caller]
fn expect_dark(switch: &TestSwitch) {
    let [mut b, mut c] = ["b", "c"].map(|port| join(switch, port, split()));
    for (port, guest) in [("b", &mut b), ("c", &mut c)] {
        let before = switch.port(port).dropped("no_destination");
        guest.say(BROADCAST, 60);
        expect_drops(switch, port, "no_destination", before + 1);
    }
    drop((b, c));
    ["b", "c"].into_iter().for_each(|port| drop(switch.wait_for_state(port, "waiting")));
}

fn expect_bridged(switch: &TestSwitch) {
    converse(&mut join(switch, "b", split()), &mut join(switch, "c", split()));
}

fn a_wires_other_end_stays_dark_until_a_key_places_it(rig: &Rig) {
    for (cut, place) in [("port remove a", "network=none"), ("port set a peer=none", "trunk=all"), ("reload", "peer=c")]
    {
        let mut switch = rig.unstarted_switch(&[]);
        let (config, state) = (write_config(&switch, &["a\npeer = 'b'", "b", "c"]), switch.folder().join("state"));
        switch.flags(&["--config", &config, "--state", state.to_str().unwrap()]).start();
        write_config(&switch, &["b", "c"]);
        for command in [cut, "port set b mtu=1400", "upgrade", "reload"] {
            switch.succeed(&command.split(' ').collect::<Vec<_>>());
            expect_dark(&switch);
        }
        switch.restart();
        expect_dark(&switch);
        assert!(String::from_utf8(switch.command(&["doctor"]).stdout).unwrap().contains("port set b network=none"));
        switch.succeed(&["port", "set", "b", place]);
        expect_bridged(&switch);
    }
}

fn a_wire_whose_new_peer_cannot_start_stays_dark_through_an_upgrade(rig: &Rig) {
    let switch = configured(rig, &[], &["a\npeer = 'b'", "b", "c"]);
    let config = write_config(&switch, &["b", "c"]);
    let text = std::fs::read_to_string(&config).unwrap() + "[[port]]\npath = 'xdp:lo'\npeer = 'b'\n";
    std::fs::write(&config, text).unwrap();
    assert!(switch.refuse(&["reload"]).contains("not an Ethernet interface"));
    switch.succeed(&["upgrade"]);
    expect_dark(&switch);
    assert!(reload(&switch, &["b\nnetwork = 'none'", "c"]));
    expect_bridged(&switch);
}

fn a_wires_end_stays_dark_if_its_peer_leaves_the_config_while_the_switch_is_down(rig: &Rig) {
    let mut switch = rig.unstarted_switch(&[]);
    let (config, state) = (write_config(&switch, &["a\npeer = 'b'", "b", "c"]), switch.folder().join("state"));
    switch.flags(&["--config", &config, "--state", state.to_str().unwrap()]).start();
    write_config(&switch, &["b", "c"]);
    switch.restart();
    expect_dark(&switch);
    write_config(&switch, &["b\nnetwork = 'none'", "c"]);
    switch.restart();
    expect_bridged(&switch);
}

fn a_peer_that_is_refused_changes_nothing(rig: &Rig) {
    let switch = rig.switch(&["b", "c"]);
    switch.refuse(&["port", "add", "/no/such/folder/a.sock,peer=b"]);
    expect_bridged(&switch);
}

fn an_unplugged_port_hangs_up_and_accepts_nobody(rig: &Rig) {
    let switch = rig.switch(&["b,network=lab", "c,network=lab"]);
    let b = join(&switch, "b", split());
    switch.succeed(&["port", "set", "b", "link=unplugged"]);
    assert_eq!(b.connection.stream().read(&mut [0]).unwrap(), 0);
    for command in ["ports", "upgrade"] {
        switch.succeed(&[command]);
        assert!(UnixStream::connect(switch.socket("b")).is_err());
        let port = &switch.json::<Value>("ports")[0];
        assert_eq!([&port["name"], &port["link"], &port["network"]], [&json!("b"), &json!("unplugged"), &json!("lab")]);
    }
    switch.succeed(&["port", "set", "b", "link=up"]);
    let [mut b, mut c] = ["b", "c"].map(|port| join(&switch, port, split()));
    converse(&mut b, &mut c);
    assert_eq!(switch.json::<Value>("fdb")[0]["network"], "lab");
}
