//! Saves a running switch for an upgrade, and carries on from that. Every later version must read these forms.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tracing::warn;
use vuswitch_core::bridge::{AddressLoss, AddressUsage, FirstAddress, LearnedAddress};
use vuswitch_core::{MacAddr, PortHandle, Stat, Tick};
use vuswitch_port_runtime::{FdExporter, InheritedFds, PausedServer, PortServer, SavedServer, lock};
use vuswitch_strategy_s2h::protocol::Counts;

use super::attach::Attacher;
use super::builder::SwitchBuilder;
use super::error::{Error, ErrorKind, invalid, refused_by_core};
use super::pending::PendingChange;
use super::port_set::{PortSet, add_named_vlans};
use super::recent::RecentDrops;
use super::running::PATIENCE;
use super::switch::Switch;
use super::table::RunningPorts;
use crate::keys::{PortSpec, SpecContext, StoredPort, StrategyName};

/// Each network's name with the VLANs that its ports name.
pub type NamedVlans = Vec<(Option<String>, Vec<u16>)>;

pub struct SavedSwitch {
    pub workers: Vec<SavedWorker>,
    pub ports: Vec<SavedPort>,
    /// Each port's backlogs and then its delay line, one port after another.
    pub backlogs: Vec<u8>,
    pub wire_ends: BTreeSet<String>,
    /// `None` from a binary that kept nobody out of those.
    pub named_vlans: Option<NamedVlans>,
    /// When the workers were held, in nanoseconds of the monotonic clock.
    pub held_at: u64,
}

#[derive(Serialize, Deserialize)]
pub struct SavedWorker {
    id: u16,
    cpu: Option<usize>,
    /// `--workers auto` added it, and may remove it.
    is_automatic: bool,
}

#[derive(Serialize, Deserialize)]
pub struct SavedPort {
    port: StoredPort,
    strategy: String,
    server: SavedServer,
    received: Counts,
    sent: Counts,
    /// Remap's frames by path or reason, from a binary that had no `stats`.
    remapped: BTreeMap<String, u64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    stats: Vec<SavedStat>,
    /// Where each stage's state lies among the bytes that follow, by the stage's name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    stages: BTreeMap<String, Range<usize>>,
    /// Each with its VLAN and its age in seconds.
    addresses: Vec<([u8; 6], u16, u32)>,
    /// `None` from a binary without owners of addresses.
    usage: Option<SavedUsage>,
    /// The addresses that other ports have taken from it, each with its serial and its time in seconds.
    #[serde(default)]
    losses: Vec<([u8; 6], u64, u32)>,
    /// Each source's number and worker.
    sources: Vec<(u16, u16)>,
    backlog_bytes: usize,
    #[serde(default)]
    delayed_bytes: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    connected_for: Option<Duration>,
}

#[derive(Serialize, Deserialize)]
struct SavedStat {
    name: String,
    labels: Vec<(String, String)>,
    value: u64,
}

#[derive(Serialize, Deserialize)]
struct SavedUsage {
    /// With its place among all ports' first addresses.
    first: Option<([u8; 6], u64)>,
    former: Option<([u8; 6], u64)>,
    has_spoken: bool,
    uses_assigned: bool,
}

impl From<AddressUsage> for SavedUsage {
    fn from(AddressUsage { first, former, has_spoken, uses_assigned }: AddressUsage) -> Self {
        let [first, former] = [first, former].map(|claim| claim.map(|it| (it.mac.0, it.serial)));
        Self { first, former, has_spoken, uses_assigned }
    }
}

impl From<SavedUsage> for AddressUsage {
    fn from(SavedUsage { first, former, has_spoken, uses_assigned }: SavedUsage) -> Self {
        let claim = |(mac, serial)| FirstAddress { mac: MacAddr(mac), serial };
        Self { first: first.map(claim), former: former.map(claim), has_spoken, uses_assigned }
    }
}

