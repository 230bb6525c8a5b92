//! A TAP device.
//!
//! Its state is read from its descriptors and not by its name, so it may be renamed or moved to another namespace.

mod direct;
mod open;
mod queues;

use std::cell::Cell;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::PollFlags;
use rustix::event::epoll::EventFlags;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use vuswitch_core::offload::Offloads;
use vuswitch_core::{Fault, PortHandle, PortQueues};
use vuswitch_port_runtime::{FdExporter, HostDevice, InheritedFds, Link, OpenError, Progress, SavedFd};

use crate::events::{LinkEvents, readiness};
use crate::netlink::{Interface, InterfaceChanges};
use crate::{InterfaceName, queue_numbers};
use queues::{TapSink, TapSource};

/// A `tap:` port.
pub struct TapDevice {
    name: InterfaceName,
    queues: usize,
    /// Somebody else made the device. If it goes, they will want to make it again, and ours would be in their way.
    is_borrowed: bool,
    is_elsewhere: bool,
}

/// Makes a device with one queue, in this thread's namespace.
pub(crate) fn make(name: &InterfaceName) -> Result<OwnedFd, OpenError> {
    Ok(open::attach(name, 1, false)?.remove(0))
}

struct TapLink {
    /// `None` while the device is down.
    queues: Option<PortQueues>,
    name: InterfaceName,
    port: PortHandle,
    files: Vec<Arc<OwnedFd>>,
    offloads: Offloads,
    is_borrowed: bool,
    events: Arc<LinkEvents>,
    /// `None` for a device that was made in another namespace.
    changes: Option<InterfaceChanges>,
    /// The device's index and its `tx_dropped`, when its drops were last counted.
    counted: Cell<Option<(u32, u64)>>,
    is_shared: Cell<bool>,
}

/// Later versions must read this form.
#[derive(Serialize, Deserialize)]
struct SavedTap {
    files: Vec<SavedFd>,
    is_borrowed: bool,
    #[serde(default)]
    counted: Option<(u32, u64)>,
}

impl TapDevice {
    pub fn new(name: InterfaceName, queues: usize) -> Self {
        Self { name, queues, is_borrowed: false, is_elsewhere: false }
    }

    pub(crate) fn in_another_namespace(name: InterfaceName) -> Self {
        Self { is_elsewhere: true, ..Self::new(name, 1) }
    }

    /// Takes a device that somebody else has opened.
    pub(crate) fn adopt(&self, file: OwnedFd, port: &PortHandle) -> Result<Box<dyn Link>, OpenError> {
        open::check(&file)?;
        self.link(vec![file], None, port)
    }

    fn link(
        &self,
        files: Vec<OwnedFd>,
        counted: Option<(u32, u64)>,
        port: &PortHandle,
    ) -> Result<Box<dyn Link>, OpenError> {
        let offloads = open::configure(files.first().ok_or(io::Error::from(io::ErrorKind::InvalidData))?)?;
        let events = Arc::new(LinkEvents::new()?);
        let changes = (!self.is_elsewhere).then(InterfaceChanges::subscribe).transpose()?;
        changes.iter().try_for_each(|changes| events.add(changes, EventFlags::IN))?;
        let name = self.name.clone();
        let port = port.clone();
        let files = files.into_iter().map(Arc::new).collect();
        let is_borrowed = self.is_borrowed;
        let mut link = TapLink {
            queues: None,
            name,
            port,
            files,
            offloads,
            is_borrowed,
            events,
            changes,
            counted: counted.into(),
            is_shared: false.into(),
        };
        match link.is_up()? {
            true => link.start()?,
            false => link.await_up()?,
        }
        Ok(Box::new(link))
    }
}

impl HostDevice for TapDevice {
    fn open(&mut self, port: &PortHandle) -> Result<Box<dyn Link>, OpenError> {
        let name = &self.name;
        let device = self.name.look_up()?;
        let exists = device.is_some();
        // The kernel would let us join a `multi_queue` device, and give each of us some of its flows.
        if device.is_some_and(|device| device.tap_queues > 0) {
            return Err(open::taken(name).into());
        }
        if self.is_borrowed && !exists {
            return Err(OpenError::Absent(deleted(name, true)));
        }
        let files = open::attach(name, self.queues, exists)?;
        if name.look_up()?.is_some_and(|device| device.tap_queues > files.len()) {
            return Err(open::taken(name).into());
        }
        self.is_borrowed = exists;
        if !exists {
            name.bring_up()?;
        }
        self.link(files, None, port)
    }

    fn resume(
        &mut self,
        saved: Value,
        inherited: &mut InheritedFds,
        port: &PortHandle,
    ) -> Result<Box<dyn Link>, OpenError> {
        let SavedTap { files, is_borrowed, counted } = serde_json::from_value(saved).map_err(io::Error::from)?;
        self.is_borrowed = is_borrowed;
        self.link(inherited.claim_all(files)?, counted, port)
    }
}

