//! A switch in this process.

use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use tracing::{info, warn};
use vuswitch_core::bridge::Bridge;
use vuswitch_core::{PortHandle, SwitchCore, Tick};
use vuswitch_gateway::Gateway;
use vuswitch_port_runtime::lock;

use super::balancer::Balancer;
use super::capture::Capture;
use super::error::{Error, ErrorKind, invalid, refused_by_core};
use super::events::{Events, Subscribers};
use super::frame_port::FramePort;
use super::pending::PendingChange;
use super::periodic::PeriodicThread;
use super::port_set::PortSet;
use super::recent::{AGEING_PERIOD, RecentDrops};
use super::reports::{self, PortSnapshot};
use super::rows::{AddressRow, Finding, LeaseRow, PortRow, WorkerRow};
use super::running::ReportLock;
use super::table::{OnFailure, RunningPorts};
use super::{doctor, reach};
use crate::keys::{PortSpec, SetterHome, SpecContext, StrategyName};
use crate::library::memory::Memory;
use crate::library::port::{Port, Report};

/// A device's thread that takes longer is busy opening it, and so has nothing to count.
const DEVICE_PATIENCE: Duration = Duration::from_millis(100);
/// What is left of a name's 128 bytes is for the number that tells it from others.
const LONGEST_OWN_NAME: usize = 120;

/// A switch, with all that the `vuswitch` daemon can do. Any thread may call any method.
///
/// Clones are the same switch. Its threads end when it and all its ports have been dropped.
#[derive(Clone)]
pub struct Switch(pub(super) Arc<SwitchParts>);

pub(super) struct SwitchParts {
    pub core: SwitchCore,
    pub bridge: Bridge,
    /// Held for each change, but never while waiting for a setter or a front end.
    pub table: Mutex<RunningPorts>,
    /// Locked after `table`.
    pub balancer: Mutex<Balancer>,
    pub report_lock: ReportLock,
    pub subscribers: Subscribers,
    pub balancing: OnceLock<PeriodicThread>,
    pub ageing: OnceLock<Option<PeriodicThread>>,
}

/// Changing ports.
impl Switch {
    /// Adds a port from a spec, as `vuswitch port add` does, and returns its name. It lasts until it is removed, or
    /// the switch ends. See [`survive_shrinking_memory`](crate::survive_shrinking_memory).
    ///
    /// # Errors
    /// If the spec is not valid or clashes with another port, or its socket or device cannot be opened.
    pub fn add(&self, spec: &str) -> Result<String, Error> {
        self.change(|ports| ports.add(spec))
    }

    /// Changes the keys of any port, as `vuswitch port set` does. Each of `settings` is `key=value`.
    ///
    /// # Errors
    /// If there is no such port, a setting is not valid, or it cannot change under the port's guest.
    pub fn set(&self, name: &str, settings: &[impl AsRef<str>]) -> Result<(), Error> {
        self.ask_external_setter(name);
        self.change(|ports| ports.set(name, settings))
    }

    /// A change of keys may have to ask it whether it has a guest. One that is slow to answer now is not waited for then,
    /// when that would hold up others.
    pub(crate) fn ask_external_setter(&self, name: &str) {
        let table = lock(&self.0.table);
        let is_external = table.ports.get(name).is_some_and(|spec| spec.attachment.setter == SetterHome::External);
        let port = table.find(name).ok().filter(|_| is_external).cloned();
        drop(table);
        self.0.report_lock.reports(port.iter());
    }

    /// Removes a port that [`add`](Self::add) made.
    ///
    /// # Errors
    /// If there is no such port, or it is one that is removed by dropping its handle.
    pub fn remove(&self, name: &str) -> Result<(), Error> {
        self.change(|ports| ports.remove(name))
    }

    /// Forgets the addresses that are learned at that port, or at all, as `vuswitch fdb flush` does. A guest still owns
    /// its address.
    ///
    /// # Errors
    /// If there is no such port.
    pub fn flush_addresses(&self, port: Option<&str>) -> Result<(), Error> {
        let table = lock(&self.0.table);
        match port {
            Some(name) => self.0.bridge.flush(table.find(name)?.handle.id()),
            None => table.iter().for_each(|(_, port)| self.0.bridge.flush(port.handle.id())),
        }
        Ok(())
    }

    /// Adds, changes and removes any number of ports in one step, and returns once that is in force.
    ///
    /// `edit` must neither call the switch nor drop one of its ports.
    ///
    /// # Errors
    /// If `edit` fails, or a port cannot run. The ports are then as they were, though a guest may have to reconnect
    /// if the change had closed a device in order to open another.
    pub fn change<T>(&self, edit: impl FnOnce(&mut PortSet) -> Result<T, Error>) -> Result<T, Error> {
        let (outcome, pending) = self.begin_change(OnFailure::Undo, edit)?;
        pending.wait();
        Ok(outcome)
    }

