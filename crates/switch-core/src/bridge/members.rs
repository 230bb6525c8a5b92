//! The bridge's ports, as workers read them. A change makes a new copy.

use std::sync::Arc;

use super::{Policy, Side};
use crate::PortId;

static DEFAULT: Policy = Policy {
    network: 0,
    wire: None,
    is_down: false,
    vlans: None,
    allowed_sources: Vec::new(),
    is_isolated: false,
    side: Side::Guest,
};

#[derive(Clone, Default)]
pub(super) struct Members {
    /// By port. `None` is the default.
    policies: Arc<Vec<Option<Arc<Policy>>>>,
    /// The ports that can receive, with their networks, in order of those.
    receivers: Vec<(u16, PortId)>,
}

impl Members {
    #[inline(always)]
    pub fn policy(&self, port: PortId) -> &Policy {
        self.policies.get(port.index()).and_then(Option::as_deref).unwrap_or(&DEFAULT)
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
        Self { policies: Arc::new(policies), receivers: self.receivers.clone() }.with_receiver(port, is_receiving)
    }
}
