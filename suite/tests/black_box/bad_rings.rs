//! Descriptors and indices that break the rules. Each stops its own port, until a reset or a reconnection.

use vuswitch_guest_driver::feature::INDIRECT_DESC;
use vuswitch_guest_driver::{DriverBytes, DriverDescriptor, DriverTx, Guest, GuestConfig};
use vuswitch_suite::{Rig, TestCase};

use crate::scene::ContainmentSetup;
use crate::support::*;

pub fn tests() -> Vec<TestCase> {
    let both = over_layouts![stops_either_ring:
        an_address_outside_memory,
        a_buffer_that_runs_past_the_end_of_memory,
        an_address_that_wraps_around,
        a_buffer_for_the_wrong_direction,
        a_chain_that_never_ends,
        an_indirect_table_outside_memory,
        an_indirect_table_that_is_empty,
        an_indirect_table_of_a_ragged_length,
        an_indirect_table_that_points_outside_memory,
    ];
    let split_only = cases![stops_either_split_ring:
        an_index_that_runs_ahead,
        a_head_beyond_the_table,
        a_link_beyond_the_table,
        a_loop_of_empty_descriptors,
        a_loop_in_an_indirect_table,
        a_link_beyond_an_indirect_table,
        an_indirect_table_within_another,
    ];
    [both, split_only].concat()
}

/// One empty ring of the hostile guest.
struct HostileRing<'a> {
    guest: &'a mut Guest,
    index: usize,
}

impl HostileRing<'_> {
    /// A descriptor with nothing wrong. It is too short for a whole frame, so its link is followed.
    fn sound(&self) -> DriverDescriptor {
        let direction = if self.index == 0 { DriverDescriptor::WRITE } else { 0 };
        DriverDescriptor::of(&self.guest.regions[1].span().part(0, 16), direction)
    }

    fn table(&self) -> DriverBytes {
        self.guest.regions[1].span().part(4096, 2 * DriverDescriptor::SIZE)
    }

    fn offer(&mut self, chain: &[DriverDescriptor]) {
        self.guest.ring(self.index).add(chain, DriverTx::FOREIGN);
        self.guest.ring(self.index).publish();
    }

    fn offer_table(&mut self) {
        self.offer(&[DriverDescriptor::of(&self.table(), DriverDescriptor::INDIRECT)]);
    }

    /// Writes a split ring's first descriptor, first entry and index.
    fn forge(&mut self, descriptor: DriverDescriptor, next: u16, head: u16, index: u16) {
        let ring = self.guest.ring(self.index);
        descriptor.write_split(ring.descriptor_area(), 0, next);
        ring.driver_area().store16(4, head);
        std::sync::atomic::fence(std::sync::atomic::Ordering::Release);
        ring.driver_area().store16(2, index);
        ring.kick();
    }
}

fn linked(descriptor: DriverDescriptor) -> DriverDescriptor {
    DriverDescriptor { flags: descriptor.flags | DriverDescriptor::NEXT, ..descriptor }
}

fn stops_either_split_ring(rig: &Rig, misbehave: fn(&mut HostileRing)) {
    stops_either_ring(rig, split(), misbehave);
}

fn stops_either_ring(rig: &Rig, config: GuestConfig, misbehave: fn(&mut HostileRing)) {
    let mut scene = ContainmentSetup::new(rig, config.with(INDIRECT_DESC));
    for (faults, index) in [(1, 1), (2, 0)] {
        scene.hostile.config.refill = false;
        scene.hostile.reset().unwrap();
        scene.hostile.config.refill = true;
        misbehave(&mut HostileRing { guest: &mut scene.hostile, index });
        if index == 0 {
            scene.peer.say(scene.hostile.mac, 100);
        }
        let cause = scene.expect_fault();
        scene.switch.wait_for_log(&["port a: stopped:", &cause]);
        // The port stays stopped, and says so once, however often it is prodded.
        for _ in 0..10 {
            scene.hostile.ring(index).kick();
            scene.peer.say(scene.hostile.mac, 100);
        }
        scene.peer.wait_until_sent().unwrap();
        assert_eq!(scene.switch.port("a").state, "faulted");
        assert_eq!(scene.switch.log_lines(&["stopped:"]).len(), faults);
        if index == 1 { scene.recover_by_reset() } else { scene.recover_by_reconnection() }
    }
    scene.finish();
}

