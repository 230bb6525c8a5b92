//! All that the switch holds for one guest's vsock device, and how a connection ends.

use std::collections::{HashMap, VecDeque};
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::net::sockopt::set_socket_send_buffer_size;
use rustix::net::{SendFlags, sendmsg};
use rustix::time::{TimerfdClockId, TimerfdFlags, timerfd_create};
use vuswitch_core::{PortHandle, StatCounter, Tick, eventfd};
use vuswitch_gateway::FlowOutcome;
use vuswitch_gateway::lane_protocol::{LaneRequest, LaneSocket};
use vuswitch_guest_abi::agent::{ToAgent, encode_line};
use vuswitch_guest_abi::lane::SwitchFlags;
use vuswitch_port_runtime::{descriptor_ceiling, lock};
use vuswitch_rdma::{Adapter, Engine};
use vuswitch_virtio_net::SourceHook;
use vuswitch_virtqueue::PinnedPages;

use crate::access::GuestAccess;
use crate::connection::{
    CALLED, EndKind, GuestEnd, GuestPhase, Readiness, SharedConnection, StreamEnd, StreamKind, VsockConnection,
};
use crate::directory::{VsockDirectory, VsockMember};
use crate::packet::{PacketHeader, op};
use crate::queue::PacketQueue;
use crate::socket::IoVectors;
use crate::staging::Staging;
use crate::table::StreamTable;

pub const TO_GUEST: usize = 0;
pub const FROM_GUEST: usize = 1;

/// What an event of the port's epoll is about, if not a connection.
pub const ANYTHING: u64 = 0;
pub const GUEST_KICK: u64 = 1;
pub const GATEWAY: u64 = 2;

/// The host's calls seem to come from here on.
pub const FIRST_HOST_PORT: u32 = 1 << 30;
/// The longest message of a host's seqpacket socket.
const SCRATCH_LEN: usize = 256 << 10;

/// The keys of a vsock port that cannot change under its guest.
#[derive(Clone, Debug)]
pub struct VsockOptions {
    pub cid: u32,
    pub host: Option<PathBuf>,
    /// Who else may connect to `host`.
    pub group: Option<u32>,
    pub has_lanes: bool,
    pub has_rdma: bool,
}

#[derive(Clone, Copy)]
pub enum VsockRefusal {
    WrongCid,
    Unreachable,
    NobodyListens,
    Quota,
    BadStream,
}

impl VsockRefusal {
    const NAMES: [&str; 5] = ["wrong_cid", "unreachable", "nobody_listens", "quota", "bad_stream"];
}

#[derive(Clone)]
pub struct VsockCounters {
    pub connections: StatCounter,
    pub lanes: StatCounter,
    pub rdma_pairs: StatCounter,
    refusals: [StatCounter; VsockRefusal::NAMES.len()],
}

impl VsockCounters {
    pub fn refuse(&self, reason: VsockRefusal) {
        self.refusals[reason as usize].add(1);
    }
}

/// What the task leaves to the port's thread.
pub struct Errands {
    pub wakeup: OwnedFd,
    /// Connections to the host's sockets.
    pub calls: Mutex<Vec<SharedConnection>>,
    pub needs_gateway: Mutex<bool>,
}

#[derive(Default)]
pub struct AgentSession {
    pub connection: u64,
    pub is_welcome: bool,
    pub unsent: Vec<u8>,
    /// For its next request.
    pub pages: PinnedPages,
    /// The calls that it has been offered, with when each is given up.
    pub offers: VecDeque<(Tick, u64)>,
}

pub struct GatewayChannel {
    pub name: String,
    pub socket: LaneSocket,
    pub is_readable: bool,
    pub unsent: VecDeque<LaneRequest>,
    /// The connections that it has a part in, by its names for them.
    pub loans: HashMap<u64, u64>,
}

