//! The fast path between the ports of one tenant.

use vuswitch_guest_driver::{Guest, traffic};
use vuswitch_suite::{TestSwitch, eventually};

use crate::support::*;
use crate::{set, switch};

fn tenants(keys: &str) -> (TestSwitch, [Guest; 3]) {
    let switch = switch(&["a", "b", "c"].map(|port| format!("{port}{keys}")).each_ref().map(String::as_str));
    let mut guests = ["a", "b", "c"].map(|port| join(&switch, port, split()));
    for (number, guest) in (1..).zip(&mut guests) {
        guest.mac = [2, 0, 0, 0, 0, number];
    }
    for _ in 0..guests.len() {
        guests.rotate_left(1);
        let (sender, others) = guests.split_first_mut().unwrap();
        let hello = sender.say(BROADCAST, 60);
        others.iter_mut().for_each(|other| other.expect(&hello));
    }
    (switch, guests)
}

/// How many frames the switch's own workers have read.
fn through_switch(switch: &TestSwitch) -> u64 {
    let workers: Vec<serde_json::Value> = switch.json("workers");
    workers.iter().flat_map(|it| it["queues"].as_array().unwrap()).map(|it| it["frames"].as_u64().unwrap()).sum()
}

#[track_caller]
fn wait_for_route(switch: &TestSwitch, from: &mut Guest, to: &mut Guest) {
    eventually("frames bypass the switch", || {
        let before = through_switch(switch);
        (0..10).for_each(|_| from.tell(to, 100));
        through_switch(switch) == before
    });
}

#[test]
fn known_unicast_bypasses_the_switch_and_the_commands_show_the_same_as_without() {
    let [apart, together] = ["", ",tenant=t"].map(|keys| {
        let (switch, [mut a, mut b, mut c]) = tenants(keys);
        for round in 0..2000 {
            a.tell(&mut b, 60 + round % 1000);
            c.tell(&mut a, 200);
        }
        a.say(b.mac, 13);
        a.say(a.mac, 60);
        a.send(&frame(b.mac, BROADCAST, 60)).unwrap();
        a.tell(&mut b, 60);
        expect_drops(&switch, "a", "bad_source", 1);
        let ports =
            switch.ports().into_iter().map(|it| (it.rx_frames, it.rx_bytes, it.tx_frames, it.tx_bytes, it.drops));
        let table: Vec<_> = switch.fdb().into_iter().map(|entry| (entry.mac, entry.port)).collect();
        (ports.collect::<Vec<_>>(), table, through_switch(&switch))
    });
    assert_eq!((&together.0, &together.1), (&apart.0, &apart.1));
    assert!(apart.2 > 4000 && together.2 < 2000, "{} and {} frames crossed the switch", apart.2, together.2);
}

#[test]
fn frames_that_wait_for_a_guests_buffers_are_not_overtaken_when_a_route_starts() {
    let (switch, [mut a, mut b, _c]) = tenants(",tenant=t");
    let mut flow = traffic::TrafficFlow::new(a.mac, b.mac, 60);
    for round in 0..10 {
        // It ends all routes.
        set(&switch, "c", ["priority=low", "priority=normal"][round % 2]);
        for _ in 0..6 {
            flow.send(a.tx(), 255).unwrap();
            a.wait_until_sent().unwrap();
            std::thread::sleep(std::time::Duration::from_millis(round as u64));
            // A broadcast suspends the route, so the next frames go by the switch.
            a.say(BROADCAST, 60);
        }
        let _ = std::iter::repeat_with(|| {
            b.wait_for_used(&[0], std::time::Duration::from_millis(20)).and(flow.receive(b.rx()))
        })
        .find(Result::is_err);
    }
    // The 60 broadcasts count as corrupt, as a frame that was overtaken would.
    assert!(flow.report().corrupt <= 60 && flow.report().frames > 2560, "{:?}", flow.report());
}

