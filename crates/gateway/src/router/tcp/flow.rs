//! Moves one connection's bytes between the guest and the host, and its end from either to the other.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use smoltcp::iface::SocketSet;
use smoltcp::wire::TcpPacket;
use vuswitch_core::{MacAddr, Tick};
use vuswitch_keys::rules::Service;

use super::connection::GuestConnection;
use super::stack::SegmentRoute;
use crate::protocol::FlowOutcome;
use crate::refusal::Refusal;
use crate::router::context::{Denial, GuestFlowKey, NextTurn, RouterContext};
use crate::router::destination::Destination;
use crate::router::dns::session::DnsSession;
use crate::router::guest::{GuestAccount, MEMORY_QUOTA, SocketClass, SocketPermit};
use crate::router::host::{HostStream, Token};
use crate::router::journal::FlowSummary;
use crate::router::output::IcmpProblem;
use crate::router::packet::WholePacket;
use crate::subnets::GatewayRole;

/// A guest's first connections get large buffers, and the others small ones.
const LARGE_CONNECTIONS: usize = 128;
const LARGE_BUFFER: usize = 1 << 20;
const SMALL_BUFFER: usize = 64 << 10;
const BYTES_OF_A_TURN: usize = 2 * 44 * 1460;
const SEGMENTS_OF_A_TURN: usize = 4;
/// After this long without a byte, empty buffers give their memory back.
const IDLE_TIME: Duration = Duration::from_secs(1);
/// The least time until a timer that smoltcp calls due, when it has nothing to send.
const SHORTEST_TIMER: Duration = Duration::from_millis(1);

/// Answers a segment that belongs to no connection.
pub fn reset(mac: MacAddr, packet: &[u8], cx: &mut RouterContext) {
    let route = SegmentRoute { output: &mut cx.output, mac, window: None };
    cx.stack.receive(&mut SocketSet::new(&mut [][..]), packet, route, cx.now);
}

enum FarEnd {
    Host(Box<dyn HostStream>),
    NameServer(Box<DnsSession>),
}

impl FarEnd {
    fn stream(&mut self) -> &mut dyn HostStream {
        match self {
            Self::Host(stream) => &mut **stream,
            Self::NameServer(session) => &mut **session,
        }
    }
}

enum NearEnd {
    /// The guest's SYN, which is answered once the host has connected.
    Waiting(Vec<u8>),
    Open(Box<GuestConnection>),
}

pub struct TcpFlow {
    key: GuestFlowKey,
    permit: SocketPermit,
    summary: FlowSummary,
    /// `None` for one that no rule governs.
    destination: Option<Destination>,
    /// The number of the guest's SYN, if it has opened the connection.
    first_number: Option<i32>,
    near: NearEnd,
    far: FarEnd,
    is_readable: bool,
    is_writable: bool,
    /// The far end has been read to its end, and has been told of the guest's.
    has_read_all: bool,
    is_shut_down: bool,
    /// The far end has failed. The guest is reset once it has all that came before.
    is_broken: bool,
    heard: Tick,
    last_byte: Tick,
}

impl TcpFlow {
    /// For a guest's SYN. `None`: the guest has been told why not.
    pub fn open(
        token: Token,
        key: GuestFlowKey,
        guest: &Rc<GuestAccount>,
        syn: &WholePacket<'_>,
        cx: &mut RouterContext,
    ) -> Option<Self> {
        let remote = key.remote?;
        let mut summary = FlowSummary::new("tcp", key.guest, remote, cx.now);
        let mut reach = || {
            if remote.port() == 53 && cx.settings.subnets.role_of(remote.ip()) == Some(GatewayRole::NameServer) {
                let session = DnsSession::new(token, guest.clone(), [key.guest, remote]);
                return Ok((guest.permit(SocketClass::Query)?, None, FarEnd::NameServer(Box::new(session))));
            }
            let destination = cx.admit(guest, &mut summary, Service::Tcp(remote.port()))?;
            let permit = guest.permit(SocketClass::Stream)?;
            let stream = cx.output.host.connect(token, SocketAddr::new(destination.address, remote.port()))?;
            Ok::<_, Denial>((permit, Some(destination), FarEnd::Host(stream)))
        };
        let (permit, destination, far) =
            reach().map_err(|denial| deny(key.mac, guest, syn, &summary, denial, cx)).ok()?;
        let number = TcpPacket::new_unchecked(syn.payload).seq_number().0;
        // Data that comes with a SYN is sent again.
        let header_len = TcpPacket::new_unchecked(syn.payload).header_len().into();
        let near = NearEnd::Waiting(syn.envelope.wrap(&syn.payload[..header_len]));
        let is_writable = destination.is_none();
        Some(Self {
            destination,
            first_number: Some(number),
            is_writable,
            ..Self::new(key, permit, summary, near, far)
        })
    }

