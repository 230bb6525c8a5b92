//! Learning, forwarding and flooding.
//!
//! A sender's frames stay in order, so a guest that gets a later frame did not get an earlier one.

use vuswitch_suite::{Rig, TestCase, eventually, tests};

use crate::support::*;

pub fn tests() -> Vec<TestCase> {
    tests![
        a_frame_for_a_learned_address_reaches_only_that_port,
        other_frames_flood_to_all_but_the_sender,
        a_frame_for_an_address_on_the_senders_own_port_is_dropped,
        a_frame_with_nobody_to_receive_it_is_counted,
        frames_follow_an_address_that_moves,
        a_guest_that_leaves_is_forgotten_and_found_elsewhere,
        a_multicast_or_zero_source_is_dropped_and_never_learned,
        reserved_multicast_addresses_are_treated_as_by_the_linux_bridge,
        short_frames_pass_unpadded_and_runts_are_counted,
        tags_pass_unchanged_and_each_vlan_learns_apart,
        broadcasts_keep_their_place_among_unicasts,
        a_guest_that_invents_addresses_evicts_only_its_own,
        the_commands_show_what_happened,
    ]
}

fn a_frame_for_a_learned_address_reaches_only_that_port(rig: &Rig) {
    let (_switch, [mut a, mut b, mut c]) = network(rig, [split(), split(), split()]);
    a.tell(&mut b, 100);
    a.tell(&mut c, 100);
    converse(&mut a, &mut b);
}

fn other_frames_flood_to_all_but_the_sender(rig: &Rig) {
    let (_switch, [mut a, mut b, mut c]) = network(rig, [split(), split(), packed()]);
    for to in [BROADCAST, NOBODY, [0x01, 0, 0x5e, 0, 0, 1], [0x33, 0x33, 0, 0, 0, 1]] {
        let sent = a.say(to, 100);
        b.expect(&sent);
        c.expect(&sent);
    }
    b.tell(&mut a, 60);
}

fn a_frame_for_an_address_on_the_senders_own_port_is_dropped(rig: &Rig) {
    let (switch, [mut a, mut b]) = network(rig, [split(), split()]);
    a.say(a.mac, 60);
    converse(&mut a, &mut b);
    expect_drops(&switch, "a", "no_destination", 1);
}

fn a_frame_with_nobody_to_receive_it_is_counted(rig: &Rig) {
    let switch = rig.switch(&["a", "b"]);
    let mut a = join(&switch, "a", split());
    a.say(BROADCAST, 60);
    expect_drops(&switch, "a", "no_destination", 1);
    converse(&mut a, &mut join(&switch, "b", split()));
}

fn frames_follow_an_address_that_moves(rig: &Rig) {
    let (switch, [mut a, mut b, mut c]) = network(rig, [split(), split(), split()]);
    (b.mac, c.mac) = ([2, 0, 0, 0, 9, 1], [2, 0, 0, 0, 9, 2]);
    b.tell(&mut a, 60);
    for _ in 0..3 {
        a.tell(&mut b, 60);
        std::mem::swap(&mut b.mac, &mut c.mac);
        b.tell(&mut a, 60);
        c.tell(&mut a, 60);
        a.tell(&mut c, 60);
        assert_eq!(learned_on(&switch, c.mac).as_deref(), Some("c"));
    }
}

fn a_guest_that_leaves_is_forgotten_and_found_elsewhere(rig: &Rig) {
    let (switch, [mut a, mut b, mut c]) = network(rig, [split(), split(), split()]);
    a.tell(&mut b, 60);
    c.mac = b.mac;
    drop(b);
    switch.wait_for_state("b", "waiting");
    assert_eq!(learned_on(&switch, c.mac), None);
    converse(&mut a, &mut c);
    assert_eq!(learned_on(&switch, c.mac).as_deref(), Some("c"));
}

fn a_multicast_or_zero_source_is_dropped_and_never_learned(rig: &Rig) {
    let (switch, [mut a, mut b]) = network(rig, [split(), split()]);
    for source in [BROADCAST, [0x01, 0, 0x5e, 0, 0, 1], [0; 6]] {
        a.send(&frame(b.mac, source, 60)).unwrap();
    }
    converse(&mut a, &mut b);
    expect_drops(&switch, "a", "bad_source", 3);
    assert_eq!(switch.fdb().len(), 2);
}

fn reserved_multicast_addresses_are_treated_as_by_the_linux_bridge(rig: &Rig) {
    let (switch, [mut a, mut b]) = network(rig, [split(), split()]);
    let reserved = |last| [0x01, 0x80, 0xc2, 0, 0, last];
    (1..=0x0f).for_each(|last| _ = a.say(reserved(last), 60));
    // A bridge that runs no spanning tree forwards its neighbours' BPDUs.
    b.expect(&a.say(reserved(0), 60));
    b.expect(&a.say(reserved(0x10), 60));
    expect_drops(&switch, "a", "reserved_address", 15);
}

