//! The running ports, and the one way to change them.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tracing::warn;
use vuswitch_core::bridge::{Policy, PortRole, Wire};
use vuswitch_core::{MAX_PORTS, PortConfig, PortHandle, PortState, SwitchCore, SwitchError};
use vuswitch_gateway::{Gateways, SenderPort};
use vuswitch_port_runtime::{Endpoint, PortServer, SocketFile, lock};
use vuswitch_stages::gateway::GatewayGuard;
use vuswitch_stages::install;
use vuswitch_stages::mirror::Mirroring;

use super::attach::{self, Attacher, BusyDevice};
use super::error::{Error, ErrorKind, refused_by_core};
use super::events::{EventKind, Subscribers};
use super::limits::descriptor_shortage;
use super::pending::PendingChange;
use super::plan::{Plan, plan};
use super::port_set::{Mirrors, NetworkVlans, PortSet, Wires};
use super::running::{PATIENCE, RunningPort};
use crate::keys::{GatewayNetworks, LinkState, Neighbours, PortSpec, SetterHome, SocketRole, describe_surplus};

/// How long a restart waits for a thread that had no connection, in case it was just accepting one.
const ACCEPT_PATIENCE: Duration = Duration::from_millis(100);

/// What a change does if some of its ports cannot run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnFailure {
    /// It fails, and all ports stay as they were, as for a command. It also refuses to disconnect a guest in order
    /// to change a key.
    Undo,
    /// It fails if that can be told beforehand, and otherwise leaves those ports out, as for a reload.
    RefuseOrLeaveOut,
    /// It leaves those ports out, as for saved ports at a start. The peer of such a port stays off the bridge, and its
    /// VLANs stay closed until it is added again or removed.
    LeaveOut,
}

/// Gives a new or restarted port its socket or device, if it should have one.
pub type StartPort<'a> = dyn FnMut(&Attacher, &PortHandle, &PortSpec) -> Result<Option<PortServer>, Error> + 'a;

pub struct RunningPorts {
    core: SwitchCore,
    attacher: Attacher,
    pub ports: PortSet,
    running: HashMap<String, Arc<RunningPort>>,
    neighbours: Neighbours,
    subscribers: Subscribers,
}

impl RunningPorts {
    pub fn new(core: SwitchCore, attacher: Attacher, ports: PortSet, subscribers: Subscribers) -> Self {
        Self { core, attacher, ports, running: HashMap::new(), neighbours: Neighbours::default(), subscribers }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Arc<PortSpec>, &Arc<RunningPort>)> + Clone {
        self.ports.specs().map(|spec| (spec, &self.running[&spec.name]))
    }

    pub fn find(&self, name: &str) -> Result<&Arc<RunningPort>, Error> {
        self.ports.find(name).map(|_| &self.running[name])
    }

    /// Names the device of the next port of `vuswitch exec`.
    #[cfg(feature = "daemon")]
    pub fn hand_device(&self, device: Option<std::os::fd::OwnedFd>) {
        *lock(&self.attacher.handed) = device;
    }

    #[cfg(feature = "daemon")]
    pub fn on_end_of_namespace(&self, notify: Box<dyn Fn() + Send + Sync>) {
        let _ = self.attacher.on_end_of_namespace.set(notify);
    }

    pub fn gateways(&self) -> &Gateways {
        &self.attacher.gateways
    }

