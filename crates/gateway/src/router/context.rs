//! What all of a router's flows and services share.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use smoltcp::wire::IpProtocol;
use vuswitch_core::{MacAddr, Tick};
use vuswitch_keys::rules::Service;

use super::destination::{Destination, Locality, is_never_reached};
use super::dns::resolver::HostResolver;
use super::guest::GuestAccount;
use super::host::Token;
use super::journal::{FlowSummary, Journal};
use super::names::Resolved;
use super::neighbours::{self, FRESH, NeighbourTable};
use super::output::FrameOutput;
use super::tcp::stack::TcpStack;
use crate::lease::{Lease, LeaseTable};
use crate::protocol::{FlowOutcome, FromGateway, RouterSetup};
use crate::refusal::Refusal;
use crate::settings::GatewaySettings;
use crate::subnets::GatewayRole;

const SURVEYED_ADDRESSES: usize = 1024;
const SURVEY_TIME: Duration = Duration::from_millis(500);
const SURVEY_INTERVAL: Duration = Duration::from_secs(10);

/// With the MAC address in it, a guest gains nothing by sending from another's IP address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GuestFlowKey {
    pub mac: MacAddr,
    pub protocol: u8,
    pub guest: SocketAddr,
    /// As the guest sees it. `None` for a socket that has any number of peers.
    pub remote: Option<SocketAddr>,
}

impl GuestFlowKey {
    pub fn new(mac: MacAddr, protocol: IpProtocol, guest: SocketAddr, remote: Option<SocketAddr>) -> Self {
        Self { mac, protocol: protocol.into(), guest, remote }
    }
}

/// What a flow needs after its turn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NextTurn {
    Soon,
    /// Or when something arrives for it.
    At(Tick),
    Never,
}

/// Why a connection is not opened.
#[derive(Clone, Copy)]
pub enum Denial {
    Refused(Refusal),
    /// Nothing listens there.
    Closed,
    Unreachable,
}

impl From<Refusal> for Denial {
    fn from(reason: Refusal) -> Self {
        Self::Refused(reason)
    }
}

impl From<std::io::Error> for Denial {
    fn from(error: std::io::Error) -> Self {
        match error.raw_os_error() {
            Some(libc::ECONNREFUSED) => Self::Closed,
            Some(libc::EMFILE | libc::ENFILE) => Refusal::ConnectionQuota.into(),
            Some(libc::ENOMEM | libc::ENOBUFS) => Refusal::MemoryQuota.into(),
            _ => Self::Unreachable,
        }
    }
}

pub struct RouterContext {
    pub now: Tick,
    /// In seconds since 1970.
    pub unix_time: u64,
    pub settings: GatewaySettings,
    /// The ports that have a fixed address, by that address.
    pub fixed_ports: BTreeMap<Ipv4Addr, String>,
    pub setup: RouterSetup,
    pub output: FrameOutput,
    pub stack: TcpStack,
    pub journal: Journal,
    pub resolver: HostResolver,
    pub guests: HashMap<Rc<str>, Rc<GuestAccount>>,
    pub neighbours: NeighbourTable,
    pub leases: LeaseTable,
    pub last_lease_serial: u64,
    pub last_token: u64,
    /// When it last asked for every address.
    pub surveyed: Option<Tick>,
    /// For one datagram from the host.
    pub buffer: Vec<u8>,
}

impl RouterContext {
    pub fn new_token(&mut self) -> Token {
        self.last_token += 1;
        Token(self.last_token)
    }

    /// Where the host must send what a guest sends to `flow.remote`, if the guest may. It names the flow too.
    pub fn admit(
        &mut self,
        guest: &GuestAccount,
        flow: &mut FlowSummary,
        service: Service,
    ) -> Result<Destination, Denial> {
        let asked = flow.remote.ip();
        let names = guest.names.borrow().of(&Resolved::Address(asked), self.now);
        let allowed_name = names.iter().find(|name| self.settings.allow_to.allows_named(name, service));
        flow.name = allowed_name.or(names.first()).cloned();
        let mut destination = Destination { address: asked, service, locality: Locality::Remote, names };
        match self.settings.subnets.role_of(asked) {
            Some(GatewayRole::NameServer) => return Err(Denial::Closed),
            Some(GatewayRole::Router) => {
                destination.address =
                    if asked.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
                destination.locality = Locality::Router;
            }
            None if is_never_reached(asked) => {}
            None => match self.output.host.is_own(asked) {
                Ok(true) => destination.locality = Locality::Host,
                Ok(false) => {}
                // A guest that may not go there does not learn whether the host could.
                Err(error) => return Err(self.judge(&destination).map_or_else(Denial::from, |()| error.into())),
            },
        }
        self.judge(&destination)?;
        Ok(destination)
    }

