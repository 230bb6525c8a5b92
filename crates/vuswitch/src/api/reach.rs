//! Whom the ports' keys let them talk to, and what is likely a mistake in that.

use std::collections::{BTreeMap, HashSet};

use vuswitch_core::bridge::{VlanSet, Vlans};

use super::ports::Ports;
use crate::keys::{PortSpec, quoted};

/// Why a port can reach no other.
pub enum Solitude<'a> {
    /// With the most similar name of another network, which is `None` for the default one.
    Network(Option<&'a str>),
    Isolated,
    Vlan,
}

struct Member<'a> {
    spec: &'a PortSpec,
    vlans: VlanSet,
}

/// The ports on the bridge, by network.
fn networks(ports: &Ports) -> BTreeMap<Option<&str>, Vec<Member<'_>>> {
    let peers = ports.specs().filter_map(|spec| spec.policy.peer.as_ref());
    let ends: HashSet<_> = peers.chain(&ports.loose_ends).collect();
    let mut networks: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for spec in ports.specs().filter(|spec| spec.policy.peer.is_none() && !ends.contains(&spec.name)) {
        networks.entry(spec.policy.network.as_deref()).or_default().push(Member { spec, vlans: spec.vlans().named() });
    }
    for members in networks.values_mut() {
        let mut named = VlanSet::EMPTY;
        members.iter().for_each(|member| named |= &member.vlans);
        // Of the VLANs that nobody names, 0 is the one that guests use unasked.
        let untagged = VlanSet::from_iter([0..=0]);
        for Member { spec, vlans } in members {
            match spec.vlans() {
                Vlans::Unnamed => *vlans = untagged.clone(),
                Vlans::All { untagged: 0 } => [&named, &untagged].into_iter().for_each(|set| *vlans |= set),
                Vlans::All { .. } => *vlans |= &named,
                Vlans::Named { .. } => {}
            }
        }
    }
    networks
}

/// The VLANs that at least one of the members is in, and those that two are in.
fn occupied<'a>(members: impl Iterator<Item = &'a Member<'a>>) -> [VlanSet; 2] {
    let [mut once, mut twice] = [VlanSet::EMPTY; 2];
    for member in members {
        twice |= &member.vlans.intersection(&once);
        once |= &member.vlans;
    }
    [once, twice]
}

/// By name. A switch's only port is not among them.
pub fn solitary(ports: &Ports) -> BTreeMap<&str, Solitude<'_>> {
    const MOST_COMPARED: usize = 256;
    let (networks, mut found) = (networks(ports), BTreeMap::new());
    for (network, members) in &networks {
        if let [only] = &members[..] {
            let name = network.unwrap_or_default().to_lowercase();
            let distance =
                |other: &Option<&str>| strsim::osa_distance(&name, &other.unwrap_or_default().to_lowercase());
            let compared = if networks.len() <= MOST_COMPARED { MOST_COMPARED } else { 2 };
            let (before, after) = (networks.range(..*network).rev(), networks.range(*network..).skip(1));
            let nearest =
                before.take(compared).chain(after.take(compared)).map(|(other, _)| *other).min_by_key(distance);
            found.extend(nearest.map(|nearest| (&*only.spec.name, Solitude::Network(nearest))));
            continue;
        }
        let [_, shared] = occupied(members.iter());
        let [open, _] = occupied(members.iter().filter(|member| !member.spec.policy.is_isolated));
        for Member { spec, vlans } in members {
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
pub fn mixed_tenants(ports: &Ports) -> Vec<[&PortSpec; 2]> {
    let mut found = Vec::new();
    for members in networks(ports).into_values() {
        let tenants: Vec<_> = members.iter().filter(|member| member.spec.attachment.tenant.is_some()).collect();
        // Two ports that are both isolated, or both name their network, are no finding.
        let excuses =
            |it: &PortSpec| usize::from(it.policy.is_isolated) | usize::from(it.given.0.contains_key("network")) << 1;
        let mut seen = [VlanSet::EMPTY; 4];
        for (index, Member { spec, vlans }) in tenants.iter().enumerate() {
            let (ours, meets) = (excuses(spec), |other: &VlanSet| vlans.intersection(other) != VlanSet::EMPTY);
            if (0..4).any(|theirs| ours & theirs == 0 && meets(&seen[theirs])) {
                let mut rivals =
                    tenants[..index].iter().filter(|it| it.spec.attachment.tenant != spec.attachment.tenant);
                found.extend(
                    rivals.find(|it| meets(&it.vlans) && ours & excuses(it.spec) == 0).map(|it| [*spec, it.spec]),
                );
            }
            seen[ours] |= vlans;
        }
    }
    found
}

pub fn describe_mixed_tenants(other: &PortSpec) -> String {
    format!(
        "it can talk to port {} of the tenant {}, because tenant= separates nothing; give each tenant a network= of \
         its own, or if they should talk, name the same one for both",
        other.name,
        quoted(other.attachment.tenant.as_deref().unwrap_or_default())
    )
}
