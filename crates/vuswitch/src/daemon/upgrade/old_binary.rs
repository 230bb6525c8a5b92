//! The old binary's half of an upgrade.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io::{Read, Seek, Write};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::fs::{MemfdFlags, memfd_create};
use tracing::info;
use vuswitch_core::Tick;
use vuswitch_port_runtime::{FdExporter, PausedServer, PortServer};

use super::exec::{Holder, exec};
use super::handover::{CONSENT, Handover, Question, Saved, SavedPort, SavedWorker, VARIABLE, VERSION};
use crate::daemon::ports::{Entry, PATIENCE};
use crate::daemon::{Daemon, Sockets};
use crate::keys::{Kind, StoredPort, StrategyName, quoted};

const LONGEST_QUESTION: Duration = Duration::from_secs(10);

/// Returns only if the upgrade fails, with the switch running as before.
pub fn hand_over(
    daemon: &Daemon,
    binary: Option<PathBuf>,
    client: BorrowedFd<'_>,
    sockets: &Sockets,
) -> Result<Infallible> {
    let binary =
        binary.or(sockets.binary.clone()).context("the switch's own file is not known; name one with --binary")?;
    ask(daemon, &binary).with_context(|| format!("{binary:?} cannot take over"))?;
    info!("upgrading to {binary:?}");
    sockets.log.flush();

    let mut frozen: Vec<_> = daemon.ports.iter().map(|entry| entry.server.as_ref().map(PortServer::freeze)).collect();
    let (mut exporter, mut idle) = (FdExporter::default(), Vec::new());
    // Ports without a link change no more, so they are dealt with before the pause.
    for (entry, server) in daemon.ports.iter().zip(&mut frozen) {
        let has_link = server.as_ref().map_or(Some(false), |server| server.wait(PATIENCE)).with_context(|| {
            format!("the front end of port {} keeps its thread busy; try again, or remove that port", entry.spec.name)
        })?;
        idle.push((!has_link).then(|| save_port(daemon, entry, server.as_ref(), &mut exporter)).transpose()?);
        server.iter_mut().filter(|_| !has_link).for_each(|server| server.suspend(PATIENCE));
    }
    let networks = daemon.ports.named_and_reserved_vlans().into_iter();
    let named_vlans = Some(networks.map(|(name, vlans)| (name, vlans.iter().collect())).collect());
    let stored: HashMap<_, _> = daemon.ports.specs().map(|spec| (&spec.name, spec.to_stored())).collect();
    let is_changed = |(name, port): &(&String, &StoredPort)| stored.get(name) != Some(port);
    let as_configured = daemon.roster.configured.iter().filter(is_changed);
    let as_configured = as_configured.map(|(name, port)| (name.clone(), port.clone())).collect();
    // The new binary cannot attach a swap area while the old address space has the helper's view.
    let is_remap = |entry: &Entry| entry.spec.attachment.strategy == StrategyName::Remap;
    let has_view = daemon.ports.iter().any(is_remap) && vuswitch_strategy_remap::is_helper_loaded();
    let holder = if has_view { None } else { Holder::start() };
    let held_at = Tick::now();
    daemon.switch.hold(true);

    let attempt = || {
        let (ports, backlogs) = save_ports(daemon, &frozen, idle, &mut exporter)?;
        let worker = |it: vuswitch_core::WorkerReport| SavedWorker {
            id: it.id,
            cpu: it.is_bound.then_some(it.cpu),
            is_automatic: daemon.monitor.added.contains(&it.id),
        };
        let mut saved = Saved {
            options: (&daemon.options).into(),
            configured: daemon.roster.configured.keys().cloned().collect(),
            as_configured,
            named_vlans,
            loose_ends: Some(daemon.ports.loose_ends.clone()),
            workers: daemon.switch.workers().into_iter().map(worker).collect(),
            ports,
            control: sockets.control.1.save(&sockets.control.0, &mut exporter),
            metrics: sockets.metrics.as_ref().map(|listener| exporter.keep(listener)),
            client: exporter.keep(client),
            descriptors: exporter.0,
            holder: holder.as_ref().map(|holder| holder.pid.as_raw_pid()),
            dying_setters: vuswitch_port_runtime::unreaped_children(),
            held_at: held_at.0,
        };
        saved.descriptors.sort_unstable();
        saved.descriptors.dedup();
        let file = Handover::write(&saved, &backlogs)?;
        saved.descriptors.push(file.as_raw_fd());
        let variable = (VARIABLE, format!("{}:{}", std::process::id(), file.as_raw_fd()));
        Err(exec(&binary, variable, &saved.descriptors)).with_context(|| format!("cannot run {binary:?}"))
    };
    let failure = attempt();
    daemon.switch.hold(false);
    failure
}

