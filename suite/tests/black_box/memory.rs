//! Guest memory: where it lies, and how it changes.

use vuswitch_guest_driver::protocol::{protocol_feature, request};
use vuswitch_guest_driver::{
    DriverBytes, DriverDescriptor, DriverHeader, DriverRegion, DriverTx, Guest, GuestConfig, PAGE,
};
use vuswitch_suite::{PATIENCE, Rig, TestCase, TestSwitch, eventually, tests};

use crate::scene::ContainmentSetup;
use crate::support::*;

pub fn tests() -> Vec<TestCase> {
    let both = over_layouts![
        memory_is_plugged_and_unplugged_by_slot,
        memory_is_plugged_and_unplugged_by_table,
        memory_changes_under_traffic_lose_nothing,
        a_buffer_may_straddle_adjacent_regions,
    ];
    let single = tests![
        all_509_slots_work_and_one_more_is_refused,
        a_region_may_start_anywhere_in_its_file,
        memory_that_is_not_shared_is_named_in_the_log,
        a_kick_as_a_ring_starts_is_no_proof_that_memory_is_not_shared,
        one_kick_from_a_machine_whose_memory_is_blank_is_proof,
    ];
    [both, single].concat()
}

fn spare(slot: u64) -> DriverRegion {
    DriverRegion::new(SPARE_ADDRESS + slot * PAGE as u64, PAGE).unwrap()
}

/// Sends a frame from `place`, and returns it.
pub fn send_from(place: &DriverBytes, guest: &mut Guest, to: &Guest) -> Vec<u8> {
    let sent = frame(to.mac, guest.mac, 200);
    place.write(0, &[&DriverHeader::default().to_bytes()[..], &sent].concat());
    guest.tx().reclaim().unwrap();
    guest.tx().ring.add(&[DriverDescriptor::of(&place.part(0, 212), 0)], DriverTx::FOREIGN);
    guest.tx().ring.publish();
    sent
}

/// Receives a frame of 200 bytes into `buffer`, on a ring with nothing else posted.
fn receive_into(buffer: DriverDescriptor, guest: &mut Guest, from: &mut Guest) -> Vec<u8> {
    guest.rx().ring.add(&[buffer], 0);
    guest.rx().ring.publish();
    let sent = from.say(guest.mac, 200);
    guest.wait_for_used(&[0], PATIENCE).unwrap();
    assert_eq!(guest.rx().ring.pop().unwrap().unwrap().len, 212);
    sent
}

fn plug_and_unplug(rig: &Rig, config: GuestConfig) {
    let (switch, [mut a, mut b]) = strangers(rig, [GuestConfig { refill: false, ..config }, split()]);
    let before = switch.resources().shared_mappings;
    // Each region takes the address of the one before, which the switch must have forgotten.
    for _ in 0..3 {
        let region = spare(0);
        a.plug(&region).unwrap();
        let sent = send_from(&region.span(), &mut a, &b);
        b.expect(&sent);
        let sent = receive_into(DriverDescriptor::of(&region.span(), DriverDescriptor::WRITE), &mut a, &mut b);
        assert_same(&region.span().part(12, 200).to_vec(), &sent);
        a.unplug(&region).unwrap();
    }
    // The first frames may map something else once, but not once a round.
    eventually("the regions are unmapped", || switch.resources().shared_mappings < before + 3);
    send_from(&spare(0).span(), &mut a, &b);
    switch.wait_for_state("a", "faulted");
}

pub fn memory_is_plugged_and_unplugged_by_slot(rig: &Rig, config: GuestConfig) {
    plug_and_unplug(rig, config);
}

fn memory_is_plugged_and_unplugged_by_table(rig: &Rig, config: GuestConfig) {
    let protocol_features = protocol_feature::ALL & !protocol_feature::CONFIGURE_MEM_SLOTS;
    plug_and_unplug(rig, GuestConfig { protocol_features, ..config });
}

fn memory_changes_under_traffic_lose_nothing(rig: &Rig, config: GuestConfig) {
    let (_switch, [mut a, mut b]) = network(rig, [config, split()]);
    let mut flows = [(a.mac, b.mac), (b.mac, a.mac)]
        .map(|(from, to)| vuswitch_guest_driver::traffic::TrafficFlow::new(from, to, 1000));
    for round in 0..60 {
        flows[0].send(a.tx(), 200).unwrap();
        flows[1].send(b.tx(), 200).unwrap();
        match round % 3 {
            0 => a.plug(&spare(0)).unwrap(),
            1 => a.send_memory_table().unwrap(),
            _ => a.unplug(&a.regions[2].clone()).unwrap(),
        }
        eventually("the frames arrive", || {
            flows[0].receive(b.rx()).unwrap();
            flows[1].receive(a.rx()).unwrap();
            flows.iter().all(|flow| flow.under_way() == 0)
        });
    }
    for flow in flows {
        assert_eq!((flow.report().frames, flow.report().corrupt), (flow.sent(), 0));
    }
}

