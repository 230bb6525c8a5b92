//! The bridge's ports, as workers read them. A change makes a new copy.

use std::sync::Arc;

use crate::PortId;
use crate::id::PortMap;
use crate::policy::{Network, Policy, PortIdentity, PortRole, VlanSet, Vlans};

static DEFAULT: Policy = Policy {
    network: Network::UNNAMED,
    wire: None,
    is_down: false,
    vlans: Vlans::Unnamed,
    allowed_sources: Vec::new(),
    is_isolated: false,
    is_tunnel: false,
    role: PortRole::Guest,
    identity: PortIdentity { tenant: None, assigned: None, listed: Vec::new() },
};

#[derive(Clone, Default)]
pub(super) struct PortPolicies {
    policies: PortMap<Policy>,
    /// By network: the VLANs that its ports name, if any.
    named: Arc<Vec<Option<Box<VlanSet>>>>,
    /// Those among them that are named by ports which are not here.
    pub reserved: Arc<Vec<(Network, VlanSet)>>,
    /// The ports that can receive, with their networks, in order of those.
    receivers: Vec<(u16, PortId)>,
}

impl PortPolicies {
    #[inline(always)]
    pub fn policy(&self, port: PortId) -> &Policy {
        self.policies.get(port).map_or(&DEFAULT, |policy| policy)
    }

    #[inline(always)]
    pub fn named_vlans(&self, network: u16) -> Option<&VlanSet> {
        self.named.get(usize::from(network))?.as_deref()
    }

    /// Whether the port is on the bridge, in that VLAN of that network.
    pub fn is_in(&self, port: PortId, network: u16, vlan: u16) -> bool {
        let policy = self.policy(port);
        let named = self.named_vlans(network).unwrap_or(&VlanSet::EMPTY);
        policy.is_bridged() && policy.network.id == network && policy.vlans.tagging(vlan, named).is_some()
    }

    /// The ports that a flood in `network` may go to.
    pub fn receivers(&self, network: u16) -> impl Iterator<Item = PortId> {
        let first = self.receivers.partition_point(|&(other, _)| other < network);
        self.receivers[first..].iter().take_while(move |(other, _)| *other == network).map(|&(_, port)| port)
    }

    pub fn set_receiver(&mut self, port: PortId, is_receiving: bool) {
        let entry = (self.policy(port).network.id, port);
        match (self.receivers.binary_search(&entry), is_receiving) {
            (Ok(place), false) => _ = self.receivers.remove(place),
            (Err(place), true) => self.receivers.insert(place, entry),
            _ => {}
        }
    }

    pub fn set_policies(&mut self, changes: &[(PortId, Arc<Policy>)]) {
        let mut names_vlans = false;
        for (port, policy) in changes {
            let former = self.policy(*port);
            names_vlans |= [former, policy].iter().any(|it| it.vlans.named() != VlanSet::EMPTY);
            let is_receiving = self.receivers.binary_search(&(former.network.id, *port)).is_ok();
            self.set_receiver(*port, false);
            self.policies.set(*port, Some(policy.clone()));
            self.set_receiver(*port, is_receiving);
        }
        if names_vlans {
            self.gather_named_vlans();
        }
    }

    pub fn gather_named_vlans(&mut self) {
        let of_ports = self.policies.values().map(|policy| (policy.network.id, policy.vlans.named()));
        let reserved = self.reserved.iter().map(|(network, vlans)| (network.id, vlans.clone()));
        let mut named: Vec<Option<Box<VlanSet>>> = Vec::new();
        for (network, vlans) in of_ports.chain(reserved).filter(|(_, vlans)| *vlans != VlanSet::EMPTY) {
            named.resize(named.len().max(usize::from(network) + 1), None);
            **named[usize::from(network)].get_or_insert_default() |= &vlans;
        }
        self.named = Arc::new(named);
    }

    /// The VLANs that are named in some network of only one of the two.
    pub fn vlans_changed_since(&self, earlier: &Self) -> VlanSet {
        let mut changed = VlanSet::EMPTY;
        if !Arc::ptr_eq(&self.named, &earlier.named) {
            for network in 0..self.named.len().max(earlier.named.len()) {
                let [old, new] = [earlier, self].map(|it| it.named_vlans(network as u16).unwrap_or(&VlanSet::EMPTY));
                changed |= &old.symmetric_difference(new);
            }
        }
        changed
    }
}
