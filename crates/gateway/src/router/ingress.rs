//! Decides what each frame from a guest is for.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;

use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, EthernetFrame, EthernetProtocol, IpProtocol, TcpPacket, UdpPacket,
};
use vuswitch_core::MacAddr;

use super::context::{GuestFlowKey, RouterContext};
use super::datagrams::{DatagramFlow, GuestDatagram, echo_kinds};
use super::destination::is_never_reached;
use super::dhcp::{self, DhcpServer};
use super::dns::lookup::Lookup;
use super::flows::{GuestFlow, GuestFlows};
use super::guest::{GuestAccount, SocketClass};
use super::host::DatagramKind;
use super::neighbours::{self, NEIGHBOUR_ADVERTISEMENT, NEIGHBOUR_SOLICITATION, ROUTER_SOLICITATION};
use super::output::IcmpProblem;
use super::packet::{IpEnvelope, WholePacket};
use super::tcp::flow::{self as tcp, TcpFlow};
use crate::lease::{Lease, MOST_ADDRESSES6};
use crate::subnets::{GATEWAY_MACS, GatewayRole};

/// One frame on its way through a router.
pub struct Arrival<'a> {
    pub guest: &'a Rc<GuestAccount>,
    pub mac: MacAddr,
    /// Its sender has left the checksum to the device.
    pub is_offloaded: bool,
    pub flows: &'a mut GuestFlows,
    pub dhcp: &'a mut DhcpServer,
    pub cx: &'a mut RouterContext,
}

