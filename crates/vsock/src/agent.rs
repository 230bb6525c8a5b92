//! What the guest's agent asks for, and its programs' doorbells.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use vuswitch_core::{Budget, TaskProgress, Tick};
use vuswitch_gateway::lane_protocol::LaneRequest;
use vuswitch_guest_abi::VERSION;
use vuswitch_guest_abi::agent::{FromAgent, LANE_PORT, LONGEST_LINE, LaneGrant, LaneProtocol, PortAbilities, ToAgent};
use vuswitch_guest_abi::verbs::{MOST_PINNED, VerbsRefusal, VerbsRequest};
use vuswitch_port_runtime::lock;
use vuswitch_rdma::Adapter;

use crate::connection::{CALLED, CALLER, EndKind, GuestEnd, GuestPhase, Readiness, StreamKind, VsockAddress};
use crate::device::{VsockDevice, VsockRefusal};
use crate::directory::{CallOrigin, IncomingCall, VsockDirectory, VsockMember};
use crate::lane::{BrokenStream, Lane, LanePositions};

/// An agent that has this much to read is asked nothing more, and is not listened to.
const MOST_UNSENT: usize = 256 << 10;
/// After this, a call takes the guest's NIC.
const OFFER_PATIENCE: Duration = Duration::from_secs(2);
const MOST_OFFERS: usize = 8192;
/// Parsing a byte costs about as much as copying so many.
const PARSING_COST: usize = 32;

/// The RDMA adapters that a guest may reach.
pub fn adapters<'a>(
    directory: &'a VsockDirectory,
    member: &'a VsockMember,
) -> impl Fn(Ipv4Addr) -> Option<Arc<Adapter>> + 'a {
    |address| directory.sibling(&member.access, address.into()).ok()?.adapter.clone()
}

impl VsockDevice {
    fn agent_has_room(&self) -> bool {
        self.agent.as_ref().is_some_and(|agent| agent.unsent.len() < MOST_UNSENT)
    }

    /// Reads what the guest has sent to the switch itself, and stages what waits for its agent.
    pub(crate) fn serve_service(
        &mut self,
        id: u64,
        budget: Budget,
        done: &mut TaskProgress,
    ) -> Result<(), BrokenStream> {
        let Some((shared, _)) = self.table.get(id) else { return Ok(()) };
        while done.room(budget) > 0 {
            let mut connection = lock(&shared);
            let [guest, service] = connection.seen_from(CALLER);
            let is_agent = matches!(service.kind, EndKind::Agent);
            if let Some(agent) =
                self.agent.as_mut().filter(|it| is_agent && service.staged.is_empty() && !it.unsent.is_empty())
            {
                service.staged.push(&std::mem::take(&mut agent.unsent), 0);
                done.step(0);
            }
            let len = match is_agent {
                true if guest.state.has_finished => return Err(BrokenStream),
                true if !self.agent_has_room() => return Ok(()),
                true => guest.staged.bytes.iter().take(LONGEST_LINE).position(|&byte| byte == b'\n').map(|at| at + 1),
                false => Some(size_of::<u32>()).filter(|&len| len <= guest.staged.len()),
            };
            let Some(len) = len else {
                done.work += guest.staged.len();
                return if guest.staged.len() < LONGEST_LINE { Ok(()) } else { Err(BrokenStream) };
            };
            let message = guest.staged.front(len).concat();
            guest.staged.pop(len);
            drop(connection);
            done.step(len * PARSING_COST);
            match (&mut self.engine, message.first_chunk()) {
                (Some(engine), Some(&number)) if !is_agent => engine.ring(u32::from_le_bytes(number)),
                _ => self.obey(serde_json::from_slice(&message).map_err(|_| BrokenStream)?)?,
            }
        }
        Ok(())
    }

