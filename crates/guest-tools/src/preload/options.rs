//! Socket options. Those of TCP and IP mean nothing to a lane, but programs expect to set them and to read them back.

use std::ffi::{c_int, c_ulong, c_void};
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::Relaxed;

use libc::{IPPROTO_TCP, SOL_SOCKET, socklen_t};
use rustix::io::Errno;
use vuswitch_guest_abi::lane::{GuestFlags, RING_LEN, SwitchFlags};
use vuswitch_guest_abi::local::ProgramRequest;

use crate::agent::{ask, note};
use crate::carried::{CarriedSocket, RECEIVING, SENDING, StoredOption};
use crate::names::carried_or_inherited;
use crate::next::{CallResult, borrow, errno, to_c};
use crate::replace::{kernel_socket, leave_lane};
use crate::table::{self, mark};

type OptionName = (c_int, c_int);

/// A connection has these as its program's socket had them.
const INHERITED: [OptionName; 9] = [
    (SOL_SOCKET, libc::SO_SNDBUF),
    (SOL_SOCKET, libc::SO_RCVBUF),
    (SOL_SOCKET, libc::SO_KEEPALIVE),
    (SOL_SOCKET, libc::SO_REUSEADDR),
    (SOL_SOCKET, libc::SO_LINGER),
    (IPPROTO_TCP, libc::TCP_NODELAY),
    (IPPROTO_TCP, libc::TCP_KEEPIDLE),
    (IPPROTO_TCP, libc::TCP_KEEPINTVL),
    (IPPROTO_TCP, libc::TCP_KEEPCNT),
];
/// The vsock has these itself.
const OF_VSOCK: [OptionName; 3] =
    [(SOL_SOCKET, libc::SO_RCVTIMEO), (SOL_SOCKET, libc::SO_SNDTIMEO), (SOL_SOCKET, libc::SO_RCVLOWAT)];
const SEGMENT_LEN: c_int = 1460;

/// Whether it asks for something that only the guest's own stack does.
fn needs_kernel((level, name): OptionName) -> bool {
    use libc::*;
    match level {
        SOL_SOCKET => [
            SO_BINDTODEVICE,
            SO_BINDTOIFINDEX,
            SO_MARK,
            SO_RCVLOWAT,
            SO_ZEROCOPY,
            SO_TIMESTAMP,
            SO_TIMESTAMPNS,
            SO_TIMESTAMPING,
            SO_ATTACH_FILTER,
        ]
        .contains(&name),
        IPPROTO_TCP => [TCP_MD5SIG, TCP_MD5SIG_EXT, TCP_ULP, TCP_FASTOPEN_CONNECT, TCP_REPAIR].contains(&name),
        IPPROTO_IP => {
            [IP_TRANSPARENT, IP_OPTIONS, IP_TTL, IP_RECVERR, IP_PKTINFO, IP_UNICAST_IF, IP_BIND_ADDRESS_NO_PORT]
                .contains(&name)
        }
        _ => level == IPPROTO_UDP,
    }
}

fn read_option(fd: c_int, (level, name): OptionName) -> CallResult<Vec<u8>> {
    let mut value = vec![0u8; 512];
    let mut len = if (level, name) == (IPPROTO_TCP, libc::TCP_INFO) { value.len() as socklen_t } else { 64 };
    let result: c_int = next!(getsockopt(fd, level, name, value.as_mut_ptr(), &raw mut len));
    value.truncate(len as usize);
    if result == 0 { Ok(value) } else { Err(errno()) }
}

impl CarriedSocket {
    /// `fd` is the kernel's socket that it is about to replace.
    pub fn inherit_options(&self, fd: c_int) {
        INHERITED
            .into_iter()
            .filter_map(|name| Some((name, read_option(fd, name).ok()?)))
            .for_each(|it| self.store(&it));
    }

    fn store(&self, option: &StoredOption) {
        if option.0 == (SOL_SOCKET, libc::SO_LINGER) {
            let resets = option.1.split_at_checked(4).is_some_and(|(on, time)| on != [0; 4] && time == [0; 4]);
            self.rings.set_guest_flag(GuestFlags::RESETS_AT_CLOSE, resets);
        }
        self.options
            .rcu(|all| all.iter().filter(|other| other.0 != option.0).chain([option]).cloned().collect::<Vec<_>>());
    }

