//! The daemon's ports, by name.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tracing::warn;
use vuswitch_core::bridge::{Policy, VlanSet, Wire};
use vuswitch_core::{PortConfig, PortHandle, PortReport, PortState, SwitchCore};
use vuswitch_port_runtime::PortServer;

use super::attach::serve;
use super::doctor::Recent;
use super::limits::descriptor_shortage;
use crate::keys::{LinkState, Neighbours, PortSpec, quoted};

/// How long a command waits for a port's thread, which a hostile front end can hold up.
pub const PATIENCE: Duration = Duration::from_secs(2);
/// A device's thread that takes longer is busy opening it, and so has nothing to count.
const DEVICE_PATIENCE: Duration = Duration::from_millis(100);

pub struct Entry {
    pub spec: PortSpec,
    pub port: PortHandle,
    /// `None` while it is unplugged.
    pub server: Option<PortServer>,
    pub recent: Recent,
}

/// By the name of their network.
pub type NetworkVlans = BTreeMap<Option<String>, VlanSet>;

pub struct Ports {
    switch: SwitchCore,
    /// In the order in which they were added.
    entries: Vec<Entry>,
    neighbours: Neighbours,
    /// The names of ports whose wire has lost its other end. They stay off the bridge until a key places them.
    pub loose_ends: BTreeSet<String>,
    /// The VLANs that ports name which are not running, or not yet. Ports without VLAN keys stay out of them.
    reserved_vlans: NetworkVlans,
}

