//! Which ports share a network with a gateway, and what follows from that.

use std::collections::{BTreeMap, HashMap};

use vuswitch_core::bridge::{PortRole, Vlans};
use vuswitch_gateway::WantedGateway;

use super::spec::PortSpec;

/// The gateways that are on the bridge: by their network, and then by their VLAN.
#[derive(Default)]
pub struct GatewayNetworks<'a> {
    networks: HashMap<Option<&'a str>, BTreeMap<u16, &'a str>>,
    /// Each gateway that is not the first of its place, with the first.
    pub surplus: Vec<[&'a str; 2]>,
}

impl<'a> GatewayNetworks<'a> {
    /// `specs` are the ports that are on the bridge.
    pub fn of(specs: impl Iterator<Item = &'a PortSpec>) -> Self {
        let mut gateways = Self::default();
        for spec in specs.filter(|spec| spec.attachment.kind.gateway().is_some()) {
            let Some(vlan) = untagged_vlan(&spec.vlans()) else { continue };
            let first =
                *gateways.networks.entry(spec.policy.network.as_deref()).or_default().entry(vlan).or_insert(&spec.name);
            gateways.surplus.extend((first != spec.name).then_some([&*spec.name, first]));
        }
        gateways
    }

    /// The gateway that the untagged frames of a port on the bridge reach.
    pub fn serving(&self, spec: &PortSpec) -> Option<&'a str> {
        self.networks.get(&spec.policy.network.as_deref())?.get(&untagged_vlan(&spec.vlans())?).copied()
    }

    /// The gateways whose addresses a port on the bridge may not speak for, each with the VLAN that its frames name
    /// on their way there, or 0.
    pub fn guarded_against(&self, spec: &PortSpec) -> Vec<(u16, &'a str)> {
        let kind = &spec.attachment.kind;
        let is_guest = kind.side() != PortRole::Uplink && kind.gateway().is_none() && kind.has_frames();
        let network = self.networks.get(&spec.policy.network.as_deref());
        let Some(network) = network.filter(|_| is_guest && !vuswitch_stages::is_router(&spec.feature_keys)) else {
            return Vec::new();
        };
        let vlans = spec.vlans();
        let untagged = self.serving(spec).map(|name| (0, name));
        let may_tag = |vlan| match &vlans {
            Vlans::All { .. } => true,
            Vlans::Named { tagged: Some(tagged), .. } => tagged.contains(vlan),
            _ => false,
        };
        let tagged = network.range(1..).filter(|&(&vlan, _)| may_tag(vlan)).map(|(&vlan, &name)| (vlan, name));
        untagged.into_iter().chain(tagged).collect()
    }
}

fn untagged_vlan(vlans: &Vlans) -> Option<u16> {
    match *vlans {
        Vlans::Unnamed => Some(0),
        Vlans::All { untagged } | Vlans::Tunnel(untagged) => Some(untagged),
        Vlans::Named { untagged, .. } => untagged,
    }
}

pub fn describe_surplus(first: &str) -> String {
    format!("port {first} is the gateway of that network already; give this one a network= or a vlan= of its own")
}

pub fn wanted_gateway(spec: &PortSpec) -> Option<WantedGateway<'_>> {
    let settings = spec.attachment.kind.gateway()?;
    let guarded_addresses = BTreeMap::new();
    Some(WantedGateway { name: &spec.name, settings, keys: &spec.given.0, mtu: spec.settings.mtu, guarded_addresses })
}
