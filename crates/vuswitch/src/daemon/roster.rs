//! Where ports come from: flags, the config file and the control socket, and which of them wins.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use tracing::warn;

use super::Daemon;
use super::state::{Change, State};
use crate::config::Options;
use crate::spec::PortSpec;

#[derive(Default)]
pub struct Roster {
    /// The options that were given as flags.
    pub flags: Options,
    pub flagged: Vec<PortSpec>,
    pub config_path: Option<PathBuf>,
    /// The names of the config file's ports, when it was last read.
    pub configured: Vec<String>,
    pub state: Option<State>,
    /// The peers of the config's ports that the last reload could not start.
    pub jilted: Vec<String>,
}

impl Daemon {
    /// Adds the ports of a new switch.
    pub fn populate(&mut self, configured: Vec<PortSpec>) -> Result<()> {
        self.roster.configured = configured.iter().map(|spec| spec.name.clone()).collect();
        let (strategy, mut flagged, mut saved) = (self.strategy(), self.roster.flagged.clone(), Vec::new());
        for change in self.roster.state.iter().flat_map(|state| state.changes.clone()).collect::<Vec<_>>() {
            let flag = flagged.iter().position(|spec| spec.name == change.name);
            if self.roster.configured.contains(&change.name) {
                self.overrule(&change.name, "the config");
            } else if flag.is_some_and(|flag| Some(flagged[flag].to_stored()) != change.overrides) {
                self.overrule(&change.name, "the --port flag");
            } else {
                flag.map(|flag| flagged.remove(flag));
                saved.extend(change.port.map(|port| PortSpec::from_stored(&port, strategy)));
            }
        }
        self.guard_loose_ends(configured.iter().chain(&flagged).filter_map(|spec| spec.policy.peer.clone()));
        configured.into_iter().chain(flagged).try_for_each(|spec| self.ports.add(spec))?;
        for spec in saved {
            let pin = spec.as_ref().ok().and_then(|spec| spec.settings.worker);
            while pin.is_some_and(|pin| self.switch.workers().iter().all(|worker| worker.id != pin)) {
                self.switch.add_worker(None)?;
            }
            if let Err(error) = spec.and_then(|spec| self.ports.add(spec)) {
                warn!("a saved port cannot start, and stays in the state file: {error:#}");
            }
        }
        self.guard_loose_ends([]);
        self.roster.state.as_ref().map_or(Ok(()), State::save)
    }

    /// Keeps these ports off the bridge, and the peers of ports that should run and do not.
    pub fn guard_loose_ends(&mut self, names: impl IntoIterator<Item = String>) {
        let changes = self.roster.state.iter().flat_map(|state| &state.changes);
        let saved = changes.filter_map(|change| Some((&change.name, change.port.as_ref()?.peer()?)));
        let deserted = saved.filter(|(name, _)| self.ports.get(name).is_err()).map(|(_, peer)| peer.to_owned());
        self.ports.set_loose_ends(deserted.chain(self.roster.jilted.iter().cloned()).chain(names).collect());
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
            self.ports.get(&name)?.check_device().or_else(|error| self.ports.remove(&name).and(Err(error)))?;
        } else if self.roster.configured.contains(&name) {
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
        self.remember(name)
    }

    pub fn set_port(&mut self, name: &str, settings: &[String]) -> Result<()> {
        let spec = self.ports.get(name)?.spec.with(settings)?;
        ensure!(spec.name == name, "a port keeps its name; remove it, and add it with the new one");
        self.ports.change(spec)?;
        self.remember(name)
    }

    fn remember(&mut self, name: &str) -> Result<()> {
        let Some(state) = &mut self.roster.state else { return Ok(()) };
        let port = self.ports.get(name).ok().map(|entry| entry.spec.to_stored());
        let overrides = self.roster.flagged.iter().find(|spec| spec.name == name).map(PortSpec::to_stored);
        state.record(Change { name: name.to_owned(), port, overrides });
        let outcome = state.save().context("the change is in force, but will not survive a restart");
        self.guard_loose_ends([]);
        outcome
    }
}
