use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use proptest::prelude::*;

use super::*;
use crate::policy::NetworkRegistry;
use crate::testing::*;
use crate::*;

const NOWHERE: [usize; 0] = [];
const TAG: u16 = 0x8100;

#[test]
fn an_address_is_forgotten_after_300_silent_seconds_and_not_before() {
    let mut net = TestNet::with_ports(3);
    net.reach(1, BROADCAST, mac(1));
    net.now = net.now + Duration::from_secs(298);
    assert_eq!(net.reach(0, mac(1), mac(0)), [1]);
    net.now = net.now + Duration::from_secs(3);
    assert_eq!(net.reach(0, mac(1), mac(0)), [1, 2]);
    assert_eq!(net.bridge.learned(net.now).iter().map(|it| it.mac.0).collect::<Vec<_>>(), [mac(0)]);
}

#[test]
fn a_port_that_invents_addresses_evicts_only_its_own() {
    let mut net = TestNet::with_quota(3, 100);
    (0..100).for_each(|number| drop(net.reach(1, BROADCAST, mac(number))));
    net.queue(0, (1000..50_000).map(|number| frame(mac(0), mac(number), &[], &[])));
    net.settle();
    let learned = net.bridge.learned(net.now);
    assert_eq!([0, 1].map(|port| learned.iter().filter(|it| it.port == PortId(port)).count()), [100, 100]);
    assert!(learned.iter().any(|it| it.mac.0 == mac(49_999)));
}

#[test]
fn each_switch_hashes_differently() {
    let order = || {
        let mut net = TestNet::with_ports(1);
        (0..50).for_each(|number| drop(net.reach(0, BROADCAST, mac(number))));
        net.bridge.learned(net.now).iter().map(|it| it.mac).collect::<Vec<_>>()
    };
    assert_ne!(order(), order());
}

#[test]
fn readers_never_see_another_addresss_port_while_the_table_is_rebuilt() {
    let mut table = table::TableWriter::new(500);
    let current = table.published.clone();
    let key = |number: u64| current.load().prepare(number << 8 | 2, 0, 0);
    let owner = |number: u64| PortId(number as u16 % 7 + 1);
    table.learn(key(0), PortId(0), 0);
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| (1..200_000).for_each(|it| table.learn(key(it), owner(it), 0)));
        while !writer.is_finished() {
            let port = |number| current.load().find(key(number)).and_then(|slot| slot.port(0));
            assert_eq!(port(0), Some(PortId(0)));
            assert!((1..200_000).step_by(97).all(|it| port(it).is_none_or(|port| port == owner(it))));
        }
    });
}

#[test]
fn readers_keep_their_addresses_alive_through_rebuilds_and_undo_no_move() {
    const TALKER: u64 = 1;
    const SILENT: u64 = 2;
    const MOVER: u64 = 3;
    const HOMES: [PortId; 2] = [PortId(1), PortId(2)];
    let mut table = table::TableWriter::new(500);
    let current = table.published.clone();
    let key = |number: u64| current.load().prepare(number << 8 | 2, 0, 0);
    table.learn(key(TALKER), HOMES[0], 0);
    table.learn(key(SILENT), HOMES[0], 0);
    let clock = AtomicU32::new(0);
    let passes = [AtomicU32::new(0), AtomicU32::new(0)];

    std::thread::scope(|scope| {
        // The readers end when this is dropped, even by a failure.
        let writing = Arc::new(());
        let readers = [0, 1].map(|reader| {
            let writing = Arc::downgrade(&writing);
            let refresh = |number, port, now| current.load().find(key(number)).is_some_and(|it| it.refresh(port, now));
            let (clock, passes) = (&clock, &passes);
            scope.spawn(move || {
                while writing.strong_count() > 0 {
                    let now = clock.load(SeqCst);
                    assert!(refresh(TALKER, HOMES[0], now), "the address was lost at {now} s");
                    refresh(MOVER, HOMES[reader], now);
                    passes[reader].fetch_add(1, SeqCst);
                }
            })
        });
        let mut invented = 100..;
        for now in (0..4 * AGEING_SECONDS).step_by(AGEING_SECONDS as usize / 3) {
            clock.store(now, SeqCst);
            let before = table.table.clone();
            while Arc::ptr_eq(&before, &table.table) {
                table.learn(key(invented.next().unwrap()), PortId(0), now);
                for home in HOMES {
                    table.learn(key(MOVER), home, now);
                    assert_eq!(table.place_of(key(MOVER), now), Some(home));
                }
            }
            // A refresh of the old table is lost with it, so wait for a whole pass over the new one.
            let begun = passes[0].load(SeqCst);
            while passes[0].load(SeqCst) < begun + 2 && !readers[0].is_finished() {
                std::thread::yield_now();
            }
        }
    });
    let now = clock.into_inner();
    assert_eq!([TALKER, SILENT].map(|number| table.place_of(key(number), now)), [Some(HOMES[0]), None]);
}

