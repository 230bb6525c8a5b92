//! Starts a switch or takes one over, and runs the control thread until a signal stops it.

use std::net::TcpListener;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tracing::{Level, info, warn};
use vuswitch_port_runtime::SocketFile;

use super::clients;
use super::controller::{Daemon, DaemonSources, populate, reconcile};
use super::origins::PortOrigins;
use super::state::{SavedCommands, StateFile};
use super::threads::JobQueue;
use super::upgrade::{self, DaemonResources, Handover, hide_metrics};
use crate::api::{OnFailure, SwitchBuilder};
use crate::config::{AcceptedCopy, Config, Options, RunFlags, Workers};
use crate::signals::PendingSignals;
use crate::{control, logging, unit};

/// Runs until a signal ends it, and then removes its sockets.
pub fn run(arguments: &RunFlags, control_path: Option<&Path>, builder: SwitchBuilder) -> Result<()> {
    let handover = Handover::receive()?;
    raise_descriptor_limit();
    // Before any socket exists, so that none is left behind.
    let signals = PendingSignals::block()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    crate::library::memory::survive_shrinking_memory();
    let sources = DaemonSources {
        flags: arguments.options.clone(),
        config: arguments.config.clone(),
        accepted: AcceptedCopy::new(arguments.config.as_deref(), control_path),
        state: arguments.state.clone().map(StateFile::new),
    };
    let builder = sources.state.iter().fold(builder, |builder, state| builder.lease_file(state.lease_file()));
    let mut daemon = match handover {
        Some(handover) => take_over(handover, arguments, sources, builder)?,
        None => start(arguments, control_path, sources, builder).map_err(unit::explain)?,
    };
    let (queue, mut jobs) = JobQueue::new();
    clients::start(runtime, &daemon, signals, queue).context("cannot serve the control socket")?;
    // Without systemd there is nobody to tell.
    let _ = sd_notify::notify(&[NotifyState::Ready]);
    while !daemon.has_ended()
        && let Some(job) = jobs.blocking_recv()
    {
        job(&mut daemon);
    }
    let _ = sd_notify::notify(&[NotifyState::Stopping]);
    daemon.stop();
    Ok(())
}

fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If this fails, the switch says so when it matters.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

fn with_options(builder: SwitchBuilder, options: &Options) -> SwitchBuilder {
    let builder = match options.workers {
        Some(Workers::Fixed(count)) => builder.workers(count),
        Some(Workers::Auto) => builder.balance_workers(),
        None => builder,
    };
    let builder = match options.addresses_per_port {
        Some(count) => builder.addresses_per_port(count),
        None => builder,
    };
    let defaults = options.defaults.settings().iter();
    let builder = defaults.fold(builder, |builder, (key, value)| builder.default_key(key, value));
    builder.polling(options.poll.unwrap_or_default()).default_strategy(options.strategy.unwrap_or_default().name())
}

fn start(
    arguments: &RunFlags,
    control: Option<&Path>,
    sources: DaemonSources,
    builder: SwitchBuilder,
) -> Result<Daemon> {
    let control_path = control.map_or_else(control::prepare_default_path, |path| Ok(path.to_owned()))?;
    // Before any file is changed, which the switch that runs here may be using.
    let cannot_open = "cannot open the control socket (--control names another)";
    SocketFile::check_free(&control_path).context(cannot_open)?;
    let source = sources.config.as_deref().map(|path| sources.accepted.source_at_start(path)).transpose()?;
    let config = source.as_ref().map(|source| Config::parse(source, &sources.flags, &[])).transpose()?;
    let Config { options, ports } = config.unwrap_or_default();
    let options = sources.flags.clone().or(options);
    let mut origins = PortOrigins::new(upgrade::flagged_ports(arguments, &options)?, ports)?;
    let mut saved = SavedCommands::default();
    if let Some(file) = &sources.state {
        saved = file.load(&options.spec_context(None))?;
        // What cannot be removed does no harm.
        let _ = file.tidy();
    }
    let log = logging::start_as(options.log_format.unwrap_or_default(), Level::INFO)?;

    let metrics = options.metrics.as_deref().map(listen_for_scrapers).transpose()?;
    let switch = hide_metrics(with_options(builder, &options), metrics.as_ref())?.start()?;
    populate(&switch, &mut origins, saved, &options, &sources)?;
    let other = control.is_none().then(control::default_switch).flatten();
    let control = SocketFile::listen(&control_path, None).context(cannot_open)?;
    if let Some(source) = &source {
        sources.accepted.keep(source);
    }
    if let Some(other) = other {
        warn!("another switch runs at {other:?}; give each command --control, so that it reaches the right one");
    }
    info!("running with {} ports; the control socket is {control_path:?}", switch.port_set().names().count());
    Ok(Daemon::new(switch, options, sources, origins, DaemonResources::new(control, metrics, log)))
}

fn listen_for_scrapers(address: &str) -> Result<TcpListener> {
    let listener = TcpListener::bind(address)
        .with_context(|| format!("cannot serve metrics at {address}; choose another address"))?;
    info!("metrics are at http://{}/metrics", listener.local_addr()?);
    Ok(listener)
}

fn take_over(
    handover: Handover,
    arguments: &RunFlags,
    sources: DaemonSources,
    builder: SwitchBuilder,
) -> Result<Daemon> {
    let mut taken = upgrade::take_over(handover, arguments, |options| with_options(builder, options))?;
    // This frees the VLANs that were kept closed for ports that have been taken over since.
    drop(reconcile(&taken.switch, &mut taken.origins, OnFailure::LeaveOut, |_, _| Ok(()))?);
    sources.accepted.keep_file_if_missing(&sources.flags);
    taken.client.report_success();
    Ok(Daemon::new(taken.switch, taken.options, sources, taken.origins, taken.resources))
}
