//! Guests that come, go, stop and reset.

use vuswitch_guest_driver::protocol::{STATUS_RUNNING, halves, request, words};
use vuswitch_guest_driver::{FrontEndSocket, Guest, GuestConfig, feature};
use vuswitch_suite::{Rig, TestCase, eventually, tests};

use crate::support::*;

pub fn tests() -> Vec<TestCase> {
    let both = over_layouts![
        a_driver_reloads_50_times_under_a_flood,
        stopped_rings_are_left_alone_and_resume_where_they_were,
        the_messages_that_qemu_repeats_change_nothing,
        a_status_of_zero_keeps_the_positions,
        a_device_reset_stops_the_rings,
        a_guest_may_reset_by_disabling_its_rings,
    ];
    let single = tests![
        a_port_shows_how_far_its_guest_has_come,
        two_hundred_reconnections_under_traffic_leak_nothing,
        a_ring_may_be_enabled_before_the_features_are_set,
        the_next_driver_may_choose_other_features,
    ];
    [both, single].concat()
}

fn a_port_shows_how_far_its_guest_has_come(rig: &Rig) {
    let switch = rig.switch(&["a"]);
    assert_eq!(switch.port("a").state, "waiting");
    let mut guest = Guest::unstarted(dial(&switch, "a"), split()).unwrap();
    switch.wait_for_state("a", "connected");
    guest.start().unwrap();
    switch.wait_for_state("a", "up");
    guest.stop().unwrap();
    switch.wait_for_state("a", "connected");
    drop(guest);
    switch.wait_for_state("a", "waiting");
}

fn a_driver_reloads_50_times_under_a_flood(rig: &Rig, config: GuestConfig) {
    let (_switch, [mut a, mut b, c]) = network(rig, [config, split(), split()]);
    let flood = flood(c, a.mac);
    for _ in 0..50 {
        a.reset().unwrap();
        a.reach(&mut b);
        b.reach(&mut a);
    }
    flood.stop();
}

fn two_hundred_reconnections_under_traffic_leak_nothing(rig: &Rig) {
    let switch = rig.switch(&["a", "b"]);
    let flood = flood(join(&switch, "b", split()), BROADCAST);
    let visit = |round: usize| {
        let config = GuestConfig { pairs: 1 + round % 3, ..[split(), packed()][round % 2].clone() };
        let mut guest = Guest::connect(switch.socket("a"), config).unwrap();
        guest.next_frame();
        guest.say(BROADCAST, 60);
        // Some guests reboot or shut down first. The rest are killed.
        match round % 5 {
            0 => guest.reset().unwrap(),
            1 => guest.stop().unwrap(),
            _ => {}
        }
    };
    visit(0);
    switch.wait_for_state("a", "waiting");
    let first = switch.resources();
    assert!(first.descriptors > 0 && first.shared_mappings > 0, "/proc shows too little: {first:?}");
    (0..200).for_each(visit);
    eventually(&format!("the switch holds no more than {first:?}"), || {
        let now = switch.resources();
        now.processes <= first.processes
            && now.threads <= first.threads
            && now.descriptors <= first.descriptors
            && now.shared_mappings <= first.shared_mappings
    });
    flood.stop();
}

fn stopped_rings_are_left_alone_and_resume_where_they_were(rig: &Rig, config: GuestConfig) {
    let (switch, [mut a, mut b]) = strangers(rig, [config, split()]);
    (0..300).for_each(|_| converse(&mut a, &mut b));
    a.stop().unwrap();
    // After one lap of 256, a packed ring's wrap counters are both 0.
    let position = if a.tx().ring.is_packed() { 44 << 16 | 44 } else { 300 };
    assert_eq!([a.vrings[0].base, a.vrings[1].base], [position; 2]);

    let waiting = a.say(b.mac, 60);
    let memory = |guest: &Guest| guest.regions.iter().map(|region| region.span().to_vec()).collect::<Vec<_>>();
    let before = memory(&a);
    b.say(a.mac, 60);
    b.wait_until_sent().unwrap();
    eventually("the switch sleeps", || switch.is_asleep());
    assert!(memory(&a) == before, "the switch wrote to a stopped guest");
    assert_eq!(b.try_receive().unwrap(), None);

    a.start().unwrap();
    b.expect(&waiting);
    b.reach(&mut a);
}

