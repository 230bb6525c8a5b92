//! Keeps the table true as descriptors are copied and closed.

use std::ffi::{c_int, c_uint, c_void};

use crate::replace::leave_lane;
use crate::table::{self, mark};

/// Call before a descriptor is copied. `to` is its new number, if that is known.
fn before_copy(fd: c_int, to: Option<c_int>) {
    table::unmark(fd, mark::FRESH);
    if table::has(fd, mark::CARRIED) {
        match to {
            // The C library reads and writes these out of our sight.
            Some(0..=2) => leave_lane(fd, "its program has made it a standard stream"),
            _ if !table::is_ours() => leave_lane(fd, "its program has started another with it"),
            _ if table::carried(fd).is_some_and(|socket| socket.is_udp()) => {
                leave_lane(fd, "its program has copied its descriptor")
            }
            _ => {}
        }
    }
}

/// Returns `copy`, as the call that has made it did.
fn after_copy(fd: c_int, copy: c_int) -> c_int {
    if copy >= 0 && copy != fd {
        table::forget(copy);
        if let Some(socket) = table::carried(fd).filter(|_| table::is_ours()) {
            before_copy(fd, Some(copy));
            match table::fits(copy) {
                true => table::set_carried(copy, Some(socket)),
                false => leave_lane(fd, "its program has given it too high a number"),
            }
        }
    }
    copy
}

#[unsafe(no_mangle)]
extern "C-unwind" fn dup(fd: c_int) -> c_int {
    before_copy(fd, None);
    after_copy(fd, next!(dup(fd)))
}

#[unsafe(no_mangle)]
extern "C-unwind" fn dup2(fd: c_int, to: c_int) -> c_int {
    before_copy(fd, Some(to));
    after_copy(fd, next!(dup2(fd, to)))
}

#[unsafe(no_mangle)]
extern "C-unwind" fn dup3(fd: c_int, to: c_int, flags: c_int) -> c_int {
    before_copy(fd, Some(to));
    after_copy(fd, next!(dup3(fd, to, flags)))
}

#[unsafe(no_mangle)]
extern "C-unwind" fn fcntl(fd: c_int, command: c_int, argument: *mut c_void) -> c_int {
    if ![libc::F_DUPFD, libc::F_DUPFD_CLOEXEC].contains(&command) {
        return next!(fcntl(fd, command, argument));
    }
    before_copy(fd, None);
    after_copy(fd, next!(fcntl(fd, command, argument)))
}

#[unsafe(no_mangle)]
extern "C-unwind" fn fcntl64(fd: c_int, command: c_int, argument: *mut c_void) -> c_int {
    fcntl(fd, command, argument)
}

#[unsafe(no_mangle)]
extern "C-unwind" fn close(fd: c_int) -> c_int {
    table::forget(fd);
    next!(close(fd))
}

pub fn forget_range(first: c_uint, last: c_uint, flags: c_uint) {
    if flags & libc::CLOSE_RANGE_CLOEXEC == 0 {
        table::marked().filter(|&fd| (first..=last).contains(&(fd as c_uint))).for_each(table::forget);
    }
}

#[unsafe(no_mangle)]
extern "C-unwind" fn close_range(first: c_uint, last: c_uint, flags: c_uint) -> c_int {
    forget_range(first, last, flags);
    next!(close_range(first, last, flags))
}

#[unsafe(no_mangle)]
extern "C-unwind" fn closefrom(first: c_int) {
    forget_range(first.max(0) as c_uint, c_uint::MAX, 0);
    next!(closefrom(first))
}
