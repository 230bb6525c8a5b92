//! Each problem that `doctor` knows, caused for real.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::Value;
use vuswitch_guest_driver::{DriverDescriptor, DriverTx, Guest, GuestConfig};
use vuswitch_suite::{Rig, TestCase, TestSwitch, binary, eventually, tests};

use crate::policy::guests;
use crate::support::*;

pub fn tests() -> Vec<TestCase> {
    tests![
        a_port_is_followed_from_nobody_to_a_fault,
        sockets_that_cannot_be_reached_are_named,
        memory_that_is_not_shared_is_named,
        a_guest_without_buffers_is_named,
        drops_by_vlan_and_mtu_are_named_until_the_settings_change,
        a_guest_that_was_late_to_post_buffers_is_not_named,
        a_port_that_can_reach_nobody_is_named,
        tenants_that_can_talk_are_named,
        a_suggested_command_works_whatever_the_name,
    ]
}

/// Waits until the findings are exactly these, as `PORT PROBLEM`.
#[track_caller]
pub fn expect(switch: &TestSwitch, expected: &[&str]) {
    let mut found = Vec::new();
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        eventually("doctor finds what was caused", || {
            let output = switch.command(&["doctor", "--json"]);
            let findings: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
            assert_eq!(output.status.success(), findings.iter().all(|it| it["problem"] == "nobody_connected"));
            found = findings.iter().map(|it| format!("{} {}", it["port"], it["problem"]).replace('"', "")).collect();
            // The machine that runs the tests has no helper, so every remap port must say so.
            let helpless = found.extract_if(.., |it| it.ends_with("no_remap_helper")).count();
            assert_eq!(helpless, switch.ports().iter().filter(|port| port.strategy == "remap").count());
            found == expected
        });
    }));
    assert!(outcome.is_ok(), "found {found:?}, expected {expected:?}");
}

fn a_port_is_followed_from_nobody_to_a_fault(rig: &Rig) {
    let switch = rig.switch(&["a"]);
    expect(&switch, &["a nobody_connected"]);
    assert!(
        String::from_utf8_lossy(&switch.command(&["doctor"]).stdout).contains("port a: nobody is connected; start")
    );
    let mut guest = Guest::unstarted(dial(&switch, "a"), split()).unwrap();
    expect(&switch, &["a driver_not_started"]);
    guest.start().unwrap();
    expect(&switch, &[]);
    let outside = DriverDescriptor { address: 1 << 50, ..DriverDescriptor::of(&guest.regions[0].span(), 0) };
    guest.tx().ring.add(&[outside], DriverTx::FOREIGN);
    guest.tx().ring.publish();
    expect(&switch, &["a ring_fault"]);
    guest.reset().unwrap();
    switch.succeed(&["port", "set", "a", "link=down", "peer=b"]);
    expect(&switch, &["a link_down", "a no_peer"]);
}

fn sockets_that_cannot_be_reached_are_named(rig: &Rig) {
    let switch = rig.switch(&[&format!("a,group={}", rustix::process::getegid().as_raw()), "b", "c"]);
    fs::set_permissions(switch.folder(), fs::Permissions::from_mode(0o700)).unwrap();
    fs::set_permissions(switch.socket("b"), fs::Permissions::from_mode(0o000)).unwrap();
    fs::remove_file(switch.socket("c")).unwrap();
    let ports = [("a", "socket_permissions"), ("b", "socket_permissions"), ("c", "socket_missing")];
    let expected = ports.map(|(port, problem)| [format!("{port} {problem}"), format!("{port} nobody_connected")]);
    expect(&switch, &expected.as_flattened().iter().map(String::as_str).collect::<Vec<_>>());
}

fn memory_that_is_not_shared_is_named(rig: &Rig) {
    let (switch, mut private) = (rig.switch(&["a"]), split());
    private.refill = false;
    let mut earlier = join(&switch, "a", split());
    earlier.say(BROADCAST, 60);
    expect_drops(&switch, "a", "no_destination", 1);
    drop(earlier);
    switch.wait_for_port("a", "has had a guest", |port| port.state == "waiting");
    // To the switch, a guest with private memory is one that kicks with nothing in its rings.
    let mut guest = Guest::unstarted(dial(&switch, "a"), private).unwrap();
    guest.regions[0].span().fill(0);
    guest.start().unwrap();
    eventually("the log names the remedy", || {
        guest.tx().ring.kick();
        !switch.log_lines(&["share=on"]).is_empty()
    });
    let findings = String::from_utf8(switch.command(&["doctor", "--json"]).stdout).unwrap();
    assert!(findings.contains("memory_not_shared") && findings.contains("share=on"), "{findings}");
}

