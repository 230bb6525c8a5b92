//! The host's side of plain vsock, by Firecracker's convention. The port's thread opens these sockets.
//!
//! A guest's call to port N goes to the Unix socket `PATH_N`. A program of the host connects to `PATH`, or to
//! `PATH_seqpacket` for messages, sends `CONNECT N` as a line, and is answered `OK` once the guest has accepted.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SocketAddrUnix, SocketFlags, SocketType, accept_with, connect, recv};
use serde::{Deserialize, Serialize};
use vuswitch_port_runtime::{
    FdExporter, InheritedFds, SavedFd, SavedSocket, SocketError, SocketFile, descriptor_ceiling, lock, unix_socket,
};

use crate::connection::{
    CALLED, EndKind, GuestEnd, GuestPhase, Readiness, SharedConnection, StreamKind, VsockAddress, VsockConnection,
};
use crate::device::{VsockCounters, VsockRefusal};
use crate::directory::{CallOrigin, IncomingCall, VsockMember};
use crate::socket::{HostSocket, HostSocketState, watch_socket};

const KINDS: [StreamKind; 2] = [StreamKind::Bytes, StreamKind::Messages];
const LONGEST_GREETING: usize = 32;
/// Beyond so many programs that have yet to say whom they call, the oldest is hung up on.
const MOST_CALLERS: usize = 256;
const CALLS_OF_A_TURN: usize = 64;
/// What the port's thread is woken for. Callers follow.
pub const LISTENERS: u64 = 2;

fn with_suffix(path: &Path, suffix: impl std::fmt::Display) -> PathBuf {
    let mut path = path.as_os_str().to_owned();
    path.push(format!("_{suffix}"));
    path.into()
}

fn socket_type(kind: StreamKind) -> SocketType {
    if kind == StreamKind::Messages { SocketType::SEQPACKET } else { SocketType::STREAM }
}

/// Fails if a port could not have this `host=`.
pub fn check_host_path(path: &Path) -> Result<(), SocketError> {
    SocketFile::check_length(&with_suffix(path, u32::MAX))?;
    SocketFile::check_folder(path)
}

/// Connects a guest's call to the host's socket, and has the guest's task go on with it.
pub fn dial(path: &Path, shared: &SharedConnection, epoll: &OwnedFd, counters: &VsockCounters) {
    let connection = lock(shared);
    let (EndKind::Dialing(port), id, kind) = (&connection.ends[CALLED].kind, connection.id, connection.kind) else {
        return;
    };
    let path = with_suffix(path, port);
    // The file system may be slow, and a worker may want the lock.
    drop(connection);
    let open = || {
        let fd = unix_socket(socket_type(kind)).ok().filter(|fd| fd.as_raw_fd() < descriptor_ceiling());
        let fd = fd.ok_or(VsockRefusal::Quota)?;
        SocketAddrUnix::new(&path)
            .and_then(|address| connect(&fd, &address))
            .map_err(|_| VsockRefusal::NobodyListens)?;
        Ok(fd)
    };
    let opened = open();
    let mut connection = lock(shared);
    let [end, guest] = connection.seen_from(CALLED);
    match opened.and_then(|fd| watch_socket(epoll, &fd, id).map(|()| fd).map_err(|_| VsockRefusal::Quota)) {
        Ok(fd) if guest.guest().is_some() => {
            end.kind = EndKind::Socket(HostSocket::new(fd, HostSocketState::default()));
            end.state.readiness = Readiness::Open;
        }
        Ok(_) => {}
        Err(reason) => {
            counters.refuse(reason);
            end.kind = EndKind::Gone;
            end.abort();
        }
    }
    guest.wake(id);
}

struct HostCaller {
    socket: OwnedFd,
    kind: StreamKind,
    greeting: Vec<u8>,
}

pub struct HostListeners {
    /// By `KINDS`.
    listeners: [(UnixListener, SocketFile); 2],
    callers: BTreeMap<u64, HostCaller>,
    last_caller: u64,
    epoll: Arc<OwnedFd>,
}

/// Later versions must read this form.
#[derive(Serialize, Deserialize)]
pub struct SavedListeners {
    listeners: [SavedSocket; 2],
    callers: Vec<(SavedFd, StreamKind, Vec<u8>)>,
}

impl HostListeners {
    /// `epoll` is that of the port's thread.
    pub fn open(path: &Path, group: Option<u32>, epoll: Arc<OwnedFd>) -> io::Result<Self> {
        let listen =
            |kind, path: &Path| SocketFile::listen_as(socket_type(kind), path, group).map_err(io::Error::other);
        Self::of([listen(KINDS[0], path)?, listen(KINDS[1], &with_suffix(path, "seqpacket"))?], epoll)
    }

