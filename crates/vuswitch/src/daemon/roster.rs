//! Where ports come from: flags, the config file and the control socket, and which of them wins.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use tracing::{info, warn};

use super::ports::named_vlans;
use super::state::{Change, State};
use super::{Daemon, reach};
use crate::config::Options;
use crate::keys::{PortSpec, StoredPort, is_placing_key, normal_key, split_settings};

#[derive(Default)]
pub struct Roster {
    /// The options that were given as flags.
    pub flags: Options,
    pub flagged: Vec<PortSpec>,
    pub config_path: Option<PathBuf>,
    /// The config file's ports by name, as they were when it was last applied.
    pub configured: BTreeMap<String, StoredPort>,
    pub state: Option<State>,
}

impl Daemon {
    /// Adds the ports of a new switch.
    pub fn populate(&mut self, configured: Vec<PortSpec>) -> Result<()> {
        self.roster.configured = configured.iter().map(|spec| (spec.name.clone(), spec.to_stored())).collect();
        let (context, mut flagged, mut saved) =
            (self.options.spec_context(None), self.roster.flagged.clone(), Vec::new());
        for change in self.roster.state.iter().flat_map(|state| state.changes.clone()).collect::<Vec<_>>() {
            let flag = flagged.iter().position(|spec| spec.name == change.name);
            if self.roster.configured.contains_key(&change.name) {
                self.overrule(&change.name, "the config");
            } else if flag.is_some_and(|flag| Some(flagged[flag].to_stored()) != change.overrides) {
                self.overrule(&change.name, "the --port flag");
            } else {
                flag.map(|flag| flagged.remove(flag));
                saved.extend(change.port.map(|port| PortSpec::from_stored(&port, &context)));
            }
        }
        let stored =
            self.roster.state.iter().flat_map(|state| &state.changes).filter_map(|it| it.port.as_ref()?.peer());
        let peers = configured.iter().chain(&flagged).filter_map(|spec| spec.policy.peer.as_deref()).chain(stored);
        let is_placed = |spec: &&PortSpec| spec.given.0.keys().any(|key| is_placing_key(key));
        let placed: HashSet<_> = configured.iter().chain(&flagged).filter(is_placed).map(|spec| &spec.name).collect();
        let former = self.roster.state.iter().flat_map(|state| &state.loose_ends).filter(|name| !placed.contains(name));
        self.ports.add_loose_ends(peers.map(str::to_owned).chain(former.cloned()));
        self.reserve_vlans(configured.iter().chain(&flagged).cloned().collect());
        configured.into_iter().chain(flagged).try_for_each(|spec| self.ports.add(spec))?;
        for spec in saved {
            let pin = spec.as_ref().ok().and_then(|spec| spec.settings.worker);
            while pin.is_some_and(|pin| self.switch.workers().iter().all(|worker| worker.id != pin)) {
                self.switch.add_worker(None)?;
            }
            if let Err(error) = spec.map_err(Into::into).and_then(|spec| self.ports.add(spec)) {
                warn!("a saved port cannot start, and stays in the state file: {error:#}");
            }
        }
        self.warn_of_mixed_tenants(None);
        self.save_state()
    }

    pub(super) fn save_state(&mut self) -> Result<()> {
        self.ports.prune_loose_ends();
        self.reserve_vlans(Vec::new());
        let Some(state) = &mut self.roster.state else { return Ok(()) };
        // The next start may find a wire's other end gone from the config.
        let peers: HashSet<_> = self.ports.specs().filter_map(|spec| spec.policy.peer.as_ref()).collect();
        let ends = self.ports.specs().filter(|spec| peers.contains(&spec.name) && !spec.policy.is_placed());
        state.loose_ends = ends.map(|spec| &spec.name).chain(&self.ports.loose_ends).cloned().collect();
        state.save()
    }