    /// Makes `wanted` the running ports. Also returns what that has changed.
    pub fn change(&mut self, mut wanted: PortSet, on_failure: OnFailure) -> Result<(Plan, PendingChange), Error> {
        wanted.finish_edit();
        let mut steps = plan(&self.ports, &wanted);
        let mut endpoints = HashMap::new();
        let mut failures = self.prepare(&wanted, &steps, on_failure, &mut endpoints);
        failures.extend(self.prepare_gateways(&wanted, &steps, on_failure));
        if !failures.is_empty() {
            if on_failure != OnFailure::LeaveOut {
                self.abandon();
                return Err(explain_shortage(failures.swap_remove(0), &wanted));
            }
            wanted.leave_out(&failures);
            steps = plan(&self.ports, &wanted);
        }

        let mut devices = HashMap::new();
        if on_failure == OnFailure::Undo {
            devices = self.open_devices(&wanted, &steps).inspect_err(|_| self.abandon())?;
        }

        let former = std::mem::replace(&mut self.ports, wanted);
        let busy = if on_failure == OnFailure::Undo { BusyDevice::Fail } else { BusyDevice::Wait };
        let start = &mut |attacher: &Attacher, port: &PortHandle, spec: &PortSpec| match devices.remove(&spec.name) {
            Some(server) => Ok(server),
            None => attacher.serve(port, spec, endpoints.remove(&spec.name), busy),
        };
        let mut pending = PendingChange::default();
        failures.extend(self.apply(&former, &steps, start, &mut pending));
        let mut failures: Vec<_> = failures.into_iter().map(|error| explain_shortage(error, &self.ports)).collect();
        if !failures.is_empty() && on_failure == OnFailure::Undo {
            for error in self.replace(former, &mut start_plainly, &mut pending) {
                warn!("a change was undone, but a port that it had stopped cannot start again: {error}");
            }
            return Err(failures.swap_remove(0));
        }
        if !failures.is_empty() {
            self.leave_out(&failures, &mut pending);
            steps = plan(&former, &self.ports);
        }
        if let Some(shortage) = descriptor_shortage(self.running.len())
            && (former.specs().len() == 0 || descriptor_shortage(former.specs().len()).is_none())
        {
            warn!("{shortage}");
        }
        let removed: Vec<_> = former.names().filter(|&name| self.ports.is_gone(name)).map(str::to_owned).collect();
        pending.gateways.extend(self.attacher.gateways.forget(&removed));
        pending.failures = failures;
        Ok((steps, pending))
    }

    /// Makes `wanted` the running ports without any check, and leaves out those that fail.
    pub fn replace(&mut self, wanted: PortSet, start: &mut StartPort<'_>, pending: &mut PendingChange) -> Vec<Error> {
        let former = std::mem::replace(&mut self.ports, wanted);
        let failures = self.apply(&former, &plan(&former, &self.ports), start, pending);
        if failures.is_empty() {
            self.index_neighbours();
        } else {
            self.leave_out(&failures, pending);
        }
        failures
    }

    fn leave_out(&mut self, failures: &[Error], pending: &mut PendingChange) {
        let former = self.ports.clone();
        self.ports.leave_out(failures);
        // This only removes ports, so nothing can fail.
        self.apply(&former, &plan(&former, &self.ports), &mut start_plainly, pending);
        self.index_neighbours();
    }

    fn index_neighbours(&mut self) {
        self.neighbours = self.ports.specs().map(|spec| &**spec).collect();
    }

    /// Takes back what was prepared for a change that is refused.
    fn abandon(&mut self) {
        self.index_neighbours();
        self.attacher.gateways.abandon();
    }

    /// Like `prepare`, for what gateways need. At a start they run without a port or a file that they cannot have yet.
    fn prepare_gateways(&mut self, wanted: &PortSet, plan: &Plan, on_failure: OnFailure) -> Vec<Error> {
        let unopened = self.attacher.gateways.prepare(&wanted.wanted_gateways());
        let unopened = unopened.into_iter().filter(|_| on_failure != OnFailure::LeaveOut);
        let is_touched =
            |name: &str| [&plan.add, &plan.change, &plan.rewire].iter().any(|names| names.iter().any(|it| it == name));
        let surplus = wanted.gateways(&wanted.wires()).surplus.into_iter().filter_map(|[later, first]| {
            let [new, old] = if is_touched(later) { [later, first] } else { [first, later] };
            is_touched(new).then(|| Error::new(ErrorKind::Conflict, describe_surplus(old)).in_port(new))
        });
        surplus.chain(unopened.map(|(name, error)| Error::host(error).in_port(name))).collect()
    }