#[test]
fn addresses_that_revive_while_the_table_is_rebuilt_do_not_overfill_it() {
    const LATER: u32 = 2 * AGEING_SECONDS;
    for _ in 0..20 {
        let mut table = table::TableWriter::new(1 << 20);
        let key = |table: &table::TableWriter, number: u64| table.table.prepare(number << 8 | 2, 0, 0);
        (0..16_384).for_each(|number| table.learn(key(&table, number), PortId(0), 0));
        let (old, keys) = (table.table.clone(), (0..16_384).map(|number| key(&table, number)).collect::<Vec<_>>());
        let start = std::sync::Barrier::new(2);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                start.wait();
                keys.iter().for_each(|&key| _ = old.find(key).unwrap().refresh(PortId(0), LATER));
            });
            start.wait();
            table.learn(key(&table, 1 << 20), PortId(1), LATER);
        });
        assert!(!Arc::ptr_eq(&old, &table.table) && table.table.find(key(&table, 1 << 21)).is_none());
    }
}

fn every_vlan() -> Policy {
    Policy { vlans: Vlans::All { untagged: 0 }, ..Policy::default() }
}

#[test]
fn a_port_without_vlans_is_in_none_that_its_network_names() {
    let elsewhere = Policy { network: NetworkRegistry::default().get("lab"), ..vlans(Some(20), &[]) };
    let mut net = TestNet::with_policies(&[vlans(Some(10), &[]), Policy::default(), every_vlan(), elsewhere]);
    let reach = |net: &mut TestNet, from: usize, tags: &[u16]| -> Vec<_> {
        net.carry(from, frame(BROADCAST, mac(from as u32), tags, &[0; 60])).into_iter().map(|it| it.0).collect()
    };
    assert_eq!((reach(&mut net, 0, &[]), reach(&mut net, 2, &[TAG, 10])), (vec![2], vec![0]));
    for tags in [&[TAG, 10][..], &[TAG, 0, TAG, 10], &[0x88a8, 0, TAG, 10], &[0x88a8, 10], &[TAG, 0].repeat(14)] {
        assert_eq!(reach(&mut net, 1, tags), NOWHERE, "{tags:x?}");
    }
    for tags in [&[TAG, 20][..], &[TAG, 20, TAG, 10], &[0x88a8, 20], &[TAG, 0xe000]] {
        assert_eq!(reach(&mut net, 1, tags), [2], "{tags:x?}");
    }
    net.switch.reserve_vlans(vec![(Network::default(), VlanSet::from_iter([10..=10, 20..=20]))]);
    net.set_policy(0, Policy::default());
    assert_eq!(reach(&mut net, 1, &[TAG, 10]), NOWHERE);
    assert!(net.bridge.learned(net.now).iter().all(|it| (it.port, it.vlan) != (PortId(1), 20)));
    net.switch.reserve_vlans(Vec::new());
    assert_eq!(reach(&mut net, 1, &[TAG, 10]), [0, 2]);
}

#[test]
fn a_trunks_announcement_goes_to_a_batch_of_its_vlans_with_those_in_use_first() {
    let all: Vec<_> = (1..=4094).collect();
    let mut net = TestNet::with_policies(&[vlans(None, &all), vlans(Some(3000), &[]), every_vlan()]);
    net.reach(1, BROADCAST, mac(1));
    let mut rarp = frame(BROADCAST, mac(0), &[], &[0; 46]);
    rarp[12..14].copy_from_slice(&[0x80, 0x35]);
    let got = net.carry(0, rarp.clone());
    assert_eq!((&got[0], got.len(), net.dropped(0, DropReason::WrongVlan)), (&(1, rarp), 1 + BATCH, 0));
}