impl Ports {
    pub fn new(switch: SwitchCore) -> Self {
        Self {
            switch,
            entries: Vec::new(),
            neighbours: Neighbours::default(),
            loose_ends: BTreeSet::new(),
            reserved_vlans: BTreeMap::new(),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Entry> + Clone {
        self.entries.iter()
    }

    pub fn specs(&self) -> impl Iterator<Item = &PortSpec> + Clone {
        self.iter().map(|entry| &entry.spec)
    }

    /// Every port with its report. Setters that are slow to answer share one wait.
    pub fn reports(&self) -> impl Iterator<Item = (&Entry, PortReport)> {
        let devices = self.iter().filter(|entry| entry.spec.attachment.kind.interface().is_some());
        devices.filter_map(|entry| entry.server.as_ref()).for_each(|it| it.freeze().refresh_counters(DEVICE_PATIENCE));
        self.iter().zip(PortHandle::reports(self.iter().map(|entry| &entry.port)))
    }

    pub fn get(&self, name: &str) -> Result<&Entry> {
        Ok(&self.entries[self.position(name)?])
    }

    fn position(&self, name: &str) -> Result<usize> {
        let position = self.specs().position(|spec| spec.name == name);
        position.with_context(|| format!("there is no port {}; `vuswitch ports` lists them", quoted(name)))
    }

    pub fn add(&mut self, spec: PortSpec) -> Result<()> {
        let count = self.entries.len() + 1;
        let start =
            |port: &PortHandle, spec: &PortSpec| spec.is_plugged().then(|| serve(port, &spec.attachment)).transpose();
        self.add_with(spec, start).map_err(|error| match descriptor_shortage(count) {
            Some(shortage) => error.context(shortage),
            None => error,
        })?;
        if let Some(shortage) =
            descriptor_shortage(count).filter(|_| count == 1 || descriptor_shortage(count - 1).is_none())
        {
            warn!("{shortage}");
        }
        Ok(())
    }

    /// The port's policy is in force before `start` lets anybody connect.
    pub fn add_with(
        &mut self,
        spec: PortSpec,
        start: impl FnOnce(&PortHandle, &PortSpec) -> Result<Option<PortServer>>,
    ) -> Result<()> {
        let (name, position) = (spec.name.clone(), self.entries.len());
        self.neighbours.insert(&spec).with_context(|| format!("port {name}"))?;
        let port = self.switch.add_port(&name, spec.settings).inspect_err(|_| self.neighbours.remove(&name));
        let port = port.with_context(|| format!("port {name}"))?;
        let (server, recent) = Default::default();
        self.entries.push(Entry { spec, port, server, recent });
        self.enforce_policy(&name, None);
        let entry = &mut self.entries[position];
        match start(&entry.port, &entry.spec) {
            Ok(server) => entry.server = server,
            Err(error) => {
                self.take(position);
                return Err(error.context(format!("port {name}")));
            }
        }
        Ok(())
    }

    /// The port is off the bridge when this returns, and its peer is a loose end.
    pub fn remove(&mut self, name: &str) -> Result<()> {
        let position = self.position(name)?;
        self.loose_ends.extend(self.partner_of(position).filter(|partner| self.get(partner).is_ok()));
        self.take(position).port.log().info(format_args!("removed"));
        Ok(())
    }

    /// Takes back the last `add`.
    pub fn undo_add(&mut self) {
        self.take(self.entries.len() - 1);
    }

    fn take(&mut self, position: usize) -> Entry {
        self.entries[position].stop();
        let partner = self.partner_of(position);
        let entry = self.entries.remove(position);
        self.neighbours.remove(&entry.spec.name);
        // A front end can keep the port's thread, and so the port, alive, while its network's number goes to another.
        let policy = Policy { is_down: true, ..Policy::default() };
        let _ = self.switch.configure(vec![(entry.port.clone(), PortConfig { policy, ..PortConfig::default() })]);
        // The port's number may be another's as soon as it is dropped, so no wire may still lead to it.
        partner.inspect(|partner| self.enforce_policy(partner, None));
        entry
    }

    fn partner_of(&self, position: usize) -> Option<String> {
        self.neighbours.partner(&self.entries[position].spec.name).map(str::to_owned)
    }

    /// Gives the port of that name these settings: all of them, or none.
    pub fn change(&mut self, spec: PortSpec) -> Result<()> {
        let (position, name) = (self.position(&spec.name)?, spec.name.clone());
        let mut neighbours = self.neighbours.clone();
        neighbours.replace(&spec)?;
        let former_partner = self.partner_of(position);
        let (new, old) = (self.config(&spec), self.config(&self.entries[position].spec));
        let entry = &mut self.entries[position];
        let is_reattached = spec.attachment != entry.spec.attachment;
        let (was_plugged, is_plugged) = (entry.spec.is_plugged(), spec.is_plugged());
        if is_reattached
            && is_plugged
            && spec.attachment.kind.has_socket()
            && entry.port.report().state != PortState::Waiting
        {
            bail!("port {name} is connected, and that key cannot change under a guest; stop the guest first");
        }
        self.switch.configure(vec![(entry.port.clone(), new)])?.wait();
        if is_reattached || !is_plugged {
            entry.stop();
        }
        if is_plugged && entry.server.is_none() {
            let started = serve(&entry.port, &spec.attachment).map(|server| entry.server = Some(server));
            if let Err(error) = started.and_then(|()| entry.check_device()) {
                entry.stop();
                self.switch.configure(vec![(entry.port.clone(), old)])?.wait();
                entry.server = was_plugged.then(|| serve(&entry.port, &entry.spec.attachment)).transpose()?;
                return Err(error);
            }
        }
        entry.spec = spec;
        self.neighbours = neighbours;
        self.loose_ends.extend(former_partner.clone().filter(|partner| self.get(partner).is_ok()));
        self.enforce_policy(&name, former_partner);
        let entry = &mut self.entries[position];
        entry.recent.start_over(&entry.port.report());
        Ok(())
    }

    /// Keeps ports off the bridge whenever no port names them as its peer. They need not exist yet.
    pub fn add_loose_ends(&mut self, names: impl IntoIterator<Item = String>) {
        let new: Vec<_> = names.into_iter().filter(|name| self.loose_ends.insert(name.clone())).collect();
        new.iter().for_each(|name| self.enforce_policy(name, None));
    }

    /// For a port that has been told where it belongs, or is gone for good.
    pub fn place(&mut self, name: &str) {
        if self.loose_ends.remove(name) {
            self.enforce_policy(name, None);
        }
    }

    /// Forgets the loose ends that have a peer again, or a key that places them. No policy changes by that.
    pub fn prune_loose_ends(&mut self) {
        for PortSpec { name, policy, .. } in self.entries.iter().map(|entry| &entry.spec) {
            let placed = policy.is_placed().then_some(name);
            placed.into_iter().chain(&policy.peer).for_each(|name| _ = self.loose_ends.remove(name));
        }
    }

    pub fn reserve_vlans(&mut self, vlans: NetworkVlans) {
        self.switch
            .reserve_vlans(vlans.iter().map(|(name, it)| (self.switch.network(name.as_deref()), it.clone())).collect());
        self.reserved_vlans = vlans;
    }

    pub fn named_and_reserved_vlans(&self) -> NetworkVlans {
        let mut networks = named_vlans(self.specs());
        self.reserved_vlans.iter().for_each(|(name, vlans)| *networks.entry(name.clone()).or_default() |= vlans);
        networks
    }

    /// Puts the ports in the order of these names.
    pub fn sort(&mut self, names: &[String]) {
        let places: HashMap<_, _> = names.iter().zip(0..).collect();
        self.entries.sort_by_cached_key(|entry| places.get(&entry.spec.name).copied().unwrap_or(usize::MAX));
    }

    /// Returns once a port's policy is in force, and that of its present and its former partner.
    fn enforce_policy(&self, name: &str, former_partner: Option<String>) {
        let partner = self.position(name).ok().and_then(|position| self.partner_of(position));
        let names = [Some(name), partner.as_deref(), former_partner.as_deref()];
        let entries = names.into_iter().flatten().filter_map(|name| self.get(name).ok());
        let changes = entries.map(|entry| (entry.port.clone(), self.config(&entry.spec)));
        let _ = self.switch.configure(changes.collect());
    }

    fn config(&self, spec: &PortSpec) -> PortConfig {
        let policy = &spec.policy;
        let wire_to = |partner| self.get(partner).map_or(Wire::Loose, |entry| Wire::To(entry.port.id()));
        let is_loose_end = self.loose_ends.contains(&spec.name) && !policy.is_placed();
        let wire = self.neighbours.partner(&spec.name).map(wire_to).or(is_loose_end.then_some(Wire::Loose));
        let policy = Policy {
            network: self.switch.network(policy.network.as_deref()),
            identity: spec.identity(),
            wire,
            is_down: policy.link != LinkState::Up,
            vlans: spec.vlans(),
            allowed_sources: policy.allowed_sources.clone(),
            is_isolated: policy.is_isolated,
            role: spec.attachment.kind.side(),
        };
        let stages = self.get(&spec.name).map(|entry| vuswitch_stages::build(&entry.port, &spec.given.0));
        PortConfig { settings: spec.settings, policy, stages: stages.unwrap_or_default() }
    }

    pub fn mark_drops(&mut self, mark: fn(&mut Recent, &PortReport)) {
        let reports = PortHandle::reports(self.iter().map(|entry| &entry.port));
        self.entries.iter_mut().zip(reports).for_each(|(entry, report)| mark(&mut entry.recent, &report));
    }

    /// Removes every socket, and waits for nothing.
    pub fn close_all(&mut self) {
        self.entries.iter_mut().for_each(|entry| entry.server = None);
    }
}

impl Entry {
    /// Fails if its device did not open, for a cause that whoever gave the command has to mend.
    pub fn check_device(&self) -> Result<()> {
        match self.server.as_ref().and_then(PortServer::first_failure) {
            Some(error) if !matches!(error, vuswitch_port_runtime::OpenError::Absent(_)) => {
                bail!("port {}: {error}", self.spec.name)
            }
            _ => Ok(()),
        }
    }

    fn stop(&mut self) {
        if self.server.take().is_some_and(|server| !server.stop(PATIENCE)) {
            let delay = "its front end delays the disconnection, which goes on in the background";
            self.port.log().warn(format_args!("{delay}"));
        }
    }
}

/// The VLANs that these ports name.
pub fn named_vlans<'a>(specs: impl Iterator<Item = &'a PortSpec>) -> NetworkVlans {
    let mut networks = NetworkVlans::new();
    for spec in specs.filter(|spec| spec.policy.has_vlans()) {
        *networks.entry(spec.policy.network.clone()).or_default() |= &spec.vlans().named();
    }
    networks
}
