//! A port's thread: it finds a front end, hands it to the strategy, and drives the link until it ends.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::net::SocketAddrUnix;
use vuswitch_core::{Fault, Port};

use crate::{Link, Progress, SocketError, SocketFile, Strategy, socket};

/// A front end may send a burst of messages, and then one in this time. Messages cost the workers a
/// little, so a storm of them must not run at full speed.
const MESSAGE_TIME: Duration = Duration::from_micros(500);
const BURST_TIME: Duration = Duration::from_secs(8);
const CONNECTION_TIME: Duration = Duration::from_millis(2);
/// A second connection waits this long before it is refused: a front end that is starting a child
/// process can briefly hold a second copy of its socket.
const CLOSING_TIME: Duration = Duration::from_millis(20);
const RETRY_TIMES: (Duration, Duration) = (Duration::from_millis(20), Duration::from_secs(1));

/// Where a port's front ends come from.
pub struct Endpoint {
    role: Role,
    file: Option<SocketFile>,
}

enum Role {
    Listen(UnixListener),
    Connect(PathBuf, SocketAddrUnix),
}

impl Endpoint {
    /// The switch creates the socket. See [`SocketFile::listen`].
    pub fn listen(path: &Path, group: Option<u32>) -> Result<Self, SocketError> {
        let (listener, file) = SocketFile::listen(path, group)?;
        Ok(Self { role: Role::Listen(listener), file: Some(file) })
    }

    /// The front end creates the socket, and the switch keeps trying it.
    pub fn connect(path: &Path) -> Result<Self, SocketError> {
        Ok(Self { role: Role::Connect(path.to_owned(), socket::address(path)?), file: None })
    }
}

/// A running port. Dropping it removes the socket at once, and tells the thread to disconnect.
pub struct Server {
    file: Option<SocketFile>,
    stop: Arc<OwnedFd>,
    /// Hangs up when the thread has let go of the port.
    ended: mpsc::Receiver<()>,
}

impl Server {
    pub fn start(port: Port, endpoint: Endpoint, strategy: Box<dyn Strategy>) -> io::Result<Self> {
        let stop = Arc::new(eventfd(0, EventfdFlags::CLOEXEC)?);
        let (alive, ended) = mpsc::channel();
        let thread = PortThread { port, strategy, stop: stop.clone(), link: None, paid_until: Instant::now() };
        std::thread::Builder::new().name("port".to_owned()).stack_size(256 << 10).spawn(move || {
            thread.run(endpoint.role);
            drop(alive);
        })?;
        Ok(Self { file: endpoint.file, stop, ended })
    }

    /// Disconnects, and waits until the port is let go. `false`: a front end still holds the thread up.
    pub fn stop(mut self, patience: Duration) -> bool {
        self.signal();
        self.ended.recv_timeout(patience) == Err(mpsc::RecvTimeoutError::Disconnected)
    }

    fn signal(&mut self) {
        self.file = None;
        // The eventfd is ours alone, so it cannot be full.
        let _ = rustix::io::write(&self.stop, &1u64.to_ne_bytes());
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.signal();
    }
}

struct PortThread {
    link: Option<Box<dyn Link>>,
    strategy: Box<dyn Strategy>,
    port: Port,
    stop: Arc<OwnedFd>,
    paid_until: Instant,
}

/// The port is being removed.
struct Stopped;

impl PortThread {
    fn run(mut self, role: Role) {
        let (Ok(()) | Err(Stopped)) = match role {
            Role::Listen(listener) => self.accept_for_ever(&listener),
            Role::Connect(path, address) => self.connect_for_ever(&path, &address),
        };
    }

    fn accept_for_ever(&mut self, listener: &UnixListener) -> Result<(), Stopped> {
        loop {
            let [has_message, has_caller] =
                self.wait([self.link.as_ref().map(|link| link.as_fd()), Some(listener.as_fd())], None)?;
            if has_message {
                self.advance()?;
            }
            match has_caller.then(|| listener.accept()) {
                Some(Ok((caller, _))) => self.admit(caller)?,
                Some(Err(error)) if error.kind() != io::ErrorKind::WouldBlock => {
                    self.port.log().warn(format_args!("cannot accept a connection: {error}; check `ulimit -n`"));
                    self.wait([], Some(RETRY_TIMES.1))?;
                }
                _ => {}
            }
        }
    }