    /// For a client of a forward.
    pub fn forwarded(
        key: GuestFlowKey,
        permit: SocketPermit,
        (stream, client): (Box<dyn HostStream>, SocketAddr),
        cx: &mut RouterContext,
    ) -> io::Result<Self> {
        let mut connection = GuestConnection::new(key.mac, buffer_size(&permit.guest))?;
        connection.connect(key.remote.ok_or(ErrorKind::InvalidInput)?, key.guest, cx)?;
        cx.journal.count_connection();
        let summary = FlowSummary { is_forwarded: true, ..FlowSummary::new("tcp", key.guest, client, cx.now) };
        let mut flow = Self::new(key, permit, summary, NearEnd::Open(Box::new(connection)), FarEnd::Host(stream));
        flow.wake();
        Ok(flow)
    }

    fn new(key: GuestFlowKey, permit: SocketPermit, summary: FlowSummary, near: NearEnd, far: FarEnd) -> Self {
        Self {
            key,
            permit,
            destination: None,
            first_number: None,
            near,
            far,
            is_readable: false,
            is_writable: false,
            has_read_all: false,
            is_shut_down: false,
            is_broken: false,
            heard: summary.started,
            last_byte: summary.started,
            summary,
        }
    }

    /// Whether this SYN starts another connection, as after a restart of the guest.
    pub fn is_replaced_by(&self, syn: &TcpPacket<&[u8]>) -> bool {
        self.first_number != Some(syn.seq_number().0)
    }

    /// Says whether the flow goes on.
    pub fn take(&mut self, packet: &WholePacket<'_>, segment: &TcpPacket<&[u8]>, cx: &mut RouterContext) -> bool {
        self.heard = cx.now;
        let NearEnd::Open(connection) = &mut self.near else { return !segment.rst() };
        let guest = &self.permit.guest;
        if guest.memory() >= MEMORY_QUOTA && connection.would_grow(segment) {
            cx.journal.count_refusal(Some(guest), Refusal::MemoryQuota, format!("tcp:{}", self.summary.remote));
        } else {
            connection.receive(packet, segment, cx);
            self.permit.set_memory(connection.memory());
        }
        true
    }

    pub fn wake(&mut self) {
        self.is_readable = true;
        self.is_writable = true;
    }

    pub fn turn(&mut self, cx: &mut RouterContext) -> NextTurn {
        if let NearEnd::Waiting(syn) = &self.near {
            if !self.is_writable {
                return NextTurn::At(Tick::NEVER);
            }
            let syn = syn.clone();
            let Some(syn) = WholePacket::parse(&syn) else { return NextTurn::Never };
            if let Err(denial) = self.accept(&syn, cx) {
                deny(self.key.mac, &self.permit.guest, &syn, &self.summary, denial, cx);
                return NextTurn::Never;
            }
        }
        let mut has_more = self.write();
        let mut timer = Tick::NEVER;
        if let FarEnd::NameServer(session) = &mut self.far {
            timer = session.advance(cx);
            has_more |= session.wants_more() && !self.is_writable;
            self.wake();
        }
        let moved = self.summary.sent + self.summary.received;
        has_more |= self.read();
        if self.summary.sent + self.summary.received != moved || self.heard == cx.now {
            self.last_byte = cx.now;
        }
        self.finish_turn(has_more, timer, cx)
    }

