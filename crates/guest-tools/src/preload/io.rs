//! The C library's many ways to read and to write.

use std::ffi::{c_int, c_uint, c_void};
use std::time::{Duration, Instant};

use libc::{iovec, mmsghdr, msghdr, sockaddr, socklen_t};

use crate::buffers::{UserBuffers, one_buffer};
use crate::carried::CarriedSocket;
use crate::escapes::escape;
use crate::names::{GivenName, WantedName, as_v4};
use crate::next::{CallResult, to_c};
use crate::opening::note_unconnected;
use crate::replace::leave_lane;
use crate::table::{self, mark};

/// `list` and `count` are as a program has passed them.
#[inline]
fn transfer(list: *const iovec, count: usize, work: impl FnOnce(UserBuffers<'_>) -> CallResult<usize>) -> isize {
    if count > libc::UIO_MAXIOV as usize {
        return to_c(Err(rustix::io::Errno::INVAL));
    }
    // SAFETY: the program vouches for its buffers.
    to_c(work(unsafe { UserBuffers::new(list, count) }).map(|len| len as isize))
}

/// Also says whether a datagram was cut short.
#[inline]
fn receive(socket: &CarriedSocket, fd: c_int, list: *const iovec, count: usize, flags: c_int) -> (isize, bool) {
    let mut is_cut = false;
    let result = transfer(list, count, |buffers| {
        let len = socket.receive(fd, buffers, flags)?;
        is_cut = len > buffers.len();
        Ok(if is_cut && flags & libc::MSG_TRUNC == 0 { buffers.len() } else { len })
    });
    (result, is_cut)
}

fn name_sender(socket: &CarriedSocket, name: WantedName) {
    name.write(socket.is_udp().then(|| socket.peer_name()));
}

#[unsafe(no_mangle)]
extern "C-unwind" fn read(fd: c_int, buffer: *mut c_void, len: usize) -> isize {
    let Some(socket) = table::carried(fd) else { return next!(read(fd, buffer, len)) };
    receive(&socket, fd, &one_buffer(buffer, len), 1, 0).0
}

#[unsafe(no_mangle)]
extern "C-unwind" fn readv(fd: c_int, list: *const iovec, count: c_int) -> isize {
    let Some(socket) = table::carried(fd) else { return next!(readv(fd, list, count)) };
    receive(&socket, fd, list, count as usize, 0).0
}

#[unsafe(no_mangle)]
extern "C-unwind" fn recv(fd: c_int, buffer: *mut c_void, len: usize, flags: c_int) -> isize {
    recvfrom(fd, buffer, len, flags, std::ptr::null_mut(), std::ptr::null_mut())
}

#[unsafe(no_mangle)]
extern "C-unwind" fn recvfrom(
    fd: c_int,
    buffer: *mut c_void,
    len: usize,
    flags: c_int,
    name: *mut sockaddr,
    name_len: *mut socklen_t,
) -> isize {
    let Some(socket) = table::carried(fd) else { return next!(recvfrom(fd, buffer, len, flags, name, name_len)) };
    let (result, _) = receive(&socket, fd, &one_buffer(buffer, len), 1, flags);
    if result >= 0 {
        name_sender(&socket, WantedName(name, name_len));
    }
    result
}

#[unsafe(no_mangle)]
extern "C-unwind" fn recvmsg(fd: c_int, message: Option<&mut msghdr>, flags: c_int) -> isize {
    let (socket, message) = match (table::carried(fd), message) {
        (Some(socket), Some(message)) => (socket, message),
        (_, message) => return next!(recvmsg(fd, message, flags)),
    };
    let (result, is_cut) = receive(&socket, fd, message.msg_iov, message.msg_iovlen, flags);
    if result >= 0 {
        name_sender(&socket, WantedName(message.msg_name.cast(), &raw mut message.msg_namelen));
        message.msg_controllen = 0;
        message.msg_flags = if is_cut { libc::MSG_TRUNC } else { 0 };
    }
    result
}

// Fortified programs call these three. The C library ends a program whose buffer is too short.
#[unsafe(no_mangle)]
extern "C-unwind" fn __read_chk(fd: c_int, buffer: *mut c_void, len: usize, room: usize) -> isize {
    if len <= room { read(fd, buffer, len) } else { next!(__read_chk(fd, buffer, len, room)) }
}

#[unsafe(no_mangle)]
extern "C-unwind" fn __recv_chk(fd: c_int, buffer: *mut c_void, len: usize, room: usize, flags: c_int) -> isize {
    if len <= room { recv(fd, buffer, len, flags) } else { next!(__recv_chk(fd, buffer, len, room, flags)) }
}

#[unsafe(no_mangle)]
extern "C-unwind" fn __recvfrom_chk(
    fd: c_int,
    buffer: *mut c_void,
    len: usize,
    room: usize,
    flags: c_int,
    name: *mut sockaddr,
    name_len: *mut socklen_t,
) -> isize {
    match len <= room {
        true => recvfrom(fd, buffer, len, flags, name, name_len),
        false => next!(__recvfrom_chk(fd, buffer, len, room, flags, name, name_len)),
    }
}

#[unsafe(no_mangle)]
extern "C-unwind" fn write(fd: c_int, buffer: *const c_void, len: usize) -> isize {
    let Some(socket) = table::carried(fd) else { return next!(write(fd, buffer, len)) };
    transfer(&one_buffer(buffer, len), 1, |buffers| socket.send(fd, buffers, 0))
}

#[unsafe(no_mangle)]
extern "C-unwind" fn writev(fd: c_int, list: *const iovec, count: c_int) -> isize {
    let Some(socket) = table::carried(fd) else { return next!(writev(fd, list, count)) };
    transfer(list, count as usize, |buffers| socket.send(fd, buffers, 0))
}

#[unsafe(no_mangle)]
extern "C-unwind" fn send(fd: c_int, buffer: *const c_void, len: usize, flags: c_int) -> isize {
    sendto(fd, buffer, len, flags, std::ptr::null(), 0)
}

/// Takes a UDP socket off its lane if that cannot send this. TCP ignores a destination.
fn check_datagram(fd: c_int, name: GivenName, is_plain: bool) {
    if table::has(fd, mark::FRESH_UDP) {
        note_unconnected(fd, "to", name.read());
    }
    if (!is_plain || !name.0.is_null())
        && let Some(socket) = table::carried(fd).filter(|socket| socket.is_udp())
        && (!is_plain || name.read().and_then(as_v4) != Some(socket.ends.peer))
    {
        leave_lane(fd, "its program sends to others, or with options");
    }
}

#[unsafe(no_mangle)]
extern "C-unwind" fn sendto(
    fd: c_int,
    buffer: *const c_void,
    len: usize,
    flags: c_int,
    name: *const sockaddr,
    name_len: socklen_t,
) -> isize {
    check_datagram(fd, GivenName(name, name_len), flags & libc::MSG_MORE == 0);
    let Some(socket) = table::carried(fd) else { return next!(sendto(fd, buffer, len, flags, name, name_len)) };
    transfer(&one_buffer(buffer, len), 1, |buffers| socket.send(fd, buffers, flags))
}

#[unsafe(no_mangle)]
extern "C-unwind" fn sendmsg(fd: c_int, message: Option<&msghdr>, flags: c_int) -> isize {
    let Some(message) = message else { return next!(sendmsg(fd, message, flags)) };
    let is_plain = message.msg_controllen == 0 && flags & libc::MSG_MORE == 0;
    check_datagram(fd, GivenName(message.msg_name.cast(), message.msg_namelen), is_plain);
    let Some(socket) = table::carried(fd) else {
        release_passed(message);
        return next!(sendmsg(fd, message, flags));
    };
    transfer(message.msg_iov, message.msg_iovlen, |buffers| socket.send(fd, buffers, flags))
}

/// The process that gets a descriptor may lack this library.
fn release_passed(message: &msghdr) {
    // SAFETY: the program vouches for its control data, within which these macros stay.
    let mut header = unsafe { libc::CMSG_FIRSTHDR(message) };
    // SAFETY: as above.
    while let Some(control) = unsafe { header.as_ref() }.filter(|it| it.cmsg_len <= message.msg_controllen) {
        let is_rights = (control.cmsg_level, control.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS);
        let count = if is_rights {
            control.cmsg_len.saturating_sub(size_of::<libc::cmsghdr>()) / size_of::<c_int>()
        } else {
            0
        };
        for index in 0..count {
            // SAFETY: the entry holds that many numbers.
            let passed = unsafe { libc::CMSG_DATA(header).cast::<c_int>().add(index).read_unaligned() };
            table::unmark(passed, mark::FRESH);
            leave_lane(passed, "its program has passed it to another");
        }
        // SAFETY: as above.
        header = unsafe { libc::CMSG_NXTHDR(message, header) };
    }
}

/// Transfers messages one by one, as `sendmmsg` and `recvmmsg` do.
fn each_message(list: *mut mmsghdr, count: c_uint, mut transfer: impl FnMut(usize, &mut msghdr) -> isize) -> c_int {
    for index in 0..count.min(libc::UIO_MAXIOV as c_uint) as usize {
        // SAFETY: the program vouches for its list.
        let message = unsafe { &mut *list.add(index) };
        match transfer(index, &mut message.msg_hdr) {
            len @ 0.. => message.msg_len = len as c_uint,
            _ => return if index == 0 { -1 } else { index as c_int },
        }
    }
    count.min(libc::UIO_MAXIOV as c_uint) as c_int
}

#[unsafe(no_mangle)]
extern "C-unwind" fn sendmmsg(fd: c_int, list: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int {
    if !table::carried(fd).is_some_and(|socket| socket.is_udp()) {
        escape(fd.into());
        return next!(sendmmsg(fd, list, count, flags));
    }
    each_message(list, count, |_, message| sendmsg(fd, Some(message), flags))
}

#[unsafe(no_mangle)]
extern "C-unwind" fn recvmmsg(
    fd: c_int,
    list: *mut mmsghdr,
    count: c_uint,
    flags: c_int,
    timeout: Option<&mut libc::timespec>,
) -> c_int {
    if !table::carried(fd).is_some_and(|socket| socket.is_udp()) {
        escape(fd.into());
        return next!(recvmmsg(fd, list, count, flags, timeout));
    }
    // As in Linux, the time is looked at only between datagrams.
    let start = Instant::now();
    let time = timeout.map(|it| Duration::new(it.tv_sec as u64, it.tv_nsec as u32 % 1_000_000_000));
    each_message(list, count, |index, message| {
        let hurries = index > 0 && (flags & libc::MSG_WAITFORONE != 0 || time.is_some_and(|it| start.elapsed() >= it));
        recvmsg(fd, Some(message), flags & !libc::MSG_WAITFORONE | if hurries { libc::MSG_DONTWAIT } else { 0 })
    })
}
