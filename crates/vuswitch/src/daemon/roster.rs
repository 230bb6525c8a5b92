//! Where ports come from: flags, the config file and the control socket, and which of them wins.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use tracing::{info, warn};
use vuswitch_core::PortState;

use super::state::{Change, State};
use super::{Daemon, attach};
use crate::config::{Config, Options};
use crate::spec::{PolicySpec, PortSpec};

#[derive(Default)]
pub struct Roster {
    /// The options that were given as flags.
    pub flags: Options,
    pub flagged: Vec<PortSpec>,
    pub config_path: Option<PathBuf>,
    /// The names of the config file's ports, when it was last read.
    pub configured: Vec<String>,
    pub state: Option<State>,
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
                saved.extend(change.port.map(|port| PortSpec::from_stored(&port, strategy)).transpose()?);
            }
        }
        configured.into_iter().chain(flagged).try_for_each(|spec| self.ports.add(spec))?;
        for spec in saved {
            while spec.settings.worker.is_some_and(|pin| self.switch.workers().iter().all(|worker| worker.id != pin)) {
                self.switch.add_worker(None)?;
            }
            if let Err(error) = self.ports.add(spec) {
                warn!("a saved port cannot start, and stays in the state file: {error:#}");
            }
        }
        self.roster.state.as_ref().map_or(Ok(()), State::save)
    }

    /// Drops a port's saved change, and says so.
    fn overrule(&mut self, name: &str, winner: &str) {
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
        state.save().context("the change is in force, but will not survive a restart")
    }

    /// Reads the config file again, and applies the difference.
    pub fn reload(&mut self) {
        let Some(path) = self.roster.config_path.clone() else {
            return info!("SIGHUP changes nothing, because the switch was started without --config");
        };
        match Config::load(&path, self.roster.flags.strategy, &self.roster.flagged).and_then(|it| self.vet(it)) {
            Ok(config) => {
                self.apply(config);
                info!("reloaded {path:?}");
            }
            Err(error) => format!("the config was not reloaded, and nothing has changed: {error:#}")
                .lines()
                .for_each(|line| warn!("{line}")),
        }
    }

    /// Finds what would fail half-way, before anything is changed.
    fn vet(&self, config: Config) -> Result<Config> {
        let is_the_configs =
            |name: &String| self.roster.configured.contains(name) || config.ports.iter().any(|it| it.name == *name);
        let others: Vec<_> = self.ports.specs().filter(|spec| !is_the_configs(&spec.name)).collect();
        let workers = self.switch.workers();
        for spec in &config.ports {
            let vet = || {
                spec.check_beside(others.iter().copied())?;
                let pin = spec.settings.worker.filter(|&pin| workers.iter().all(|worker| worker.id != pin));
                ensure!(pin.is_none(), "there is no such worker; add it with `vuswitch workers add`");
                let is_new = !self.ports.specs().any(|other| other.attachment.path == spec.attachment.path);
                if is_new && spec.attachment.kind.has_socket() {
                    attach::endpoint(&spec.attachment)?;
                }
                Ok(())
            };
            vet().with_context(|| format!("port {}", spec.name))?;
        }
        Ok(config)
    }

    fn apply(&mut self, Config { options, ports }: Config) {
        let options = self.roster.flags.clone().or(options);
        self.options.strategy = options.strategy;
        if options != self.options {
            warn!("of the config's options, only strategy changes on a reload; the others need a restart");
        }
        let before = std::mem::replace(&mut self.roster.configured, ports.iter().map(|it| it.name.clone()).collect());
        let mut outcomes = Vec::new();
        // Ports and wires that go, go first, so that their sockets and their peers are free for others.
        for old in self.ports.specs().cloned().collect::<Vec<_>>() {
            match ports.iter().find(|new| new.name == old.name) {
                None if before.contains(&old.name) => outcomes.push(self.remove_port(&old.name)),
                Some(new) if new.attachment != old.attachment => {
                    let state = self.ports.get(&old.name).map(|entry| entry.port.report().state);
                    if old.attachment.kind.has_socket() && state.is_ok_and(|state| state != PortState::Waiting) {
                        warn!(
                            "port {}: its guest must reconnect, because the config changes how it attaches",
                            old.name
                        );
                    }
                    outcomes.push(self.ports.remove(&old.name));
                }
                Some(new)
                    if new.policy != old.policy
                        && (old.policy.peer.is_some() || new.partner(ports.iter()).is_some()) =>
                {
                    let policy = PolicySpec { is_down: true, ..PolicySpec::default() };
                    outcomes.push(self.ports.change(PortSpec { policy, ..old }));
                }
                _ => {}
            }
        }
        for spec in ports {
            self.overrule(&spec.name, "the config");
            outcomes.push(match self.ports.get(&spec.name).map(|entry| entry.spec == spec) {
                Ok(true) => Ok(()),
                Ok(false) => self.ports.change(spec),
                Err(_) => self.ports.add(spec),
            });
        }
        outcomes.extend(self.roster.state.as_ref().map(State::save));
        outcomes.into_iter().filter_map(Result::err).for_each(|error| warn!("{error:#}"));
    }
}
