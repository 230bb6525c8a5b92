//! The ports that a switch has, or should have. It is plain data.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use indexmap::IndexMap;
use vuswitch_core::bridge::VlanSet;
use vuswitch_gateway::WantedGateway;
use vuswitch_keys::quoted;

use super::error::{Error, ErrorKind, invalid};
use crate::keys::{
    GatewayNetworks, LinkState, PortSpec, SpecContext, is_placing_key, normal_key, split_settings, wanted_gateway,
};

/// By the name of their network.
pub type NetworkVlans = BTreeMap<Option<String>, VlanSet>;

/// The ports that are on a wire, each with the other end if that exists.
pub type Wires<'a> = HashMap<&'a str, Option<&'a str>>;

/// The ports that are mirrored, each with the names of its mirrors.
pub type Mirrors<'a> = HashMap<&'a str, Vec<&'a str>>;

/// The ports of a switch, as [`Switch::change`](crate::Switch::change) lends them for editing.
#[derive(Clone, Default)]
pub struct PortSet {
    /// In the order in which they were added.
    specs: IndexMap<String, Arc<PortSpec>>,
    /// The ports that another has named as its peer. They stay off the bridge without it, until a key places them.
    pub(crate) wire_ends: BTreeSet<String>,
    /// The ports that are wanted, but could not start.
    pub(crate) left_out: BTreeMap<String, Arc<PortSpec>>,
    /// Their VLANs, which ports without VLAN keys stay out of.
    pub(super) reserved_vlans: NetworkVlans,
    /// The ports that last as long as a handle of the program's.
    pub(super) owned: BTreeSet<String>,
    pub(crate) context: SpecContext,
}

impl PortSet {
    pub(super) fn new(context: SpecContext) -> Self {
        Self { context, ..Self::default() }
    }

