//! The running switch.

mod limits;
mod ports;
mod reports;

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use serde_json::{Value, json, to_value};
use tokio::signal::unix::{SignalKind, signal};
use tracing::{Level, info};
use vuswitch_core::Switch;
use vuswitch_core::bridge::Bridge;
use vuswitch_vhost_port::SocketFile;

use crate::cli::{Run, Workers};
use crate::control::{self, Request};
use crate::logging;
use crate::spec::{PortSpec, StrategyName};
use ports::Ports;

pub struct Daemon {
    pub ports: Ports,
    switch: Switch,
    bridge: Bridge,
    strategy: StrategyName,
}

impl Daemon {
    /// A switch with one worker, and no ports yet.
    pub fn new(strategy: StrategyName, addresses_per_port: usize) -> Result<Self> {
        vuswitch_virtio_net::survive_shrinking_memory();
        let bridge = Bridge::new(addresses_per_port);
        let switch = Switch::new(bridge.clone());
        switch.prepare_workers(confine_worker);
        switch.add_worker(None)?;
        Ok(Self { ports: Ports::new(switch.clone()), switch, bridge, strategy })
    }

    fn handle(&mut self, request: Request) -> Result<Value> {
        match request {
            Request::Ports => return Ok(to_value(reports::ports(&self.ports))?),
            Request::Fdb => return Ok(to_value(reports::addresses(&self.bridge, &self.ports))?),
            Request::Workers => return Ok(to_value(reports::workers(&self.switch, &self.ports))?),
            Request::WorkersAdd { cpu } => {
                let worker = self.switch.add_worker(cpu)?;
                info!("added worker {worker}");
                return Ok(json!({ "worker": worker }));
            }
            Request::WorkersRemove { worker } => {
                self.switch.remove_worker(worker)?;
                info!("removed worker {worker}");
            }
            Request::PortAdd { spec, directory } => {
                self.ports.add(PortSpec::parse(&spec, directory.as_deref(), self.strategy)?)?;
            }
            Request::PortRemove { name } => self.ports.remove(&name)?,
            Request::PortSet { name, settings } => self.ports.set(&name, &settings)?,
        }
        Ok(Value::Null)
    }
}

fn confine_worker() -> std::io::Result<()> {
    static WARNING: std::sync::Once = std::sync::Once::new();
    if let Err(gap) = vuswitch_sandbox::confine_worker() {
        WARNING.call_once(|| tracing::warn!("{gap}"));
    }
    Ok(())
}

/// Runs until a signal ends it, and then removes its sockets.
pub fn run(options: &Run, control_path: Option<&Path>) -> Result<()> {
    let specs = options.ports.iter().map(|text| PortSpec::parse(text, None, options.strategy));
    let specs = specs.collect::<Result<Vec<_>>>()?;
    let control_path = control_path.map_or_else(control::prepare_default_path, |path| Ok(path.to_owned()))?;
    let _log = logging::start(Level::INFO)?;
    limits::raise_descriptor_limit();

    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        // Before any socket exists, so that none is left behind.
        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let mut hang_up = signal(SignalKind::hangup())?;

        let mut daemon = Daemon::new(options.strategy, options.addresses_per_port as usize)?;
        if let Workers::Fixed(count) = options.workers {
            (1..count).try_for_each(|_| daemon.switch.add_worker(None).map(drop))?;
        }
        specs.into_iter().try_for_each(|spec| daemon.ports.add_new(spec))?;
        let (listener, _file) = SocketFile::listen(&control_path, None)
            .context("cannot open the control socket (--control names another)")?;
        info!("running with {} ports; the control socket is {control_path:?}", options.ports.len());

        let daemon = Arc::new(Mutex::new(daemon));
        let lock =
            |daemon: &Mutex<Daemon>, request| daemon.lock().unwrap_or_else(PoisonError::into_inner).handle(request);
        let for_clients = daemon.clone();
        let ignore_hang_ups = async {
            while hang_up.recv().await.is_some() {
                info!("SIGHUP changes nothing; use `vuswitch port` to change ports, and SIGTERM to stop");
            }
        };
        tokio::select! {
            outcome = control::serve(listener, move |request| lock(&for_clients, request)) => outcome?,
            () = ignore_hang_ups => {}
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        info!("stopping");
        daemon.lock().unwrap_or_else(PoisonError::into_inner).ports.close_all();
        // A worker can be stalled by a guest's disk. The end of the process does not wait for it.
        std::mem::forget(daemon);
        Ok(())
    })
}
