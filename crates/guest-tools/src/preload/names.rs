//! Addresses, as programs pass them and ask for them.

use std::ffi::c_int;
use std::net::{SocketAddr, SocketAddrV4};
use std::sync::Arc;

use libc::{sockaddr, socklen_t};
use rustix::io::Errno;
use rustix::net::sockopt::socket_domain;
use rustix::net::{AddressFamily, SocketAddrAny};
use vuswitch_guest_abi::local::{AgentReply, ProgramRequest};

use crate::agent::ask;
use crate::carried::CarriedSocket;
use crate::next::{borrow, to_c};
use crate::replace::in_family;
use crate::table;

/// An address that a program has passed, with its length.
#[derive(Clone, Copy)]
pub struct GivenName(pub *const sockaddr, pub socklen_t);

/// Where a program wants an address, with the place of its length.
#[derive(Clone, Copy)]
pub struct WantedName(pub *mut sockaddr, pub *mut socklen_t);

impl GivenName {
    /// `None` for one that is not of IP.
    pub fn read(self) -> Option<SocketAddr> {
        let shortest = size_of::<libc::sockaddr_in>() as socklen_t;
        if self.0.is_null() || !(shortest..=size_of::<libc::sockaddr_storage>() as socklen_t).contains(&self.1) {
            return None;
        }
        // SAFETY: the program vouches for that many bytes, which hold at least a family.
        let address = unsafe { SocketAddrAny::read(self.0.cast(), self.1) };
        let is_whole =
            address.address_family() != AddressFamily::INET6 || self.1 as usize >= size_of::<libc::sockaddr_in6>();
        is_whole.then(|| address.try_into().ok()).flatten()
    }
}

/// The IPv4 address that it stands for, mapped or not.
pub fn as_v4(address: SocketAddr) -> Option<SocketAddrV4> {
    match SocketAddr::new(address.ip().to_canonical(), address.port()) {
        SocketAddr::V4(address) => Some(address),
        SocketAddr::V6(_) => None,
    }
}

impl WantedName {
    /// It is cut short if it does not fit, as by the kernel.
    pub fn write(self, address: Option<SocketAddrAny>) {
        if self.0.is_null() || self.1.is_null() {
            return;
        }
        let (start, len) =
            address.as_ref().map_or((std::ptr::dangling(), 0), |it| (it.as_ptr().cast::<u8>(), it.addr_len()));
        // SAFETY: the program vouches for the length's place, and for that many bytes.
        unsafe { std::ptr::copy_nonoverlapping(start, self.0.cast(), self.1.replace(len).min(len) as usize) };
    }
}

impl CarriedSocket {
    pub fn peer_name(&self) -> SocketAddrAny {
        in_family(self.ends.peer, self.is_v6).into()
    }
}

/// Like [`table::carried`], and also for a connection that came through `exec` or from another process.
pub fn carried_or_inherited(fd: c_int) -> Option<Arc<CarriedSocket>> {
    table::carried(fd).or_else(|| {
        let is_vsock = table::fits(fd) && socket_domain(borrow(fd)) == Ok(AddressFamily::VSOCK);
        let (AgentReply::Lane(ends), memory) = is_vsock.then(|| ask(&ProgramRequest::Adopt, Some(borrow(fd))))?? else {
            return None;
        };
        let socket = Arc::new(CarriedSocket::map(memory.first()?, borrow(fd), ends, false)?);
        table::set_carried(fd, Some(socket.clone()));
        Some(socket)
    })
}

#[unsafe(no_mangle)]
extern "C-unwind" fn getsockname(fd: c_int, name: *mut sockaddr, len: *mut socklen_t) -> c_int {
    let Some(socket) = carried_or_inherited(fd) else { return next!(getsockname(fd, name, len)) };
    WantedName(name, len).write(Some(in_family(socket.ends.local, socket.is_v6).into()));
    0
}

#[unsafe(no_mangle)]
extern "C-unwind" fn getpeername(fd: c_int, name: *mut sockaddr, len: *mut socklen_t) -> c_int {
    let Some(socket) = carried_or_inherited(fd) else { return next!(getpeername(fd, name, len)) };
    let is_open = socket.await_open(fd, libc::MSG_DONTWAIT).map_err(|_| Errno::NOTCONN);
    to_c(is_open.map(|()| WantedName(name, len).write(Some(socket.peer_name()))).map(|()| 0))
}
