//! What is done inside a network namespace, by a process that has one thread.

use std::fs::File;
use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::io::Errno;
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};
use serde::{Deserialize, Serialize};
use vuswitch_port_runtime::{receive_descriptor, send_message};

use crate::netlink::{self, RouteChange};
use crate::{InterfaceName, tap};

const NS_GET_USERNS: libc::Ioctl = 0xb701;
const PATIENCE: Duration = Duration::from_secs(20);

#[derive(Clone, Serialize, Deserialize)]
pub struct TapRequest {
    pub name: String,
    pub mac: Option<[u8; 6]>,
    pub mtu: Option<u16>,
}

/// Makes a device for the switch at the other end of standard input, or tells it why not.
pub fn run_tap_helper() -> io::Result<()> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let namespace = receive_descriptor(&socket, PATIENCE)?;
    let request = serde_json::from_reader(&socket)?;
    enter_owner_of(&namespace);
    match make_tap(namespace.as_fd(), &request) {
        Ok(device) => Ok(send_message(&socket, [&[0], &[]], &[device.as_fd()])?),
        Err(error) => write!(&socket, "\0{error}"),
    }
}

/// Its owner has every capability there. This fails where there is no need, or no right.
fn enter_owner_of(namespace: &OwnedFd) {
    // SAFETY: the request takes no argument.
    if let owner @ 0.. = unsafe { libc::ioctl(namespace.as_raw_fd(), NS_GET_USERNS) } {
        // SAFETY: the request has just made this descriptor.
        let owner = unsafe { File::from_raw_fd(owner) };
        let _ = move_into_link_name_space(owner.as_fd(), Some(LinkNameSpaceType::User));
    }
}

/// Makes a TAP device in a namespace, brings it up, and leaves this thread in that namespace.
///
/// A TAP's descriptor keeps the namespace in which it was opened alive. So it is opened in an empty one, and the device
/// is moved. Its namespace can then end, which deletes it.
pub fn make_tap(namespace: BorrowedFd<'_>, request: &TapRequest) -> io::Result<OwnedFd> {
    let name: InterfaceName = request.name.parse().map_err(io::Error::other)?;
    let explain = |error: Errno| {
        io::Error::other(match error {
            Errno::PERM => {
                "the switch has no permission for it; name a namespace of its own user, or give it CAP_SYS_ADMIN and \
                            CAP_NET_ADMIN. Under systemd, also turn RestrictNamespaces= off"
                    .to_owned()
            }
            Errno::EXIST => format!("it has an interface {name} already; choose another with ifname="),
            Errno::INVAL => "it is not a network namespace; name one like /proc/PID/ns/net".to_owned(),
            Errno::NOSPC => {
                "this user may have no more namespaces; raise the sysctl user.max_net_namespaces".to_owned()
            }
            _ => error.to_string(),
        })
    };
    // SAFETY: the table of descriptors stays shared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.map_err(explain)?;
    let device = tap::make(&name).map_err(io::Error::other)?;
    let mut change =
        RouteChange::of_link(index_of(&name)?).with(libc::IFLA_NET_NS_FD, &namespace.as_raw_fd().to_ne_bytes());
    if let Some(mac) = request.mac {
        change = change.with(libc::IFLA_ADDRESS, &mac);
    }
    if let Some(mtu) = request.mtu {
        change = change.with(libc::IFLA_MTU, &u32::from(mtu).to_ne_bytes());
    }
    change.make().map_err(explain)?;
    move_into_link_name_space(namespace, Some(LinkNameSpaceType::Network)).map_err(explain)?;
    name.bring_up()?;
    Ok(device)
}

fn index_of(name: &InterfaceName) -> io::Result<u32> {
    Ok(rustix::net::netdevice::name_to_index(netlink::socket()?, &name.to_string())?)
}

pub fn add_address(name: &InterfaceName, address: Ipv4Addr, prefix_len: u8) -> io::Result<()> {
    Ok(RouteChange::of_address(index_of(name)?, prefix_len).with(libc::IFA_LOCAL, &address.octets()).make()?)
}

/// It replaces any other. Without a router, every address is taken to be on the link.
pub fn add_default_route(name: &InterfaceName, router: Option<Ipv4Addr>) -> io::Result<()> {
    let change = RouteChange::of_default_route().with(libc::RTA_OIF, &index_of(name)?.to_ne_bytes());
    Ok(router.into_iter().fold(change, |change, router| change.with(libc::RTA_GATEWAY, &router.octets())).make()?)
}
