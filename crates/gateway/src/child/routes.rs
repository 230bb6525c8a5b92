//! Asks the kernel where it would send a packet. That knows every address of the host, and is never out of date.

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socket_with};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// `nlmsghdr`, `rtmsg`, and the attribute of a destination.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RouteMessage {
    len: u32,
    kind: u16,
    message_flags: u16,
    sequence_and_sender: [u32; 2],
    /// An error has its number in place of this and the next field.
    family: u8,
    prefix_lengths_and_service: [u8; 3],
    table_protocol_and_scope: [u8; 3],
    route_kind: u8,
    flags: u32,
    attribute_len: u16,
    attribute_kind: u16,
    address: [u8; 16],
}

const ERROR_AT: usize = 16;

pub struct RouteSocket(OwnedFd);

impl RouteSocket {
    pub fn open() -> io::Result<Self> {
        let socket = socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None);
        socket.map(Self).map_err(|error| {
            io::Error::other(format!(
                "it may not use AF_NETLINK to learn the host's addresses: {error}; add that to RestrictAddressFamilies="
            ))
        })
    }

    /// An error means that there is no route.
    pub fn is_own(&self, address: IpAddr) -> io::Result<bool> {
        let (family, octets) = match address {
            IpAddr::V4(address) => (libc::AF_INET, &address.octets()[..]),
            IpAddr::V6(address) => (libc::AF_INET6, &address.octets()[..]),
        };
        let mut message = RouteMessage {
            len: (size_of::<RouteMessage>() - 16 + octets.len()) as u32,
            kind: libc::RTM_GETROUTE,
            message_flags: libc::NLM_F_REQUEST as u16,
            family: family as u8,
            prefix_lengths_and_service: [8 * octets.len() as u8, 0, 0],
            attribute_len: 4 + octets.len() as u16,
            attribute_kind: libc::RTA_DST,
            ..RouteMessage::default()
        };
        message.address[..octets.len()].copy_from_slice(octets);
        send(&self.0, &message.as_bytes()[..message.len as usize], SendFlags::empty())?;
        // The kernel has answered by the time that `send` returns.
        recv(&self.0, message.as_mut_bytes(), RecvFlags::DONTWAIT)?;
        if message.kind == libc::RTM_NEWROUTE {
            return Ok(message.route_kind != libc::RTN_UNICAST);
        }
        let error = i32::read_from_prefix(&message.as_bytes()[ERROR_AT..]).map_or(0, |(error, _)| error);
        Err(io::Error::from_raw_os_error(error.saturating_neg()))
    }
}