    /// Finds what would fail half-way, and makes the new sockets, before any port is changed.
    fn prepare(
        &mut self,
        wanted: &PortSet,
        plan: &Plan,
        on_failure: OnFailure,
        endpoints: &mut HashMap<String, Endpoint>,
    ) -> Vec<Error> {
        for name in plan.remove.iter().chain(&plan.change) {
            self.neighbours.remove(name);
        }
        let workers: HashSet<_> = self.core.workers().iter().map(|worker| worker.id).collect();
        let stopping = plan.remove.iter().chain(&plan.restart).filter_map(|name| self.ports.get(name));
        let listening = stopping.filter(|spec| spec.is_plugged() && spec.attachment.role == SocketRole::Listen);
        let freed_sockets: HashSet<_> = listening.map(|spec| &spec.attachment.path).collect();
        let mut room = MAX_PORTS + plan.remove.len() - self.running.len();

        let mut prepare_port = |spec: &PortSpec| {
            let old = self.ports.get(&spec.name);
            self.neighbours.insert(spec).map_err(|error| Error::new(ErrorKind::Conflict, error))?;
            if let Some(pin) = spec.settings.worker.filter(|pin| !workers.contains(pin)) {
                return Err(refused_by_core(SwitchError::NoSuchWorker(pin)));
            }
            match old {
                None => room = room.checked_sub(1).ok_or(refused_by_core(SwitchError::TooManyPorts))?,
                Some(old) if plan.restart.contains(&spec.name) => {
                    let reattaches = spec.is_plugged() && !old.attachment.can_become(&spec.attachment);
                    if on_failure == OnFailure::Undo && reattaches && has_guest(old, &self.running[&spec.name]) {
                        let cause = "it is connected, and that key cannot change under a guest; stop the guest first";
                        return Err(Error::new(ErrorKind::Conflict, cause));
                    }
                    let has_leases = self.attacher.gateways.get(&spec.name).is_some_and(|it| !it.leases().is_empty());
                    if on_failure == OnFailure::Undo && reattaches && has_leases {
                        let cause = "guests hold leases in its subnets; remove the port and add it again, and have them ask anew";
                        return Err(Error::new(ErrorKind::Conflict, cause));
                    }
                }
                Some(_) => return Ok(()),
            }
            let attachment = &spec.attachment;
            self.attacher.check(attachment)?;
            if !spec.is_plugged() || !attachment.kind.has_socket() {
                return Ok(());
            }
            if freed_sockets.contains(&attachment.path) {
                return SocketFile::check_folder(&attachment.path).map_err(Error::host);
            }
            endpoints.insert(spec.name.clone(), attach::endpoint(attachment)?);
            Ok(())
        };
        let specs = plan.change.iter().chain(&plan.add).filter_map(|name| wanted.get(name));
        specs.filter_map(|spec| Some(prepare_port(spec).err()?.in_port(&spec.name))).collect()
    }