/// A guest with two NUMA nodes or DIMMs sees one range, and may put a buffer across the seam.
fn a_buffer_may_straddle_adjacent_regions(rig: &Rig, config: GuestConfig) {
    let (_switch, [mut a, mut b]) = strangers(rig, [GuestConfig { refill: false, ..config }, split()]);
    let (low, high) = (spare(0), spare(1));
    a.plug(&high).unwrap();
    a.plug(&low).unwrap();
    let (front, back) = (low.span().part(PAGE - 20, 20), high.span().part(0, 192));
    let across = |flags| DriverDescriptor { len: 212, ..DriverDescriptor::of(&front, flags) };

    let sent = receive_into(across(DriverDescriptor::WRITE), &mut a, &mut b);
    assert_same(&[front.to_vec(), back.to_vec()].concat()[12..], &sent);

    let sent = frame(b.mac, a.mac, 200);
    front.write(0, &[&[0; 12], &sent[..8]].concat());
    back.write(0, &sent[8..]);
    a.tx().ring.add(&[across(0)], DriverTx::FOREIGN);
    a.tx().ring.publish();
    b.expect(&sent);
}

fn all_509_slots_work_and_one_more_is_refused(rig: &Rig) {
    let mut scene = ContainmentSetup::new(rig, split());
    assert_eq!(scene.hostile.connection.get(request::GET_MAX_MEM_SLOTS).unwrap(), 509);
    // Out of order, so that the switch cannot lean on the order of arrival.
    for slot in (0..507).map(|index| index * 100 % 507) {
        let region = spare(2 * slot);
        scene.hostile.plug(&region).unwrap();
        let sent = send_from(&region.span(), &mut scene.hostile, &scene.peer);
        scene.peer.expect(&sent);
        // This process need not keep so many descriptors.
        scene.hostile.regions.pop();
    }
    scene.hostile.plug(&spare(2000)).unwrap_err();
    scene.switch.wait_for_log(&["port a:", "509"]);
    scene.recover_by_reconnection();
    scene.finish();
}

fn a_region_may_start_anywhere_in_its_file(rig: &Rig) {
    for offset in [3 * PAGE as u64, 0x1240] {
        let file = DriverRegion::new(0, 4 << 20).unwrap().file().try_clone_to_owned().unwrap();
        let buffer_region = Some(DriverRegion::map(file, offset, 1 << 40, (2 << 20) + 100).unwrap());
        let (_switch, [mut a, mut b]) = network(rig, [GuestConfig { buffer_region, ..split() }, split()]);
        exchange(&mut a, &mut b, 1514, 1000);
    }
}

/// With `share=off` the guest works on private copies, so the switch sees kicks and empty rings.
fn memory_that_is_not_shared_is_named_in_the_log(rig: &Rig) {
    let switch = rig.switch(&["a", "b"]);
    let mut healthy = join(&switch, "b", split());
    let mut a = Guest::unstarted(dial(&switch, "a"), GuestConfig { refill: false, ..split() }).unwrap();
    a.regions[0].span().fill(0);
    a.start().unwrap();
    eventually("the log names the remedy", || {
        (0..2).for_each(|index| a.ring(index).kick());
        healthy.say(BROADCAST, 60);
        !switch.log_lines(&["port a:", "share=on"]).is_empty()
    });
    assert_eq!(switch.log_lines(&["port b:", "share=on"]), [""; 0]);
}

/// A guest whose rings are still empty, in 32 MiB that are filled with `byte`. Each ring is kicked once.
fn start_with_empty_rings(switch: &TestSwitch, byte: u8) -> Guest {
    let mut a = Guest::unstarted(dial(switch, "a"), GuestConfig { refill: false, ..split() }).unwrap();
    a.regions[0] = DriverRegion::new(0, 32 << 20).unwrap();
    a.renew_rings().unwrap();
    a.regions[0].span().fill(byte);
    a.regions[0].span().part(0, 64 << 10).fill(0);
    a.start().unwrap();
    a
}

fn a_kick_as_a_ring_starts_is_no_proof_that_memory_is_not_shared(rig: &Rig) {
    let switch = rig.switch(&["a", "b"]);
    let mut a = start_with_empty_rings(&switch, 1);
    for _ in 0..3 {
        eventually("the switch has seen the kick", || switch.is_asleep());
        a.stop().unwrap();
        a.start().unwrap();
    }
    eventually("the switch has seen the kick", || switch.is_asleep());
    a.tell(&mut join(&switch, "b", split()), 60);
    assert_eq!(switch.log_lines(&["share=on"]), [""; 0]);
}

/// With `EVENT_IDX`, a guest that gets no answer never kicks again.
fn one_kick_from_a_machine_whose_memory_is_blank_is_proof(rig: &Rig) {
    let switch = rig.switch(&["a"]);
    let _a = start_with_empty_rings(&switch, 0);
    switch.wait_for_log(&["port a:", "share=on"]);
}
