//! A port's thread: it finds a front end, hands it to the strategy, and drives the link until it ends.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::SocketAddrUnix;
use vuswitch_core::{Fault, PortHandle};

use crate::{HostDevice, Link, Progress, Strategy, socket};

/// A front end may send a burst of messages, and then one in this time. Messages cost the workers a
/// little, so a storm of them must not run at full speed.
const MESSAGE_TIME: Duration = Duration::from_micros(500);
const BURST_TIME: Duration = Duration::from_secs(8);
const CONNECTION_TIME: Duration = Duration::from_millis(2);
/// A second connection waits this long before it is refused: a front end that is starting a child
/// process can briefly hold a second copy of its socket.
const CLOSING_TIME: Duration = Duration::from_millis(20);
const RETRY_TIMES: (Duration, Duration) = (Duration::from_millis(20), Duration::from_secs(1));

pub(crate) enum Role {
    Listen(Arc<UnixListener>),
    Connect(PathBuf, SocketAddrUnix),
}

/// Where a port's links come from.
pub(crate) enum Duty {
    Serve(Role, Box<dyn Strategy>),
    /// With the last complaint about it that was logged.
    Open(Box<dyn HostDevice>, Option<String>),
}

/// Something to do with a port's link, on its thread.
pub(crate) type Job = Box<dyn FnOnce(Option<&dyn Link>) + Send>;

pub(crate) enum Order {
    Do(Job),
    /// End, and leave what it takes to start again.
    Suspend(mpsc::SyncSender<PortThread>),
}

pub(crate) struct PortThread {
    /// `None` while the thread runs.
    pub duty: Option<Duty>,
    pub link: Option<Box<dyn Link>>,
    /// That of the link of a device.
    pub mode: Arc<Mutex<Option<&'static str>>>,
    pub port: PortHandle,
    /// Signals a new entry of `freezes`, or its end, which stops the thread.
    pub bell: Arc<OwnedFd>,
    /// The thread does nothing but an entry's orders, until that hangs up.
    pub freezes: mpsc::Receiver<mpsc::Receiver<Order>>,
    pub paid_until: Instant,
    /// Last, so that it hangs up when the port has been let go.
    pub _alive: mpsc::Sender<()>,
}

/// The port is being removed, or else suspended.
struct Stopped(Option<mpsc::SyncSender<PortThread>>);

/// Makes a link's panic a fault. The link is dropped then, so nothing that it left half done is used again.
fn contain<T>(step: impl FnOnce() -> Result<T, Fault>) -> Result<T, Fault> {
    catch_unwind(AssertUnwindSafe(step))
        .unwrap_or_else(|_| Err("a bug in the switch; please report its message".into()))
}

impl PortThread {
    pub fn spawn(self) -> io::Result<()> {
        std::thread::Builder::new().name("port".to_owned()).stack_size(256 << 10).spawn(|| self.run()).map(drop)
    }

    fn run(mut self) {
        let Some(mut duty) = self.duty.take() else { return };
        let outcome = match &mut duty {
            Duty::Serve(Role::Listen(listener), strategy) => self.accept_for_ever(listener, &mut **strategy),
            Duty::Serve(Role::Connect(path, at), strategy) => self.connect_for_ever(path, at, &mut **strategy),
            Duty::Open(device, complaint) => self.open_for_ever(&mut **device, complaint.take()),
        };
        if let Err(Stopped(Some(keeper))) = outcome {
            // A keeper that has given up waiting expects the thread to carry on.
            keeper.send(Self { duty: Some(duty), ..self }).unwrap_or_else(|mpsc::SendError(thread)| thread.run());
        }
    }

    fn open_for_ever(&mut self, device: &mut dyn HostDevice, mut complaint: Option<String>) -> Result<(), Stopped> {
        let mut delay = RETRY_TIMES.0;
        loop {
            let opened = Instant::now();
            self.follow_device()?;
            // A device that fails as soon as it is open is tried no more often than one that does not open.
            delay = if opened.elapsed() > RETRY_TIMES.1 { RETRY_TIMES.0 } else { (delay * 5 / 4).min(RETRY_TIMES.1) };
            self.wait([], Some(delay))?;
            match device.open(&self.port) {
                Ok(link) => {
                    self.port.log().info(format_args!("opened"));
                    (self.link, complaint) = (Some(link), None);
                }
                Err(error) if complaint.replace(error.to_string()) != Some(error.to_string()) => {
                    self.port.log().warn(format_args!("{error}"));
                }
                Err(_) => {}
            }
        }
    }

