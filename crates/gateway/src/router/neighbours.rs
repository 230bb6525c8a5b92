//! ARP, neighbour discovery and router advertisements.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::rc::Rc;
use std::time::Duration;

use smoltcp::wire::{ArpOperation, ArpPacket, ArpRepr, EthernetAddress, EthernetProtocol};
use vuswitch_core::offload::Offload;
use vuswitch_core::{MacAddr, Tick};

use super::guest::GuestAccount;
use super::output::FrameOutput;
use super::packet::IpEnvelope;
use crate::subnets::{GatewayRole, LINK_LOCAL_ROUTER};

pub const ROUTER_SOLICITATION: u8 = 133;
const ROUTER_ADVERTISEMENT: u8 = 134;
pub const NEIGHBOUR_SOLICITATION: u8 = 135;
pub const NEIGHBOUR_ADVERTISEMENT: u8 = 136;
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
/// The options that hold a sender's and a target's MAC address, each with its length.
const SOURCE_MAC: [u8; 2] = [1, 1];
const TARGET_MAC: [u8; 2] = [2, 1];

/// A guest that has been silent for longer is asked for, so that the switch knows its port.
pub const FRESH: Duration = Duration::from_secs(5);

pub struct KnownGuest {
    pub mac: MacAddr,
    pub guest: Rc<GuestAccount>,
    pub heard: Tick,
}

/// Who has last used each address of the link.
#[derive(Default)]
pub struct NeighbourTable(HashMap<IpAddr, KnownGuest>);

impl NeighbourTable {
    pub fn get(&self, address: IpAddr) -> Option<&KnownGuest> {
        self.0.get(&address)
    }

    pub fn iter(&self) -> impl Iterator<Item = (IpAddr, &KnownGuest)> {
        self.0.iter().map(|(&address, known)| (address, known))
    }

    /// The addresses of a guest, from the newest on.
    pub fn addresses_of(&self, guest: &Rc<GuestAccount>) -> Vec<IpAddr> {
        let is_still_its = |address: &IpAddr| self.get(*address).is_some_and(|known| Rc::ptr_eq(&known.guest, guest));
        guest.addresses.borrow().iter().rev().copied().filter(is_still_its).collect()
    }

    /// Says whether that is news. A guest with too many addresses loses its own oldest.
    pub fn learn(&mut self, address: IpAddr, mac: MacAddr, guest: &Rc<GuestAccount>, now: Tick) -> bool {
        if let Some(known) = self.0.get_mut(&address).filter(|it| it.mac == mac && Rc::ptr_eq(&it.guest, guest)) {
            known.heard = now;
            return false;
        }
        self.0.insert(address, KnownGuest { mac, guest: guest.clone(), heard: now });
        let mut own = guest.addresses.borrow_mut();
        own.retain(|&other| other != address);
        own.push_back(address);
        if own.len() > if guest.is_uplink { 4096 } else { 256 }
            && let Some(oldest) = own.pop_front()
            && self.get(oldest).is_some_and(|known| Rc::ptr_eq(&known.guest, guest))
        {
            self.0.remove(&oldest);
        }
        true
    }

    pub fn retain(&mut self, keeps: impl Fn(&GuestAccount) -> bool) {
        self.0.retain(|_, known| keeps(&known.guest));
    }
}

fn arp(output: &mut FrameOutput, operation: ArpOperation, source: Ipv4Addr, to: MacAddr, target: Ipv4Addr) {
    let from = if source.is_unspecified() { output.probe_mac } else { output.subnets.mac_for(source.into()) };
    let message = ArpRepr::EthernetIpv4 {
        operation,
        source_hardware_addr: EthernetAddress(from.0),
        source_protocol_addr: source,
        target_hardware_addr: EthernetAddress(if operation == ArpOperation::Reply { to.0 } else { [0; 6] }),
        target_protocol_addr: target,
    };
    let mut bytes = vec![0; message.buffer_len()];
    message.emit(&mut ArpPacket::new_unchecked(&mut bytes));
    output.frame(to, from, EthernetProtocol::Arp, &bytes, Offload::NONE);
}

