//! The new binary's half of an upgrade.

use std::io::Write;
use std::os::unix::net::UnixStream;

use anyhow::{Result, bail, ensure};
use clap::Parser;
use serde_json::json;
use tracing::{Level, info, warn};
use vuswitch_core::bridge::Learned;
use vuswitch_core::{MacAddr, Tick};
use vuswitch_vhost_port::{Inherited, SocketFile};

use super::exec::{Holder, own_file};
use super::handover::{CONSENT, Handover, Question, SavedPort, SavedWorker, VERSION};
use super::signals::defer_signals;
use crate::cli::{Cli, Command, Run};
use crate::commands::print;
use crate::control::Answer;
use crate::daemon::doctor::Recent;
use crate::daemon::roster::Roster;
use crate::daemon::{Daemon, Sockets, attach};
use crate::logging;
use crate::spec::{PortSpec, StrategyName};

pub fn answer_takeover_question() -> Result<()> {
    let question: serde_json::Value = serde_json::from_reader(std::io::stdin().lock())?;
    ensure!(question["version"] == VERSION, "it reads version {VERSION} of the handover, not {}", question["version"]);
    let Question { arguments, options, ports, .. } = serde_json::from_value(question)?;
    let Command::Run(arguments) = Cli::try_parse_from(arguments)?.command else { bail!("only `run` can be upgraded") };
    Roster::new(&arguments, options.strategy.unwrap_or_default())?;
    ports.iter().try_for_each(|port| PortSpec::from_stored(port, StrategyName::default()).map(drop))?;
    print(CONSENT)
}

/// Call once the signal handlers are in place.
pub fn take_over(Handover { saved, backlogs, mut inherited }: Handover, arguments: &Run) -> Result<(Daemon, Sockets)> {
    defer_signals(false);
    let holder = saved.holder.and_then(Holder::inherit);
    let log = logging::start_as(saved.options.log_format.unwrap_or_default(), Level::INFO)?;
    let mut daemon = Daemon::without_workers(saved.options);
    daemon.roster = Roster { configured: saved.configured, ..Roster::new(arguments, daemon.strategy())? };
    restore_workers(&mut daemon, &saved.workers)?;
    daemon.switch.hold(true);

    let (mut backlogs, mut addresses) = (&backlogs[..], Vec::new());
    for port in saved.ports {
        let backlog = backlogs.split_off(..port.backlog_bytes).unwrap_or_default();
        match restore_port(&mut daemon, port, backlog, &mut inherited) {
            Ok(learned) => addresses.extend(learned),
            Err(error) => warn!("a port was lost in the upgrade: {error:#}"),
        }
    }
    daemon.guard_loose_ends([]);
    // Last, because a port forgets its addresses when its policy changes, as it does when its peer appears.
    let now = Tick::now();
    addresses.iter().for_each(|learned| daemon.bridge.import(learned, now));
    daemon.switch.hold(false);
    let pause = Tick::now() - Tick(saved.held_at);

    let control = SocketFile::resume(saved.control, &mut inherited)?;
    let metrics = saved.metrics.map(|listener| inherited.claim(listener)).transpose()?.map(Into::into);
    let mut client = UnixStream::from(inherited.claim(saved.client)?);
    drop((inherited, holder));
    daemon.ports.mark_drops(Recent::start_over);
    saved.dying_setters.into_iter().for_each(vuswitch_strategy_s2h::reap_setter);
    let version = env!("CARGO_PKG_VERSION");
    info!("version {version} has taken over, after a pause of {pause:.1?}");
    let answer = Answer::Result(json!({ "version": version, "pause_seconds": pause.as_secs_f64() }));
    // The client may have left.
    let _ = client.write_all(answer.to_line().as_bytes());
    Ok((daemon, Sockets { control, metrics, log, binary: own_file() }))
}

fn restore_workers(daemon: &mut Daemon, workers: &[SavedWorker]) -> Result<()> {
    for &SavedWorker { id, cpu, is_automatic } in workers {
        daemon.switch.add_worker_as(id, cpu).or_else(|_| daemon.switch.add_worker_as(id, None))?;
        daemon.monitor.added.extend(is_automatic.then_some(id));
    }
    Ok(())
}

/// Returns the addresses to learn.
fn restore_port(
    daemon: &mut Daemon,
    saved: SavedPort,
    backlog: &[u8],
    inherited: &mut Inherited,
) -> Result<Vec<Learned>> {
    let spec = PortSpec::from_stored(&saved.port, saved.strategy)?;
    let name = spec.name.clone();
    daemon.ports.add_with(spec, |port, attachment, tally| {
        port.import_counters(&(&saved.received).into(), &(&saved.sent).into());
        saved.remapped.iter().for_each(|(name, &frames)| tally.import(name, frames));
        attach::resume(port, attachment, tally, saved.server, inherited)
    })?;
    let port = &daemon.ports.get(&name)?.port;
    port.import_backlogs(backlog);
    saved.sources.into_iter().for_each(|(queue, worker)| daemon.switch.move_source(port.id(), queue, worker));
    let learned = |(mac, vlan, age_seconds)| Learned { mac: MacAddr(mac), vlan, port: port.id(), age_seconds };
    Ok(saved.addresses.into_iter().map(learned).collect())
}
