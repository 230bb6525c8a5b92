//! Several workers, and ports and workers that change under traffic.

use std::time::{Duration, Instant};

use serde_json::Value;
use vuswitch_guest_driver::traffic::TrafficFlow;
use vuswitch_guest_driver::{DriverDescriptor, DriverRegion, DriverTx, feature};
use vuswitch_suite::{Rig, TestCase, TestSwitch, eventually, tests};

use crate::support::*;

pub fn tests() -> Vec<TestCase> {
    tests![
        workers_and_ports_change_under_traffic_with_nothing_lost_or_reordered,
        two_workers_deliver_to_one_guest_each_in_order,
        a_worker_that_is_needed_cannot_be_removed,
        workers_shows_each_queues_counters,
        a_port_is_added_once_and_removed_with_its_socket_and_addresses,
        a_change_is_refused_whole_if_part_of_it_is_bad,
        a_port_over_its_rate_feels_back_pressure_and_loses_nothing,
        auto_adds_a_worker_under_load_and_gives_it_back,
    ]
}

fn worker_numbers(switch: &TestSwitch) -> Vec<u64> {
    switch.json::<Vec<Value>>("workers").iter().map(|row| row["worker"].as_u64().unwrap()).collect()
}

fn workers_and_ports_change_under_traffic_with_nothing_lost_or_reordered(rig: &Rig) {
    let (switch, [a, b]) = network(rig, [split(), packed()]);
    let (traffic, extra) = (talk(a, b), switch.socket("extra").display().to_string());
    for _ in 0..8 {
        let before = switch.port("b").tx_frames;
        assert_eq!(switch.succeed(&["workers", "add"]).trim(), "added worker 1");
        switch.succeed(&["port", "set", "a", "worker=1", "priority=high", "mtu=1500"]);
        assert_eq!(switch.port("a").workers, [1]);
        switch.succeed(&["port", "add", &extra]);
        let _guest = join(&switch, "extra", split());
        switch.succeed(&["workers", "remove", "0"]);
        assert_eq!((worker_numbers(&switch), switch.port("b").workers), (vec![1], vec![1]));
        switch.succeed(&["port", "remove", "extra"]);
        switch.succeed(&["workers", "add", "--cpu", &rustix::thread::sched_getcpu().to_string()]);
        switch.succeed(&["port", "set", "a", "worker=auto", "priority=low", "mtu=auto"]);
        switch.succeed(&["workers", "remove", "1"]);
        switch.wait_for_port("b", "gets more frames", |port| port.tx_frames > before);
    }
    assert_flawless(traffic.stop());
}

fn two_workers_deliver_to_one_guest_each_in_order(rig: &Rig) {
    let mut switch = rig.unstarted_switch(&["a,worker=0", "b,worker=1", "c"]);
    switch.flags(&["--workers", "2"]).start();
    let mut guests = ["a", "b", "c"].map(|port| join(&switch, port, split()));
    let [senders @ .., receiver] = &mut guests;
    senders.iter_mut().for_each(|sender| receiver.reach(sender));
    let mut flows = [0, 1].map(|index| TrafficFlow::new(senders[index].mac, receiver.mac, 300));
    while flows.iter().any(|flow| flow.report().frames < 30_000) {
        for (flow, sender) in flows.iter_mut().zip(&mut *senders) {
            flow.send(sender.tx(), 100 - flow.under_way()).unwrap();
        }
        let first = receiver.next_frame();
        for frame in std::iter::once(first).chain(std::iter::from_fn(|| receiver.try_receive().unwrap())) {
            flows.iter_mut().for_each(|flow| flow.verify(frame.header, &frame.bytes));
        }
    }
    flows.iter().for_each(|flow| assert_flawless(flow.report()));
    assert_eq!([switch.port("a").workers, switch.port("b").workers], [[0], [1]]);
}

fn a_worker_that_is_needed_cannot_be_removed(rig: &Rig) {
    let switch = rig.switch(&["a"]);
    assert!(switch.refuse(&["workers", "remove", "0"]).contains("last"));
    assert!(switch.refuse(&["workers", "remove", "7"]).contains("no worker 7"));
    assert!(switch.refuse(&["workers", "add", "--cpu", "100000"]).contains("affinity"));
    assert!(switch.refuse(&["port", "set", "a", "worker=1"]).contains("no worker 1"));
    switch.succeed(&["workers", "add"]);
    switch.succeed(&["port", "set", "a", "worker=1"]);
    assert!(switch.refuse(&["workers", "remove", "1"]).contains("worker=auto"));
    assert_eq!(worker_numbers(&switch), [0, 1]);
}

fn workers_shows_each_queues_counters(rig: &Rig) {
    let mut starved = split();
    starved.refill = false;
    let (switch, [mut a, mut b]) = strangers(rig, [split(), starved]);
    let queue_of = |port: &str| {
        let workers: Vec<Value> = switch.json("workers");
        workers[0]["queues"].as_array().unwrap().iter().find(|queue| queue["port"] == port).unwrap().clone()
    };
    eventually("the idle queue waits for kicks", || queue_of("b")["mode"] == "kicks");
    a.rx().ring.enable_interrupts();
    (0..3).for_each(|_| b.tell(&mut a, 100));
    a.say(b.mac, 60);
    eventually("the full ring is counted", || queue_of("b")["times_full"].as_u64() > Some(0));
    let sender = queue_of("b");
    assert_eq!((&sender["frames"], &sender["bytes"], &sender["batch_size"]), (&3.into(), &300.into(), &1.0.into()));
    assert!(sender["kicks"].as_u64() > Some(0) && queue_of("a")["interrupts"].as_u64() > Some(0));
    let worker = &switch.json::<Vec<Value>>("workers")[0];
    assert!(["busy_seconds", "polling_seconds", "asleep_seconds"].iter().all(|time| worker[time].as_f64() > Some(0.0)));
    assert!(switch.succeed(&["workers"]).lines().any(|line| line.starts_with("0") && line.contains(" 300 ")));
}