fn the_messages_that_qemu_repeats_change_nothing(rig: &Rig, config: GuestConfig) {
    let (_switch, [mut a, mut b]) = network(rig, [config, split()]);
    for _ in 0..20 {
        let under_way = [a.say(b.mac, 100), b.say(a.mac, 100)];
        a.send_features().unwrap();
        a.send_memory_table().unwrap();
        a.use_pairs(1).unwrap();
        for (index, vring) in (0..).zip(&a.vrings) {
            a.connection
                .tell(request::SET_VRING_CALL, &words(&[index]), &[std::os::fd::AsFd::as_fd(&vring.call)])
                .unwrap();
        }
        b.expect(&under_way[0]);
        a.expect(&under_way[1]);
    }
}

pub fn a_status_of_zero_keeps_the_positions(rig: &Rig, config: GuestConfig) {
    let (_switch, [mut a, mut b]) = strangers(rig, [GuestConfig { pairs: 2, ..config }, split()]);
    assert_eq!(a.connection.get(request::GET_STATUS).unwrap(), STATUS_RUNNING);
    let mut send_on_the_second_pair = |a: &mut Guest| {
        let sent = frame(b.mac, a.mac, 60);
        a.send_on(1, Default::default(), &sent).unwrap();
        b.expect(&sent);
    };
    (0..5).for_each(|_| send_on_the_second_pair(&mut a));
    a.stop_ring(0).unwrap();
    a.stop_ring(1).unwrap();
    a.connection.set(request::SET_STATUS, 0).unwrap();
    assert_eq!(a.connection.get(request::GET_STATUS).unwrap(), 0);
    a.stop_ring(2).unwrap();
    assert_eq!(a.stop_ring(3).unwrap() & 0x7fff, 5);
    a.start().unwrap();
    send_on_the_second_pair(&mut a);
}

pub fn a_device_reset_stops_the_rings(rig: &Rig, config: GuestConfig) {
    let (switch, [mut a, mut b]) = network(rig, [config, split()]);
    for reset in [request::RESET_DEVICE, request::RESET_OWNER] {
        a.connection.tell(reset, &[], &[]).unwrap();
        switch.wait_for_state("a", "connected");
        a.renew_rings().unwrap();
        a.start().unwrap();
        converse(&mut a, &mut b);
    }
}

/// Cloud Hypervisor does so, and then describes new rings without asking for the old positions.
fn a_guest_may_reset_by_disabling_its_rings(rig: &Rig, config: GuestConfig) {
    let (_switch, [mut a, mut b]) = network(rig, [config, split()]);
    for _ in 0..3 {
        (0..10).for_each(|_| converse(&mut a, &mut b));
        a.use_pairs(0).unwrap();
        a.renew_rings().unwrap();
        a.start().unwrap();
    }
    converse(&mut a, &mut b);
}

fn a_ring_may_be_enabled_before_the_features_are_set(rig: &Rig) {
    let (switch, [a, mut b]) = strangers(rig, [split(), split()]);
    drop(a);
    let mut a = Guest::unstarted(dial(&switch, "a"), split()).unwrap();
    let tell = |connection: &FrontEndSocket, request, body: Vec<u8>| connection.tell(request, &body, &[]).unwrap();
    (0..2).for_each(|index| tell(&a.connection, request::SET_VRING_ENABLE, halves(index, 1)));
    a.send_features().unwrap();
    a.send_memory_table().unwrap();
    // Without this bit, the driver sends no enable of its own.
    a.features &= !feature::PROTOCOL_FEATURES;
    (0..2).for_each(|index| a.start_ring(index).unwrap());
    converse(&mut a, &mut b);
}

/// Firmware with a legacy driver hands over to a kernel with a modern one, on one connection.
fn the_next_driver_may_choose_other_features(rig: &Rig) {
    let (_switch, [mut a, mut b]) = network(rig, [split(), split()]);
    let modern = a.features;
    for features in [modern & !(feature::VERSION_1 | feature::MRG_RXBUF), modern | feature::RING_PACKED, modern] {
        a.stop().unwrap();
        a.features = features;
        a.renew_rings().unwrap();
        a.start().unwrap();
        converse(&mut a, &mut b);
    }
}