    /// A caller may be the old front end, back before we have read to the end of its last connection.
    fn admit(&mut self, caller: UnixStream) -> Result<(), Stopped> {
        let arrived = Instant::now();
        while let Some(link) = &self.link {
            let [has_message] =
                self.wait([Some(link.as_fd())], Some(CLOSING_TIME.saturating_sub(arrived.elapsed())))?;
            if has_message {
                self.advance()?;
            } else if arrived.elapsed() >= CLOSING_TIME {
                self.drive(|link| link.confirm())?;
                if self.link.is_none() {
                    break;
                }
                self.port.log().warn(format_args!(
                    "refused a second connection, because a front end is connected already; give each NIC a port of its own"
                ));
                return Ok(());
            }
        }
        self.attach(caller)
    }

    fn connect_for_ever(&mut self, path: &Path, address: &SocketAddrUnix) -> Result<(), Stopped> {
        let (mut delay, mut last_failure) = (RETRY_TIMES.0, None);
        loop {
            match socket::stream_socket()
                .and_then(|socket| Ok(rustix::net::connect(&socket, address).map(|()| socket)?))
            {
                Ok(socket) => {
                    (delay, last_failure) = (RETRY_TIMES.0, None);
                    self.attach(socket.into())?;
                }
                Err(error) if last_failure.replace(error.kind()) != Some(error.kind()) => {
                    self.port.log().info(format_args!("waiting for a front end to listen at {path:?}: {error}"));
                }
                Err(_) => delay = (delay * 5 / 4).min(RETRY_TIMES.1),
            }
            while let Some(link) = &self.link {
                self.wait([Some(link.as_fd())], None)?;
                self.advance()?;
            }
            self.wait([], Some(delay))?;
        }
    }

    fn attach(&mut self, connection: UnixStream) -> Result<(), Stopped> {
        match self.strategy.attach(connection, self.port.connect()) {
            Ok(link) => {
                self.port.log().info(format_args!("connected"));
                self.link = Some(link);
            }
            Err(error) => self.port.log().warn(format_args!("cannot serve a new connection: {error}")),
        }
        self.pay(CONNECTION_TIME)
    }

    fn advance(&mut self) -> Result<(), Stopped> {
        self.drive(|link| link.advance())
    }

    fn drive(&mut self, step: impl FnOnce(&mut dyn Link) -> Result<Progress, Fault>) -> Result<(), Stopped> {
        match self.link.as_mut().map_or(Ok(Progress::Open), |link| step(&mut **link)) {
            Ok(Progress::Open) => return self.pay(MESSAGE_TIME),
            Ok(Progress::Closed) => self.port.log().info(format_args!("disconnected")),
            Err(cause) => self.port.log().warn(format_args!("stopped: {cause}; the connection is closed")),
        }
        self.link = None;
        Ok(())
    }

    fn pay(&mut self, time: Duration) -> Result<(), Stopped> {
        let now = Instant::now();
        self.paid_until = self.paid_until.max(now) + time;
        match (self.paid_until - now).checked_sub(BURST_TIME) {
            Some(overdraft) => self.wait([], Some(overdraft)).map(drop),
            None => Ok(()),
        }
    }

    /// Says which of the descriptors are readable, or hung up.
    fn wait<const N: usize>(
        &self,
        fds: [Option<BorrowedFd<'_>>; N],
        timeout: Option<Duration>,
    ) -> Result<[bool; N], Stopped> {
        let stop = self.stop.as_fd();
        let watched = fds.iter().map(|fd| fd.unwrap_or(stop)).chain([stop]);
        let mut watched: Vec<_> = watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        // After a signal nothing is marked ready, and the caller waits again.
        let _ = poll(&mut watched, timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref());
        let is_ready = |index: usize| !watched[index].revents().is_empty();
        if is_ready(N) {
            Err(Stopped)
        } else {
            Ok(std::array::from_fn(|index| fds[index].is_some() && is_ready(index)))
        }
    }
}
