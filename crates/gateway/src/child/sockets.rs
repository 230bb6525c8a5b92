//! The host's sockets, none of which waits.

use std::cell::Cell;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Shutdown, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, sendmsg, setsockopt, sockopt,
};
use rustix::event::epoll::{self, EventData, EventFlags};
use socket2::{Domain, Protocol, Socket, TcpKeepalive, Type};

use crate::lane_protocol::{LaneAnswer, LaneRequest, LaneSocket};
use crate::router::{
    DatagramKind, ForwardSocket, HostDatagrams, HostListener, HostStream, IcmpReport, Incoming, LaneChannel, Token,
};

/// A guest's own keep-alives end at the gateway, so the host must find a peer that is gone, and keep other NATs open.
const KEEP_ALIVE: Duration = Duration::from_secs(120);
/// The kernel's buffers are outside of every quota, so they take no more than they can soon send.
const MOST_UNSENT: u32 = 256 << 10;

/// Clones are the same.
#[derive(Clone)]
pub struct SocketWatch(pub Rc<OwnedFd>);

impl SocketWatch {
    pub fn add(&self, fd: impl AsFd, token: Token, events: EventFlags) -> io::Result<()> {
        Ok(epoll::add(&self.0, fd, EventData::new_u64(token.0), events | EventFlags::ET)?)
    }

    pub fn connect(&self, token: Token, to: SocketAddr) -> io::Result<Box<dyn HostStream>> {
        let socket = Socket::new(Domain::for_address(to), Type::STREAM.nonblocking(), None)?;
        match socket.connect(&to.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => self.stream(socket, token),
        }
    }

    fn stream(&self, socket: Socket, token: Token) -> io::Result<Box<dyn HostStream>> {
        socket.set_tcp_nodelay(true)?;
        socket.set_tcp_notsent_lowat(MOST_UNSENT)?;
        socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEP_ALIVE))?;
        self.add(&socket, token, EventFlags::IN | EventFlags::OUT)?;
        Ok(Box::new(StreamSocket(socket, self.clone())))
    }

    pub fn connect_datagrams(&self, to: SocketAddr) -> io::Result<Box<dyn HostStream>> {
        let socket = Socket::new(Domain::for_address(to), Type::DGRAM.nonblocking(), None)?;
        socket.connect(&to.into())?;
        Ok(Box::new(StreamSocket(socket, self.clone())))
    }

    pub fn lanes(&self, socket: OwnedFd, token: Token) -> io::Result<Box<dyn LaneChannel>> {
        self.add(&socket, token, EventFlags::IN | EventFlags::OUT)?;
        Ok(Box::new(LaneSocket(socket)))
    }

    pub fn open(&self, token: Token, kind: DatagramKind, is_v4: bool) -> io::Result<Rc<dyn HostDatagrams>> {
        let (domain, icmp) = if is_v4 { (Domain::IPV4, Protocol::ICMPV4) } else { (Domain::IPV6, Protocol::ICMPV6) };
        let socket = Socket::new(domain, Type::DGRAM.nonblocking(), (kind == DatagramKind::Echo).then_some(icmp))?;
        if is_v4 {
            setsockopt(&socket, sockopt::Ipv4RecvErr, &true)
        } else {
            setsockopt(&socket, sockopt::Ipv6RecvErr, &true)
        }?;
        self.datagrams(socket, token)
    }

    fn datagrams(&self, socket: Socket, token: Token) -> io::Result<Rc<dyn HostDatagrams>> {
        self.add(&socket, token, EventFlags::IN)?;
        Ok(Rc::new(DatagramSocket { socket: socket.into(), hop_limit: Cell::new(0), watch: self.clone() }))
    }

    pub fn forward(&self, socket: OwnedFd, is_udp: bool, token: Token) -> io::Result<ForwardSocket> {
        if is_udp {
            return self.datagrams(socket.into(), token).map(ForwardSocket::Udp);
        }
        self.add(&socket, token, EventFlags::IN)?;
        Ok(ForwardSocket::Tcp(Box::new(ListeningSocket(socket.into(), self.clone()))))
    }

    /// Closing does not do this for a socket that the switch has too.
    fn remove(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.0, fd);
    }
}

impl LaneChannel for LaneSocket {
    fn send(&self, answer: &LaneAnswer, socket: Option<BorrowedFd<'_>>) -> io::Result<()> {
        LaneSocket::send(self, answer, socket)
    }

    fn receive(&self) -> io::Result<LaneRequest> {
        Ok(LaneSocket::receive(self)?.0)
    }
}

struct StreamSocket(Socket, SocketWatch);

impl Read for StreamSocket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for StreamSocket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.send_with_flags(bytes, libc::MSG_NOSIGNAL)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl HostStream for StreamSocket {
    fn take_error(&mut self) -> Option<io::Error> {
        self.0.take_error().unwrap_or_else(Some)
    }

    fn shut_down(&mut self) {
        // The next read tells of any failure.
        let _ = self.0.shutdown(Shutdown::Write);
    }

    fn abort(&mut self) {
        let _ = self.0.set_linger(Some(Duration::ZERO));
    }

    fn lend(&mut self) -> Option<BorrowedFd<'_>> {
        self.1.remove(&self.0);
        Some(self.0.as_fd())
    }

    fn reclaim(&mut self, token: Token) -> io::Result<()> {
        self.1.remove(&self.0);
        self.1.add(&self.0, token, EventFlags::IN | EventFlags::OUT)
    }
}