fn a_guest_without_buffers_is_named(rig: &Rig) {
    let mut starved = split();
    starved.refill = false;
    let (switch, [mut a, b]) = strangers(rig, [split(), starved]);
    a.say(b.mac, 60);
    expect(&switch, &["b no_receive_buffers"]);
}

fn drops_by_vlan_and_mtu_are_named_until_the_settings_change(rig: &Rig) {
    let switch = rig.switch(&["a,vlan=10", "b,vlan=10,mtu=500", "c"]);
    let [mut a, b, _c] = ["a", "b", "c"].map(|port| join(&switch, port, split()));
    expect(&switch, &["c wrong_vlan"]);
    a.send(&tagged(&frame(b.mac, a.mac, 60), &[0x8100, 20])).unwrap();
    a.say(b.mac, 1000);
    expect(&switch, &["a wrong_vlan", "b mtu", "c wrong_vlan"]);
    for (port, setting) in [("a", "trunk=20"), ("b", "mtu=1500"), ("c", "vlan=30")] {
        switch.succeed(&["port", "set", port, setting]);
    }
    expect(&switch, &["c wrong_vlan"]);
    switch.succeed(&["port", "set", "c", "vlan=20"]);
    expect(&switch, &[]);
}

fn a_guest_that_was_late_to_post_buffers_is_not_named(rig: &Rig) {
    let (switch, [mut a, mut b]) = strangers(rig, [split(), GuestConfig { refill: false, ..split() }]);
    a.say(BROADCAST, 60);
    expect_drops(&switch, "b", "backlog_expired", 1);
    expect(&switch, &["b no_receive_buffers"]);
    b.rx().refill();
    expect(&switch, &[]);
}

fn findings(switch: &TestSwitch) -> String {
    String::from_utf8(switch.command(&["doctor"]).stdout).unwrap()
}

fn a_port_that_can_reach_nobody_is_named(rig: &Rig) {
    let ports = ["a,network=lab", "b,network=lab", "c,network=lba", "d,isolated=on", "e,isolated=on"];
    let (switch, _guests) = guests(rig, ports, split());
    expect(&switch, &["c reaches_nobody", "d reaches_nobody", "e reaches_nobody"]);
    assert!(findings(&switch).contains(r#"the nearest is "lab""#));
    switch.succeed(&["port", "set", "c", "network=none"]);
    expect(&switch, &[]);
}

fn tenants_that_can_talk_are_named(rig: &Rig) {
    let (switch, _guests) = guests(rig, ["a,tenant=acme", "b,tenant=rival", "c"], split());
    expect(&switch, &["b mixed_tenants"]);
    switch.wait_for_log(&["WARN", "port b", "acme", "network="]);
    ["a", "b"].into_iter().for_each(|port| drop(switch.succeed(&["port", "set", port, "isolated=on"])));
    expect(&switch, &[]);
}

fn a_suggested_command_works_whatever_the_name(rig: &Rig) {
    let switch =
        rig.switch(&["a,name=web 1,link=down", "b,name=$(echo x);y,link=down", "c,name=-'\u{202e}c,link=down"]);
    let text = findings(&switch);
    let commands = text.split('`').filter_map(|part| part.strip_prefix("vuswitch "));
    for command in commands.inspect(|command| assert!(command.starts_with("port "))) {
        let script = format!(r#""$0" --control "$1" {command}"#);
        let output = Command::new("sh").args(["-c", &script]).arg(binary()).arg(switch.control()).output().unwrap();
        assert!(output.status.success(), "{command}: {output:?}");
    }
    assert!(![&text, &switch.log(), &switch.succeed(&["ports"])].iter().any(|it| it.contains('\u{202e}')));
    assert!(text.contains("link is down") && !findings(&switch).contains("link is down"));
}
