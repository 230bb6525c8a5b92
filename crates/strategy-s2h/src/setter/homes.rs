//! The three places where a setter runs: a child of the switch, a process of its own, a thread of a VMM.

use std::io;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, connect, socket_with};
use vuswitch_port_runtime::{Endpoint, PortServer};
use vuswitch_sandbox::{Sockets, confine_setter};

use super::Setter;
use super::session::{Session, Tie};
use super::station::{Host, Station};
use crate::protocol::{Descriptors, Inbox, ProtocolError, Serve, ToSwitch, plain};
use crate::{lock, spawn};

const REDIAL_TIMES: (Duration, Duration) = (Duration::from_millis(10), Duration::from_millis(500));

/// Makes this process a setter. It returns what the setter must do without, for the log.
fn become_setter(sockets: Sockets, is_real_time: bool) -> io::Result<(Setter, Vec<String>)> {
    let _ = rustix::thread::set_name(c"vuswitch-setter");
    vuswitch_virtqueue::survive_shrinking_memory();
    // The worker inherits the policy. It needs a privilege that the sandbox takes.
    let refusal = is_real_time.then(|| set_policy(libc::SCHED_FIFO, 1).err()).flatten();
    let (setter, mut gaps) = confine_setter(sockets, || {
        let setter = Setter::start()?;
        if is_real_time && refusal.is_none() {
            set_policy(libc::SCHED_OTHER, 0)?;
        }
        Ok(setter)
    })?;
    gaps.extend(refusal.map(|error| format!("the setter runs without SCHED_FIFO ({error}); raise `ulimit -r` to 1")));
    Ok((setter, gaps))
}

