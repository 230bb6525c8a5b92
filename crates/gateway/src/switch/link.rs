//! A gateway's channel and its child, on its port's thread.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create, timerfd_settime,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use vuswitch_core::{Fault, PortQueues, eventfd};
use vuswitch_keys::values;
use vuswitch_port_runtime::{FdExporter, Link, Progress, SavedFd};
use vuswitch_strategy_s2h::channel::Channel;
use vuswitch_strategy_s2h::protocol::plain;

use super::child_socket::{GatewayChild, GatewayCommand};
use super::flow_log;
use super::resolver_files::ResolverReader;
use super::state::Gateway;
use crate::forward::PortForward;
use crate::lease::{Lease, MOST_ADDRESSES6, is_host_name};
use crate::protocol::{FlowRecord, FromGateway, ToGateway};

const MESSAGES_OF_A_TURN: usize = 1024;
/// For a child to log its open connections, when its port goes.
const STOP_PATIENCE: Duration = Duration::from_secs(1);

/// Later versions must read this form.
#[derive(Serialize, Deserialize)]
pub struct SavedGateway {
    pub pid: i32,
    pub lifeline: SavedFd,
    /// The start of a message.
    pub bytes: Vec<u8>,
    pub channel: [SavedFd; 4],
    pub last_ticket: u32,
    /// By their forwards.
    pub listeners: BTreeMap<String, SavedFd>,
    pub leases: Vec<Lease>,
}

pub struct GatewayLink {
    queues: PortQueues,
    gateway: Gateway,
    child: GatewayChild,
    command: GatewayCommand,
    channel: Arc<Channel>,
    /// It watches the child's socket and the next two.
    epoll: OwnedFd,
    wakeup: Arc<OwnedFd>,
    /// For another attempt at forwards that are busy.
    timer: OwnedFd,
    resolver: ResolverReader,
    /// What the child has been told.
    sent_serial: Option<u64>,
    sent_forwards: BTreeSet<PortForward>,
    unlogged: Vec<FlowRecord>,
    unconfirmed_lease: Option<u64>,
    has_ended: bool,
}

