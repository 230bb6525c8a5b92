//! Memory that makes a worker wait.

use std::time::Duration;

use rustix::fs::{FallocateFlags, fallocate};
use vuswitch_guest_driver::{DriverDescriptor, DriverRegion, DriverTx};
use vuswitch_suite::{Rig, Signal, TestCase, eventually, tests};

use crate::scene::ContainmentSetup;
use crate::support::*;

pub fn tests() -> Vec<TestCase> {
    tests![
        a_vmm_that_punches_holes_under_its_frames_is_named_and_paused,
        a_switch_that_is_stopped_and_continued_blames_no_guest
    ]
}

fn a_vmm_that_punches_holes_under_its_frames_is_named_and_paused(rig: &Rig) {
    const LEN: usize = 1 << 30;
    let mut scene = ContainmentSetup::new(rig, split());
    let region = DriverRegion::new(SPARE_ADDRESS, LEN).unwrap();
    scene.hostile.plug(&region).unwrap();
    let (switch, hostile) = (&scene.switch, &mut scene.hostile);
    eventually("the port is named", || {
        fallocate(region.file(), FallocateFlags::empty(), 0, LEN as u64).unwrap();
        std::thread::scope(|scope| {
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let file = region.file();
            let punch = scope.spawn(move || fallocate(file, hole, 0, LEN as u64).unwrap());
            for page in (0..LEN / 4096).cycle().take_while(|_| !punch.is_finished()) {
                let tx = hostile.tx();
                tx.reclaim().unwrap();
                if tx.ring.free() > 0 {
                    tx.ring.add(&[DriverDescriptor::of(&region.span().part(page * 4096, 100), 0)], DriverTx::FOREIGN);
                    tx.ring.publish();
                }
                std::thread::yield_now();
            }
        });
        // A setter stalls only itself.
        rig.strategy == "s2h" || !switch.log_lines(&["port a", "kept from sending"]).is_empty()
    });
    let findings = String::from_utf8(switch.command(&["doctor"]).stdout).unwrap();
    assert_eq!(findings.contains("port a: its memory made a worker wait"), rig.strategy != "s2h", "{findings}");
    scene.finish();
}

fn a_switch_that_is_stopped_and_continued_blames_no_guest(rig: &Rig) {
    const LEN: usize = 64 << 20;
    let (switch, [mut guest, _neighbour]) = network(rig, [split(), split()]);
    let region = DriverRegion::new(SPARE_ADDRESS, LEN).unwrap();
    guest.plug(&region).unwrap();
    let mut pages = (0..LEN / 4096).cycle();
    for _ in 0..8 {
        // Each frame costs the worker a page fault.
        let tx = guest.tx();
        eventually("the switch takes the frames", || tx.reclaim().unwrap() == 0);
        for page in pages.by_ref().take(tx.ring.free().into()) {
            tx.ring.add(&[DriverDescriptor::of(&region.span().part(page * 4096, 100), 0)], DriverTx::FOREIGN);
        }
        tx.ring.publish();
        std::thread::sleep(Duration::from_micros(200));
        switch.signal(Signal::STOP);
        std::thread::sleep(Duration::from_millis(50));
        switch.signal(Signal::CONT);
    }
    eventually("doctor blames nobody", || {
        !String::from_utf8_lossy(&switch.command(&["doctor"]).stdout).contains("its memory")
    });
}
