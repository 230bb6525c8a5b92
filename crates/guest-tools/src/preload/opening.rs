//! How a socket comes to be carried: as it connects, or as it is accepted.

use std::ffi::c_int;
use std::net::{SocketAddr, SocketAddrV4};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use libc::{sockaddr, socklen_t};
use rustix::io::{Errno, fcntl_dupfd_cloexec, fcntl_getfd};
use rustix::net::sockopt::{ipv6_v6only, socket_acceptconn};
use rustix::net::{SocketAddrAny, getsockname};
use rustix::process::{Resource, getrlimit};
use vuswitch_guest_abi::agent::LaneProtocol;
use vuswitch_guest_abi::local::{AgentReply, MARKER_ADDRESS, ProgramRequest};

use crate::agent::{ask, note};
use crate::carried::CarriedSocket;
use crate::names::{GivenName, WantedName, as_v4};
use crate::next::{CallResult, borrow, keeping_errno, to_c};
use crate::replace::{kernel_socket, leave_lane, replace};
use crate::spin::may_block;
use crate::table::{self, mark};

const DNS_PORT: u16 = 53;

#[unsafe(no_mangle)]
extern "C-unwind" fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int {
    let fd: c_int = next!(socket(family, kind, protocol));
    table::forget(fd);
    match (family, kind & !(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK), protocol) {
        (libc::AF_INET | libc::AF_INET6, libc::SOCK_STREAM, 0 | libc::IPPROTO_TCP) => {
            table::add_mark(fd, mark::FRESH_TCP)
        }
        (libc::AF_INET | libc::AF_INET6, libc::SOCK_DGRAM, 0 | libc::IPPROTO_UDP) => {
            table::add_mark(fd, mark::FRESH_UDP)
        }
        _ => {}
    }
    fd
}

fn local_address(fd: c_int) -> Option<SocketAddr> {
    getsockname(borrow(fd)).ok()?.try_into().ok()
}

fn leaves_guest(address: SocketAddr) -> bool {
    !address.ip().to_canonical().is_loopback()
}

/// For a UDP socket that is used without one peer.
pub fn note_unconnected(fd: c_int, what: &str, address: Option<SocketAddr>) {
    if table::has(fd, mark::FRESH_UDP)
        && let Some(address) = address
    {
        table::unmark(fd, mark::FRESH);
        if leaves_guest(address) {
            note(
                format!("udp {what} {address}"),
                "nic",
                "only a UDP socket that connects before all else takes a lane",
            );
        }
    }
}

#[unsafe(no_mangle)]
extern "C-unwind" fn bind(fd: c_int, name: *const sockaddr, len: socklen_t) -> c_int {
    if table::has(fd, mark::FRESH_UDP) {
        note_unconnected(fd, "at", GivenName(name, len).read());
    }
    next!(bind(fd, name, len))
}

/// Asks the agent for a lane, with the kernel's socket as the model. Returns its vsock too.
fn ask_for_lane(fd: c_int, request: &ProgramRequest, is_v6: bool) -> Option<(Arc<CarriedSocket>, OwnedFd)> {
    let (AgentReply::Lane(ends), descriptors) =
        ask(request, matches!(request, ProgramRequest::Claim).then(|| borrow(fd)))?
    else {
        return None;
    };
    let [memory, vsock] = descriptors.try_into().ok()?;
    let socket = CarriedSocket::map(memory, &vsock, ends, is_v6)?;
    socket.prepare();
    keeping_errno(|| socket.inherit_options(fd));
    Some((Arc::new(socket), vsock))
}

/// `None`: it stays with the kernel.
fn lane_destination(fd: c_int, protocol: LaneProtocol, to: SocketAddr) -> Option<SocketAddrV4> {
    let local = local_address(fd).filter(|local| local.is_ipv6() == to.is_ipv6())?;
    let reason = match as_v4(to) {
        _ if !leaves_guest(to) || to.ip().to_canonical().is_unspecified() || to.port() == 0 => return None,
        None => "lanes carry no IPv6",
        Some(_) if to.is_ipv6() && ipv6_v6only(borrow(fd)) != Ok(false) => return None,
        Some(to) if to.ip().is_multicast() || to.ip().is_broadcast() => "lanes carry no multicast",
        Some(_) if local.port() != 0 || !local.ip().is_unspecified() => "its program has bound it to an address",
        Some(to) if protocol == LaneProtocol::Udp && to.port() == DNS_PORT => {
            "a lane would cost a query more than it saves"
        }
        to => return to,
    };
    note(format!("{} to {to}", if protocol == LaneProtocol::Tcp { "tcp" } else { "udp" }), "nic", reason);
    None
}

fn connect_lane(fd: c_int, protocol: LaneProtocol, to: SocketAddr) -> Option<CallResult<()>> {
    let request = ProgramRequest::Connect { protocol, to: lane_destination(fd, protocol, to)? };
    let (socket, vsock) = ask_for_lane(fd, &request, to.is_ipv6())?;
    if !may_block(fd, 0) && protocol == LaneProtocol::Tcp {
        return Some(replace(fd, vsock, Some(socket)).and(Err(Errno::INPROGRESS)));
    }
    Some(replace(fd, vsock, Some(socket.clone())).and_then(|()| await_connection(fd, &socket, Errno::INPROGRESS)))
}

