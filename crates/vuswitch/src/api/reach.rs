//! Whom the ports' keys let them talk to, and what is likely a mistake in that.

use std::collections::{BTreeMap, HashMap, HashSet};

use tracing::warn;
use vuswitch_core::bridge::{VlanSet, Vlans};

use super::port_set::PortSet;
use crate::keys::{NETWORK, PortSpec, quoted};

/// Why a port can reach no other.
pub enum Solitude<'a> {
    /// With the most similar name of another network, which is `None` for the default one.
    Network(Option<&'a str>),
    Isolated,
    Vlan,
}

struct BridgedPort<'a> {
    spec: &'a PortSpec,
    vlans: VlanSet,
}

/// The ports on the bridge, by network.
fn networks(ports: &PortSet) -> BTreeMap<Option<&str>, Vec<BridgedPort<'_>>> {
    let wires = ports.wires();
    let mut networks: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for spec in ports.specs().filter(|spec| {
        spec.attachment.kind.has_frames() && !wires.contains_key(&*spec.name) && !spec.policy.is_mirror()
    }) {
        networks
            .entry(spec.policy.network.as_deref())
            .or_default()
            .push(BridgedPort { spec, vlans: spec.vlans().named() });
    }
    for members in networks.values_mut() {
        let mut named = VlanSet::EMPTY;
        for member in members.iter() {
            named |= &member.vlans;
        }
        // Of the VLANs that nobody names, 0 is the one that guests use unasked.
        let untagged = VlanSet::from_iter([0..=0]);
        for BridgedPort { spec, vlans } in members {
            match spec.vlans() {
                Vlans::Unnamed => *vlans = untagged.clone(),
                Vlans::All { untagged: 0 } => {
                    *vlans |= &named;
                    *vlans |= &untagged;
                }
                Vlans::All { .. } => *vlans |= &named,
                Vlans::Named { .. } | Vlans::Tunnel(_) => {}
            }
        }
    }
    networks
}

/// The VLANs that at least one of the members is in, and those that two are in.
fn occupied<'a>(members: impl Iterator<Item = &'a BridgedPort<'a>>) -> [VlanSet; 2] {
    let [mut once, mut twice] = [VlanSet::EMPTY; 2];
    for member in members {
        twice |= &member.vlans.intersection(&once);
        once |= &member.vlans;
    }
    [once, twice]
}

/// By name. A switch's only port is not among them.
pub fn solitary(ports: &PortSet) -> BTreeMap<&str, Solitude<'_>> {
    const MOST_COMPARED: usize = 256;
    let networks = networks(ports);
    let mut found = BTreeMap::new();
    for (network, members) in &networks {
        if let [only] = &members[..] {
            let name = network.unwrap_or_default().to_lowercase();
            let distance =
                |other: &Option<&str>| strsim::osa_distance(&name, &other.unwrap_or_default().to_lowercase());
            let compared = if networks.len() <= MOST_COMPARED { MOST_COMPARED } else { 2 };
            let before = networks.range(..*network).rev();
            let after = networks.range(*network..).skip(1);
            let nearest =
                before.take(compared).chain(after.take(compared)).map(|(other, _)| *other).min_by_key(distance);
            found.extend(nearest.map(|nearest| (&*only.spec.name, Solitude::Network(nearest))));
            continue;
        }
        let [_, shared] = occupied(members.iter());
        let [open, _] = occupied(members.iter().filter(|member| !member.spec.policy.is_isolated));
        for BridgedPort { spec, vlans } in members {
            if vlans.intersection(&shared) == VlanSet::EMPTY {
                found.insert(&spec.name, Solitude::Vlan);
            } else if spec.policy.is_isolated && vlans.intersection(&open) == VlanSet::EMPTY {
                found.insert(&spec.name, Solitude::Isolated);
            }
        }
    }
    found
}

/// Ports that reach a port of another tenant, each with one such. Whoever names a network for both means that.
pub fn mixed_tenants(ports: &PortSet) -> Vec<[&PortSpec; 2]> {
    let mut found = Vec::new();
    for members in networks(ports).into_values() {
        let tenants: Vec<_> = members.iter().filter(|member| member.spec.attachment.tenant.is_some()).collect();
        // Two ports that are both isolated, or both name their network, are no finding.
        let excuses = |it: &PortSpec| {
            usize::from(it.policy.is_isolated) | usize::from(it.own().given.0.contains_key(NETWORK.info.name)) << 1
        };
        // For each kind of excuse: the VLANs of the ports so far, those of each tenant, and those that tenants may share.
        let mut seen = [VlanSet::EMPTY; 4];
        let mut own: HashMap<_, VlanSet> = HashMap::new();
        let mut shared = [VlanSet::EMPTY; 4];
        for (index, BridgedPort { spec, vlans }) in tenants.iter().enumerate() {
            let tenant = &spec.attachment.tenant;
            let ours = excuses(spec);
            let meets = |other: &VlanSet| vlans.intersection(other) != VlanSet::EMPTY;
            let may_meet_rival = |theirs: usize| {
                let own = own.get(&(tenant, theirs)).unwrap_or(&VlanSet::EMPTY);
                meets(&shared[theirs]) || vlans.intersection(&seen[theirs]) != vlans.intersection(own)
            };
            if (0..4).any(|theirs| ours & theirs == 0 && may_meet_rival(theirs)) {
                let mut rivals = tenants[..index].iter().filter(|it| it.spec.attachment.tenant != *tenant);
                let rival = rivals.find(|it| meets(&it.vlans) && ours & excuses(it.spec) == 0);
                found.extend(rival.map(|it| [*spec, it.spec]));
            }
            if may_meet_rival(ours) {
                shared[ours] |= vlans;
            }
            seen[ours] |= vlans;
            *own.entry((tenant, ours)).or_default() |= vlans;
        }
    }
    found
}

/// Logs the first few pairs to which one of these ports belongs.
pub fn warn_of_mixed_tenants<'a>(ports: &PortSet, names: impl Iterator<Item = &'a String>) {
    let has_tenant = |name: &&String| ports.get(name).is_some_and(|spec| spec.attachment.tenant.is_some());
    let names: HashSet<_> = names.filter(has_tenant).collect();
    if names.is_empty() {
        return;
    }
    let concerns = |pair: &[&PortSpec; 2]| pair.iter().any(|port| names.contains(&port.name));
    for [port, rival] in mixed_tenants(ports).into_iter().filter(concerns).take(10) {
        warn!("port {}: {}", port.name, describe_mixed_tenants(rival));
    }
}

pub fn describe_mixed_tenants(other: &PortSpec) -> String {
    format!(
        "it can talk to port {} of the tenant {}, because tenant= separates nothing; give each tenant a network= of \
         its own, or if they should talk, name the same one for both",
        other.name,
        quoted(other.attachment.tenant.as_deref().unwrap_or_default())
    )
}
