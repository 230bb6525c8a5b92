//! What the kernel says of network interfaces, through rtnetlink.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, bind, recv, send, socket_with};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::UNIT_REMEDY;

const IFLA_TUN_NUM_QUEUES: u16 = 8;
const IFLA_TUN_NUM_DISABLED_QUEUES: u16 = 9;
/// Its place among the words of `rtnl_link_stats64`.
const TX_DROPPED: usize = 7;

#[derive(Clone)]
pub(crate) struct Interface {
    pub index: u32,
    pub name: String,
    /// Such as `veth` or `macvlan`; empty for a NIC.
    pub kind: String,
    pub is_ethernet: bool,
    pub is_up: bool,
    pub has_carrier: bool,
    /// It belongs to a bond, a bridge or the like.
    pub has_master: bool,
    /// The index of the interface that it is stacked on, or of a veth's peer, if that is in this namespace.
    pub lower: Option<u32>,
    pub mtu: u32,
    pub tx_dropped: u64,
    /// How many descriptors are attached to a `multi_queue` TAP.
    pub tap_queues: usize,
}

/// `nlmsghdr` and `ifinfomsg`.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct LinkMessage {
    len: u32,
    kind: u16,
    message_flags: u16,
    sequence_and_sender: [u32; 2],
    family: u16,
    hardware: u16,
    index: u32,
    flags: u32,
    changed: u32,
}

impl Interface {
    /// `None`: there is no such interface.
    pub fn with_index(index: u32) -> io::Result<Option<Self>> {
        Ok(ask(index, 0)?.pop())
    }

    pub fn all() -> io::Result<Vec<Self>> {
        ask(0, libc::NLM_F_DUMP)
    }

    fn parse(link: &LinkMessage, attributes: &[u8]) -> Self {
        let info = attribute(attributes, libc::IFLA_LINKINFO).unwrap_or_default();
        let kind = text(info, libc::IFLA_INFO_KIND);
        let tun = attribute(info, libc::IFLA_INFO_DATA).filter(|_| kind == "tun").unwrap_or_default();
        let queues = |which| value::<u32>(tun, which).unwrap_or(0) as usize;
        let is_lower_here = attribute(attributes, libc::IFLA_LINK_NETNSID).is_none();
        Self {
            index: link.index,
            name: text(attributes, libc::IFLA_IFNAME),
            is_ethernet: link.hardware == libc::ARPHRD_ETHER,
            is_up: link.flags & libc::IFF_UP as u32 != 0,
            has_carrier: link.flags & libc::IFF_LOWER_UP as u32 != 0,
            has_master: attribute(attributes, libc::IFLA_MASTER).is_some(),
            lower: value(attributes, libc::IFLA_LINK).filter(|&lower| is_lower_here && lower != link.index),
            mtu: value(attributes, libc::IFLA_MTU).unwrap_or(1500),
            tx_dropped: value::<[u64; TX_DROPPED + 1]>(attributes, libc::IFLA_STATS64).map_or(0, |it| it[TX_DROPPED]),
            tap_queues: queues(IFLA_TUN_NUM_QUEUES) + queues(IFLA_TUN_NUM_DISABLED_QUEUES),
            kind,
        }
    }
}

