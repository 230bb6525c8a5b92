//! `poll`, `select` and `epoll_wait`. Tokens make every wait right without these, which only add spinning.

use std::ffi::c_int;
use std::sync::Arc;
use std::time::{Duration, Instant};

use libc::{epoll_event, fd_set, nfds_t, pollfd, timeval};
use vuswitch_guest_abi::lane::GuestFlags;

use crate::carried::CarriedSocket;
use crate::spin::spin_time;
use crate::table::{self, EpollEntry, mark};

/// The carried sockets that a wait would read from, each with what names it in the wait.
struct AwaitedLanes<T>(Vec<(T, Arc<CarriedSocket>)>);

impl<T> AwaitedLanes<T> {
    /// `None`: the wait is the kernel's alone.
    fn among(sockets: impl Iterator<Item = (T, c_int)>) -> Option<Self> {
        let lanes = sockets.filter_map(|(name, fd)| Some((name, table::carried(fd).filter(|it| !it.is_plain())?)));
        (!spin_time().is_zero()).then(|| Self(lanes.collect())).filter(|lanes| !lanes.0.is_empty())
    }

    fn ready(&self) -> impl Iterator<Item = &T> {
        self.0.iter().filter(|(_, socket)| socket.has_ring_data()).map(|(name, _)| name)
    }

    fn set_patient(&self, is_patient: bool) {
        self.0.iter().for_each(|(_, socket)| socket.rings.set_guest_flag(GuestFlags::PATIENT, is_patient));
    }

    /// `look` waits in the kernel for so long, and adds the lanes that are `ready`. It returns what the call would.
    fn wait(&self, timeout: Option<Duration>, mut look: impl FnMut(Option<Duration>) -> c_int) -> c_int {
        let start = Instant::now();
        let time = spin_time().min(timeout.unwrap_or(Duration::MAX));
        self.set_patient(true);
        loop {
            match look(Some(Duration::ZERO)) {
                0 if start.elapsed() < time => std::hint::spin_loop(),
                0 => break,
                found => return found,
            }
        }
        self.set_patient(false);
        let left = timeout.map(|timeout| timeout.saturating_sub(start.elapsed()));
        if left == Some(Duration::ZERO) { 0 } else { look(left) }
    }
}

fn from_millis(millis: c_int) -> Option<Duration> {
    u64::try_from(millis).ok().map(Duration::from_millis)
}

fn to_millis(time: Option<Duration>) -> c_int {
    time.map_or(-1, |time| time.as_micros().div_ceil(1000) as c_int)
}

