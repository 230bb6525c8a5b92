//! Ports whose frames travel inside one VLAN.

use vuswitch_suite::{Rig, TestCase, tests};

use crate::support::*;

pub fn tests() -> Vec<TestCase> {
    tests![frames_keep_their_tags_inside_the_outer_vlan_and_nowhere_else]
}

fn frames_keep_their_tags_inside_the_outer_vlan_and_nowhere_else(rig: &Rig) {
    let switch = rig.switch(&["a,qinq=100,tenant=t", "b,qinq=100,tenant=t", "trunk,trunk=all", "c,vlan=7,tenant=t"]);
    let [mut a, mut b, mut trunk, mut c] = ["a", "b", "trunk", "c"].map(|port| join(&switch, port, split()));
    for command in ["ports", "upgrade"] {
        switch.succeed(&[command]);
        for inner in [&[][..], &[0x8100, 7], &[0x8100, 100], &[0x88a8, 5, 0x8100, 0xe007]] {
            let outward = tagged(&frame(BROADCAST, a.mac, 1400), inner);
            a.send(&outward).unwrap();
            b.expect(&outward);
            trunk.expect(&tagged(&outward, &[0x8100, 100]));
            let inward = tagged(&frame(a.mac, trunk.mac, 1400), inner);
            trunk.send(&tagged(&inward, &[0x8100, 100])).unwrap();
            a.expect(&inward);
        }
    }
    exchange(&mut a, &mut b, 100, 500);
    assert!(switch.fdb().iter().all(|row| row.vlan == 100));

    assert!(switch.refuse(&["port", "set", "a", "vlan=7"]).contains("qinq"));
    switch.succeed(&["port", "set", "a", "qinq=none", "vlan=7"]);
    converse(&mut a, &mut c);
}
