//! The new binary's half of an upgrade.

use std::collections::{BTreeSet, HashSet};
use std::io::Write;
use std::os::unix::net::UnixStream;

use anyhow::{Result, ensure};
use serde_json::json;
use tracing::{Level, info, warn};
use vuswitch_core::bridge::{AddressLoss, AddressUsage, LearnedAddress};
use vuswitch_core::{MacAddr, PortId, Tick};
use vuswitch_port_runtime::{InheritedFds, SocketFile};

use super::exec::{Holder, own_file};
use super::handover::{CONSENT, Handover, Question, SavedPort, SavedWorker, VERSION};
use crate::config::{Config, Options, RunFlags};
use crate::control::Answer;
use crate::daemon::doctor::Recent;
use crate::daemon::roster::Roster;
use crate::daemon::state::State;
use crate::daemon::{Daemon, Sockets, attach};
use crate::keys::{PortSpec, StrategyName};
use crate::logging;

pub fn answer_takeover_question(parse_flags: impl FnOnce(Vec<String>) -> Result<RunFlags>) -> Result<()> {
    let question: serde_json::Value = serde_json::from_reader(std::io::stdin().lock())?;
    ensure!(question["version"] == VERSION, "it reads version {VERSION} of the handover, not {}", question["version"]);
    let Question { arguments, options, ports, .. } = serde_json::from_value(question)?;
    let arguments = parse_flags(arguments)?;
    let mut context = Options::try_from(options)?.spec_context(None);
    Roster::new(&arguments, &context)?;
    context.default_strategy = StrategyName::default();
    ports.iter().try_for_each(|port| PortSpec::from_stored(port, &context).map(drop))?;
    Ok(writeln!(std::io::stdout(), "{CONSENT}")?)
}

