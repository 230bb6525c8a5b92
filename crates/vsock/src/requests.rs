//! What each packet from the guest does, and how a call for the guest begins.

use std::sync::Arc;

use vuswitch_core::eventfd;
use vuswitch_guest_abi::agent::{AGENT_PORT, DOORBELL_PORT, FIRST_UNPRIVILEGED, HOST_CID};
use vuswitch_guest_abi::lane::{GuestFlags, ReceiveState};
use vuswitch_port_runtime::lock;
use vuswitch_virtqueue::GuestMemory;

use crate::connection::{
    CALLED, CALLER, EndKind, GuestEnd, GuestPhase, Readiness, StreamEnd, StreamKind, VsockAddress, VsockConnection,
};
use crate::device::{AgentSession, FIRST_HOST_PORT, VsockDevice, VsockRefusal};
use crate::directory::{CallOrigin, IncomingCall};
use crate::lane::BrokenStream;
use crate::packet::{NO_MORE_OF_EITHER, NO_MORE_RECEIVING, PacketHeader, SEQPACKET, STREAM, op};
use crate::socket::watch_socket;

/// Room for the agent's longest line, twice over.
const AGENT_WINDOW: u32 = 256 << 10;

impl VsockDevice {
    pub(crate) fn take_packet(&mut self, header: PacketHeader, payload: &[u8], memory: &GuestMemory) {
        if { header.source_cid } != u64::from(self.options.cid) {
            return self.counters.refuse(VsockRefusal::WrongCid);
        }
        // No port has the last CID.
        let peer_cid = u32::try_from(header.destination_cid).unwrap_or(u32::MAX);
        let address = VsockAddress { port: header.source_port, peer_cid, peer_port: header.destination_port };
        let known = self.table.by_address.get(&address).and_then(|&id| Some((id, self.table.get(id)?)));
        if let Some((id, (connection, side))) = known {
            let mut connection = lock(&connection);
            let outcome = apply(&mut connection, side, header, payload, memory);
            connection.ends[1 - side].wake(id);
            drop(connection);
            self.table.poll(id);
            match outcome {
                Ok(PacketEffect::None) => return,
                Ok(PacketEffect::Closed) => drop(self.table.by_address.remove(&address)),
                Ok(PacketEffect::Replaced) => {
                    self.table.by_address.remove(&address);
                    self.reset(id);
                }
                Err(BrokenStream) => {
                    self.counters.refuse(VsockRefusal::BadStream);
                    return self.reset(id);
                }
            }
        }
        let is_taken =
            header.op == op::REQUEST && self.open(header, address).map_err(|it| self.counters.refuse(it)).is_ok();
        if !is_taken && header.op != op::RESET {
            self.resets.push_back(header.refusal());
        }
    }

    fn open(&mut self, header: PacketHeader, address: VsockAddress) -> Result<(), VsockRefusal> {
        let kind = match header.socket_type {
            _ if self.is_down => return Err(VsockRefusal::Unreachable),
            STREAM => StreamKind::Bytes,
            SEQPACKET => StreamKind::Messages,
            _ => return Err(VsockRefusal::BadStream),
        };
        let mut guest = GuestEnd::boxed(&self.member.access, address, GuestPhase::Waiting, self.member.window());
        guest.vsock.guest_window = header.window;
        let is_agent = address.peer_cid == HOST_CID && address.peer_port == AGENT_PORT && kind == StreamKind::Bytes;
        let id = if is_agent {
            self.open_agent(guest)?
        } else {
            let permit =
                self.member.permit(CallOrigin::Guest).or_else(|| self.make_room()).ok_or(VsockRefusal::Quota)?;
            let open = if address.peer_cid == HOST_CID { Self::open_to_host } else { Self::open_to_sibling };
            open(self, kind, guest, permit)?
        };
        self.table.by_address.insert(address, id);
        self.counters.connections.add(1);
        Ok(())
    }

    /// A kernel gives up a call without a word, so the oldest that nobody has answered makes way.
    fn make_room(&mut self) -> Option<Arc<()>> {
        let is_unanswered = |id: &u64| {
            let entry = &self.table.entries[id];
            let mut connection = lock(&entry.connection);
            entry.side == CALLER
                && connection.ends[CALLED].guest().is_some_and(|it| it.vsock.phase == GuestPhase::Called)
        };
        self.reset(self.table.ids().into_iter().filter(is_unanswered).min()?);
        Some(self.member.charge(CallOrigin::Guest))
    }

