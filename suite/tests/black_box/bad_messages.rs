//! Messages that break the protocol. Each ends its own connection, with a line in the log.

use std::io;
use std::os::fd::BorrowedFd;

use vuswitch_guest_driver::protocol::message_flag::VERSION;
use vuswitch_guest_driver::protocol::request::*;
use vuswitch_guest_driver::protocol::{halves, message, words};
use vuswitch_guest_driver::{DriverRegion, Guest, PAGE};
use vuswitch_suite::{Rig, TestCase, eventually, tests};

use crate::scene::ContainmentSetup;
use crate::support::*;

pub fn tests() -> Vec<TestCase> {
    let fatal = cases![ends_the_connection:
        an_unknown_request,
        an_unknown_version,
        a_body_of_four_gigabytes,
        a_body_that_is_too_short,
        features_that_were_not_offered,
        a_ring_beyond_the_limit,
        a_ring_of_no_size,
        a_ring_that_is_too_large,
        a_split_ring_whose_size_is_no_power_of_two,
        a_ring_outside_memory,
        a_ring_that_runs_past_the_end_of_memory,
        a_misaligned_ring,
        a_memory_table_without_its_files,
        a_region_longer_than_its_file,
        a_region_that_wraps_around,
        regions_that_overlap,
        a_region_that_is_a_socket,
        a_log_longer_than_its_file,
    ];
    let other = tests![
        half_a_message_holds_up_nobody,
        a_message_may_arrive_a_byte_at_a_time,
        descriptors_that_nobody_asked_for_are_closed,
        random_messages_harm_nobody,
    ];
    [fatal, other].concat()
}

fn ends_the_connection(rig: &Rig, misbehave: fn(&mut Guest) -> io::Result<()>) {
    let mut scene = ContainmentSetup::new(rig, split());
    scene.hostile.stop().unwrap();
    let lines = || scene.switch.log_lines(&["port a:"]).len();
    let before = lines();
    // Sending fails if the switch has hung up already.
    let _ = misbehave(&mut scene.hostile);
    // A bad ring may show only once it starts, and then it may stop the port instead.
    let port = scene.switch.wait_for_port("a", "ends or stops", |port| ["waiting", "faulted"].contains(&&*port.state));
    if port.state == "waiting" {
        scene.hostile.connection.wait_for_close().unwrap();
    }
    eventually("the cause is logged", || lines() > before);
    scene.recover_by_reconnection();
    scene.finish();
}

fn send(guest: &Guest, request: u32, body: &[u8], files: &[BorrowedFd]) -> io::Result<()> {
    guest.connection.send_raw(&message(request, VERSION, body), files)
}

fn an_unknown_request(guest: &mut Guest) -> io::Result<()> {
    send(guest, 9999, &[], &[])
}

fn an_unknown_version(guest: &mut Guest) -> io::Result<()> {
    guest.connection.send_raw(&message(GET_FEATURES, 2, &[]), &[])
}

fn a_body_of_four_gigabytes(guest: &mut Guest) -> io::Result<()> {
    guest.connection.send_raw(&[halves(SET_MEM_TABLE, VERSION), vec![0xff; 4]].concat(), &[])
}

fn a_body_that_is_too_short(guest: &mut Guest) -> io::Result<()> {
    send(guest, SET_VRING_ENABLE, &[0; 3], &[])
}

fn features_that_were_not_offered(guest: &mut Guest) -> io::Result<()> {
    send(guest, SET_FEATURES, &words(&[u64::MAX]), &[])
}

fn a_ring_beyond_the_limit(guest: &mut Guest) -> io::Result<()> {
    send(guest, SET_VRING_NUM, &halves(200, 256), &[])
}

fn ring_of_size(guest: &mut Guest, size: u32) -> io::Result<()> {
    send(guest, SET_VRING_NUM, &halves(1, size), &[])?;
    guest.launch_ring(1)
}

fn a_ring_of_no_size(guest: &mut Guest) -> io::Result<()> {
    ring_of_size(guest, 0)
}

fn a_ring_that_is_too_large(guest: &mut Guest) -> io::Result<()> {
    ring_of_size(guest, 0x10100)
}

fn a_split_ring_whose_size_is_no_power_of_two(guest: &mut Guest) -> io::Result<()> {
    ring_of_size(guest, 100)
}

/// Starts the transmit ring with its used ring at `offset` from the end of the frame buffers.
fn used_ring_at(guest: &mut Guest, offset: i64) -> io::Result<()> {
    let [_, len, start, _] = guest.regions[1].table_entry();
    let ring = &guest.pairs[0].tx.ring;
    let used = (start + len).wrapping_add_signed(offset);
    let areas = words(&[ring.descriptor_area().host_address(), used, ring.driver_area().host_address(), 0]);
    send(guest, SET_VRING_ADDR, &[halves(1, 0), areas].concat(), &[])?;
    guest.launch_ring(1)
}