    fn option(&self, fd: c_int, name: OptionName) -> CallResult<Vec<u8>> {
        let number = |number: c_int| Ok(number.to_ne_bytes().to_vec());
        if let Some((_, value)) = self.options.load().iter().find(|it| it.0 == name) {
            return Ok(value.clone());
        }
        match name {
            (SOL_SOCKET, libc::SO_ERROR) => {
                let error = read_option(fd, name)?;
                match self.rings.switch_flags().contains(SwitchFlags::CONNECTED) {
                    true => number(self.take_error(fd).map_or(0, Errno::raw_os_error)),
                    false if error != [0; 4] => number(self.connect_error().raw_os_error()),
                    false => Ok(error),
                }
            }
            (SOL_SOCKET, libc::SO_TYPE) => number(if self.is_udp() { libc::SOCK_DGRAM } else { libc::SOCK_STREAM }),
            (IPPROTO_TCP, libc::TCP_MAXSEG) if !self.is_udp() => number(SEGMENT_LEN),
            (libc::IPPROTO_IP, libc::IP_MTU) => number(SEGMENT_LEN + 40),
            _ => {
                let mut value = read_option(kernel_socket(self)?.as_raw_fd(), name)?;
                if name == (IPPROTO_TCP, libc::TCP_INFO) && self.await_open(fd, libc::MSG_DONTWAIT).is_ok() {
                    const ESTABLISHED: u8 = 1;
                    const CLOSE_WAIT: u8 = 8;
                    value[0] =
                        if self.rings.switch_flags().contains(SwitchFlags::ENDED) { CLOSE_WAIT } else { ESTABLISHED };
                }
                Ok(value)
            }
        }
    }
}

#[unsafe(no_mangle)]
extern "C-unwind" fn getsockopt(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    len: Option<&mut socklen_t>,
) -> c_int {
    let socket = if level == libc::AF_VSOCK || OF_VSOCK.contains(&(level, name)) { None } else { table::carried(fd) };
    let socket = socket.or_else(|| (level == IPPROTO_TCP).then(|| carried_or_inherited(fd)).flatten());
    let Some((socket, room)) = socket.zip(len.as_deref().copied()) else {
        return next!(getsockopt(fd, level, name, value, len));
    };
    to_c(socket.option(fd, (level, name)).map(|answer| {
        let fitting = answer.len().min(room as usize);
        // SAFETY: the program vouches for that many bytes.
        unsafe { std::ptr::copy_nonoverlapping(answer.as_ptr(), value.cast(), fitting) };
        len.into_iter().for_each(|len| *len = fitting as socklen_t);
        0
    }))
}

#[unsafe(no_mangle)]
extern "C-unwind" fn setsockopt(fd: c_int, level: c_int, name: c_int, value: *const c_void, len: socklen_t) -> c_int {
    let option = (level, name);
    if needs_kernel(option) && table::has(fd, mark::FRESH) {
        table::unmark(fd, mark::FRESH);
        note("a socket".into(), "nic", &format!("its program has set option {name} of level {level}"));
    }
    if needs_kernel(option) && table::carried(fd).is_some_and(|it| it.is_udp() || OF_VSOCK.contains(&option)) {
        leave_lane(fd, "its program has set an option that lanes lack");
    }
    if option == (IPPROTO_TCP, libc::TCP_DEFER_ACCEPT) {
        // A marker sends nothing, so it would not be accepted.
        table::add_mark(fd, mark::PROVEN);
        ask(&ProgramRequest::Withdraw, Some(borrow(fd)));
        note("a listener".into(), "nic", "its program has set TCP_DEFER_ACCEPT");
    }
    let socket = if level == IPPROTO_TCP { carried_or_inherited(fd) } else { table::carried(fd) };
    let Some(socket) = socket.filter(|_| !OF_VSOCK.contains(&option)) else {
        return next!(setsockopt(fd, level, name, value, len));
    };
    let set = || {
        if option == (SOL_SOCKET, libc::SO_ZEROCOPY) || option == (IPPROTO_TCP, libc::TCP_ULP) {
            return Err(Errno::OPNOTSUPP);
        }
        // The kernel checks the value, and says how it would read.
        let Ok(scratch) = kernel_socket(&socket) else {
            // SAFETY: the program vouches for that many bytes.
            socket.store(&(option, unsafe { std::slice::from_raw_parts(value.cast(), len as usize) }.to_vec()));
            return Ok(0);
        };
        let result: c_int = next!(setsockopt(scratch.as_raw_fd(), level, name, value, len));
        if result != 0 {
            return Err(errno());
        }
        read_option(scratch.as_raw_fd(), option).into_iter().for_each(|value| socket.store(&(option, value)));
        Ok(0)
    };
    to_c(set())
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    let socket = [libc::FIONREAD, libc::TIOCOUTQ].contains(&request).then(|| table::carried(fd)).flatten();
    let Some(socket) = socket else { return next!(ioctl(fd, request, argument)) };
    let len = if request == libc::FIONREAD { socket.readable_len(fd) } else { Ok(RING_LEN - socket.rings.room()) };
    // SAFETY: both requests take the place of an integer.
    to_c(len.map(|len| unsafe { argument.cast::<c_int>().write(len as c_int) }).map(|()| 0))
}

#[unsafe(no_mangle)]
extern "C-unwind" fn shutdown(fd: c_int, how: c_int) -> c_int {
    let socket = table::carried(fd);
    // Under the lock, so that no write slips into the ring behind the end.
    let _lock = socket.as_ref().map(|socket| socket.lock(fd, SENDING));
    let result: c_int = next!(shutdown(fd, how));
    if let Some(socket) = socket.as_ref().filter(|_| result == 0) {
        socket.area().is_shut[SENDING].fetch_or(how != libc::SHUT_RD, Relaxed);
        socket.area().is_shut[RECEIVING].fetch_or(how != libc::SHUT_WR, Relaxed);
    }
    result
}