    fn open_agent(&mut self, mut guest: Box<GuestEnd>) -> Result<u64, VsockRefusal> {
        let is_wanted = self.options.has_lanes || self.options.has_rdma;
        if !is_wanted || self.agent.is_some() || guest.vsock.address.port >= FIRST_UNPRIVILEGED {
            return Err(VsockRefusal::NobodyListens);
        }
        guest.vsock.window = AGENT_WINDOW;
        let id = self.add_call(StreamKind::Bytes, guest, EndKind::Agent, Readiness::Open, Vec::new());
        self.agent = Some(AgentSession { connection: id, ..AgentSession::default() });
        Ok(id)
    }

    fn open_to_host(&mut self, kind: StreamKind, guest: Box<GuestEnd>, permit: Arc<()>) -> Result<u64, VsockRefusal> {
        let port = guest.vsock.address.peer_port;
        if port == DOORBELL_PORT && self.engine.is_some() && kind == StreamKind::Bytes {
            return Ok(self.add_call(kind, guest, EndKind::Doorbell, Readiness::Open, vec![permit]));
        }
        if self.options.host.is_none() || (AGENT_PORT..=DOORBELL_PORT).contains(&port) {
            return Err(VsockRefusal::NobodyListens);
        }
        let id = self.add_call(kind, guest, EndKind::Dialing(port), Readiness::Undecided, vec![permit]);
        self.ask_to_dial(id);
        Ok(id)
    }

    pub(crate) fn ask_to_dial(&self, id: u64) {
        lock(&self.errands.calls).extend(self.table.get(id).map(|(connection, _)| connection));
        eventfd::signal(&self.errands.wakeup);
    }

    fn open_to_sibling(
        &mut self,
        kind: StreamKind,
        guest: Box<GuestEnd>,
        permit: Arc<()>,
    ) -> Result<u64, VsockRefusal> {
        let VsockAddress { port, peer_cid, peer_port } = guest.vsock.address;
        let sibling = self.directory.sibling(&self.member.access, peer_cid).map_err(|_| VsockRefusal::Unreachable)?;
        let permits = vec![permit, sibling.permit(CallOrigin::Sibling).ok_or(VsockRefusal::Quota)?];
        let address = VsockAddress { port: peer_port, peer_cid: self.options.cid, peer_port: port };
        let theirs = GuestEnd::boxed(&sibling.access, address, GuestPhase::Calling, sibling.window());
        let id = self.add_call(kind, guest, EndKind::Guest(theirs), Readiness::Undecided, permits);
        let connection = self.table.entries[&id].connection.clone();
        if !sibling.call(IncomingCall { connection, lane: None }) {
            self.reset(id);
            return Err(VsockRefusal::Unreachable);
        }
        Ok(id)
    }

    /// Adds a connection that this guest opens.
    pub(crate) fn add_call(
        &mut self,
        kind: StreamKind,
        guest: Box<GuestEnd>,
        called: EndKind,
        readiness: Readiness,
        permits: Vec<Arc<()>>,
    ) -> u64 {
        let shared = VsockConnection::share(kind, [EndKind::Guest(guest), called], permits);
        let mut connection = lock(&shared);
        connection.ends[CALLED].state.readiness = readiness;
        self.table.insert(connection.id, shared.clone(), CALLER);
        connection.id
    }

    /// Takes a call from a sibling, the host or the gateway.
    pub(crate) fn take_call(&mut self, IncomingCall { connection: shared, lane }: IncomingCall) {
        let mut connection = lock(&shared);
        let id = connection.id;
        self.table.insert(id, shared.clone(), CALLED);
        let [ours, caller] = connection.seen_from(CALLED);
        let is_watched = match &caller.kind {
            EndKind::Socket(socket) => watch_socket(&self.epoll, &socket.fd, id).is_ok(),
            _ => true,
        };
        let is_taken = match (ours.guest(), lane) {
            _ if !is_watched || self.is_down || !self.is_running => false,
            (Some(guest), None) => self.name_call(id, &mut guest.vsock.address),
            (_, Some((from, port))) => self.offer(id, from, port),
            (None, None) => false,
        };
        if !is_taken {
            ours.refuse("the guest there is busy, or runs no agent");
            drop(connection);
            self.reset(id);
        }
    }

