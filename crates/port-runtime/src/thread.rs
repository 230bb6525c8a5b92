//! A port's thread: it makes a link, drives it until it ends, and makes the next.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::SocketAddrUnix;
use vuswitch_core::{Fault, PortHandle, WarningKind};

use crate::link::{HostDevice, Link, Progress, SocketProtocol};
use crate::owner::{PortUsers, user_of};
use crate::socket::connect_without_waiting;
use crate::sync::{lock, spawn_thread};

/// A front end may send a burst of messages, and then one in this time. Messages cost the workers a
/// little, so a storm of them must not run at full speed.
const MESSAGE_TIME: Duration = Duration::from_micros(500);
const BURST_TIME: Duration = Duration::from_secs(8);
const CONNECTION_TIME: Duration = Duration::from_millis(2);
/// A second connection waits this long before it is refused: a front end that is starting a child
/// process can briefly hold a second copy of its socket.
const CLOSING_TIME: Duration = Duration::from_millis(20);
const SHORTEST_RETRY: Duration = Duration::from_millis(20);
const LONGEST_RETRY: Duration = Duration::from_secs(1);

/// Where a port's links come from.
pub(crate) enum LinkOrigin {
    Listen(Arc<UnixListener>, Box<dyn SocketProtocol>),
    Connect(PathBuf, SocketAddrUnix, Box<dyn SocketProtocol>),
    Device(Box<dyn HostDevice>),
}

/// Something to do with a port's link, on its thread.
pub(crate) type LinkTask = Box<dyn FnOnce(Option<&dyn Link>) + Send>;

/// What a paused thread can be asked.
pub(crate) enum PauseRequest {
    Run(LinkTask),
    /// End, and leave what it takes to start again.
    Suspend(mpsc::SyncSender<SuspendedThread>),
}

pub(crate) type SuspendedThread = (PortThread, LinkOrigin);

/// Spaces out the attempts to make a link, and remembers why the last one failed.
pub(crate) struct Backoff {
    delay: Duration,
    last_attempt: Instant,
    last_failure: Option<String>,
}

impl Backoff {
    pub fn after(last_failure: Option<String>) -> Self {
        Self { delay: SHORTEST_RETRY, last_attempt: Instant::now(), last_failure }
    }

    /// A device that fails as soon as it is open is tried no more often than one that does not open.
    fn delay(&self) -> Duration {
        if self.last_attempt.elapsed() > LONGEST_RETRY { SHORTEST_RETRY } else { self.delay }
    }

    /// Notes an attempt's outcome, and says whether it differs from the last.
    fn note(&mut self, failure: Option<String>) -> bool {
        self.delay = (self.delay * 5 / 4).min(LONGEST_RETRY);
        self.last_attempt = Instant::now();
        std::mem::replace(&mut self.last_failure, failure) != self.last_failure
    }
}

pub(crate) struct PortThread {
    pub link: Option<Box<dyn Link>>,
    /// See [`Link::mode`].
    pub mode: Arc<Mutex<Option<&'static str>>>,
    pub users: Arc<Mutex<PortUsers>>,
    pub port: PortHandle,
    /// Signals a new entry of `pauses`, or its end, which stops the thread.
    pub wakeup: Arc<OwnedFd>,
    /// The thread does nothing but an entry's requests, until that hangs up.
    pub pauses: mpsc::Receiver<mpsc::Receiver<PauseRequest>>,
    pub backoff: Backoff,
    pub paid_until: Instant,
    /// Last, so that it hangs up when the port has been let go.
    pub _alive: mpsc::Sender<()>,
}

/// The port is being removed, or else suspended.
struct Stopped(Option<mpsc::SyncSender<SuspendedThread>>);

/// Makes a link's panic a fault. The link is dropped then, so nothing that it left half done is used again.
fn contain<T>(step: impl FnOnce() -> Result<T, Fault>) -> Result<T, Fault> {
    catch_unwind(AssertUnwindSafe(step))
        .unwrap_or_else(|_| Err("a bug in the switch; please report its message".into()))
}

