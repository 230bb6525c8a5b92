//! Memory that makes a worker wait.

use rustix::fs::{FallocateFlags, fallocate};
use vuswitch_guest_driver::{DriverDescriptor, DriverRegion, DriverTx};
use vuswitch_suite::{Rig, TestCase, eventually, tests};

use crate::scene::ContainmentSetup;
use crate::support::*;

pub fn tests() -> Vec<TestCase> {
    tests![a_vmm_that_punches_holes_under_its_frames_is_named_and_paused]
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
