//! The connections of vsock ports. They pass the same rules and quotas as any other, but workers move their bytes.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4};
use std::rc::Rc;

use vuswitch_keys::rules::Service;

use super::context::{Denial, RouterContext};
use super::destination::{Destination, is_never_reached};
use super::guest::{GuestAccount, SocketClass, SocketPermit};
use super::host::{HostStream, LaneChannel, Token};
use super::journal::FlowSummary;
use crate::forward::ForwardTarget;
use crate::lane_protocol::{FIRST_OFFER, LaneAnswer, LaneRequest};
use crate::protocol::FlowOutcome;
use crate::refusal::Refusal;
use crate::subnets::GatewayRole;

const REQUESTS_OF_A_TURN: usize = 16;

/// A connection to a forward, and where it comes from.
pub type ForwardClient = (Box<dyn HostStream>, SocketAddr);

struct LentSocket {
    socket: Box<dyn HostStream>,
    _permit: SocketPermit,
    summary: FlowSummary,
    origin: LentOrigin,
}

enum LentOrigin {
    Guest(Destination),
    Forward(Token),
}

pub struct LanePort {
    channel: Box<dyn LaneChannel>,
    account: Rc<GuestAccount>,
    address: Ipv4Addr,
    lent: HashMap<u64, LentSocket>,
    /// No request is read while any waits.
    unsent: VecDeque<LaneAnswer>,
}

#[derive(Default)]
pub struct LanePorts {
    by_token: BTreeMap<Token, LanePort>,
    by_address: HashMap<Ipv4Addr, Token>,
    by_name: HashMap<Rc<str>, Token>,
    ready: VecDeque<Token>,
    /// Clients that a guest's lanes have not taken, each with its forward.
    pub returned: Vec<(Token, ForwardClient)>,
}

impl LanePorts {
    pub fn insert(
        &mut self,
        token: Token,
        channel: Box<dyn LaneChannel>,
        account: Rc<GuestAccount>,
        address: Ipv4Addr,
    ) {
        self.by_address.insert(address, token);
        self.by_name.insert(account.port.clone(), token);
        self.by_token
            .insert(token, LanePort { channel, account, address, lent: HashMap::new(), unsent: VecDeque::new() });
    }

    pub fn has_connections(&self) -> bool {
        self.by_token.values().any(|port| !port.lent.is_empty())
    }

    pub fn wake(&mut self, token: Token) {
        if self.by_token.contains_key(&token) && !self.ready.contains(&token) {
            self.ready.push_back(token);
        }
    }

    /// Gives one port a turn, and says whether any is due another.
    pub fn run(&mut self, cx: &mut RouterContext) -> bool {
        if let Some(token) = self.ready.pop_front()
            && let Some(port) = self.by_token.get_mut(&token)
        {
            match port.turn(&mut self.returned, cx) {
                Ok(()) => self.ready.push_back(token),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(_) => self.remove(token, cx),
            }
        }
        !self.ready.is_empty()
    }

    fn remove(&mut self, token: Token, cx: &mut RouterContext) {
        let Some(mut port) = self.by_token.remove(&token) else { return };
        self.by_address.retain(|_, other| *other != token);
        self.by_name.retain(|_, other| *other != token);
        for (_, lent) in port.lent.drain() {
            lent.end(&port.account, Ok(FlowOutcome::Reset), cx);
        }
    }

    pub fn remove_all(&mut self, cx: &mut RouterContext) {
        while let Some(&token) = self.by_token.keys().next() {
            self.remove(token, cx);
        }
    }

    /// Ends what the keys no longer allow.
    pub fn review(&mut self, cx: &mut RouterContext) {
        for port in self.by_token.values_mut() {
            let refusal = |(&id, lent): (&u64, &LentSocket)| match &lent.origin {
                LentOrigin::Guest(destination) => Some((id, cx.judge(destination).err()?)),
                LentOrigin::Forward(_) => None,
            };
            for (id, reason) in port.lent.iter().filter_map(refusal).collect::<Vec<_>>() {
                port.lent.remove(&id).into_iter().for_each(|lent| lent.end(&port.account, Err(reason), cx));
                port.unsent.push_back(LaneAnswer::Declined { id, reason: describe(reason.into()) });
            }
            // If this fails, the port's next turn finds out why.
            let _ = port.flush();
        }
    }

    /// The port that a forward leads to. A guest's word on its address is not enough for that.
    pub fn behind(&mut self, target: &ForwardTarget, cx: &RouterContext) -> Option<&mut LanePort> {
        let at = |address| self.by_address.get(address);
        let token = match target {
            ForwardTarget::FirstLease => at(cx.settings.subnets.pool().start()).copied(),
            ForwardTarget::Address(IpAddr::V4(address)) => self.by_address.get(address).copied(),
            ForwardTarget::Address(IpAddr::V6(_)) => None,
            ForwardTarget::Port(name) => {
                self.by_name.get(&**name).or_else(|| self.by_address.get(cx.settings.fixed_leases.get(name)?)).copied()
            }
        };
        self.by_token.get_mut(&token?)
    }
}