pub struct VsockDevice {
    pub options: VsockOptions,
    pub member: Arc<VsockMember>,
    pub directory: VsockDirectory,
    pub counters: VsockCounters,
    pub errands: Arc<Errands>,
    /// It watches the edges of the kicks, the timer and every socket, and is the task's kick.
    pub epoll: Arc<OwnedFd>,
    pub timer: OwnedFd,
    pub timer_set_to: Option<Tick>,
    pub descriptor_ceiling: i32,
    pub queues: [Option<Box<dyn PacketQueue>>; 2],
    pub hook: Option<Box<dyn SourceHook>>,
    /// Both queues run, and the guest has broken neither.
    pub is_running: bool,
    /// A back end before this one may have left the guest without them.
    pub may_owe_interrupts: bool,
    /// How many doorbells have been taken since the guest was last interrupted for its packets. Any other counts fully.
    pub unsignalled: usize,
    pub is_down: bool,
    pub table: StreamTable,
    /// Packets of connections that are gone.
    pub resets: VecDeque<PacketHeader>,
    pub agent: Option<AgentSession>,
    pub engine: Option<Engine>,
    pub gateway: Option<GatewayChannel>,
    /// Whether it should have one and has none, and when it may next ask.
    pub lacks_gateway: bool,
    pub next_gateway: Tick,
    pub next_host_port: u32,
    pub scratch: Vec<u8>,
    pub vectors: IoVectors,
}

impl VsockDevice {
    pub fn new(port: &PortHandle, options: VsockOptions, directory: VsockDirectory) -> io::Result<Self> {
        let access = GuestAccess::new(port.log().name(), options.cid)?;
        let adapter = options.has_rdma.then(|| {
            let waker = access.clone();
            Adapter::new(options.cid.into(), access.memory.clone(), Box::new(move || waker.wake(None)))
        });
        let device = Self {
            engine: adapter.clone().map(Engine::new),
            member: VsockMember::new(access, adapter),
            options,
            directory,
            counters: VsockCounters {
                connections: port.counter("vsock_connections", &[]),
                lanes: port.counter("lanes", &[]),
                rdma_pairs: port.counter("rdma_pairs", &[]),
                refusals: VsockRefusal::NAMES.map(|reason| port.counter("vsock_refusals", &[("reason", reason)])),
            },
            errands: Arc::new(Errands {
                wakeup: eventfd::create()?,
                calls: Mutex::default(),
                needs_gateway: false.into(),
            }),
            epoll: Arc::new(epoll::create(CreateFlags::CLOEXEC)?),
            timer: timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?,
            timer_set_to: None,
            descriptor_ceiling: descriptor_ceiling(),
            queues: [None, None],
            hook: None,
            is_running: false,
            may_owe_interrupts: false,
            unsignalled: 0,
            is_down: false,
            table: StreamTable::default(),
            resets: VecDeque::new(),
            agent: None,
            gateway: None,
            lacks_gateway: false,
            next_gateway: Tick(0),
            next_host_port: FIRST_HOST_PORT,
            scratch: vec![0; SCRATCH_LEN],
            vectors: IoVectors::default(),
        };
        device.watch(&device.member.access.wakeup, ANYTHING)?;
        device.watch(&device.timer, ANYTHING)?;
        device.directory.join(&device.member);
        device.member.access.wake(None);
        Ok(device)
    }

