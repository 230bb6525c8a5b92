//! What a stage sees, and what becomes of its verdicts and its state.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use crate::bridge::{Policy, Vlans};
use crate::sync::lock;
use crate::testing::*;
use crate::*;

type HookCalls = Arc<Mutex<Vec<String>>>;

/// Notes each call, and drops the frames whose last byte is the first letter of the hook.
struct TestStage {
    name: &'static str,
    needs: Needs,
    calls: HookCalls,
    batches: u8,
}

impl TestStage {
    fn see(&mut self, hook: &str, frames: FrameGroup<'_>, context: &mut StageContext<'_>) {
        self.batches += 1;
        let lens: Vec<_> = frames.into_iter().map(Frame::len).collect();
        lock(&self.calls).push(format!("{} {hook} {lens:?} of {}", self.name, context.all_frames.len()));
        context.drop(frames.select(|frame| frame.head().last() == hook.as_bytes().first()).set(), "unwanted");
    }
}

impl Stage for TestStage {
    fn needs(&self) -> Needs {
        self.needs
    }

    fn ingress(&mut self, frames: FrameGroup<'_>, context: &mut StageContext<'_>) {
        self.see("ingress", frames, context);
    }

    fn routed(&mut self, frames: FrameGroup<'_>, routes: &Routes, context: &mut StageContext<'_>) {
        self.see("routed", frames.only(routes.flooded), context);
    }

    fn egress(&mut self, frames: FrameGroup<'_>, context: &mut StageContext<'_>) {
        self.see("egress", frames, context);
    }

    fn save(&self) -> Option<Vec<u8>> {
        Some(vec![self.batches])
    }

    fn restore(&mut self, saved: &[u8]) -> Result<(), Fault> {
        self.batches = *saved.first().ok_or("it is empty")?;
        Ok(())
    }
}

