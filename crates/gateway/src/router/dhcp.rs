//! The DHCP server.

use std::collections::{BTreeMap, HashMap};
use std::net::{Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use smoltcp::wire::{DhcpMessageType, DhcpOption, DhcpPacket, DhcpRepr, EthernetAddress};
use vuswitch_core::{MacAddr, Tick};

use super::context::RouterContext;
use super::guest::GuestAccount;
use super::neighbours;
use crate::lease::{LEASE_SECONDS, Lease, TRANSIENT_CLASS, VENDOR_CLASS, is_host_name};
use crate::refusal::Refusal;
use crate::subnets::GatewayRole;

pub const SERVER_PORT: u16 = 67;
const CLIENT_PORT: u16 = 68;
const HOST_NAME: u8 = 12;
const DOMAIN_NAME: u8 = 15;
/// Some clients refuse a message that is shorter than BOOTP's.
const SHORTEST_MESSAGE: usize = 300;

const PROBES: u8 = 2;
const PROBE_TIME: Duration = Duration::from_millis(100);
const OFFER_TIME: Duration = Duration::from_secs(30);
/// How long an address that was found in use is left alone.
const IN_USE_TIME: Duration = Duration::from_secs(600);
/// The most leases and offers of a guest's port, and the most addresses that it can keep from being offered.
const LEASES_OF_A_PORT: usize = 64;
const OBJECTIONS_OF_A_PORT: usize = 16;

#[derive(Clone)]
struct ClientMessage {
    kind: DhcpMessageType,
    transaction: u32,
    mac: MacAddr,
    /// The address that the client can be reached at.
    present: Option<Ipv4Addr>,
    wanted: Option<Ipv4Addr>,
    server: Option<Ipv4Addr>,
    is_broadcast: bool,
    is_transient: bool,
    name: Option<String>,
}

struct AddressOffer {
    guest: Rc<GuestAccount>,
    address: Ipv4Addr,
    /// The latest of its client.
    message: ClientMessage,
    state: OfferState,
    until: Tick,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum OfferState {
    /// With how many probes are left.
    Probing(u8),
    Offered,
    /// With the lease's serial.
    Storing(u64),
}

#[derive(Default)]
pub struct DhcpServer {
    offers: BTreeMap<MacAddr, AddressOffer>,
    offered: HashMap<Ipv4Addr, MacAddr>,
    /// Each with the port that has said so, and until when that holds.
    in_use: HashMap<Ipv4Addr, (Rc<str>, Tick)>,
    next_timer: Tick,
}

impl ClientMessage {
    fn parse(payload: &[u8]) -> Option<Self> {
        let packet = DhcpPacket::new_checked(payload).ok()?;
        let message = DhcpRepr::parse(&packet).ok().filter(|it| it.relay_agent_ip.is_unspecified())?;
        let name = packet.options().find(|option| option.kind == HOST_NAME);
        let name = name.and_then(|option| str::from_utf8(option.data).ok()).map(|name| name.trim_end_matches('\0'));
        let present = Some(message.client_ip).filter(|address| !address.is_unspecified());
        Some(Self {
            kind: message.message_type,
            transaction: message.transaction_id,
            mac: MacAddr(message.client_hardware_address.0),
            present,
            wanted: message.requested_ip.or(present),
            server: message.server_identifier,
            is_broadcast: message.broadcast,
            is_transient: packet.options().any(|option| (option.kind, option.data) == (VENDOR_CLASS, TRANSIENT_CLASS)),
            name: name.filter(|name| is_host_name(name)).map(str::to_owned),
        })
    }

    fn answer(&self, kind: DhcpMessageType, address: Option<Ipv4Addr>, cx: &mut RouterContext) {
        let subnets = cx.settings.subnets;
        let router = subnets.address4(GatewayRole::Router);
        let is_nak = kind == DhcpMessageType::Nak;
        let domain = [DhcpOption { kind: DOMAIN_NAME, data: b"internal" }];
        let message = DhcpRepr {
            message_type: kind,
            transaction_id: self.transaction,
            secs: 0,
            client_hardware_address: EthernetAddress(self.mac.0),
            client_ip: self.present.filter(|_| kind == DhcpMessageType::Ack).unwrap_or(Ipv4Addr::UNSPECIFIED),
            your_ip: address.unwrap_or(Ipv4Addr::UNSPECIFIED),
            server_ip: Ipv4Addr::UNSPECIFIED,
            router: Some(router).filter(|_| !is_nak),
            subnet_mask: Some(subnets.v4.netmask()).filter(|_| !is_nak),
            relay_agent_ip: Ipv4Addr::UNSPECIFIED,
            broadcast: self.is_broadcast,
            requested_ip: None,
            client_identifier: None,
            server_identifier: Some(router),
            parameter_request_list: None,
            dns_servers: (!is_nak).then(|| [subnets.address4(GatewayRole::NameServer)].into_iter().collect()),
            max_size: None,
            lease_duration: address.map(|_| LEASE_SECONDS),
            renew_duration: None,
            rebind_duration: None,
            additional_options: if is_nak { &[] } else { &domain },
        };
        let mut bytes = vec![0; message.buffer_len().max(SHORTEST_MESSAGE)];
        message.emit(&mut DhcpPacket::new_unchecked(&mut bytes[..])).expect("the buffer has the message's length");
        let to = self.present.filter(|_| !is_nak).unwrap_or(Ipv4Addr::BROADCAST);
        // Even a broadcast goes to the client's MAC address alone, so that nobody else sees it.
        cx.output.udp(self.mac, SocketAddr::from((router, SERVER_PORT)), SocketAddr::from((to, CLIENT_PORT)), &bytes);
    }
}

impl DhcpServer {
    pub fn is_idle(&self) -> bool {
        self.offers.is_empty()
    }

    pub fn take(&mut self, guest: &Rc<GuestAccount>, mac: MacAddr, payload: &[u8], cx: &mut RouterContext) {
        let Some(message) = ClientMessage::parse(payload).filter(|message| message.mac == mac) else { return };
        if !guest.lease_changes.spend(cx.now) {
            return;
        }
        if message.server.is_some_and(|server| server != cx.settings.subnets.address4(GatewayRole::Router)) {
            return drop(self.withdraw(mac));
        }
        match message.kind {
            DhcpMessageType::Discover | DhcpMessageType::Request => self.ask(guest, message, cx),
            DhcpMessageType::Inform if message.present.is_some() => message.answer(DhcpMessageType::Ack, None, cx),
            DhcpMessageType::Release | DhcpMessageType::Decline => {
                self.withdraw(mac);
                let Some(lease) = cx.leases.of(mac).filter(|lease| Some(lease.address) == message.wanted) else {
                    return;
                };
                let lease = Lease { expires: lease.expires.min(cx.unix_time), ..lease.clone() };
                if message.kind == DhcpMessageType::Decline {
                    self.object(lease.address, guest, cx);
                }
                cx.store(lease);
            }
            _ => {}
        }
    }

    fn ask(&mut self, guest: &Rc<GuestAccount>, message: ClientMessage, cx: &mut RouterContext) {
        let mac = message.mac;
        let is_request = message.kind == DhcpMessageType::Request;
        let suits = |address| !is_request || message.wanted == Some(address);
        if let Some(offer) =
            self.withdraw(mac).filter(|it| suits(it.address) && self.is_free(it.address, guest, mac, cx))
        {
            let offer = AddressOffer { message, guest: guest.clone(), ..offer };
            return if offer.state == OfferState::Offered { self.grant(offer, cx) } else { self.insert(offer) };
        }
        let Some(address) = self.choose(guest, &message, cx).filter(|&address| suits(address)) else {
            return match is_request {
                true => message.answer(DhcpMessageType::Nak, None, cx),
                false => cx.journal.count_refusal(Some(guest), Refusal::NoFreeAddress, mac.to_string()),
            };
        };
        let is_its_own = cx.active_lease_at(address).is_some_and(|lease| lease.mac == mac.0);
        let offer =
            AddressOffer { guest: guest.clone(), address, message, state: OfferState::Probing(PROBES), until: cx.now };
        if is_its_own { self.grant(offer, cx) } else { self.insert(offer) }
    }

    /// Answers for an address that nobody else uses.
    fn grant(&mut self, mut offer: AddressOffer, cx: &mut RouterContext) {
        let AddressOffer { address, message, guest, .. } = &offer;
        if message.kind == DhcpMessageType::Discover {
            message.answer(DhcpMessageType::Offer, Some(*address), cx);
            offer.state = OfferState::Offered;
        } else {
            let seen = cx.neighbours.addresses_of(guest).into_iter().rev();
            let own = seen.filter(|&it| {
                cx.settings.subnets.contains(it) && cx.neighbours.get(it).is_some_and(|it| it.mac == message.mac)
            });
            let mut addresses6: Vec<_> =
                own.filter_map(|it| if let std::net::IpAddr::V6(it) = it { Some(it) } else { None }).collect();
            addresses6.truncate(crate::lease::MOST_ADDRESSES6);
            if let Some(former) = cx.leases.of(message.mac).filter(|_| addresses6.is_empty()) {
                addresses6.clone_from(&former.addresses6);
            }
            offer.state = OfferState::Storing(cx.store(Lease {
                address: *address,
                mac: message.mac.0,
                port: guest.port.to_string(),
                name: message.name.clone(),
                addresses6,
                expires: cx.unix_time + u64::from(LEASE_SECONDS),
                is_transient: message.is_transient,
            }));
        }
        offer.until = cx.now + OFFER_TIME;
        self.insert(offer);
    }

    /// Acknowledges the leases that the switch has stored.
    pub fn stored(&mut self, serial: u64, cx: &mut RouterContext) {
        for offer in self.withdraw_all(|offer| matches!(offer.state, OfferState::Storing(own) if own <= serial)) {
            if offer.message.kind == DhcpMessageType::Request {
                offer.message.answer(DhcpMessageType::Ack, Some(offer.address), cx);
                neighbours::advertise_router(&mut cx.output, offer.message.mac);
            } else {
                self.grant(offer, cx);
            }
        }
    }

    /// Notes that a machine uses an address. Whoever was to get that gets another.
    pub fn seen(&mut self, address: Ipv4Addr, mac: MacAddr, guest: &GuestAccount, cx: &mut RouterContext) {
        let Some(&client) = self.offered.get(&address).filter(|&&client| client != mac) else { return };
        let is_leased = cx.active_lease_at(address).is_some_and(|lease| lease.mac == client.0);
        if !is_leased
            && self.object(address, guest, cx)
            && let Some(offer) = self.withdraw(client).filter(|offer| offer.state != OfferState::Offered)
        {
            self.ask(&offer.guest, offer.message, cx);
        }
    }

    /// Says whether the objection counts. A guest that answered every probe would else keep all others from a lease.
    fn object(&mut self, address: Ipv4Addr, guest: &GuestAccount, cx: &RouterContext) -> bool {
        self.in_use.retain(|_, &mut (_, until)| cx.now < until);
        let own = self.in_use.values().filter(|(port, _)| *port == guest.port).count();
        let is_anothers = cx.fixed_ports.get(&address).is_some_and(|port| **port != *guest.port);
        let counts = !is_anothers && (guest.is_uplink || own < OBJECTIONS_OF_A_PORT);
        if counts {
            self.in_use.insert(address, (guest.port.clone(), cx.now + IN_USE_TIME));
        }
        counts
    }

    /// Sends the probes and answers that are due, and says when the next are.
    pub fn run_timers(&mut self, cx: &mut RouterContext) -> Tick {
        if self.next_timer <= cx.now {
            let now = cx.now;
            for offer in self.withdraw_all(|offer| offer.until <= now) {
                match offer.state {
                    OfferState::Probing(0) => self.grant(offer, cx),
                    OfferState::Probing(left) => {
                        neighbours::probe(&mut cx.output, offer.address);
                        self.insert(AddressOffer {
                            state: OfferState::Probing(left - 1),
                            until: now + PROBE_TIME,
                            ..offer
                        });
                    }
                    _ => {}
                }
            }
            self.next_timer = self.offers.values().map(|offer| offer.until).min().unwrap_or(Tick::NEVER);
        }
        self.next_timer
    }

    pub fn retain(&mut self, keeps: impl Fn(&GuestAccount) -> bool) {
        self.withdraw_all(|offer| !keeps(&offer.guest));
    }

    fn insert(&mut self, offer: AddressOffer) {
        self.next_timer = self.next_timer.min(offer.until);
        self.offered.insert(offer.address, offer.message.mac);
        self.offers.insert(offer.message.mac, offer);
    }

    fn withdraw(&mut self, mac: MacAddr) -> Option<AddressOffer> {
        self.offers.remove(&mac).inspect(|offer| _ = self.offered.remove(&offer.address))
    }

    fn withdraw_all(&mut self, is_chosen: impl Fn(&AddressOffer) -> bool) -> Vec<AddressOffer> {
        let chosen: Vec<_> =
            self.offers.values().filter(|offer| is_chosen(offer)).map(|offer| offer.message.mac).collect();
        chosen.into_iter().filter_map(|mac| self.withdraw(mac)).collect()
    }

    /// Whether nothing that is known keeps this client from the address. A port's own leases do not.
    fn is_free(&self, address: Ipv4Addr, guest: &GuestAccount, mac: MacAddr, cx: &RouterContext) -> bool {
        let is_promised =
            self.offered.contains_key(&address) || self.in_use.get(&address).is_some_and(|it| cx.now < it.1);
        let is_anothers = |lease: &Lease| lease.mac != mac.0 && (*lease.port != *guest.port || guest.is_uplink);
        let may_have = match cx.fixed_ports.get(&address) {
            Some(port) => **port == *guest.port,
            None => cx.settings.subnets.pool().contains(&address),
        };
        may_have && !is_promised && !cx.active_lease_at(address).is_some_and(is_anothers)
    }

    fn choose(&self, guest: &GuestAccount, message: &ClientMessage, cx: &RouterContext) -> Option<Ipv4Addr> {
        let is_free = |address: &Ipv4Addr| self.is_free(*address, guest, message.mac, cx);
        let is_unleased = |address: &Ipv4Addr| cx.active_lease_at(*address).is_none();
        let own = cx.leases.of(message.mac);
        let active = own.filter(|lease| lease.is_active(cx.unix_time)).map(|lease| lease.address).filter(is_free);
        // A second machine behind the port does not take the fixed address from the first when it renews.
        let fixed = cx.settings.fixed_leases.get(&*guest.port).copied().filter(is_free);
        let is_neighbours = |address: &Ipv4Addr| cx.active_lease_at(*address).is_some_and(|it| *it.port == *guest.port);
        if let Some(address) = fixed.filter(|fixed| active.is_none() || !is_neighbours(fixed)).or(active) {
            return Some(address);
        }

        let (mut held, others): (Vec<_>, Vec<_>) = cx
            .leases
            .iter()
            .filter(|lease| lease.is_active(cx.unix_time))
            .partition(|lease| *lease.port == *guest.port);
        let pool = cx.settings.subnets.pool();
        let size = pool.clone().count();
        let count = held.len() + self.offers.values().filter(|offer| offer.guest.port == guest.port).count();
        let taken = held.len() + others.len() + self.offers.len();
        // The last quarter of the pool is for ports that have no lease yet.
        if guest.is_uplink || count == 0 || count < LEASES_OF_A_PORT && taken < size * 3 / 4 {
            let remembered = own.map(|lease| lease.address);
            let known = match message.kind {
                DhcpMessageType::Request => [message.wanted, None],
                _ => [remembered, message.wanted],
            }
            .into_iter()
            .flatten();
            let never_used = || pool.clone().find(|address| cx.leases.at(*address).is_none() && is_free(address));
            let expired = || cx.leases.iter().filter(|lease| is_unleased(&lease.address) && is_free(&lease.address));
            let longest_expired = || expired().min_by_key(|lease| lease.expires).map(|lease| lease.address);
            // The first addresses are left to lasting guests, since forwards lead there.
            let last = pool.clone().rev().take_while(|_| message.is_transient);
            let found = known
                .chain(last)
                .find(|it| is_unleased(it) && is_free(it))
                .or_else(never_used)
                .or_else(longest_expired);
            if found.is_some() {
                return found;
            }
        }
        // A port that gets one guest after another uses its own leases again.
        held.sort_by_key(|lease| lease.expires);
        held.iter().map(|lease| lease.address).find(is_free)
    }
}
