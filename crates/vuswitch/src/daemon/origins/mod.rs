//! Where ports come from: flags, the config file and commands, and which of them wins. Everything here is pure.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use indexmap::IndexMap;

use super::state::{SavedChange, spec_of_saved};
use crate::api::PortSet;
use crate::keys::{DefaultKeys, PortSpec, SpecContext, StoredPort, is_placing_key};

type SpecsByName = IndexMap<String, Arc<PortSpec>>;

#[derive(Clone, Default)]
pub struct PortOrigins {
    flags: SpecsByName,
    /// As the file was when it was last applied.
    config: SpecsByName,
    /// What commands have made of ports, where that differs from the above. `None`: they removed it.
    commands: IndexMap<String, Option<Arc<PortSpec>>>,
    /// The ports that could not start.
    pub failed: BTreeSet<String>,
}

/// What follows from a new config file, besides its ports.
#[derive(Default)]
pub struct ConfigEffects {
    /// The ports for which it changes a key that says where they belong.
    pub placed: Vec<String>,
    /// A sentence for each command that it overrules.
    pub warnings: Vec<String>,
}

impl PortOrigins {
    pub fn new(flags: Vec<PortSpec>, config: Vec<PortSpec>) -> Result<Self> {
        let mut names = BTreeSet::new();
        for PortSpec { name, .. } in config.iter().chain(&flags) {
            ensure!(names.insert(name), "there is a port {name} already; give the second one another name=");
        }
        let by_name = |specs: Vec<PortSpec>| specs.into_iter().map(|it| (it.name.clone(), Arc::new(it))).collect();
        Ok(Self { flags: by_name(flags), config: by_name(config), ..Self::default() })
    }

    /// The ports that should run. `running` gives their order, and the wires that have lost an end.
    pub fn wanted(&self, running: &PortSet) -> PortSet {
        let mut wanted = running.clone();
        wanted.retain(|name| self.spec(name).is_some() && !self.failed.contains(name));
        // Saved ports come last, so that a clash with the config or a flag is theirs.
        let untouched = self.given().filter(|spec| !self.commands.contains_key(&spec.name));
        for spec in untouched.chain(self.commanded()) {
            if !self.failed.contains(&spec.name) {
                wanted.insert(spec.clone());
            }
        }
        wanted.left_out =
            self.failed.iter().filter_map(|name| Some((name.clone(), self.spec(name)?.clone()))).collect();
        wanted
    }

    /// Call once the wanted ports have been applied.
    pub fn note_failures(&mut self, running: &PortSet) {
        let names = self.given().map(|spec| &spec.name).chain(self.commands.keys());
        let absent = names.filter(|name| running.get(name).is_none() && self.spec(name).is_some());
        let absent: Vec<_> = absent.cloned().collect();
        self.failed.extend(absent);
    }

    pub fn spec(&self, name: &str) -> Option<&Arc<PortSpec>> {
        self.commands.get(name).map_or_else(|| self.config.get(name).or(self.flags.get(name)), Option::as_ref)
    }

    /// The config's ports and the flags', whatever commands have made of them.
    pub fn given(&self) -> impl Iterator<Item = &Arc<PortSpec>> {
        self.config.values().chain(self.flags.values())
    }

    pub fn commanded(&self) -> impl Iterator<Item = &Arc<PortSpec>> {
        self.commands.values().flatten()
    }

    pub fn flagged(&self) -> Vec<PortSpec> {
        self.flags.values().map(|spec| PortSpec::clone(spec)).collect()
    }

    pub fn is_configured(&self, name: &str) -> bool {
        self.config.contains_key(name)
    }

    pub fn is_commanded(&self, name: &str) -> bool {
        self.commands.contains_key(name)
    }

    /// Notes what a command has made of a port.
    pub fn record(&mut self, name: &str, spec: Option<&Arc<PortSpec>>) {
        if self.failed.remove(name) {
            // The next reload takes the config's port for a new one, and tries it again.
            self.config.shift_remove(name);
        }
        let given = self.config.get_mut(name).or(self.flags.get_mut(name));
        if given.as_ref().map(|it| it.to_stored()) != spec.map(|it| it.to_stored()) {
            self.commands.insert(name.to_owned(), spec.cloned());
            return;
        }
        self.commands.shift_remove(name);
        // The same keys may have been given under another default strategy.
        if let Some((given, spec)) = given.zip(spec) {
            *given = spec.clone();
        }
    }

    /// Takes the commands of an earlier run. Returns a sentence for each that is overruled or cannot be followed.
    pub fn restore(&mut self, changes: Vec<SavedChange>, context: &SpecContext) -> Result<Vec<String>> {
        let mut warnings = Vec::new();
        for SavedChange { name, port, overrides } in changes {
            let flag = self.flags.get(&name).map(|spec| spec.to_stored());
            if self.config.contains_key(&name) {
                warnings.push(overruled(&name, "the config", port));
            } else if flag.is_some() && flag != overrides {
                warnings.push(overruled(&name, "the --port flag", port));
            } else {
                let spec = match port.as_ref().map(|port| PortSpec::from_stored(port, context)).transpose() {
                    Ok(spec) => spec,
                    Err(error) => {
                        warnings.push(cannot_start(&error));
                        self.failed.insert(name.clone());
                        port.map(|port| spec_of_saved(&port, context)).transpose()?
                    }
                };
                self.commands.insert(name, spec.map(Arc::new));
            }
        }
        Ok(warnings)
    }