fn ask(index: u32, flags: libc::c_int) -> io::Result<Vec<Interface>> {
    let socket = socket()?;
    let len = size_of::<LinkMessage>() as u32;
    let message_flags = (libc::NLM_F_REQUEST | flags) as u16;
    let request = LinkMessage { len, kind: libc::RTM_GETLINK, message_flags, index, ..Default::default() };
    send(&socket, request.as_bytes(), SendFlags::empty())?;
    let mut answer = vec![0; 32 << 10];
    let mut found = Vec::new();
    loop {
        let (len, _) = rustix::io::retry_on_intr(|| recv(&socket, &mut answer[..], RecvFlags::empty()))?;
        let mut rest = &answer[..len];
        while !rest.is_empty() {
            // Any other message is an error, or the end of a list.
            let message = LinkMessage::read_from_prefix(rest).ok().filter(|(it, _)| it.kind == libc::RTM_NEWLINK);
            let Some((link, _)) = message else { return Ok(found) };
            let end = (link.len as usize).clamp(size_of::<LinkMessage>(), rest.len());
            found.push(Interface::parse(&link, &rest[size_of::<LinkMessage>()..end]));
            if link.message_flags & libc::NLM_F_MULTI as u16 == 0 {
                return Ok(found);
            }
            rest = rest.get(end.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

fn attribute(mut attributes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let ([len, kind], _) = <[u16; 2]>::read_from_prefix(attributes).ok()?;
        if kind & libc::NLA_TYPE_MASK as u16 == wanted {
            return attributes.get(4..len.into());
        }
        attributes = attributes.get(usize::from(len).max(4).next_multiple_of(4)..)?;
    }
}

fn value<T: FromBytes>(attributes: &[u8], wanted: u16) -> Option<T> {
    T::read_from_prefix(attribute(attributes, wanted)?).ok().map(|(value, _)| value)
}

/// Safe to print.
fn text(attributes: &[u8], wanted: u16) -> String {
    let bytes = attribute(attributes, wanted).unwrap_or_default();
    bytes.strip_suffix(&[0]).unwrap_or(bytes).escape_ascii().to_string()
}

pub(crate) fn socket() -> io::Result<OwnedFd> {
    socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None).map_err(|error| {
        io::Error::other(match error {
            Errno::MFILE | Errno::NFILE => format!("cannot ask about interfaces: {error}; raise `ulimit -n`"),
            _ => format!("the switch may not use AF_NETLINK to ask about interfaces: {error}; {UNIT_REMEDY}"),
        })
    })
}

/// A request that changes a link, an address or a route.
pub(crate) struct RouteChange(Vec<u8>);

impl RouteChange {
    fn new(kind: u16, flags: libc::c_int, body: &[u8]) -> Self {
        let flags = (libc::NLM_F_REQUEST | libc::NLM_F_ACK | flags) as u16;
        Self([&[0; 4], [kind, flags].as_bytes(), &[0; 8], body].concat())
    }

    pub fn of_link(index: u32) -> Self {
        Self::new(libc::RTM_SETLINK, 0, [0, index, 0, 0].as_bytes())
    }

    pub fn of_address(index: u32, prefix_len: u8) -> Self {
        Self::new(
            libc::RTM_NEWADDR,
            libc::NLM_F_CREATE,
            [[libc::AF_INET as u8, prefix_len, 0, 0], index.to_ne_bytes()].as_bytes(),
        )
    }

    pub fn of_default_route() -> Self {
        let route =
            [libc::AF_INET as u8, 0, 0, 0, libc::RT_TABLE_MAIN, libc::RTPROT_BOOT, 0, libc::RTN_UNICAST, 0, 0, 0, 0];
        Self::new(libc::RTM_NEWROUTE, libc::NLM_F_CREATE | libc::NLM_F_REPLACE, &route)
    }

    pub fn with(mut self, attribute: u16, value: &[u8]) -> Self {
        self.0.extend([[4 + value.len() as u16, attribute].as_bytes(), value].concat());
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    pub fn make(mut self) -> Result<(), Errno> {
        let len = self.0.len() as u32;
        self.0[..4].copy_from_slice(len.as_bytes());
        let socket = socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
        send(&socket, &self.0, SendFlags::empty())?;
        // An `nlmsghdr`, and the error.
        let mut answer = [0i32; 5];
        recv(&socket, answer.as_mut_bytes(), RecvFlags::empty())?;
        if answer[4] == 0 { Ok(()) } else { Err(Errno::from_raw_os_error(-answer[4])) }
    }
}

/// Readable after any interface has changed.
pub(crate) struct InterfaceChanges(OwnedFd);

impl InterfaceChanges {
    pub fn subscribe() -> io::Result<Self> {
        let socket = socket()?;
        bind(&socket, &SocketAddrNetlink::new(0, libc::RTMGRP_LINK as u32))?;
        Ok(Self(socket))
    }

    pub fn clear(&self) {
        while matches!(recv(&self.0, &mut [0; 1], RecvFlags::DONTWAIT), Ok(_) | Err(Errno::NOBUFS)) {}
    }
}

impl AsFd for InterfaceChanges {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