    fn accept(&mut self, syn: &WholePacket<'_>, cx: &mut RouterContext) -> Result<(), Denial> {
        match self.far.stream().take_error() {
            // It did connect, and may have sent something before it hung up.
            Some(error) if matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) => {
                self.is_broken = true
            }
            Some(error) => return Err(error.into()),
            None => {}
        }
        let mut connection = GuestConnection::new(self.key.mac, buffer_size(&self.permit.guest))?;
        connection.listen(self.summary.remote)?;
        connection.receive(syn, &TcpPacket::new_unchecked(syn.payload), cx);
        cx.journal.count_connection();
        self.near = NearEnd::Open(Box::new(connection));
        Ok(())
    }

    /// Passes the guest's bytes to the far end, and says whether more could be passed at once.
    fn write(&mut self) -> bool {
        let NearEnd::Open(connection) = &mut self.near else { return false };
        let far = self.far.stream();
        let mut budget = 2 * BYTES_OF_A_TURN;
        while (self.is_writable || self.is_broken) && budget > 0 {
            match connection.pass_on(|bytes| {
                if self.is_broken { Ok(bytes.len()) } else { far.write(&bytes[..bytes.len().min(budget)]) }
            }) {
                Ok(0) => break,
                Ok(len) => {
                    budget = budget.saturating_sub(len);
                    self.summary.sent += if self.is_broken { 0 } else { len as u64 };
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.is_writable = false,
                Err(_) => self.is_broken = true,
            }
        }
        if !self.is_shut_down && connection.is_drained() {
            self.is_shut_down = true;
            far.shut_down();
        }
        budget == 0
    }

    /// Queues the far end's bytes for the guest, and says whether more could be queued at once.
    fn read(&mut self) -> bool {
        let NearEnd::Open(connection) = &mut self.near else { return false };
        let is_over_quota = self.permit.guest.memory() >= MEMORY_QUOTA;
        let room = |connection: &GuestConnection| match is_over_quota {
            // One page at a time, so that no download stops altogether.
            true if connection.unacknowledged() == 0 => connection.room().min(4096),
            true => 0,
            false => connection.room(),
        };
        let mut budget = BYTES_OF_A_TURN;
        while (self.is_readable || self.is_broken) && !self.has_read_all && room(connection) > 0 {
            if budget == 0 {
                return true;
            }
            match connection.queue(room(connection).min(budget), |free| self.far.stream().read(free)) {
                Ok(0) if !self.is_broken => {
                    self.has_read_all = true;
                    connection.close();
                }
                Ok(len @ 1..) => {
                    budget -= len;
                    self.summary.received += len as u64;
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock && !self.is_broken => self.is_readable = false,
                _ => {
                    self.is_broken = true;
                    self.has_read_all = true;
                }
            }
        }
        false
    }

    /// Sends what is due, and finds out whether the connection has ended.
    fn finish_turn(&mut self, mut has_more: bool, mut timer: Tick, cx: &mut RouterContext) -> NextTurn {
        let NearEnd::Open(connection) = &mut self.near else { return NextTurn::Never };
        if connection.next_timer(cx) <= cx.now {
            cx.refresh(self.key.guest.ip(), &mut self.heard);
        }
        has_more |= (0..SEGMENTS_OF_A_TURN).all(|_| !cx.output.host.has_room() || connection.send(cx));
        if connection.is_complete && self.is_shut_down && !self.is_broken {
            cx.log(&self.permit.guest, &self.summary, Ok(FlowOutcome::Closed));
            return NextTurn::Never;
        }
        if connection.is_lost() || self.is_broken && self.has_read_all && connection.unacknowledged() == 0 {
            self.abort(Ok(FlowOutcome::Reset), cx);
            return NextTurn::Never;
        }
        if cx.now - self.last_byte >= IDLE_TIME || self.permit.guest.memory() > MEMORY_QUOTA / 8 {
            connection.release_memory();
        } else if connection.memory() > 0 {
            timer = timer.min(self.last_byte + IDLE_TIME);
        }
        self.permit.set_memory(connection.memory());
        if has_more {
            NextTurn::Soon
        } else {
            NextTurn::At(timer.min(connection.next_timer(cx).max(cx.now + SHORTEST_TIMER)))
        }
    }

    /// Ends the connection if the keys no longer allow it, and says whether it goes on.
    pub fn review(&mut self, cx: &mut RouterContext) -> bool {
        let refusal = self.destination.as_ref().and_then(|destination| cx.judge(destination).err());
        refusal.map(|reason| self.abort(Err(reason), cx)).is_none()
    }

    pub fn abort(&mut self, end: Result<FlowOutcome, Refusal>, cx: &mut RouterContext) {
        self.far.stream().abort();
        match &mut self.near {
            NearEnd::Waiting(syn) => reset(self.key.mac, syn, cx),
            NearEnd::Open(connection) => connection.abort(cx),
        }
        cx.log(&self.permit.guest, &self.summary, end);
    }
}

fn buffer_size(guest: &GuestAccount) -> usize {
    if guest.sockets(SocketClass::Stream) <= LARGE_CONNECTIONS { LARGE_BUFFER } else { SMALL_BUFFER }
}

fn deny(
    mac: MacAddr,
    guest: &GuestAccount,
    syn: &WholePacket<'_>,
    flow: &FlowSummary,
    denial: Denial,
    cx: &mut RouterContext,
) {
    cx.log_denial(guest, flow, denial);
    match denial {
        Denial::Refused(_) | Denial::Closed => reset(mac, syn.bytes, cx),
        Denial::Unreachable => cx.output.reject(mac, syn, IcmpProblem::HostUnreachable),
    }
}
