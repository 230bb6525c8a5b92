//! UDP and ping. One socket of the host stands for one of the guest, whoever its peers are.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use vuswitch_core::Tick;
use vuswitch_keys::rules::Service;

use super::context::{Denial, GuestFlowKey, NextTurn, RouterContext};
use super::destination::{Destination, Locality};
use super::guest::{GuestAccount, MEMORY_QUOTA, SocketClass, SocketPermit};
use super::host::{DatagramKind, HostDatagrams, IcmpReport, Incoming, Token};
use super::journal::FlowSummary;
use super::output::IcmpProblem;
use super::packet::{self, HOP_LIMIT, IpEnvelope, WholePacket};
use crate::protocol::FlowOutcome;
use crate::refusal::Refusal;

const UNANSWERED_TIME: Duration = Duration::from_secs(30);
const ANSWERED_TIME: Duration = Duration::from_secs(180);
/// A resolver takes a new port for each query, and would soon be at its quota.
const QUERY_TIME: Duration = Duration::from_secs(10);
const DATAGRAMS_OF_A_TURN: usize = 16;
const MOST_PEERS: usize = 16_384;
const PEER_MEMORY: usize = 512;

/// The types of a request and of a reply.
pub fn echo_kinds(is_v4: bool) -> [u8; 2] {
    if is_v4 { [8, 0] } else { [128, 129] }
}

struct DatagramPeer {
    /// `None` for the client of a forward.
    destination: Option<Destination>,
    /// As the host sees it, and as the guest does.
    address: SocketAddr,
    seen_as: SocketAddr,
    /// The host's address that the client of a forward has written to.
    local: Option<IpAddr>,
    summary: FlowSummary,
    last_used: Tick,
    is_answered: bool,
}

impl DatagramPeer {
    fn expires(&self) -> Tick {
        self.last_used
            + match if self.destination.is_some() { self.address } else { self.summary.guest }.port() {
                53 => QUERY_TIME,
                1.. if self.is_answered => ANSWERED_TIME,
                _ => UNANSWERED_TIME,
            }
    }
}

pub struct DatagramFlow {
    key: GuestFlowKey,
    kind: DatagramKind,
    permit: SocketPermit,
    socket: Rc<dyn HostDatagrams>,
    /// By their address as the guest sees it.
    peers: HashMap<SocketAddr, DatagramPeer>,
    next_sweep: Tick,
    is_readable: bool,
    heard: Tick,
}

impl DatagramFlow {
    /// For a guest's first datagram, which is sent too. `None`: the guest has been told why not.
    pub fn open(
        token: Token,
        key: GuestFlowKey,
        guest: &Rc<GuestAccount>,
        datagram: &GuestDatagram<'_>,
        cx: &mut RouterContext,
    ) -> Option<Self> {
        let kind = datagram.kind;
        let (peer, (permit, socket)) = datagram.admit(key, guest, cx, |cx| {
            let permit = guest.permit(SocketClass::Datagram)?;
            match cx.output.host.open(token, kind, key.guest.is_ipv4()) {
                Err(error) if error.kind() == ErrorKind::PermissionDenied && kind == DatagramKind::Echo => {
                    Err(Refusal::PingNotPermitted.into())
                }
                socket => Ok((permit, socket?)),
            }
        })?;
        let mut flow = Self::with(key, kind, permit, socket, peer, cx);
        flow.take(datagram, cx);
        Some(flow)
    }

    /// For one client of a forward, whose socket others read.
    pub fn forwarded(
        key: GuestFlowKey,
        permit: SocketPermit,
        socket: Rc<dyn HostDatagrams>,
        [address, seen_as]: [SocketAddr; 2],
        cx: &mut RouterContext,
    ) -> Self {
        let summary = FlowSummary { is_forwarded: true, ..FlowSummary::new("udp", key.guest, address, cx.now) };
        let peer = DatagramPeer {
            destination: None,
            address,
            seen_as,
            local: None,
            summary,
            last_used: cx.now,
            is_answered: false,
        };
        Self::with(key, DatagramKind::Udp, permit, socket, peer, cx)
    }

    fn with(
        key: GuestFlowKey,
        kind: DatagramKind,
        permit: SocketPermit,
        socket: Rc<dyn HostDatagrams>,
        peer: DatagramPeer,
        cx: &mut RouterContext,
    ) -> Self {
        let peers = HashMap::new();
        let mut flow =
            Self { key, kind, permit, socket, peers, next_sweep: Tick::NEVER, is_readable: false, heard: cx.now };
        flow.add(peer, cx);
        flow
    }