    /// Drives a device's link until it ends.
    fn follow_device(&mut self) -> Result<(), Stopped> {
        loop {
            *self.mode.lock().unwrap_or_else(PoisonError::into_inner) = self.link.as_ref().and_then(|link| link.mode());
            let Some(link) = &self.link else { return Ok(()) };
            self.wait([Some(link.as_fd())], None)?;
            match self.link.as_mut().map(|link| contain(|| link.advance())) {
                Some(Ok(Progress::Open)) => self.pay(MESSAGE_TIME)?,
                Some(Err(cause)) => {
                    self.port.log().warn(format_args!("{cause}"));
                    self.link = None;
                }
                _ => self.link = None,
            }
        }
    }

    fn accept_for_ever(&mut self, listener: &UnixListener, strategy: &mut dyn Strategy) -> Result<(), Stopped> {
        loop {
            let [has_message, has_caller] =
                self.wait([self.link.as_ref().map(|link| link.as_fd()), Some(listener.as_fd())], None)?;
            if has_message {
                self.advance()?;
            }
            match has_caller.then(|| listener.accept()) {
                Some(Ok((caller, _))) => self.admit(caller, strategy)?,
                Some(Err(error)) if error.kind() != io::ErrorKind::WouldBlock => {
                    self.port.log().warn(format_args!("cannot accept a connection: {error}; check `ulimit -n`"));
                    self.wait([], Some(RETRY_TIMES.1))?;
                }
                _ => {}
            }
        }
    }

    /// A caller may be the old front end, back before we have read to the end of its last connection.
    fn admit(&mut self, caller: UnixStream, strategy: &mut dyn Strategy) -> Result<(), Stopped> {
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
        self.attach(caller, strategy)
    }

    fn connect_for_ever(
        &mut self,
        path: &Path,
        address: &SocketAddrUnix,
        strategy: &mut dyn Strategy,
    ) -> Result<(), Stopped> {
        let (mut delay, mut last_failure) = (RETRY_TIMES.0, None);
        loop {
            while let Some(link) = &self.link {
                self.wait([Some(link.as_fd())], None)?;
                self.advance()?;
            }
            self.wait([], Some(delay))?;
            match socket::stream_socket()
                .and_then(|socket| Ok(rustix::net::connect(&socket, address).map(|()| socket)?))
            {
                Ok(socket) => {
                    (delay, last_failure) = (RETRY_TIMES.0, None);
                    self.attach(socket.into(), strategy)?;
                }
                Err(error) if last_failure.replace(error.kind()) != Some(error.kind()) => {
                    self.port.log().info(format_args!("waiting for a front end to listen at {path:?}: {error}"));
                }
                Err(_) => delay = (delay * 5 / 4).min(RETRY_TIMES.1),
            }
        }
    }

    fn attach(&mut self, connection: UnixStream, strategy: &mut dyn Strategy) -> Result<(), Stopped> {
        match contain(|| Ok(strategy.attach(connection, self.port.connect())?)) {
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
        match self.link.as_mut().map_or(Ok(Progress::Open), |link| contain(|| step(&mut **link))) {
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
        let bell = self.bell.as_fd();
        let watched = fds.iter().map(|fd| fd.unwrap_or(bell)).chain([bell]);
        let mut watched: Vec<_> = watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        // After a signal nothing is marked ready, and the caller waits again.
        let _ = poll(&mut watched, timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref());
        let is_ready = |index: usize| !watched[index].revents().is_empty();
        if is_ready(N) {
            self.answer_bell()?;
        }
        Ok(std::array::from_fn(|index| fds[index].is_some() && is_ready(index)))
    }

    fn answer_bell(&self) -> Result<(), Stopped> {
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        loop {
            match self.freezes.try_recv() {
                Ok(orders) => {
                    for order in orders {
                        match order {
                            Order::Do(job) => job(self.link.as_deref()),
                            Order::Suspend(keeper) => return Err(Stopped(Some(keeper))),
                        }
                    }
                }
                Err(mpsc::TryRecvError::Empty) => return Ok(()),
                Err(mpsc::TryRecvError::Disconnected) => return Err(Stopped(None)),
            }
        }
    }
}