    /// Like [`change`](Self::change), but it leaves the wait for setters and front ends to the caller. It waits
    /// only for an idle external setter, to ask whether a guest forbids a key to change.
    ///
    /// # Errors
    /// If `edit` fails, or as `on_failure` says. Nothing has changed then.
    pub fn begin_change<T, E: From<Error>>(
        &self,
        on_failure: OnFailure,
        edit: impl FnOnce(&mut PortSet) -> Result<T, E>,
    ) -> Result<(T, PendingChange), E> {
        self.edit_ports(on_failure, |ports| {
            let owned = ports.owned.clone();
            let outcome = edit(ports)?;
            if ports.owned != owned {
                let cause = "that set of ports is older than a port that lasts as long as its handle; edit the set that is lent";
                return Err(Error::new(ErrorKind::Conflict, cause).into());
            }
            Ok(outcome)
        })
    }

    fn edit_ports<T, E: From<Error>>(
        &self,
        on_failure: OnFailure,
        edit: impl FnOnce(&mut PortSet) -> Result<T, E>,
    ) -> Result<(T, PendingChange), E> {
        let mut table = lock(&self.0.table);
        let mut wanted = table.ports.clone();
        let outcome = edit(&mut wanted)?;
        let (plan, mut pending) = table.change(wanted, on_failure)?;
        for name in &plan.remove {
            info!("port {name}: removed");
        }
        reach::warn_of_mixed_tenants(&table.ports, plan.add.iter().chain(&plan.change));
        pending.added = plan.add;
        pending.changed = plan.change;
        pending.report_lock = self.0.report_lock.clone();
        Ok((outcome, pending))
    }

    /// Adds a port for a guest of this process. Give it keys with [`set`](Self::set) before its queues start.
    ///
    /// A name that is taken gets a number, as in `vm#2`. [`Port::name`] has the result.
    ///
    /// # Errors
    /// If the switch has 4,096 ports.
    pub fn add_port(&self, name: &str, memory: Memory) -> io::Result<Port> {
        let lease = self.add_owned(name, PortSpec::in_process(name))?;
        Ok(Port::new(&lease.handle.clone(), memory, Box::new(lease)))
    }

    /// Adds a port through which this program sends and receives plain frames. It is named as by [`add_port`](Self::add_port).
    ///
    /// # Errors
    /// If the switch has 4,096 ports, or the process is out of descriptors.
    pub fn add_frame_port(&self, name: &str) -> Result<FramePort, Error> {
        let lease = self.add_owned(name, PortSpec::in_process(name))?;
        FramePort::new(&lease.handle.clone(), Box::new(lease)).map_err(Error::host)
    }

    /// Adds a port for a guest of another process, such as QEMU, and listens for it at `path`. It is named as by
    /// [`add_port`](Self::add_port), and uses the copy strategy. Each such port has a thread. See
    /// [`survive_shrinking_memory`](crate::survive_shrinking_memory).
    ///
    /// # Errors
    /// If the switch has 4,096 ports, or the socket cannot be made.
    pub fn add_socket_port(&self, name: &str, path: impl AsRef<Path>) -> io::Result<SocketPort> {
        let context = SpecContext { default_strategy: StrategyName::Copy, ..lock(&self.0.table).ports.context.clone() };
        let mut spec = PortSpec::at("/socket", &context).map_err(invalid)?;
        spec.attachment.path = std::path::absolute(path)?;
        Ok(SocketPort(self.add_owned(name, spec)?))
    }

    fn add_owned(&self, name: &str, mut spec: PortSpec) -> Result<OwnedPort, Error> {
        let printable = name.replace(char::is_control, "?");
        let fits = |&end: &usize| printable.is_char_boundary(end);
        let stem = (1..=LONGEST_OWN_NAME).rev().find(fits).map_or("port", |end| &printable[..end]);
        let (name, pending) = self.edit_ports(OnFailure::Undo, |ports| {
            let numbered = (2..).map(|number| format!("{stem}#{number}"));
            let mut names = [stem.to_owned()].into_iter().chain(numbered);
            let name = names.find(|name| ports.get(name).is_none() && !ports.owned.contains(name)).unwrap_or_default();
            spec.name.clone_from(&name);
            let spec = spec.finish().map_err(invalid)?;
            ports.owned.insert(name.clone());
            ports.insert(Arc::new(spec));
            Ok::<_, Error>(name)
        })?;
        pending.wait();
        let handle = lock(&self.0.table).find(&name)?.handle.clone();
        Ok(OwnedPort { switch: self.clone(), handle })
    }

