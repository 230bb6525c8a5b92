//! A NIC through AF_XDP, with a socket on each of its queues.

mod btf;
mod open;
mod program;
mod queues;
mod ring;
mod socket;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use vuswitch_core::{Fault, PortHandle, PortQueues};
use vuswitch_port_runtime::{FdExporter, HostDevice, InheritedFds, Link, OpenError, Progress, SavedFd};

use crate::events::LinkEvents;
use crate::netlink::InterfaceChanges;
use crate::queue_numbers;
pub use open::Xdp;
use open::XdpAttachment;
use queues::{XdpSink, XdpSource};
use socket::{SavedXdpSocket, XdpSocket};

/// How long the port's thread leaves a busy driver alone, before it offers the frames that wait again.
const RESEND_TIME: Duration = Duration::from_micros(200);

struct XdpLink {
    queues: PortQueues,
    device: Xdp,
    port: PortHandle,
    attachment: XdpAttachment,
    has_carrier: bool,
    events: Arc<LinkEvents>,
    changes: InterfaceChanges,
}

/// Later versions must read this form.
#[derive(Serialize, Deserialize)]
struct SavedXdp {
    index: u32,
    mtu: u32,
    #[serde(rename = "anchors")]
    held_open: [SavedFd; 2],
    sockets: Vec<SavedXdpSocket>,
    #[serde(default)]
    restores_tags: bool,
}

impl Xdp {
    fn link(&self, attachment: XdpAttachment, port: &PortHandle) -> Result<Box<dyn Link>, OpenError> {
        let events = Arc::new(LinkEvents::new()?);
        let changes = InterfaceChanges::subscribe()?;
        let mut queues = port.connect();
        events.add(&changes, EventFlags::IN)?;
        // The interface may have changed before the subscription.
        events.wake();
        queues.set_announced_mtu(attachment.mtu.try_into().ok());
        for (pair, socket) in attachment.sockets.iter().enumerate() {
            let [sink, source] = queue_numbers(pair);
            queues.start_sink(sink, Box::new(XdpSink::new(socket.clone(), events.clone())?));
            queues.start_source(source, Box::new(XdpSource::new(socket.clone())?));
        }
        let device = self.clone();
        let port = port.clone();
        Ok(Box::new(XdpLink { queues, device, port, attachment, has_carrier: true, events, changes }))
    }
}

impl HostDevice for Xdp {
    fn open(&mut self, port: &PortHandle) -> Result<Box<dyn Link>, OpenError> {
        self.link(self.attach()?, port)
    }

    fn resume(
        &mut self,
        saved: Value,
        inherited: &mut InheritedFds,
        port: &PortHandle,
    ) -> Result<Box<dyn Link>, OpenError> {
        let SavedXdp { index, mtu, held_open: [program, promiscuity], sockets, restores_tags } =
            serde_json::from_value(saved).map_err(io::Error::from)?;
        let held_open = [inherited.claim(program)?, inherited.claim(promiscuity)?];
        let sockets = sockets.into_iter().map(|socket| XdpSocket::resume(socket, inherited).map(Arc::new));
        let mut attachment =
            XdpAttachment { index, mtu, held_open, sockets: sockets.collect::<io::Result<_>>()?, restores_tags };
        attachment.restores_tags = restores_tags || self.begin_restoring_tags(&attachment).is_ok();
        self.link(attachment, port)
    }
}

impl AsFd for XdpLink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

impl Link for XdpLink {
    fn advance(&mut self) -> Result<Progress, Fault> {
        self.events.clear();
        self.changes.clear();
        let name = &self.device.name;
        let now = self.device.usable_interface()?;
        if (now.index, now.mtu, name.receive_queues()?)
            != (self.attachment.index, self.attachment.mtu, self.attachment.sockets.len())
        {
            return Err(format!("the interface {name} has changed, so the switch attaches to it again").into());
        }
        if !self.attachment.restores_tags {
            self.device.check_tags_are_inline(&now)?;
        }
        // No reason to let go: many NICs lose their carrier for a while whenever a program is attached.
        match (std::mem::replace(&mut self.has_carrier, now.has_carrier), now.has_carrier) {
            (true, false) => self.port.log().warn(format_args!("{name} has no carrier; check its cable and its peer")),
            (false, true) => {
                self.port.log().forget_warning();
                self.port.log().info(format_args!("{name} has a carrier"));
            }
            _ => {}
        }
        if self.attachment.sockets.iter().filter(|socket| !socket.send()).count() > 0 {
            std::thread::sleep(RESEND_TIME);
            self.events.wake();
        }
        Ok(Progress::Open)
    }

    fn refresh_counters(&self) {
        self.queues.count_host_drops(self.attachment.sockets.iter().map(|socket| socket.new_drops()).sum());
    }

    fn mode(&self) -> Option<&'static str> {
        Some(if self.attachment.sockets.iter().all(|socket| socket.is_zero_copy) { "zero-copy" } else { "copy" })
    }

    fn save(&self, exporter: &mut FdExporter) -> io::Result<Value> {
        let XdpAttachment { index, mtu, ref held_open, ref sockets, restores_tags } = self.attachment;
        let held_open = held_open.each_ref().map(|fd| exporter.keep(fd));
        let sockets = sockets.iter().map(|socket| socket.save(exporter)).collect();
        Ok(serde_json::to_value(SavedXdp { index, mtu, held_open, sockets, restores_tags })?)
    }
}

impl Drop for XdpLink {
    fn drop(&mut self) {
        self.refresh_counters();
    }
}
