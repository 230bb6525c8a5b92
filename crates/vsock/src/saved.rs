//! A device, as one version of the switch hands it to the next. Later versions must read this form.

use std::io;
use std::net::SocketAddrV4;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use vuswitch_core::Tick;
use vuswitch_gateway::lane_protocol::{LaneRequest, LaneSocket};
use vuswitch_guest_abi::PageRuns;
use vuswitch_guest_abi::verbs::MOST_PINNED;
use vuswitch_port_runtime::{FdExporter, InheritedFds, SavedFd, lock};
use vuswitch_rdma::SavedEngine;
use zerocopy::{FromBytes, IntoBytes};

use crate::connection::{
    CALLED, CALLER, EndKind, EndState, GuestEnd, GuestPhase, SharedConnection, StreamEnd, StreamKind, VsockConnection,
    VsockState,
};
use crate::device::{AgentSession, VsockDevice};
use crate::directory::{CallOrigin, IncomingCall};
use crate::lane::{Lane, LanePositions};
use crate::packet::PacketHeader;
use crate::socket::{HostSocket, HostSocketState, watch_socket};
use crate::staging::Staging;

#[derive(Serialize, Deserialize)]
pub struct SavedVsockDevice {
    connections: Vec<SavedVsockConnection>,
    /// Those that its task has yet to see.
    calls: Vec<(SavedVsockConnection, Option<(SocketAddrV4, u16)>)>,
    resets: Vec<u8>,
    agent: Option<SavedAgent>,
    engine: Option<SavedEngine>,
    gateway: Option<SavedGatewayChannel>,
    next_host_port: u32,
}

#[derive(Serialize, Deserialize)]
struct SavedAgent {
    connection: u64,
    is_welcome: bool,
    unsent: Vec<u8>,
    pages: PageRuns,
    /// In nanoseconds of the monotonic clock.
    offers: Vec<(u64, u64)>,
}

#[derive(Serialize, Deserialize)]
struct SavedGatewayChannel {
    name: String,
    socket: SavedFd,
    unsent: Vec<LaneRequest>,
    loans: Vec<(u64, u64)>,
}

#[derive(Serialize, Deserialize)]
struct SavedVsockConnection {
    id: u64,
    kind: StreamKind,
    side: usize,
    ours: SavedEnd,
    /// `None` for a sibling's, which its own port saves.
    theirs: Option<SavedEnd>,
}

#[derive(Serialize, Deserialize)]
struct SavedEnd {
    /// In Base64.
    staged: String,
    messages: Vec<u32>,
    loose: usize,
    state: EndState,
    kind: SavedEndKind,
}

#[derive(Serialize, Deserialize)]
enum SavedEndKind {
    Guest(VsockState, Option<(PageRuns, LanePositions)>),
    Socket(SavedFd, HostSocketState),
    Dialing(u32),
    Asking,
    Agent,
    Doorbell,
    Gone,
}

fn save_end(end: &mut StreamEnd, exporter: &mut FdExporter) -> SavedEnd {
    let kind = match &end.kind {
        EndKind::Guest(guest) => {
            SavedEndKind::Guest(guest.vsock, guest.lane.as_ref().map(|it| (it.pages.runs(), it.positions)))
        }
        EndKind::Socket(socket) => SavedEndKind::Socket(exporter.keep(&socket.fd), socket.state),
        EndKind::Dialing(port) => SavedEndKind::Dialing(*port),
        EndKind::Asking => SavedEndKind::Asking,
        EndKind::Agent => SavedEndKind::Agent,
        EndKind::Doorbell => SavedEndKind::Doorbell,
        EndKind::Gone => SavedEndKind::Gone,
    };
    let Staging { bytes, messages, loose } = &mut end.staged;
    let staged = STANDARD.encode(bytes.make_contiguous());
    SavedEnd { staged, messages: messages.iter().copied().collect(), loose: *loose, state: end.state.clone(), kind }
}

fn save_connection(connection: &SharedConnection, side: usize, exporter: &mut FdExporter) -> SavedVsockConnection {
    let mut connection = lock(connection);
    let (id, kind) = (connection.id, connection.kind);
    let [ours, theirs] = connection.seen_from(side);
    let theirs = theirs.guest().is_none().then(|| save_end(theirs, exporter));
    SavedVsockConnection { id, kind, side, ours: save_end(ours, exporter), theirs }
}

impl VsockDevice {
    pub(crate) fn save(&self, exporter: &mut FdExporter) -> SavedVsockDevice {
        let connections =
            self.table.entries.values().map(|it| save_connection(&it.connection, it.side, exporter)).collect();
        let calls = lock(&self.member.calls);
        let calls = calls.iter().map(|call| (save_connection(&call.connection, CALLED, exporter), call.lane));
        SavedVsockDevice {
            connections,
            calls: calls.collect(),
            resets: self.resets.iter().flat_map(|header| header.as_bytes()).copied().collect(),
            agent: self.agent.as_ref().map(|agent| SavedAgent {
                connection: agent.connection,
                is_welcome: agent.is_welcome,
                unsent: agent.unsent.clone(),
                pages: agent.pages.runs(),
                offers: agent.offers.iter().map(|&(time, id)| (time.0, id)).collect(),
            }),
            engine: self.engine.as_ref().map(|engine| engine.save()),
            gateway: self.gateway.as_ref().map(|gateway| SavedGatewayChannel {
                name: gateway.name.clone(),
                socket: exporter.keep(&gateway.socket),
                unsent: gateway.unsent.iter().cloned().collect(),
                loans: gateway.loans.iter().map(|(&loan, &id)| (loan, id)).collect(),
            }),
            next_host_port: self.next_host_port,
        }
    }

