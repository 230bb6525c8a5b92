use std::time::Duration;

use proptest::prelude::*;

use super::*;
use crate::testing::*;
use crate::*;

const VRRP: [u8; 6] = [0, 0, 0x5e, 0, 1, 7];

/// Port 0 is an uplink. Each other port is a guest that has used `mac(port)`.
fn guests(count: usize) -> TestNet {
    let mut net = TestNet::with_ports(count + 1);
    net.set_policy(0, Policy { role: PortRole::Uplink, ..Policy::default() });
    (1..=count).for_each(|port| assert!(may_use(&mut net, port, mac(port as u32))));
    net
}

fn may_use(net: &mut TestNet, port: usize, source: [u8; 6]) -> bool {
    let before = net.dropped(port, DropReason::AddressTaken);
    let payload = net.now.0.to_le_bytes();
    let is_delivered = !net.carry(port, frame(BROADCAST, source, &[], &payload)).is_empty();
    assert_eq!(is_delivered, net.dropped(port, DropReason::AddressTaken) == before);
    is_delivered
}

fn list(net: &TestNet, port: usize, address: [u8; 6]) {
    net.set_identity(port, PortIdentity { listed: vec![MacAddr(address)], ..PortIdentity::default() });
}

#[test]
fn a_first_address_is_owned_however_long_it_is_silent_and_others_move() {
    let mut net = guests(2);
    net.now = net.now + Duration::from_secs(1000);
    assert!(!may_use(&mut net, 2, mac(1)) && !may_use(&mut net, 0, mac(1)) && may_use(&mut net, 1, mac(1)));
    let conflicts: Vec<_> = net.bridge.conflicts(net.now).iter().map(|it| (it.kind, it.port.0, it.other.0)).collect();
    assert_eq!(conflicts, [(ConflictKind::AddressTaken, 0, 1), (ConflictKind::AddressTaken, 2, 1)]);
    for port in [1, 2, 1] {
        assert!(may_use(&mut net, port, mac(9)));
        assert_eq!(net.reach(0, mac(9), mac(0)), [port]);
    }
}

#[test]
fn the_port_that_was_assigned_an_address_wins_once_it_uses_it() {
    let mut net = guests(2);
    net.set_identity(2, PortIdentity { assigned: Some(MacAddr(mac(1))), ..PortIdentity::default() });
    assert!(may_use(&mut net, 1, mac(1)) && may_use(&mut net, 2, mac(1)) && !may_use(&mut net, 1, mac(1)));
    assert_eq!(net.reach(0, mac(1), mac(0)), [2]);
}

#[test]
fn a_listed_address_is_taken_back_in_every_vlan_and_shared_with_ports_that_list_it() {
    let mut net = guests(3);
    let tagged = |to, from| frame(to, from, &[0x8100, 5], &[0; 46]);
    net.carry(2, tagged(BROADCAST, mac(9)));
    list(&net, 1, mac(9));
    assert_eq!(net.carry(2, tagged(BROADCAST, mac(9))), []);
    assert_eq!(net.carry(0, tagged(mac(9), mac(0))).len(), 3);
    list(&net, 3, mac(9));
    assert!(may_use(&mut net, 3, mac(9)) && may_use(&mut net, 1, mac(9)) && !may_use(&mut net, 2, mac(9)));
}

#[test]
fn ports_of_one_tenant_or_one_guest_share_addresses() {
    let mut net = guests(4);
    let tenant = PortIdentity { tenant: Some("t".into()), ..PortIdentity::default() };
    [1, 2].into_iter().for_each(|port| net.set_identity(port, tenant.clone()));
    [(1, 7), (3, 7), (4, 8)].into_iter().for_each(|(port, id)| net.ports[port].queues.identify_guest(Some([id; 3])));
    assert_eq!([2, 3, 4].map(|port| may_use(&mut net, port, mac(1))), [true, true, false]);
}

#[test]
fn a_guest_gets_its_address_back_after_a_reboot_and_may_come_back_with_another() {
    let mut net = guests(2);
    net.stop(1);
    net.restart(2);
    assert!(may_use(&mut net, 2, mac(1)));
    net.restart(1);
    assert!(!may_use(&mut net, 2, mac(1)) && may_use(&mut net, 1, mac(1)));
    net.restart(1);
    assert!(may_use(&mut net, 1, mac(5)) && !may_use(&mut net, 2, mac(5)) && may_use(&mut net, 0, mac(1)));
    // It was only paused, and a nested guest spoke first.
    assert!(may_use(&mut net, 1, mac(1)) && !may_use(&mut net, 2, mac(1)) && may_use(&mut net, 0, mac(5)));
}