fn set_policy(policy: libc::c_int, priority: libc::c_int) -> io::Result<()> {
    // SAFETY: the kernel's `sched_param` is one `int`, which it only reads.
    match unsafe { libc::syscall(libc::SYS_sched_setscheduler, 0, policy, &raw const priority) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Serves the guests that the parent hands over through standard input, until the parent is gone.
pub fn run_child(is_real_time: bool) -> io::Result<()> {
    let mut parent = Inbox::new(io::stdin().as_fd().try_clone_to_owned()?.into(), Descriptors::Keep);
    let (setter, mut gaps) = become_setter(Sockets::Given, is_real_time)?;
    loop {
        let number = match parent.receive(None) {
            Ok(Serve { number }) => number,
            Err(ProtocolError::HungUp) => return Ok(()),
            Err(error) => return Err(io::Error::other(error)),
        };
        let mut sockets = parent.take_descriptors().into_iter().map(UnixStream::from);
        let (Some(session), Some(guest)) = (sockets.next(), sockets.next()) else { continue };
        let Ok(station) = Station::new(&setter, number) else { continue };
        let gaps = std::mem::take(&mut gaps);
        // Whatever fails closes the session's socket, which the parent reports.
        let _ = spawn("session", move || drop(attend_parent(&station, session, guest, &gaps)));
    }
}

fn attend_parent(
    station: &Arc<Station>,
    socket: UnixStream,
    guest: UnixStream,
    gaps: &[String],
) -> Result<(), ProtocolError> {
    let session = Session::open(station, socket)?;
    gaps.iter().for_each(|gap| station.gate.line.log(true, gap));
    let (serve, for_guest) = (station.hand(guest)?, station.clone());
    spawn("guest", move || {
        let cause = serve().err().map(|cause| plain(&cause.to_string()));
        for_guest.gate.line.tell(&ToSwitch::Closed { report: for_guest.report(), cause });
    })?;
    session.run(Tie::Bound)
}

/// Serves the front ends of `endpoint` for ever, through whichever switch listens at `switch`.
/// `started` is called inside the sandbox, and may start threads.
pub fn run_external<T>(
    switch: &Path,
    endpoint: Endpoint,
    is_real_time: bool,
    started: impl FnOnce() -> io::Result<T>,
) -> io::Result<()> {
    let dialler = Dialler::new(switch)?;
    let (setter, gaps) = become_setter(Sockets::Own, is_real_time)?;
    let _kept = started()?;
    let station = Station::new(&setter, 0)?;
    let (_alive, stop) = mpsc::channel();
    let (mut endpoint, mut server) = (Some(endpoint), None);
    dialler.run(&station, &stop, || {
        gaps.iter().for_each(|gap| station.gate.line.log(true, gap));
        // Only now, because the switch says which features to offer.
        if let Some(endpoint) = endpoint.take() {
            server = Some(PortServer::start(station.guest.clone(), endpoint, Box::new(Host(station.clone())))?);
        }
        Ok(())
    })
}

/// A setter in threads of this process. Dropping it waits until it has let go of the guest's memory.
pub struct Embedded {
    station: Arc<Station>,
    dialler: Arc<Dialler>,
    stop: Option<mpsc::Sender<()>>,
    /// Hangs up when the guest's connection has ended.
    served: Mutex<mpsc::Receiver<()>>,
}

impl Embedded {
    pub fn start(switch: &Path, connection: UnixStream) -> io::Result<Self> {
        let (dialler, station) = (Arc::new(Dialler::new(switch)?), Station::new(&Setter::start()?, 0)?);
        let ((stop, stopped), (serving, served)) = (mpsc::channel(), mpsc::channel::<()>());
        let (welcome, welcomed) = mpsc::channel();
        let (serve, log) = (station.hand(connection)?, station.guest.log().clone());
        spawn("setter-guest", move || {
            if let Ok(Err(cause)) = welcomed.recv().map(|()| serve()) {
                log.warn(format_args!("stopped: {cause}; the connection is closed"));
            }
            drop(serving);
        })?;
        let this = Self { station: station.clone(), dialler: dialler.clone(), stop: Some(stop), served: served.into() };
        spawn("setter", move || {
            let _ = dialler.run(&station, &stopped, || {
                let _ = welcome.send(());
                Ok(())
            });
        })?;
        Ok(this)
    }
}

impl Drop for Embedded {
    fn drop(&mut self) {
        self.station.dismiss();
        self.stop = None;
        self.dialler.interrupt();
        let _ = lock(&self.served).recv();
    }
}

/// Finds a switch, again and again.
struct Dialler {
    path: PathBuf,
    address: SocketAddrUnix,
    socket: Mutex<Option<UnixStream>>,
}

impl Dialler {
    fn new(path: &Path) -> io::Result<Self> {
        let address = SocketAddrUnix::new(path)
            .map_err(|error| io::Error::new(error.kind(), format!("{path:?} cannot be a socket's path: {error}")))?;
        Ok(Self { path: path.to_owned(), address, socket: Mutex::default() })
    }

    /// Runs until `stop` hangs up, or `attached` fails. Nothing is sent on `stop`.
    fn run(
        &self,
        station: &Station,
        stop: &mpsc::Receiver<()>,
        mut attached: impl FnMut() -> io::Result<()>,
    ) -> io::Result<()> {
        let (mut delay, mut last_complaint) = (Duration::ZERO, String::new());
        while stop.recv_timeout(delay) != Err(mpsc::RecvTimeoutError::Disconnected) {
            let complaint = match self.dial(stop).map_err(Into::into).and_then(|it| Session::open(station, it)) {
                Ok(session) => {
                    tracing::info!("attached to the switch at {:?}", self.path);
                    attached()?;
                    (delay, last_complaint) = Default::default();
                    session.run(Tie::Free).map_or_else(|error| error.to_string(), |()| "it closed the port".to_owned())
                }
                Err(error) => format!("{error}; it needs a port there with setter=external, open to this user"),
            };
            *lock(&self.socket) = None;
            if complaint != last_complaint {
                tracing::warn!("waiting for the switch at {:?}: {complaint}", self.path);
                last_complaint = complaint;
            }
            delay = (delay * 3 / 2).clamp(REDIAL_TIMES.0, REDIAL_TIMES.1);
        }
        Ok(())
    }

    fn dial(&self, stop: &mpsc::Receiver<()>) -> io::Result<UnixStream> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = UnixStream::from(socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?);
        connect(&socket, &self.address)?;
        *lock(&self.socket) = Some(socket.try_clone()?);
        // Or `interrupt` came too early to see the socket.
        match stop.try_recv() {
            Err(mpsc::TryRecvError::Disconnected) => Err(io::ErrorKind::Interrupted.into()),
            _ => Ok(socket),
        }
    }

    fn interrupt(&self) {
        lock(&self.socket).iter().for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }
}