fn vlans(untagged: Option<u16>, tagged: &[u16]) -> Policy {
    let tagged = (!tagged.is_empty()).then(|| Box::new(tagged.iter().map(|&vlan| vlan..=vlan).collect()));
    Policy { vlans: Vlans::Named { untagged, tagged }, ..Policy::default() }
}

#[test]
fn each_receiver_gets_a_vlans_frame_in_its_own_form() {
    let policies =
        [vlans(Some(10), &[]), vlans(Some(10), &[20]), vlans(None, &[10]), vlans(Some(20), &[]), every_vlan()];
    let mut net = TestNet::with_policies(&policies);
    let form = |from, tags: &[u16]| frame(BROADCAST, mac(from), tags, &[7; 100]);
    let (plain, tagged) = (form(0, &[]), form(0, &[TAG, 10]));
    assert_eq!(net.carry(0, plain.clone()), [(1, plain.clone()), (2, tagged.clone()), (4, tagged)]);
    let urgent = form(0, &[TAG, 0xe00a]);
    assert_eq!(net.carry(0, form(0, &[TAG, 0xe000])), [(1, plain), (2, urgent.clone()), (4, urgent)]);
    assert_eq!(net.carry(4, form(4, &[TAG, 20])), [(1, form(4, &[TAG, 20])), (3, form(4, &[]))]);
    assert_eq!(net.carry(4, form(4, &[])), []);
}

#[test]
fn one_address_is_learned_apart_in_each_vlan_and_network() {
    let network = Policy { network: NetworkRegistry::default().get("lab"), ..Policy::default() };
    let (ten, twenty) = (vlans(Some(10), &[]), vlans(Some(20), &[]));
    let policies = [ten, twenty, network, Policy::default()].map(|policy| [policy.clone(), policy.clone(), policy]);
    let mut net = TestNet::with_policies(policies.as_flattened());
    [0, 3, 6, 9].into_iter().for_each(|first| drop(net.reach(first, BROADCAST, mac(1))));
    assert!([0, 3, 6, 9].into_iter().all(|first| net.reach(first + 1, mac(1), mac(2)) == [first]));
}

#[test]
fn a_wire_carries_what_a_bridge_would_not_and_nothing_else() {
    let wire = |to| Policy { wire: Some(Wire::To(PortId(to))), ..Policy::default() };
    let mut net = TestNet::with_policies(&[wire(1), wire(0), Policy::default()]);
    assert_eq!(net.reach(0, [1, 0x80, 0xc2, 0, 0, 2], BROADCAST), [1]);
    assert_eq!(net.reach(2, BROADCAST, mac(2)), NOWHERE);
    net.set_policy(1, Policy { is_down: true, ..wire(0) });
    assert_eq!((net.reach(0, mac(1), mac(0)), net.reach(1, mac(0), mac(1))), (vec![], vec![]));
    assert_eq!([0, 1].map(|port| net.dropped(port, DropReason::LinkDown)), [1, 1]);
}

#[test]
fn isolated_ports_reach_only_the_others_and_only_from_allowed_addresses() {
    let isolated = |own| Policy { is_isolated: true, allowed_sources: vec![MacAddr(mac(own))], ..Policy::default() };
    let mut net = TestNet::with_policies(&[isolated(0), isolated(1), Policy::default()]);
    assert_eq!(net.reach(1, BROADCAST, mac(1)), [2]);
    assert_eq!((net.reach(0, mac(1), mac(0)), net.dropped(0, DropReason::Isolated)), (vec![], 1));
    assert_eq!((net.reach(0, BROADCAST, mac(1)), net.dropped(0, DropReason::SourceNotAllowed)), (vec![], 1));
    assert_eq!(net.reach(2, mac(1), mac(2)), [1]);
}

