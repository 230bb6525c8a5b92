//! Delay, jitter, loss, duplicates, and the limits on what a port gets and floods.

use std::time::{Duration, Instant};

use vuswitch_guest_driver::{Guest, GuestConfig};
use vuswitch_suite::{Rig, TestCase, TestPortRow, TestSwitch, tests};

use crate::offloads::{expect_whole, offloading, send};
use crate::packets::{IpAddresses, TestPacket, ports_and_payload};
use crate::support::*;
use crate::{capture, doctor};

pub fn tests() -> Vec<TestCase> {
    tests![
        every_key_holds_within_a_tenant_and_can_be_turned_off,
        every_key_holds_on_a_wire_and_can_be_turned_off,
        held_frames_outlast_an_upgrade_with_their_offloads_and_tags,
        held_frames_do_not_reach_the_next_guest,
        a_seed_loses_the_same_segments_whatever_the_offloads_and_through_an_upgrade,
        a_large_frame_is_spread_out_at_the_receive_rate,
        a_capture_shows_what_the_guest_gets,
    ]
}

/// Its ring takes all that a test sends, however late the test reads it.
fn roomy() -> GuestConfig {
    let mut config = offloading(split());
    config.rx.size = 1024;
    config
}

fn pair(rig: &Rig, ports: [&str; 2]) -> (TestSwitch, [Guest; 2]) {
    let switch = rig.switch(&ports);
    let guests = ["a", "b"].map(|port| join(&switch, port, roomy()));
    (switch, guests)
}

fn set(switch: &TestSwitch, port: &str, keys: &str) {
    switch.succeed(&["port", "set", port, keys]);
}

/// Reads the frames that b gets of `count` that were sent since its row was `before`.
fn survivors(switch: &TestSwitch, b: &mut Guest, before: &TestPortRow, count: u64) -> Vec<Vec<u8>> {
    let total = |row: &TestPortRow| row.tx_frames + row.all_dropped();
    let row = switch.wait_for_port("b", "accounts for every frame", |row| total(row) >= total(before) + count);
    assert_eq!(total(&row), total(before) + count, "{row:?}");
    (before.tx_frames..row.tx_frames).map(|_| b.next_frame().bytes).collect()
}

fn every_key_holds_within_a_tenant_and_can_be_turned_off(rig: &Rig) {
    every_key_holds(rig, ["a,tenant=t", "b,tenant=t"]);
}

fn every_key_holds_on_a_wire_and_can_be_turned_off(rig: &Rig) {
    every_key_holds(rig, ["a,tenant=t,peer=b,direct=on", "b,tenant=t"]);
}

fn every_key_holds(rig: &Rig, ports: [&str; 2]) {
    let (switch, [mut a, mut b]) = pair(rig, ports);
    // Under s2h, this gives the frames a route past the switch.
    exchange(&mut a, &mut b, 100, 500);

    set(&switch, "b", "delay=40ms,jitter=10ms,duplicate=100%");
    let start = Instant::now();
    let sent: Vec<_> = (0..50).map(|_| a.say(b.mac, 100)).collect();
    for bytes in &sent {
        b.expect(bytes);
        assert!(start.elapsed() >= Duration::from_millis(30));
        b.expect(bytes);
    }

    set(&switch, "b", "delay=off,jitter=0,duplicate=none,loss=100%");
    a.say(b.mac, 100);
    expect_drops(&switch, "b", "loss", 1);
    b.tell(&mut a, 100);
    doctor::expect(&switch, &["b loss"]);

    set(&switch, "b", "loss=off,receive-rate=200pps");
    let before = switch.port("b");
    let start = Instant::now();
    let mut sent = Vec::new();
    while switch.port("b").dropped("receive_rate") == 0 {
        sent.extend((0..50).map(|_| a.say(b.mac, 100)));
        assert!(sent.len() < 1000);
        a.wait_until_sent().unwrap();
    }
    let got = survivors(&switch, &mut b, &before, sent.len() as u64);
    assert_eq!(got[..16], sent[..16]);
    assert!(got.len() as f64 <= 2.0 + 200.0 * start.elapsed().as_secs_f64());
    doctor::expect(&switch, &["b receive_rate"]);

    set(&switch, "b", "receive-rate=off");
    set(&switch, "a", "flood-rate=10pps");
    let start = Instant::now();
    let is_wire = ports[0].contains("peer");
    for to in [BROADCAST, [1, 0, 0x5e, 0, 0, 1], if is_wire { BROADCAST } else { NOBODY }].repeat(100) {
        a.say(to, 100);
    }
    let last = a.say(b.mac, 100);
    let passed = std::iter::repeat_with(|| b.next_frame()).take_while(|got| got.bytes != last).count();
    assert!(passed >= 8 && passed as f64 <= 9.0 + 10.0 * start.elapsed().as_secs_f64(), "{passed}");
    expect_drops(&switch, "a", "flood_rate", 300 - passed as u64);
    doctor::expect(&switch, &["a flood_rate"]);

    set(&switch, "a", "flood-rate=off");
    for _ in 0..50 {
        b.expect(&a.say(BROADCAST, 100));
    }
    exchange(&mut a, &mut b, 100, 500);
}

