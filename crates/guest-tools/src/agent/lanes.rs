//! Opens lanes, for programs that connect and for those that listen.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use socket2::{Domain, SockAddr, Socket, Type};
use vuswitch_guest_abi::PAGE;
use vuswitch_guest_abi::agent::{FromAgent, HOST_CID, LANE_PORT, LaneGrant, LaneProtocol, ToAgent};
use vuswitch_guest_abi::lane::LANE_LEN;
use vuswitch_guest_abi::local::{AgentReply, LaneEnds, MARKER_ADDRESS};

use super::pins::PinnedMemory;
use super::session::{GuestSession, LiveLane, lock};
use super::state::{AgentClient, AgentState};
use crate::local_socket::LocalSocket;

/// The switch gives a sibling's agent 2 s.
const SWITCH_PATIENCE: Duration = Duration::from_secs(3);
/// As long as Linux tries a TCP connection.
const CONNECT_PATIENCE: libc::timeval = libc::timeval { tv_sec: 130, tv_usec: 0 };
const SO_VM_SOCKETS_CONNECT_TIMEOUT: i32 = 6;
/// A listener whose queue is full leaves the call to the NIC.
const MARKER_PATIENCE: Duration = Duration::from_millis(200);
/// How many times as long a program has to claim a marker, and how often a later one is looked for in its queue.
const FIRST_CLAIM_TIMES: usize = 5;
const CLAIM_TIMES: usize = 25;

/// A lane that the switch has admitted. It is reset unless it is handed over.
struct AdmittedLane<'s> {
    session: &'s GuestSession,
    number: u64,
    vsock: Socket,
    memory: Arc<PinnedMemory>,
    ends: LaneEnds,
    is_sibling: bool,
    is_handed_over: bool,
}

impl Drop for AdmittedLane<'_> {
    fn drop(&mut self) {
        if !self.is_handed_over {
            self.session.tell(&[FromAgent::Abandon { lane: self.number }]);
        }
    }
}

pub fn describe(protocol: LaneProtocol, direction: &str, peer: SocketAddrV4) -> String {
    format!("{} {direction} {peer}", if protocol == LaneProtocol::Tcp { "tcp" } else { "udp" })
}

