//! The host's network interfaces, in the switch's network namespace.

use std::fmt;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::str::FromStr;

use rustix::io::Errno;

use crate::netlink::{self, Interface};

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

/// Whether an interface keeps a frame's VLAN tag beside the frame: ethtool's `txvlan` and `rxvlan`.
pub(crate) struct VlanOffloads {
    pub on_transmit: bool,
    pub on_receive: bool,
}

impl InterfaceName {
    /// `None`: there is no such interface.
    pub(crate) fn look_up(&self) -> io::Result<Option<Interface>> {
        match rustix::net::netdevice::name_to_index(netlink::socket()?, &self.0) {
            Err(Errno::NODEV) => Ok(None),
            index => Interface::with_index(index?),
        }
    }

    /// One of its IP addresses, other than the link-local one that IPv6 gives every interface.
    pub(crate) fn address(&self) -> io::Result<Option<IpAddr>> {
        let ours = nix::ifaddrs::getifaddrs()?.filter(|it| it.interface_name.split(':').next() == Some(&self.0));
        Ok(ours.filter_map(|it| it.address).find_map(|address| {
            let six = address.as_sockaddr_in6().map(|it| it.ip()).filter(|ip| !ip.is_unicast_link_local());
            six.map(IpAddr::from).or(address.as_sockaddr_in().map(|it| it.ip().into()))
        }))
    }

    pub fn bring_up(&self) -> io::Result<()> {
        let socket = netlink::socket()?;
        let mut request = self.request();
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
        let channels: [u32; 9] = self.ethtool(GET_CHANNELS)?;
        Ok((channels[5] as usize + channels[8] as usize).max(1))
    }

    pub(crate) fn vlan_offloads(&self) -> io::Result<VlanOffloads> {
        const GET_FLAGS: u32 = 0x25;
        let [_, flags, ..] = self.ethtool(GET_FLAGS)?;
        Ok(VlanOffloads { on_transmit: flags & 1 << 7 != 0, on_receive: flags & 1 << 8 != 0 })
    }

    /// For a command whose structure is at most nine words, itself first. One that the driver lacks gives zeroes.
    fn ethtool(&self, command: u32) -> io::Result<[u32; 9]> {
        let mut words = [command, 0, 0, 0, 0, 0, 0, 0, 0];
        let mut request = self.request();
        request.ifr_ifru.ifru_data = words.as_mut_ptr().cast();
        // SAFETY: the request takes an `ifreq` whose data points to the command's structure, which outlives the call.
        let _ = unsafe { ioctl(netlink::socket()?, libc::SIOCETHTOOL as _, &raw mut request as _) };
        Ok(words)
    }

    pub(crate) fn request(&self) -> libc::ifreq {
        // SAFETY: all zeroes are a valid `ifreq`.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        request.ifr_name.iter_mut().zip(self.0.bytes()).for_each(|(to, byte)| *to = byte as libc::c_char);
        request
    }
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
