//! The handle on a port's socket and thread.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, eventfd};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use vuswitch_core::PortHandle;

use crate::thread::{Duty, Order, PortThread, Role};
use crate::{FdExporter, HostDevice, InheritedFds, Link, SavedSocket, SocketError, SocketFile, Strategy, socket};

/// Where a port's front ends come from.
pub struct Endpoint {
    role: Role,
    file: Option<SocketFile>,
}

impl Endpoint {
    /// The switch creates the socket. See [`SocketFile::listen`].
    pub fn listen(path: &Path, group: Option<u32>) -> Result<Self, SocketError> {
        SocketFile::listen(path, group).map(Self::listening)
    }

    fn listening((listener, file): (UnixListener, SocketFile)) -> Self {
        Self { role: Role::Listen(Arc::new(listener)), file: Some(file) }
    }

    /// The front end creates the socket, and the switch keeps trying it.
    pub fn connect(path: &Path) -> Result<Self, SocketError> {
        Ok(Self { role: Role::Connect(path.to_owned(), socket::address(path)?), file: None })
    }
}

/// A running port. Dropping it removes the socket at once, and tells the thread to disconnect.
pub struct PortServer {
    socket: Option<(Arc<UnixListener>, SocketFile)>,
    bell: Arc<OwnedFd>,
    freezes: Option<mpsc::Sender<mpsc::Receiver<Order>>>,
    /// Hangs up when the thread has let go of the port.
    ended: mpsc::Receiver<()>,
    mode: Arc<Mutex<Option<&'static str>>>,
    first_failure: Option<io::Error>,
}

/// A port, as one version of the switch hands it to the next.
#[derive(Default, Serialize, Deserialize)]
pub struct SavedServer {
    /// `None` if the switch connects, or has a device.
    socket: Option<SavedSocket>,
    link: Option<Value>,
}

impl SavedServer {
    pub fn is_connected(&self) -> bool {
        self.link.is_some()
    }
}

impl PortServer {
    pub fn start(port: PortHandle, endpoint: Endpoint, strategy: Box<dyn Strategy>) -> io::Result<Self> {
        Self::spawn(port, Duty::Serve(endpoint.role, strategy), endpoint.file, None)
    }

    /// Takes a port over after an upgrade. If its connection cannot be, that alone is closed.
    pub fn resume(
        port: PortHandle,
        path: &Path,
        mut strategy: Box<dyn Strategy>,
        saved: SavedServer,
        inherited: &mut InheritedFds,
    ) -> io::Result<Self> {
        let endpoint = match saved.socket {
            Some(socket) => Endpoint::listening(SocketFile::resume(socket, inherited)?),
            None => Endpoint::connect(path).map_err(io::Error::other)?,
        };
        let link = saved.link.and_then(|link| {
            let warn = |error: &_| port.log().warn(format_args!("stopped: the upgrade lost its connection: {error}"));
            strategy.resume(link, inherited, port.connect()).inspect_err(warn).ok()
        });
        Self::spawn(port, Duty::Serve(endpoint.role, strategy), endpoint.file, link)
    }

    /// Opens a device, and keeps trying if that fails.
    pub fn open(port: PortHandle, mut device: Box<dyn HostDevice>) -> io::Result<Self> {
        let (link, failure) = device.open(&port).map_or_else(|error| (None, Some(error)), |link| (Some(link), None));
        failure.iter().for_each(|error| port.log().warn(format_args!("{error}")));
        let mut server = Self::spawn(port, Duty::Open(device, failure.as_ref().map(ToString::to_string)), None, link)?;
        server.first_failure = failure;
        Ok(server)
    }

    /// Takes a device over after an upgrade. If that fails, it is opened anew.
    pub fn reopen(
        port: PortHandle,
        mut device: Box<dyn HostDevice>,
        saved: SavedServer,
        inherited: &mut InheritedFds,
    ) -> io::Result<Self> {
        let link = saved.link.and_then(|link| {
            let warn = |error: &_| port.log().warn(format_args!("it must be opened anew after the upgrade: {error}"));
            device.resume(link, inherited, &port).inspect_err(warn).ok()
        });
        Self::spawn(port, Duty::Open(device, None), None, link)
    }