    /// The names of the ports, in the order in which they were added.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.specs.keys().map(String::as_str)
    }

    /// Adds a port from a spec, as `vuswitch port add` does, and returns its name. It succeeds if the port exists
    /// with the same keys.
    ///
    /// # Errors
    /// If the spec is not valid, or the name is taken.
    pub fn add(&mut self, spec: &str) -> Result<String, Error> {
        let spec = PortSpec::parse(spec, &self.context).map_err(invalid)?;
        let name = spec.name.clone();
        self.add_parsed(spec)?;
        Ok(name)
    }

    /// Changes a port's keys, as `vuswitch port set` does. Each of `settings` is `key=value`, or several joined by commas.
    ///
    /// # Errors
    /// If there is no such port, or a setting is not valid.
    pub fn set(&mut self, name: &str, settings: &[impl AsRef<str>]) -> Result<(), Error> {
        let settings = split_settings(&settings.iter().map(|it| it.as_ref().to_owned()).collect::<Vec<_>>());
        let spec = self.find(name)?.with(&self.context.resolve_all(&settings)).map_err(invalid)?;
        if spec.name != name {
            return Err(Error::new(
                ErrorKind::Invalid,
                "a port keeps its name; remove it, and add it with the new one",
            ));
        }
        let mut keys = settings.iter().filter_map(|setting| setting.split_once('='));
        if keys.any(|(key, _)| is_placing_key(&normal_key(key))) {
            self.wire_ends.remove(name);
        }
        self.insert(Arc::new(spec));
        Ok(())
    }

    /// Removes a port, or one that was left out. The other end of its wire then exchanges nothing.
    ///
    /// # Errors
    /// If there is no such port, or it is one that is removed by dropping its handle.
    pub fn remove(&mut self, name: &str) -> Result<(), Error> {
        if self.left_out.remove(name).is_none() {
            self.find(name)?;
        }
        if self.owned.contains(name) {
            return Err(Error::new(ErrorKind::Conflict, "it lasts as long as its handle; drop that").in_port(name));
        }
        self.specs.shift_remove(name);
        self.wire_ends.remove(name);
        Ok(())
    }

    pub(crate) fn add_parsed(&mut self, spec: PortSpec) -> Result<(), Error> {
        match self.get(&spec.name) {
            None => self.insert(Arc::new(spec)),
            Some(existing) if **existing == spec => {}
            Some(_) => return Err(name_taken(&spec.name)),
        }
        Ok(())
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Arc<PortSpec>> {
        self.specs.get(name)
    }

    /// Whether a port neither runs nor is wanted.
    pub(super) fn is_gone(&self, name: &str) -> bool {
        !self.specs.contains_key(name) && !self.left_out.contains_key(name)
    }

    pub(super) fn find(&self, name: &str) -> Result<&Arc<PortSpec>, Error> {
        let missing = || format!("there is no port {}; `vuswitch ports` lists them", quoted(name));
        self.get(name).ok_or_else(|| Error::new(ErrorKind::NotFound, missing()))
    }

    pub(crate) fn specs(&self) -> impl ExactSizeIterator<Item = &Arc<PortSpec>> + Clone {
        self.specs.values()
    }

    /// A port that is there already keeps its place in the order.
    pub(crate) fn insert(&mut self, spec: Arc<PortSpec>) {
        self.left_out.remove(&spec.name);
        self.specs.insert(spec.name.clone(), spec);
    }

    /// Removes the ports that are not wanted, whose names are then free of any wire.
    #[cfg(feature = "daemon")]
    pub(crate) fn retain(&mut self, is_wanted: impl Fn(&str) -> bool) {
        for name in self.specs.keys().filter(|name| !is_wanted(name)) {
            self.wire_ends.remove(name);
        }
        self.specs.retain(|name, _| is_wanted(name));
    }

    /// Leaves out ports that cannot start. Their peers stay off the bridge, and their VLANs stay closed.
    pub(super) fn leave_out(&mut self, failures: &[Error]) {
        let names: BTreeSet<_> = failures.iter().filter_map(Error::port).collect();
        let failed = || names.iter().filter_map(|&name| self.specs.get(name));
        self.wire_ends.extend(failed().filter_map(|spec| spec.policy.peer.clone()));
        add_named_vlans(&mut self.reserved_vlans, failed());
        self.left_out.extend(failed().map(|spec| (spec.name.clone(), spec.clone())));
        self.specs.retain(|name, _| !names.contains(&**name));
    }

    /// Brings `reserved_vlans` and `wire_ends` up to date.
    pub(super) fn finish_edit(&mut self) {
        self.reserved_vlans.clear();
        add_named_vlans(&mut self.reserved_vlans, self.left_out.values());
        let peers = self.specs.values().filter_map(|spec| spec.policy.peer.as_ref());
        self.wire_ends.extend(peers.filter(|&peer| self.specs.contains_key(peer)).cloned());
        self.wire_ends.retain(|name| !self.specs.get(name).is_some_and(|spec| spec.own().policy.is_placed()));
    }

    pub(super) fn wires(&self) -> Wires<'_> {
        let ends = self.wire_ends.iter().filter_map(|name| self.get(name));
        let mut wires: Wires =
            ends.filter(|spec| !spec.own().policy.is_placed()).map(|spec| (&*spec.name, None)).collect();
        for spec in self.specs() {
            let Some(peer) = spec.policy.peer.as_deref() else { continue };
            let exists = self.specs.contains_key(peer);
            wires.insert(&spec.name, exists.then_some(peer));
            if exists {
                wires.insert(peer, Some(&spec.name));
            }
        }
        wires
    }

    pub(super) fn gateways(&self, wires: &Wires<'_>) -> GatewayNetworks<'_> {
        GatewayNetworks::of(self.specs().map(|spec| &**spec).filter(|spec| !wires.contains_key(&*spec.name)))
    }

    /// Whether a port's untagged frames reach a gateway.
    #[cfg(feature = "daemon")]
    pub(crate) fn has_gateway(&self, name: &str) -> bool {
        if self.get(name).is_none_or(|spec| spec.policy.link != LinkState::Up || spec.policy.is_mirror()) {
            return false;
        }
        let wires = self.wires();
        match wires.get(name) {
            Some(peer) => {
                peer.and_then(|peer| self.get(peer)).is_some_and(|peer| peer.attachment.kind.gateway().is_some())
            }
            None => self.get(name).is_some_and(|spec| self.gateways(&wires).serving(spec).is_some()),
        }
    }

    pub(crate) fn wanted_gateways(&self) -> Vec<WantedGateway<'_>> {
        let mut wanted: HashMap<_, _> =
            self.specs().filter_map(|spec| Some((&*spec.name, wanted_gateway(spec)?))).collect();
        if !wanted.is_empty() {
            let networks = self.gateways(&self.wires());
            for spec in self.specs() {
                if let Some(address) = vuswitch_stages::only_address(&spec.feature_keys)
                    && let Some(gateway) = networks.serving(spec).and_then(|name| wanted.get_mut(name))
                {
                    gateway.guarded_addresses.insert(spec.name.clone(), address);
                }
            }
        }
        self.specs().filter_map(|spec| wanted.remove(&*spec.name)).collect()
    }

    /// A port whose link is down neither gives copies nor gets them.
    pub(super) fn mirrors(&self) -> Mirrors<'_> {
        let is_up = |spec: &&Arc<PortSpec>| spec.policy.link == LinkState::Up;
        let mut mirrors = Mirrors::new();
        for mirror in self.specs().filter(is_up) {
            for mirrored in mirror.policy.mirrored.iter().filter_map(|name| self.get(name)).filter(is_up) {
                mirrors.entry(&mirrored.name).or_default().push(&mirror.name);
            }
        }
        mirrors
    }
}

fn name_taken(name: &str) -> Error {
    let message = format!("there is a port {name} already; use another name=, or `vuswitch port set`");
    Error::new(ErrorKind::Conflict, message).in_port(name)
}

pub fn add_named_vlans<'a>(networks: &mut NetworkVlans, specs: impl Iterator<Item = &'a Arc<PortSpec>>) {
    for spec in specs.filter(|spec| spec.policy.has_vlans()) {
        *networks.entry(spec.policy.network.clone()).or_default() |= &spec.vlans().named();
    }
}

impl std::fmt::Debug for PortSet {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_set().entries(self.names()).finish()
    }
}