    /// The commands, for the state file. It keeps neither the removal of a config's port, nor the namespace of a process.
    pub fn saved_changes(&self) -> Vec<SavedChange> {
        let lasting = self
            .commands
            .iter()
            .filter(|(_, spec)| !spec.as_ref().is_some_and(|it| it.attachment.kind.is_of_a_process()));
        let changes = lasting.map(|(name, spec)| SavedChange {
            name: name.clone(),
            port: spec.as_ref().map(|spec| spec.to_stored()),
            overrides: self.flags.get(name).map(|spec| spec.to_stored()),
        });
        changes.filter(|change| change.port != change.overrides).collect()
    }

    /// Takes a new config file. What commands have changed stays, unless the file changes the same key.
    pub fn reload(&mut self, ports: Vec<PortSpec>, context: &SpecContext) -> Result<ConfigEffects> {
        let new_config = ports.into_iter().map(|spec| (spec.name.clone(), Arc::new(spec))).collect();
        let old_config = std::mem::replace(&mut self.config, new_config);
        let is_configured = |name: &String| old_config.contains_key(name) || self.config.contains_key(name);
        self.failed.retain(|name| !is_configured(name));
        let (old_commands, kept): (IndexMap<_, _>, _) =
            std::mem::take(&mut self.commands).into_iter().partition(|(name, _)| is_configured(name));
        self.commands = kept;
        self.follow_defaults(&context.defaults)?;
        let gone = old_config.values().filter(|old| !self.config.contains_key(&old.name));
        let renamed: HashMap<_, _> = gone.map(|old| (old.attachment.target(), old)).collect();

        let mut effects = ConfigEffects::default();
        for (name, spec) in &self.config {
            let new = spec.to_stored();
            if let Some(command) = old_commands.get(name).filter(|_| !old_config.contains_key(name)) {
                effects.warnings.push(overruled(name, "the config", command.as_ref().map(|it| it.to_stored())));
            }
            let Some(former) = old_config.get(name).or(renamed.get(&new.path).copied()) else { continue };
            let old = former.to_stored();
            let mut keys = old.settings.keys().chain(new.settings.keys());
            if keys.any(|key| is_placing_key(key) && old.settings.get(key) != new.settings.get(key)) {
                effects.placed.push(name.clone());
            }
            let command = match old_commands.get(&former.name) {
                Some(None) if old == new => None,
                Some(Some(changed)) => match changed.to_stored().rebased(&old, &new) {
                    rebased if rebased == new => continue,
                    rebased => Some(PortSpec::from_stored(&rebased, context)),
                },
                _ => continue,
            };
            let command = command.transpose();
            let command = command.context("the file disagrees with what `port set` has changed; undo that first")?;
            self.commands.insert(name.clone(), command.map(Arc::new));
        }
        Ok(effects)
    }

    /// Gives the flags' ports and the commands' these defaults in place of their former ones.
    fn follow_defaults(&mut self, defaults: &DefaultKeys) -> Result<()> {
        for spec in self.flags.values_mut().chain(self.commands.values_mut().flatten()) {
            // One that could not start is only stored, and may lack the keys that could not be read.
            if !self.failed.contains(&spec.name) {
                let clash = || format!("[defaults] disagrees with the keys of port {}; change either", spec.name);
                *spec = Arc::new(spec.under(defaults).with_context(clash)?);
            }
        }
        Ok(())
    }

    /// For an upgrade: the names of the config's ports, and those that commands have changed as the file has them.
    pub fn save_config(&self) -> (Vec<String>, BTreeMap<String, StoredPort>) {
        let started = || self.config.values().filter(|spec| !self.failed.contains(&spec.name));
        let changed = started().filter(|spec| self.is_commanded(&spec.name));
        (started().map(|it| it.name.clone()).collect(), changed.map(|it| (it.name.clone(), it.to_stored())).collect())
    }

    /// After an upgrade: takes each way in which the running ports differ from the config and the flags for a command.
    pub fn adopt(&mut self, running: &PortSet, saved: Vec<SavedChange>) -> Result<()> {
        let absent = self.given().filter(|it| running.get(&it.name).is_none() && !self.failed.contains(&it.name));
        self.commands = absent.map(|spec| (spec.name.clone(), None)).collect();
        for spec in running.specs() {
            self.record(&spec.name, Some(spec));
        }
        for SavedChange { name, port, .. } in saved {
            if let Some(port) = port.filter(|_| running.get(&name).is_none()) {
                self.commands.insert(name.clone(), Some(Arc::new(spec_of_saved(&port, &running.context)?)));
                self.failed.insert(name);
            }
        }
        Ok(())
    }
}

fn overruled(name: &str, winner: &str, port: Option<StoredPort>) -> String {
    let saved = serde_json::to_string(&port).unwrap_or_default();
    format!("port {name}: {winner} wins over earlier commands and the state file, which had {saved}")
}

pub fn cannot_start(cause: &dyn std::error::Error) -> String {
    format!("a saved port cannot start, and stays in the state file: {cause}")
}
