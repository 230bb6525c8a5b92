//! The daemon's ports, by name.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tracing::warn;
use vuswitch_core::{Port, PortState, Switch};
use vuswitch_strategy_copy::CopyStrategy;
use vuswitch_strategy_remap::{DEFAULT_SWAP_FROM, RemapStrategy, Tally};
use vuswitch_vhost_port::{Endpoint, Server, Strategy};

use super::limits::descriptor_shortage;
use crate::spec::{Attachment, PortSpec, SocketRole, StrategyName, quoted};

/// How long a command waits for a port's thread, which a hostile front end can hold up.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct Entry {
    pub spec: PortSpec,
    pub port: Port,
    pub tally: Arc<Tally>,
    server: Option<Server>,
}

pub struct Ports {
    switch: Switch,
    /// In the order in which they were added.
    entries: Vec<Entry>,
}

impl Ports {
    pub fn new(switch: Switch) -> Self {
        Self { switch, entries: Vec::new() }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter()
    }

    fn position(&self, name: &str) -> Result<usize> {
        let position = self.entries.iter().position(|entry| entry.spec.name == name);
        position.with_context(|| format!("there is no port {}; `vuswitch ports` lists them", quoted(name)))
    }

    /// Succeeds if the port exists with the same settings.
    pub fn add(&mut self, spec: PortSpec) -> Result<()> {
        if self.iter().any(|entry| entry.spec == spec) { Ok(()) } else { self.add_new(spec) }
    }

    pub fn add_new(&mut self, spec: PortSpec) -> Result<()> {
        for Entry { spec: other, .. } in &self.entries {
            let (name, path) = (&other.name, &other.attachment.path);
            ensure!(*name != spec.name, "there is a port {name} already; use another name=, or `vuswitch port set`");
            ensure!(
                *path != spec.attachment.path,
                "{path:?} is in use as the socket of port {name}; choose another path"
            );
        }
        let count = self.entries.len() + 1;
        let port = self.switch.add_port(&spec.name, spec.settings).with_context(|| format!("port {}", spec.name))?;
        let tally = Arc::default();
        let server = serve(&port, &spec.attachment, &tally).with_context(|| match descriptor_shortage(count) {
            Some(shortage) => format!("port {} ({shortage})", spec.name),
            None => format!("port {}", spec.name),
        })?;
        if let (None, Some(shortage)) =
            (descriptor_shortage(count - 1).filter(|_| count > 1), descriptor_shortage(count))
        {
            warn!("{shortage}");
        }
        self.entries.push(Entry { spec, port, tally, server: Some(server) });
        Ok(())
    }

    pub fn remove(&mut self, name: &str) -> Result<()> {
        let mut entry = self.entries.remove(self.position(name)?);
        entry.stop();
        entry.port.log().info(format_args!("removed"));
        Ok(())
    }

    /// Changes all the settings or none.
    pub fn set(&mut self, name: &str, settings: &[String]) -> Result<()> {
        let position = self.position(name)?;
        let entry = &mut self.entries[position];
        let spec = entry.spec.with(settings)?;
        ensure!(spec.name == name, "a port keeps its name; remove it, and add it with the new one");
        let needs_new_server = spec.attachment != entry.spec.attachment;
        if needs_new_server && entry.port.report().state != PortState::Waiting {
            bail!("port {name} is connected, and that key cannot change under a guest; stop the guest first");
        }
        entry.port.configure(spec.settings)?;
        if needs_new_server {
            entry.stop();
            match serve(&entry.port, &spec.attachment, &entry.tally) {
                Ok(server) => entry.server = Some(server),
                Err(error) => {
                    entry.port.configure(entry.spec.settings)?;
                    entry.server = Some(serve(&entry.port, &entry.spec.attachment, &entry.tally)?);
                    return Err(error);
                }
            }
        }
        entry.spec = spec;
        Ok(())
    }

    /// Removes every socket, and waits for nothing.
    pub fn close_all(&mut self) {
        self.entries.iter_mut().for_each(|entry| entry.server = None);
    }
}

impl Entry {
    fn stop(&mut self) {
        if self.server.take().is_some_and(|server| !server.stop(PATIENCE)) {
            self.port
                .log()
                .warn(format_args!("its front end delays the disconnection, which goes on in the background"));
        }
    }
}

fn serve(port: &Port, attachment: &Attachment, tally: &Arc<Tally>) -> Result<Server> {
    let path = shortest_form(&attachment.path);
    let endpoint = match attachment.role {
        SocketRole::Listen => Endpoint::listen(path, attachment.group)?,
        SocketRole::Connect => Endpoint::connect(path)?,
    };
    let strategy: Box<dyn Strategy> = match attachment.strategy {
        StrategyName::Copy => Box::new(CopyStrategy { offer: attachment.offer }),
        StrategyName::Remap => Box::new(RemapStrategy {
            offer: attachment.offer,
            swap_from: attachment.swap_from.unwrap_or(DEFAULT_SWAP_FROM),
            tenant: attachment.tenant.as_deref().map(Arc::from),
            tally: tally.clone(),
        }),
        StrategyName::S2h => Box::new(crate::setter::strategy(attachment)),
    };
    Server::start(port.clone(), endpoint, strategy).context("cannot start its thread")
}

/// A socket's path is limited in length, and the daemon never leaves its working directory.
fn shortest_form(path: &Path) -> &Path {
    std::env::current_dir()
        .ok()
        .filter(|here| here.parent().is_some())
        .and_then(|here| path.strip_prefix(here).ok())
        .unwrap_or(path)
}