    /// Opens the new ports' devices, off the bridge, so that one that fails has cost no other port its connection.
    ///
    /// It opens none if no other port is at stake, or if one that stops may hold a device that is wanted.
    fn open_devices(&mut self, wanted: &PortSet, plan: &Plan) -> Result<HashMap<String, Option<PortServer>>, Error> {
        let mut stopping = plan.remove.iter().chain(&plan.restart).filter_map(|name| self.ports.get(name));
        let must_wait = stopping.any(|spec| spec.attachment.kind.is_device()) || self.needs_numbers(plan);
        let mut servers = HashMap::new();
        if must_wait || plan.remove.is_empty() && plan.change.is_empty() {
            return Ok(servers);
        }
        let mut opened = Vec::new();
        let mut devices = plan
            .add
            .iter()
            .filter_map(|name| wanted.get(name))
            .filter(|it| it.attachment.kind.is_device() && it.attachment.kind.gateway().is_none());
        let outcome = devices.try_for_each(|spec| {
            let in_port = |error: Error| error.in_port(&spec.name);
            let port = self.add_to_core(spec).map_err(in_port)?;
            self.subscribers.publish(&spec.name, &EventKind::Added);
            opened.push(&spec.name);
            let config = PortConfig { settings: spec.settings, ..off_the_bridge(port.clone()).1 };
            self.core.configure(vec![(port.clone(), config)]).map_err(refused_by_core).map_err(in_port)?;
            servers
                .insert(spec.name.clone(), self.attacher.serve(&port, spec, None, BusyDevice::Fail).map_err(in_port)?);
            Ok(())
        });
        if let Err(error) = outcome {
            for server in servers.into_values().flatten() {
                server.stop(PATIENCE);
            }
            for name in opened {
                self.running.remove(name);
                self.subscribers.publish(name, &EventKind::Removed);
            }
            return Err(explain_shortage(error, wanted));
        }
        Ok(servers)
    }

    fn add_to_core(&mut self, spec: &PortSpec) -> Result<PortHandle, Error> {
        let port = self.core.add_port(&spec.name, spec.settings).map_err(refused_by_core)?;
        self.running.insert(spec.name.clone(), RunningPort::new(port.clone()));
        Ok(port)
    }

    /// At the limit, the ports that start need the numbers of those that stop.
    fn needs_numbers(&self, plan: &Plan) -> bool {
        self.running.len() + plan.add.len() + plan.restart.len() > MAX_PORTS
    }

    /// Carries out the plan that leads from `former` to `self.ports`, and returns why ports did not start.
    ///
    /// Ports stop first, so that their sockets and devices are free for others. They start last, so that nobody
    /// connects before the policies are in force.
    fn apply(
        &mut self,
        former: &PortSet,
        plan: &Plan,
        start: &mut StartPort<'_>,
        pending: &mut PendingChange,
    ) -> Vec<Error> {
        let lingering = self.stop(former, plan, pending);
        let starting: Vec<_> =
            plan.add.iter().chain(&plan.restart).filter_map(|name| self.ports.get(name)).cloned().collect();
        let mut failures = Vec::new();
        for name in &plan.remove {
            self.subscribers.publish(name, &EventKind::Removed);
        }
        for name in plan.add.iter().filter(|&name| !self.running.contains_key(name)) {
            self.subscribers.publish(name, &EventKind::Added);
        }
        for spec in &starting {
            if !self.running.contains_key(&spec.name)
                && let Err(error) = self.add_to_core(spec)
            {
                failures.push(error.in_port(&spec.name));
            }
        }
        let tunnel_ports: BTreeSet<_> =
            self.ports.specs().filter_map(|spec| Some(spec.attachment.kind.tunnel()?.port)).collect();
        let gateways = &mut self.attacher.gateways;
        pending.gateways.extend(gateways.apply(&self.ports.wanted_gateways(), &Vec::from_iter(tunnel_ports)));
        gateways.set_senders(self.ports.specs().filter_map(|spec| {
            let is_uplink = spec.attachment.kind.side() == PortRole::Uplink;
            let port = self.running.get(&spec.name).filter(|_| spec.attachment.kind.gateway().is_none())?;
            Some(SenderPort { id: port.handle.id(), name: &spec.name, is_uplink })
        }));
        self.attacher.vsock.place(&self.ports, &self.attacher.gateways);
        let configured = self.configure(former, plan, lingering, pending);
        for name in &plan.change {
            self.subscribers.publish(name, &EventKind::Changed);
        }
        for spec in &starting {
            let Some(port) = self.running.get(&spec.name) else { continue };
            let configured = configured.as_ref().map_err(|error| Error::new(ErrorKind::Invalid, error.to_string()));
            match configured.and_then(|()| start(&self.attacher, &port.handle, spec)) {
                Ok(server) => *lock(&port.server) = server,
                Err(error) => failures.push(error.in_port(&spec.name)),
            }
        }
        if starting.iter().any(|spec| spec.attachment.kind.gateway().is_some()) {
            self.attacher.gateways.spread_listeners();
        }
        for spec in plan.change.iter().filter_map(|name| self.ports.get(name)) {
            if former.get(&spec.name).is_some_and(|old| old.owner != spec.owner)
                && let Some(port) = self.running.get(&spec.name)
                && let Some(server) = &*lock(&port.server)
            {
                match server.open_to(spec.owner, spec.attachment.group.is_some()) {
                    Ok(()) => server.set_owner(spec.owner),
                    Err(error) => failures.push(Error::host(error).in_port(&spec.name)),
                }
            }
        }
        if let Err(error) = configured {
            let changed = plan.change.iter().filter(|&name| !plan.restart.contains(name));
            failures.extend(changed.map(|name| Error::new(ErrorKind::Invalid, error.to_string()).in_port(name)));
        }
        failures
    }

