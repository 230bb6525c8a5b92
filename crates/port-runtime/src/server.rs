//! The handle on a port's socket and thread.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use rustix::net::SocketAddrUnix;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use vuswitch_core::{PortHandle, eventfd};

use crate::handover::{FdExporter, InheritedFds};
use crate::link::{HostDevice, Link, OpenError, SocketProtocol};
use crate::owner::PortUsers;
use crate::socket::{self, SavedSocket, SocketError, SocketFile};
use crate::sync::lock;
use crate::thread::{Backoff, LinkOrigin, PauseRequest, PortThread, SuspendedThread};

/// Where a port's connections come from.
pub enum Endpoint {
    Listen(UnixListener, SocketFile),
    Connect(PathBuf, SocketAddrUnix),
}

impl Endpoint {
    /// The switch creates the socket. See [`SocketFile::listen`].
    pub fn listen(path: &Path, group: Option<u32>) -> Result<Self, SocketError> {
        SocketFile::listen(path, group).map(|(listener, file)| Self::Listen(listener, file))
    }

    /// The front end creates the socket, and the switch keeps trying it.
    pub fn connect(path: &Path) -> Result<Self, SocketError> {
        Ok(Self::Connect(path.to_owned(), socket::address(path)?))
    }
}

/// A running port. Dropping it removes the socket at once, and tells the thread to disconnect.
pub struct PortServer {
    socket: Option<(Arc<UnixListener>, SocketFile)>,
    wakeup: Arc<OwnedFd>,
    pauses: Option<mpsc::Sender<mpsc::Receiver<PauseRequest>>>,
    /// Hangs up when the thread has let go of the port.
    ended: mpsc::Receiver<()>,
    mode: Arc<Mutex<Option<&'static str>>>,
    users: Arc<Mutex<PortUsers>>,
    first_failure: Option<OpenError>,
}

/// A port, as one version of the switch hands it to the next.
#[derive(Default, Serialize, Deserialize)]
pub struct SavedServer {
    /// `None` if the switch connects, or has a device.
    socket: Option<SavedSocket>,
    link: Option<Value>,
    /// The user of the front end.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    user: Option<u32>,
}

impl SavedServer {
    pub fn is_connected(&self) -> bool {
        self.link.is_some()
    }
}

impl PortServer {
    /// It refuses the front ends of all users but `owner`, if there is one.
    pub fn start(
        port: PortHandle,
        endpoint: Endpoint,
        protocol: Box<dyn SocketProtocol>,
        owner: Option<u32>,
    ) -> io::Result<Self> {
        Self::serve(port, endpoint, protocol, None, PortUsers { owner, connected: None })
    }

    /// Takes a port over after an upgrade. If its connection cannot be, that alone is closed.
    pub fn resume(
        port: PortHandle,
        path: &Path,
        mut protocol: Box<dyn SocketProtocol>,
        owner: Option<u32>,
        saved: SavedServer,
        inherited: &mut InheritedFds,
    ) -> io::Result<Self> {
        let endpoint = match saved.socket.map(|socket| SocketFile::resume(socket, inherited)).transpose()? {
            Some((listener, file)) => Endpoint::Listen(listener, file),
            None => Endpoint::connect(path).map_err(io::Error::other)?,
        };
        let link = saved.link.map(|link| protocol.resume(link, inherited, port.connect())).transpose();
        if let Err(error) = &link {
            port.log().warn(format_args!("stopped: the upgrade lost its connection: {error}"));
        }
        let link = link.unwrap_or(None);
        let users = PortUsers { owner, connected: saved.user.filter(|_| link.is_some()) };
        Self::serve(port, endpoint, protocol, link, users)
    }

    fn serve(
        port: PortHandle,
        endpoint: Endpoint,
        protocol: Box<dyn SocketProtocol>,
        link: Option<Box<dyn Link>>,
        users: PortUsers,
    ) -> io::Result<Self> {
        match endpoint {
            Endpoint::Connect(path, at) => {
                Self::spawn(port, LinkOrigin::Connect(path, at, protocol), link, users, None)
            }
            Endpoint::Listen(listener, file) => {
                let listener = Arc::new(listener);
                let mut server = Self::spawn(port, LinkOrigin::Listen(listener.clone(), protocol), link, users, None)?;
                server.socket = Some((listener, file));
                Ok(server)
            }
        }
    }

    /// Opens a device, and keeps trying if that fails.
    pub fn open(port: PortHandle, mut device: Box<dyn HostDevice>) -> io::Result<Self> {
        match device.open(&port) {
            Ok(link) => Self::spawn(port, LinkOrigin::Device(device), Some(link), PortUsers::default(), None),
            Err(error) => {
                port.log().warn(format_args!("{error}"));
                Self::spawn(port, LinkOrigin::Device(device), None, PortUsers::default(), Some(error))
            }
        }
    }

    /// Takes a device over after an upgrade. If that fails, it is opened anew.
    pub fn reopen(
        port: PortHandle,
        mut device: Box<dyn HostDevice>,
        saved: SavedServer,
        inherited: &mut InheritedFds,
    ) -> io::Result<Self> {
        if saved.link.is_none() {
            device.resume_without_link();
        }
        let link = saved.link.map(|link| device.resume(link, inherited, &port)).transpose();
        if let Err(error) = &link {
            port.log().warn(format_args!("it must be opened anew after the upgrade: {error}"));
        }
        Self::spawn(port, LinkOrigin::Device(device), link.unwrap_or(None), PortUsers::default(), None)
    }