struct ListeningSocket(Socket, SocketWatch);

impl HostListener for ListeningSocket {
    fn accept(&mut self, token: Token) -> io::Result<(Box<dyn HostStream>, SocketAddr)> {
        let (socket, client) = self.0.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC)?;
        Ok((self.1.stream(socket, token)?, client.as_socket().ok_or(ErrorKind::ConnectionAborted)?))
    }
}

impl Drop for ListeningSocket {
    fn drop(&mut self) {
        self.1.remove(&self.0);
    }
}

struct DatagramSocket {
    socket: UdpSocket,
    /// As it was last set.
    hop_limit: Cell<u8>,
    watch: SocketWatch,
}

impl HostDatagrams for DatagramSocket {
    fn send(&self, from: Option<IpAddr>, to: SocketAddr, hop_limit: u8, payload: &[u8]) -> io::Result<()> {
        if self.hop_limit.replace(hop_limit) != hop_limit {
            let socket = socket2::SockRef::from(&self.socket);
            if to.is_ipv4() {
                socket.set_ttl_v4(hop_limit.into())
            } else {
                socket.set_unicast_hops_v6(hop_limit.into())
            }?;
        }
        // The first attempt may only report an error about an earlier datagram.
        self.send_from(from, to, payload).or_else(|_| self.send_from(from, to, payload))
    }

    fn receive(&self, buffer: &mut [u8]) -> io::Result<Incoming> {
        // The kernel announces an error by failing one call, and has it in a queue of its own.
        let mut receive = || self.next_message(buffer, MsgFlags::empty())?.ok_or(ErrorKind::InvalidData.into());
        receive()
            .or_else(|error: io::Error| if error.kind() == ErrorKind::WouldBlock { Err(error) } else { receive() })
            .or_else(|_| self.next_error(buffer))
    }
}

impl DatagramSocket {
    fn send_from(&self, from: Option<IpAddr>, to: SocketAddr, payload: &[u8]) -> io::Result<()> {
        let send = |control: &[ControlMessage<'_>]| {
            let to = SockaddrStorage::from(to);
            sendmsg(self.socket.as_raw_fd(), &[IoSlice::new(payload)], control, MsgFlags::empty(), Some(&to))
        };
        match from {
            None => send(&[]),
            Some(IpAddr::V4(from)) => {
                let [ipi_spec_dst, ipi_addr] = [from.to_bits().to_be(), 0].map(|s_addr| libc::in_addr { s_addr });
                send(&[ControlMessage::Ipv4PacketInfo(&libc::in_pktinfo { ipi_ifindex: 0, ipi_spec_dst, ipi_addr })])
            }
            Some(IpAddr::V6(from)) => {
                let ipi6_addr = libc::in6_addr { s6_addr: from.octets() };
                send(&[ControlMessage::Ipv6PacketInfo(&libc::in6_pktinfo { ipi6_addr, ipi6_ifindex: 0 })])
            }
        }?;
        Ok(())
    }

    /// `None` for a message that names no peer.
    fn next_message(&self, buffer: &mut [u8], flags: MsgFlags) -> io::Result<Option<Incoming>> {
        let v4 = |address: libc::in_addr| IpAddr::V4(Ipv4Addr::from_bits(u32::from_be(address.s_addr)));
        let report = |error: libc::sock_extended_err, from| {
            let is_icmp = [libc::SO_EE_ORIGIN_ICMP, libc::SO_EE_ORIGIN_ICMP6].contains(&error.ee_origin);
            is_icmp.then_some(IcmpReport { from, kind: error.ee_type, code: error.ee_code, detail: error.ee_info })
        };
        let parts = &mut [IoSliceMut::new(buffer)];
        let control = &mut [0; 256];
        let message = recvmsg::<SockaddrStorage>(self.socket.as_raw_fd(), parts, Some(control), flags)?;
        let mut local = None;
        let mut error = None;
        for control in message.cmsgs()? {
            match control {
                ControlMessageOwned::Ipv4RecvErr(it, Some(from)) => error = report(it, v4(from.sin_addr)),
                ControlMessageOwned::Ipv6RecvErr(it, Some(from)) => error = report(it, from.sin6_addr.s6_addr.into()),
                ControlMessageOwned::Ipv4PacketInfo(it) => local = Some(v4(it.ipi_spec_dst)),
                ControlMessageOwned::Ipv6PacketInfo(it) => local = Some(it.ipi6_addr.s6_addr.into()),
                _ => {}
            }
        }
        let address = message.address.as_ref();
        let peer = address.and_then(|it| it.as_sockaddr_in()).map(|&it| SocketAddr::from(it));
        let peer = peer.or(address.and_then(|it| it.as_sockaddr_in6()).map(|&it| it.into()));
        Ok(peer.map(|peer| Incoming { peer, local: local.filter(|it| !it.is_multicast()), len: message.bytes, error }))
    }

    fn next_error(&self, buffer: &mut [u8]) -> io::Result<Incoming> {
        loop {
            if let Some(incoming) = self.next_message(buffer, MsgFlags::MSG_ERRQUEUE)?.filter(|it| it.error.is_some()) {
                return Ok(incoming);
            }
        }
    }
}

impl Drop for DatagramSocket {
    fn drop(&mut self) {
        self.watch.remove(&self.socket);
    }
}