/// Stops the switch without changing any of it, and calls `exec` with what it has saved. If that returns, the switch
/// runs on. `before_pause` is called last before frames stop.
pub fn export<Prepared, Outcome>(
    switch: &Switch,
    before_pause: impl FnOnce() -> Prepared,
    exec: impl FnOnce(Prepared, SavedSwitch, FdExporter) -> Outcome,
) -> Result<Outcome, Error> {
    let parts = &*switch.0;
    let _no_reports = parts.report_lock.0.write();
    let table = lock(&parts.table);
    let servers: Vec<_> = table.iter().map(|(_, port)| lock(&port.server)).collect();
    let mut paused: Vec<_> = servers.iter().map(|server| server.as_ref().map(PortServer::pause)).collect();
    let mut exporter = FdExporter::default();

    // Ports without a link change no more, so they are dealt with before the pause.
    let mut idle = Vec::new();
    for ((spec, port), server) in table.iter().zip(&mut paused) {
        let busy = "its front end keeps its thread busy; try again, or remove that port";
        let has_link = server.as_ref().map_or(Some(false), |server| server.wait(PATIENCE));
        if has_link.ok_or_else(|| Error::new(ErrorKind::Conflict, busy).in_port(&spec.name))? {
            idle.push(None);
            continue;
        }
        idle.push(Some(save_port(switch, spec, &port.handle, server.as_ref(), &mut exporter)?));
        if let Some(server) = server {
            server.suspend(PATIENCE);
        }
    }
    let mut named_vlans = table.ports.reserved_vlans.clone();
    add_named_vlans(&mut named_vlans, table.ports.specs());
    let mut saved = SavedSwitch {
        workers: save_workers(switch),
        ports: Vec::with_capacity(idle.len()),
        backlogs: Vec::new(),
        wire_ends: table.ports.wire_ends.clone(),
        named_vlans: Some(named_vlans.into_iter().map(|(name, vlans)| (name, vlans.iter().collect())).collect()),
        held_at: 0,
    };
    let prepared = before_pause();

    saved.held_at = Tick::now().0;
    parts.core.hold(true);
    let attempt = || {
        let mut addresses: HashMap<_, Vec<_>> = HashMap::new();
        for it in parts.bridge.learned(Tick::now()) {
            addresses.entry(it.port).or_default().push((it.mac.0, it.vlan, it.age_seconds));
        }
        for (((spec, port), server), idle) in table.iter().zip(&paused).zip(idle) {
            let handle = &port.handle;
            let mut port = idle.map_or_else(|| save_port(switch, spec, handle, server.as_ref(), &mut exporter), Ok)?;
            let backlog = handle.export_backlogs();
            port.addresses = addresses.remove(&handle.id()).unwrap_or_default();
            port.backlog_bytes = backlog.len();
            saved.backlogs.extend(backlog);
            let start = saved.backlogs.len();
            handle.export_delayed(Tick(saved.held_at), &mut saved.backlogs);
            port.delayed_bytes = saved.backlogs.len() - start;
            saved.ports.push(port);
        }
        for ((_, port), saved_port) in table.iter().zip(&mut saved.ports) {
            for (name, state) in port.handle.save_stages() {
                saved_port.stages.insert(name, saved.backlogs.len()..saved.backlogs.len() + state.len());
                saved.backlogs.extend(state);
            }
        }
        Ok(exec(prepared, saved, exporter))
    };
    let outcome = attempt();
    parts.core.hold(false);
    outcome
}

fn save_workers(switch: &Switch) -> Vec<SavedWorker> {
    let automatic = lock(&switch.0.balancer).added.clone();
    let workers = switch.0.core.workers().into_iter().map(|it| SavedWorker {
        id: it.id,
        cpu: it.is_bound.then_some(it.cpu),
        is_automatic: automatic.contains(&it.id),
    });
    workers.collect()
}

