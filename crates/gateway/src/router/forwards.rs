//! Takes the clients of forwarded ports to their guests.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use smoltcp::wire::IpProtocol;
use vuswitch_core::{MacAddr, Tick};

use super::context::{GuestFlowKey, RouterContext};
use super::datagrams::DatagramFlow;
use super::destination::is_never_reached;
use super::flows::{GuestFlow, GuestFlows};
use super::guest::{GuestAccount, SocketClass};
use super::host::{ForwardSocket, HostDatagrams, Token};
use super::journal::FlowSummary;
use super::lanes::{ForwardClient, LanePort, LanePorts};
use super::neighbours::{self, FRESH};
use super::tcp::flow::TcpFlow;
use crate::forward::{ForwardTarget, PortForward};
use crate::refusal::Refusal;

/// Clients wait in the host's queue while their guest is asked for.
const SOLICITATION_TIME: Duration = Duration::from_millis(250);
const LONGEST_WAIT: Duration = Duration::from_secs(3);
const CLIENTS_OF_A_TURN: usize = 16;

struct OpenForward {
    forward: PortForward,
    socket: ForwardSocket,
    /// Since when its guest has been asked for, and when to ask next.
    waiting: Option<(Tick, Tick)>,
    /// The last port that a client was given in place of its own.
    last_port: u16,
    /// Clients that the guest's lanes have not taken, and that go to its NIC.
    returned: VecDeque<ForwardClient>,
}

struct ForwardGuest {
    account: Rc<GuestAccount>,
    mac: MacAddr,
    address: SocketAddr,
}

#[derive(Default)]
pub struct OpenForwards {
    by_token: BTreeMap<Token, OpenForward>,
    /// Those that may have clients.
    ready: BTreeSet<Token>,
}

impl OpenForwards {
    pub fn insert(&mut self, token: Token, forward: PortForward, socket: ForwardSocket) {
        self.by_token
            .insert(token, OpenForward { forward, socket, waiting: None, last_port: 0, returned: VecDeque::new() });
    }

    /// Closes the forwards that are not wanted. Their TCP connections go on.
    pub fn retain(&mut self, wanted: &BTreeSet<PortForward>, flows: &mut GuestFlows, cx: &mut RouterContext) {
        for (token, closed) in self.by_token.extract_if(.., |_, open| !wanted.contains(&open.forward)) {
            self.ready.remove(&token);
            let ForwardSocket::Udp(socket) = closed.socket else { continue };
            flows.retain(|entry| {
                let is_its = matches!(&entry.flow, GuestFlow::Datagrams(flow) if flow.is_forwarded_from(&socket, None));
                is_its.then(|| entry.flow.abort(cx)).is_none()
            });
        }
    }

    pub fn has(&self, forward: &PortForward) -> bool {
        self.by_token.values().any(|open| open.forward == *forward)
    }

    pub fn wake(&mut self, token: Token) {
        if self.by_token.contains_key(&token) {
            self.ready.insert(token);
        }
    }

    /// Gives each forward that has clients a turn, and says when the next is due.
    pub fn run(&mut self, flows: &mut GuestFlows, lanes: &mut LanePorts, cx: &mut RouterContext) -> Tick {
        for (token, client) in lanes.returned.drain(..) {
            if let Some(open) = self.by_token.get_mut(&token) {
                open.returned.push_back(client);
                self.ready.insert(token);
            }
        }
        let mut next = Tick::NEVER;
        self.ready.retain(|token| {
            let due = self.by_token.get_mut(token).and_then(|open| open.turn(*token, flows, lanes, cx));
            next = next.min(due.unwrap_or(Tick::NEVER));
            due.is_some()
        });
        next
    }
}

impl OpenForward {
    /// `None`: it has no further client.
    fn turn(
        &mut self,
        token: Token,
        flows: &mut GuestFlows,
        lanes: &mut LanePorts,
        cx: &mut RouterContext,
    ) -> Option<Tick> {
        let Some(port) = lanes.behind(&self.forward.guest, cx).filter(|_| !self.forward.host.is_udp) else {
            return self.serve_nic(true, flows, cx);
        };
        let due = self.offer_to_lanes(token, port, cx);
        let of_nic = if self.returned.is_empty() { None } else { self.serve_nic(false, flows, cx) };
        of_nic.or(due)
    }

    fn offer_to_lanes(&mut self, token: Token, port: &mut LanePort, cx: &mut RouterContext) -> Option<Tick> {
        let ForwardSocket::Tcp(listener) = &mut self.socket else { return None };
        for _ in self.returned.len()..CLIENTS_OF_A_TURN {
            match listener.accept(cx.new_token()) {
                Ok(client) => self.returned.extend(port.offer(token, client, self.forward.guest_port, cx)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(_) => return Some(cx.now + SOLICITATION_TIME),
            }
        }
        Some(cx.now)
    }

    /// Takes the returned clients to the guest's NIC, and then new ones if it `may_accept`.
    fn serve_nic(&mut self, may_accept: bool, flows: &mut GuestFlows, cx: &mut RouterContext) -> Option<Tick> {
        let address = match &self.forward.guest {
            ForwardTarget::FirstLease => Some(IpAddr::V4(*cx.settings.subnets.pool().start())),
            ForwardTarget::Address(address) => Some(*address),
            ForwardTarget::Port(port) => {
                let known = cx.addresses_of(port).first().copied();
                let may_learn_more = !known.is_some_and(|it| it.is_ipv4()) && cx.survey();
                known.filter(|_| !may_learn_more)
            }
        };
        let guest = address.and_then(|address| self.guest_at(address, cx));
        if guest.is_none() {
            let (since, next) = self.waiting.get_or_insert((cx.now, cx.now));
            if cx.now - *since < LONGEST_WAIT {
                if *next <= cx.now {
                    *next = cx.now + SOLICITATION_TIME;
                    address.into_iter().for_each(|address| neighbours::solicit(&mut cx.output, address));
                }
                return Some(*next);
            }
        }
        for _ in 0..CLIENTS_OF_A_TURN {
            let outcome = match &mut self.socket {
                ForwardSocket::Tcp(listener) => {
                    let token = cx.new_token();
                    let client = match self.returned.pop_front() {
                        Some(mut client) => client.0.reclaim(token).map(|()| client),
                        None if may_accept => listener.accept(token),
                        None => Err(ErrorKind::WouldBlock.into()),
                    };
                    client.and_then(|client| connect(token, client, guest.as_ref(), &mut self.last_port, flows, cx))
                }
                ForwardSocket::Udp(_) if !cx.output.host.has_room() => break,
                ForwardSocket::Udp(socket) => receive(socket, guest.as_ref(), flows, cx),
            };
            match outcome {
                Ok(()) if guest.is_none() => {
                    cx.journal.count_refusal(None, Refusal::ForwardUnanswered, self.forward.to_string())
                }
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.waiting = None;
                    return None;
                }
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                // Such as a shortage of descriptors.
                Err(_) => return Some(cx.now + SOLICITATION_TIME),
            }
        }
        self.waiting.take_if(|_| guest.is_some());
        Some(cx.now)
    }

