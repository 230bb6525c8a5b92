//! `vuswitch run`: starts a switch or takes one over, and serves clients and signals until it is stopped.

use std::cell::RefCell;
use std::net::TcpListener;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use sd_notify::NotifyState;
use tracing::{Level, info, warn};
use vuswitch_port_runtime::SocketFile;

use super::roster::Roster;
use super::state::{DiskFull, State};
use super::upgrade::{self, Handover, Order, Signals};
use super::{Daemon, doctor, limits, metrics, monitor};
use crate::config::{AcceptedCopy, Config, RunFlags, Workers};
use crate::control::{self, Request, accept_clients};
use crate::keys::PortSpec;
use crate::logging::{self, Log};
use crate::unit;

/// What the process has besides its switch.
pub struct Sockets {
    pub control: (UnixListener, SocketFile),
    pub metrics: Option<TcpListener>,
    pub log: Log,
    /// The file that it was started from.
    pub binary: Option<PathBuf>,
}

/// Runs until a signal ends it, and then removes its sockets.
pub fn run(arguments: &RunFlags, control_path: Option<&Path>) -> Result<()> {
    let handover = Handover::receive()?;
    limits::raise_descriptor_limit();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    tokio::task::LocalSet::new().block_on(&runtime, async {
        // Before any socket exists, so that none is left behind.
        let signals = Signals::block()?;
        let accepted = AcceptedCopy::new(arguments.config.as_deref(), control_path);
        let (daemon, sockets) = match handover {
            Some(handover) => upgrade::take_over(handover, arguments)
                .inspect(|_| accepted.keep_file_if_missing(&arguments.options))?,
            None => start(arguments, control_path, &accepted).map_err(unit::explain)?,
        };
        // Without systemd there is nobody to tell.
        let _ = sd_notify::notify(&[NotifyState::Ready]);
        let daemon = Rc::new(RefCell::new(daemon));
        let outcome = serve(&daemon, &Rc::new(sockets), &accepted, &signals).await;
        daemon.borrow_mut().ports.close_all();
        // A worker can be stalled by a guest's disk. The end of the process does not wait for it.
        std::mem::forget(daemon);
        outcome
    })
}

fn start(arguments: &RunFlags, control_path: Option<&Path>, accepted: &AcceptedCopy) -> Result<(Daemon, Sockets)> {
    let is_default = control_path.is_none();
    let control_path = control_path.map_or_else(control::prepare_default_path, |path| Ok(path.to_owned()))?;
    // Before any file is changed, which the switch that runs here may be using.
    let cannot_open = "cannot open the control socket (--control names another)";
    SocketFile::check_free(&control_path).context(cannot_open)?;
    let flags = &arguments.options;
    let source = arguments.config.as_deref().map(|path| accepted.source_at_start(path)).transpose()?;
    let config = source.as_ref().map(|source| Config::parse(source, flags, &[])).transpose()?;
    let Config { options, ports } = config.unwrap_or_default();
    let options = flags.clone().or(options);
    let roster = Roster::new(arguments, &options.spec_context(None))?;
    // What cannot be removed does no harm.
    roster.state.iter().for_each(|state| _ = state.tidy());
    let log = logging::start_as(options.log_format.unwrap_or_default(), Level::INFO)?;

    let listen = |address: &str| {
        let listener = TcpListener::bind(address)
            .with_context(|| format!("cannot serve metrics at {address}; choose another address"))?;
        info!("metrics are at http://{}/metrics", listener.local_addr()?);
        anyhow::Ok(listener)
    };
    let metrics = options.metrics.as_deref().map(listen).transpose()?;
    let mut daemon = Daemon { roster, ..Daemon::new(options)? };
    match daemon.populate(ports) {
        // The ports run, and the file that is there gives the same ones again.
        Err(error) if error.is::<DiskFull>() => warn!("{error:#}"),
        outcome => outcome?,
    }
    let other = is_default.then(control::default_switch).flatten();
    let control = SocketFile::listen(&control_path, None).context(cannot_open)?;
    source.iter().for_each(|source| accepted.keep(source));
    if let Some(other) = other {
        warn!("another switch runs at {other:?}; give each command --control, so that it reaches the right one");
    }
    info!("running with {} ports; the control socket is {control_path:?}", daemon.ports.iter().count());
    Ok((daemon, Sockets { control, metrics, log, binary: upgrade::own_file() }))
}

impl Roster {
    pub(super) fn new(arguments: &RunFlags, context: &crate::keys::SpecContext) -> Result<Self> {
        Ok(Self {
            flags: arguments.options.clone(),
            flagged: arguments.ports.iter().map(|text| PortSpec::parse(text, context)).collect::<Result<_, _>>()?,
            config_path: arguments.config.clone(),
            configured: Default::default(),
            state: arguments.state.as_deref().map(State::load).transpose()?,
        })
    }
}

async fn serve(
    daemon: &Rc<RefCell<Daemon>>,
    sockets: &Rc<Sockets>,
    accepted: &AcceptedCopy,
    signals: &Signals,
) -> Result<()> {
    let control = tokio::net::UnixListener::from_std(sockets.control.0.try_clone()?)?;
    let clients = accept_clients(async || {
        let (socket, daemon, sockets) = (control.accept().await?.0, daemon.clone(), sockets.clone());
        let accepted = accepted.clone();
        Ok(control::converse(socket, move |request, client| {
            let is_reload = matches!(request, Request::Reload);
            let handle = || daemon.borrow_mut().handle(request, client, &sockets);
            let outcome = if is_reload { accepted.around_reload(handle) } else { handle() };
            outcome.map_err(unit::explain)
        }))
    });
    let metrics = sockets.metrics.as_ref().map(|listener| {
        listener.set_nonblocking(true)?;
        tokio::net::TcpListener::from_std(listener.try_clone()?)
    });
    let metrics = metrics.transpose()?;
    let scrapers = accept_clients(async || {
        let Some(listener) = &metrics else { return std::future::pending().await };
        let (socket, daemon) = (listener.accept().await?.0, daemon.clone());
        Ok(metrics::converse(socket, move || metrics::render(&daemon.borrow())))
    });
    let reloads_until_a_stop = async {
        while signals.next().await.is_ok_and(|order| order == Order::Reload) {
            // The log is the only place for the outcome, and has it.
            let _ = accepted.around_reload(|| daemon.borrow_mut().reload());
        }
    };
    let is_auto = daemon.borrow().options.workers == Some(Workers::Auto);
    tokio::select! {
        () = clients => {}
        () = scrapers => {}
        () = reloads_until_a_stop => {}
        () = every(monitor::PERIOD, daemon, |it| it.monitor.sample(&it.switch, &it.ports)), if is_auto => {}
        () = every(doctor::PERIOD, daemon, |it| it.ports.mark_drops(doctor::Recent::age)) => {}
    }
    info!("stopping");
    accepted.discard();
    let _ = sd_notify::notify(&[NotifyState::Stopping]);
    Ok(())
}

async fn every(period: Duration, daemon: &RefCell<Daemon>, work: fn(&mut Daemon)) {
    loop {
        tokio::time::sleep(period).await;
        work(&mut daemon.borrow_mut());
    }
}