    fn spawn(
        port: PortHandle,
        origin: LinkOrigin,
        link: Option<Box<dyn Link>>,
        users: PortUsers,
        first_failure: Option<OpenError>,
    ) -> io::Result<Self> {
        let wakeup = Arc::new(eventfd::create()?);
        let (alive, ended) = mpsc::channel();
        let (pause_sender, pauses) = mpsc::channel();
        let mode = Arc::new(Mutex::new(link.as_ref().and_then(|link| link.mode())));
        let backoff = Backoff::after(first_failure.as_ref().map(ToString::to_string));
        let users = Arc::new(Mutex::new(users));
        let paid_until = Instant::now();
        PortThread {
            port,
            mode: mode.clone(),
            users: users.clone(),
            wakeup: wakeup.clone(),
            pauses,
            link,
            backoff,
            paid_until,
            _alive: alive,
        }
        .spawn(origin)?;
        Ok(Self { socket: None, wakeup, pauses: Some(pause_sender), ended, mode, users, first_failure })
    }

    /// Refuses other users' front ends from now on, and has the thread hang up on one that is connected.
    pub fn set_owner(&self, owner: Option<u32>) {
        lock(&self.users).owner = owner;
        eventfd::signal(&self.wakeup);
    }

    /// Gives `owner` permission to connect to the socket, if the switch listens.
    pub fn open_to(&self, owner: Option<u32>, has_group: bool) -> Result<(), SocketError> {
        self.socket.as_ref().map_or(Ok(()), |(_, file)| file.open_to(owner, has_group))
    }

    /// Why `open` could not open its device at once.
    pub fn first_failure(&self) -> Option<&OpenError> {
        self.first_failure.as_ref()
    }

    /// See [`Link::mode`].
    pub fn mode(&self) -> Option<&'static str> {
        *lock(&self.mode)
    }

    /// Whether the switch listens, but its socket's file was removed or replaced.
    pub fn has_lost_its_file(&self) -> bool {
        self.socket.as_ref().is_some_and(|(_, file)| !file.is_in_place())
    }

    /// Has the thread stop between two messages, until the result is dropped.
    pub fn pause(&self) -> PausedServer<'_> {
        let (requests, for_thread) = mpsc::channel();
        if let Some(pauses) = &self.pauses {
            let _ = pauses.send(for_thread);
        }
        eventfd::signal(&self.wakeup);
        PausedServer { server: self, requests, suspended: None }
    }

    /// Disconnects, and waits until the port is let go. `false`: a front end still holds the thread up.
    pub fn stop(mut self, timeout: Duration) -> bool {
        self.close();
        self.ended.recv_timeout(timeout) == Err(mpsc::RecvTimeoutError::Disconnected)
    }

    /// Removes the socket and tells the thread to disconnect, without waiting for it.
    pub fn close(&mut self) {
        self.socket = None;
        self.pauses = None;
        eventfd::signal(&self.wakeup);
    }
}

impl Drop for PortServer {
    fn drop(&mut self) {
        self.close();
    }
}

pub struct PausedServer<'s> {
    server: &'s PortServer,
    requests: mpsc::Sender<PauseRequest>,
    suspended: Option<SuspendedThread>,
}

impl Drop for PausedServer<'_> {
    fn drop(&mut self) {
        if let Some((thread, origin)) = self.suspended.take() {
            let log = thread.port.log().clone();
            if let Err(error) = thread.spawn(origin) {
                log.warn(format_args!("cannot start its thread again: {error}"));
            }
        }
    }
}

impl PausedServer<'_> {
    /// Says whether it has a link. `None`: a front end or setter holds the thread up.
    pub fn wait(&self, timeout: Duration) -> Option<bool> {
        self.call(timeout, |link| link.is_some())
    }

    /// Ends the thread until this is dropped, so that an `exec` need not. Call it last, and only without a link.
    pub fn suspend(&mut self, timeout: Duration) {
        let (suspender, thread) = mpsc::sync_channel(0);
        let _ = self.requests.send(PauseRequest::Suspend(suspender));
        self.suspended = thread.recv_timeout(timeout).ok();
    }

    /// See [`Link::refresh_counters`].
    pub fn refresh_counters(&self, timeout: Duration) {
        self.call(timeout, |link| {
            if let Some(link) = link {
                link.refresh_counters();
            }
        });
    }

    /// If it has a link, call while the workers are on hold.
    pub fn save(&self, exporter: &mut FdExporter, timeout: Duration) -> io::Result<SavedServer> {
        let save = |link: Option<&dyn Link>| {
            let mut kept = FdExporter::default();
            (link.map(|link| link.save(&mut kept)), kept)
        };
        let (link, kept) = self.call(timeout, save).ok_or(io::ErrorKind::TimedOut)?;
        exporter.0.extend(kept.0);
        let socket = self.server.socket.as_ref().map(|(listener, file)| file.save(listener, exporter));
        Ok(SavedServer { socket, link: link.transpose()?, user: lock(&self.server.users).connected })
    }

    fn call<R: Send + 'static>(&self, timeout: Duration, task: fn(Option<&dyn Link>) -> R) -> Option<R> {
        let (reply, result) = mpsc::channel();
        self.requests.send(PauseRequest::Run(Box::new(move |link| drop(reply.send(task(link)))))).ok()?;
        result.recv_timeout(timeout).ok()
    }
}