    fn spawn(port: PortHandle, duty: Duty, file: Option<SocketFile>, link: Option<Box<dyn Link>>) -> io::Result<Self> {
        let bell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let ((alive, ended), (freezer, freezes)) = (mpsc::channel(), mpsc::channel());
        let socket = match (&duty, file) {
            (Duty::Serve(Role::Listen(listener), _), Some(file)) => Some((listener.clone(), file)),
            _ => None,
        };
        let mode = Arc::new(Mutex::new(link.as_ref().and_then(|link| link.mode())));
        let (duty, paid_until) = (Some(duty), Instant::now());
        PortThread { duty, port, mode: mode.clone(), bell: bell.clone(), freezes, link, paid_until, _alive: alive }
            .spawn()?;
        Ok(Self { socket, bell, freezes: Some(freezer), ended, mode, first_failure: None })
    }

    /// Why `open` could not open its device at once.
    pub fn first_failure(&self) -> Option<&io::Error> {
        self.first_failure.as_ref()
    }

    /// See [`Link::mode`].
    pub fn mode(&self) -> Option<&'static str> {
        *self.mode.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether the switch listens, but its socket's file was removed or replaced.
    pub fn has_lost_its_file(&self) -> bool {
        self.socket.as_ref().is_some_and(|(_, file)| !file.is_in_place())
    }

    /// Has the thread stop between two messages, until the result is dropped.
    pub fn freeze(&self) -> PausedServer<'_> {
        let (orders, for_thread) = mpsc::channel();
        self.freezes.as_ref().map(|freezes| freezes.send(for_thread));
        self.ring();
        PausedServer { server: self, orders, suspended: None }
    }

    /// Disconnects, and waits until the port is let go. `false`: a front end still holds the thread up.
    pub fn stop(mut self, patience: Duration) -> bool {
        self.close();
        self.ended.recv_timeout(patience) == Err(mpsc::RecvTimeoutError::Disconnected)
    }

    fn close(&mut self) {
        (self.socket, self.freezes) = (None, None);
        self.ring();
    }

    fn ring(&self) {
        // The eventfd is ours alone, so it cannot be full.
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }
}

impl Drop for PortServer {
    fn drop(&mut self) {
        self.close();
    }
}

pub struct PausedServer<'s> {
    server: &'s PortServer,
    orders: mpsc::Sender<Order>,
    suspended: Option<PortThread>,
}

impl Drop for PausedServer<'_> {
    fn drop(&mut self) {
        if let Some(thread) = self.suspended.take() {
            let log = thread.port.log().clone();
            thread.spawn().unwrap_or_else(|error| log.warn(format_args!("cannot start its thread again: {error}")));
        }
    }
}

impl PausedServer<'_> {
    /// Says whether it has a link. `None`: a front end or setter holds the thread up.
    pub fn wait(&self, patience: Duration) -> Option<bool> {
        self.call(patience, |link| link.is_some())
    }

    /// Ends the thread until this is dropped, so that an `exec` need not. Call it last, and only without a link.
    pub fn suspend(&mut self, patience: Duration) {
        let (keeper, thread) = mpsc::sync_channel(0);
        let _ = self.orders.send(Order::Suspend(keeper));
        self.suspended = thread.recv_timeout(patience).ok();
    }

    /// See [`Link::refresh_counters`].
    pub fn refresh_counters(&self, patience: Duration) {
        self.call(patience, |link| link.into_iter().for_each(Link::refresh_counters));
    }

    /// If it has a link, call while the workers are on hold.
    pub fn save(&self, keeper: &mut FdExporter, patience: Duration) -> io::Result<SavedServer> {
        let save = |link: Option<&dyn Link>| {
            let mut kept = FdExporter::default();
            (link.map(|link| link.save(&mut kept)), kept)
        };
        let (link, kept) = self.call(patience, save).ok_or(io::ErrorKind::TimedOut)?;
        keeper.0.extend(kept.0);
        let socket = self.server.socket.as_ref().map(|(listener, file)| file.save(listener, keeper));
        Ok(SavedServer { socket, link: link.transpose()? })
    }

    fn call<R: Send + 'static>(&self, patience: Duration, job: fn(Option<&dyn Link>) -> R) -> Option<R> {
        let (reply, result) = mpsc::channel();
        self.orders.send(Order::Do(Box::new(move |link| drop(reply.send(job(link)))))).ok()?;
        result.recv_timeout(patience).ok()
    }
}