impl LanePort {
    /// Gives the client back if it cannot be offered now.
    pub fn offer(
        &mut self,
        forward: Token,
        (socket, client): ForwardClient,
        port: u16,
        cx: &mut RouterContext,
    ) -> Option<ForwardClient> {
        let permit = self.account.permit_forwarded(SocketClass::Stream).ok().filter(|_| self.unsent.is_empty());
        let Some(_permit) = permit else { return Some((socket, client)) };
        let subnets = &cx.settings.subnets;
        let seen_as = match client.ip() {
            IpAddr::V4(it) if !is_never_reached(it.into()) && !subnets.contains(it.into()) => it,
            _ => subnets.address4(GatewayRole::Router),
        };
        let summary = FlowSummary::new("tcp", (self.address, port).into(), client, cx.now);
        let summary = FlowSummary { is_forwarded: true, ..summary };
        let id = FIRST_OFFER | cx.new_token().0;
        self.lent.insert(id, LentSocket { socket, _permit, summary, origin: LentOrigin::Forward(forward) });
        self.unsent.push_back(LaneAnswer::Offer { id, from: SocketAddrV4::new(seen_as, client.port()), port });
        // If this fails, the port's next turn finds out why.
        let _ = self.flush();
        None
    }

    fn flush(&mut self) -> io::Result<()> {
        while let Some(answer) = self.unsent.front() {
            let (LaneAnswer::Socket { id } | LaneAnswer::Offer { id, .. } | LaneAnswer::Declined { id, .. }) = answer;
            self.channel.send(answer, self.lent.get_mut(id).and_then(|lent| lent.socket.lend()))?;
            self.unsent.pop_front();
        }
        Ok(())
    }

    fn turn(&mut self, returned: &mut Vec<(Token, ForwardClient)>, cx: &mut RouterContext) -> io::Result<()> {
        for _ in 0..REQUESTS_OF_A_TURN {
            self.flush()?;
            match self.channel.receive()? {
                LaneRequest::Open { id, is_udp, source_port, to } => {
                    let opened = self.open(is_udp, source_port, to, cx).map(|lent| self.lent.insert(id, lent));
                    self.unsent.push_back(match opened {
                        Ok(_) => LaneAnswer::Socket { id },
                        Err(denial) => LaneAnswer::Declined { id, reason: describe(denial) },
                    });
                }
                LaneRequest::Returned { id } => {
                    if let Some(LentSocket { socket, summary, origin: LentOrigin::Forward(forward), .. }) =
                        self.lent.remove(&id)
                    {
                        returned.push((forward, (socket, summary.remote)));
                    }
                }
                LaneRequest::Ended { id, sent, received, outcome } => {
                    let Some(mut lent) = self.lent.remove(&id) else { continue };
                    lent.summary = FlowSummary { sent, received, ..lent.summary };
                    lent.end(&self.account, Ok(outcome), cx);
                }
            }
        }
        Ok(())
    }

    /// A denial is not logged, because the guest then tries its NIC.
    fn open(
        &self,
        is_udp: bool,
        source_port: u16,
        to: SocketAddrV4,
        cx: &mut RouterContext,
    ) -> Result<LentSocket, Denial> {
        let (protocol, service, class) = match is_udp {
            true => ("udp", Service::Udp(to.port()), SocketClass::Datagram),
            false => ("tcp", Service::Tcp(to.port()), SocketClass::Stream),
        };
        let mut summary = FlowSummary::new(protocol, (self.address, source_port).into(), to.into(), cx.now);
        // The guest has looked its names up through its NIC.
        let nic = cx.port_at(self.address.into()).and_then(|port| cx.guests.get(port)).unwrap_or(&self.account).clone();
        let destination = cx.admit(&nic, &mut summary, service)?;
        let _permit = self.account.permit(class)?;
        let address = SocketAddr::new(destination.address, to.port());
        let token = cx.new_token();
        let host = &mut cx.output.host;
        let socket = if is_udp { host.connect_datagrams(address) } else { host.connect(token, address) }?;
        Ok(LentSocket { socket, _permit, summary, origin: LentOrigin::Guest(destination) })
    }
}

impl LentSocket {
    fn end(mut self, guest: &GuestAccount, end: Result<FlowOutcome, Refusal>, cx: &mut RouterContext) {
        if end != Ok(FlowOutcome::Closed) {
            self.socket.abort();
        }
        if end != Ok(FlowOutcome::Failed) {
            cx.journal.count_connection();
        }
        cx.log(guest, &self.summary, end);
    }
}

fn describe(denial: Denial) -> String {
    match denial {
        Denial::Refused(reason) => format!("the gateway refuses {}", reason.describe()[1]),
        Denial::Closed => "the gateway answers there itself, or nothing listens".to_owned(),
        Denial::Unreachable => "the host has no route there".to_owned(),
    }
}