fn a_port_is_added_once_and_removed_with_its_socket_and_addresses(rig: &Rig) {
    let (switch, [mut a]) = strangers(rig, [split()]);
    let path = switch.socket("new").display().to_string();
    switch.succeed(&["port", "add", &format!("{path},mtu=1500")]);
    let mut new = join(&switch, "new", split());
    switch.succeed(&["port", "add", &format!("{path},MTU=1500")]);
    assert!(switch.refuse(&["port", "add", &path]).contains("already"));
    assert!(switch.refuse(&["port", "add", &format!("{path},name=twin")]).contains("in use"));
    converse(&mut new, &mut a);
    assert_eq!(switch.port("new").strategy, rig.strategy);

    switch.succeed(&["port", "remove", "new"]);
    assert!(!switch.socket("new").exists() && learned_on(&switch, new.mac).is_none());
    assert!(switch.refuse(&["port", "remove", "new"]).contains("no port"));
    switch.succeed(&["port", "add", &path]);
    join(&switch, "new", split()).tell(&mut a, 60);
}

fn a_change_is_refused_whole_if_part_of_it_is_bad(rig: &Rig) {
    let (switch, [mut a, mut b]) = network(rig, [split(), split()]);
    for (bad, complaint) in
        [("priority=first", "high, normal, low"), ("disable=packed", "connected"), ("name=z", "name")]
    {
        assert!(switch.refuse(&["port", "set", "a", "mtu=100", bad]).contains(complaint));
        a.tell(&mut b, 1000);
    }
    switch.succeed(&["port", "set", "a", "mtu=100"]);
    a.say(b.mac, 1000);
    expect_drops(&switch, "a", "oversize", 1);
}

fn a_port_over_its_rate_feels_back_pressure_and_loses_nothing(rig: &Rig) {
    let (switch, [mut a, mut b]) = network(rig, [split(), split()]);
    let start = Instant::now();
    switch.succeed(&["port", "set", "a", "send-rate=2kpps"]);
    let mut flow = TrafficFlow::new(a.mac, b.mac, 100);
    eventually("the limited frames arrive", || {
        flow.pump(a.tx(), b.rx(), true).unwrap();
        flow.report().frames >= 1000
    });
    // However slow the machine, the frames cannot have come sooner than the limit allows.
    assert!(flow.report().frames as f64 <= 2000.0 * start.elapsed().as_secs_f64() + 1.0);

    switch.succeed(&["port", "set", "a", "send-rate=1pps"]);
    switch.succeed(&["port", "set", "a", "send-rate=off"]);
    eventually("the rest arrive", || flow.pump(a.tx(), b.rx(), false).is_ok() && flow.under_way() == 0);
    assert_flawless(flow.report());
    assert_eq!(switch.ports().iter().map(|port| port.all_dropped()).sum::<u64>(), 0);
}

/// Keeps a worker busy at almost no cost to the test: each chain is 32,768 empty descriptors.
fn send_longest_chains(switch: &TestSwitch, port: &str) -> BackgroundThread<()> {
    let mut config = split().with(feature::INDIRECT_DESC);
    config.tx.size = 2048;
    let (mut guest, region) = (join(switch, port, config), DriverRegion::new(SPARE_ADDRESS, 1 << 20).unwrap());
    guest.plug(&region).unwrap();
    let chain = vec![DriverDescriptor::of(&region.span().part(0, 0), 0); 32_768];
    let indirect = guest.tx().ring.write_table(&region.span(), 0, &chain);
    BackgroundThread::start(move |go_on| {
        while go_on() {
            let tx = guest.tx();
            tx.reclaim().unwrap();
            (0..tx.ring.free()).for_each(|_| tx.ring.add(&[indirect], DriverTx::FOREIGN));
            tx.ring.publish();
            std::thread::sleep(Duration::from_millis(5));
        }
    })
}

fn auto_adds_a_worker_under_load_and_gives_it_back(rig: &Rig) {
    // Under s2h the setters would walk the chains, so the two busy ports always copy.
    let mut switch = rig.unstarted_switch(&["a,strategy=copy", "b,strategy=copy", "c", "d"]);
    switch.flags(&["--workers", "auto"]).start();
    let hogs = ["a", "b"].map(|port| send_longest_chains(&switch, port));
    let [mut c, mut d] = ["c", "d"].map(|port| join(&switch, port, split()));
    switch.wait_for_log(&["added worker 1, because worker 0 was saturated"]);
    switch.wait_for_log(&["moved", "because worker 0"]);
    assert_ne!(switch.port("a").workers, switch.port("b").workers);
    converse(&mut c, &mut d);
    drop(hogs);
    switch.wait_for_log(&["removed worker 1, because"]);
    assert_eq!(worker_numbers(&switch), [0]);
    converse(&mut c, &mut d);
}