fn an_address_outside_memory(ring: &mut HostileRing) {
    ring.offer(&[DriverDescriptor { address: SPARE_ADDRESS, len: 200, ..ring.sound() }]);
}

fn a_buffer_that_runs_past_the_end_of_memory(ring: &mut HostileRing) {
    ring.offer(&[DriverDescriptor { address: ring.guest.memory_end() - 100, len: 101, ..ring.sound() }]);
}

fn an_address_that_wraps_around(ring: &mut HostileRing) {
    ring.offer(&[DriverDescriptor { address: u64::MAX - 50, len: 200, ..ring.sound() }]);
}

fn a_buffer_for_the_wrong_direction(ring: &mut HostileRing) {
    ring.offer(&[DriverDescriptor { len: 200, flags: ring.sound().flags ^ DriverDescriptor::WRITE, ..ring.sound() }]);
}

/// The last descriptor of the ring links to the first.
fn a_chain_that_never_ends(ring: &mut HostileRing) {
    ring.offer(&[linked(ring.sound()); 256]);
}

fn an_indirect_table_outside_memory(ring: &mut HostileRing) {
    ring.offer(&[DriverDescriptor { address: SPARE_ADDRESS, len: 32, flags: DriverDescriptor::INDIRECT }]);
}

fn an_indirect_table_that_is_empty(ring: &mut HostileRing) {
    ring.offer(&[DriverDescriptor::of(&ring.table().part(0, 0), DriverDescriptor::INDIRECT)]);
}

fn table_of(ring: &mut HostileRing, descriptor: DriverDescriptor) -> DriverDescriptor {
    let table = ring.table();
    ring.guest.ring(ring.index).write_table(&table, 0, &[descriptor])
}

fn an_indirect_table_of_a_ragged_length(ring: &mut HostileRing) {
    let table = table_of(ring, DriverDescriptor { len: 200, ..ring.sound() });
    ring.offer(&[DriverDescriptor { len: 17, ..table }]);
}

fn an_indirect_table_that_points_outside_memory(ring: &mut HostileRing) {
    let table = table_of(ring, DriverDescriptor { address: SPARE_ADDRESS, len: 200, ..ring.sound() });
    ring.offer(&[table]);
}

fn an_index_that_runs_ahead(ring: &mut HostileRing) {
    ring.forge(DriverDescriptor { len: 200, ..ring.sound() }, 0, 0, 257);
}

fn a_head_beyond_the_table(ring: &mut HostileRing) {
    ring.forge(ring.sound(), 0, 256, 1);
}

fn a_link_beyond_the_table(ring: &mut HostileRing) {
    ring.forge(linked(ring.sound()), 256, 0, 1);
}

fn a_loop_of_empty_descriptors(ring: &mut HostileRing) {
    ring.forge(linked(DriverDescriptor { len: 0, ..ring.sound() }), 0, 0, 1);
}

fn a_loop_in_an_indirect_table(ring: &mut HostileRing) {
    linked(ring.sound()).write_split(&ring.table(), 0, 1);
    linked(ring.sound()).write_split(&ring.table(), 1, 0);
    ring.offer_table();
}

fn a_link_beyond_an_indirect_table(ring: &mut HostileRing) {
    linked(ring.sound()).write_split(&ring.table(), 0, 2);
    ring.offer_table();
}

fn an_indirect_table_within_another(ring: &mut HostileRing) {
    DriverDescriptor::of(&ring.table(), DriverDescriptor::INDIRECT).write_split(&ring.table(), 0, 0);
    ring.offer_table();
}