    fn guest_at(&self, address: IpAddr, cx: &RouterContext) -> Option<ForwardGuest> {
        let known = cx.neighbours.get(address).filter(|known| cx.now - known.heard < FRESH)?;
        let is_another = matches!(&self.forward.guest, ForwardTarget::Port(port) if **port != *known.guest.port);
        let address = SocketAddr::new(address, self.forward.guest_port);
        (!is_another).then(|| ForwardGuest { account: known.guest.clone(), mac: known.mac, address })
    }
}

impl ForwardGuest {
    /// The router stands for a client that the guest could not answer.
    fn sees(&self, client: SocketAddr, cx: &RouterContext) -> SocketAddr {
        let subnets = &cx.settings.subnets;
        let is_reachable = client.is_ipv4() == self.address.is_ipv4()
            && !is_never_reached(client.ip())
            && !subnets.contains(client.ip());
        SocketAddr::new(if is_reachable { client.ip() } else { subnets.router_for(self.address.ip()) }, client.port())
    }

    fn log_refusal(&self, protocol: &'static str, client: SocketAddr, reason: Refusal, cx: &mut RouterContext) {
        let summary = FlowSummary { is_forwarded: true, ..FlowSummary::new(protocol, self.address, client, cx.now) };
        cx.log(&self.account, &summary, Err(reason));
    }
}

fn connect(
    token: Token,
    (mut stream, client): ForwardClient,
    guest: Option<&ForwardGuest>,
    last_port: &mut u16,
    flows: &mut GuestFlows,
    cx: &mut RouterContext,
) -> io::Result<()> {
    let permit = |guest: &ForwardGuest| {
        guest
            .account
            .permit_forwarded(SocketClass::Stream)
            .map_err(|reason| guest.log_refusal("tcp", client, reason, cx))
            .ok()
    };
    let Some((guest, permit)) = guest.zip(guest.and_then(permit)) else {
        stream.abort();
        return Ok(());
    };
    let mut seen_as = guest.sees(client, cx);
    let key = |seen_as| GuestFlowKey::new(guest.mac, IpProtocol::Tcp, guest.address, Some(seen_as));
    // A guest has fewer connections than there are ports.
    while seen_as.port() == 0 || flows.find(&key(seen_as)).is_some() {
        *last_port = last_port.wrapping_add(1).max(1024);
        seen_as.set_port(*last_port);
    }
    let flow = TcpFlow::forwarded(key(seen_as), permit, (stream, client), cx)?;
    flows.insert(token, key(seen_as), guest.account.clone(), GuestFlow::Tcp(flow));
    Ok(())
}

fn receive(
    socket: &Rc<dyn HostDatagrams>,
    guest: Option<&ForwardGuest>,
    flows: &mut GuestFlows,
    cx: &mut RouterContext,
) -> io::Result<()> {
    cx.buffer.resize(1 << 16, 0);
    let incoming = socket.receive(&mut cx.buffer)?;
    let Some(guest) = guest.filter(|_| incoming.error.is_none()) else { return Ok(()) };
    let client = incoming.peer;
    let seen_as = guest.sees(client, cx);
    let key = GuestFlowKey::new(guest.mac, IpProtocol::Udp, guest.address, Some(seen_as));
    let known = flows.find(&key);
    if !matches!(&known, Some((_, GuestFlow::Datagrams(flow))) if flow.is_forwarded_from(socket, Some(client))) {
        if let Some((token, _)) = known {
            flows.abort(token, cx);
        }
        let permit = || guest.account.permit_forwarded(SocketClass::Datagram);
        match permit().or_else(|_| {
            flows.end_idle_client(&guest.account, cx);
            permit()
        }) {
            Ok(permit) => {
                let flow = DatagramFlow::forwarded(key, permit, socket.clone(), [client, seen_as], cx);
                let token = cx.new_token();
                guest.account.forwarded_clients.borrow_mut().insert(token);
                flows.insert(token, key, guest.account.clone(), GuestFlow::Datagrams(flow));
            }
            Err(reason) => guest.log_refusal("udp", client, reason, cx),
        }
    }
    if let Some((_, GuestFlow::Datagrams(flow))) = flows.find(&key) {
        let mut buffer = std::mem::take(&mut cx.buffer);
        flow.receive(&incoming, &mut buffer[..incoming.len], cx);
        cx.buffer = buffer;
    }
    Ok(())
}