/// Without its addresses, its backlog and its stages.
fn save_port(
    switch: &Switch,
    spec: &PortSpec,
    port: &PortHandle,
    server: Option<&PausedServer<'_>>,
    exporter: &mut FdExporter,
) -> Result<SavedPort, Error> {
    let report = port.local_report();
    let server = server.map(|server| server.save(exporter, PATIENCE)).transpose();
    let server = server.map_err(|error| Error::host(format!("it cannot be saved: {error}")).in_port(&spec.name))?;
    Ok(SavedPort {
        port: spec.to_stored(),
        strategy: spec.attachment.strategy.to_string(),
        server: server.unwrap_or_default(),
        received: report.ingress.into(),
        sent: report.egress.into(),
        remapped: BTreeMap::new(),
        stats: report.stats.into_iter().map(|Stat { name, labels, value }| SavedStat { name, labels, value }).collect(),
        stages: BTreeMap::new(),
        addresses: Vec::new(),
        usage: Some(switch.0.bridge.usage(port.id()).into()),
        losses: switch.0.bridge.losses(port.id()).into_iter().map(|it| (it.mac.0, it.serial, it.at)).collect(),
        sources: report.sources.iter().map(|&(queue, worker, _)| (queue, worker)).collect(),
        backlog_bytes: 0,
        delayed_bytes: 0,
        connected_for: report.connection.map(|connection| connection.age),
    })
}

pub struct ImportedSwitch {
    pub switch: Switch,
    /// How long no frame moved.
    pub pause: Duration,
    /// The ports that could not be taken over.
    pub lost: Vec<String>,
}

/// The VLANs that the old binary named stay reserved until the caller's next change says otherwise.
pub fn import(
    builder: SwitchBuilder,
    saved: SavedSwitch,
    inherited: &mut InheritedFds,
) -> Result<ImportedSwitch, Error> {
    let switch = builder.without_workers()?;
    let core = &switch.0.core;
    for SavedWorker { id, cpu, is_automatic } in saved.workers {
        core.add_worker_as(id, cpu).or_else(|_| core.add_worker_as(id, None)).map_err(refused_by_core)?;
        lock(&switch.0.balancer).added.extend(is_automatic.then_some(id));
    }
    core.hold(true);

    // Ports without a link wait until frames move again, if their VLANs can be kept closed meanwhile.
    let may_wait = saved.named_vlans.is_some();
    let mut table = lock(&switch.0.table);
    let mut empty = table.ports.clone();
    empty.wire_ends = saved.wire_ends.clone();
    // The port that names it may be among those that wait.
    empty.wire_ends.extend(saved.ports.iter().filter_map(|it| it.port.peer().map(str::to_owned)));
    let as_set = |(name, vlans): (_, Vec<u16>)| (name, vlans.into_iter().map(|vlan| vlan..=vlan).collect());
    empty.reserved_vlans = saved.named_vlans.into_iter().flatten().map(as_set).collect();
    let mut backlogs = &saved.backlogs[..];
    let with_backlog = |port: SavedPort| {
        let len = port.backlog_bytes.saturating_add(port.delayed_bytes);
        (backlogs.split_off(..len).unwrap_or_default(), port)
    };
    let ports = saved.ports.into_iter().map(with_backlog).enumerate();
    let (first, later): (Vec<_>, _) = ports.partition(|(_, (_, port))| port.server.is_connected() || !may_wait);

    let mut importer = PortImporter {
        switch: &switch,
        bytes: &saved.backlogs,
        empty,
        inherited,
        specs: BTreeMap::new(),
        lost: Vec::new(),
    };
    importer.import(&mut table, first);
    core.hold(false);
    let pause = Tick::now() - Tick(saved.held_at);
    importer.import(&mut table, later);

    let lost = importer.lost;
    let existing: BTreeSet<_> = importer.specs.values().map(|spec| &spec.name).collect();
    table.ports.wire_ends.retain(|name| existing.contains(name) || saved.wire_ends.contains(name));
    let ports: Vec<_> = table.iter().map(|(_, port)| port.clone()).collect();
    drop(table);
    switch.0.report_lock.mark_drops(&ports, RecentDrops::start_over);
    builder.start_housekeeping(&switch)?;
    Ok(ImportedSwitch { switch, pause, lost })
}

