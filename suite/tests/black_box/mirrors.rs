//! Ports that get copies of other ports' frames.

use vuswitch_suite::{Rig, TestCase, tests};

use crate::doctor;
use crate::support::*;

pub fn tests() -> Vec<TestCase> {
    tests![
        a_mirror_gets_each_frame_once_with_its_tags_and_takes_no_other_part,
        a_mirror_follows_a_tenants_wire_through_changes_and_an_upgrade,
        a_mirror_that_reads_nothing_costs_its_ports_no_frame,
        a_mirror_follows_its_ports_by_name,
    ]
}

fn a_mirror_gets_each_frame_once_with_its_tags_and_takes_no_other_part(rig: &Rig) {
    let switch = rig.switch(&["a,vlan=10", "b,vlan=10", "c,trunk=10", "d,vlan=10", "m,vlan=10,mirror=a+b"]);
    let [mut a, mut b, mut c, mut d, mut m] = ["a", "b", "c", "d", "m"].map(|port| join(&switch, port, split()));
    m.say(BROADCAST, 60);
    expect_drops(&switch, "m", "sent_by_mirror", 1);
    assert_eq!(learned_on(&switch, m.mac), None);
    doctor::expect(&switch, &["m sent_by_mirror"]);

    let hello = frame(BROADCAST, c.mac, 1500);
    c.send(&tagged(&hello, &[0x8100, 10])).unwrap();
    for guest in [&mut a, &mut b, &mut d, &mut m] {
        guest.expect(&hello);
    }
    let elsewhere = d.say(c.mac, 60);
    c.expect(&tagged(&elsewhere, &[0x8100, 10]));
    let to_trunk = b.say(c.mac, 1514);
    m.expect(&to_trunk);
    let between = a.say(b.mac, 1514);
    b.expect(&between);
    m.expect(&between);
    m.expect(&d.say(a.mac, 60));
    switch.wait_for_port("m", "has had four frames", |row| row.tx_frames == 4);
}

fn a_mirror_follows_a_tenants_wire_through_changes_and_an_upgrade(rig: &Rig) {
    let switch = rig.switch(&["a,tenant=t,peer=b", "b,tenant=t", "m,tenant=t", "c"]);
    let [mut a, mut b, mut m, mut c] = ["a", "b", "m", "c"].map(|port| join(&switch, port, split()));
    exchange(&mut a, &mut b, 100, 500);
    switch.succeed(&["port", "set", "m", "mirror=a"]);
    for command in [&["ports"][..], &["upgrade"], &["port", "set", "a", "mtu=1500"]] {
        switch.succeed(command);
        for _ in 0..5 {
            let there = a.say(b.mac, 1200);
            b.expect(&there);
            m.expect(&there);
            let back = b.say(a.mac, 1200);
            a.expect(&back);
            m.expect(&back);
        }
    }
    for key in ["link=down", "link=up,mirror=none"] {
        switch.succeed(&["port", "set", "m", key]);
        converse(&mut a, &mut b);
    }
    converse(&mut c, &mut m);
}

fn a_mirror_that_reads_nothing_costs_its_ports_no_frame(rig: &Rig) {
    let switch = rig.switch(&["a", "b", "m,mirror=a+b"]);
    let [mut a, mut b, _m] = ["a", "b", "m"].map(|port| join(&switch, port, split()));
    exchange(&mut a, &mut b, 1500, 5000);
    switch.wait_for_port("m", "drops copies", |row| row.all_dropped() > 0);
    assert_eq!(["a", "b"].map(|port| switch.port(port).dropped("backlog_full")), [0, 0]);
}

fn a_mirror_follows_its_ports_by_name(rig: &Rig) {
    let switch = rig.switch(&["m,mirror=a"]);
    let add = |port: &str| switch.succeed(&["port", "add", switch.socket(port).to_str().unwrap()]);
    let mut m = join(&switch, "m", split());
    doctor::expect(&switch, &["m no_mirrored_port"]);
    add("a");
    let mut a = join(&switch, "a", split());
    m.expect(&a.say(NOBODY, 60));
    assert!(switch.refuse(&["port", "set", "m", "mirror=a+m"]).contains("cannot mirror itself"));
    assert!(switch.refuse(&["port", "set", "a", "peer=m"]).contains("mirror"));

    // The next port takes the mirror's number, and must not take its place.
    drop(m);
    switch.wait_for_state("m", "waiting");
    switch.succeed(&["port", "remove", "m"]);
    add("b");
    let mut b = join(&switch, "b", split());
    a.say(a.mac, 60);
    a.tell(&mut b, 60);
}