#[test]
fn no_frame_is_lost_or_overtaken_while_routes_start_and_end() {
    let (switch, [mut a, mut b, _c]) = tenants(",tenant=t");
    let traffic =
        BackgroundThread::start(move |go_on| (traffic::exchange_while(&mut a, &mut b, 300, |_| go_on()), a, b));
    for round in 0..20 {
        let direct = || {
            let taken = switch.port("a").rx_frames + switch.port("b").rx_frames;
            taken.saturating_sub(through_switch(&switch))
        };
        let before = direct();
        eventually("frames bypass the switch", || direct() > before + 1000);
        set(&switch, "c", ["priority=low", "priority=normal"][round % 2]);
    }
    let report = traffic.stop().0.unwrap();
    assert_eq!((report.lost, report.corrupt), (0, 0));
}

#[test]
fn frames_on_a_route_do_not_overtake_a_broadcast() {
    let (switch, [mut a, mut b, _c]) = tenants(",tenant=t");
    for _ in 0..10 {
        wait_for_route(&switch, &mut a, &mut b);
        let sent = [b.mac, BROADCAST, b.mac, b.mac].map(|to| a.say(to, 100));
        sent.iter().for_each(|bytes| b.expect(bytes));
    }
}

#[test]
fn a_route_ends_the_moment_that_its_destination_moves_even_out_of_the_tenant() {
    let (switch, [mut a, mut b, _c]) = tenants(",tenant=t");
    assert!(switch.command(&["port", "add", switch.socket("d").to_str().unwrap()]).status.success());
    let mut d = join(&switch, "d", split());
    // Each owns the first address that it has used, and only a later one can move.
    d.tell(&mut a, 60);
    b.mac = [2, 0, 0, 0, 0, 9];
    d.mac = b.mac;
    for _ in 0..5 {
        b.tell(&mut a, 60);
        wait_for_route(&switch, &mut a, &mut b);
        d.tell(&mut a, 60);
        a.tell(&mut d, 60);
    }
}

#[test]
fn a_rate_limit_ends_a_route_and_a_guest_that_leaves_does_too() {
    let (switch, [mut a, mut b, mut c]) = tenants(",tenant=t");
    wait_for_route(&switch, &mut a, &mut b);
    set(&switch, "a", "send-rate=1gbit");
    let before = through_switch(&switch);
    (0..300).for_each(|_| a.tell(&mut b, 100));
    assert_eq!(through_switch(&switch), before + 300);

    set(&switch, "a", "send-rate=off");
    wait_for_route(&switch, &mut a, &mut b);
    let gone = b.mac;
    drop(b);
    switch.wait_for_state("b", "waiting");
    c.expect(&a.say(gone, 60));
}

#[test]
fn an_address_that_sends_only_on_a_route_stays_fresh() {
    let (switch, [mut a, mut b, c]) = tenants(",tenant=t");
    wait_for_route(&switch, &mut a, &mut b);
    eventually("the sender's address is younger than a silent one", || {
        a.tell(&mut b, 60);
        let table = switch.fdb();
        let age = |mac| table.iter().find(|entry| entry.mac == mac_text(mac)).unwrap().age;
        age(a.mac) + 3.0 <= age(c.mac)
    });
}

#[test]
fn a_flood_that_has_one_receiver_gets_no_route() {
    let switch = switch(&["a,tenant=t", "b,tenant=t", "c"]);
    let [mut a, mut b] = ["a", "b"].map(|port| join(&switch, port, split()));
    let absent = [2, 0, 0, 0, 0, 3];
    for _ in 0..100 {
        b.expect(&a.say(absent, 60));
    }
    assert_eq!(through_switch(&switch), 100);
    let mut c = join(&switch, "c", vuswitch_guest_driver::GuestConfig { mac: Some(absent), ..split() });
    a.expect(&c.say(BROADCAST, 60));
    a.tell(&mut c, 60);
}