    /// Closes the ports that go or restart. Returns those that are out of the table, but that a guest or a capture
    /// may keep alive.
    fn stop(&mut self, former: &PortSet, plan: &Plan, pending: &mut PendingChange) -> Vec<PortHandle> {
        let needs_numbers = self.needs_numbers(plan);
        let mut awaited = Vec::new();
        let mut lingering = Vec::new();
        for old in plan.remove.iter().chain(&plan.restart).filter_map(|name| former.get(name)) {
            let Some(port) = self.running.get(&old.name).cloned() else { continue };
            let mut server = lock(&port.server).take();
            if let Some(server) = &mut server {
                server.close();
            }
            let has_socket = old.attachment.kind.has_socket();
            let is_connected = has_socket && port.handle.local_report().state != PortState::Waiting;
            let new = self.ports.get(&old.name);
            let starts_again = new.is_some_and(|new| new.is_plugged());
            // A front end can hold its port's thread up, but a device must be free before it is opened again.
            match server {
                Some(server) if !has_socket || needs_numbers => awaited.push((server, PATIENCE)),
                Some(server) if starts_again && !is_connected => awaited.push((server, ACCEPT_PATIENCE)),
                Some(server) => pending.disconnecting.push((port.handle.log().clone(), server)),
                None => {}
            }
            // The old connection keeps the core's port, so the new one gets another.
            let is_replaced = starts_again && is_connected;
            if is_replaced && old.is_plugged() {
                warn!("port {}: its guest must reconnect, because how it attaches has changed", old.name);
            }
            if new.is_none() || is_replaced {
                self.running.remove(&old.name);
                lingering.push(port.handle.clone());
            }
        }
        let start = Instant::now();
        for (server, patience) in awaited {
            server.stop(patience.saturating_sub(start.elapsed()));
        }
        if needs_numbers {
            let _ = self.core.configure(lingering.drain(..).map(off_the_bridge).collect());
        }
        lingering
    }

    /// Puts all that changes in force in one step.
    fn configure(
        &self,
        former: &PortSet,
        plan: &Plan,
        gone: Vec<PortHandle>,
        pending: &mut PendingChange,
    ) -> Result<(), SwitchError> {
        let wires = self.ports.wires();
        let mirrors = self.ports.mirrors();
        let gateways = self.ports.gateways(&wires);
        let names = plan.add.iter().chain(&plan.change).chain(&plan.rewire);
        let ports = names.filter_map(|name| self.running.get(name).zip(self.ports.get(name)));
        let configs = ports
            .map(|(port, spec)| (port.handle.clone(), self.config(&port.handle, spec, &wires, &mirrors, &gateways)));
        let changes = gone.into_iter().map(off_the_bridge).chain(configs).collect();
        // No VLAN may open for a moment while it passes from a port to a reservation, or back.
        if plan.reserves_other_vlans {
            let mut both = former.reserved_vlans.clone();
            for (network, vlans) in &self.ports.reserved_vlans {
                *both.entry(network.clone()).or_default() |= vlans;
            }
            self.reserve_vlans(&both);
        }
        pending.unconfirmed.push(self.core.configure(changes)?);
        pending.reconfigured.extend(plan.change.iter().filter_map(|name| self.running.get(name)).cloned());
        if plan.reserves_other_vlans {
            self.reserve_vlans(&self.ports.reserved_vlans);
        }
        Ok(())
    }