impl PortThread {
    pub fn spawn(self, origin: LinkOrigin) -> io::Result<()> {
        spawn_thread("port", || self.run(origin)).map(drop)
    }

    fn run(mut self, mut origin: LinkOrigin) {
        let Stopped(suspender) = loop {
            if let Err(stopped) = self.turn(&mut origin) {
                break stopped;
            }
        };
        // One who has given up waiting expects the thread to carry on.
        if let Some(suspender) = suspender
            && let Err(mpsc::SendError((thread, origin))) = suspender.send((self, origin))
        {
            thread.run(origin);
        }
    }

    /// Waits for a message, a caller or the time to try again, and deals with it.
    fn turn(&mut self, origin: &mut LinkOrigin) -> Result<(), Stopped> {
        self.hang_up_on_stranger();
        let listener = if let LinkOrigin::Listen(listener, _) = &*origin { Some(listener.as_fd()) } else { None };
        let link = self.link.as_ref().map(|link| link.as_fd());
        let retry_time = link.or(listener).is_none().then(|| self.backoff.delay());
        let [has_message, has_caller] = self.wait([link, listener], retry_time)?;
        if has_message {
            let device = if let LinkOrigin::Device(device) = origin { Some(&**device) } else { None };
            self.drive(device, |link| link.advance())?;
        }
        if let Some(delay) = retry_time {
            self.backoff.delay = delay;
        } else if !has_caller {
            return Ok(());
        }
        self.make_link(origin)
    }

    fn make_link(&mut self, origin: &mut LinkOrigin) -> Result<(), Stopped> {
        let log = self.port.log().clone();
        match origin {
            LinkOrigin::Listen(listener, protocol) => match listener.accept() {
                Ok((caller, _)) => match self.objection_to(&caller) {
                    None => self.admit(caller, &mut **protocol)?,
                    Some(objection) => {
                        drop(caller);
                        self.note_refusal(&objection);
                        self.pay(CONNECTION_TIME)?;
                    }
                },
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => {
                    log.warn(format_args!("cannot accept a connection: {error}; check `ulimit -n`"));
                    self.wait([], Some(LONGEST_RETRY))?;
                }
            },
            LinkOrigin::Connect(path, address, protocol) => match connect_without_waiting(address) {
                Ok(connection) => match self.objection_to(&connection) {
                    None => {
                        self.backoff = Backoff::after(None);
                        self.attach(connection, &mut **protocol)?;
                    }
                    Some(objection) if self.backoff.note(Some(objection.clone())) => self.note_refusal(&objection),
                    Some(_) => {}
                },
                Err(error) if self.backoff.note(Some(error.to_string())) => {
                    log.info(format_args!("waiting for a front end to listen at {path:?}: {error}"));
                }
                Err(_) => {}
            },
            LinkOrigin::Device(device) => match device.open(&self.port) {
                Ok(link) => {
                    self.backoff.note(None);
                    log.info(format_args!("opened"));
                    self.set_link(Some(link));
                }
                Err(error) if self.backoff.note(Some(error.to_string())) && !device.is_meant_to_end() => {
                    log.warn(format_args!("{error}"))
                }
                Err(_) => {}
            },
        }
        Ok(())
    }

    /// Why the port must not serve this connection.
    fn objection_to(&self, connection: &UnixStream) -> Option<String> {
        let owner = lock(&self.users).owner?;
        let user = user_of(connection);
        (user != owner).then(|| format!("refused a front end of user {user}, because the port's owner is user {owner}"))
    }

    fn note_refusal(&self, objection: &str) {
        self.port.counter("refused_connections", &[]).add(1);
        let remedy = "run the VMM as that user, or change owner=";
        self.port.log().warn_of(WarningKind::WrongUser, format_args!("{objection}; {remedy}"));
    }

