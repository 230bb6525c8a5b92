//! Puts another socket under a program's descriptor, so that the program does not notice.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::Arc;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use rustix::io::{DupFlags, FdFlags, dup3, fcntl_getfd};
use rustix::net::sockopt::{Timeout, set_socket_timeout, socket_timeout};
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, connect, socket_with};

use crate::agent::note;
use crate::carried::CarriedSocket;
use crate::next::{CallResult, borrow, keeping_errno};
use crate::table;

/// It gets the flags, the timeouts and the epoll entries of the one that it replaces.
pub fn replace(fd: c_int, new: OwnedFd, carried: Option<Arc<CarriedSocket>>) -> CallResult<()> {
    let old = borrow(fd);
    fcntl_setfl(&new, fcntl_getfl(old)? & OFlags::NONBLOCK)?;
    for direction in [Timeout::Recv, Timeout::Send] {
        set_socket_timeout(&new, direction, socket_timeout(old, direction)?)?;
    }
    let flags = if fcntl_getfd(old)?.contains(FdFlags::CLOEXEC) { DupFlags::CLOEXEC } else { DupFlags::empty() };
    let entries = table::entries(fd);
    let entries: Vec<_> =
        entries.iter().flat_map(|all| all.iter()).filter(|it| epoll::delete(borrow(it.epoll), old).is_ok()).collect();
    // SAFETY: the program has this descriptor open, and it is not closed here.
    let mut place = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(fd) });
    dup3(&new, &mut place, flags)?;
    if table::is_ours() {
        table::set_carried(fd, carried);
    }
    entries.into_iter().try_for_each(|it| {
        epoll::add(borrow(it.epoll), old, EventData::new_u64(it.data), EventFlags::from_bits_retain(it.events))
    })
}

/// An address as a socket of that family has it.
pub fn in_family(address: SocketAddrV4, is_v6: bool) -> SocketAddr {
    if is_v6 { (address.ip().to_ipv6_mapped(), address.port()).into() } else { address.into() }
}

/// A new socket of the kernel's, of the kind that the program had asked for.
pub fn kernel_socket(socket: &CarriedSocket) -> CallResult<OwnedFd> {
    let family = if socket.is_v6 { AddressFamily::INET6 } else { AddressFamily::INET };
    socket_with(
        family,
        if socket.is_udp() { SocketType::DGRAM } else { SocketType::STREAM },
        SocketFlags::CLOEXEC,
        None,
    )
}

/// For a descriptor that is about to be used in a way that a lane does not serve. UDP goes back to the NIC, and TCP
/// goes plain.
pub fn leave_lane(fd: c_int, reason: &str) {
    let Some(socket) = table::carried(fd).filter(|socket| socket.is_at(fd)) else { return };
    let back_to_nic = || {
        let new = kernel_socket(&socket)?;
        // Another socket may have the port by now.
        let _ =
            bind(&new, &in_family(SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, socket.ends.local.port()), socket.is_v6));
        // Without a route, the program's next send fails.
        let _ = connect(&new, &in_family(socket.ends.peer, socket.is_v6));
        note(format!("udp to {}", socket.ends.peer), "nic", reason);
        replace(fd, new, None)
    };
    keeping_errno(|| if socket.is_udp() { back_to_nic().unwrap_or(()) } else { socket.go_plain(fd, reason) });
}