fn deleted(name: &InterfaceName, is_borrowed: bool) -> String {
    match is_borrowed {
        true => format!("the device {name} was deleted; make it again with `{}`", open::command_to_make(name)),
        false => {
            format!("the device {name} was deleted; the switch makes it again, but you must restore its addresses")
        }
    }
}

impl TapLink {
    fn is_up(&self) -> Result<bool, OpenError> {
        match readiness(&self.files[0], PollFlags::OUT) {
            state if state.contains(PollFlags::ERR) && self.changes.is_none() => Err(OpenError::Absent(format!(
                "its namespace has ended, or the device {} there was deleted",
                self.name
            ))),
            state if state.contains(PollFlags::ERR) => Err(OpenError::Absent(deleted(&self.name, self.is_borrowed))),
            state => Ok(state.contains(PollFlags::OUT)),
        }
    }

    /// `None`: it is in another network namespace.
    fn device(&self) -> Option<Interface> {
        self.changes.as_ref()?;
        open::name_of(&self.files[0])?.look_up().ok()?.filter(|device| device.kind == "tun")
    }

    /// What the host sends is dropped if the device's queue is full, and counts as the device's `tx_dropped`.
    fn count_drops(&self, device: &Interface) {
        let (index, before) = self.counted.get().unwrap_or((device.index, device.tx_dropped));
        // Otherwise ours has left the namespace, and another has taken its name.
        if index == device.index {
            self.counted.set(Some((index, device.tx_dropped)));
            if let Some(queues) = &self.queues {
                queues.count_host_drops(device.tx_dropped.saturating_sub(before));
            }
        }
    }

    /// Nothing keeps another program from joining a `multi_queue` device later.
    fn warn_if_shared(&self, device: &Interface) {
        let is_shared = device.tap_queues > self.files.len();
        match (self.is_shared.replace(is_shared), is_shared) {
            (false, true) => self.port.log().warn(format_args!("{}", open::taken(&self.name))),
            (true, false) if self.queues.is_some() => self.port.log().forget_warning(),
            _ => {}
        }
    }

    fn start(&mut self) -> io::Result<()> {
        // What the device dropped while the port did not run is not the port's loss.
        if self.counted.get().is_none() {
            self.counted.set(self.device().map(|device| (device.index, device.tx_dropped)));
        }
        self.events.remove(&self.files[0]);
        let queues = self.queues.insert(self.port.connect());
        for (pair, file) in self.files.iter().enumerate() {
            let [sink, source] = queue_numbers(pair);
            queues.start_sink(sink, Box::new(TapSink::new(file.clone(), self.offloads, self.events.clone())?));
            queues.start_source(source, Box::new(TapSource::new(file.clone(), self.events.clone(), queues.port())?));
        }
        Ok(())
    }

    fn await_up(&mut self) -> io::Result<()> {
        let name = &self.name;
        let place = if self.changes.is_none() { " in its namespace" } else { "" };
        self.port.log().warn(format_args!("the device {name} is down; run `ip link set {name} up`{place}"));
        if let Some(device) = self.device() {
            self.count_drops(&device);
        }
        self.queues = None;
        self.counted.set(None);
        // Deletion wakes only those who wait to read.
        self.events.add(&self.files[0], EventFlags::IN | EventFlags::OUT)
    }
}

impl AsFd for TapLink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

impl Link for TapLink {
    fn advance(&mut self) -> Result<Progress, Fault> {
        self.events.clear();
        self.changes.iter().for_each(InterfaceChanges::clear);
        match (self.is_up()?, &self.queues) {
            (true, None) => {
                self.start()?;
                self.port.log().info(format_args!("the device {} is up", self.name));
            }
            (false, Some(_)) => self.await_up()?,
            _ => {}
        }
        Ok(Progress::Open)
    }

    fn refresh_counters(&self) {
        if let Some(device) = self.device() {
            self.count_drops(&device);
            self.warn_if_shared(&device);
        }
    }

    fn save(&self, exporter: &mut FdExporter) -> io::Result<Value> {
        let files = self.files.iter().map(|file| exporter.keep(file)).collect();
        Ok(serde_json::to_value(SavedTap { files, is_borrowed: self.is_borrowed, counted: self.counted.get() })?)
    }
}

impl Drop for TapLink {
    fn drop(&mut self) {
        if let Some(device) = self.device() {
            self.count_drops(&device);
        }
        // A device that outlives the port keeps its offloads, which its next user may not expect.
        let _ = open::set_offloads(&self.files[0], 0);
    }
}
