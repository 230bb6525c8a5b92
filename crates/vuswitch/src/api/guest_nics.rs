//! Finds the NIC of a vsock port's guest, whose keys its lanes and RDMA must not pass by.

use std::collections::HashMap;
use std::net::Ipv4Addr;

use vuswitch_keys::values;

use super::port_set::PortSet;
use crate::keys::{LinkState, PortSpec};

/// Of the features' keys, these say nothing of the connections between two addresses.
const HARMLESS_KEYS: [&str; 5] = ["allow-ip", "router", "snooping", "flood-rate", "seed"];

/// The ports to which `lease=` or `allow-ip=` gives an address, by their network and that address.
pub struct GuestNics<'p>(HashMap<(Option<&'p str>, Ipv4Addr), &'p PortSpec>);

impl<'p> GuestNics<'p> {
    pub fn of(ports: &'p PortSet) -> Self {
        let mut nics = HashMap::new();
        for spec in ports.specs() {
            let allowed = spec.feature_keys.get("allow-ip").into_iter().flat_map(|list| values::items(list));
            let allowed = allowed.filter_map(|item| Some((item.trim_end_matches("/32").parse().ok()?, &**spec)));
            let leases = spec.attachment.kind.gateway().into_iter().flat_map(|gateway| gateway.fixed_leases());
            let leased = leases.filter_map(|(port, &address)| Some((address, &**ports.get(port)?)));
            nics.extend(allowed.chain(leased).map(|(address, nic)| ((spec.policy.network.as_deref(), address), nic)));
        }
        Self(nics)
    }

    pub fn beside(&self, vsock: &'p PortSpec) -> Option<&'p PortSpec> {
        let settings = vsock.attachment.kind.vsock().filter(|settings| settings.has_address())?;
        self.0.get(&(vsock.policy.network.as_deref(), settings.cid.into())).copied()
    }
}

/// A key of the NIC that only its frames can obey.
pub fn key_passed_by<'p>(nic: &'p PortSpec, vsock: &PortSpec) -> Option<&'p str> {
    let of_core = [
        ("link", nic.policy.link != LinkState::Up),
        ("vlan", nic.policy.vlan.is_some()),
        ("qinq", nic.policy.qinq.is_some()),
        ("trunk", nic.given.0.get("trunk").is_some_and(|value| !values::is_off(value))),
        ("peer", nic.policy.peer.is_some()),
        ("send-rate", nic.settings.send_rate.is_some() && vsock.settings.send_rate.is_none()),
    ];
    let of_features = nic.feature_keys.iter().map(|(key, value)| {
        let is_in_force = !values::is_off(value) && !value.eq_ignore_ascii_case("all");
        (&**key, is_in_force && !HARMLESS_KEYS.contains(&&**key))
    });
    of_core.into_iter().chain(of_features).find_map(|(key, is_passed_by)| is_passed_by.then_some(key))
}