    /// Has the VLANs of these ports count as named, and those of the saved ports that are not running.
    pub(super) fn reserve_vlans(&mut self, mut specs: Vec<PortSpec>) {
        let running: HashSet<_> = self.ports.specs().map(|spec| &spec.name).collect();
        let dormant =
            self.roster.state.iter().flat_map(|state| &state.changes).filter(|it| !running.contains(&it.name));
        for mut port in dormant.filter_map(|change| change.port.clone()) {
            // The other keys may be why it cannot start.
            port.settings.retain(|key, _| key == crate::keys::NAME.info.name || is_placing_key(key));
            specs.extend(PortSpec::from_stored(&port, &self.options.spec_context(None)));
        }
        self.ports.reserve_vlans(named_vlans(specs.iter()));
    }

    /// For one port, or all.
    pub(super) fn warn_of_mixed_tenants(&self, name: Option<&str>) {
        if name.is_some_and(|name| self.ports.get(name).is_ok_and(|it| it.spec.attachment.tenant.is_none())) {
            return;
        }
        let concerns = |ports: &[&PortSpec; 2]| name.is_none_or(|name| ports.iter().any(|port| port.name == name));
        for ports in reach::mixed_tenants(&self.ports).into_iter().filter(concerns).take(10) {
            warn!("port {}: {}", ports[0].name, reach::describe_mixed_tenants(ports[1]));
        }
    }

    /// Drops a port's saved change, and says so.
    pub(super) fn overrule(&mut self, name: &str, winner: &str) {
        let Some(state) = &mut self.roster.state else { return };
        if let Some(change) = state.changes.iter().find(|change| change.name == name) {
            let saved = serde_json::to_string(&change.port).unwrap_or_default();
            warn!("port {name}: {winner} wins over the state file, which had {saved}");
            state.forget(name);
        }
    }

    /// Succeeds if the port exists with the same settings.
    pub fn add_port(&mut self, spec: PortSpec) -> Result<()> {
        let name = spec.name.clone();
        if !self.ports.specs().any(|other| *other == spec) {
            self.ports.add(spec)?;
            self.ports.get(&name)?.check_device().inspect_err(|_| self.ports.undo_add())?;
            info!("port {name}: added as {}", self.ports.get(&name)?.spec.describe());
            self.warn_of_mixed_tenants(Some(&name));
        } else if self.roster.configured.contains_key(&name) {
            return Ok(());
        }
        self.remember(&name)
    }

    pub fn remove_port(&mut self, name: &str) -> Result<()> {
        let is_dormant = self.ports.get(name).is_err()
            && self.roster.state.iter().flat_map(|state| &state.changes).any(|it| it.name == name && it.port.is_some());
        if !is_dormant {
            self.ports.remove(name)?;
        }
        self.ports.place(name);
        self.remember(name)
    }

    pub fn set_port(&mut self, name: &str, settings: &[String]) -> Result<()> {
        let settings = split_settings(settings);
        let spec = self.ports.get(name)?.spec.with(&settings)?;
        ensure!(spec.name == name, "a port keeps its name; remove it, and add it with the new one");
        self.ports.change(spec)?;
        let keys = settings.iter().filter_map(|setting| setting.split_once('='));
        if keys.into_iter().any(|(key, _)| is_placing_key(&normal_key(key))) {
            self.ports.place(name);
        }
        info!("port {name}: set {:?}", settings.join(","));
        self.warn_of_mixed_tenants(Some(name));
        self.remember(name)
    }

    fn remember(&mut self, name: &str) -> Result<()> {
        self.record(name);
        self.save_state().context("the change is in force, but will not survive a restart")
    }

    pub(super) fn record(&mut self, name: &str) {
        let Some(state) = &mut self.roster.state else { return };
        let port = self.ports.get(name).ok().map(|entry| entry.spec.to_stored());
        let overrides = self.roster.flagged.iter().find(|spec| spec.name == name).map(PortSpec::to_stored);
        state.record(Change { name: name.to_owned(), port, overrides });
    }
}