impl GatewayLink {
    pub fn new(
        queues: PortQueues,
        gateway: Gateway,
        child: GatewayChild,
        channel: Arc<Channel>,
        command: GatewayCommand,
    ) -> io::Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let wakeup = Arc::new(eventfd::create()?);
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
        for fd in [child.reader.socket.as_fd(), wakeup.as_fd(), timer.as_fd()] {
            epoll::add(&epoll, fd, EventData::new_u64(0), EventFlags::IN)?;
        }
        gateway.state().wakeup = Arc::downgrade(&wakeup);
        eventfd::signal(&wakeup);
        Ok(Self {
            queues,
            gateway,
            child,
            command,
            channel,
            epoll,
            wakeup,
            timer,
            resolver: ResolverReader::default(),
            sent_serial: None,
            sent_forwards: BTreeSet::new(),
            unlogged: Vec::new(),
            unconfirmed_lease: None,
            has_ended: false,
        })
    }

    /// Tells the child what has changed.
    fn configure(&mut self) -> io::Result<()> {
        let mut state = self.gateway.state();
        let lacks_sockets = state.listeners.len() < state.settings.forwards.len();
        let bound = if lacks_sockets { self.gateway.bind_forwards(&mut state) } else { Ok(()) };
        let news = (self.sent_serial.replace(state.serial) != Some(state.serial))
            .then(|| (state.serial, state.setup(), state.listeners.clone(), std::mem::take(&mut state.removed_ports)));
        drop(state);
        if lacks_sockets {
            let [retry, never] = [i64::from(bound.is_err()), 0].map(|tv_sec| Timespec { tv_sec, tv_nsec: 0 });
            timerfd_settime(
                &self.timer,
                TimerfdTimerFlags::empty(),
                &Itimerspec { it_interval: never, it_value: retry },
            )?;
            self.note_trouble("forward_busy", bound);
        }
        let Some((serial, setup, listeners, removed)) = news else { return Ok(()) };
        if !removed.is_empty() {
            self.child.send(&ToGateway::Forget { ports: removed.into_iter().collect() }, &[])?;
        }
        self.child.send(&ToGateway::Configure { serial, setup }, &[])?;
        for (forward, socket) in listeners.iter().filter(|(forward, _)| !self.sent_forwards.contains(forward)) {
            self.child.send(&ToGateway::Listen { forward: forward.to_string() }, &[socket.as_fd()])?;
        }
        self.sent_forwards = listeners.into_keys().collect();
        Ok(())
    }

    fn note_trouble(&self, problem: &'static str, outcome: io::Result<()>) {
        let troubles = &mut self.gateway.state().troubles;
        match outcome.map_err(|error| error.to_string()) {
            Ok(()) => drop(troubles.remove(problem)),
            Err(cause) if troubles.insert(problem, cause.clone()).is_none() => {
                self.queues.log().alert(format_args!("{cause}"))
            }
            Err(_) => {}
        }
    }

    fn handle(&mut self, message: FromGateway) -> Result<(), Fault> {
        let port = self.queues.port();
        match message {
            FromGateway::Ready { .. } => {}
            FromGateway::Failed { cause } => return Err(plain(&cause).into()),
            FromGateway::Configured { serial } => self.gateway.confirm(serial),
            FromGateway::Lease { serial, lease } => {
                let mut state = self.gateway.state();
                let subnets = state.settings.subnets;
                let is_given = subnets.pool().contains(&lease.address)
                    || subnets.is_for_a_guest(lease.address.into())
                        && state.settings.fixed_leases.values().any(|&it| it == lease.address);
                let is_plain = values::name(&lease.port).is_ok() && lease.name.as_deref().is_none_or(is_host_name);
                if !is_plain || lease.addresses6.len() > MOST_ADDRESSES6 {
                    return Err("it has sent a lease that cannot be".into());
                }
                if is_given || state.leases.at(lease.address).is_some() {
                    state.leases.insert(lease);
                    state.has_unsaved_leases = true;
                }
                self.unconfirmed_lease = Some(serial);
            }
            FromGateway::ReadResolver => self.child.send(&ToGateway::Resolver(self.resolver.read()), &[])?,
            FromGateway::Flow(record) => self.unlogged.push(record),
            FromGateway::Refused { port: guest, reason, count, latest } => {
                let [name, ..] = reason.describe();
                port.counter("gateway_refusals", &[("reason", name)]).add(count);
                self.gateway.state().note_refusals(
                    guest.filter(|it| values::name(it).is_ok()),
                    reason,
                    count,
                    plain(&latest),
                );
            }
            FromGateway::Counted { connections, unlogged } => {
                port.counter("gateway_connections", &[]).add(connections);
                port.counter("flow_log_omissions", &[]).add(unlogged);
            }
            FromGateway::Ended => self.has_ended = true,
        }
        Ok(())
    }

    fn listen(&mut self, deadline: Option<Instant>) -> Result<(), Fault> {
        for _ in 0..MESSAGES_OF_A_TURN {
            match self.child.receive(deadline) {
                Ok(Some(message)) => self.handle(message)?,
                Ok(None) => break,
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Err("it died".into()),
                Err(error) => return Err(plain(&error.to_string()).into()),
            }
            if self.has_ended {
                break;
            }
        }
        Ok(())
    }

    fn write_files(&mut self) {
        let records = std::mem::take(&mut self.unlogged);
        let path = self.gateway.state().settings.flow_log.clone();
        if let Some(path) = path.filter(|_| !records.is_empty()) {
            let outcome = flow_log::append(&path, &records);
            self.queues.port().counter("flow_log_omissions", &[]).add(if outcome.is_ok() {
                0
            } else {
                records.len() as u64
            });
            self.note_trouble("flow_log_unwritable", outcome);
        }
        if self.gateway.state().has_unsaved_leases {
            self.note_trouble("lease_file_unwritable", self.gateway.save_leases());
        }
    }

    fn turn(&mut self) -> Result<(), Fault> {
        eventfd::clear(&self.wakeup);
        eventfd::clear(&self.timer);
        let heard = self.listen(None);
        self.write_files();
        heard?;
        if self.has_ended {
            self.replace_child()?;
        }
        self.configure()?;
        let new_lanes = std::mem::take(&mut self.gateway.state().new_lanes);
        for (port, (address, socket)) in new_lanes {
            self.child.send(&ToGateway::Lanes { port, address }, &[socket.as_fd()])?;
        }
        if let Some(serial) = self.unconfirmed_lease.take() {
            self.child.send(&ToGateway::Stored { serial }, &[])?;
        }
        Ok(())
    }

    /// For a child that has retired. Frames wait in the channel meanwhile.
    fn replace_child(&mut self) -> io::Result<()> {
        epoll::delete(&self.epoll, &*self.child.reader.socket)?;
        self.child = GatewayChild::start(&self.command, &self.gateway, &self.channel, self.queues.log())?;
        epoll::add(&self.epoll, &*self.child.reader.socket, EventData::new_u64(0), EventFlags::IN)?;
        self.resolver = ResolverReader::default();
        self.sent_serial = None;
        self.sent_forwards.clear();
        self.unconfirmed_lease = None;
        self.has_ended = false;
        Ok(())
    }
}

impl AsFd for GatewayLink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

impl Link for GatewayLink {
    fn advance(&mut self) -> Result<Progress, Fault> {
        if let Err(cause) = self.turn() {
            self.has_ended = true;
            let pid = self.child.process.pid();
            return Err(format!("its gateway, process {pid}, has failed ({cause}), and its connections with it; another is being started").into());
        }
        Ok(Progress::Open)
    }

    fn save(&self, exporter: &mut FdExporter) -> io::Result<Value> {
        let state = self.gateway.state();
        let (pid, lifeline) = self.child.process.save(exporter);
        Ok(serde_json::to_value(SavedGateway {
            pid,
            lifeline,
            bytes: self.child.reader.bytes.clone(),
            channel: self.channel.descriptors().map(|fd| exporter.keep(fd)),
            last_ticket: self.channel.last_ticket(),
            listeners: state
                .listeners
                .iter()
                .map(|(forward, socket)| (forward.to_string(), exporter.keep(socket)))
                .collect(),
            leases: state.leases.iter().cloned().collect(),
        })?)
    }
}

impl Drop for GatewayLink {
    fn drop(&mut self) {
        let deadline = Instant::now() + STOP_PATIENCE;
        let mut is_heard = !self.has_ended && self.child.send(&ToGateway::Stop, &[]).is_ok();
        while is_heard && !self.has_ended && Instant::now() < deadline {
            is_heard = self.listen(Some(deadline)).is_ok();
            self.write_files();
        }
        // Its last frames are the resets of its connections.
        self.queues.flush(1);
        let mut state = self.gateway.state();
        state.wakeup = Default::default();
        let serial = state.serial;
        drop(state);
        self.gateway.confirm(serial);
    }
}