proptest! {
    #![proptest_config(seeded(64))]

    /// Uplinks own no address. Each step is a batch from one port, or with no frames, a restart of that port.
    #[test]
    fn the_bridge_agrees_with_a_map(steps in prop::collection::vec((0..4usize, prop::collection::vec((0..9u32, 0..8u32), 0..80)), 1..30)) {
        let uplink = Policy { role: PortRole::Uplink, ..every_vlan() };
        let (mut net, mut places) = (TestNet::with_policies(&vec![uplink; 4]), HashMap::new());
        for (step, (from, frames)) in (0u8..).zip(steps) {
            if frames.is_empty() {
                net.restart(from);
                places.retain(|_, port| *port != from);
            }
            let mut expected = vec![Vec::new(); 4];
            for (number, (to, source)) in (0u8..).zip(frames) {
                let bytes = frame(if to == 8 { BROADCAST } else { mac(to) }, mac(source), &[], &[0, step, number]);
                places.insert(source, from);
                let receivers = (0..4).filter(|&port| port != from && places.get(&to).is_none_or(|&known| known == port));
                receivers.for_each(|port| expected[port].push(bytes.clone()));
                net.queue(from, [bytes]);
            }
            net.settle();
            prop_assert_eq!(net.ports.iter().map(|port| port.rx.drain()).collect::<Vec<_>>(), expected);
        }
    }

    #[test]
    fn a_tunnel_carries_any_stack_of_tags_inside_its_vlan_alone(
        tags in prop::collection::vec((prop::sample::select(&[TAG, 0x88a8, 0x9100][..]), prop::sample::select(&[0, 10, 100, 0xe00a][..])), 0..4),
        len in 2..300usize,
    ) {
        let tunnel = |vlan| Policy { vlans: Vlans::Tunnel(vlan), ..Policy::default() };
        let others = [tunnel(10), vlans(Some(10), &[]), Policy::default()];
        let policies = [tunnel(100), tunnel(100), every_vlan(), vlans(Some(100), &[])];
        let mut net = TestNet::with_policies(&[&policies[..], &others].concat());
        let words: Vec<_> = tags.iter().flat_map(|&(kind, vlan)| [kind, vlan]).collect();
        let priority = tags.first().filter(|tag| tag.0 == TAG).map_or(0, |tag| tag.1 & 0xf000);
        let inner = |from| frame(BROADCAST, mac(from), &words, &vec![7; len]);
        let outer = |from| frame(BROADCAST, mac(from), &[&[TAG, priority | 100], &words[..]].concat(), &vec![7; len]);
        let untagged = |from| tags.is_empty().then(|| (3, inner(from)));
        let outward: Vec<_> = [(1, inner(0)), (2, outer(0))].into_iter().chain(untagged(0)).collect();
        prop_assert_eq!(net.carry(0, inner(0)), outward);
        let inward: Vec<_> = [(0, inner(2)), (1, inner(2))].into_iter().chain(untagged(2)).collect();
        prop_assert_eq!(net.carry(2, outer(2)), inward);
        for (port, got) in net.carry(3, inner(3)) {
            prop_assert!(port == 2 || got == frame(BROADCAST, mac(3), &[], &vec![7; len]));
        }
    }

    #[test]
    fn no_stack_of_tags_lets_a_frame_appear_in_another_vlan(
        tags in prop::collection::vec((prop::sample::select(&[TAG, 0x88a8, 0x9100][..]), prop::sample::select(&[0, 10, 20, 0xe000, 0xfff][..])), 0..4),
        from in 0..2usize,
        cut in 14..40usize,
    ) {
        let policies = [vlans(Some(10), &[]), vlans(None, &[10]), vlans(Some(10), &[20]), vlans(Some(20), &[]), every_vlan()];
        let mut net = TestNet::with_policies(&policies);
        let words: Vec<_> = tags.into_iter().flat_map(|(kind, vlan)| [kind, vlan]).collect();
        let mut bytes = frame(BROADCAST, mac(0), &words, &[0; 30]);
        bytes.truncate(cut);
        for (port, got) in net.carry(from, bytes) {
            let word = |at: usize| u16::from_be_bytes([got[at], got[at + 1]]);
            match port {
                0 | 2 => prop_assert!(![TAG, 0x88a8, 0x9100].contains(&word(12))),
                1 | 4 => prop_assert!(word(12) == TAG && word(14) & 0xfff == 10),
                _ => prop_assert!(false, "it reached VLAN 20"),
            }
        }
    }
}
