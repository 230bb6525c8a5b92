//! User-Mode Linux, which has no VMM between its driver and the switch.

use vuswitch_suite::qemu::TcpTransfer;
use vuswitch_suite::{Rig, TestCase, tests};

use crate::feature::{GUEST_TSO4, HOST_TSO4, MTU, RING_PACKED};
use crate::support::{uml, upgrade};

pub fn all() -> Vec<TestCase> {
    tests![guests_exchange_jumbo_frames_and_files_on_both_kinds_of_ring_through_an_upgrade]
}

fn guests_exchange_jumbo_frames_and_files_on_both_kinds_of_ring_through_an_upgrade(rig: &Rig) {
    let switch = rig.switch(&["packed,mtu=9000", "split,mtu=9000,disable=packed"]);
    let (packed, split) = (uml(&switch, "packed", 1), uml(&switch, "split", 2));
    assert!(packed.negotiated(0, RING_PACKED) && !split.negotiated(0, RING_PACKED));
    for guest in [&packed, &split] {
        assert!([MTU, GUEST_TSO4, HOST_TSO4].iter().all(|&bit| guest.negotiated(0, bit)));
        assert_eq!(guest.run("cd /sys/class/net/eth0; cat carrier mtu"), "1\n9000");
    }
    packed.run_until_it_succeeds(&format!("ping -c 1 -W 1 -s 8972 {}", split.nic(0).ipv4()));

    let streams =
        [(&packed, &split), (&split, &packed)].map(|(from, to)| TcpTransfer::start(from, to, &to.nic(0).ipv4()));
    upgrade(&switch);
    streams.iter().for_each(TcpTransfer::await_progress);
    streams.into_iter().for_each(TcpTransfer::finish);
    packed.assert_unharmed();
    split.assert_unharmed();
    assert_eq!(switch.log_lines(&["stopped:"]), [""; 0]);
}