impl AgentState {
    fn open_lane<'s>(
        &self,
        session: &'s GuestSession,
        ends: LaneEnds,
        port: Option<Socket>,
        request: impl FnOnce(LaneGrant) -> FromAgent,
    ) -> Result<AdmittedLane<'s>> {
        ensure!(
            session.tables().lanes.len() < self.most_lanes,
            "the guest has memory for only {} lanes",
            self.most_lanes
        );
        let spare = lock(&self.spare).take();
        let memory =
            spare.map_or_else(|| PinnedMemory::new(LANE_LEN).map(Arc::new), Ok).context("cannot pin a lane")?;
        let vsock = Socket::new(Domain::VSOCK, Type::STREAM, None)?;
        vsock.bind(&SockAddr::vsock(u32::MAX, u32::MAX))?;
        let (_, vsock_port) = vsock.local_addr()?.as_vsock_address().context("a vsock has no port")?;
        let number = session.serial();
        session
            .tables()
            .lanes
            .insert(number, LiveLane { memory: memory.clone(), vsock_port, ends, row: None, _port: port });
        let answer =
            session.ask(number, &[request(LaneGrant { lane: number, vsock_port, pages: memory.pages.clone() })]);
        let mut lane = AdmittedLane { session, number, vsock, memory, ends, is_sibling: false, is_handed_over: false };
        match answer.recv_timeout(SWITCH_PATIENCE).context("the switch does not answer")? {
            ToAgent::Admitted { is_sibling, .. } => lane.is_sibling = is_sibling,
            ToAgent::Released { reason, .. } => {
                lane.is_handed_over = true;
                lane.memory.file.write_all_at(&[0; PAGE], 0)?;
                *lock(&self.spare) = Some(lane.memory.clone());
                return Err(anyhow!(reason.unwrap_or_default()));
            }
            _ => bail!("the switch's answer is not understood"),
        }
        Ok(lane)
    }

    pub fn connect(&self, client: &AgentClient, protocol: LaneProtocol, to: SocketAddrV4) -> Result<()> {
        let session = self.session().map_err(anyhow::Error::msg)?;
        let address = session.abilities.address;
        ensure!(session.abilities.has_lanes, "the guest's vsock port has no lanes=on");
        let port =
            Socket::new(Domain::IPV4, if protocol == LaneProtocol::Tcp { Type::STREAM } else { Type::DGRAM }, None)?;
        let bound = port.bind(&SocketAddrV4::new(address, 0).into());
        bound.with_context(|| format!("the guest lacks the address {address}, which is its port's cid="))?;
        check_route(address, to)?;
        let local = port.local_addr()?.as_socket_ipv4().context("a socket has no port")?;
        // A UDP socket takes its port along if it goes back to the NIC.
        let port = Some(port).filter(|_| protocol == LaneProtocol::Tcp);
        let request = |grant| FromAgent::Open { grant, protocol, source_port: local.port(), to };
        let lane = self.open_lane(&session, LaneEnds { protocol, local, peer: to }, port, request)?;
        lane.start(protocol == LaneProtocol::Udp)?;
        let reason = if lane.is_sibling { "to a guest of the switch" } else { "through the gateway" };
        lane.hand_over(client, &describe(protocol, "to", to), reason)
    }

    /// Answers the switch's offer of a call.
    pub fn answer(&self, session: &GuestSession, offer: u64, from: SocketAddrV4, port: u16) {
        let local = SocketAddrV4::new(session.abilities.address, port);
        let is_proven = lock(&self.listeners).find(*local.ip(), port);
        let accept = |is_proven: bool| {
            let marker = MarkerConnection::open(self, local)?;
            // A program that accepts past the library must get its callers by the NIC.
            let claim = if is_proven { None } else { Some(marker.await_claim(0..FIRST_CLAIM_TIMES)?) };
            let ends = LaneEnds { protocol: LaneProtocol::Tcp, local, peer: from };
            let lane = self.open_lane(session, ends, None, |grant| FromAgent::Accept { offer, grant })?;
            lane.start(true)?;
            // The caller's bytes wait for as long as the program leaves it in its queue, as they would on the NIC.
            let times =
                (1..).take_while(|time| time % CLAIM_TIMES != 0 || marker.is_queued()).chain(0..FIRST_CLAIM_TIMES);
            let client = AgentClient::of(LocalSocket(claim.map_or_else(|| marker.await_claim(times), Ok)?))?;
            let reason = if lane.is_sibling { "from a guest of the switch" } else { "through a forward" };
            lane.hand_over(&client, &format!("{} on port {port}", describe(LaneProtocol::Tcp, "from", from)), reason)
        };
        if is_proven.is_none_or(|is_proven| accept(is_proven).is_err()) {
            session.tell(&[FromAgent::Refuse { offer }]);
        }
    }

    /// `accepted` is the listener's end of a marker.
    pub fn claim(&self, client: &AgentClient, accepted: &Socket) -> Result<()> {
        let peer = accepted.peer_addr()?.as_socket().filter(|peer| peer.ip().to_canonical() == MARKER_ADDRESS);
        let is_tcp = accepted.protocol()? == Some(socket2::Protocol::TCP);
        let local = accepted.local_addr()?.as_socket().filter(|_| is_tcp);
        let key = peer
            .zip(local)
            .map(|(peer, local)| (peer.port(), SocketAddr::new(local.ip().to_canonical(), local.port())));
        let waiter = key.and_then(|key| lock(&self.listeners).markers.remove(&key)).context("that is no marker")?;
        Ok(waiter.send(client.socket.0.try_clone()?)?)
    }

    /// Tells a program of a lane whose vsock it has inherited.
    pub fn adopt(&self, client: &AgentClient, vsock: &Socket) -> Result<()> {
        ensure!(vsock.peer_addr()?.as_vsock_address() == Some((HOST_CID, LANE_PORT)), "that is no lane");
        let (_, port) = vsock.local_addr()?.as_vsock_address().context("that is no lane")?;
        let session = self.session().map_err(anyhow::Error::msg)?;
        let found =
            session.tables().lanes.values().find(|it| it.vsock_port == port).map(|it| (it.ends, it.memory.clone()));
        let (ends, memory) = found.context("that lane has ended")?;
        Ok(client.socket.send(&AgentReply::Lane(ends), &[memory.file.as_fd()])?)
    }
}

