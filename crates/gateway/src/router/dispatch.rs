//! A router as its process drives it.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::Ipv4Addr;
use std::rc::Rc;
use std::time::Duration;

use smoltcp::wire::EthernetFrame;
use vuswitch_core::{MacAddr, Tick};
use vuswitch_keys::KeyError;

use super::context::RouterContext;
use super::dhcp::DhcpServer;
use super::flows::GuestFlows;
use super::forwards::OpenForwards;
use super::guest::{GuestAccount, SocketPool};
use super::host::{ForwardSocket, HostIo, LaneChannel, Moment, Token};
use super::ingress::Arrival;
use super::lanes::LanePorts;
use super::neighbours;
use super::output::FrameOutput;
use super::tcp::stack::TcpStack;
use crate::forward::PortForward;
use crate::lease::Lease;
use crate::protocol::{FromGateway, RouterSetup, ToGateway};
use crate::settings::GatewaySettings;

const TURNS_OF_A_STEP: usize = 16;
const ADVERTISEMENT_INTERVAL: Duration = Duration::from_secs(600);
/// A guest's MTU is this or less, unless somebody has raised it.
const USUAL_MTU: u16 = 1500;

/// What a router needs after a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouterState {
    Busy,
    /// It has more to send, once there is room.
    Blocked,
    /// It has nothing to do until then, unless something arrives.
    Idle(Tick),
    Ended,
}

pub struct Router {
    cx: RouterContext,
    flows: GuestFlows,
    forwards: OpenForwards,
    lanes: LanePorts,
    dhcp: DhcpServer,
    sockets: Rc<SocketPool>,
    next_advertisement: Tick,
    is_retiring: bool,
    is_stopping: bool,
}

fn mtu_of(setup: &RouterSetup) -> usize {
    setup.mtu.unwrap_or(USUAL_MTU).clamp(576, USUAL_MTU).into()
}

impl Router {
    /// `descriptors` is how many sockets the host lets it have.
    pub fn new(
        host: Box<dyn HostIo>,
        setup: RouterSetup,
        leases: Vec<Lease>,
        descriptors: usize,
        now: Moment,
    ) -> Result<Self, KeyError> {
        let settings = GatewaySettings::of(&setup.keys)?;
        let mut output = FrameOutput::new(host, settings.subnets, mtu_of(&setup));
        let cx = RouterContext {
            now: now.tick,
            unix_time: now.unix_time,
            stack: TcpStack::new(&mut output, now.tick),
            output,
            settings,
            fixed_ports: Default::default(),
            setup: RouterSetup::default(),
            journal: Default::default(),
            resolver: Default::default(),
            guests: HashMap::new(),
            neighbours: Default::default(),
            leases: leases.into_iter().collect(),
            last_lease_serial: 0,
            last_token: 0,
            surveyed: None,
            buffer: Vec::new(),
        };
        let mut router = Self {
            cx,
            flows: GuestFlows::default(),
            forwards: OpenForwards::default(),
            lanes: LanePorts::default(),
            dhcp: DhcpServer::default(),
            sockets: Rc::new(SocketPool::new(descriptors)),
            next_advertisement: now.tick + Duration::from_secs(1),
            is_retiring: false,
            is_stopping: false,
        };
        router.configure(setup)?;
        Ok(router)
    }

    pub fn set_time(&mut self, now: Moment) {
        self.cx.now = now.tick;
        self.cx.unix_time = now.unix_time;
    }

    /// Carries out any message but `Start`, `Listen` and `Lanes`.
    pub fn obey(&mut self, message: ToGateway) -> Result<(), KeyError> {
        match message {
            ToGateway::Configure { serial, setup } => {
                self.configure(setup)?;
                self.cx.output.host.tell(FromGateway::Configured { serial });
            }
            ToGateway::Resolver(files) => {
                for token in self.cx.resolver.update(files, self.cx.now) {
                    self.flows.schedule(token);
                }
            }
            ToGateway::Stored { serial } => self.dhcp.stored(serial, &mut self.cx),
            ToGateway::Forget { ports } => {
                let ports: HashSet<_> = ports.iter().map(String::as_str).collect();
                self.retain_guests(|guest| !ports.contains(&*guest.port));
                self.cx.leases.expire_at(|port| ports.contains(port), self.cx.unix_time);
            }
            ToGateway::Retire => self.is_retiring = true,
            ToGateway::Stop => {
                self.flows.retain(|entry| {
                    entry.flow.abort(&mut self.cx);
                    false
                });
                self.lanes.remove_all(&mut self.cx);
                self.is_stopping = true;
            }
            ToGateway::Start { .. } | ToGateway::Listen { .. } | ToGateway::Lanes { .. } => {}
        }
        Ok(())
    }

    fn configure(&mut self, setup: RouterSetup) -> Result<(), KeyError> {
        let cx = &mut self.cx;
        cx.settings = GatewaySettings::of(&setup.keys)?;
        cx.fixed_ports = cx.settings.fixed_leases.iter().map(|(port, &address)| (address, port.clone())).collect();
        for (port, &address) in &setup.guarded_addresses {
            let is_open = !cx.settings.fixed_leases.contains_key(port) && !cx.fixed_ports.contains_key(&address);
            if is_open && cx.settings.subnets.is_for_a_guest(address.into()) {
                cx.settings.fixed_leases.insert(port.clone(), address);
                cx.fixed_ports.insert(address, port.clone());
            }
        }
        cx.journal.has_flow_log = cx.settings.flow_log.is_some();
        cx.output.mtu = mtu_of(&setup);
        cx.setup = setup;
        self.forwards.retain(&cx.settings.forwards.iter().cloned().collect(), &mut self.flows, cx);
        self.flows.retain(|entry| entry.flow.review(cx));
        self.lanes.review(cx);
        if !cx.settings.serves_uplinks {
            self.retain_guests(|guest| !guest.is_uplink);
        }
        Ok(())
    }

