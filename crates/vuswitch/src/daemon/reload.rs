//! SIGHUP: reads the config file again, and applies the difference.

use anyhow::{Context, Result, ensure};
use tracing::{info, warn};
use vuswitch_core::PortState;

use super::state::State;
use super::{Daemon, attach};
use crate::config::Config;
use crate::spec::{PolicySpec, PortSpec, SocketRole};

impl Daemon {
    /// Logs its outcome too.
    pub fn reload(&mut self) -> Result<()> {
        let outcome = self.read_and_apply();
        self.end_orphaned_captures();
        outcome.inspect_err(|error| format!("{error:#}").lines().for_each(|line| warn!("{line}")))
    }

    fn read_and_apply(&mut self) -> Result<()> {
        let path = self.roster.config_path.clone();
        let path = path.context("a reload changes nothing, because the switch was started without --config")?;
        let config = Config::load(&path, &self.roster.flags, &self.roster.flagged).and_then(|it| self.vet(it));
        let failures = self.apply(config.context("the config was not reloaded, and nothing has changed")?);
        let lines: String = failures.iter().map(|error| format!("\n{error:#}")).collect();
        ensure!(failures.is_empty(), "reloaded {path:?} in part: {} of its changes failed{lines}", failures.len());
        info!("reloaded {path:?}");
        Ok(())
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
                let listens_there = |other: &PortSpec| {
                    other.attachment.path == spec.attachment.path && other.attachment.role == SocketRole::Listen
                };
                if spec.attachment.kind.has_socket() && !self.ports.specs().any(listens_there) {
                    attach::endpoint(&spec.attachment)?;
                }
                ensure!(spec.attachment.group.is_none_or(is_ours), "the switch's user must be a member of that group");
                Ok(())
            };
            vet().with_context(|| format!("port {}", spec.name))?;
        }
        Ok(config)
    }

    /// The ends of the wires that are about to be made, cut or taken apart for a moment.
    fn ends_of_changing_wires(&self, new: &[PortSpec]) -> Vec<String> {
        let is_changing = |name: &str| match (self.ports.get(name), new.iter().find(|spec| spec.name == name)) {
            (Ok(old), Some(new)) => old.spec.attachment != new.attachment || old.spec.policy != new.policy,
            (_, new) => new.is_some() || self.roster.configured.iter().any(|it| it == name),
        };
        let wires = self.ports.specs().chain(new).filter_map(|it| Some([it.name.clone(), it.policy.peer.clone()?]));
        wires.filter(|ends| ends.iter().any(|end| is_changing(end))).flatten().collect()
    }

    /// Returns the changes that failed.
    fn apply(&mut self, Config { options, ports }: Config) -> Vec<anyhow::Error> {
        self.guard_loose_ends(self.ends_of_changing_wires(&ports));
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
                None if before.contains(&old.name) => {
                    outcomes.push(self.ports.remove(&old.name));
                    self.roster.state.iter_mut().for_each(|state| _ = state.forget(&old.name));
                }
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
        for spec in ports.iter().cloned() {
            self.overrule(&spec.name, "the config");
            outcomes.push(match self.ports.get(&spec.name).map(|entry| entry.spec == spec) {
                Ok(true) => Ok(()),
                Ok(false) => self.ports.change(spec),
                Err(_) => self.ports.add(spec),
            });
        }
        outcomes.extend(self.roster.state.as_ref().map(State::save));
        let failed = ports.into_iter().filter(|spec| self.ports.get(&spec.name).is_err());
        self.roster.jilted = failed.filter_map(|spec| spec.policy.peer).collect();
        self.guard_loose_ends([]);
        outcomes.into_iter().filter_map(Result::err).collect()
    }
}

/// Whether this user may give a file to the group.
fn is_ours(group: u32) -> bool {
    use rustix::process::{getegid, geteuid, getgroups};
    let mut groups = getgroups().unwrap_or_default().into_iter().chain([getegid()]);
    geteuid().is_root() || groups.any(|ours| ours.as_raw() == group)
}
