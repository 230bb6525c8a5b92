//! A DHCP client, for a namespace that has no other.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use smoltcp::wire::{DhcpMessageType, DhcpPacket, DhcpRepr};

use crate::lease::{TRANSIENT_CLASS, VENDOR_CLASS};

const RETRY_TIME: Duration = Duration::from_secs(1);
const ATTEMPTS: usize = 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClientLease {
    pub address: Ipv4Addr,
    pub prefix_len: u8,
    pub router: Ipv4Addr,
    pub name_server: Ipv4Addr,
}

/// Asks on the interface that has this address. The default route must lead there.
pub fn take_lease(mac: [u8; 6]) -> io::Result<ClientLease> {
    const DISCOVER: u8 = 1;
    const REQUEST: u8 = 3;
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 68))?;
    socket.set_broadcast(true)?;
    socket.set_read_timeout(Some(RETRY_TIME))?;
    let start =
        [&[1, 1, 6, 0][..], &mac[2..], &[0, 0, 0x80, 0], &[0; 16], &mac, &[0; 202], &[99, 130, 83, 99, 53, 1]].concat();
    let mut offered: Option<ClientLease> = None;
    for _ in 0..ATTEMPTS {
        let options = offered.map_or(vec![DISCOVER], |it| {
            [&[REQUEST, 50, 4][..], &it.address.octets(), &[54, 4], &it.router.octets()].concat()
        });
        socket.send_to(
            &[&start, &options[..], &[VENDOR_CLASS, TRANSIENT_CLASS.len() as u8], TRANSIENT_CLASS, &[255]].concat(),
            SocketAddr::from((Ipv4Addr::BROADCAST, 67)),
        )?;
        offered = match answer(&socket, mac) {
            Some((DhcpMessageType::Ack, Some(lease))) => return Ok(lease),
            Some((_, lease)) => lease,
            None => offered,
        };
    }
    Err(io::Error::other("the gateway gave no lease; see `vuswitch doctor`"))
}

fn answer(socket: &UdpSocket, mac: [u8; 6]) -> Option<(DhcpMessageType, Option<ClientLease>)> {
    let asked = Instant::now();
    let mut buffer = [0; 1500];
    while asked.elapsed() < RETRY_TIME {
        let len = socket.recv(&mut buffer).ok()?;
        let Ok(packet) = DhcpPacket::new_checked(&buffer[..len]) else { continue };
        let Some(message) = DhcpRepr::parse(&packet).ok().filter(|it| it.client_hardware_address.0 == mac) else {
            continue;
        };
        let lease = || {
            let prefix_len = message.subnet_mask?.to_bits().count_ones() as u8;
            let name_server = *message.dns_servers.as_ref()?.first()?;
            Some(ClientLease { address: message.your_ip, prefix_len, router: message.router?, name_server })
        };
        return Some((message.message_type, lease()));
    }
    None
}