    /// Has `add` add the port of `vuswitch exec` that has this device.
    #[cfg(feature = "daemon")]
    pub(crate) fn with_device<T>(&self, device: std::os::fd::OwnedFd, add: impl FnOnce() -> T) -> T {
        lock(&self.0.table).hand_device(Some(device));
        let outcome = add();
        lock(&self.0.table).hand_device(None);
        outcome
    }

    #[cfg(feature = "daemon")]
    pub(crate) fn on_end_of_namespace(&self, notify: impl Fn() + Send + Sync + 'static) {
        lock(&self.0.table).on_end_of_namespace(Box::new(notify));
    }

    /// For a process that has been stopped, which its workers may have taken for a guest's slow memory.
    #[cfg(feature = "daemon")]
    pub(crate) fn forget_stalls(&self) {
        self.0.core.forget_stalls();
    }

    /// The ports of `vuswitch exec` whose namespaces have ended.
    #[cfg(feature = "daemon")]
    pub(crate) fn abandoned_ports(&self) -> Vec<String> {
        let has_no_link =
            |server: &vuswitch_port_runtime::PortServer| server.pause().wait(DEVICE_PATIENCE) == Some(false);
        let table = lock(&self.0.table);
        let handed = table.iter().filter(|(spec, port)| {
            spec.attachment.kind.is_handed() && port.handle.local_report().state == vuswitch_core::PortState::Waiting
        });
        handed
            .filter(|(_, port)| lock(&port.server).as_ref().is_none_or(has_no_link))
            .map(|(spec, _)| spec.name.clone())
            .collect()
    }

    /// Removes every socket, and waits only for gateways, which log and reset their connections.
    #[cfg(feature = "daemon")]
    pub(crate) fn close_all(&self) {
        let mut gateways = Vec::new();
        for (spec, port) in lock(&self.0.table).iter() {
            let mut server = lock(&port.server).take();
            server.iter_mut().for_each(|server| server.close());
            gateways.extend(server.filter(|_| spec.attachment.kind.gateway().is_some()));
        }
        let start = std::time::Instant::now();
        for server in gateways {
            server.stop(super::running::PATIENCE.saturating_sub(start.elapsed()));
        }
    }
}

/// Changing workers.
impl Switch {
    /// Like [`start_worker`](Self::start_worker), without the number.
    ///
    /// # Errors
    /// If the calling thread may not use that CPU, or the process is out of threads or descriptors.
    pub fn add_worker(&self, cpu: Option<usize>) -> io::Result<()> {
        self.start_worker(cpu)?;
        Ok(())
    }

    /// Starts another worker thread, bound to `cpu` if there is one, and returns its number. Each queue that starts
    /// from now on goes to the worker that has the fewest.
    ///
    /// # Errors
    /// If the calling thread may not use that CPU, or the process is out of threads or descriptors.
    pub fn start_worker(&self, cpu: Option<usize>) -> Result<u16, Error> {
        self.0.core.add_worker(cpu).map_err(refused_by_core)
    }

    /// Hands a worker's queues to the others, and ends it.
    ///
    /// # Errors
    /// If there is no such worker, it is the last one, or a port is pinned to it.
    pub fn remove_worker(&self, worker: u16) -> Result<(), Error> {
        // No change may pin a port to it meanwhile.
        let _table = lock(&self.0.table);
        self.0.core.remove_worker(worker).map_err(refused_by_core)?;
        lock(&self.0.balancer).added.remove(&worker);
        Ok(())
    }
}

/// Looking at the switch. These may wait a moment for setters that are slow, and hold up no other call meanwhile.
impl Switch {
    /// The ports' names and keys, as they are now.
    pub fn port_set(&self) -> PortSet {
        lock(&self.0.table).ports.clone()
    }

    /// Every port, as `vuswitch ports` lists them.
    pub fn ports(&self) -> Vec<PortRow> {
        self.snapshot().1.into_iter().map(|port| reports::port_row(port, &self.0.bridge)).collect()
    }

    /// The table of learned addresses, as `vuswitch fdb` lists it.
    pub fn addresses(&self) -> impl ExactSizeIterator<Item = AddressRow> + use<> {
        let specs = lock(&self.0.table).iter().map(|(spec, port)| (port.handle.id(), spec.clone())).collect();
        reports::address_rows(self.0.bridge.learned(Tick::now()), specs)
    }