#[test]
fn an_address_migrates_to_a_new_guest_and_to_another_host() {
    let mut net = guests(3);
    net.reconnect(3);
    assert!(!may_use(&mut net, 3, mac(1)));
    net.stop(1);
    assert!(may_use(&mut net, 3, mac(1)));
    net.reconnect(2);
    assert!(may_use(&mut net, 2, mac(1)) && !may_use(&mut net, 3, mac(1)));
    net.restart(1);
    assert!(!may_use(&mut net, 1, mac(1)));
    net.stop(2);
    assert!(may_use(&mut net, 0, mac(1)));
}

#[test]
fn a_new_guest_cannot_shut_out_a_router_but_one_that_migrated_in_owns_its_address() {
    for is_router in [true, false] {
        let mut net = guests(2);
        net.reconnect(2);
        assert!(may_use(&mut net, 0, mac(9)) && may_use(&mut net, 2, mac(9)) && !may_use(&mut net, 1, mac(9)));
        net.now = net.now + Duration::from_secs(if is_router { 10 } else { 1000 });
        assert_eq!(may_use(&mut net, 0, mac(9)), is_router);
    }
}

#[test]
fn no_trick_wins_an_address_from_the_port_that_was_using_it() {
    let tricks: [fn(&mut TestNet); 4] = [
        |net| drop(net.carry(2, frame(BROADCAST, mac(9), &[0x8100, 999], &[0; 46]))),
        |net| (net.reach(2, BROADCAST, mac(9)), net.restart(2)).1,
        |net| (net.reach(3, BROADCAST, mac(9)), net.reconnect(3)).1,
        |net| (100..30_000).chain([9]).for_each(|number| drop(net.reach(3, mac(number), mac(number)))),
    ];
    for (user, trick) in [0, 1].into_iter().flat_map(|user| tricks.map(|trick| (user, trick))) {
        let mut net = guests(3);
        net.reconnect(2);
        assert!(may_use(&mut net, user, mac(9)));
        trick(&mut net);
        assert!(may_use(&mut net, 2, mac(9)) && may_use(&mut net, user, mac(9)));
        assert_eq!(net.reach(3, mac(9), mac(3)), [user]);
    }
}

#[test]
fn a_guest_that_comes_back_beats_one_that_waited_for_it_to_leave() {
    for leave in [TestNet::stop, TestNet::reconnect] {
        let mut net = guests(2);
        net.reconnect(2);
        leave(&mut net, 1);
        assert!(may_use(&mut net, 2, mac(1)));
        net.restart(1);
        assert!(may_use(&mut net, 1, mac(1)) && !may_use(&mut net, 2, mac(1)));
    }
}

#[test]
fn a_silent_guest_gets_the_frames_for_the_address_that_it_was_assigned() {
    let mut net = guests(2);
    net.set_identity(1, PortIdentity { assigned: Some(MacAddr(mac(9))), ..PortIdentity::default() });
    net.stop(1);
    assert!(may_use(&mut net, 2, mac(9)));
    net.reconnect(1);
    assert!(may_use(&mut net, 2, mac(9)) && net.reach(0, mac(9), mac(0)).contains(&1));
}

#[test]
fn an_uplinks_echo_moves_no_address_and_ends_no_claim() {
    let mut net = guests(2);
    net.reconnect(1);
    assert!(may_use(&mut net, 0, mac(8)));
    for source in [mac(8), mac(9)] {
        net.reach(1, BROADCAST, source);
        assert_eq!((net.reach(0, BROADCAST, source), net.reach(2, source, mac(2))), (vec![], vec![1]));
    }
    assert_eq!(net.bridge.conflicts(net.now), []);
    assert!(!may_use(&mut net, 2, mac(8)));
}

#[test]
fn the_port_that_came_to_an_address_later_is_blamed_however_it_covers_its_tracks() {
    let mut net = guests(3);
    [1, 2, 3].into_iter().for_each(|port| assert!(may_use(&mut net, port, mac(9))));
    net.now = net.now + Duration::from_secs(3);
    for port in [2, 3].repeat(20) {
        net.reach(port, mac(1), mac(9));
    }
    let blamed: Vec<_> = net.bridge.conflicts(net.now).iter().map(|it| it.port.0).collect();
    assert_eq!((blamed, net.reach(2, BROADCAST, mac(2))), (vec![3], vec![0, 1]));
    let withheld = net.ports[3].port.report().egress.drops.get(DropReason::Loop);
    assert!(withheld > 0 && net.dropped(3, DropReason::Loop) > withheld);
}

#[test]
fn routers_that_announce_themselves_alike_are_no_loop() {
    let mut net = guests(3);
    for port in [1, 2, 3, 2] {
        assert_eq!(net.reach(port, BROADCAST, VRRP).len(), 3);
    }
    assert_eq!(net.bridge.conflicts(net.now), []);
}

