//! Reads the config file again, and applies what has changed in it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use tracing::{info, warn};
use vuswitch_core::PortState;

use super::ports::Entry;
use super::{Daemon, attach};
use crate::config::{Config, Options};
use crate::keys::{LinkState, Neighbours, PolicySpec, PortSpec, SocketRole, StoredPort, all_keys};

/// What a reload is to bring about.
struct Plan {
    options: Options,
    /// The file's ports, as it has them.
    configured: BTreeMap<String, StoredPort>,
    /// Those that should run, with what commands have changed and the file has not.
    wanted: Vec<PortSpec>,
}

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
        let config = Config::load(&path, &self.roster.flags, &self.roster.flagged).and_then(|it| self.plan(it));
        let failures = self.apply(config.context("the config was not reloaded, and nothing has changed")?);
        let lines: String = failures.iter().map(|error| format!("\n{error:#}")).collect();
        ensure!(failures.is_empty(), "reloaded {path:?} in part: {} of its changes failed{lines}", failures.len());
        info!("reloaded {path:?}");
        Ok(())
    }

    fn plan(&self, Config { options, ports }: Config) -> Result<Plan> {
        let options = self.roster.flags.clone().or(options);
        let (mut configured, mut wanted) = (BTreeMap::new(), Vec::new());
        let names: BTreeSet<_> = ports.iter().map(|spec| spec.name.clone()).collect();
        let gone = self.roster.configured.iter().filter(|(name, _)| !names.contains(*name));
        let renamed: BTreeMap<_, _> = gone.map(|(name, old)| (&old.path, name)).collect();
        for spec in ports {
            let (name, new) = (spec.name.clone(), spec.to_stored());
            let former = renamed.get(&new.path).filter(|_| !self.roster.configured.contains_key(&name));
            let former = former.map_or(&name, |former| former);
            match (self.roster.configured.get(former), self.ports.get(former).map(|entry| entry.spec.to_stored())) {
                (Some(old), Err(_)) if *old == new => {}
                (Some(old), Ok(running)) if running != *old => {
                    let spec = PortSpec::from_stored(&running.rebased(old, &new), &options.spec_context(None));
                    wanted.push(spec.context("the file disagrees with what `port set` has changed; undo that first")?);
                }
                _ => wanted.push(spec),
            }
            configured.insert(name, new);
        }
        let plan = Plan { options, configured, wanted };
        self.vet(&plan).map(|()| plan)
    }

    /// Finds what would fail half-way, before anything is changed.
    fn vet(&self, plan: &Plan) -> Result<()> {
        let is_the_configs = |name| self.roster.configured.contains_key(name) || plan.configured.contains_key(name);
        let mut others: Neighbours = self.ports.specs().filter(|spec| !is_the_configs(&spec.name)).collect();
        let workers = self.switch.workers();
        for spec in &plan.wanted {
            let mut vet = || {
                others.insert(spec)?;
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
        Ok(())
    }

    /// Returns the changes that failed.
    fn apply(&mut self, Plan { options, configured, wanted }: Plan) -> Vec<anyhow::Error> {
        self.options.strategy = options.strategy;
        if options != self.options {
            warn!("of the config's options, only strategy changes on a reload; the others need a restart");
        }
        self.ports.add_loose_ends(wanted.iter().filter_map(|spec| spec.policy.peer.clone()));
        self.reserve_vlans(wanted.clone());
        let before = std::mem::replace(&mut self.roster.configured, configured);
        let mut failures = self.make_way(&before, &wanted);
        let (mut placed, mut peers) = (Vec::new(), BTreeSet::new());
        for spec in wanted {
            let (name, old) = (spec.name.clone(), before.get(&spec.name));
            peers.extend(spec.policy.peer.clone());
            let new = &self.roster.configured[&name];
            let is_moved = |old: &StoredPort| {
                all_keys().any(|it| it.is_placing && old.settings.get(it.name) != new.settings.get(it.name))
            };
            placed.extend(old.is_some_and(is_moved).then(|| name.clone()));
            if old.is_none() {
                self.overrule(&name, "the config");
            }
            if let Err(error) = self.bring_about(spec) {
                // So that the next reload tries again.
                self.roster.configured.remove(&name);
                self.roster
                    .configured
                    .extend(old.filter(|_| self.ports.get(&name).is_ok()).map(|it| (name, it.clone())));
                failures.push(error);
            }
        }
        placed.iter().filter(|&name| !peers.contains(name)).for_each(|name| self.ports.place(name));
        self.warn_of_mixed_tenants(None);
        failures.extend(self.save_state().err());
        failures
    }

    /// Ports and wires that go, go first, so that their sockets and their peers are free for others.
    fn make_way(&mut self, before: &BTreeMap<String, StoredPort>, wanted: &[PortSpec]) -> Vec<anyhow::Error> {
        let mut outcomes = Vec::new();
        let gone: Vec<_> = before.keys().filter(|&name| !self.roster.configured.contains_key(name)).collect();
        for &name in &gone {
            outcomes.extend(self.ports.get(name).is_ok().then(|| self.ports.remove(name)));
            self.roster.state.iter_mut().for_each(|state| _ = state.forget(name));
        }
        gone.into_iter().for_each(|name| self.ports.place(name));
        let wires = Neighbours::from_iter(wanted);
        for new in wanted {
            let Ok(Entry { spec: old, port, .. }) = self.ports.get(&new.name) else { continue };
            if new.attachment != old.attachment {
                if old.attachment.kind.has_socket() && port.report().state != PortState::Waiting {
                    warn!("port {}: its guest must reconnect, because the config changes how it attaches", old.name);
                }
                outcomes.push(self.ports.remove(&new.name));
            } else if new.policy != old.policy && (old.policy.peer.is_some() || wires.partner(&new.name).is_some()) {
                let link = if old.policy.link == LinkState::Up { LinkState::Down } else { old.policy.link };
                let aside = PortSpec { policy: PolicySpec { link, ..PolicySpec::default() }, ..old.clone() };
                outcomes.push(self.ports.change(aside));
            }
        }
        outcomes.into_iter().filter_map(Result::err).collect()
    }

    fn bring_about(&mut self, spec: PortSpec) -> Result<()> {
        let (name, keys, stored) = (spec.name.clone(), spec.describe(), spec.to_stored());
        match self.ports.get(&name).map(|entry| entry.spec == spec && entry.spec.given.0 == spec.given.0) {
            Ok(true) => return Ok(()),
            Ok(false) => self.ports.change(spec).map(|()| info!("port {name}: changed to {keys}"))?,
            Err(_) => self.ports.add(spec).map(|()| info!("port {name}: added as {keys}"))?,
        }
        match self.roster.configured[&name] == stored {
            true => self.roster.state.iter_mut().for_each(|state| _ = state.forget(&name)),
            false => self.record(&name),
        }
        Ok(())
    }
}

/// Whether this user may give a file to the group.
fn is_ours(group: u32) -> bool {
    use rustix::process::{getegid, geteuid, getgroups};
    let mut groups = getgroups().unwrap_or_default().into_iter().chain([getegid()]);
    geteuid().is_root() || groups.any(|ours| ours.as_raw() == group)
}