fn with_stages(stages: &[(&'static str, Needs)], calls: &HookCalls) -> PortConfig {
    let stage = |&(name, needs): &(&'static str, Needs)| {
        (name, Box::new(TestStage { name, needs, calls: calls.clone(), batches: 0 }) as Box<dyn Stage>)
    };
    PortConfig { stages: stages.iter().map(stage).collect(), ..PortConfig::default() }
}

fn unwanted(net: &TestNet, port: usize) -> u64 {
    net.ports[port].port.report().drops().get("unwanted").copied().unwrap_or(0)
}

#[test]
fn stages_run_in_order_on_the_way_in_and_in_reverse_on_the_way_out() {
    let mut net = TestNet::with_ports(2);
    let calls = HookCalls::default();
    let stages = [("a", Needs::EveryFrame), ("idle", Needs::Nothing), ("b", Needs::RoutedFrames)];
    let access = Policy { vlans: Vlans::Named { untagged: Some(5), tagged: None }, ..Policy::default() };
    let trunk = Policy { vlans: Vlans::All { untagged: 0 }, ..Policy::default() };
    net.configure(0, PortConfig { policy: access, ..with_stages(&stages, &calls) });
    net.configure(1, PortConfig { policy: trunk, ..with_stages(&stages, &calls) });
    net.queue(0, [vec![0; 5]]);
    assert_eq!(net.reach(0, BROADCAST, mac(0)), [1]);
    let expected = [
        "a ingress [19] of 2",
        "b ingress [19] of 2",
        "a routed [19] of 1",
        "b routed [19] of 1",
        "b egress [23] of 1",
        "a egress [23] of 1",
    ];
    assert_eq!(*lock(&calls), expected);
}

#[test]
fn a_dropped_frame_is_counted_once_and_one_dropped_at_ingress_teaches_nothing() {
    let mut net = TestNet::with_ports(3);
    let stages = [("a", Needs::EveryFrame), ("b", Needs::EveryFrame)];
    (0..2).for_each(|port| net.configure(port, with_stages(&stages, &HookCalls::default())));
    let marked = |mark: u8| frame(BROADCAST, mac(mark.into()), &[], &[mark]);
    net.queue(0, [b'i', b'r', b'e'].map(marked));
    assert_eq!(net.carry(0, marked(b'x')), [(1, marked(b'x')), (2, marked(b'e')), (2, marked(b'x'))]);
    assert_eq!([0, 1, 2].map(|port| unwanted(&net, port)), [2, 1, 0]);
    assert!(net.bridge.learned(net.now).iter().all(|it| it.mac.0 != mac(b'i'.into())));
}

#[test]
fn a_stages_state_outlasts_a_change_and_moves_to_another_switch() {
    let config = || with_stages(&[("a", Needs::EveryFrame)], &HookCalls::default());
    let mut old = TestNet::with_ports(2);
    old.configure(1, config());
    old.reach(0, BROADCAST, mac(0));
    old.configure(1, config());
    old.reach(0, BROADCAST, mac(0));
    let new = TestNet::with_ports(1);
    new.configure(0, config());
    let saved = old.ports[1].port.save_stages();
    new.ports[0].port.restore_stages(|name| saved.get(name).map(Vec::as_slice));
    assert_eq!(new.ports[0].port.change_stage(|stage: &mut TestStage| stage.batches), Some(2));
}

#[derive(Default)]
struct CountingCache {
    batches: AtomicUsize,
    revocations: AtomicUsize,
}

impl RouteCache for CountingCache {
    fn routed(&self, _: FrameGroup<'_>, _: &Routes, _: Tick) {
        self.batches.fetch_add(1, Relaxed);
    }

    fn revoke(&self) {
        self.revocations.fetch_add(1, Relaxed);
    }
}

#[test]
fn a_stage_at_either_end_that_needs_every_frame_ends_cached_routes() {
    for end in [0, 1] {
        let mut net = TestNet::with_ports(2);
        let cache = Arc::new(CountingCache::default());
        net.ports[0].queues.set_route_cache(cache.clone());
        net.restart(0);
        net.configure(end, with_stages(&[("a", Needs::RoutedFrames)], &HookCalls::default()));
        net.reach(0, BROADCAST, mac(0));
        cache.revocations.store(0, Relaxed);
        net.ports[end].port.change_stage(|stage: &mut TestStage| stage.needs = Needs::EveryFrame);
        assert_eq!(cache.revocations.load(Relaxed), 1);
        assert_eq!(net.reach(0, BROADCAST, mac(0)), [1]);
        assert_eq!(cache.batches.load(Relaxed), 1);
    }
}

#[test]
fn a_listener_hears_of_each_state_once() {
    let mut net = TestNet::with_ports(1);
    let events = Arc::new(Mutex::new(Vec::new()));
    let heard = events.clone();
    net.switch.set_event_listener(move |_, event| lock(&heard).push(event));
    net.ports[0].queues.fail(&"a bad ring".into());
    net.restart(0);
    net.ports.clear();
    let states = [PortState::Faulted("a bad ring".into()), PortState::Connected, PortState::Up, PortState::Connected];
    let states = states.into_iter().chain([PortState::Waiting]).map(PortEvent::State);
    let expected: Vec<_> = [PortEvent::Warning("stopped: a bad ring".into())].into_iter().chain(states).collect();
    assert_eq!(*lock(&events), expected);
}

#[test]
fn a_network_keeps_its_number_while_names_come_and_go_for_ever() {
    let net = TestNet::with_ports(0);
    let lab = net.switch.network(Some("lab"));
    for number in 0..100_000 {
        let other = net.switch.network(Some(&number.to_string()));
        assert!(![&lab, &Network::UNNAMED, &Network::EXCESS].contains(&&other));
    }
    assert_eq!(net.switch.network(Some("lab")), lab);
}

struct CopyingStage([PortId; 1]);

impl Stage for CopyingStage {
    fn needs(&self) -> Needs {
        Needs::EveryFrame
    }

    fn further_receivers(&self) -> &[PortId] {
        &self.0
    }
}

#[test]
fn a_further_receiver_that_is_stuck_holds_less_than_a_full_backlog_and_counts_the_rest() {
    let mut net = TestNet::with_ports(3);
    net.set_policy(2, Policy { wire: Some(bridge::Wire::Loose), ..Policy::default() });
    net.configure(
        0,
        PortConfig { stages: vec![("copying", Box::new(CopyingStage([PortId(2)])))], ..PortConfig::default() },
    );
    net.ports[2].rx.ring().room = 0;
    for _ in 0..1100 {
        let sent = frame(mac(1), mac(0), &[], &[0; 1010]);
        assert_eq!(net.carry(0, sent.clone()), [(1, sent)]);
    }
    assert_eq!(net.ports[2].port.report().backlog_frames, 896);
    assert_eq!(net.dropped(2, DropReason::BacklogFull), 1100 - 896);
}

proptest::proptest! {
    #![proptest_config(seeded(64))]

    /// Ports 0 and 1 are in a VLAN that 2 and 3 have tagged, and port 4 gets the copies.
    #[test]
    fn a_further_receiver_gets_each_frame_once_as_one_of_its_ports_has_it(
        copied in proptest::sample::subsequence(vec![0, 1, 2, 3], 0..=4),
        from in 0..4usize,
        destinations in proptest::collection::vec(0..5u32, 1..100),
    ) {
        let mut net = TestNet::with_ports(5);
        let tags_of = |port: usize| if port < 2 { &[][..] } else { &[0x8100, 5] };
        let off_the_bridge = Policy { wire: Some(bridge::Wire::Loose), ..Policy::default() };
        net.set_policy(4, off_the_bridge);
        for port in 0..4 {
            let vlans = Vlans::All { untagged: if port < 2 { 5 } else { 0 } };
            let mut config = PortConfig { policy: Policy { vlans, ..Policy::default() }, ..PortConfig::default() };
            if copied.contains(&port) {
                config.stages.push(("copying", Box::new(CopyingStage([PortId(4)]))));
            }
            net.configure(port, config);
        }
        for port in 0..4 {
            net.carry(port, frame(BROADCAST, mac(port as u32), tags_of(port), &[]));
        }
        let mut expected = Vec::new();
        for (number, to) in (0..).zip(destinations) {
            let as_at = |port| frame(mac(to), mac(from as u32), tags_of(port), &[number]);
            net.queue(from, [as_at(from)]);
            let ends = copied.iter().filter(|&&port| port == from || to == 4 || port == to as usize);
            let forms: Vec<_> = ends.filter(|&&port| port == from || !copied.contains(&from)).map(|&port| as_at(port)).collect();
            expected.extend((!forms.is_empty()).then_some(forms));
        }
        net.settle();
        let got = net.ports[4].rx.drain();
        proptest::prop_assert_eq!(got.len(), expected.len());
        proptest::prop_assert!(got.iter().zip(expected).all(|(frame, forms)| forms.contains(frame)));
    }
}
