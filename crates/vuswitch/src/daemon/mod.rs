//! The running switch.

mod metrics;
mod recorder;
mod reload;
mod roster;
mod service;
mod state;
mod upgrade;

use std::os::fd::BorrowedFd;

use anyhow::Result;
use serde_json::{Value, json, to_value};
use tracing::{info, warn};
use vuswitch_core::SwitchCore;
use vuswitch_core::bridge::{Bridge, DEFAULT_ADDRESSES_PER_PORT};

use crate::api::{attach, doctor, limits, monitor, ports, reach, reports};
use crate::config::Options;
use crate::control::{Reply, Request};
use crate::keys::PortSpec;
use monitor::Monitor;
use ports::Ports;
use recorder::Recorders;
use roster::Roster;
use service::Sockets;
pub use service::run;
pub use upgrade::answer_takeover_question;

pub struct Daemon {
    pub ports: Ports,
    switch: SwitchCore,
    pub bridge: Bridge,
    /// The flags' and the config's together.
    options: Options,
    roster: Roster,
    monitor: Monitor,
    recorders: Recorders,
}

impl Daemon {
    /// A switch with its first workers, and no ports yet.
    pub fn new(options: Options) -> Result<Self> {
        let daemon = Self::without_workers(options);
        (0..daemon.options.first_workers()).try_for_each(|_| daemon.switch.add_worker(None).map(drop))?;
        Ok(daemon)
    }

    fn without_workers(options: Options) -> Self {
        vuswitch_virtqueue::survive_shrinking_memory();
        let bridge = Bridge::new(options.addresses_per_port.unwrap_or(DEFAULT_ADDRESSES_PER_PORT));
        let switch = SwitchCore::new(bridge.clone());
        switch.prepare_workers(confine_worker);
        let (roster, monitor, recorders) = Default::default();
        Self { ports: Ports::new(switch.clone()), switch, bridge, options, roster, monitor, recorders }
    }

    fn handle(&mut self, request: Request, client: BorrowedFd<'_>, sockets: &Sockets) -> Result<Reply> {
        let done = |()| Value::Null;
        let value = match request {
            Request::Ports => to_value(reports::ports(&self.ports))?,
            Request::Fdb => to_value(reports::addresses(&self.bridge, &self.ports))?,
            Request::Workers => to_value(reports::workers(&self.switch, &self.ports))?,
            Request::Doctor => to_value(doctor::examine(self))?,
            Request::Reload => self.reload().map(done)?,
            Request::WorkersAdd { cpu } => {
                let worker = self.switch.add_worker(cpu)?;
                info!("added worker {worker}");
                json!({ "worker": worker })
            }
            Request::WorkersRemove { worker } => {
                self.switch.remove_worker(worker)?;
                self.monitor.disown(worker);
                info!("removed worker {worker}");
                Value::Null
            }
            Request::PortAdd { spec, directory } => {
                self.add_port(PortSpec::parse(&spec, &self.options.spec_context(directory.as_deref()))?).map(done)?
            }
            Request::PortRemove { name } => self.remove_port(&name).map(done)?,
            Request::PortSet { name, settings } => self.set_port(&name, &settings).map(done)?,
            Request::Capture { name, count } => {
                self.recorders.start(&self.ports.get(&name)?.port, count, client)?;
                return Ok(Reply::HandedOn);
            }
            Request::Upgrade { binary } => {
                let Err(error) = upgrade::hand_over(self, binary, client, sockets);
                let error = error.context("the upgrade was called off, and the old binary runs on");
                warn!("{error:#}");
                return Err(error);
            }
        };
        self.end_orphaned_captures();
        Ok(Reply::Value(value))
    }

    fn end_orphaned_captures(&mut self) {
        self.recorders.end_unless(|id| self.ports.iter().any(|entry| entry.port.id() == id));
    }
}

fn confine_worker() -> std::io::Result<()> {
    static WARNING: std::sync::Once = std::sync::Once::new();
    if let Err(gap) = vuswitch_sandbox::confine_worker() {
        WARNING.call_once(|| warn!("{gap}"));
    }
    Ok(())
}