/// `idle` has the ports that are saved already.
fn save_ports(
    daemon: &Daemon,
    frozen: &[Option<PausedServer<'_>>],
    idle: Vec<Option<SavedPort>>,
    exporter: &mut FdExporter,
) -> Result<(Vec<SavedPort>, Vec<u8>)> {
    let mut addresses: HashMap<_, Vec<_>> = HashMap::new();
    for it in daemon.bridge.learned(Tick::now()) {
        addresses.entry(it.port).or_default().push((it.mac.0, it.vlan, it.age_seconds));
    }
    let (mut ports, mut backlogs) = (Vec::with_capacity(idle.len()), Vec::new());
    for ((entry, server), saved) in daemon.ports.iter().zip(frozen).zip(idle) {
        let saved = saved.map_or_else(|| save_port(daemon, entry, server.as_ref(), exporter), Ok)?;
        let (backlog, addresses) = (entry.port.export_backlogs(), addresses.remove(&entry.port.id()));
        ports.push(SavedPort { addresses: addresses.unwrap_or_default(), backlog_bytes: backlog.len(), ..saved });
        backlogs.extend(backlog);
    }
    Ok((ports, backlogs))
}

/// Without its addresses and its backlog.
fn save_port(
    daemon: &Daemon,
    entry: &Entry,
    server: Option<&PausedServer<'_>>,
    exporter: &mut FdExporter,
) -> Result<SavedPort> {
    let Entry { spec, port, .. } = entry;
    let stats = port.local_report().stats;
    let (report, server) = (port.local_report(), server.map(|server| server.save(exporter, PATIENCE)).transpose());
    Ok(SavedPort {
        port: spec.to_stored(),
        strategy: spec.attachment.strategy.to_string(),
        server: server.with_context(|| format!("cannot save port {}", spec.name))?.unwrap_or_default(),
        received: report.ingress.into(),
        sent: report.egress.into(),
        remapped: ["swapped", "copied"].iter().flat_map(|name| crate::api::reports::by_label(&stats, name)).collect(),
        addresses: Vec::new(),
        usage: Some(daemon.bridge.usage(port.id()).into()),
        losses: daemon.bridge.losses(port.id()).into_iter().map(|it| (it.mac.0, it.serial, it.at)).collect(),
        sources: report.sources.iter().map(|&(queue, worker, _)| (queue, worker)).collect(),
        backlog_bytes: 0,
    })
}

/// Runs the new binary beside the old, and has it read all that it would have to understand.
fn ask(daemon: &Daemon, binary: &Path) -> Result<()> {
    let with_strategy = |entry: &Entry| -> StoredPort {
        let mut port = entry.spec.to_stored();
        if entry.spec.attachment.kind == Kind::VhostUser {
            port.settings.insert("strategy".to_owned(), entry.spec.attachment.strategy.to_string());
        }
        port
    };
    let question = Question {
        version: VERSION,
        arguments: std::env::args_os().map(|argument| argument.to_string_lossy().into_owned()).collect(),
        options: (&daemon.options).into(),
        ports: daemon.ports.iter().map(with_strategy).collect(),
    };
    // Files, not pipes, so that a program that neither reads nor ends cannot make us wait.
    let file = || memfd_create("vuswitch-question", MemfdFlags::CLOEXEC).map(std::fs::File::from);
    let (mut input, mut output) = (file()?, file()?);
    input.write_all(&serde_json::to_vec(&question)?)?;
    input.rewind()?;
    let mut command = Command::new(binary);
    command.arg("can-take-over").stdin(input).stdout(output.try_clone()?).stderr(output.try_clone()?);
    let (mut child, start) = (command.spawn()?, Instant::now());
    while child.try_wait()?.is_none() {
        if start.elapsed() > LONGEST_QUESTION || output.metadata()?.len() > 1 << 20 {
            child.kill()?;
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    let mut said = Vec::new();
    output.rewind()?;
    output.take(4096).read_to_end(&mut said)?;
    let (status, said) = (child.wait()?, String::from_utf8_lossy(&said));
    ensure!(
        status.success() && said.trim() == CONSENT,
        "it said {} ({status}); name a vuswitch that is no older",
        quoted(said.trim())
    );
    Ok(())
}
