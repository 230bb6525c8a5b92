//! Guest memory on huge pages.

use std::fs::{self, File};

use vuswitch_guest_driver::protocol::{request, words};
use vuswitch_guest_driver::{DriverDescriptor, DriverRegion, DriverTx, GuestConfig, PAGE};
use vuswitch_suite::{Rig, TestCase, eventually, tests};

use crate::memory::send_from;
use crate::support::*;

pub fn tests() -> Vec<TestCase> {
    tests![huge_pages_carry_frames_from_any_offset_and_their_loss_stops_one_port]
}

const SETTING: &str = "/proc/sys/vm/nr_hugepages";
/// Two guests of two regions each, and one region to plug in.
const PAGES: i64 = 5;

/// Adds pages to the host's pool until it is dropped, if this user may.
struct HugePageReservation {
    is_added: bool,
    /// Keeps other runs of this test from changing the setting meanwhile.
    _lock: File,
}

impl HugePageReservation {
    fn new() -> Self {
        let lock = File::open(SETTING).expect("this test needs a kernel with huge pages");
        lock.lock().expect("the setting can be locked");
        let reservation = Self { is_added: change_pool(PAGES), _lock: lock };
        if let Err(error) = DriverRegion::huge(0, PAGES as usize * (2 << 20)) {
            panic!("{error}: this test needs {PAGES} free pages of 2 MiB, and reserves them itself only as root");
        }
        reservation
    }
}

impl Drop for HugePageReservation {
    fn drop(&mut self) {
        if self.is_added {
            change_pool(-PAGES);
        }
    }
}

fn change_pool(change: i64) -> bool {
    let pages: i64 = fs::read_to_string(SETTING).unwrap().trim().parse().unwrap();
    fs::write(SETTING, (pages + change).max(0).to_string()).is_ok()
}

fn huge_pages_carry_frames_from_any_offset_and_their_loss_stops_one_port(rig: &Rig) {
    let _reservation = HugePageReservation::new();
    let (switch, [mut a, mut b, mut small]) = network(
        rig,
        [GuestConfig { huge_pages: true, ..split() }, GuestConfig { huge_pages: true, ..packed() }, split()],
    );
    exchange(&mut a, &mut b, 1514, 2000);
    exchange(&mut a, &mut small, 1514, 2000);

    // QEMU's regions start and end within huge pages, around the holes of a PC's first megabyte.
    const OFFSET: usize = 0xc_0000;
    let region = DriverRegion::huge(SPARE_ADDRESS, 1).unwrap();
    let place = region.span().part(OFFSET, 3 * PAGE);
    let entry = words(&[0, place.guest_address(), place.size() as u64, place.host_address(), OFFSET as u64]);
    let before = switch.resources().shared_mappings;
    a.connection.tell(request::ADD_MEM_REG, &entry, &[region.file()]).unwrap();
    let sent = send_from(&place, &mut a, &b);
    b.expect(&sent);
    a.connection.tell(request::REM_MEM_REG, &entry, &[]).unwrap();
    eventually("the region is unmapped", || switch.resources().shared_mappings <= before);

    a.connection.tell(request::ADD_MEM_REG, &entry, &[region.file()]).unwrap();
    rustix::fs::ftruncate(region.file(), 0).unwrap();
    a.tx().ring.add(&[DriverDescriptor::of(&place.part(0, 212), 0)], DriverTx::FOREIGN);
    a.tx().ring.publish();
    switch.wait_for_port("a", "stops", |port| port.state != "up");
    b.reach(&mut small);
}