    fn of(listeners: [(UnixListener, SocketFile); 2], epoll: Arc<OwnedFd>) -> io::Result<Self> {
        for (listener, _) in &listeners {
            epoll::add(&epoll, listener, EventData::new_u64(LISTENERS), EventFlags::IN)?;
        }
        Ok(Self { listeners, callers: BTreeMap::new(), last_caller: LISTENERS, epoll })
    }

    pub fn save(&self, exporter: &mut FdExporter) -> SavedListeners {
        SavedListeners {
            listeners: self.listeners.each_ref().map(|(listener, file)| file.save(listener, exporter)),
            callers: self
                .callers
                .values()
                .map(|it| (exporter.keep(&it.socket), it.kind, it.greeting.clone()))
                .collect(),
        }
    }

    pub fn resume(saved: SavedListeners, inherited: &mut InheritedFds, epoll: Arc<OwnedFd>) -> io::Result<Self> {
        let [bytes, messages] = saved.listeners.map(|it| SocketFile::resume(it, inherited));
        let mut listeners = Self::of([bytes?, messages?], epoll)?;
        for (socket, kind, greeting) in saved.callers {
            listeners.add(HostCaller { socket: inherited.claim(socket)?, kind, greeting });
        }
        Ok(listeners)
    }

    fn add(&mut self, caller: HostCaller) {
        self.last_caller += 1;
        if epoll::add(&self.epoll, &caller.socket, EventData::new_u64(self.last_caller), EventFlags::IN).is_ok() {
            self.callers.insert(self.last_caller, caller);
        }
        if let Some(&oldest) = self.callers.keys().next().filter(|_| self.callers.len() > MOST_CALLERS) {
            self.remove(oldest);
        }
    }

    fn remove(&mut self, number: u64) -> Option<HostCaller> {
        self.callers.remove(&number).inspect(|caller| _ = epoll::delete(&self.epoll, &caller.socket))
    }

    /// For an event of the epoll from `LISTENERS` on.
    pub fn serve(&mut self, event: u64, member: &VsockMember, counters: &VsockCounters) {
        if event == LISTENERS {
            return self.accept(counters);
        }
        let Some(outcome) = self.callers.get_mut(&event).map(HostCaller::read_port) else { return };
        let Some(caller) = (outcome != Err(Errno::AGAIN)).then(|| self.remove(event)).flatten() else { return };
        let Ok(port) = outcome else { return };
        let Some(permit) = member.permit(CallOrigin::Host) else { return counters.refuse(VsockRefusal::Quota) };
        let socket =
            HostSocket::new(caller.socket, HostSocketState { awaits_greeting: true, ..HostSocketState::default() });
        let guest =
            GuestEnd::boxed(&member.access, VsockAddress::to_host(port, 0), GuestPhase::Calling, member.window());
        let connection =
            VsockConnection::share(caller.kind, [EndKind::Socket(socket), EndKind::Guest(guest)], vec![permit]);
        if !member.call(IncomingCall { connection, lane: None }) {
            counters.refuse(VsockRefusal::Unreachable);
        }
    }

    fn accept(&mut self, counters: &VsockCounters) {
        for (index, kind) in KINDS.into_iter().enumerate() {
            for _ in 0..CALLS_OF_A_TURN {
                match accept_with(&self.listeners[index].0, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
                    Ok(socket) if socket.as_raw_fd() < descriptor_ceiling() => {
                        self.add(HostCaller { socket, kind, greeting: Vec::new() });
                    }
                    Ok(_) => counters.refuse(VsockRefusal::Quota),
                    Err(_) => break,
                }
            }
        }
    }
}

impl HostCaller {
    /// It reads no further than the end of the line, since data may follow at once.
    fn read_port(&mut self) -> Result<u32, Errno> {
        let mut bytes = [0; LONGEST_GREETING];
        let at_once = if self.kind == StreamKind::Messages { bytes.len() } else { 1 };
        while self.greeting.last() != Some(&b'\n') {
            let (len, _) = recv(&self.socket, &mut bytes[..at_once], RecvFlags::DONTWAIT)?;
            self.greeting.extend(&bytes[..len]);
            if len == 0 || self.greeting.len() > LONGEST_GREETING {
                return Err(Errno::PROTO);
            }
        }
        let line = String::from_utf8_lossy(&self.greeting).to_ascii_lowercase();
        line.strip_prefix("connect").and_then(|port| port.trim().parse().ok()).ok_or(Errno::PROTO)
    }
}