fn short_frames_pass_unpadded_and_runts_are_counted(rig: &Rig) {
    let (switch, [mut a, mut b]) = network(rig, [split(), split()]);
    for len in [13, 1, 0] {
        a.say(b.mac, len);
    }
    let mut arp = frame(BROADCAST, a.mac, 42);
    arp[12..14].copy_from_slice(&[0x08, 0x06]);
    a.send(&arp).unwrap();
    b.expect(&arp);
    a.tell(&mut b, 14);
    expect_drops(&switch, "a", "runt", 3);
}

fn tags_pass_unchanged_and_each_vlan_learns_apart(rig: &Rig) {
    let (switch, [mut a, mut b, mut c]) = network(rig, [split(), split(), split()]);
    b.mac = NOBODY;
    b.tell(&mut a, 60);
    let tagged = |to, from| {
        let mut bytes = frame(to, from, 60);
        bytes.splice(12..12, [0x81, 0, 0xa0, 10]);
        bytes
    };
    let from_c = tagged(BROADCAST, b.mac);
    c.send(&from_c).unwrap();
    a.expect(&from_c);
    b.expect(&from_c);

    let to_c = tagged(b.mac, a.mac);
    a.send(&to_c).unwrap();
    c.expect(&to_c);
    a.tell(&mut b, 60);
    let entries = switch.fdb().into_iter().filter(|entry| entry.mac == mac_text(b.mac));
    let mut places: Vec<_> = entries.map(|entry| (entry.vlan, entry.port)).collect();
    places.sort();
    assert_eq!(places, [(0, "b".into()), (10, "c".into())]);
}

fn broadcasts_keep_their_place_among_unicasts(rig: &Rig) {
    let (_switch, [mut a, mut b, mut c]) = network(rig, [split(), split(), split()]);
    let mut random = SplitMix(1);
    let batch: Vec<_> =
        (0..200).map(|_| frame([b.mac, c.mac, BROADCAST][random.below(3) as usize], a.mac, 80)).collect();
    batch.iter().for_each(|bytes| assert!(a.tx().push(Default::default(), bytes).unwrap()));
    a.tx().ring.publish();
    for guest in [&mut b, &mut c] {
        let mac = guest.mac;
        batch.iter().filter(|bytes| bytes[..6] == mac || bytes[..6] == BROADCAST).for_each(|bytes| guest.expect(bytes));
    }
}

fn a_guest_that_invents_addresses_evicts_only_its_own(rig: &Rig) {
    let (switch, [mut a, mut b, mut c]) = network(rig, [split(), split(), split()]);
    for number in 0..40_000u32 {
        let [_, high, middle, low] = number.to_be_bytes();
        let invented = [0x06, 0, 0, high, middle, low];
        a.send(&frame(invented, invented, 60)).unwrap();
    }
    eventually("every frame is taken", || switch.port("a").rx_frames == 40_001);
    let invented = switch.fdb().iter().filter(|entry| entry.port == "a").count();
    assert!((1..=8192).contains(&invented), "port a holds {invented} addresses");
    assert_eq!(learned_on(&switch, b.mac).as_deref(), Some("b"));
    assert_eq!(learned_on(&switch, c.mac).as_deref(), Some("c"));
    b.reach(&mut c);
    assert_eq!(a.try_receive().unwrap(), None);
}

fn the_commands_show_what_happened(rig: &Rig) {
    let (switch, [mut a, mut b]) = strangers(rig, [split(), split()]);
    a.mac = [0x02, 0xab, 0xcd, 0xef, 0, 1];
    a.tell(&mut b, 100);
    a.tell(&mut b, 200);
    let sender = switch.wait_for_port("a", "counts both frames", |port| port.rx_frames == 2);
    let receiver = switch.wait_for_port("b", "counts both frames", |port| port.tx_frames == 2);
    assert_eq!((sender.rx_bytes, sender.tx_frames, sender.all_dropped()), (300, 0, 0));
    assert_eq!((receiver.tx_bytes, receiver.rx_frames, receiver.all_dropped()), (300, 0, 0));
    assert_eq!((&sender.strategy, &sender.workers[..]), (&rig.strategy, &[0][..]));

    let [entry] = &switch.fdb()[..] else { panic!("one address has been learned") };
    assert_eq!((&*entry.mac, entry.vlan, &*entry.port), ("02:ab:cd:ef:00:01", 0, "a"));
    assert!(entry.age < 300.0);
    let text = |command| String::from_utf8(switch.command(&[command]).stdout).unwrap();
    assert!(text("fdb").contains(&entry.mac));
    assert!(text("ports").contains(&rig.strategy));
}
