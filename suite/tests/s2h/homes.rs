//! Setters in each of their homes, and the death of either side.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use vuswitch::Setter;
use vuswitch_guest_driver::{Guest, GuestConfig, feature, traffic};
use vuswitch_suite::{Signal, TestSwitch, eventually};

use crate::support::*;
use crate::{external, external_setter, join_alone, signal, switch};

fn embedded(switch: &TestSwitch, port: &str, config: GuestConfig) -> (Setter, Guest) {
    let (setter, connection) = Setter::start(switch.socket(port)).unwrap();
    (setter, Guest::over(connection, config).unwrap())
}

#[test]
fn guests_of_all_three_homes_and_of_copy_exchange_frames() {
    let switch = switch(&["a", &external("b"), "c,setter=external,disable=packed", "d,strategy=copy"]);
    let (_process, connection) = external_setter(&switch, "b");
    let (_threads, c) = embedded(&switch, "c", split());
    let b = Guest::over(connection, packed()).unwrap();
    let mut guests = [join(&switch, "a", split()), b, c, join(&switch, "d", split())];
    for _ in 0..guests.len() {
        guests.rotate_left(1);
        let (sender, others) = guests.split_first_mut().unwrap();
        let hello = sender.say(BROADCAST, 60);
        others.iter_mut().for_each(|other| other.expect(&hello));
    }
    for _ in 0..guests.len() {
        guests.rotate_left(1);
        let [one, other, ..] = &mut guests;
        exchange(one, other, 1514, 2000);
    }
    let offered = guests[2].connection.get(vuswitch_guest_driver::protocol::request::GET_FEATURES).unwrap();
    assert_eq!(offered & feature::RING_PACKED, 0, "the switch's disable= reaches the setter");
    assert!(switch.ports().iter().all(|port| port.state == "up" && port.rx_frames > 1000 && port.tx_frames > 1000));
}

#[test]
fn a_killed_setter_costs_other_ports_nothing_and_its_own_comes_back() {
    let switch = switch(&["a", "b", "x", "y"]);
    let mut roomy = split();
    roomy.rx.size = 4096;
    let [mut x, mut y] = ["x", "y"].map(|port| join(&switch, port, roomy.clone()));
    converse(&mut x, &mut y);
    let progress = Arc::new(AtomicU64::new(0));
    let frames = progress.clone();
    let bystanders = BackgroundThread::start(move |go_on| {
        traffic::exchange_while(&mut x, &mut y, 300, |report| {
            frames.store(report.frames, Relaxed);
            std::thread::sleep(Duration::from_micros(500));
            go_on()
        })
    });
    let (mut b, (mut a, mut setter)) = (join(&switch, "b", split()), join_alone(&switch, "a"));
    for _ in 0..3 {
        a.reach(&mut b);
        b.reach(&mut a);
        (0..100).for_each(|_| _ = (a.say(b.mac, 1000), b.say(a.mac, 1000)));
        let counted = switch.port("a").rx_frames;
        (0..100).for_each(|_| _ = a.say(b.mac, 1000));
        signal(setter, Signal::KILL);
        a.connection.wait_for_close().unwrap();
        assert!(switch.wait_for_state("a", "waiting").rx_frames >= counted);
        switch.wait_for_log(&["port a:", &format!("process {setter}, died")]);

        let goal = progress.load(Relaxed) + 1000;
        eventually("the bystanders carry on", || progress.load(Relaxed) > goal);
        let before = switch.children();
        a.reconnect(dial(&switch, "a")).unwrap();
        setter = switch.children().into_iter().find(|pid| !before.contains(pid)).unwrap();
    }
    a.reach(&mut b);
    let report = bystanders.stop().unwrap();
    assert_eq!((report.lost, report.corrupt), (0, 0));
}

#[test]
fn guests_of_external_setters_never_see_the_switch_die() {
    let mut switch = switch(&[&external("a"), "b,setter=external"]);
    let (_process, connection) = external_setter(&switch, "a");
    let (_threads, mut b) = embedded(&switch, "b", packed());
    let mut a = Guest::over(connection, packed()).unwrap();
    for _ in 0..3 {
        exchange(&mut a, &mut b, 500, 1000);
        (0..100).for_each(|_| _ = a.say(b.mac, 500));
        switch.kill();
        // The front ends are served meanwhile.
        a.send_features().unwrap();
        b.stop().unwrap();
        b.start().unwrap();
        switch.start();
        ["a", "b"].into_iter().for_each(|port| _ = switch.wait_for_state(port, "up"));
        let last = a.say(b.mac, 60);
        while b.next_frame().bytes != last {}
    }
    converse(&mut a, &mut b);
}

