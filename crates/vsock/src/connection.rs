//! A connection and its two ends.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use vuswitch_guest_abi::agent::HOST_CID;

use crate::access::GuestAccess;
use crate::lane::{Lane, LanePositions};
use crate::packet::{PacketHeader, SEQPACKET, STREAM};
use crate::socket::HostSocket;
use crate::staging::Staging;

/// Lower numbers name other things in a port's epoll.
pub const FIRST_ID: u64 = 16;
static NEXT_ID: AtomicU64 = AtomicU64::new(FIRST_ID);

pub const CALLER: usize = 0;
pub const CALLED: usize = 1;

pub type SharedConnection = Arc<Mutex<VsockConnection>>;

pub struct VsockConnection {
    /// No other of this process has it.
    pub id: u64,
    pub kind: StreamKind,
    /// The caller's, and the called one's.
    pub ends: [StreamEnd; 2],
    /// The quotas that it counts against, until both ends have let go.
    pub permits: Vec<Arc<()>>,
}

impl VsockConnection {
    pub fn share(kind: StreamKind, ends: [EndKind; 2], permits: Vec<Arc<()>>) -> SharedConnection {
        let mut ends = ends.map(|kind| StreamEnd { kind, ..StreamEnd::default() });
        ends[CALLER].state.readiness = Readiness::Open;
        Arc::new(Mutex::new(Self { id: NEXT_ID.fetch_add(1, Relaxed), kind, ends, permits }))
    }

    /// For a number that an earlier binary has given.
    pub fn reserve_id(id: u64) {
        NEXT_ID.fetch_max(id.saturating_add(1), Relaxed);
    }

    /// That side's end, and the other.
    pub fn seen_from(&mut self, side: usize) -> [&mut StreamEnd; 2] {
        let [caller, called] = &mut self.ends;
        if side == CALLER { [caller, called] } else { [called, caller] }
    }
}

/// This is a stored form.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StreamKind {
    Bytes,
    Messages,
    /// A lane for UDP, whose vsock carries only tokens and fillers.
    Datagrams,
}

impl StreamKind {
    pub fn socket_type(self) -> u16 {
        if self == Self::Messages { SEQPACKET } else { STREAM }
    }
}

#[derive(Default)]
pub struct StreamEnd {
    /// From this end, for the other.
    pub staged: Staging,
    pub state: EndState,
    pub kind: EndKind,
}

/// What the other end needs to know. This is a stored form.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct EndState {
    pub readiness: Readiness,
    /// Nothing follows what is staged.
    pub has_finished: bool,
    pub is_deaf: bool,
    /// Its end is no clean one.
    pub is_aborted: bool,
    /// Why it never opened: for `vuswitch-guest status`, and as an error's number.
    pub reason: Option<String>,
    pub error: u32,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Serialize, Deserialize)]
pub enum Readiness {
    #[default]
    Undecided,
    /// The switch carries it, though it may yet fail to connect.
    Admitted,
    Open,
}

#[derive(Default)]
pub enum EndKind {
    Guest(Box<GuestEnd>),
    Socket(HostSocket),
    /// The port's thread is to connect to the host's socket for that port.
    Dialing(u32),
    /// The gateway has been asked for a socket.
    Asking,
    /// The switch itself reads what the guest sends.
    Agent,
    Doorbell,
    #[default]
    Gone,
}

impl StreamEnd {
    pub fn guest(&mut self) -> Option<&mut GuestEnd> {
        if let EndKind::Guest(guest) = &mut self.kind { Some(guest) } else { None }
    }

    /// What it has staged is still delivered.
    pub fn abort(&mut self) {
        self.state.has_finished = true;
        self.state.is_deaf = true;
        self.state.is_aborted = true;
    }

    pub fn refuse(&mut self, reason: &str) {
        self.state.reason = Some(reason.to_owned());
        self.abort();
    }

    pub fn has_ended(&self) -> bool {
        self.state.has_finished && self.staged.is_empty()
    }

    /// Has its guest's task look at it.
    pub fn wake(&mut self, id: u64) {
        if let Some(guest) = self.guest()
            && !std::mem::replace(&mut guest.is_polled, true)
        {
            guest.access.wake(Some(id));
        }
    }
}

pub struct GuestEnd {
    pub access: Arc<GuestAccess>,
    pub vsock: VsockState,
    pub lane: Option<Lane>,
    /// Its task will look at it without being woken.
    pub is_polled: bool,
}

/// How a guest's packets name a connection. This is a stored form.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct VsockAddress {
    pub port: u32,
    pub peer_cid: u32,
    pub peer_port: u32,
}

impl VsockAddress {
    pub fn to_host(port: u32, peer_port: u32) -> Self {
        Self { port, peer_cid: HOST_CID, peer_port }
    }
}

/// A guest's socket, as its packets show it. Counts wrap. This is a stored form.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct VsockState {
    pub address: VsockAddress,
    pub phase: GuestPhase,
    /// The credit that it gets without a lane.
    pub window: u32,
    pub received: u32,
    /// How many of the staged bytes took credit, at most.
    pub owed: u32,
    pub told_window: u32,
    pub told_forwarded: u32,
    pub wants_credit: bool,
    pub sent: u32,
    /// Of the message that is on its way to it.
    pub sent_of_message: u32,
    pub guest_window: u32,
    pub guest_forwarded: u32,
    /// The shutdown flags from it, and to it.
    pub shutdown: u32,
    pub told_shutdown: u32,
    /// It has sent bytes that nobody takes.
    pub has_lost_bytes: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Serialize, Deserialize)]
pub enum GuestPhase {
    /// A lane's far end has yet to admit it.
    #[default]
    Asking,
    /// The guest's agent is asked whether a listener takes it, on a lane.
    Offered,
    /// The request for a lane is yet to come from the guest.
    Expected,
    /// A request is yet to be sent to the guest, and then to be answered.
    Calling,
    Called,
    /// The guest's request is answered once the far end is open.
    Waiting,
    Open,
    /// The guest has let go, but what it has sent is still delivered.
    Closed,
}

impl GuestEnd {
    pub fn boxed(access: &Arc<GuestAccess>, address: VsockAddress, phase: GuestPhase, window: u32) -> Box<Self> {
        let vsock = VsockState { address, phase, window, ..VsockState::default() };
        Box::new(Self { access: access.clone(), vsock, lane: None, is_polled: false })
    }
}

impl VsockState {
    /// A header for the guest with this `cid`, without credit.
    pub fn header(&self, cid: u32, kind: StreamKind, op: u16) -> PacketHeader {
        PacketHeader {
            source_cid: self.address.peer_cid.into(),
            destination_cid: cid.into(),
            source_port: self.address.peer_port,
            destination_port: self.address.port,
            socket_type: kind.socket_type(),
            op,
            ..PacketHeader::default()
        }
    }

    /// How many bytes the guest has room for.
    pub fn credit(&self) -> usize {
        self.guest_window.saturating_sub(self.sent.wrapping_sub(self.guest_forwarded)) as usize
    }

    /// The window that the guest has, and how much of it is taken.
    pub fn usage(&self, staged: &Staging, lane: Option<&LanePositions>) -> [u32; 2] {
        match lane.filter(|lane| !lane.is_retired) {
            Some(lane) => [1, u32::from(lane.holds_filler || lane.late.is_some())],
            None => [self.window, self.owed.min(staged.len() as u32)],
        }
    }
}
