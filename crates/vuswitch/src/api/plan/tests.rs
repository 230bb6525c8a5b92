use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{Plan, plan};
use crate::api::{Error, ErrorKind, PortSet};

fn edited(ports: &PortSet, edit: impl FnOnce(&mut PortSet)) -> PortSet {
    let mut ports = ports.clone();
    edit(&mut ports);
    ports.finish_edit();
    ports
}

fn ports(specs: &[&str]) -> PortSet {
    edited(&PortSet::default(), |ports| {
        for spec in specs {
            ports.add(spec).unwrap();
        }
    })
}

fn names<T: FromIterator<String>>(names: &[&str]) -> T {
    names.iter().map(|&name| name.to_owned()).collect()
}

#[test]
fn only_the_ports_that_differ_are_touched() {
    let running = ports(&["/same", "/gone", "/live", "/moved", "/unplugged"]);
    let wanted = ports(&["/new", "/same", "/live,vlan=2", "/other/moved", "/unplugged,link=unplugged"]);
    let expected = Plan {
        remove: names(&["gone"]),
        add: names(&["new"]),
        change: names(&["live", "moved", "unplugged"]),
        restart: names(&["moved", "unplugged"]),
        ..Plan::default()
    };
    assert_eq!(plan(&running, &wanted), expected);
}

#[test]
fn the_other_end_of_a_wire_changes_with_it_and_stays_off_the_bridge_until_it_is_placed() {
    let wired = ports(&["/a,peer=b", "/b"]);
    assert_eq!(plan(&ports(&["/b"]), &wired).rewire, ["b"]);
    assert_eq!(plan(&wired, &ports(&["/a,peer=b,disable=uso", "/b"])).rewire, ["b"]);
    assert_eq!(plan(&wired, &ports(&["/a,peer=b,mtu=1400", "/b"])).rewire, [""; 0]);

    let cut = edited(&wired, |ports| ports.remove("a").unwrap());
    assert_eq!(plan(&wired, &cut).rewire, ["b"]);
    let tuned = edited(&cut, |ports| ports.set("b", &["mtu=1400"]).unwrap());
    assert_eq!(tuned.wires().get("b"), Some(&None));
    let placed = edited(&tuned, |ports| ports.set("b", &["network=none"]).unwrap());
    assert_eq!(placed.wires().get("b"), None);
}

#[test]
fn a_port_that_cannot_start_keeps_its_peer_and_its_vlans_closed() {
    let wanted = ports(&["/a,peer=b", "/b", "/c,vlan=7"]);
    let failures = ["a", "c"].map(|name| Error::new(ErrorKind::Host, "refused").in_port(name));
    let running = edited(&wanted, |ports| ports.leave_out(&failures));
    assert_eq!(running.wires().into_iter().collect::<Vec<_>>(), [("b", None)]);
    assert!(running.reserved_vlans[&None].contains(7) && plan(&wanted, &running).reserves_other_vlans);
    assert!(edited(&running, |ports| ports.remove("c").unwrap()).reserved_vlans.is_empty());
}

/// Commands on a few ports, of which many are refused.
fn commands() -> impl Strategy<Value = Vec<(u8, &'static str, &'static str)>> {
    let name = prop::sample::select(&["a", "b", "c", "d"][..]);
    const KEYS: &[&str] =
        &["peer=a", "peer=b", "peer=none", "vlan=2", "network=none", "disable=uso", "link=unplugged", "link=up"];
    prop::collection::vec((0..4u8, name, prop::sample::select(KEYS)), 0..12)
}

fn after(ports: &PortSet, commands: &[(u8, &str, &str)]) -> PortSet {
    edited(ports, |ports| {
        for &(verb, name, key) in commands {
            let _ = match verb {
                0 => ports.remove(name),
                1 => ports.set(name, &[key]),
                _ => ports.add(&format!("/{name},{key}")).map(drop),
            };
        }
    })
}

/// What a switch has in force for a port: its keys and wire when it was configured, and how it was last started.
#[derive(Debug, PartialEq)]
struct ModelPort {
    configured: String,
    started: String,
}

fn model(ports: &PortSet) -> BTreeMap<String, ModelPort> {
    let wires = ports.wires();
    let port = |spec: &std::sync::Arc<crate::keys::PortSpec>| ModelPort {
        configured: format!("{} {:?}", spec.describe(), wires.get(&*spec.name)),
        started: format!("{:?} {}", spec.attachment, spec.is_plugged()),
    };
    ports.specs().map(|spec| (spec.name.clone(), port(spec))).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn an_equal_pair_gives_an_empty_plan(commands in commands()) {
        let [running, wanted] = [(); 2].map(|()| after(&PortSet::default(), &commands));
        prop_assert_eq!(plan(&running, &wanted), Plan::default());
    }

    #[test]
    fn applying_a_plan_reaches_the_wanted_ports(first in commands(), then in commands()) {
        let running = after(&PortSet::default(), &first);
        let wanted = after(&running, &then);
        let plan = plan(&running, &wanted);
        let goal = model(&wanted);
        let mut switch = model(&running);
        for name in &plan.remove {
            prop_assert!(switch.remove(name).is_some());
        }
        for name in &plan.add {
            let port = ModelPort { configured: String::new(), started: goal[name].started.clone() };
            prop_assert!(switch.insert(name.clone(), port).is_none());
        }
        for name in [&plan.add, &plan.change, &plan.rewire].into_iter().flatten() {
            switch.get_mut(name).unwrap().configured = goal[name].configured.clone();
        }
        for name in &plan.restart {
            prop_assert_ne!(&switch[name].started, &goal[name].started);
            switch.get_mut(name).unwrap().started = goal[name].started.clone();
        }
        prop_assert_eq!(switch, goal);
    }
}
