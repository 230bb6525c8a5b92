//! The three places where a setter runs: a child of the switch, a process of its own, a thread of a VMM.

use std::io;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use rustix::net::SocketAddrUnix;
use vuswitch_port_runtime::{Endpoint, PortServer, connect_without_waiting, lock, spawn_thread};
use vuswitch_sandbox::{SetterSockets, confine_setter};

use super::port::{ExternalSetterProtocol, SetterCore, SetterPort};
use super::session::{GuestLifetime, SwitchSession};
use crate::protocol::{DescriptorPolicy, ProtocolError, ProtocolReader, Serve, ToSwitch, plain};

const RETRY_TIMES: (Duration, Duration) = (Duration::from_millis(10), Duration::from_millis(500));

/// Makes this process a setter. It returns what the setter must do without, for the log.
fn become_setter(sockets: SetterSockets, is_real_time: bool) -> io::Result<(SetterCore, Vec<String>)> {
    let _ = rustix::thread::set_name(c"vuswitch-setter");
    vuswitch_virtqueue::survive_shrinking_memory();
    // The worker inherits the policy. It needs a privilege that the sandbox takes.
    let refusal = is_real_time.then(|| set_policy(libc::SCHED_FIFO, 1).err()).flatten();
    let (setter, mut gaps) = confine_setter(sockets, || {
        let setter = SetterCore::start()?;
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
    let mut parent = ProtocolReader::new(io::stdin().as_fd().try_clone_to_owned()?.into(), DescriptorPolicy::Keep);
    let (setter, mut gaps) = become_setter(SetterSockets::Given, is_real_time)?;
    loop {
        let number = match parent.receive(None) {
            Ok(Serve { number }) => number,
            Err(ProtocolError::HungUp) => return Ok(()),
            Err(error) => return Err(io::Error::other(error)),
        };
        let mut sockets = parent.take_descriptors().into_iter().map(UnixStream::from);
        let (Some(session), Some(guest)) = (sockets.next(), sockets.next()) else { continue };
        let Ok(port) = SetterPort::new(&setter, number) else { continue };
        let gaps = std::mem::take(&mut gaps);
        // Whatever fails closes the session's socket, which the parent reports.
        let _ = spawn_thread("session", move || drop(serve_guest(&port, session, guest, &gaps)));
    }
}

fn serve_guest(
    port: &Arc<SetterPort>,
    socket: UnixStream,
    guest: UnixStream,
    gaps: &[String],
) -> Result<(), ProtocolError> {
    let session = SwitchSession::open(port, socket)?;
    for gap in gaps.iter() {
        port.backpressure.control.log(true, gap);
    }
    let serve = port.accept(guest)?;
    let for_guest = port.clone();
    spawn_thread("guest", move || {
        let cause = serve().err().map(|cause| plain(&cause.to_string()));
        for_guest.backpressure.control.send_message(&ToSwitch::Closed { report: for_guest.report(), cause });
    })?;
    session.run(GuestLifetime::SameAsSession)
}

/// Serves the front ends of `endpoint` for ever, through whichever switch listens at `switch`.
/// `started` is called inside the sandbox, and may start threads.
pub fn run_external<T>(
    switch: &Path,
    endpoint: Endpoint,
    is_real_time: bool,
    started: impl FnOnce() -> io::Result<T>,
) -> io::Result<()> {
    let connector = SwitchConnector::new(switch)?;
    let (setter, gaps) = become_setter(SetterSockets::Own, is_real_time)?;
    let _kept = started()?;
    let port = SetterPort::new(&setter, 0)?;
    let (_alive, stop) = mpsc::channel();
    let mut endpoint = Some(endpoint);
    let mut server = None;
    connector.run(&port, &stop, || {
        for gap in gaps.iter() {
            port.backpressure.control.log(true, gap);
        }
        // Only now, because the switch says which features to offer.
        if let Some(endpoint) = endpoint.take() {
            server = Some(PortServer::start(
                port.guest.clone(),
                endpoint,
                Box::new(ExternalSetterProtocol(port.clone())),
                None,
            )?);
        }
        Ok(())
    })
}

/// A setter in threads of this process. Dropping it waits until it has let go of the guest's memory.
pub struct EmbeddedSetter {
    port: Arc<SetterPort>,
    connector: Arc<SwitchConnector>,
    stop: Option<mpsc::Sender<()>>,
    /// Hangs up when the guest's connection has ended.
    served: Mutex<mpsc::Receiver<()>>,
}

impl EmbeddedSetter {
    pub fn start(switch: &Path, connection: UnixStream) -> io::Result<Self> {
        let connector = Arc::new(SwitchConnector::new(switch)?);
        let port = SetterPort::new(&SetterCore::start()?, 0)?;
        let (stop, stopped) = mpsc::channel();
        let (serving, served) = mpsc::channel::<()>();
        let (welcome, welcomed) = mpsc::channel();
        let serve = port.accept(connection)?;
        let log = port.guest.log().clone();
        spawn_thread("setter-guest", move || {
            if let Ok(Err(cause)) = welcomed.recv().map(|()| serve()) {
                log.warn(format_args!("stopped: {cause}; the connection is closed"));
            }
            drop(serving);
        })?;
        let this = Self { port: port.clone(), connector: connector.clone(), stop: Some(stop), served: served.into() };
        spawn_thread("setter", move || {
            let _ = connector.run(&port, &stopped, || {
                let _ = welcome.send(());
                Ok(())
            });
        })?;
        Ok(this)
    }
}

impl Drop for EmbeddedSetter {
    fn drop(&mut self) {
        self.port.disconnect();
        self.stop = None;
        self.connector.interrupt();
        let _ = lock(&self.served).recv();
    }
}

/// Finds a switch, again and again.
struct SwitchConnector {
    path: PathBuf,
    address: SocketAddrUnix,
    socket: Mutex<Option<UnixStream>>,
}

impl SwitchConnector {
    fn new(path: &Path) -> io::Result<Self> {
        let address = SocketAddrUnix::new(path)
            .map_err(|error| io::Error::new(error.kind(), format!("{path:?} cannot be a socket's path: {error}")))?;
        Ok(Self { path: path.to_owned(), address, socket: Mutex::default() })
    }

    /// Runs until `stop` hangs up, or `attached` fails. Nothing is sent on `stop`.
    fn run(
        &self,
        port: &SetterPort,
        stop: &mpsc::Receiver<()>,
        mut attached: impl FnMut() -> io::Result<()>,
    ) -> io::Result<()> {
        let mut delay = Duration::ZERO;
        let mut last_failure = String::new();
        while stop.recv_timeout(delay) != Err(mpsc::RecvTimeoutError::Disconnected) {
            let failure = match self.connect(stop).map_err(Into::into).and_then(|it| SwitchSession::open(port, it)) {
                Ok(session) => {
                    tracing::info!("attached to the switch at {:?}", self.path);
                    attached()?;
                    delay = Duration::ZERO;
                    last_failure.clear();
                    session
                        .run(GuestLifetime::Independent)
                        .map_or_else(|error| error.to_string(), |()| "it closed the port".to_owned())
                }
                Err(error) => format!("{error}; it needs a port there with setter=external, open to this user"),
            };
            *lock(&self.socket) = None;
            if failure != last_failure {
                tracing::warn!("waiting for the switch at {:?}: {failure}", self.path);
                last_failure = failure;
            }
            delay = (delay * 3 / 2).clamp(RETRY_TIMES.0, RETRY_TIMES.1);
        }
        Ok(())
    }

    fn connect(&self, stop: &mpsc::Receiver<()>) -> io::Result<UnixStream> {
        let socket = connect_without_waiting(&self.address)?;
        *lock(&self.socket) = Some(socket.try_clone()?);
        // Or `interrupt` came too early to see the socket.
        match stop.try_recv() {
            Err(mpsc::TryRecvError::Disconnected) => Err(io::ErrorKind::Interrupted.into()),
            _ => Ok(socket),
        }
    }

    fn interrupt(&self) {
        if let Some(socket) = &*lock(&self.socket) {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}
