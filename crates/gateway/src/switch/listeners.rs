//! The sockets of forwards. The switch holds them, so that they outlast a child.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Socket, Type};

use crate::forward::{HostPort, PortForward};

pub type ForwardListeners = BTreeMap<PortForward, Arc<Socket>>;

const LISTEN_BACKLOG: i32 = 4096;

/// `replaced` are the sockets that are in its way, and close once the change is made.
pub fn bind(at: HostPort, replaced: &[&Socket]) -> io::Result<Arc<Socket>> {
    let share = |socket: &Socket, is_shared| {
        let all = replaced.iter().copied().chain([socket]);
        all.filter(|_| !replaced.is_empty()).try_for_each(|socket| socket.set_reuse_port(is_shared))
    };
    let open = || {
        let kind = if at.is_udp { Type::DGRAM } else { Type::STREAM };
        let socket = Socket::new(Domain::for_address(at.address), kind.nonblocking(), None)?;
        // Or the connections of an earlier switch would block it. For UDP, it would let others bind the port too.
        socket.set_reuse_address(!at.is_udp)?;
        if at.address.is_ipv6() {
            socket.set_only_v6(true)?;
        }
        // An answer must come from the address that its client has written to.
        match at.address {
            SocketAddr::V4(_) if at.is_udp => setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?,
            SocketAddr::V6(_) if at.is_udp => setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &true)?,
            _ => {}
        }
        share(&socket, true)?;
        let bound = socket
            .bind(&at.address.into())
            .and_then(|()| if at.is_udp { Ok(()) } else { socket.listen(LISTEN_BACKLOG) });
        share(&socket, false).and(bound).map(|()| Arc::new(socket))
    };
    open().map_err(|error: io::Error| {
        let remedy = match error.kind() {
            io::ErrorKind::AddrNotAvailable => "choose an address of this host",
            _ => "choose a free port from 1024 up",
        };
        io::Error::other(format!("cannot listen for the forward at {at}: {error}; {remedy}"))
    })
}

/// With the port that the host has chosen, if the forward left that to it.
pub fn bound_port(forward: &PortForward, socket: &Socket) -> HostPort {
    let address = socket.local_addr().ok().and_then(|address| address.as_socket());
    HostPort { address: address.unwrap_or(forward.host.address), ..forward.host }
}