    pub fn judge(&self, destination: &Destination) -> Result<(), Refusal> {
        destination.judge(&self.settings, &self.setup)
    }

    pub fn log(&mut self, guest: &GuestAccount, flow: &FlowSummary, end: Result<FlowOutcome, Refusal>) {
        self.journal.log(&mut *self.output.host, guest, flow, end, self.now);
    }

    pub fn log_denial(&mut self, guest: &GuestAccount, flow: &FlowSummary, denial: Denial) {
        self.log(guest, flow, if let Denial::Refused(reason) = denial { Err(reason) } else { Ok(FlowOutcome::Failed) });
    }

    /// Call before sending to a guest that was last heard at that time, which is then updated.
    pub fn refresh(&mut self, guest: IpAddr, heard: &mut Tick) {
        if self.now - *heard > FRESH {
            *heard = self.now;
            neighbours::solicit(&mut self.output, guest);
        }
    }

    /// Asks for the addresses that it knows nothing of, which finds silent guests after a restart. Says whether answers
    /// may still come.
    pub fn survey(&mut self) -> bool {
        let since = self.surveyed.filter(|&since| self.now - since < SURVEY_INTERVAL).unwrap_or_else(|| {
            for address in self.settings.subnets.guest_range().take(SURVEYED_ADDRESSES) {
                if self.active_lease_at(address).is_none() && self.neighbours.get(address.into()).is_none() {
                    neighbours::solicit(&mut self.output, address.into());
                }
            }
            *self.surveyed.insert(self.now)
        });
        self.now - since < SURVEY_TIME
    }

    pub fn active_lease_at(&self, address: Ipv4Addr) -> Option<&Lease> {
        self.leases.at(address).filter(|lease| lease.is_active(self.unix_time))
    }

    /// Returns the serial by which the switch confirms it.
    pub fn store(&mut self, lease: Lease) -> u64 {
        self.last_lease_serial += 1;
        self.output.host.tell(FromGateway::Lease { serial: self.last_lease_serial, lease: lease.clone() });
        self.leases.insert(lease);
        self.last_lease_serial
    }

    /// The addresses of a port's guest: the one of IPv4 that is most likely its own, and then those of IPv6.
    pub fn addresses_of(&self, port: &str) -> Vec<IpAddr> {
        let leases = self.leases.iter().filter(|lease| lease.port == port && lease.is_active(self.unix_time));
        let lease = leases.max_by_key(|lease| lease.expires);
        let mut seen = self.guests.get(port).map(|guest| self.neighbours.addresses_of(guest)).unwrap_or_default();
        seen.retain(|&address| self.settings.subnets.contains(address));
        let fixed = self.settings.fixed_leases.get(port).copied();
        // A guest keeps its earlier lease until it asks again.
        let given = fixed.filter(|&fixed| self.active_lease_at(fixed).map_or(lease.is_none(), |it| it.port == port));
        let v4 =
            given.or(lease.map(|lease| lease.address)).map(IpAddr::V4).or(seen.iter().copied().find(IpAddr::is_ipv4));
        let v6: Vec<_> = match lease {
            Some(lease) => lease.addresses6.iter().rev().map(|&address| address.into()).collect(),
            None => seen.into_iter().filter(IpAddr::is_ipv6).take(4).collect(),
        };
        v4.into_iter().chain(v6).collect()
    }

    /// The port of the guest that has an address.
    pub fn port_at(&self, address: IpAddr) -> Option<&str> {
        let leased = match address {
            IpAddr::V4(v4) => self.active_lease_at(v4).map(|lease| &lease.port).or(self.fixed_ports.get(&v4)),
            IpAddr::V6(_) => None,
        };
        leased.map(String::as_str).or(self.neighbours.get(address).map(|known| &*known.guest.port))
    }
}