fn held_frames_outlast_an_upgrade_with_their_offloads_and_tags(rig: &Rig) {
    let (switch, [mut a, mut b]) = pair(rig, ["a,vlan=10", "b,trunk=10,delay=60s"]);
    let packet = TestPacket::tcp(b.mac, a.mac, IpAddresses::V6, 60_000);
    send(&mut a, &packet.large(1400));
    let sent: Vec<_> = (0..100).map(|number| a.say(b.mac, 60 + number)).collect();
    switch.wait_for_port("b", "holds the frames", |row| row.delayed_frames == 101);
    switch.succeed(&["upgrade"]);
    assert_eq!(switch.port("b").delayed_frames, 101);
    assert_eq!(b.try_receive().unwrap(), None);

    set(&switch, "b", "delay=1ms");
    expect_whole(&mut b, &TestPacket { tags: 1, ..packet }.large(1400));
    for bytes in &sent {
        b.expect(&tagged(bytes, &[0x8100, 10]));
    }
}

fn held_frames_do_not_reach_the_next_guest(rig: &Rig) {
    let (switch, [mut a, b]) = pair(rig, ["a", "b,delay=60s"]);
    a.say(b.mac, 60);
    switch.wait_for_port("b", "holds the frame", |row| row.delayed_frames == 1);
    drop(b);
    expect_drops(&switch, "b", "receiver_stopped", 1);
    let mut next = join(&switch, "b", split());
    set(&switch, "b", "delay=off");
    a.tell(&mut next, 60);
}

fn a_seed_loses_the_same_segments_whatever_the_offloads_and_through_an_upgrade(rig: &Rig) {
    let (switch, [mut a, mut b]) = pair(rig, ["a", "b,loss=25%,seed=7"]);
    let packet = TestPacket::tcp(b.mac, a.mac, IpAddresses::V4, 60_000);
    let segments = packet.segments(1000);
    let before = switch.port("b");
    for segment in segments.iter().chain(&segments) {
        a.send(segment).unwrap();
    }
    let expected = survivors(&switch, &mut b, &before, 120);
    assert!((75..105).contains(&expected.len()), "{}", expected.len());

    set(&switch, "b", "seed=8");
    set(&switch, "b", "seed=7");
    let mut got = Vec::new();
    for is_upgraded in [false, true] {
        if is_upgraded {
            switch.succeed(&["upgrade"]);
        }
        let before = switch.port("b");
        send(&mut a, &packet.large(1000));
        got.extend(survivors(&switch, &mut b, &before, 60));
    }
    assert!(got == expected, "{} segments arrived, and {} before", got.len(), expected.len());
}

fn a_large_frame_is_spread_out_at_the_receive_rate(rig: &Rig) {
    let (_switch, [mut a, mut b]) = pair(rig, ["a", "b,receive-rate=12mbit"]);
    let packet = TestPacket::tcp(b.mac, a.mac, IpAddresses::V4, 42 * 1434);
    let start = Instant::now();
    send(&mut a, &packet.large(1434));
    // Each segment has 1,500 bytes, and so takes a millisecond.
    for (number, payload) in (0u64..).zip(packet.payload.chunks(1434)) {
        assert_same(ports_and_payload(&b.next_frame().bytes).1, payload);
        assert!(start.elapsed() >= Duration::from_millis(number.saturating_sub(3)));
    }
}

fn a_capture_shows_what_the_guest_gets(rig: &Rig) {
    let (switch, [mut a, b]) = pair(rig, ["a", "b,delay=1ms,duplicate=100%"]);
    let capture = capture::start(&switch, &["b", "--write", "b.pcapng", "--count", "2"]);
    a.say(b.mac, 60);
    assert_eq!(capture::finish(capture), [2, 0]);
}