#[unsafe(no_mangle)]
extern "C-unwind" fn poll(list: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int {
    const READABLE: i16 = libc::POLLIN | libc::POLLRDNORM;
    // SAFETY: the program vouches for its list, and no two of these slices live at once.
    let entries = || unsafe { std::slice::from_raw_parts_mut(list, count as usize) };
    let readers =
        || entries().iter().enumerate().filter(|(_, it)| it.events & READABLE != 0).map(|(index, it)| (index, it.fd));
    let lanes = table::all_carried().filter(|_| count > 0).and_then(|_| AwaitedLanes::among(readers()));
    let Some(lanes) = lanes else { return next!(poll(list, count, timeout)) };
    lanes.wait(from_millis(timeout), |time| {
        let mut found: c_int = next!(poll(list, count, to_millis(time)));
        for &index in lanes.ready().filter(|_| found >= 0).collect::<Vec<_>>() {
            let entry = &mut entries()[index];
            found += c_int::from(entry.revents == 0);
            entry.revents |= entry.events & READABLE;
        }
        found
    })
}

#[unsafe(no_mangle)]
extern "C-unwind" fn select(
    count: c_int,
    readers: *mut fd_set,
    writers: *mut fd_set,
    others: *mut fd_set,
    timeout: Option<&mut timeval>,
) -> c_int {
    // SAFETY: the program's sets have at least that many bits, in words of 64, and no two of these slices live at once.
    let words = |set: *mut fd_set| unsafe {
        if set.is_null() {
            &mut [][..]
        } else {
            std::slice::from_raw_parts_mut(set.cast::<u64>(), (count.max(0) as usize).div_ceil(64))
        }
    };
    let is_read =
        |fd: c_int| fd < count && words(readers).get(fd as usize / 64).is_some_and(|word| word >> (fd % 64) & 1 != 0);
    let is_valid = timeout.as_ref().is_none_or(|it| it.tv_sec >= 0 && it.tv_usec >= 0);
    let carried = table::all_carried().filter(|_| is_valid && count <= libc::FD_SETSIZE as c_int);
    let lanes = carried.and_then(|all| AwaitedLanes::among(all.iter().filter(|&&fd| is_read(fd)).map(|&fd| (fd, fd))));
    let Some(lanes) = lanes else { return next!(select(count, readers, writers, others, timeout)) };
    let to_timeval = |time: Duration| timeval { tv_sec: time.as_secs() as _, tv_usec: time.subsec_micros().into() };
    let whole =
        timeout.as_ref().map(|it| Duration::from_secs(it.tv_sec as u64) + Duration::from_micros(it.tv_usec as u64));
    let asked = [readers, writers, others].map(|set| (set, words(set).to_vec()));
    let start = Instant::now();
    let found = lanes.wait(whole, |time| {
        asked.iter().for_each(|(set, bits)| words(*set).copy_from_slice(bits));
        let mut time = time.map(to_timeval);
        let found: c_int = next!(select(count, readers, writers, others, time.as_mut()));
        let unseen: Vec<_> = lanes.ready().filter(|&&fd| found >= 0 && !is_read(fd)).collect();
        unseen.iter().for_each(|&&fd| words(readers)[fd as usize / 64] |= 1 << (fd % 64));
        found + unseen.len() as c_int
    });
    if let Some((timeout, whole)) = timeout.zip(whole) {
        *timeout = to_timeval(whole.saturating_sub(start.elapsed()));
    }
    found
}

#[unsafe(no_mangle)]
extern "C-unwind" fn epoll_ctl(epoll: c_int, operation: c_int, fd: c_int, event: *mut epoll_event) -> c_int {
    let result: c_int = next!(epoll_ctl(epoll, operation, fd, event));
    if result == 0 && table::has(fd, mark::CARRIED | mark::FRESH | mark::WATCHED) {
        // SAFETY: the kernel has just read the event.
        let event = (operation != libc::EPOLL_CTL_DEL).then(|| unsafe { event.read_unaligned() });
        table::set_entry(fd, epoll, event.map(|it| EpollEntry { epoll, events: it.events, data: it.u64 }));
    }
    result
}

#[unsafe(no_mangle)]
extern "C-unwind" fn epoll_wait(epoll: c_int, list: *mut epoll_event, room: c_int, timeout: c_int) -> c_int {
    // Only the kernel knows whether it has reported an edge already.
    let kinds = (libc::EPOLLIN | libc::EPOLLET | libc::EPOLLONESHOT | libc::EPOLLEXCLUSIVE) as u32;
    let data_of = |fd: c_int| {
        let entries = table::entries(fd)?;
        entries.iter().find(|it| it.epoll == epoll && it.events & kinds == libc::EPOLLIN as u32).map(|it| it.data)
    };
    let carried = table::all_carried().filter(|_| table::has(epoll, mark::EPOLL));
    let lanes = carried
        .and_then(|all| AwaitedLanes::among(all.iter().filter(|&&fd| data_of(fd).is_some()).map(|&fd| (fd, fd))));
    let Some(lanes) = lanes else { return next!(epoll_wait(epoll, list, room, timeout)) };
    lanes.wait(from_millis(timeout), |time| {
        let mut found: c_int = next!(epoll_wait(epoll, list, room, to_millis(time)));
        if found < 0 {
            return found;
        }
        // SAFETY: the kernel has accepted that list, and only what it or this loop has written is read.
        let events = unsafe { std::slice::from_raw_parts_mut(list, room as usize) };
        // Another thread may have removed an entry meanwhile.
        for data in lanes.ready().filter_map(|&fd| data_of(fd)) {
            match events[..found as usize].iter().position(|it| { it.u64 } == data) {
                Some(index) => events[index].events |= libc::EPOLLIN as u32,
                None if found < room => {
                    events[found as usize] = epoll_event { events: libc::EPOLLIN as u32, u64: data };
                    found += 1;
                }
                None => {}
            }
        }
        found
    })
}