pub fn take_over(
    Handover { saved, backlogs, mut inherited }: Handover,
    arguments: &RunFlags,
) -> Result<(Daemon, Sockets)> {
    let holder = saved.holder.and_then(Holder::inherit);
    let options = Options::try_from(saved.options)?;
    let log = logging::start_as(options.log_format.unwrap_or_default(), Level::INFO)?;
    let mut daemon = Daemon::without_workers(options);
    restore_workers(&mut daemon, &saved.workers)?;
    daemon.switch.hold(true);
    let peers = saved.ports.iter().filter_map(|it| it.port.peer().map(str::to_owned));
    let loose_ends = saved.loose_ends.unwrap_or_else(|| peers_in_files(arguments, &daemon.options));
    daemon.ports.loose_ends = peers.chain(loose_ends).collect();

    // Ports without a link wait until frames move again, if their VLANs can be kept closed meanwhile.
    let (may_wait, mut backlogs) = (saved.named_vlans.is_some(), &backlogs[..]);
    let as_set = |(name, vlans): (_, Vec<u16>)| (name, vlans.into_iter().map(|vlan| vlan..=vlan).collect());
    daemon.ports.reserve_vlans(saved.named_vlans.into_iter().flatten().map(as_set).collect());
    let mut with_backlog = |port: SavedPort| (backlogs.split_off(..port.backlog_bytes).unwrap_or_default(), port);
    let ports = saved.ports.into_iter().map(&mut with_backlog).enumerate();
    let (first, later): (Vec<_>, _) = ports.partition(|(_, (_, port))| port.server.is_connected() || !may_wait);
    let mut order = restore_ports(&mut daemon, first, &mut inherited);
    daemon.switch.hold(false);
    let pause = Tick::now() - Tick(saved.held_at);

    order.extend(restore_ports(&mut daemon, later, &mut inherited));
    order.sort_unstable();
    daemon.ports.sort(&order.into_iter().map(|(_, name)| name).collect::<Vec<_>>());
    daemon.ports.prune_loose_ends();
    let in_config: HashSet<_> = saved.configured.into_iter().collect();
    let running = daemon.ports.specs().filter(|spec| in_config.contains(&spec.name));
    let configured = running.map(|spec| (spec.name.clone(), spec.to_stored())).chain(saved.as_configured).collect();
    daemon.roster = Roster { configured, ..Roster::new(arguments, &daemon.options.spec_context(None))? };
    daemon.reserve_vlans(Vec::new());

    let control = SocketFile::resume(saved.control, &mut inherited)?;
    let metrics = saved.metrics.map(|listener| inherited.claim(listener)).transpose()?.map(Into::into);
    let mut client = UnixStream::from(inherited.claim(saved.client)?);
    drop((inherited, holder));
    daemon.ports.mark_drops(Recent::start_over);
    saved.dying_setters.into_iter().for_each(vuswitch_port_runtime::reap_in_background);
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

/// For a binary that did not say which wires are loose. Those whose other end runs are found whole afterwards.
fn peers_in_files(arguments: &RunFlags, options: &Options) -> BTreeSet<String> {
    let config = arguments.config.iter().flat_map(|path| Config::load(path, options, &[]));
    let changes = arguments.state.iter().flat_map(|path| State::load(path)).flat_map(|state| state.changes);
    let configured = config.flat_map(|config| config.ports).filter_map(|spec| spec.policy.peer);
    configured.chain(changes.filter_map(|change| Some(change.port?.peer()?.to_owned()))).collect()
}

/// Each port comes with its place in the list and its backlog. Returns each one's place and name.
fn restore_ports(
    daemon: &mut Daemon,
    ports: Vec<(usize, (&[u8], SavedPort))>,
    inherited: &mut InheritedFds,
) -> Vec<(usize, String)> {
    let (mut names, mut tables) = (Vec::new(), Vec::new());
    for (place, (backlog, mut port)) in ports {
        let (addresses, usage) = (std::mem::take(&mut port.addresses), port.usage.take().map(AddressUsage::from));
        let losses = port.losses.iter().map(|&(mac, serial, at)| AddressLoss { mac: MacAddr(mac), serial, at });
        let losses: Vec<_> = losses.collect();
        match restore_port(daemon, port, backlog, inherited) {
            Ok((name, port)) => {
                let learned = |(mac, vlan, age_seconds)| LearnedAddress { mac: MacAddr(mac), vlan, port, age_seconds };
                tables.push((port, usage, addresses.into_iter().map(learned).collect::<Vec<_>>(), losses));
                names.push((place, name));
            }
            Err(error) => warn!("a port was lost in the upgrade: {error:#}"),
        }
    }
    // Last, because a port forgets its addresses when its policy changes, as it does when its peer appears.
    let now = Tick::now();
    tables
        .into_iter()
        .for_each(|(port, usage, learned, losses)| daemon.bridge.import(port, usage, &learned, &losses, now));
    names
}

fn restore_port(
    daemon: &mut Daemon,
    saved: SavedPort,
    backlog: &[u8],
    inherited: &mut InheritedFds,
) -> Result<(String, PortId)> {
    let mut context = daemon.options.spec_context(None);
    context.default_strategy = StrategyName::parse(&saved.strategy, &context.custom_strategies)?;
    let spec = PortSpec::from_stored(&saved.port, &context)?;
    let name = spec.name.clone();
    daemon.ports.add_with(spec, |port, spec| {
        port.import_counters(&(&saved.received).into(), &(&saved.sent).into());
        for (name, &frames) in &saved.remapped {
            let (stat, label) =
                if name == "in_place" || name == "portable" { ("swapped", "path") } else { ("copied", "reason") };
            port.counter(stat, &[(label, name)]).add(frames);
        }
        spec.is_plugged().then(|| attach::resume(port, &spec.attachment, saved.server, inherited)).transpose()
    })?;
    let port = &daemon.ports.get(&name)?.port;
    port.import_backlogs(backlog);
    saved.sources.into_iter().for_each(|(queue, worker)| daemon.switch.move_source(port.id(), queue, worker));
    Ok((name, port.id()))
}
