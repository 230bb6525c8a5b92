//! The host's network interfaces, in the switch's network namespace.

use std::fmt;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::str::FromStr;

use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, bind, recv, send, socket_with};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A name that the kernel takes as it is, and that is safe to print.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InterfaceName(String);

impl FromStr for InterfaceName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_plain = text.bytes().all(|byte| byte.is_ascii_graphic() && !b"/:%".contains(&byte));
        match is_plain && (1..libc::IFNAMSIZ).contains(&text.len()) && !matches!(text, "." | "..") {
            true => Ok(Self(text.to_owned())),
            false => Err("an interface's name has 1 to 15 ASCII characters, with no space, slash, colon or %"),
        }
    }
}

impl fmt::Display for InterfaceName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

/// What the kernel says of an interface.
#[derive(Clone, Copy)]
pub(crate) struct Interface {
    pub index: u32,
    pub is_ethernet: bool,
    pub is_up: bool,
    pub has_carrier: bool,
    /// It belongs to a bond, a bridge or the like.
    pub has_master: bool,
    pub mtu: u32,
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

impl InterfaceName {
    /// `None`: there is no such interface.
    pub(crate) fn look_up(&self) -> io::Result<Option<Interface>> {
        let socket = netlink()?;
        let index = match rustix::net::netdevice::name_to_index(&socket, &self.0) {
            Err(Errno::NODEV) => return Ok(None),
            index => index?,
        };
        let (len, message_flags) = (size_of::<LinkMessage>() as u32, libc::NLM_F_REQUEST as u16);
        let request = LinkMessage { len, kind: libc::RTM_GETLINK, message_flags, index, ..Default::default() };
        send(&socket, request.as_bytes(), SendFlags::empty())?;
        let mut answer = vec![0; 32 << 10];
        let (len, _) = recv(&socket, &mut answer[..], RecvFlags::empty())?;
        let link = LinkMessage::read_from_prefix(&answer[..len]).ok().filter(|(it, _)| it.kind == libc::RTM_NEWLINK);
        Ok(link.map(|(link, attributes)| Interface {
            index,
            is_ethernet: link.hardware == libc::ARPHRD_ETHER,
            is_up: link.flags & libc::IFF_UP as u32 != 0,
            has_carrier: link.flags & libc::IFF_LOWER_UP as u32 != 0,
            has_master: attribute(attributes, libc::IFLA_MASTER).is_some(),
            mtu: attribute(attributes, libc::IFLA_MTU).unwrap_or(1500),
        }))
    }

    /// One of its IP addresses, other than the link-local one that IPv6 gives every interface.
    pub(crate) fn address(&self) -> io::Result<Option<IpAddr>> {
        let ours = nix::ifaddrs::getifaddrs()?.filter(|it| it.interface_name.split(':').next() == Some(&self.0));
        Ok(ours.filter_map(|it| it.address).find_map(|address| {
            let six = address.as_sockaddr_in6().map(|it| it.ip()).filter(|ip| !ip.is_unicast_link_local());
            six.map(IpAddr::from).or(address.as_sockaddr_in().map(|it| it.ip().into()))
        }))
    }

    pub(crate) fn bring_up(&self) -> io::Result<()> {
        let (socket, mut request) = (netlink()?, self.request());
        // SAFETY: both requests take an `ifreq`, of which they use the name and the flags.
        unsafe {
            ioctl(&socket, libc::SIOCGIFFLAGS as _, &raw mut request as _)?;
            request.ifr_ifru.ifru_flags |= libc::IFF_UP as libc::c_short;
            Ok(ioctl(&socket, libc::SIOCSIFFLAGS as _, &raw mut request as _)?)
        }
    }

    /// How many queues it receives on. A driver that does not say has one.
    pub(crate) fn receive_queues(&self) -> io::Result<usize> {
        const GET_CHANNELS: u32 = 0x3c;
        // `ethtool_channels`: the command, four limits, and the counts of receive, transmit, other and combined.
        let (mut channels, mut request) = ([GET_CHANNELS, 0, 0, 0, 0, 0, 0, 0, 0], self.request());
        request.ifr_ifru.ifru_data = channels.as_mut_ptr().cast();
        // SAFETY: the request takes an `ifreq` whose data points to the command's structure, which outlives the call.
        let _ = unsafe { ioctl(netlink()?, libc::SIOCETHTOOL as _, &raw mut request as _) };
        Ok((channels[5] as usize + channels[8] as usize).max(1))
    }

    pub(crate) fn request(&self) -> libc::ifreq {
        // SAFETY: all zeroes are a valid `ifreq`.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        request.ifr_name.iter_mut().zip(self.0.bytes()).for_each(|(to, byte)| *to = byte as libc::c_char);
        request
    }
}

/// The value of a netlink attribute that is a 32-bit number.
fn attribute(mut attributes: &[u8], wanted: u16) -> Option<u32> {
    loop {
        let ([len, kind], value) = <[u16; 2]>::read_from_prefix(attributes).ok()?;
        if kind == wanted {
            return u32::read_from_prefix(value).ok().map(|(number, _)| number);
        }
        attributes = attributes.get(usize::from(len).max(4).next_multiple_of(4)..)?;
    }
}

fn netlink() -> io::Result<OwnedFd> {
    socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None).map_err(|error| {
        io::Error::other(format!("cannot ask about interfaces: {error}; check `ulimit -n`, and allow AF_NETLINK"))
    })
}

/// # Safety
/// `argument` must be what `request` takes: a number, or the address of a structure that it may read and write.
pub(crate) unsafe fn ioctl(fd: impl AsFd, request: libc::Ioctl, argument: usize) -> Result<(), Errno> {
    // SAFETY: the caller vouches for the argument.
    match unsafe { libc::ioctl(fd.as_fd().as_raw_fd(), request, argument) } {
        0.. => Ok(()),
        _ => Err(last_errno()),
    }
}

pub(crate) fn last_errno() -> Errno {
    Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)
}

/// Readable after any interface has changed.
pub(crate) struct Changes(OwnedFd);

impl Changes {
    pub fn subscribe() -> io::Result<Self> {
        let socket = netlink()?;
        bind(&socket, &SocketAddrNetlink::new(0, libc::RTMGRP_LINK as u32))?;
        Ok(Self(socket))
    }

    pub fn clear(&self) {
        while matches!(recv(&self.0, &mut [0; 1], RecvFlags::DONTWAIT), Ok(_) | Err(Errno::NOBUFS)) {}
    }
}

impl AsFd for Changes {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
