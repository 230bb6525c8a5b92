use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::PortOrigins;
use crate::PortSet;
use crate::keys::{PortSpec, SpecContext};

fn specs(texts: &[&str]) -> Vec<PortSpec> {
    texts.iter().map(|text| PortSpec::parse(text, &SpecContext::default()).unwrap()).collect()
}

fn described(ports: &PortSet) -> Vec<String> {
    let mut ports: Vec<_> = ports.specs().map(|spec| spec.describe().trim_matches('"').to_owned()).collect();
    ports.sort();
    ports
}

fn wanted(origins: &PortOrigins) -> Vec<String> {
    described(&origins.wanted(&PortSet::default()))
}

/// Returns the ports as the command left them.
fn command(origins: &mut PortOrigins, name: &str, edit: impl FnOnce(&mut PortSet)) -> PortSet {
    let mut ports = origins.wanted(&PortSet::default());
    edit(&mut ports);
    origins.record(name, ports.get(name));
    ports
}

#[test]
fn a_reload_keeps_commands_unless_the_file_changes_the_same_key() {
    let mut origins = PortOrigins::new(specs(&["/flag"]), specs(&["/a", "/b,mtu=1400"])).unwrap();
    command(&mut origins, "a", |ports| ports.remove("a").unwrap());
    command(&mut origins, "b", |ports| ports.set("b", &["mtu=1300,link=down"]).unwrap());
    origins.reload(specs(&["/a", "/b,mtu=1400"]), &SpecContext::default()).unwrap();
    assert_eq!(wanted(&origins), ["/b,link=down,mtu=1300", "/flag"]);
    let effects = origins.reload(specs(&["/a,vlan=2", "/b,mtu=1200,name=c"]), &SpecContext::default()).unwrap();
    assert_eq!(wanted(&origins), ["/a,vlan=2", "/b,link=down,mtu=1200,name=c", "/flag"]);
    assert_eq!(effects.placed, ["a"]);
}

#[test]
fn a_saved_change_lasts_until_its_flag_changes_or_the_config_names_its_port() {
    let mut origins = PortOrigins::new(specs(&["/same", "/edited"]), Vec::new()).unwrap();
    for name in ["same", "edited"] {
        command(&mut origins, name, |ports| ports.set(name, &["vlan=2"]).unwrap());
    }
    command(&mut origins, "added", |ports| drop(ports.add("/added,vlan=2")));
    let mut next = PortOrigins::new(specs(&["/same", "/edited,mtu=1400"]), specs(&["/added"])).unwrap();
    let warnings = next.restore(origins.saved_changes(), &SpecContext::default()).unwrap();
    assert_eq!(wanted(&next), ["/added", "/edited,mtu=1400", "/same,vlan=2"]);
    assert_eq!(warnings.len(), 2);
}

#[test]
fn a_config_port_that_failed_is_tried_again_with_what_commands_changed() {
    let mut origins = PortOrigins::new(Vec::new(), specs(&["/a"])).unwrap();
    command(&mut origins, "a", |ports| ports.set("a", &["link=down"]).unwrap());
    origins.failed.insert("a".to_owned());
    assert_eq!(wanted(&origins), [""; 0]);
    origins.reload(specs(&["/a"]), &SpecContext::default()).unwrap();
    assert_eq!(wanted(&origins), ["/a,link=down"]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn what_commands_made_survives_a_reload_an_upgrade_and_but_for_the_configs_ports_a_restart(
        commands in prop::collection::vec((0..3u8, prop::sample::select(&["flag", "config", "other"][..]), 1..3u8), 0..10),
    ) {
        let start = || PortOrigins::new(specs(&["/flag,vlan=1"]), specs(&["/config,vlan=1"])).unwrap();
        let mut origins = start();
        let mut running = origins.wanted(&PortSet::default());
        for (verb, name, vlan) in commands {
            running = command(&mut origins, name, |ports| {
                let _ = match verb {
                    0 => ports.remove(name),
                    1 => ports.set(name, &[format!("vlan={vlan}")]),
                    _ => ports.add(&format!("/{name},vlan={vlan}")).map(drop),
                };
            });
            prop_assert_eq!(wanted(&origins), described(&running));
        }
        let mut upgraded = start();
        upgraded.adopt(&running, origins.saved_changes()).unwrap();
        upgraded.reload(specs(&["/config,vlan=1"]), &SpecContext::default()).unwrap();
        prop_assert_eq!(wanted(&upgraded), described(&running));

        let mut restarted = start();
        restarted.restore(upgraded.saved_changes(), &SpecContext::default()).unwrap();
        running.insert(specs(&["/config,vlan=1"]).remove(0).into());
        prop_assert_eq!(wanted(&restarted), described(&running));
    }
}