    fn reserve_vlans(&self, networks: &NetworkVlans) {
        let numbered = networks.iter().map(|(name, vlans)| (self.core.network(name.as_deref()), vlans.clone()));
        self.core.reserve_vlans(numbered.collect());
    }

    fn config(
        &self,
        port: &PortHandle,
        spec: &PortSpec,
        wires: &Wires<'_>,
        mirrors: &Mirrors<'_>,
        gateways: &GatewayNetworks<'_>,
    ) -> PortConfig {
        let wire_to = |peer: &Option<&str>| match peer.and_then(|peer| self.running.get(peer)) {
            Some(peer) => Wire::To(peer.handle.id()),
            None => Wire::Loose,
        };
        let is_mirror = spec.policy.is_mirror();
        let policy = Policy {
            network: self.core.network(spec.policy.network.as_deref()),
            identity: spec.identity(),
            wire: if is_mirror { Some(Wire::Loose) } else { wires.get(&*spec.name).map(wire_to) },
            is_down: spec.policy.link != LinkState::Up,
            vlans: spec.vlans(),
            allowed_sources: spec.policy.allowed_sources.clone(),
            is_isolated: spec.policy.is_isolated,
            is_tunnel: spec.attachment.kind.tunnel().is_some(),
            role: spec.attachment.kind.side(),
        };
        let mut stages = vuswitch_stages::build(port, &spec.feature_keys);
        let mirrors = mirrors.get(&*spec.name).into_iter().flatten().filter_map(|&name| self.running.get(name));
        install(&mut stages, Mirroring { is_mirror, mirrors: mirrors.map(|mirror| mirror.handle.id()).collect() });
        if policy.wire.is_none() {
            let claims = |(vlan, name)| Some((vlan, self.gateways().get(name)?.claims()));
            let gateways = gateways.guarded_against(spec).into_iter().filter_map(claims).collect();
            install(&mut stages, GatewayGuard { is_gateway: spec.attachment.kind.gateway().is_some(), gateways });
        }
        PortConfig { settings: spec.settings, policy, stages }
    }
}

fn start_plainly(attacher: &Attacher, port: &PortHandle, spec: &PortSpec) -> Result<Option<PortServer>, Error> {
    attacher.serve(port, spec, None, BusyDevice::Wait)
}

fn off_the_bridge(port: PortHandle) -> (PortHandle, PortConfig) {
    (port, PortConfig { policy: Policy { is_down: true, ..Policy::default() }, ..PortConfig::default() })
}

fn has_guest(spec: &PortSpec, port: &RunningPort) -> bool {
    // An external setter stays connected between guests, so only it can tell.
    let is_external = spec.attachment.setter == SetterHome::External;
    let report = if is_external { port.handle.report() } else { port.handle.local_report() };
    spec.attachment.kind.has_socket() && report.state != PortState::Waiting
}

fn explain_shortage(error: Error, ports: &PortSet) -> Error {
    match descriptor_shortage(ports.specs().len()).zip(error.port()) {
        Some((shortage, port)) if error.kind() == ErrorKind::Host => {
            Error::host(format!("{shortage}: {}", error.cause())).in_port(port)
        }
        _ => error,
    }
}