#[test]
fn an_external_setter_serves_one_guest_after_another_and_its_port_shows_it() {
    let switch = switch(&[&external("a"), "b"]);
    let mut b = join(&switch, "b", split());
    let (_process, connection) = external_setter(&switch, "a");
    let mut a = Guest::over(connection, split()).unwrap();
    converse(&mut a, &mut b);
    let gone = a.mac;
    drop(a);
    switch.wait_for_state("a", "waiting");
    assert_eq!(learned_on(&switch, gone), None);
    let mut next = Guest::connect(switch.folder().join("a-vm.sock"), split()).unwrap();
    converse(&mut next, &mut b);
    let port = switch.wait_for_port("a", "counts both guests", |port| port.tx_frames == 2);
    assert_eq!((&*port.state, port.rx_frames), ("up", 2));
}

#[test]
fn a_setter_that_is_dropped_lets_go_with_or_without_a_switch() {
    let switch = switch(&["a,setter=external"]);
    let (setter, guest) = embedded(&switch, "a", split());
    switch.wait_for_state("a", "up");
    drop(setter);
    guest.connection.wait_for_close().unwrap();
    switch.wait_for_state("a", "waiting");

    let (setter, connection) = Setter::start(switch.socket("absent")).unwrap();
    drop(setter);
    vuswitch_guest_driver::FrontEndSocket::new(connection).unwrap().wait_for_close().unwrap();
}

#[test]
fn children_end_with_a_switch_that_is_killed_alone() {
    let mut switch = switch(&["a"]);
    let guest = join(&switch, "a", split());
    switch.signal(Signal::KILL);
    switch.wait_for_exit();
    guest.connection.wait_for_close().unwrap();
}

#[test]
fn a_setter_that_stands_still_holds_up_no_command_and_no_other_port() {
    let switch = switch(&["a", "b", "c"]);
    let (mut a, setter) = join_alone(&switch, "a");
    let [mut b, mut c] = ["b", "c"].map(|port| join(&switch, port, split()));
    a.reach(&mut b);
    c.reach(&mut b);
    signal(setter, Signal::STOP);
    (0..3000).for_each(|_| _ = b.say(a.mac, 1500));
    b.reach(&mut c);
    switch.wait_for_port("a", "drops what does not fit", |port| port.all_dropped() > 0);
    assert!(
        String::from_utf8(switch.command(&["doctor"]).stdout).unwrap().contains("port a: its setter does not answer")
    );
    assert!(switch.command(&["port", "remove", "a"]).status.success());
    a.connection.wait_for_close().unwrap();
}

#[test]
fn a_setter_works_under_sched_fifo_or_says_why_it_does_without() {
    let switch = switch(&["a,setter=fifo", "b"]);
    let (mut a, setter) = join_alone(&switch, "a");
    exchange(&mut a, &mut join(&switch, "b", split()), 200, 2000);
    let policy = |task: std::fs::DirEntry| {
        let stat = std::fs::read_to_string(task.path().join("stat")).unwrap();
        stat.rsplit_once(") ").unwrap().1.split(' ').nth(38).unwrap().parse::<i32>().unwrap()
    };
    let policies = std::fs::read_dir(format!("/proc/{setter}/task")).unwrap().flatten().map(policy);
    let real_time = policies.filter(|&policy| policy == libc::SCHED_FIFO).count();
    assert_eq!(real_time + switch.log_lines(&["port a:", "without SCHED_FIFO"]).len(), 1);
}

#[test]
fn the_frames_of_a_killed_setter_count_as_delivered_or_as_dropped() {
    for keys in ["", ",tenant=t"] {
        let switch = switch(&[&format!("a{keys}"), &format!("b{keys}")]);
        let mut a = join(&switch, "a", GuestConfig { refill: false, ..split() });
        let setter = switch.children()[0];
        let mut b = join(&switch, "b", split());
        a.rx().post(200);
        a.tell(&mut b, 60);
        // One at a time, so that a tenant's take a route. Nobody asks the setter for a report.
        (0..200).for_each(|_| b.tell(&mut a, 100));
        (0..900).for_each(|_| _ = b.say(a.mac, 100));
        b.wait_until_sent().unwrap();
        signal(setter, Signal::KILL);
        switch.wait_for_log(&["port a:", "died"]);
        eventually("every frame is counted", || {
            let (a, b) = (switch.port("a"), switch.port("b"));
            (b.rx_frames, a.tx_frames, a.tx_bytes, a.all_dropped() + b.all_dropped()) == (1100, 200, 20_000, 900)
        });
    }
}

#[test]
fn a_hang_up_for_the_whole_process_group_leaves_setters_running() {
    let switch = switch(&["a", "b"]);
    let [mut a, mut b] = ["a", "b"].map(|port| join(&switch, port, split()));
    let setters = switch.children();
    rustix::process::kill_process_group(switch.pid(), Signal::HUP).unwrap();
    converse(&mut a, &mut b);
    assert_eq!(switch.children(), setters);
}