    /// `false`: the guest has such a connection already.
    fn name_call(&mut self, id: u64, address: &mut VsockAddress) -> bool {
        while address.peer_cid == HOST_CID && (address.peer_port == 0 || self.table.by_address.contains_key(address)) {
            self.next_host_port = FIRST_HOST_PORT + (self.next_host_port + 1) % FIRST_HOST_PORT;
            address.peer_port = self.next_host_port;
        }
        self.counters.connections.add(1);
        *self.table.by_address.entry(*address).or_insert(id) == id
    }
}

enum PacketEffect {
    None,
    /// The guest's kernel is done with the connection, and only awaits a reset.
    Closed,
    /// It has forgotten the connection, and opens another with its address.
    Replaced,
}

fn apply(
    connection: &mut VsockConnection,
    side: usize,
    header: PacketHeader,
    payload: &[u8],
    memory: &GuestMemory,
) -> Result<PacketEffect, BrokenStream> {
    let kind = connection.kind;
    let StreamEnd { staged, state, kind: EndKind::Guest(guest) } = &mut connection.ends[side] else {
        return Err(BrokenStream);
    };
    let vsock = &mut guest.vsock;
    let mut lane = guest.lane.as_mut().map(|lane| lane.map(memory)).transpose()?;
    vsock.guest_window = header.window;
    vsock.guest_forwarded = header.forwarded;
    match (header.op, vsock.phase) {
        (op::REQUEST, GuestPhase::Expected) if header.socket_type == STREAM => vsock.phase = GuestPhase::Waiting,
        (op::REQUEST, _) => return Ok(PacketEffect::Replaced),
        (op::RESET, phase) if phase < GuestPhase::Open => return Ok(PacketEffect::Replaced),
        _ if header.socket_type != kind.socket_type() => return Err(BrokenStream),
        (op::RESPONSE, GuestPhase::Called) => {
            vsock.phase = GuestPhase::Open;
            state.readiness = Readiness::Open;
        }
        (op::DATA, GuestPhase::Open) => {
            let [window, taken] = vsock.usage(staged, lane.as_ref().map(|lane| &*lane.positions));
            if payload.len() != header.len as usize || payload.len() > (window - taken) as usize || state.has_finished {
                return Err(BrokenStream);
            }
            vsock.received = vsock.received.wrapping_add(header.len);
            let is_filler = payload.len() == 1 && lane.as_mut().is_some_and(|lane| lane.take_filler());
            match (&mut lane, payload) {
                _ if is_filler => {}
                (Some(lane), &[byte]) if !lane.positions.is_retired => lane.positions.late = Some(byte),
                _ => {
                    staged.push(payload, if kind == StreamKind::Messages { header.flags } else { 0 });
                    vsock.owed = taken + header.len;
                }
            }
        }
        (op::CREDIT_UPDATE, _) => {}
        (op::CREDIT_REQUEST, _) => vsock.wants_credit = true,
        (op::SHUTDOWN | op::RESET, GuestPhase::Open) => {
            let is_reset = header.op == op::RESET;
            state.is_aborted |= is_reset && vsock.told_shutdown != NO_MORE_OF_EITHER;
            vsock.shutdown |= if is_reset { NO_MORE_OF_EITHER } else { header.flags & NO_MORE_OF_EITHER };
            // As with TCP, nobody hears that a lane's guest has stopped reading.
            state.is_deaf = vsock.shutdown & NO_MORE_RECEIVING != 0 && lane.is_none();
            if vsock.shutdown == NO_MORE_OF_EITHER {
                if let Some(lane) = &lane {
                    let has_unread = lane.unread()? > 0 && !lane.state().contains(ReceiveState::PLAIN);
                    let resets = has_unread || lane.guest_flags().contains(GuestFlags::RESETS_AT_CLOSE);
                    state.is_aborted |= resets && kind == StreamKind::Bytes;
                }
                state.is_deaf = true;
                vsock.phase = GuestPhase::Closed;
                return Ok(PacketEffect::Closed);
            }
        }
        _ => return Err(BrokenStream),
    }
    Ok(PacketEffect::None)
}