    /// Call on a new one, while the workers are on hold.
    pub(crate) fn restore(&mut self, saved: SavedVsockDevice, inherited: &mut InheritedFds) -> io::Result<()> {
        for saved in saved.connections {
            let side = saved.side.min(CALLED);
            let connection = self.restore_connection(saved, inherited)?;
            self.index(connection, side)?;
        }
        for (saved, lane) in saved.calls {
            let connection = self.restore_connection(saved, inherited)?;
            lock(&self.member.calls).push(IncomingCall { connection, lane });
        }
        let resets = saved.resets.chunks_exact(size_of::<PacketHeader>());
        self.resets = resets.filter_map(|bytes| PacketHeader::read_from_bytes(bytes).ok()).collect();
        self.next_host_port = saved.next_host_port;
        if let Some(SavedAgent { connection, is_welcome, unsent, pages, offers }) = saved.agent {
            let offers = offers.into_iter().map(|(time, id)| (Tick(time), id)).collect();
            let agent =
                self.agent.insert(AgentSession { connection, is_welcome, unsent, offers, ..AgentSession::default() });
            agent.pages.extend(&pages, MOST_PINNED).map_err(io::Error::other)?;
            self.member.takes_lanes.store(is_welcome && self.options.has_lanes, SeqCst);
        }
        if let Some((engine, saved)) = self.engine.as_mut().zip(saved.engine) {
            engine.restore(saved).map_err(|refusal| io::Error::other(refusal.describe()))?;
        }
        if let Some(SavedGatewayChannel { name, socket, unsent, loans }) = saved.gateway {
            self.use_gateway(name, LaneSocket(inherited.claim(socket)?))?;
            self.gateway.iter_mut().for_each(|gateway| {
                gateway.unsent.extend(unsent.iter().cloned());
                gateway.loans.extend(loans.iter().copied());
            });
        }
        Ok(())
    }

    fn restore_connection(
        &self,
        saved: SavedVsockConnection,
        inherited: &mut InheritedFds,
    ) -> io::Result<SharedConnection> {
        let SavedVsockConnection { id, kind, side, ours, theirs } = saved;
        VsockConnection::reserve_id(id);
        let is_sibling = theirs.is_none();
        let mut shared =
            Arc::new(Mutex::new(VsockConnection { id, kind, ends: Default::default(), permits: Vec::new() }));
        match theirs {
            Some(theirs) => *lock(&shared).seen_from(side)[1] = self.restore_end(theirs, inherited)?,
            None => {
                // It stays so if the sibling has not come through.
                lock(&shared).seen_from(side)[1].abort();
                shared = self.directory.reunite(id, &shared).unwrap_or(shared);
            }
        }
        let mut connection = lock(&shared);
        *connection.seen_from(side)[0] = self.restore_end(ours, inherited)?;
        connection.permits.push(self.member.charge(match side {
            CALLER => CallOrigin::Guest,
            _ if is_sibling => CallOrigin::Sibling,
            _ => CallOrigin::Host,
        }));
        drop(connection);
        Ok(shared)
    }

    fn restore_end(&self, saved: SavedEnd, inherited: &mut InheritedFds) -> io::Result<StreamEnd> {
        let kind = match saved.kind {
            SavedEndKind::Guest(vsock, lane) => {
                let lane = lane.and_then(|(pages, positions)| Lane::new(&pages, positions));
                EndKind::Guest(Box::new(GuestEnd { access: self.member.access.clone(), vsock, lane, is_polled: false }))
            }
            SavedEndKind::Socket(fd, state) => EndKind::Socket(HostSocket::new(inherited.claim(fd)?, state)),
            SavedEndKind::Dialing(port) => EndKind::Dialing(port),
            SavedEndKind::Asking => EndKind::Asking,
            SavedEndKind::Agent => EndKind::Agent,
            SavedEndKind::Doorbell => EndKind::Doorbell,
            SavedEndKind::Gone => EndKind::Gone,
        };
        let bytes = STANDARD.decode(saved.staged).map_err(io::Error::other)?.into();
        Ok(StreamEnd {
            staged: Staging { bytes, messages: saved.messages.into(), loose: saved.loose },
            state: saved.state,
            kind,
        })
    }

    fn index(&mut self, shared: SharedConnection, side: usize) -> io::Result<()> {
        let mut connection = lock(&shared);
        let id = connection.id;
        self.table.insert(id, shared.clone(), side);
        let [ours, theirs] = connection.seen_from(side);
        if let Some(guest) = ours.guest() {
            self.table.by_lane.extend(guest.lane.as_ref().map(|lane| (lane.positions.number, id)));
            if !matches!(guest.vsock.phase, GuestPhase::Offered | GuestPhase::Closed) {
                self.table.by_address.insert(guest.vsock.address, id);
            }
        }
        match &theirs.kind {
            EndKind::Socket(socket) => watch_socket(&self.epoll, &socket.fd, id)?,
            EndKind::Dialing(_) => self.ask_to_dial(id),
            _ => {}
        }
        Ok(())
    }
}