#[test]
fn a_virtual_router_that_speaks_first_still_fails_over_and_that_is_no_loop() {
    let mut net = guests(2);
    net.restart(1);
    for port in [1, 2].repeat(20) {
        net.now = net.now + Duration::from_millis(300);
        assert_eq!(net.reach(port, BROADCAST, VRRP).len(), 2);
    }
    assert_eq!(net.bridge.conflicts(net.now), []);
}

#[test]
fn a_stream_port_owns_its_address_until_it_shows_a_second() {
    let mut net = guests(2);
    net.set_policy(1, Policy { role: PortRole::Program, ..Policy::default() });
    assert!(!may_use(&mut net, 2, mac(1)) && may_use(&mut net, 1, mac(9)) && may_use(&mut net, 2, mac(1)));
}

/// Has a guest bridge ports 1 and 2 for this many rounds, and returns how many frames port 3 got.
fn bridge_for(net: &mut TestNet, rounds: usize) -> usize {
    for _ in 0..rounds {
        net.settle();
        [(1, 2), (2, 1)].into_iter().for_each(|(from, to)| net.queue(to, net.ports[from].rx.drain()));
    }
    net.ports[3].rx.drain().len()
}

#[test]
fn a_frame_that_circles_slowly_is_stopped_when_it_speeds_up() {
    let mut net = guests(3);
    [1, 2].into_iter().for_each(|port| net.queue(port, [frame(BROADCAST, mac(1), &[], b"who has")]));
    for _ in 0..50 {
        net.now = net.now + Duration::from_millis(200);
        assert!(bridge_for(&mut net, 1) > 0);
    }
    bridge_for(&mut net, 300);
    assert_eq!(bridge_for(&mut net, 10), 0);
}

#[test]
fn a_loop_dies_whoever_sent_the_first_frame() {
    for is_one_guest in [false, true] {
        for (ports, source) in
            [(&[4][..], mac(4)), (&[4], mac(9)), (&[0], mac(9)), (&[1, 2], mac(1)), (&[2, 1], mac(1))]
        {
            let mut net = guests(4);
            [1, 2].into_iter().for_each(|it| net.ports[it].queues.identify_guest(is_one_guest.then_some([1; 3])));
            for &port in ports {
                net.queue(port, [frame(BROADCAST, source, &[], b"who has")]);
                net.settle();
            }
            bridge_for(&mut net, 300);
            assert_eq!(bridge_for(&mut net, 10), 0, "{is_one_guest} {ports:?}");
            let conflicts = net.bridge.conflicts(net.now);
            let mut loops = conflicts.iter().filter(|it| it.kind == ConflictKind::Loop).peekable();
            assert!(loops.peek().is_some() && loops.all(|it| it.port.0 + it.other.0 == 3), "{conflicts:?}");
            assert!(ports.len() > 1 || net.reach(3, source, mac(3)).contains(&ports[0]));
        }
    }
}

#[test]
fn neither_a_loop_nor_a_restarted_driver_wins_a_neighbours_second_address() {
    let mut net = guests(4);
    [1, 2].into_iter().for_each(|port| net.reconnect(port));
    net.queue(4, [frame(BROADCAST, mac(9), &[], b"who has")]);
    bridge_for(&mut net, 10);
    assert!(may_use(&mut net, 4, mac(9)));
    net.restart(3);
    assert!(may_use(&mut net, 3, mac(9)) && may_use(&mut net, 4, mac(9)));
}

#[test]
fn a_port_that_makes_an_address_flap_is_blocked_for_a_growing_time_and_its_victim_is_not() {
    let mut net = guests(3);
    for seconds in [1, 2, 4] {
        for port in [1, 2].repeat(20) {
            net.reach(port, mac(3), mac(9));
        }
        net.now = net.now + Duration::from_millis(seconds * 1000 - 100);
        assert_eq!((net.reach(2, BROADCAST, mac(2)), net.reach(1, BROADCAST, mac(1))), (vec![], vec![0, 3]));
        assert_eq!((net.reach(3, mac(9), mac(3)).contains(&1), net.reach(2, mac(3), mac(2))), (true, vec![3]));
        net.now = net.now + Duration::from_millis(200);
        assert_eq!(net.reach(2, BROADCAST, mac(2)), [0, 1, 3]);
    }
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn nothing_that_others_do_takes_an_owners_traffic_or_blocks_it(
        steps in prop::collection::vec((prop::sample::select(&[0, 3, 4][..]), 0..8u32, 0..3000u64), 1..200),
    ) {
        let mut net = guests(4);
        for (port, deed, pause) in steps {
            net.now = net.now + Duration::from_micros(pause);
            match deed {
                6 => net.restart(port),
                7 => net.reconnect(port),
                source => drop(net.reach(port, BROADCAST, mac(source))),
            }
            prop_assert_eq!(net.reach(2, mac(1), mac(2)), [1]);
            prop_assert!(net.reach(1, BROADCAST, mac(1)).contains(&2));
        }
    }
}