    fn add(&mut self, peer: DatagramPeer, cx: &mut RouterContext) {
        cx.journal.count_connection();
        self.next_sweep = self.next_sweep.min(peer.expires());
        self.peers.insert(peer.seen_as, peer);
        self.permit.set_memory(self.peers.len() * PEER_MEMORY);
    }

    pub fn is_forwarded_from(&self, socket: &Rc<dyn HostDatagrams>, client: Option<SocketAddr>) -> bool {
        Rc::ptr_eq(&self.socket, socket)
            && client.is_none_or(|client| self.peers.values().any(|it| it.address == client))
    }

    pub fn last_used(&self) -> Option<Tick> {
        self.peers.values().map(|peer| peer.last_used).max()
    }

    /// Sends what the guest has sent.
    pub fn take(&mut self, datagram: &GuestDatagram<'_>, cx: &mut RouterContext) {
        self.heard = cx.now;
        if !self.peers.contains_key(&datagram.to) {
            let has_room = self.peers.len() < MOST_PEERS && self.permit.guest.memory() < MEMORY_QUOTA;
            let reserve = |_: &mut RouterContext| if has_room { Ok(()) } else { Err(Refusal::MemoryQuota.into()) };
            let Some((peer, ())) = datagram.admit(self.key, &self.permit.guest, cx, reserve) else { return };
            self.add(peer, cx);
        }
        let Some(peer) = self.peers.get_mut(&datagram.to) else { return };
        peer.last_used = cx.now;
        peer.is_answered |= peer.destination.is_none();
        let hop_limit =
            if peer.destination.is_some() { datagram.packet.envelope.hop_limit.saturating_sub(1) } else { HOP_LIMIT };
        match self.socket.send(peer.local, peer.address, hop_limit.max(1), datagram.payload) {
            Ok(()) => peer.summary.sent += datagram.payload.len() as u64,
            Err(error) if matches!(error.kind(), ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable) => {
                cx.output.reject(self.key.mac, &datagram.packet, IcmpProblem::HostUnreachable);
            }
            // As a link that is full would lose it.
            Err(_) => {}
        }
    }

    pub fn wake(&mut self) {
        self.is_readable = true;
    }

    pub fn turn(&mut self, cx: &mut RouterContext) -> NextTurn {
        let mut buffer = std::mem::take(&mut cx.buffer);
        buffer.resize(1 << 16, 0);
        for _ in 0..DATAGRAMS_OF_A_TURN {
            if !self.is_readable || !cx.output.host.has_room() {
                break;
            }
            match self.socket.receive(&mut buffer) {
                Ok(incoming) => self.receive(&incoming, &mut buffer[..incoming.len], cx),
                Err(error) => self.is_readable = error.kind() != ErrorKind::WouldBlock,
            }
        }
        cx.buffer = buffer;
        if self.next_sweep <= cx.now {
            self.end_peers(cx, |peer, cx| (peer.expires() <= cx.now).then_some(Ok(FlowOutcome::Closed)));
            let first = self.peers.values().map(DatagramPeer::expires).min();
            self.next_sweep = first.unwrap_or_default().max(cx.now + Duration::from_secs(1));
        }
        match self.is_readable {
            _ if self.peers.is_empty() => NextTurn::Never,
            true => NextTurn::Soon,
            false => NextTurn::At(self.next_sweep),
        }
    }