/// A lane stands in only for the interface that has the guest's address, and not for a VPN or a bridge.
fn check_route(address: Ipv4Addr, to: SocketAddrV4) -> Result<()> {
    let probe = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    match probe.connect(to).and_then(|()| probe.local_addr()) {
        Ok(source) if source.ip() == *to.ip() => bail!("it stays within the guest"),
        Ok(source) if source.ip() != address => {
            bail!("the guest routes it from {}, and not from {address}", source.ip())
        }
        // A guest may have no NIC at all.
        Err(error) if error.kind() != ErrorKind::NetworkUnreachable => {
            Err(error).context("the guest has no route there")
        }
        _ => Ok(()),
    }
}

impl AdmittedLane<'_> {
    /// Connects its vsock, which the switch answers when the far end is open.
    fn start(&self, waits: bool) -> io::Result<()> {
        let (patience, len) = (CONNECT_PATIENCE, size_of::<libc::timeval>() as u32);
        let fd = self.vsock.as_raw_fd();
        // SAFETY: the value is as long as is said. If this fails, a connection has 2 s.
        unsafe {
            libc::setsockopt(fd, libc::AF_VSOCK, SO_VM_SOCKETS_CONNECT_TIMEOUT, (&raw const patience).cast(), len)
        };
        self.vsock.set_nonblocking(!waits)?;
        match self.vsock.connect(&SockAddr::vsock(HOST_CID, LANE_PORT)) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Ok(()),
        }
    }

    fn hand_over(mut self, client: &AgentClient, connection: &str, reason: &str) -> Result<()> {
        let row = client.row(connection, "lane", reason);
        self.session.tables().lanes.entry(self.number).and_modify(|lane| lane.row = Some(row));
        client.socket.send(&AgentReply::Lane(self.ends), &[self.memory.file.as_fd(), self.vsock.as_fd()])?;
        self.is_handed_over = true;
        Ok(())
    }
}

/// A connection that waits in a listener's queue, in place of a lane.
struct MarkerConnection<'a> {
    agent: &'a AgentState,
    socket: Socket,
    key: (u16, SocketAddr),
    claims: Receiver<OwnedFd>,
}

impl<'a> MarkerConnection<'a> {
    fn open(agent: &'a AgentState, listener: SocketAddrV4) -> Result<Self> {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        socket.set_linger(Some(Duration::ZERO))?;
        socket.bind(&SocketAddrV4::new(MARKER_ADDRESS, 0).into())?;
        let key = (socket.local_addr()?.as_socket().context("a socket has no port")?.port(), listener.into());
        let (claimant, claims) = mpsc::channel();
        lock(&agent.listeners).markers.insert(key, claimant);
        let marker = Self { agent, socket, key, claims };
        marker.socket.connect_timeout(&listener.into(), MARKER_PATIENCE)?;
        Ok(marker)
    }

    /// The listener's end has no inode until it is accepted.
    fn is_queued(&self) -> bool {
        let ours = format!("{:08X}:{:04X}", u32::from_ne_bytes(MARKER_ADDRESS.octets()), self.key.0);
        let is_it = |row: &str| {
            let mut fields = row.split_whitespace();
            fields.nth(2).is_some_and(|remote| remote.ends_with(&ours)) && fields.nth(6) == Some("0")
        };
        let mut tables = ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().flat_map(std::fs::read_to_string);
        tables.any(|table| table.lines().any(is_it))
    }

    fn await_claim(&self, times: impl Iterator<Item = usize>) -> Result<OwnedFd> {
        let is_untouched = |_: &usize| {
            let peeked = self
                .socket
                .recv_with_flags(&mut [std::mem::MaybeUninit::uninit()], libc::MSG_PEEK | libc::MSG_DONTWAIT);
            peeked.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
        };
        let claim = times.take_while(is_untouched).find_map(|_| self.claims.recv_timeout(MARKER_PATIENCE).ok());
        let mut listeners = lock(&self.agent.listeners);
        match claim {
            Some(_) => listeners.prove(self.key.1.port()),
            None => listeners.doubt(self.key.1.port()),
        }
        claim.context("its program has not claimed it")
    }
}

impl Drop for MarkerConnection<'_> {
    fn drop(&mut self) {
        lock(&self.agent.listeners).markers.remove(&self.key);
    }
}
