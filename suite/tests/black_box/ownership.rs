//! A guest's address is its own, and a loop is broken.

use vuswitch_guest_driver::{Guest, Mac};
use vuswitch_suite::{Rig, TestCase, TestSwitch, eventually, tests};

use crate::doctor::expect;
use crate::policy::guests;
use crate::support::*;

pub fn tests() -> Vec<TestCase> {
    tests![
        a_neighbour_cannot_draw_a_guests_traffic,
        the_port_that_names_an_address_wins_whoever_came_first,
        a_reboot_and_a_new_address_need_no_key,
        tenants_and_ports_that_list_an_address_share_it,
        a_failover_and_a_failback_are_no_loop,
        a_loop_is_broken_and_named,
    ]
}

/// Sends from an address, which must be dropped.
#[track_caller]
fn expect_taken(switch: &TestSwitch, port: &str, guest: &mut Guest, address: Mac) {
    let before = switch.port(port).dropped("address_taken");
    guest.send(&frame(BROADCAST, address, 60)).unwrap();
    expect_drops(switch, port, "address_taken", before + 1);
}

fn a_neighbour_cannot_draw_a_guests_traffic(rig: &Rig) {
    for ports in [["a", "b", "c"], ["a,isolated=on", "b,isolated=on", "c"]] {
        let (switch, [mut a, mut b, mut c]) = guests(rig, ports, split());
        a.tell(&mut c, 60);
        for command in [&["ports"][..], &["upgrade"], &["port", "set", "a", "priority=high,trunk=all"]] {
            switch.succeed(command);
            expect_taken(&switch, "b", &mut b, a.mac);
            converse(&mut a, &mut c);
        }
        expect(&switch, &["b duplicate_address"]);
        switch.wait_for_log(&["port b", "port a", &mac_text(a.mac)]);
        assert_eq!(learned_on(&switch, a.mac).as_deref(), Some("a"));
        b.mac = a.mac;
        drop(a);
        expect(&switch, &["a nobody_connected"]);
        b.reach(&mut c);
    }
}

fn the_port_that_names_an_address_wins_whoever_came_first(rig: &Rig) {
    let named = mac_text(NOBODY);
    for key in ["mtu=auto".to_owned(), format!("mac={named}"), format!("allow-mac={named}")] {
        let switch = rig.switch(&[&format!("a,{key}"), "b", "c"]);
        let flags = switch.succeed(&["port", "show", "a", "--for", "qemu"]);
        let printed = flags.split_once("mac=").unwrap().1;
        let printed: Mac = std::array::from_fn(|byte| u8::from_str_radix(&printed[3 * byte..][..2], 16).unwrap());
        let [mut early, mut c] = ["b", "c"].map(|port| join(&switch, port, split()));
        early.mac = printed;
        converse(&mut early, &mut c);
        let mut a = join(&switch, "a", split());
        a.mac = printed;
        a.tell(&mut c, 60);
        expect_taken(&switch, "b", &mut early, printed);
        c.tell(&mut a, 60);
    }
}

fn a_reboot_and_a_new_address_need_no_key(rig: &Rig) {
    let (switch, [mut a, mut b]) = network(rig, [split(), split()]);
    a.reset().unwrap();
    converse(&mut a, &mut b);
    expect_taken(&switch, "b", &mut b, a.mac);
    a.mac = NOBODY;
    converse(&mut a, &mut b);
    a.reset().unwrap();
    converse(&mut a, &mut b);
    expect_taken(&switch, "b", &mut b, NOBODY);
}

fn tenants_and_ports_that_list_an_address_share_it(rig: &Rig) {
    for key in ["tenant=t".to_owned(), format!("mac={}", mac_text(NOBODY)), format!("allow-mac={}", mac_text(NOBODY))] {
        let (switch, [mut a, mut b, mut c]) = guests(rig, [&format!("a,{key}"), &format!("b,{key}"), "c"], split());
        (a.mac, b.mac) = (NOBODY, NOBODY);
        c.say(c.mac, 60);
        expect_drops(&switch, "c", "no_destination", 1);
        for _ in 0..50 {
            converse(&mut a, &mut c);
            converse(&mut b, &mut c);
        }
        expect(&switch, &[]);
        expect_taken(&switch, "c", &mut c, NOBODY);
    }
}

fn a_failover_and_a_failback_are_no_loop(rig: &Rig) {
    let (switch, mut all) = network(rig, [split(), split(), split()]);
    let announcement = frame(BROADCAST, [0, 0, 0x5e, 0, 1, 1], 60);
    for master in [0, 1, 0, 1, 0] {
        all[master].send(&announcement).unwrap();
        [1 - master, 2].into_iter().for_each(|other| all[other].expect(&announcement));
        let sent = all[2].say([0, 0, 0x5e, 0, 1, 1], 60);
        all[master].expect(&sent);
    }
    expect(&switch, &[]);
}

fn a_loop_is_broken_and_named(rig: &Rig) {
    for first in ["a bystander", "a nested guest", "the bridge"] {
        let (switch, [mut x, mut y, mut left, mut right]) = network(rig, [split(), split(), split(), split()]);
        x.mac = if first == "a nested guest" { NOBODY } else { x.mac };
        let own = frame(BROADCAST, left.mac, 60);
        let bridge = BackgroundThread::start(move |go_on| {
            if first == "the bridge" {
                [&mut left, &mut right].into_iter().for_each(|nic| nic.send(&own).unwrap());
            }
            let forward = |from: &mut Guest, to: &mut Guest| {
                from.try_receive().unwrap().into_iter().for_each(|frame| to.send(&frame.bytes).unwrap());
            };
            while go_on() {
                forward(&mut left, &mut right);
                forward(&mut right, &mut left);
                std::thread::yield_now();
            }
        });
        eventually("doctor names the loop", || {
            (first != "the bridge").then(|| x.say(BROADCAST, 60));
            [&mut x, &mut y].into_iter().for_each(|guest| while guest.try_receive().unwrap().is_some() {});
            let findings = String::from_utf8(switch.command(&["doctor"]).stdout).unwrap();
            ["c: it forms a loop with port d", "d: it forms a loop with port c"].iter().any(|it| findings.contains(it))
        });
        let before = switch.port("a").tx_frames;
        for _ in 0..50 {
            x.reach(&mut y);
            y.reach(&mut x);
        }
        let [sent, got] = [switch.port("b").rx_frames, switch.port("a").tx_frames - before];
        assert!(got <= sent + 300, "{first}: the storm goes on, with {got} frames for {sent}");
        bridge.stop();
    }
}