struct PortImporter<'a> {
    switch: &'a Switch,
    /// All that followed the saved switch.
    bytes: &'a [u8],
    /// The wanted set, but for its ports.
    empty: PortSet,
    inherited: &'a mut InheritedFds,
    /// The ports so far, by their place in the old binary's order.
    specs: BTreeMap<usize, Arc<PortSpec>>,
    lost: Vec<String>,
}

impl PortImporter<'_> {
    /// Each port comes with its place in the order and its backlog.
    fn import(&mut self, table: &mut RunningPorts, ports: Vec<(usize, (&[u8], SavedPort))>) {
        let mut saved_ports = HashMap::new();
        let mut failures = Vec::new();
        for (place, (backlog, saved)) in ports {
            match parse_saved(&saved, &self.empty.context) {
                Ok(spec) => {
                    saved_ports.insert(spec.name.clone(), (backlog, saved));
                    self.specs.insert(place, Arc::new(spec));
                }
                Err(error) => failures.push(error),
            }
        }
        let mut wanted = self.empty.clone();
        for spec in self.specs.values().filter(|spec| !self.lost.contains(&spec.name)) {
            wanted.insert(spec.clone());
        }
        let start = &mut |attacher: &Attacher, port: &PortHandle, spec: &PortSpec| {
            let Some((_, saved)) = saved_ports.get_mut(&spec.name) else { return Ok(None) };
            restore_counters(port, saved);
            port.restore_stages(|name| self.bytes.get(saved.stages.get(name)?.clone()));
            let server = std::mem::take(&mut saved.server);
            spec.is_plugged().then(|| attacher.resume(port, spec, server, self.inherited)).transpose()
        };
        failures.extend(table.replace(wanted, start, &mut PendingChange::default()));
        for (spec, port) in table.iter() {
            if let Some((backlog, saved)) = saved_ports.remove(&spec.name) {
                port.handle.backdate(saved.connected_for.unwrap_or_default());
                restore_traffic(self.switch, &port.handle, saved, backlog);
            }
        }
        for error in failures {
            warn!("a port was lost in the upgrade: {error}");
            self.lost.extend(error.port().map(str::to_owned));
        }
    }
}

fn parse_saved(saved: &SavedPort, context: &SpecContext) -> Result<PortSpec, Error> {
    let default_strategy = StrategyName::parse(&saved.strategy, &context.custom_strategies).map_err(invalid)?;
    PortSpec::from_stored(&saved.port, &SpecContext { default_strategy, ..context.clone() }).map_err(invalid)
}

fn restore_counters(port: &PortHandle, saved: &SavedPort) {
    port.import_counters(&(&saved.received).into(), &(&saved.sent).into());
    for SavedStat { name, labels, value } in &saved.stats {
        let labels: Vec<_> = labels.iter().map(|(label, value)| (&**label, &**value)).collect();
        port.counter(name, &labels).add(*value);
    }
    for (outcome, &frames) in &saved.remapped {
        let is_swap = ["in_place", "portable"].contains(&&**outcome);
        let (name, label) = if is_swap { ("swapped", "path") } else { ("copied", "reason") };
        port.counter(name, &[(label, outcome)]).add(frames);
    }
}

/// Call once the queues of all ports that it may clash with have started.
fn restore_traffic(switch: &Switch, port: &PortHandle, saved: SavedPort, backlog: &[u8]) {
    let (backlog, delayed) = backlog.split_at_checked(saved.backlog_bytes).unwrap_or_default();
    port.import_backlogs(backlog);
    port.import_delayed(delayed);
    let port = port.id();
    for (queue, worker) in saved.sources {
        switch.0.core.move_source(port, queue, worker);
    }
    let learned = |(mac, vlan, age_seconds)| LearnedAddress { mac: MacAddr(mac), vlan, port, age_seconds };
    let learned: Vec<_> = saved.addresses.into_iter().map(learned).collect();
    let losses: Vec<_> =
        saved.losses.iter().map(|&(mac, serial, at)| AddressLoss { mac: MacAddr(mac), serial, at }).collect();
    switch.0.bridge.import(port, saved.usage.map(Into::into), &learned, &losses, Tick::now());
}