    fn obey(&mut self, message: FromAgent) -> Result<(), BrokenStream> {
        let agent = self.agent.as_mut().ok_or(BrokenStream)?;
        match message {
            FromAgent::Hello { version } => {
                agent.is_welcome = version == VERSION;
                self.member.takes_lanes.store(agent.is_welcome && self.options.has_lanes, SeqCst);
                let options = &self.options;
                self.tell_agent(&ToAgent::Welcome(PortAbilities {
                    version: VERSION,
                    address: options.cid.into(),
                    has_lanes: options.has_lanes,
                    has_rdma: options.has_rdma,
                }));
            }
            _ if !agent.is_welcome => return Err(BrokenStream),
            FromAgent::Ping => self.tell_agent(&ToAgent::Pong),
            FromAgent::Open { grant, protocol, source_port, to } => {
                let lane = self.check_grant(&grant)?;
                if let Err(reason) = self.open_lane(lane, grant.vsock_port, protocol, source_port, to) {
                    self.tell_agent(&ToAgent::Released { lane: grant.lane, reason: Some(reason.to_owned()) });
                }
            }
            FromAgent::Accept { offer, grant } => {
                let lane = self.check_grant(&grant)?;
                if self.accept_lane(offer, lane, grant.vsock_port).is_none() {
                    self.tell_agent(&ToAgent::Released {
                        lane: grant.lane,
                        reason: Some("its caller has gone".into()),
                    });
                }
            }
            FromAgent::Refuse { offer } => self.withdraw(offer, "no program listens there under vuswitch-guest"),
            FromAgent::Abandon { lane } => {
                self.table.by_lane.get(&lane).copied().into_iter().for_each(|id| self.reset(id))
            }
            FromAgent::Pages(runs) => agent.pages.extend(&runs, MOST_PINNED)?,
            FromAgent::Verbs { serial, owner, request } => {
                let pages = std::mem::take(&mut agent.pages);
                let engine = self.engine.as_mut().ok_or(BrokenStream)?;
                let outcome = engine.obey(owner, request, pages, &adapters(&self.directory, &self.member));
                match (request, outcome) {
                    (VerbsRequest::Connect { .. }, Ok(())) => self.counters.rdma_pairs.add(1),
                    (_, Err(VerbsRefusal::OverQuota)) => self.counters.refuse(VsockRefusal::Quota),
                    _ => {}
                }
                self.tell_agent(&ToAgent::Verbs { serial, outcome });
            }
        }
        Ok(())
    }

    fn check_grant(&mut self, grant: &LaneGrant) -> Result<Lane, BrokenStream> {
        if !self.options.has_lanes || self.table.by_lane.contains_key(&grant.lane) {
            return Err(BrokenStream);
        }
        // The agent has bound that port, so the guest's kernel has forgotten any other connection from it.
        if let Some(stale) = self.table.by_address.remove(&VsockAddress::to_host(grant.vsock_port, LANE_PORT)) {
            self.reset(stale);
        }
        Lane::new(&grant.pages, LanePositions { number: grant.lane, ..LanePositions::default() }).ok_or(BrokenStream)
    }

    fn index_lane(&mut self, id: u64, number: u64, address: VsockAddress) {
        self.table.by_lane.insert(number, id);
        self.table.by_address.insert(address, id);
    }

