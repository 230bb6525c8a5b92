//! What the control thread does: one change at a time, each through `reconcile`.

use std::collections::BTreeSet;
use std::io;
use std::net::TcpListener;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tracing::{info, warn};

use super::origins::{PortOrigins, cannot_start};
use super::state::{DiskFull, SavedCommands, StateFile};
use super::upgrade::{self, DaemonResources};
use crate::api::{Error, OnFailure, PendingChange, PortSet, Switch};
use crate::config::{AcceptedCopy, Config, Options};
use crate::control::{AttachedPort, RefusalCode};
use crate::keys::{PortSpec, is_placing_key};
use crate::signals::{PendingSignals, SignalOrder};

/// The rest of a change, which may wait for setters and front ends.
pub type Completion = Box<dyn FnOnce() -> Result<()> + Send>;

/// The files and flags that a daemon takes its ports from.
pub struct DaemonSources {
    /// The options that were given as flags.
    pub flags: Options,
    pub config: Option<PathBuf>,
    pub accepted: AcceptedCopy,
    pub state: Option<StateFile>,
}

pub struct Daemon {
    switch: Switch,
    /// The flags' and the config's together.
    options: Options,
    sources: DaemonSources,
    origins: PortOrigins,
    resources: DaemonResources,
    /// It has been told to stop, and only finishes the requests that are under way.
    is_stopping: bool,
    has_ended: bool,
}

impl Daemon {
    pub fn new(
        switch: Switch,
        options: Options,
        sources: DaemonSources,
        origins: PortOrigins,
        resources: DaemonResources,
    ) -> Self {
        Self { switch, options, sources, origins, resources, is_stopping: false, has_ended: false }
    }

    pub fn switch(&self) -> Switch {
        self.switch.clone()
    }

    /// Copies of the control socket's listener and the metrics', which do not block.
    pub fn listeners(&self) -> io::Result<(UnixListener, Option<TcpListener>)> {
        self.resources.listeners()
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping
    }

