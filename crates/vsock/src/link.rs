//! A VMM's connection to a vsock port, on the port's thread.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use vuswitch_core::{Fault, PortLog, PortQueues, eventfd};
use vuswitch_port_runtime::{FdExporter, InheritedFds, Link, Progress, SocketProtocol, lock};
use vuswitch_vhost_port::VhostConnection;

use crate::device::{Errands, VsockCounters, VsockDevice, VsockOptions};
use crate::directory::{VsockDirectory, VsockMember};
use crate::host::{HostListeners, SavedListeners, dial};
use crate::rings::{QueueHistory, VsockRings};
use crate::saved::SavedVsockDevice;

const FRONT_END: u64 = 0;
const ERRANDS: u64 = 1;

pub struct VsockProtocol {
    pub options: VsockOptions,
    pub directory: VsockDirectory,
}

/// Later versions must read this form.
#[derive(Serialize, Deserialize)]
struct SavedVsock {
    connection: Value,
    device: SavedVsockDevice,
    history: QueueHistory,
    listeners: Option<SavedListeners>,
}

impl SocketProtocol for VsockProtocol {
    fn attach(&mut self, socket: UnixStream, queues: PortQueues) -> io::Result<Box<dyn Link>> {
        let device = VsockDevice::new(queues.port(), self.options.clone(), self.directory.clone())?;
        let listen =
            |epoll| self.options.host.as_ref().map(|path| HostListeners::open(path, self.options.group, epoll));
        VsockLink::start(queues, device, QueueHistory::default(), listen, |rings| {
            Ok(VhostConnection::new(socket, rings))
        })
    }

    fn resume(&mut self, saved: Value, inherited: &mut InheritedFds, queues: PortQueues) -> io::Result<Box<dyn Link>> {
        let SavedVsock { connection, device: saved, history, listeners } = serde_json::from_value(saved)?;
        let mut device = VsockDevice::new(queues.port(), self.options.clone(), self.directory.clone())?;
        device.restore(saved, inherited)?;
        let inherited = std::cell::RefCell::new(inherited);
        let listen = |epoll| listeners.map(|saved| HostListeners::resume(saved, &mut inherited.borrow_mut(), epoll));
        let connect = |rings| VhostConnection::resume(connection, &mut inherited.borrow_mut(), rings);
        VsockLink::start(queues, device, history, listen, connect)
    }
}

struct VsockLink {
    listeners: Option<HostListeners>,
    /// Before the device, so that its task has let go when that is dropped on this thread.
    connection: VhostConnection<VsockRings>,
    device: Arc<Mutex<VsockDevice>>,
    history: Arc<Mutex<QueueHistory>>,
    /// It watches the front end, the errands and the listeners.
    epoll: Arc<OwnedFd>,
    /// Parts of the device, which this thread uses without waiting for a worker's turn to end.
    options: VsockOptions,
    member: Arc<VsockMember>,
    errands: Arc<Errands>,
    counters: VsockCounters,
    tasks_epoll: Arc<OwnedFd>,
    log: PortLog,
}

impl VsockLink {
    fn start(
        queues: PortQueues,
        device: VsockDevice,
        history: QueueHistory,
        listen: impl FnOnce(Arc<OwnedFd>) -> Option<io::Result<HostListeners>>,
        connect: impl FnOnce(VsockRings) -> io::Result<VhostConnection<VsockRings>>,
    ) -> io::Result<Box<dyn Link>> {
        let epoll = Arc::new(epoll::create(CreateFlags::CLOEXEC)?);
        let listeners = listen(epoll.clone()).transpose()?;
        let log = queues.log().clone();
        let history = Arc::new(Mutex::new(history));
        let shared = Arc::new(Mutex::new(device));
        let connection = connect(VsockRings::new(queues, shared.clone(), history.clone()))?;
        let device = lock(&shared);
        epoll::add(&epoll, &connection, EventData::new_u64(FRONT_END), EventFlags::IN)?;
        epoll::add(&epoll, &device.errands.wakeup, EventData::new_u64(ERRANDS), EventFlags::IN)?;
        Ok(Box::new(Self {
            listeners,
            connection,
            device: shared.clone(),
            history,
            epoll,
            options: device.options.clone(),
            member: device.member.clone(),
            errands: device.errands.clone(),
            counters: device.counters.clone(),
            tasks_epoll: device.epoll.clone(),
            log,
        }))
    }

    fn run_errands(&self) {
        eventfd::clear(&self.errands.wakeup);
        let calls = std::mem::take(&mut *lock(&self.errands.calls));
        for (path, call) in self.options.host.iter().cycle().zip(calls) {
            dial(path, &call, &self.tasks_epoll, &self.counters);
        }
        let needs_gateway = std::mem::take(&mut *lock(&self.errands.needs_gateway));
        if needs_gateway && let Err(error) = lock(&self.device).open_gateway() {
            self.log.alert(format_args!("its lanes cannot reach the gateway: {error}; check `ulimit -n`"));
        }
    }
}

impl AsFd for VsockLink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

impl Link for VsockLink {
    fn advance(&mut self) -> Result<Progress, Fault> {
        let mut events = [MaybeUninit::uninit(); 64];
        let Ok((events, _)) = epoll::wait(&*self.epoll, &mut events, Some(&Timespec::default())) else {
            return Ok(Progress::Open);
        };
        for event in events {
            match (event.data.u64(), &mut self.listeners) {
                (FRONT_END, _) if self.connection.advance()? == Progress::Closed => return Ok(Progress::Closed),
                (FRONT_END, _) => {}
                (ERRANDS, _) => self.run_errands(),
                (event, Some(listeners)) => listeners.serve(event, &self.member, &self.counters),
                (_, None) => {}
            }
        }
        Ok(Progress::Open)
    }

    fn save(&self, exporter: &mut FdExporter) -> io::Result<Value> {
        let connection = self.connection.save(exporter)?;
        let device = lock(&self.device).save(exporter);
        let listeners = self.listeners.as_ref().map(|listeners| listeners.save(exporter));
        Ok(serde_json::to_value(SavedVsock { connection, device, history: lock(&self.history).clone(), listeners })?)
    }
}
