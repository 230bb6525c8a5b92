//! One connection to the switch. What it has been told of stays pinned until it says otherwise, or is over.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use socket2::{Domain, SockAddr, Socket, Type};
use vuswitch_guest_abi::VERSION;
use vuswitch_guest_abi::agent::{
    AGENT_PORT, FIRST_UNPRIVILEGED, FromAgent, HOST_CID, PortAbilities, ToAgent, encode_line,
};
use vuswitch_guest_abi::local::{LaneEnds, StatusRow};

use super::pins::PinnedMemory;

/// The switch is pinged after this much silence, and is dead after so many times as much.
const PING_TIME: Duration = Duration::from_secs(2);
const MOST_SILENCES: usize = 5;

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A row of `status`, with the user who may see it.
pub type OwnedRow = (u32, StatusRow);

pub struct LiveLane {
    pub memory: Arc<PinnedMemory>,
    pub vsock_port: u32,
    pub ends: LaneEnds,
    /// Once a program has it.
    pub row: Option<OwnedRow>,
    /// It keeps the guest's kernel from using the lane's source port.
    pub _port: Option<Socket>,
}

#[derive(Default)]
pub struct SessionTables {
    pub lanes: HashMap<u64, LiveLane>,
    /// Who waits for the answer about a lane or a request.
    waiters: HashMap<u64, Sender<ToAgent>>,
    /// By their owners: the sockets of RDMA programs, the eventfds of their completion queues, and their pairs.
    pub owners: HashMap<u64, OwnedFd>,
    pub events: HashMap<(u64, u32), OwnedFd>,
    pub pairs: HashMap<(u64, u32), OwnedRow>,
    pub is_over: bool,
}

pub struct GuestSession {
    pub abilities: PortAbilities,
    /// A thread writes them, so that nobody waits for a switch that is dead.
    lines: Sender<Vec<u8>>,
    last_serial: AtomicU64,
    tables: Mutex<SessionTables>,
}

pub struct SwitchReader {
    reader: BufReader<Socket>,
    line: Vec<u8>,
}

/// A vsock that is bound to a port which only root can have.
pub fn privileged_vsock() -> io::Result<Socket> {
    let socket = Socket::new(Domain::VSOCK, Type::STREAM, None)?;
    let mut attempts =
        (FIRST_UNPRIVILEGED / 2..FIRST_UNPRIVILEGED).rev().map(|port| socket.bind(&SockAddr::vsock(u32::MAX, port)));
    attempts
        .find(|it| !it.as_ref().is_err_and(|error| error.kind() == ErrorKind::AddrInUse))
        .ok_or(ErrorKind::AddrInUse)??;
    Ok(socket)
}

impl SwitchReader {
    /// `None`: the switch has been silent for a while.
    fn next(&mut self) -> io::Result<Option<ToAgent>> {
        match self.reader.read_until(b'\n', &mut self.line) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            Err(error) => Err(error),
            Ok(_) if self.line.last() != Some(&b'\n') => Err(io::Error::other("the switch has hung up")),
            // A later switch may have more to say.
            Ok(_) => Ok(Some(serde_json::from_slice(&std::mem::take(&mut self.line)).unwrap_or(ToAgent::Pong))),
        }
    }

    /// It is `TimedOut` if the switch is dead.
    fn next_or_ping(&mut self, ping: impl Fn()) -> io::Result<ToAgent> {
        for _ in 0..MOST_SILENCES {
            match self.next()? {
                Some(message) => return Ok(message),
                None => ping(),
            }
        }
        Err(ErrorKind::TimedOut.into())
    }
}

impl GuestSession {
    pub fn open(socket: Socket) -> io::Result<(Arc<Self>, SwitchReader)> {
        socket.connect(&SockAddr::vsock(HOST_CID, AGENT_PORT))?;
        socket.set_read_timeout(Some(PING_TIME))?;
        let mut writer = socket.try_clone()?;
        writer.write_all(&encode_line(&FromAgent::Hello { version: VERSION }))?;
        let mut reader = SwitchReader { reader: BufReader::new(socket), line: Vec::new() };
        let abilities = match reader.next_or_ping(|| {})? {
            ToAgent::Welcome(abilities) if abilities.version == VERSION => abilities,
            _ => return Err(io::Error::other("the switch is of another version; install the vuswitch-guest of that")),
        };
        let (lines, unsent) = mpsc::channel::<Vec<u8>>();
        std::thread::Builder::new().spawn(move || unsent.into_iter().try_for_each(|line| writer.write_all(&line)))?;
        Ok((Arc::new(Self { abilities, lines, last_serial: 0.into(), tables: Mutex::default() }), reader))
    }

    pub fn tables(&self) -> MutexGuard<'_, SessionTables> {
        lock(&self.tables)
    }

    /// A name for a lane, an owner or a request.
    pub fn serial(&self) -> u64 {
        self.last_serial.fetch_add(1, Relaxed)
    }

    /// No other message comes between them.
    pub fn tell(&self, messages: &[FromAgent]) {
        // If this fails, the session is about to end.
        let _ = self.lines.send(messages.iter().flat_map(encode_line).collect());
    }

    /// The result hangs up without an answer only once the switch has let go of everything.
    pub fn ask(&self, serial: u64, messages: &[FromAgent]) -> Receiver<ToAgent> {
        let (answer, result) = mpsc::channel();
        let mut tables = self.tables();
        if !tables.is_over {
            tables.waiters.insert(serial, answer);
            self.tell(messages);
        }
        result
    }

    /// Takes the switch's messages until it fails. It leaves those about incoming calls to `on_call`.
    pub fn listen(&self, reader: &mut SwitchReader, on_call: impl Fn(ToAgent)) -> io::Error {
        loop {
            let message = match reader.next_or_ping(|| self.tell(&[FromAgent::Ping])) {
                Ok(message) => message,
                Err(error) => return error,
            };
            let mut tables = self.tables();
            match message {
                ToAgent::Admitted { lane: serial, .. }
                | ToAgent::Verbs { serial, .. }
                | ToAgent::Released { lane: serial, .. } => {
                    if matches!(message, ToAgent::Released { .. }) {
                        tables.lanes.remove(&serial);
                    }
                    tables.waiters.remove(&serial).into_iter().for_each(|waiter| drop(waiter.send(message.clone())));
                }
                ToAgent::Completion { owner, queue } => {
                    tables
                        .events
                        .get(&(owner, queue))
                        .inspect(|event| _ = rustix::io::write(event, &1u64.to_ne_bytes()));
                }
                ToAgent::Incoming { .. } => on_call(message),
                ToAgent::Welcome(_) | ToAgent::Pong => {}
            }
        }
    }

    /// Call once the switch has let go of everything.
    pub fn end(&self) {
        let former =
            std::mem::replace(&mut *self.tables(), SessionTables { is_over: true, ..SessionTables::default() });
        for socket in former.owners.values() {
            let _ = rustix::net::shutdown(socket, rustix::net::Shutdown::Both);
        }
    }
}