/// After a failure, the program has a socket with which it can try again.
fn await_connection(fd: c_int, socket: &CarriedSocket, if_pending: Errno) -> CallResult<()> {
    match socket.await_open(fd, 0) {
        Err(Errno::AGAIN) => Err(if_pending),
        Err(error) if error != Errno::INTR => {
            replace(fd, kernel_socket(socket)?, None)?;
            table::add_mark(fd, mark::FRESH_TCP);
            Err(error)
        }
        outcome => outcome,
    }
}

#[unsafe(no_mangle)]
extern "C-unwind" fn connect(fd: c_int, name: *const sockaddr, len: socklen_t) -> c_int {
    match table::carried(fd) {
        Some(socket) if socket.is_udp() => leave_lane(fd, "its program has connected it anew"),
        Some(socket) => {
            let outcome = await_connection(fd, &socket, Errno::ALREADY);
            // As with TCP, the first call that finds it connected succeeds.
            return to_c(
                outcome
                    .and_then(|()| if table::has(fd, mark::CONNECTING) { Ok(0) } else { Err(Errno::ISCONN) })
                    .inspect(|_| table::unmark(fd, mark::CONNECTING)),
            );
        }
        None => {}
    }
    if table::has(fd, mark::FRESH) && table::is_ours() {
        let protocol = if table::has(fd, mark::FRESH_TCP) { LaneProtocol::Tcp } else { LaneProtocol::Udp };
        table::unmark(fd, mark::FRESH);
        if let Some(outcome) = GivenName(name, len).read().and_then(|to| connect_lane(fd, protocol, to)) {
            table::add_mark(
                fd,
                if matches!(outcome, Err(Errno::INPROGRESS | Errno::INTR)) { mark::CONNECTING } else { 0 },
            );
            return to_c(outcome.map(|()| 0));
        }
    }
    next!(connect(fd, name, len))
}

/// Tells the agent of a listener that other guests could reach.
fn announce(fd: c_int, is_proven: bool) {
    let mut defers: c_int = 0;
    let mut len = size_of::<c_int>() as socklen_t;
    let read: c_int = keeping_errno(|| {
        next!(getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT, &raw mut defers, &raw mut len))
    });
    if read == 0
        && defers == 0
        && local_address(fd).is_some_and(leaves_guest)
        && socket_acceptconn(borrow(fd)) == Ok(true)
    {
        ask(&ProgramRequest::Listen { is_proven }, Some(borrow(fd)));
    }
}

#[unsafe(no_mangle)]
extern "C-unwind" fn listen(fd: c_int, backlog: c_int) -> c_int {
    let result: c_int = next!(listen(fd, backlog));
    table::unmark(fd, mark::FRESH);
    if result == 0 {
        announce(fd, table::has(fd, mark::PROVEN));
    }
    result
}

/// A claim takes four descriptors for a moment. Its caller would be lost if it were accepted without them.
fn lacks_descriptors(listener: c_int) -> bool {
    const NEEDED: usize = 4;
    let limit = getrlimit(Resource::Nofile).current.and_then(|limit| c_int::try_from(limit).ok()).unwrap_or(c_int::MAX);
    let is_near = (limit - NEEDED as c_int..limit).any(|fd| fd < 0 || fcntl_getfd(borrow(fd)).is_ok());
    let spare = || [(); NEEDED].map(|()| fcntl_dupfd_cloexec(borrow(listener), 0));
    is_near && local_address(listener).is_some_and(leaves_guest) && spare().iter().any(Result::is_err)
}

#[unsafe(no_mangle)]
extern "C-unwind" fn accept(listener: c_int, name: *mut sockaddr, len: *mut socklen_t) -> c_int {
    accept4(listener, name, len, 0)
}

#[unsafe(no_mangle)]
extern "C-unwind" fn accept4(listener: c_int, name: *mut sockaddr, len: *mut socklen_t, flags: c_int) -> c_int {
    if table::fits(listener) && !table::has(listener, mark::PROVEN) {
        table::add_mark(listener, mark::PROVEN);
        announce(listener, true);
    }
    loop {
        if lacks_descriptors(listener) {
            return to_c(Err(Errno::MFILE));
        }
        // SAFETY: all zeroes are a valid address.
        let mut storage: libc::sockaddr_storage = unsafe { std::mem::zeroed() };
        let mut stored = size_of_val(&storage) as socklen_t;
        let fd: c_int = next!(accept4(listener, &raw mut storage, &raw mut stored, flags));
        if fd < 0 {
            return fd;
        }
        table::forget(fd);
        let peer = GivenName((&raw const storage).cast(), stored).read();
        let Some(marker) = peer.filter(|&peer| as_v4(peer).is_some_and(|peer| *peer.ip() == MARKER_ADDRESS)) else {
            // SAFETY: the kernel has written an address of that length.
            WantedName(name, len).write(Some(unsafe { SocketAddrAny::read((&raw const storage).cast(), stored) }));
            return fd;
        };
        // SAFETY: the kernel has just given it to us.
        let accepted = unsafe { OwnedFd::from_raw_fd(fd) };
        let lane = table::fits(fd).then(|| ask_for_lane(fd, &ProgramRequest::Claim, marker.is_ipv6())).flatten();
        // One that is too late has been given up, and its caller may be next, by the NIC.
        if let Some((socket, vsock)) = lane
            && replace(accepted.as_raw_fd(), vsock, Some(socket.clone())).is_ok()
        {
            WantedName(name, len).write(Some(socket.peer_name()));
            return std::os::fd::IntoRawFd::into_raw_fd(accepted);
        }
    }
}