    pub fn watch(&self, fd: impl AsFd, event: u64) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, fd, EventData::new_u64(event), EventFlags::IN | EventFlags::ET)?)
    }

    pub fn tell_agent(&mut self, message: &ToAgent) {
        if let Some(agent) = &mut self.agent {
            agent.unsent.extend(encode_line(message));
            self.table.poll(agent.connection);
        }
    }

    /// Ends a connection at once, for both ends.
    pub fn reset(&mut self, id: u64) {
        self.remove(id, true);
    }

    /// Takes this guest's end out of a connection. Without `is_reset`, a sibling still gets what it has staged.
    pub fn remove(&mut self, id: u64, is_reset: bool) {
        let Some(entry) = self.table.remove(id) else { return };
        let mut connection = lock(&entry.connection);
        let kind = connection.kind;
        let [ours, peer] = connection.seen_from(entry.side);
        if is_reset {
            ours.staged = Staging::default();
            ours.abort();
        }
        let guest = std::mem::take(&mut ours.kind);
        if let EndKind::Guest(guest) = guest {
            self.release(id, kind, *guest, peer);
        }
        peer.wake(id);
        let was_agent = matches!(peer.kind, EndKind::Agent);
        if peer.guest().is_none() {
            self.close_far_end(id, ours, peer);
        }
        drop(connection);
        if was_agent {
            self.end_session();
        }
    }

    /// Tells the guest's kernel and its agent that the switch has let go.
    fn release(&mut self, id: u64, kind: StreamKind, mut guest: GuestEnd, peer: &StreamEnd) {
        let vsock = guest.vsock;
        if self.table.by_address.get(&vsock.address) == Some(&id) {
            self.table.by_address.remove(&vsock.address);
            if vsock.phase >= GuestPhase::Called {
                self.resets.push_back(vsock.header(self.options.cid, kind, op::RESET));
            }
        }
        let Some(lane) = &mut guest.lane else { return };
        self.member.access.memory.with(|memory| {
            let Ok(lane) = lane.map(memory) else { return };
            lane.header.error.store(peer.state.error, SeqCst);
            lane.announce(SwitchFlags::REFUSING);
            // What a guest that has gone plain has left in its ring is lost with it.
            if lane.positions.resent.is_some_and(|resent| resent != lane.positions.produced) {
                lane.header.switch_flags.fetch_and(!SwitchFlags::ENDED.bits(), SeqCst);
            }
        });
        self.table.by_lane.remove(&lane.positions.number);
        let reason = peer.state.reason.as_deref().unwrap_or("the switch has reset it");
        let reason = (vsock.phase == GuestPhase::Asking).then(|| reason.to_owned());
        self.tell_agent(&ToAgent::Released { lane: lane.positions.number, reason });
    }

    fn close_far_end(&mut self, id: u64, ours: &StreamEnd, peer: &mut StreamEnd) {
        let (loan, sent, received) = match std::mem::take(&mut peer.kind) {
            EndKind::Socket(socket) => {
                // Closing does not do this for a socket that the gateway has too.
                let _ = epoll::delete(&self.epoll, &socket.fd);
                (socket.state.loan, socket.state.sent, socket.state.received)
            }
            EndKind::Asking => (Some(id), 0, 0),
            _ => return,
        };
        let Some((id, gateway)) = loan.zip(self.gateway.as_mut()) else { return };
        let outcome = match peer.state.readiness {
            Readiness::Open if ours.state.is_aborted || peer.state.is_aborted => FlowOutcome::Reset,
            Readiness::Open => FlowOutcome::Closed,
            _ => FlowOutcome::Failed,
        };
        if gateway.loans.remove(&id).is_some() {
            gateway.unsent.push_back(match ours.state.readiness {
                Readiness::Open => LaneRequest::Ended { id, sent, received, outcome },
                _ => LaneRequest::Returned { id },
            });
        }
    }

    /// Lets go of every page that the agent has pinned.
    fn end_session(&mut self) {
        self.member.takes_lanes.store(false, SeqCst);
        let offers = self.agent.take().into_iter().flat_map(|agent| agent.offers).map(|(_, id)| id);
        for id in offers.chain(self.table.by_lane.values().copied().collect::<Vec<_>>()) {
            self.reset(id);
        }
        self.engine.iter_mut().for_each(Engine::clear);
    }

    /// For a guest whose driver starts afresh, or has gone.
    pub fn forget_guest(&mut self) {
        let calls = std::mem::take(&mut *lock(&self.member.calls));
        for call in calls {
            let id = lock(&call.connection).id;
            self.table.insert(id, call.connection, CALLED);
        }
        for id in self.table.ids() {
            let is_whole = self.table.get(id).is_some_and(|(connection, side)| hand_on(&mut lock(&connection), side));
            self.remove(id, !is_whole);
        }
        self.resets.clear();
    }

    /// Returns once no worker touches the guest's memory. Nobody can call the guest afterwards.
    pub fn halt(&mut self) {
        self.is_running = false;
        self.member.access.memory.set(None);
    }

    /// For a task that runs no more, so that nobody is left waiting for it.
    pub fn give_up(&mut self) {
        self.halt();
        self.forget_guest();
        self.tell_gateway();
        self.close_gateway();
    }
}

/// Lets what a guest has sent and ended outlast the guest, as when it powers off at once. Says whether it does.
fn hand_on(connection: &mut VsockConnection, side: usize) -> bool {
    let [ours, peer] = connection.seen_from(side);
    ours.state.is_deaf = true;
    let EndKind::Socket(socket) = &peer.kind else { return ours.state.has_finished };
    // The kernel grants twice its usual buffer, and that much more holds a window.
    let _ = set_socket_send_buffer_size(&socket.fd, 1 << 20);
    while ours.state.has_finished && !ours.staged.is_empty() {
        let Ok(len) = send_some(&socket.fd, ours.staged.front(ours.staged.first().0)) else { break };
        ours.staged.pop(len);
    }
    ours.has_ended()
}

fn send_some(socket: &OwnedFd, bytes: [&[u8]; 2]) -> rustix::io::Result<usize> {
    sendmsg(socket, &bytes.map(IoSlice::new), &mut Default::default(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL)
}
