//! What a router needs of its host. Nothing here waits: `WouldBlock` means that a socket's token will be woken.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::rc::Rc;

use vuswitch_core::Tick;
use vuswitch_core::offload::Offload;

use crate::lane_protocol::{LaneAnswer, LaneRequest};
use crate::protocol::FromGateway;

/// Names whoever waits for a socket. None is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Token(pub u64);

#[derive(Clone, Copy, Debug)]
pub struct Moment {
    pub tick: Tick,
    /// In seconds since 1970.
    pub unix_time: u64,
}

pub trait HostIo {
    /// Its token is first woken when the attempt has ended.
    fn connect(&mut self, token: Token, to: SocketAddr) -> io::Result<Box<dyn HostStream>>;

    fn open(&mut self, token: Token, kind: DatagramKind, is_v4: bool) -> io::Result<Rc<dyn HostDatagrams>>;

    /// A UDP socket with one peer, to be lent.
    fn connect_datagrams(&mut self, _to: SocketAddr) -> io::Result<Box<dyn HostStream>> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Whether packets for this address stay on the host, or go to all of one of its links.
    fn is_own(&mut self, address: IpAddr) -> io::Result<bool>;

    /// Sends the switch a frame, given in two parts.
    fn transmit(&mut self, offload: Offload, frame: [&[u8]; 2]);

    /// Whether the longest frame could be sent without waiting in memory.
    fn has_room(&mut self) -> bool;

    /// `false`: the switch is so far behind that a line of the flow log was left out.
    fn tell(&mut self, message: FromGateway) -> bool;

    /// No guest can predict it.
    fn random(&mut self) -> u64;
}

pub trait HostStream: Read + Write {
    /// Why connecting has failed, if it has.
    fn take_error(&mut self) -> Option<io::Error>;

    fn shut_down(&mut self);

    /// Has dropping it reset the connection.
    fn abort(&mut self);

    /// Its descriptor, for a worker. It wakes no token until it is reclaimed.
    fn lend(&mut self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn reclaim(&mut self, _: Token) -> io::Result<()> {
        Ok(())
    }
}

/// The way to a vsock port.
pub trait LaneChannel {
    fn send(&self, answer: &LaneAnswer, socket: Option<BorrowedFd<'_>>) -> io::Result<()>;

    fn receive(&self) -> io::Result<LaneRequest>;
}

pub trait HostListener {
    fn accept(&mut self, token: Token) -> io::Result<(Box<dyn HostStream>, SocketAddr)>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DatagramKind {
    Udp,
    /// Its datagrams are ICMP echo messages, whose identifier and checksum the host chooses.
    Echo,
}

pub trait HostDatagrams {
    /// Without `from`, the host chooses its address.
    fn send(&self, from: Option<IpAddr>, to: SocketAddr, hop_limit: u8, payload: &[u8]) -> io::Result<()>;

    fn receive(&self, buffer: &mut [u8]) -> io::Result<Incoming>;
}

/// A datagram from `peer`, or else an error about one to `peer`, whose start is then in the buffer.
pub struct Incoming {
    pub peer: SocketAddr,
    /// The address to answer from, if the socket is a forward's.
    pub local: Option<IpAddr>,
    pub len: usize,
    pub error: Option<IcmpReport>,
}

#[derive(Clone, Copy)]
pub struct IcmpReport {
    pub from: IpAddr,
    pub kind: u8,
    pub code: u8,
    /// The word behind the checksum, such as an MTU.
    pub detail: u32,
}

pub enum ForwardSocket {
    Tcp(Box<dyn HostListener>),
    Udp(Rc<dyn HostDatagrams>),
}