    /// The leases of all gateways, as `vuswitch leases` lists them.
    pub fn leases(&self) -> Vec<LeaseRow> {
        let table = lock(&self.0.table);
        let rows = |(name, gateway): (_, &Gateway)| {
            gateway.leases().into_iter().map(move |lease| reports::lease_row(name, lease))
        };
        table.gateways().iter().flat_map(rows).collect()
    }

    /// Every worker with its queues, as `vuswitch workers` lists them.
    pub fn workers(&self) -> Vec<WorkerRow> {
        let (_, ports) = self.snapshot();
        reports::worker_rows(self.0.core.workers(), ports)
    }

    /// What is wrong with the ports, as `vuswitch doctor` says it. On a polled switch, the first call starts a thread
    /// that wakes once a minute, to tell recent drops from old ones.
    pub fn doctor(&self) -> Vec<Finding> {
        self.age_drops();
        let (ports, snapshots) = self.snapshot();
        doctor::examine(&ports, &snapshots, self.0.bridge.conflicts(Tick::now()))
    }

    /// Starts to copy the frames that a port sends and receives.
    ///
    /// # Errors
    /// If there is no such port, or it has no frames.
    pub fn capture(&self, name: &str) -> Result<Capture, Error> {
        let table = lock(&self.0.table);
        if table.ports.get(name).is_some_and(|spec| !spec.attachment.kind.has_frames()) {
            return Err(
                Error::new(ErrorKind::Invalid, "it has no Ethernet frames to capture; name a NIC's port").in_port(name)
            );
        }
        Ok(Capture::start(table.find(name)?))
    }

    /// Starts a stream of what happens to the ports. There may be any number of streams.
    pub fn events(&self) -> Events {
        self.0.subscribers.subscribe()
    }

    fn snapshot(&self) -> (PortSet, Vec<PortSnapshot>) {
        let table = lock(&self.0.table);
        let set = table.ports.clone();
        let ports: Vec<_> = table.iter().map(|(spec, port)| (spec.clone(), port.clone())).collect();
        let mut gateways: HashMap<_, _> =
            table.gateways().iter().map(|(name, it)| (name.to_owned(), it.clone())).collect();
        drop(table);
        for (_, port) in ports.iter().filter(|(spec, _)| spec.attachment.kind.interface().is_some()) {
            if let Some(server) = &*lock(&port.server) {
                server.pause().refresh_counters(DEVICE_PATIENCE);
            }
        }
        let reports = self.0.report_lock.reports(ports.iter().map(|(_, port)| port));
        let snapshot = |((spec, port), report): ((Arc<PortSpec>, _), _)| PortSnapshot {
            gateway: gateways.remove(&spec.name),
            spec,
            port,
            report,
        };
        (set, ports.into_iter().zip(reports).map(snapshot).collect())
    }

    pub(super) fn age_drops(&self) {
        self.0.ageing.get_or_init(|| {
            let age = |parts: &SwitchParts| {
                let ports: Vec<_> = lock(&parts.table).iter().map(|(_, port)| port.clone()).collect();
                parts.report_lock.mark_drops(&ports, RecentDrops::age);
            };
            let thread = self.every(AGEING_PERIOD, "drop-ageing", age);
            thread
                .map_err(|error| warn!("doctor will take old drops for recent ones, for want of a thread: {error}"))
                .ok()
        });
    }

    pub(super) fn every(&self, period: Duration, name: &str, work: fn(&SwitchParts)) -> io::Result<PeriodicThread> {
        let parts: Weak<_> = Arc::downgrade(&self.0);
        PeriodicThread::start(name, period, move || {
            if let Some(parts) = parts.upgrade() {
                work(&parts);
            }
        })
    }
}

/// Keeps a port in its switch until it is dropped.
struct OwnedPort {
    switch: Switch,
    handle: PortHandle,
}

impl Drop for OwnedPort {
    fn drop(&mut self) {
        let name = self.handle.log().name();
        // It fails only if the port is gone already.
        let _ = self.switch.edit_ports(OnFailure::LeaveOut, |ports| {
            ports.owned.remove(name);
            ports.remove(name)
        });
    }
}

/// A port with a vhost-user socket, which only this user may connect to. Dropping it removes both.
#[must_use = "dropping a port removes it"]
pub struct SocketPort(OwnedPort);

impl SocketPort {
    /// The port's name in its switch.
    pub fn name(&self) -> &str {
        self.0.handle.log().name()
    }

    /// The port's counters and fault.
    pub fn report(&self) -> Report {
        let table = lock(&self.0.switch.0.table);
        // A restart under a guest may have given it another handle.
        let handle = table.find(self.name()).map_or(&self.0.handle, |port| &port.handle).clone();
        drop(table);
        Report::of(&handle)
    }
}

crate::library::opaque_debug!(Switch, SocketPort);