    fn open_lane(
        &mut self,
        lane: Lane,
        vsock_port: u32,
        protocol: LaneProtocol,
        source_port: u16,
        to: SocketAddrV4,
    ) -> Result<(), &'static str> {
        const OVER_QUOTA: &str = "the guest or its sibling is at its quota of connections";
        let permit = self.member.permit(CallOrigin::Guest).ok_or(OVER_QUOTA)?;
        let address = VsockAddress::to_host(vsock_port, LANE_PORT);
        let number = lane.positions.number;
        let mut guest = GuestEnd::boxed(&self.member.access, address, GuestPhase::Asking, self.member.window());
        guest.lane = Some(lane);
        let is_udp = protocol == LaneProtocol::Udp;
        let id = match self.directory.sibling(&self.member.access, (*to.ip()).into()) {
            Ok(_) if is_udp => return Err("UDP between guests stays on the NIC"),
            Ok(sibling) if sibling.takes_lanes.load(SeqCst) => {
                let permits = vec![permit, sibling.permit(CallOrigin::Sibling).ok_or(OVER_QUOTA)?];
                let theirs =
                    GuestEnd::boxed(&sibling.access, VsockAddress::default(), GuestPhase::Offered, sibling.window());
                let id = self.add_call(StreamKind::Bytes, guest, EndKind::Guest(theirs), Readiness::Undecided, permits);
                let connection = self.table.entries[&id].connection.clone();
                let lane = Some((SocketAddrV4::new(self.options.cid.into(), source_port), to.port()));
                if !sibling.call(IncomingCall { connection: connection.clone(), lane }) {
                    lock(&connection).ends[CALLED].refuse("the guest there is paused");
                }
                id
            }
            Ok(_) => return Err("the guest there has no lanes, or runs no agent"),
            Err(true) => return Err("the guest there is off, or isolated from this one"),
            Err(false) => {
                let gateway =
                    self.gateway.as_ref().ok_or("no vsock port has that address, and no gateway serves lanes")?;
                if !gateway.unsent.is_empty() {
                    return Err("the gateway is busy");
                }
                let kind = if is_udp { StreamKind::Datagrams } else { StreamKind::Bytes };
                let id = self.add_call(kind, guest, EndKind::Asking, Readiness::Undecided, vec![permit]);
                self.ask_gateway(id, LaneRequest::Open { id, is_udp, source_port, to });
                id
            }
        };
        self.index_lane(id, number, address);
        Ok(())
    }

    /// Asks the agent whether a listener takes a call. `false`: it cannot be asked.
    pub(crate) fn offer(&mut self, id: u64, from: SocketAddrV4, port: u16) -> bool {
        let can_ask = self.member.takes_lanes.load(SeqCst) && self.agent_has_room();
        let Some(agent) = self.agent.as_mut().filter(|agent| can_ask && agent.offers.len() < MOST_OFFERS) else {
            return false;
        };
        agent.offers.push_back((Tick::now() + OFFER_PATIENCE, id));
        self.tell_agent(&ToAgent::Incoming { offer: id, from, port });
        true
    }

    fn accept_lane(&mut self, id: u64, lane: Lane, vsock_port: u32) -> Option<()> {
        let (connection, side) = self.table.get(id)?;
        let mut connection = lock(&connection);
        let [ours, caller] = connection.seen_from(side);
        let guest = ours.guest().filter(|guest| guest.vsock.phase == GuestPhase::Offered)?;
        guest.vsock.address = VsockAddress::to_host(vsock_port, LANE_PORT);
        guest.vsock.phase = GuestPhase::Expected;
        self.index_lane(id, lane.positions.number, guest.vsock.address);
        self.counters.lanes.add(1);
        self.tell_agent(&ToAgent::Admitted { lane: lane.positions.number, is_sibling: caller.guest().is_some() });
        guest.lane = Some(lane);
        ours.state.readiness = Readiness::Admitted;
        caller.wake(id);
        Some(())
    }

    /// Ends a call, if it is still only offered.
    fn withdraw(&mut self, id: u64, reason: &str) {
        let Some((connection, side)) = self.table.get(id) else { return };
        let mut connection = lock(&connection);
        if connection.ends[side].guest().is_some_and(|guest| guest.vsock.phase == GuestPhase::Offered) {
            connection.ends[side].refuse(reason);
            drop(connection);
            self.reset(id);
        }
    }

    /// Gives up the offers that are too old, and passes completion events on.
    pub(crate) fn tend_agent(&mut self, now: Tick) {
        while let Some((_, id)) = self.agent.as_mut().and_then(|agent| agent.offers.pop_front_if(|it| it.0 <= now)) {
            self.withdraw(id, "the agent there does not answer");
        }
        while self.agent_has_room()
            && let Some((owner, queue)) = self.engine.as_mut().and_then(|engine| engine.next_event())
        {
            self.tell_agent(&ToAgent::Completion { owner, queue });
        }
    }
}
