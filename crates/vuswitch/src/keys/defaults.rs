//! The keys that every guest's port has unless it says otherwise.

use std::collections::BTreeMap;
use std::sync::Arc;

use vuswitch_keys::{KeyError, ensure, values};

use super::attachment::{GROUP, SETTER, SocketRole};
use super::policy::{MAC, MIRROR, PEER, QINQ, TRUNK, Trunk, VLAN};
use super::spec::{DefaultKeys, NAME, PortSpec};
use super::strategy::StrategyName;
use super::table::find_key;

/// No two ports could share these.
const OF_ONE_PORT: [&str; 4] = [NAME.info.name, MAC.info.name, PEER.info.name, MIRROR.info.name];

impl DefaultKeys {
    pub fn settings(&self) -> &BTreeMap<String, String> {
        &self.0
    }

    /// `guest` is a port without keys, which checks the value.
    pub(super) fn set_as_for(&mut self, mut guest: PortSpec, key: &str, value: &str) -> Result<(), KeyError> {
        ensure!(!OF_ONE_PORT.contains(&key), "it cannot be the same for every port; give it to each port");
        guest.set(key, value)?;
        Arc::make_mut(&mut self.0).extend(guest.given.0);
        Ok(())
    }
}

impl PortSpec {
    /// For a port that has only its own keys.
    pub(super) fn take_defaults(self) -> Result<Self, KeyError> {
        let mut whole = self.clone();
        // Whether a setter has a use depends on the strategy, which may be a default too.
        let (last, first): (Vec<_>, Vec<_>) = self.defaults.0.iter().partition(|(key, _)| *key == SETTER.info.name);
        for (key, value) in first.into_iter().chain(last) {
            let has_no_setter = key == SETTER.info.name && whole.attachment.strategy != StrategyName::S2h;
            if !self.overrules(key) && !has_no_setter {
                whole.set(key, value).map_err(|error| error.within(format_args!("the default for {key}")))?;
            }
        }
        if whole.given.0.len() > self.given.0.len() {
            whole.without_defaults = Some(Arc::new(self));
        }
        Ok(whole)
    }

    /// A vsock port that has joined a network must open no way round what all guests are meant to obey.
    pub(super) fn check_no_default_is_passed_by(&self) -> Result<(), KeyError> {
        let limits_reach = |(key, value): &(&String, &String)| {
            let is_filter = vuswitch_stages::FILTER_KEYS.contains(&&***key) && !value.eq_ignore_ascii_case("all");
            (is_filter || [VLAN, TRUNK, QINQ].iter().any(|vlan| vlan.info.name == *key)) && !values::is_off(value)
        };
        match self.vsock_network().and(self.defaults.0.iter().find(limits_reach)) {
            Some((key, _)) => Err(KeyError::new(format_args!(
                "its streams would pass by the default for {key}; move that key from the defaults to the ports that need \
                 it, or leave out network=, lanes= and rdma="
            ))),
            None => Ok(()),
        }
    }

    /// Whether the port has that key, or leaves no room for it.
    fn overrules(&self, key: &str) -> bool {
        let policy = &self.policy;
        self.given.0.contains_key(key)
            || find_key(key).is_some_and(|key| !key.suits(self.attachment.kind.port_kind()))
            || policy.qinq.is_some() && [VLAN.info.name, TRUNK.info.name].contains(&key)
            || (policy.vlan.is_some() || policy.trunk != Trunk::None) && key == QINQ.info.name
            || self.attachment.role == SocketRole::Connect && key == GROUP.info.name
            // Guards and links that are meant for guests would hold back its copies.
            || policy.is_mirror() && vuswitch_stages::keys().any(|feature| feature.name == key)
    }
}