    fn retain_guests(&mut self, keeps: impl Fn(&GuestAccount) -> bool) {
        let cx = &mut self.cx;
        cx.guests.retain(|_, guest| keeps(guest));
        cx.neighbours.retain(&keeps);
        self.dhcp.retain(&keeps);
        self.flows.retain(|entry| {
            // A guest that has migrated has its connections at its new port.
            let has_moved = || cx.neighbours.get(entry.key.guest.ip()).is_some_and(|known| known.mac == entry.key.mac);
            (!keeps(&entry.guest) && !has_moved()).then(|| entry.flow.abort(cx)).is_none()
        });
    }

    /// Opens a forward, unless it is open. `watch` gives its socket, which wakes that token.
    pub fn listen<E>(
        &mut self,
        forward: PortForward,
        watch: impl FnOnce(Token) -> Result<ForwardSocket, E>,
    ) -> Result<(), E> {
        if !self.forwards.has(&forward) {
            let token = self.cx.new_token();
            self.forwards.insert(token, forward, watch(token)?);
        }
        Ok(())
    }

    /// Serves the lanes of a vsock port, until its channel hangs up. `watch` gives that, which wakes that token.
    pub fn serve_lanes<E>(
        &mut self,
        port: &str,
        address: Ipv4Addr,
        watch: impl FnOnce(Token) -> Result<Box<dyn LaneChannel>, E>,
    ) -> Result<(), E> {
        let token = self.cx.new_token();
        let account = Rc::new(GuestAccount::new(port, false, self.sockets.clone()));
        self.lanes.insert(token, watch(token)?, account, address);
        Ok(())
    }

    /// Takes a frame from a port of the switch. `is_offloaded`: its checksum was left to the device.
    pub fn receive(&mut self, frame: &[u8], port: &str, is_uplink: bool, is_offloaded: bool) {
        let Ok(frame) = EthernetFrame::new_checked(frame) else { return };
        let guest =
            self.cx.guests.get(port).filter(|guest| guest.is_uplink == is_uplink).cloned().unwrap_or_else(|| {
                let guest = Rc::new(GuestAccount::new(port, is_uplink, self.sockets.clone()));
                self.cx.guests.insert(guest.port.clone(), guest.clone());
                guest
            });
        let Self { flows, dhcp, cx, .. } = self;
        Arrival { guest: &guest, mac: MacAddr(frame.src_addr().0), is_offloaded, flows, dhcp, cx }.frame(&frame);
    }

    /// A socket of that token may be ready.
    pub fn wake(&mut self, token: Token) {
        self.flows.wake(token);
        self.forwards.wake(token);
        self.lanes.wake(token);
    }

    /// Does a bounded amount of work.
    pub fn step(&mut self) -> RouterState {
        let cx = &mut self.cx;
        self.flows.run_timers(cx.now);
        let lanes_due = if self.lanes.run(cx) { cx.now } else { Tick::NEVER };
        let forwards_due = self.forwards.run(&mut self.flows, &mut self.lanes, cx);
        let mut next = self.dhcp.run_timers(cx).min(forwards_due).min(lanes_due);
        for _ in 0..TURNS_OF_A_STEP {
            if !self.flows.has_ready_flows() || !cx.output.host.has_room() {
                break;
            }
            self.flows.turn(cx);
        }
        next = next.min(self.flows.next_timer()).min(self.advertise());
        if self.is_retiring {
            let needed_until = self.needed_until();
            self.is_stopping |= needed_until <= self.cx.now;
            next = next.min(needed_until);
        }
        let cx = &mut self.cx;
        next = next
            .min(cx.journal.report(&mut *cx.output.host, if self.is_stopping { Tick(u64::MAX / 2) } else { cx.now }));
        match self.flows.has_ready_flows() || next <= cx.now {
            _ if self.is_stopping => RouterState::Ended,
            true if cx.output.host.has_room() => RouterState::Busy,
            true => RouterState::Blocked,
            false => RouterState::Idle(next),
        }
    }

    /// Until when another process would lack something that this one has.
    fn needed_until(&self) -> Tick {
        if !self.flows.is_empty() || self.lanes.has_connections() || !self.dhcp.is_idle() {
            return Tick::NEVER;
        }
        let guests = self.cx.guests.values().filter(|_| self.cx.settings.allow_to.has_names());
        guests.map(|guest| guest.names.borrow().last_expiry).max().unwrap_or_default()
    }

    /// Keeps the guests' IPv6 routes from expiring, and says when that is next due.
    fn advertise(&mut self) -> Tick {
        let cx = &mut self.cx;
        if self.next_advertisement <= cx.now {
            self.next_advertisement = cx.now + ADVERTISEMENT_INTERVAL;
            let leased = cx.leases.iter().filter(|lease| lease.is_active(cx.unix_time)).map(|lease| MacAddr(lease.mac));
            let seen = cx.neighbours.iter().filter(|(address, _)| address.is_ipv6()).map(|(_, known)| known.mac);
            for mac in leased.chain(seen).collect::<BTreeSet<_>>() {
                neighbours::advertise_router(&mut cx.output, mac);
            }
        }
        self.next_advertisement
    }
}
