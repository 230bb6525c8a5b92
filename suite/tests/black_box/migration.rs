//! The dirty log, and a guest's move to another port.

use std::collections::BTreeSet;

use vuswitch_guest_driver::traffic::TrafficFlow;
use vuswitch_guest_driver::{DirtyBitmap, Guest, GuestConfig, PAGE, feature};
use vuswitch_suite::{Rig, TestCase, eventually, tests};

use crate::offloads::offloading;
use crate::packets::{IpAddresses, TestPacket};
use crate::support::*;

pub fn tests() -> Vec<TestCase> {
    let both = over_layouts![
        every_page_written_is_logged,
        pages_written_from_the_backlog_are_logged,
        the_log_may_move_and_end,
        a_guest_moves_to_another_port_with_its_rings,
    ];
    [both, tests![a_rarp_announces_the_guest_and_moves_its_address, a_rarp_is_sent_in_each_vlan_of_a_trunk]].concat()
}

/// Every page of a guest, by its number.
fn snapshot(guest: &Guest) -> Vec<(u64, Vec<u8>)> {
    let mut pages = Vec::new();
    for span in guest.regions.iter().map(|region| region.span()) {
        pages.extend((span.guest_address() / PAGE as u64..).zip(span.to_vec().chunks(PAGE).map(<[u8]>::to_vec)));
    }
    pages
}

/// Stops `guest`, whose driver has written nothing since `before`, and holds its memory against the log.
#[track_caller]
fn expect_logged(guest: &mut Guest, before: &[(u64, Vec<u8>)], log: &DirtyBitmap, at_least: usize) {
    guest.stop().unwrap();
    let after = snapshot(guest);
    let written: BTreeSet<_> =
        before.iter().zip(&after).filter(|(old, new)| old != new).map(|(old, _)| old.0).collect();
    assert!(written.len() >= at_least, "only {} pages were written", written.len());
    let logged = log.pages();
    assert!(written.is_subset(&logged), "written and not logged: {:x?}", Vec::from_iter(written.difference(&logged)));
    assert!(logged.len() < after.len() / 2, "{} of {} pages were logged", logged.len(), after.len());
}

pub fn start_logging(guest: &mut Guest) -> DirtyBitmap {
    let log = DirtyBitmap::new(guest.memory_end()).unwrap();
    guest.set_log(Some(&log)).unwrap();
    log
}

pub fn every_page_written_is_logged(rig: &Rig, config: GuestConfig) {
    for (features, cuts) in [(0, vec![]), (feature::EVENT_IDX | feature::RECEIVE_OFFLOADS, vec![12, 4090])] {
        let mut config = config.clone().with(feature::LOG_ALL | features);
        // The used entries cover several pages, and the buffers cross page boundaries.
        (config.rx.size, config.rx.buffer_len, config.rx.cuts, config.tx.size) = (4096, 5000, cuts, 1024);
        let (switch, [mut a, mut b]) = strangers(rig, [config, offloading(split())]);
        let log = start_logging(&mut a);
        a.stop().unwrap();
        TrafficFlow::new(a.mac, a.mac, 100).send(a.tx(), 600).unwrap();
        log.clear();
        let before = snapshot(&a);
        a.start().unwrap();

        let packet = TestPacket::tcp(a.mac, b.mac, IpAddresses::V4, 40_000);
        for (header, bytes) in [packet.large(1448), TestPacket::udp(a.mac, b.mac, IpAddresses::V6, 8000).unfinished()] {
            b.send_on(0, header, &bytes).unwrap();
        }
        (0..550).for_each(|index| _ = b.say(a.mac, if index % 50 == 0 { 9000 } else { 60 }));
        b.wait_until_sent().unwrap();
        switch.wait_for_port("a", "carries every frame", |port| port.rx_frames == 600 && port.tx_frames >= 552);
        expect_logged(&mut a, &before, &log, 500);
    }
}