fn a_ring_outside_memory(guest: &mut Guest) -> io::Result<()> {
    used_ring_at(guest, 1 << 50)
}

fn a_ring_that_runs_past_the_end_of_memory(guest: &mut Guest) -> io::Result<()> {
    used_ring_at(guest, -2048)
}

fn a_misaligned_ring(guest: &mut Guest) -> io::Result<()> {
    used_ring_at(guest, -8191)
}

fn a_memory_table_without_its_files(guest: &mut Guest) -> io::Result<()> {
    send(guest, SET_MEM_TABLE, &[halves(1, 0), words(&guest.regions[0].table_entry())].concat(), &[])
}

/// Adds a region whose file holds one page.
fn add_region(guest: &Guest, address: u64, len: u64) -> io::Result<()> {
    send(guest, ADD_MEM_REG, &words(&[0, address, len, 1 << 20, 0]), &[DriverRegion::new(0, PAGE)?.file()])
}

fn a_region_longer_than_its_file(guest: &mut Guest) -> io::Result<()> {
    add_region(guest, SPARE_ADDRESS, 1 << 20)
}

fn a_region_that_wraps_around(guest: &mut Guest) -> io::Result<()> {
    add_region(guest, u64::MAX - 100, 4096)
}

fn regions_that_overlap(guest: &mut Guest) -> io::Result<()> {
    add_region(guest, guest.memory_end() - 4096, 4096)
}

fn a_region_that_is_a_socket(guest: &mut Guest) -> io::Result<()> {
    let (socket, _other_end) = std::os::unix::net::UnixStream::pair()?;
    send(guest, ADD_MEM_REG, &words(&[0, SPARE_ADDRESS, 4096, 1 << 20, 0]), &[std::os::fd::AsFd::as_fd(&socket)])
}

fn a_log_longer_than_its_file(guest: &mut Guest) -> io::Result<()> {
    send(guest, SET_LOG_BASE, &words(&[1 << 20, 0]), &[DriverRegion::new(0, PAGE)?.file()])
}

fn half_a_message_holds_up_nobody(rig: &Rig) {
    let mut scene = ContainmentSetup::new(rig, split());
    for len in [5, 12, 15] {
        scene.hostile.connection.send_raw(&message(SET_FEATURES, VERSION, &[0; 8])[..len], &[]).unwrap();
        scene.expect_progress();
        scene.peer.reset().unwrap();
        scene.recover_by_reconnection();
    }
    scene.finish();
}

fn a_message_may_arrive_a_byte_at_a_time(rig: &Rig) {
    let (switch, [mut a, mut b]) = network(rig, [split(), split()]);
    let region = DriverRegion::new(SPARE_ADDRESS, PAGE).unwrap();
    let bytes = message(ADD_MEM_REG, VERSION, &[words(&[0]), words(&region.table_entry())].concat());
    for (index, byte) in bytes.chunks(1).enumerate() {
        a.connection.send_raw(byte, (index == 0).then(|| region.file()).as_slice()).unwrap();
        eventually("the switch waits for the rest", || switch.is_asleep());
    }
    a.unplug(&region).unwrap();
    converse(&mut a, &mut b);
}

fn descriptors_that_nobody_asked_for_are_closed(rig: &Rig) {
    let mut scene = ContainmentSetup::new(rig, split());
    let before = scene.switch.resources().descriptors;
    let region = DriverRegion::new(0, PAGE).unwrap();
    for request in [GET_FEATURES, SET_VRING_ENABLE, SET_VRING_CALL, SET_STATUS] {
        for count in [3, 200] {
            let body = if request == GET_FEATURES { vec![] } else { halves(1, 1) };
            let _ = send(&scene.hostile, request, &body, &vec![region.file(); count]);
            let _ = scene.hostile.connection.sync();
            scene.recover_by_reconnection();
        }
    }
    eventually("the descriptors are closed", || scene.switch.resources().descriptors <= before);
    scene.finish();
}

fn random_messages_harm_nobody(rig: &Rig) {
    let mut scene = ContainmentSetup::new(rig, split());
    let mut random = SplitMix(4);
    let file = DriverRegion::new(0, PAGE).unwrap();
    for _ in 0..200 {
        for _ in 0..3 {
            let mut field = || [0, 1, 256, 1 << 32, 256 << 32, u64::MAX, random.word()][random.below(7) as usize];
            let body = words(&[field(), field(), field(), field(), field()]);
            let len = [0, 8, 8, 8, 16, 40][random.below(6) as usize];
            let files = vec![file.file(); random.below(3) as usize / 2];
            let _ = send(&scene.hostile, random.below(44) as u32, &body[..len], &files);
        }
        let _ = scene.hostile.connection.stream().shutdown(std::net::Shutdown::Write);
        scene.hostile.connection.wait_for_close().unwrap();
        scene.hostile = Guest::connect(scene.switch.socket("a"), split()).unwrap();
    }
    scene.recover_by_reset();
    scene.finish();
}