    /// Passes on what a peer has sent, or an error about what it was sent. Strangers are ignored.
    pub fn receive(&mut self, incoming: &Incoming, payload: &mut [u8], cx: &mut RouterContext) {
        let GuestFlowKey { mac, guest, remote, .. } = self.key;
        let router = cx.settings.subnets.router_for(guest.ip());
        let from = if incoming.peer.ip().is_loopback() { router } else { incoming.peer.ip() };
        let seen_as = remote.unwrap_or(SocketAddr::new(from, incoming.peer.port()));
        let is_sender = |peer: &&mut DatagramPeer| peer.address.ip() == incoming.peer.ip();
        let Some(peer) = self.peers.get_mut(&seen_as).filter(is_sender) else { return };
        cx.refresh(guest.ip(), &mut self.heard);
        if self.kind == DatagramKind::Echo {
            let Some(identifier) = payload.get_mut(4..6) else { return };
            identifier.copy_from_slice(&guest.port().to_be_bytes());
        }
        if let Some(report) = incoming.error {
            let sent = match self.kind {
                DatagramKind::Udp => packet::udp(guest, seen_as, &payload[..payload.len().min(1024)]),
                DatagramKind::Echo => {
                    (IpEnvelope::icmp(guest.ip(), seen_as.ip()), payload[..payload.len().min(1024)].to_vec())
                }
            };
            let is_local = peer.destination.as_ref().is_some_and(|it| it.locality == Locality::Router);
            let is_foreign = report.from.is_loopback() || report.from.is_ipv4() != guest.is_ipv4();
            let report = IcmpReport { from: if is_local || is_foreign { router } else { report.from }, ..report };
            return cx.output.report(mac, guest.ip(), report, &sent.0.wrap(&sent.1));
        }
        peer.last_used = cx.now;
        peer.local = incoming.local.filter(|_| peer.destination.is_none());
        peer.is_answered |= peer.destination.is_some();
        peer.summary.received += payload.len() as u64;
        match self.kind {
            DatagramKind::Udp => cx.output.udp(mac, seen_as, guest, payload),
            DatagramKind::Echo => {
                let [_, reply] = echo_kinds(guest.is_ipv4());
                cx.output.icmp(mac, IpEnvelope::icmp(seen_as.ip(), guest.ip()), [reply, 0], &[&payload[4..]]);
            }
        }
    }

    /// Ends what the keys no longer allow, and says whether anything is left.
    pub fn review(&mut self, cx: &mut RouterContext) -> bool {
        self.end_peers(cx, |peer, cx| cx.judge(peer.destination.as_ref()?).err().map(Err));
        !self.peers.is_empty()
    }

    pub fn abort(&mut self, cx: &mut RouterContext) {
        self.end_peers(cx, |_, _| Some(Ok(FlowOutcome::Closed)));
    }

    fn end_peers(
        &mut self,
        cx: &mut RouterContext,
        end_of: impl Fn(&DatagramPeer, &RouterContext) -> Option<Result<FlowOutcome, Refusal>>,
    ) {
        self.peers
            .retain(|_, peer| end_of(peer, cx).map(|end| cx.log(&self.permit.guest, &peer.summary, end)).is_none());
        self.peers.shrink_to(2 * self.peers.len());
        self.permit.set_memory(self.peers.len() * PEER_MEMORY);
    }
}

/// A UDP datagram or an echo request, whose destination then has port 0.
pub struct GuestDatagram<'a> {
    pub kind: DatagramKind,
    pub packet: WholePacket<'a>,
    pub to: SocketAddr,
    /// What the host's socket is given.
    pub payload: &'a [u8],
}

impl GuestDatagram<'_> {
    /// Makes a peer of its destination if that is allowed and `reserve` succeeds, and else tells the guest.
    fn admit<T>(
        &self,
        key: GuestFlowKey,
        guest: &GuestAccount,
        cx: &mut RouterContext,
        reserve: impl FnOnce(&mut RouterContext) -> Result<T, Denial>,
    ) -> Option<(DatagramPeer, T)> {
        let (protocol, service) = match self.kind {
            DatagramKind::Udp => ("udp", Service::Udp(self.to.port())),
            DatagramKind::Echo => ("icmp", Service::Icmp),
        };
        let mut summary = FlowSummary::new(protocol, key.guest, self.to, cx.now);
        match cx.admit(guest, &mut summary, service).and_then(|destination| Ok((destination, reserve(cx)?))) {
            Ok((destination, reserved)) => {
                let address = SocketAddr::new(destination.address, self.to.port());
                let destination = Some(destination);
                let peer = DatagramPeer {
                    destination,
                    address,
                    seen_as: self.to,
                    local: None,
                    summary,
                    last_used: cx.now,
                    is_answered: false,
                };
                Some((peer, reserved))
            }
            Err(denial) => {
                cx.log_denial(guest, &summary, denial);
                let problem = match denial {
                    Denial::Refused(_) => IcmpProblem::Prohibited,
                    Denial::Closed => IcmpProblem::PortUnreachable,
                    Denial::Unreachable => IcmpProblem::HostUnreachable,
                };
                cx.output.reject(key.mac, &self.packet, problem);
                None
            }
        }
    }
}