    pub fn end(&mut self) {
        self.has_ended = true;
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// Removes the sockets. A worker can be stalled by a guest's disk, so the end of the process does not wait for it.
    pub fn stop(self) {
        self.switch.close_all();
        std::mem::forget(self.switch);
    }

    pub fn obey(&mut self, signals: &PendingSignals) -> Result<Completion> {
        match signals.take() {
            Some(SignalOrder::Reload) => return self.reload(),
            Some(SignalOrder::Continue) => self.switch.forget_stalls(),
            Some(SignalOrder::Stop) => {
                info!("stopping");
                self.sources.accepted.discard();
                self.is_stopping = true;
            }
            None => {}
        }
        Ok(Box::new(|| Ok(())))
    }

    pub fn add_port(&mut self, spec: &str, directory: Option<&Path>) -> Result<Completion> {
        let spec = PortSpec::parse(spec, &self.options.spec_context(directory))?;
        let name = spec.name.clone();
        let keys = spec.describe();
        let pending = self.command(&name, |ports| ports.add_parsed(spec))?;
        if !pending.added().is_empty() {
            info!("port {name}: added as {keys}");
        }
        Ok(self.complete_command(pending))
    }

    /// Adds the port of `vuswitch exec`.
    pub fn attach_port(&mut self, settings: &[String], device: OwnedFd) -> Result<AttachedPort> {
        let spec = PortSpec::of_exec(&self.options.spec_context(None)).with(settings)?;
        let name = spec.name.clone();
        ensure!(
            self.origins.spec(&name).is_none(),
            RefusalCode::Conflict.because(format_args!("there is a port {name} already; use another name="))
        );
        let keys = spec.describe();
        drop(self.switch().with_device(device, || self.command(&name, |ports| ports.add_parsed(spec)))?);
        info!("port {name}: added as {keys}");
        Ok(AttachedPort { has_gateway: self.switch.port_set().has_gateway(&name), name })
    }

    /// Removes that port of `vuswitch exec`, and those whose namespaces have ended.
    pub fn detach_ports(&mut self, named: Option<(String, [u8; 6])>) -> Result<Completion> {
        // Another command's port may have that name by now.
        let is_that = |spec: &PortSpec, mac| {
            spec.attachment.kind.is_handed() && spec.tap_request().is_some_and(|it| it.mac == Some(mac))
        };
        let named = named
            .filter(|(name, mac)| self.origins.spec(name).is_some_and(|spec| is_that(spec, *mac)))
            .map(|(name, _)| name);
        let names: BTreeSet<_> = self.switch.abandoned_ports().into_iter().chain(named).collect();
        let completions = names.iter().map(|name| self.remove_port(name)).collect::<Result<Vec<_>>>()?;
        Ok(Box::new(|| completions.into_iter().try_for_each(|complete| complete())))
    }

    pub fn set_port(&mut self, name: &str, settings: &[String]) -> Result<Completion> {
        let pending = self.command(name, |ports| ports.set(name, settings))?;
        info!("port {name}: set {:?}", settings.join(","));
        Ok(self.complete_command(pending))
    }

    pub fn remove_port(&mut self, name: &str) -> Result<Completion> {
        let pending = self.command(name, |ports| ports.remove(name))?;
        if self.origins.is_configured(name) {
            warn!("port {name}: it will be back after a restart, unless you also take it out of the config");
        }
        Ok(self.complete_command(pending))
    }

    fn command(&mut self, name: &str, edit: impl FnOnce(&mut PortSet) -> Result<(), Error>) -> Result<PendingChange> {
        reconcile(&self.switch, &mut self.origins, OnFailure::Undo, |origins, ports| {
            edit(ports)?;
            origins.record(name, ports.get(name));
            Ok(())
        })
    }

    fn complete_command(&self, pending: PendingChange) -> Completion {
        let saved = save_state(&self.switch, &self.origins, &self.sources);
        Box::new(move || {
            pending.wait();
            saved.context("the change is in force, but will not survive a restart")
        })
    }

    /// Logs its outcome too.
    pub fn reload(&mut self) -> Result<Completion> {
        let mut pending = None;
        let outcome = self.sources.accepted.clone().around_reload(|| self.apply_config(&mut pending));
        Ok(Box::new(move || {
            if let Some(pending) = pending {
                pending.wait();
            }
            match &outcome {
                Ok(path) => info!("reloaded {path:?}"),
                Err(error) => format!("{error:#}").lines().for_each(|line| warn!("{line}")),
            }
            outcome.map(drop)
        }))
    }

    /// Returns the file's path. A reload that fails in part leaves something `pending` too.
    fn apply_config(&mut self, pending: &mut Option<PendingChange>) -> Result<PathBuf> {
        let path = self.sources.config.clone();
        let path = path.context("a reload changes nothing, because the switch was started without --config")?;
        let (change, has_all_options) =
            self.reconcile_config(&path).context("the config was not reloaded, and nothing has changed")?;
        let mut failures: Vec<_> = change.failures().iter().map(|error| format!("\n{error}")).collect();
        if !has_all_options {
            failures.push(
                "\nworkers, poll, addresses-per-port, metrics and log-format cannot change in a reload; restart the switch for them".into(),
            );
        }
        let ports = self.switch.port_set();
        for (verb, names) in [("added as", change.added()), ("changed to", change.changed())] {
            for spec in names.iter().filter_map(|name| ports.get(name)) {
                info!("port {}: {verb} {}", spec.name, spec.describe());
            }
        }
        *pending = Some(change);
        failures.extend(save_state(&self.switch, &self.origins, &self.sources).err().map(|it| format!("\n{it:#}")));
        let count = failures.len();
        ensure!(count == 0, "reloaded {path:?} in part: {count} of its changes failed{}", failures.concat());
        Ok(path)
    }

    /// Also says whether the file's options are all in force.
    fn reconcile_config(&mut self, path: &Path) -> Result<(PendingChange, bool)> {
        let config = Config::load(path, &self.sources.flags, &self.origins.flagged());
        let Config { options, ports: specs } = config.map_err(|error| RefusalCode::Invalid.because(error))?;
        let options = self.sources.flags.clone().or(options);
        let mut warnings = Vec::new();
        let pending = reconcile(&self.switch, &mut self.origins, OnFailure::RefuseOrLeaveOut, |origins, ports| {
            let effects = origins.reload(specs, &options.spec_context(None))?;
            for name in &effects.placed {
                ports.wire_ends.remove(name);
            }
            warnings = effects.warnings;
            Ok(())
        })?;
        for warning in warnings {
            warn!("{warning}");
        }
        self.options.strategy = options.strategy;
        self.options.defaults = options.defaults.clone();
        Ok((pending, options == self.options))
    }

    pub fn add_worker(&self, cpu: Option<usize>) -> Result<u16> {
        let worker = self.switch.start_worker(cpu)?;
        info!("added worker {worker}");
        Ok(worker)
    }

    pub fn remove_worker(&self, worker: u16) -> Result<()> {
        self.switch.remove_worker(worker)?;
        info!("removed worker {worker}");
        Ok(())
    }

    /// Returns only if the upgrade fails, with the switch running as before.
    pub fn upgrade(&self, binary: Option<PathBuf>, client: BorrowedFd<'_>) -> anyhow::Error {
        if self.is_stopping {
            return anyhow::anyhow!("the switch is stopping");
        }
        let Err(error) =
            upgrade::hand_over(&self.switch, &self.options, &self.origins, &self.resources, binary, client);
        let error = error.context("the upgrade was called off, and the old binary runs on");
        warn!("{error:#}");
        error
    }
}

/// Has the switch run the ports that follow from the edited origins. If that is refused, nothing has changed.
pub fn reconcile(
    switch: &Switch,
    origins: &mut PortOrigins,
    on_failure: OnFailure,
    edit: impl FnOnce(&mut PortOrigins, &mut PortSet) -> Result<()>,
) -> Result<PendingChange> {
    let outcome = switch.begin_change(on_failure, |ports| {
        let mut edited = origins.clone();
        edit(&mut edited, ports)?;
        *ports = edited.wanted(ports);
        anyhow::Ok(edited)
    });
    let pending = outcome.map(|(edited, pending)| {
        *origins = edited;
        pending
    });
    origins.note_failures(&switch.port_set());
    pending
}

/// Starts the ports of a new switch. Only a saved one may fail.
pub fn populate(
    switch: &Switch,
    origins: &mut PortOrigins,
    saved: SavedCommands,
    options: &Options,
    sources: &DaemonSources,
) -> Result<()> {
    for warning in origins.restore(saved.changes, &options.spec_context(None))? {
        warn!("{warning}");
    }
    if let Some(highest_pin) = origins.commanded().filter_map(|spec| spec.settings.worker).max() {
        for _ in options.first_workers()..=highest_pin {
            switch.start_worker(None)?;
        }
    }
    let pending = reconcile(switch, origins, OnFailure::LeaveOut, |origins, ports| {
        ports.wire_ends = saved.wire_ends;
        for spec in origins.given().filter(|spec| spec.own().given.0.keys().any(|key| is_placing_key(key))) {
            ports.wire_ends.remove(&spec.name);
        }
        let unreadable = origins.failed.iter().filter_map(|name| origins.spec(name));
        ports.wire_ends.extend(unreadable.filter_map(|spec| spec.policy.peer.clone()));
        Ok(())
    })?;
    for error in pending.into_failures() {
        ensure!(error.port().is_some_and(|name| origins.is_commanded(name)), error);
        warn!("{}", cannot_start(&error));
    }
    match save_state(switch, origins, sources) {
        // The ports run, and the file that is there gives the same ones again.
        Err(error) if error.is::<DiskFull>() => warn!("{error:#}"),
        outcome => outcome?,
    }
    Ok(())
}

fn save_state(switch: &Switch, origins: &PortOrigins, sources: &DaemonSources) -> Result<()> {
    let Some(file) = &sources.state else { return Ok(()) };
    file.save(SavedCommands { changes: origins.saved_changes(), wire_ends: switch.port_set().wire_ends })
}