pub fn answer_arp(output: &mut FrameOutput, own: Ipv4Addr, mac: MacAddr, asker: Ipv4Addr) {
    arp(output, ArpOperation::Reply, own, mac, asker);
}

/// Asks whether an address is in use, and teaches nobody anything (RFC 5227).
pub fn probe(output: &mut FrameOutput, address: Ipv4Addr) {
    arp(output, ArpOperation::Request, Ipv4Addr::UNSPECIFIED, MacAddr::BROADCAST, address);
}

fn discovery(output: &mut FrameOutput, to: MacAddr, ends: [Ipv6Addr; 2], kind: u8, body: &[&[u8]]) {
    let envelope = IpEnvelope { hop_limit: u8::MAX, ..IpEnvelope::icmp(ends[0].into(), ends[1].into()) };
    output.icmp(to, envelope, [kind, 0], body);
}

pub fn solicit(output: &mut FrameOutput, address: IpAddr) {
    match address {
        IpAddr::V4(address) => {
            let router = output.subnets.address4(GatewayRole::Router);
            arp(output, ArpOperation::Request, router, MacAddr::BROADCAST, address);
        }
        IpAddr::V6(address) => {
            let [.., a, b, c] = address.octets();
            let group = Ipv6Addr::from([0xff, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0xff, a, b, c]);
            let own = output.subnets.mac_for(LINK_LOCAL_ROUTER.into());
            let body = [&[0; 4][..], &address.octets(), &SOURCE_MAC, &own.0];
            discovery(
                output,
                MacAddr([0x33, 0x33, 0xff, a, b, c]),
                [LINK_LOCAL_ROUTER, group],
                NEIGHBOUR_SOLICITATION,
                &body,
            );
        }
    }
}

pub fn answer_solicitation(output: &mut FrameOutput, own: Ipv6Addr, mac: MacAddr, asker: Ipv6Addr) {
    const ROUTER_OVERRIDE: u8 = 0xa0;
    const SOLICITED: u8 = 0x40;
    let (asker, flags) = if asker.is_unspecified() { (ALL_NODES, 0) } else { (asker, SOLICITED) };
    let own_mac = output.subnets.mac_for(own.into());
    let body = [&[ROUTER_OVERRIDE | flags, 0, 0, 0][..], &own.octets(), &TARGET_MAC, &own_mac.0];
    discovery(output, mac, [own, asker], NEIGHBOUR_ADVERTISEMENT, &body);
}

/// To one MAC address alone, so that what lies behind uplinks gets no route.
pub fn advertise_router(output: &mut FrameOutput, mac: MacAddr) {
    const ON_LINK_AND_AUTONOMOUS: u8 = 0xc0;
    const ROUTER_SECONDS: u16 = 9000;
    let Some((subnet, name_server)) = output.subnets.v6.zip(output.subnets.address6(GatewayRole::NameServer)) else {
        return;
    };
    let own = output.subnets.mac_for(LINK_LOCAL_ROUTER.into());
    let [valid, preferred] = [86_400u32, 14_400].map(u32::to_be_bytes);
    let header = [&[64, 0][..], &ROUTER_SECONDS.to_be_bytes(), &[0; 8]].concat();
    let prefix =
        [&[3, 4, 64, ON_LINK_AND_AUTONOMOUS][..], &valid, &preferred, &[0; 4], &subnet.network().octets()].concat();
    let resolver = [&[25, 3, 0, 0][..], &preferred, &name_server.octets()].concat();
    let body = [&header[..], &SOURCE_MAC, &own.0, &prefix, &resolver];
    discovery(output, mac, [LINK_LOCAL_ROUTER, ALL_NODES], ROUTER_ADVERTISEMENT, &body);
}