    fn hang_up_on_stranger(&mut self) {
        let users = *lock(&self.users);
        if let Some((user, owner)) = users.stranger().zip(users.owner) {
            self.note_refusal(&format!("hung up on a front end of user {user}, because the owner is now user {owner}"));
            self.set_link(None);
        }
    }

    /// A caller may be the old front end, back before we have read to the end of its last connection.
    fn admit(&mut self, caller: UnixStream, protocol: &mut dyn SocketProtocol) -> Result<(), Stopped> {
        let arrived = Instant::now();
        while let Some(link) = &self.link {
            let [has_message] =
                self.wait([Some(link.as_fd())], Some(CLOSING_TIME.saturating_sub(arrived.elapsed())))?;
            if has_message {
                self.drive(None, |link| link.advance())?;
            } else if arrived.elapsed() >= CLOSING_TIME {
                self.drive(None, |link| link.confirm())?;
                if self.link.is_none() {
                    break;
                }
                self.port.log().warn(format_args!(
                    "refused a second connection, because a front end is connected already; give each NIC a port of its own"
                ));
                return Ok(());
            }
        }
        self.attach(caller, protocol)
    }

    fn attach(&mut self, connection: UnixStream, protocol: &mut dyn SocketProtocol) -> Result<(), Stopped> {
        let user = user_of(&connection);
        match contain(|| Ok(protocol.attach(connection, self.port.connect())?)) {
            Ok(link) => {
                self.port.log().info(format_args!("connected"));
                lock(&self.users).connected = Some(user);
                self.set_link(Some(link));
            }
            Err(error) => self.port.log().warn(format_args!("cannot serve a new connection: {error}")),
        }
        self.pay(CONNECTION_TIME)
    }

    fn drive(
        &mut self,
        device: Option<&dyn HostDevice>,
        step: fn(&mut dyn Link) -> Result<Progress, Fault>,
    ) -> Result<(), Stopped> {
        let log = self.port.log();
        match self.link.as_mut().map_or(Ok(Progress::Open), |link| contain(|| step(&mut **link))) {
            Ok(Progress::Open) => return self.pay(MESSAGE_TIME),
            Ok(Progress::Closed) => log.info(format_args!("disconnected")),
            Err(_) if device.is_some_and(HostDevice::is_meant_to_end) => {}
            Err(cause) if device.is_some() => log.warn(format_args!("{cause}")),
            Err(cause) => {
                log.warn_of(WarningKind::of(&cause), format_args!("stopped: {cause}; the connection is closed"))
            }
        }
        self.set_link(None);
        Ok(())
    }

    fn set_link(&mut self, link: Option<Box<dyn Link>>) {
        self.link = link;
        if self.link.is_none() {
            lock(&self.users).connected = None;
        }
        *lock(&self.mode) = self.link.as_ref().and_then(|link| link.mode());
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
        let wakeup = self.wakeup.as_fd();
        let watched = fds.iter().map(|fd| fd.unwrap_or(wakeup)).chain([wakeup]);
        let mut watched: Vec<_> = watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        // After a signal nothing is marked ready, and the caller waits again.
        let _ = poll(&mut watched, timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref());
        let is_ready = |index: usize| !watched[index].revents().is_empty();
        if is_ready(N) {
            self.serve_pauses()?;
        }
        Ok(std::array::from_fn(|index| fds[index].is_some() && is_ready(index)))
    }

    fn serve_pauses(&self) -> Result<(), Stopped> {
        let _ = rustix::io::read(&self.wakeup, &mut [0; 8]);
        loop {
            match self.pauses.try_recv() {
                Ok(requests) => {
                    for request in requests {
                        match request {
                            PauseRequest::Run(task) => task(self.link.as_deref()),
                            PauseRequest::Suspend(suspender) => return Err(Stopped(Some(suspender))),
                        }
                    }
                }
                Err(mpsc::TryRecvError::Empty) => return Ok(()),
                Err(mpsc::TryRecvError::Disconnected) => return Err(Stopped(None)),
            }
        }
    }
}
