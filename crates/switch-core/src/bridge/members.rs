//! The bridge's ports, as workers read them. A change makes a new copy.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Policy, PortRole, VlanSet, Vlans};
use crate::PortId;

static DEFAULT: Policy = Policy {
    network: 0,
    wire: None,
    is_down: false,
    vlans: Vlans::Unnamed,
    allowed_sources: Vec::new(),
    is_isolated: false,
    side: PortRole::Guest,
};

#[derive(Clone, Default)]
pub(super) struct Members {
    /// By port. `None` is the default.
    policies: Arc<Vec<Option<Arc<Policy>>>>,
    /// By network: the VLANs that its ports name, if any.
    named: Arc<Vec<Option<Arc<VlanSet>>>>,
    /// By network: those among them that are named by ports which are not here.
    reserved: Arc<BTreeMap<u16, VlanSet>>,
    /// The ports that can receive, with their networks, in order of those.
    receivers: Vec<(u16, PortId)>,
}

impl Members {
    #[inline(always)]
    pub fn policy(&self, port: PortId) -> &Policy {
        self.policies.get(port.index()).and_then(Option::as_deref).unwrap_or(&DEFAULT)
    }

    #[inline(always)]
    pub fn named_vlans(&self, network: u16) -> Option<&VlanSet> {
        self.named.get(usize::from(network))?.as_deref()
    }

    /// Whether the port is on the bridge, in that VLAN of that network.
    pub fn is_in(&self, port: PortId, network: u16, vlan: u16) -> bool {
        let (policy, named) = (self.policy(port), self.named_vlans(network).unwrap_or(&VlanSet::EMPTY));
        policy.is_bridged() && policy.network == network && policy.vlans.leaves_tagged(vlan, named).is_some()
    }

    /// The ports that a flood in `network` may go to.
    pub fn receivers(&self, network: u16) -> impl Iterator<Item = PortId> {
        let first = self.receivers.partition_point(|&(other, _)| other < network);
        self.receivers[first..].iter().take_while(move |(other, _)| *other == network).map(|&(_, port)| port)
    }

    pub fn with_receiver(&self, port: PortId, is_receiving: bool) -> Self {
        let mut changed = self.clone();
        changed.receivers.retain(|&(_, other)| other != port);
        if is_receiving {
            let entry = (self.policy(port).network, port);
            changed.receivers.insert(changed.receivers.partition_point(|other| *other < entry), entry);
        }
        changed
    }

    pub fn with_policy(&self, port: PortId, policy: &Policy) -> Self {
        let mut policies = Vec::clone(&self.policies);
        policies.resize(policies.len().max(port.index() + 1), None);
        policies[port.index()] = (*policy != DEFAULT).then(|| Arc::new(policy.clone()));
        let is_receiving = self.receivers.iter().any(|&(_, other)| other == port);
        let mut changed = Self { policies: Arc::new(policies), ..self.clone() };
        let former = self.policy(port);
        if former.vlans.named() != VlanSet::EMPTY {
            changed.gather_named_vlans(former.network);
        }
        let mut named = policy.vlans.named();
        if named != VlanSet::EMPTY {
            changed.named_vlans(policy.network).into_iter().for_each(|others| named |= others);
            changed.set_named_vlans(policy.network, named);
        }
        changed.with_receiver(port, is_receiving)
    }

    pub fn reserved_vlans(&self, network: u16) -> &VlanSet {
        self.reserved.get(&network).unwrap_or(&VlanSet::EMPTY)
    }

    pub fn with_reserved_vlans(&self, network: u16, vlans: &VlanSet) -> Self {
        let mut changed = self.clone();
        match *vlans == VlanSet::EMPTY {
            true => Arc::make_mut(&mut changed.reserved).remove(&network),
            false => Arc::make_mut(&mut changed.reserved).insert(network, vlans.clone()),
        };
        changed.gather_named_vlans(network);
        changed
    }

    fn gather_named_vlans(&mut self, network: u16) {
        let mut named = self.reserved_vlans(network).clone();
        self.policies.iter().flatten().filter(|it| it.network == network).for_each(|it| named |= &it.vlans.named());
        self.set_named_vlans(network, named);
    }

    fn set_named_vlans(&mut self, network: u16, vlans: VlanSet) {
        let (named, network) = (Arc::make_mut(&mut self.named), usize::from(network));
        named.resize(named.len().max(network + 1), None);
        named[network] = (vlans != VlanSet::EMPTY).then(|| Arc::new(vlans));
    }
}