impl Arrival<'_> {
    pub fn frame(&mut self, frame: &EthernetFrame<&[u8]>) -> Option<()> {
        let is_served = !self.guest.is_uplink || self.cx.settings.serves_uplinks;
        let is_for_gateway = GATEWAY_MACS.contains(&MacAddr(frame.dst_addr().0));
        if frame.dst_addr().is_unicast() && !is_for_gateway && frame.dst_addr().0 != self.cx.output.probe_mac.0 {
            return None;
        }
        match frame.ethertype() {
            EthernetProtocol::Arp => self.arp(frame.payload(), is_served),
            EthernetProtocol::Ipv4 if is_served => self.ip(frame.payload(), true, is_for_gateway),
            EthernetProtocol::Ipv6 if is_served && self.cx.settings.subnets.v6.is_some() => {
                self.ip(frame.payload(), false, is_for_gateway)
            }
            // A guest that has migrated says so by reverse ARP.
            _ => self.follow_lease(None),
        }
    }

    fn arp(&mut self, payload: &[u8], is_served: bool) -> Option<()> {
        let ArpRepr::EthernetIpv4 { operation, source_protocol_addr: source, target_protocol_addr: target, .. } =
            ArpRepr::parse(&ArpPacket::new_checked(payload).ok()?).ok()?
        else {
            return None;
        };
        self.dhcp.seen(source, self.mac, self.guest, self.cx);
        if is_served {
            self.learn(source.into());
            if operation == ArpOperation::Request && self.cx.settings.subnets.role_of(target.into()).is_some() {
                neighbours::answer_arp(&mut self.cx.output, target, self.mac, source);
            }
        }
        Some(())
    }

    /// Notes that the guest uses an address, unless that is another's.
    fn learn(&mut self, address: IpAddr) {
        let cx = &mut *self.cx;
        let is_its_own = match address {
            IpAddr::V4(address) => match cx.active_lease_at(address) {
                Some(lease) => lease.mac == self.mac.0 || *lease.port == *self.guest.port,
                None => cx.fixed_ports.get(&address).is_none_or(|port| **port == *self.guest.port),
            },
            IpAddr::V6(_) => true,
        };
        let is_link_local = matches!(address, IpAddr::V6(address) if address.is_unicast_link_local());
        let is_on_link = cx.settings.subnets.is_for_a_guest(address) || is_link_local;
        if is_its_own && is_on_link && cx.neighbours.learn(address, self.mac, self.guest, cx.now) {
            self.follow_lease(if let (IpAddr::V6(address), false) = (address, is_link_local) {
                Some(address)
            } else {
                None
            });
        }
    }

    /// Keeps the sender's lease true to its port and its IPv6 addresses.
    fn follow_lease(&mut self, address6: Option<Ipv6Addr>) -> Option<()> {
        let lease = self.cx.leases.of(self.mac).filter(|lease| lease.is_active(self.cx.unix_time))?;
        let address6 = address6.filter(|address| !lease.addresses6.contains(address));
        let is_news = *lease.port != *self.guest.port || address6.is_some();
        if is_news && !self.guest.is_uplink && self.guest.lease_changes.spend(self.cx.now) {
            let mut lease = Lease { port: self.guest.port.to_string(), ..lease.clone() };
            lease.addresses6.extend(address6);
            lease.addresses6.drain(..lease.addresses6.len().saturating_sub(MOST_ADDRESSES6));
            self.cx.store(lease);
        }
        Some(())
    }

    fn ip(&mut self, bytes: &[u8], is_v4: bool, is_for_gateway: bool) -> Option<()> {
        let packet = WholePacket::parse(bytes).filter(|packet| packet.envelope.source.is_ipv4() == is_v4)?;
        let plain = match packet.fragment {
            Some(place) if is_for_gateway => self.guest.fragments.borrow_mut().add(&packet, place, self.cx.now)?,
            Some(_) => return None,
            None if packet.has_options() => packet.envelope.wrap(packet.payload),
            None => return self.packet(packet, is_for_gateway),
        };
        self.packet(WholePacket::parse(&plain).filter(|it| it.fragment.is_none() && !it.has_options())?, is_for_gateway)
    }

    fn packet(&mut self, packet: WholePacket<'_>, is_for_gateway: bool) -> Option<()> {
        let IpEnvelope { source, destination, protocol, hop_limit } = packet.envelope;
        let is_unsummed = protocol == IpProtocol::Udp && source.is_ipv4() && packet.payload.get(6..8)? == [0, 0];
        let is_known = matches!(protocol, IpProtocol::Tcp | IpProtocol::Udp) || packet.envelope.is_icmp();
        if is_known && !self.is_offloaded && !is_unsummed && packet.envelope.checksum(packet.payload) != 0 {
            return None;
        }
        let role = self.cx.settings.subnets.role_of(destination);
        self.learn(source);
        match (protocol, packet.ends()) {
            (IpProtocol::Udp, Some([_, to]))
                if source.is_ipv4() && to.port() == dhcp::SERVER_PORT && (role.is_some() || !is_for_gateway) =>
            {
                self.dhcp.take(self.guest, self.mac, UdpPacket::new_checked(packet.payload).ok()?.payload(), self.cx);
                return Some(());
            }
            (IpProtocol::Icmpv6, _) if hop_limit == u8::MAX && self.discovery(&packet).is_some() => return Some(()),
            _ => {}
        }
        let is_link_local = matches!(source, IpAddr::V6(source) if source.is_unicast_link_local());
        let has_sender = !is_never_reached(source) || is_link_local;
        if !is_for_gateway
            || !has_sender
            || destination.is_multicast()
            || self.cx.settings.subnets.role_of(source).is_some()
        {
            return None;
        }
        let is_echo = packet.envelope.is_icmp() && packet.payload.first() == Some(&echo_kinds(source.is_ipv4())[0]);
        match protocol {
            // No error answers what may be one.
            _ if packet.envelope.is_icmp() && !is_echo => {}
            // Linux sends from there until it has checked its own address, and would wait for ever.
            _ if is_link_local && role.is_none() => self.cx.output.reject(self.mac, &packet, IcmpProblem::BeyondScope),
            _ if hop_limit <= 1 && role.is_none() => self.cx.output.reject(self.mac, &packet, IcmpProblem::OutOfHops),
            _ if is_echo => self.echo(packet, role)?,
            IpProtocol::Tcp => self.tcp(&packet)?,
            IpProtocol::Udp => self.udp(packet, role)?,
            _ => self.cx.output.reject(self.mac, &packet, IcmpProblem::UnknownProtocol),
        }
        Some(())
    }

    /// `None` for what is not neighbour discovery.
    fn discovery(&mut self, packet: &WholePacket<'_>) -> Option<()> {
        let IpAddr::V6(source) = packet.envelope.source else { return None };
        let target = packet.payload.get(8..).and_then(<[u8]>::first_chunk::<16>).map(|&octets| Ipv6Addr::from(octets));
        match (*packet.payload.first()?, target) {
            (ROUTER_SOLICITATION, _) => neighbours::advertise_router(&mut self.cx.output, self.mac),
            (NEIGHBOUR_SOLICITATION, Some(target)) if self.cx.settings.subnets.role_of(target.into()).is_some() => {
                neighbours::answer_solicitation(&mut self.cx.output, target, self.mac, source);
            }
            // The guest is checking an address that it means to use.
            (NEIGHBOUR_SOLICITATION, Some(target))
                if source.is_unspecified() && self.cx.neighbours.get(target.into()).is_none() =>
            {
                self.learn(target.into());
            }
            (NEIGHBOUR_ADVERTISEMENT, Some(target)) => self.learn(target.into()),
            _ => return None,
        }
        Some(())
    }

    fn tcp(&mut self, packet: &WholePacket<'_>) -> Option<()> {
        let segment = TcpPacket::new_checked(packet.payload).ok()?;
        let [from, to] = packet.ends().filter(|ends| ends.iter().all(|end| end.port() != 0))?;
        let key = GuestFlowKey::new(self.mac, IpProtocol::Tcp, from, Some(to));
        let is_syn = segment.syn() && !segment.ack() && !segment.rst() && !segment.fin();
        if let Some((token, GuestFlow::Tcp(flow))) = self.flows.find(&key) {
            if !is_syn || !flow.is_replaced_by(&segment) {
                // A fault that these segments bring out in the TCP stack must end no other connection.
                match catch_unwind(AssertUnwindSafe(|| flow.take(packet, &segment, self.cx))) {
                    Ok(true) => self.flows.schedule(token),
                    Ok(false) => self.flows.abort(token, self.cx),
                    Err(_) => drop(self.flows.remove(token)),
                }
                return Some(());
            }
            self.flows.abort(token, self.cx);
        }
        if is_syn {
            let token = self.cx.new_token();
            let flow = TcpFlow::open(token, key, self.guest, packet, self.cx)?;
            self.flows.insert(token, key, self.guest.clone(), GuestFlow::Tcp(flow));
        } else {
            tcp::reset(self.mac, packet.bytes, self.cx);
        }
        Some(())
    }

    fn udp(&mut self, packet: WholePacket<'_>, role: Option<GatewayRole>) -> Option<()> {
        let payload = UdpPacket::new_checked(packet.payload).ok()?.payload();
        let [from, to] = packet.ends().filter(|[_, to]| to.port() != 0)?;
        let key = GuestFlowKey::new(self.mac, IpProtocol::Udp, from, Some(to));
        if role == Some(GatewayRole::NameServer) && to.port() == 53 {
            let token = self.cx.new_token();
            let lookup = Lookup::new(payload, self.guest.clone(), [from, to], token, false, self.cx.now)?;
            let refuse = |reason| self.cx.journal.count_refusal(Some(self.guest), reason, format!("udp:{to}"));
            let _permit = self.guest.permit(SocketClass::Query).map_err(refuse).ok()?;
            self.flows.insert(token, key, self.guest.clone(), GuestFlow::Query { lookup, server: to, _permit });
            return Some(());
        }
        let is_forwarded = self.flows.find(&key).is_some();
        let key = if is_forwarded { key } else { GuestFlowKey { remote: None, ..key } };
        self.datagram(key, &GuestDatagram { kind: DatagramKind::Udp, packet, to, payload })
    }

    fn echo(&mut self, packet: WholePacket<'_>, role: Option<GatewayRole>) -> Option<()> {
        let IpEnvelope { source, destination, protocol, .. } = packet.envelope;
        let &[_, 0, _, _, high, low, _, _] = packet.payload.first_chunk()? else { return None };
        if role.is_some() {
            let [_, reply] = echo_kinds(source.is_ipv4());
            self.cx.output.icmp(self.mac, IpEnvelope::icmp(destination, source), [reply, 0], &[&packet.payload[4..]]);
            return Some(());
        }
        let key = GuestFlowKey::new(self.mac, protocol, SocketAddr::new(source, u16::from_be_bytes([high, low])), None);
        let to = SocketAddr::new(destination, 0);
        self.datagram(key, &GuestDatagram { kind: DatagramKind::Echo, packet, to, payload: packet.payload })
    }

    fn datagram(&mut self, key: GuestFlowKey, datagram: &GuestDatagram<'_>) -> Option<()> {
        if let Some((_, GuestFlow::Datagrams(flow))) = self.flows.find(&key) {
            flow.take(datagram, self.cx);
        } else {
            let token = self.cx.new_token();
            let flow = DatagramFlow::open(token, key, self.guest, datagram, self.cx)?;
            self.flows.insert(token, key, self.guest.clone(), GuestFlow::Datagrams(flow));
        }
        Some(())
    }
}