fn pages_written_from_the_backlog_are_logged(rig: &Rig, config: GuestConfig) {
    let (switch, [mut a, mut b]) = strangers(rig, [GuestConfig { refill: false, ..config }, split()]);
    let log = start_logging(&mut a);
    eventually("a frame leaves the backlog before it expires", || {
        a.reset().unwrap();
        (0..20).for_each(|_| _ = b.say(a.mac, 1500));
        b.wait_until_sent().unwrap();
        let before = a.regions[1].span().to_vec();
        a.rx().refill();
        switch.wait_for_port("a", "has no backlog", |port| port.backlog_frames == 0);
        a.stop().unwrap();
        let (after, logged) = (a.regions[1].span().to_vec(), log.pages());
        let pages =
            (a.regions[1].span().guest_address() / PAGE as u64..).zip(before.chunks(PAGE).zip(after.chunks(PAGE)));
        let written: BTreeSet<_> = pages.filter(|(_, (old, new))| old != new).map(|(page, _)| page).collect();
        assert!(written.is_subset(&logged), "written: {written:x?}; logged: {logged:x?}");
        a.start().unwrap();
        !written.is_empty()
    });
}

fn the_log_may_move_and_end(rig: &Rig, config: GuestConfig) {
    let (_switch, [mut a, mut b]) = network(rig, [config, split()]);
    let first = start_logging(&mut a);
    converse(&mut a, &mut b);
    let second = start_logging(&mut a);
    assert!(!first.pages().is_empty());
    first.clear();
    converse(&mut a, &mut b);
    a.set_log(None).unwrap();
    assert!(!second.pages().is_empty());
    second.clear();
    exchange(&mut a, &mut b, 100, 100);
    assert!(first.pages().is_empty() && second.pages().is_empty());
}

fn a_guest_moves_to_another_port_with_its_rings(rig: &Rig, config: GuestConfig) {
    let switch = rig.switch(&["a", "b", "c"]);
    let (mut moving, mut peer) = (join(&switch, "a", config), join(&switch, "b", split()));
    start_logging(&mut moving);
    exchange(&mut moving, &mut peer, 1000, 1000);
    // What the old port has taken arrives, and the new port sends the rest.
    let sent: Vec<_> = (0..200).map(|_| moving.say(peer.mac, 1000)).collect();
    moving.stop().unwrap();
    moving.set_log(None).unwrap();
    moving.reconnect(dial(&switch, "c")).unwrap();
    sent.iter().for_each(|bytes| peer.expect(bytes));
    exchange(&mut moving, &mut peer, 1000, 1000);
    assert_eq!(learned_on(&switch, moving.mac).as_deref(), Some("c"));
}

pub fn a_rarp_announces_the_guest_and_moves_its_address(rig: &Rig) {
    let (switch, [mut old, mut peer, mut new]) = network(rig, [split(), split(), split()]);
    old.stop().unwrap();
    new.mac = old.mac;
    new.send_rarp().unwrap();
    let rarp = peer.next_frame().bytes;
    let request = [0x80, 0x35, 0, 1, 0x08, 0x00, 6, 4, 0, 3];
    assert_same(&rarp[..42], &[&BROADCAST[..], &new.mac, &request, &new.mac, &[0; 4], &new.mac, &[0; 4]].concat());
    assert!(rarp[42..].iter().all(|&byte| byte == 0));
    assert_eq!(learned_on(&switch, new.mac).as_deref(), Some("c"));
    peer.tell(&mut new, 60);
}

fn a_rarp_is_sent_in_each_vlan_of_a_trunk(rig: &Rig) {
    ["10+20", "all"].into_iter().for_each(|trunk| announce_on_trunk(rig, trunk));
}

fn announce_on_trunk(rig: &Rig, trunk: &str) {
    let switch = rig.switch(&[&format!("new,trunk={trunk}"), "a,vlan=10", "b,vlan=20"]);
    let [new, a, b] = ["new", "a", "b"].map(|port| join(&switch, port, split()));
    new.send_rarp().unwrap();
    for mut peer in [a, b] {
        assert_same(&peer.next_frame().bytes[6..14], &[&new.mac[..], &[0x80, 0x35]].concat());
    }
    assert_eq!(switch.port("new").dropped("wrong_vlan"), 0);
}
