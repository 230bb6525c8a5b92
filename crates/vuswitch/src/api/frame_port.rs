//! A port through which a program sends and receives plain frames.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use vuswitch_core::eventfd;
use vuswitch_core::offload::Offloads;
use vuswitch_core::{
    Batch, Delivered, Fault, FrameGroup, Interrupts, MAX_FRAME, Notifications, PortHandle, PortQueues, SharedBytes,
    Sink, Source,
};
use vuswitch_port_runtime::lock;

const MOST_WAITING: usize = 256;

/// A port through which this program sends and receives Ethernet frames. Dropping it removes it.
///
/// The frames have no virtio header, and their offloads are finished. Its descriptor, for `poll` or `epoll`, is
/// readable while a frame waits to be received.
#[must_use = "dropping a port removes it"]
pub struct FramePort {
    queues: PortQueues,
    ingress: Arc<FrameQueue>,
    egress: Arc<FrameQueue>,
    readable: Arc<OwnedFd>,
    _lease: Box<dyn Send + Sync>,
}

struct FrameQueue {
    frames: Mutex<VecDeque<Vec<u8>>>,
    /// Tells the worker that the program has added a frame, or taken one.
    kick: Arc<OwnedFd>,
}

impl FrameQueue {
    fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self { frames: Mutex::default(), kick: Arc::new(eventfd::create()?) }))
    }
}

impl FramePort {
    pub(super) fn new(port: &PortHandle, lease: Box<dyn Send + Sync>) -> io::Result<Self> {
        let ingress = FrameQueue::new()?;
        let egress = FrameQueue::new()?;
        let readable = Arc::new(eventfd::create()?);
        let mut queues = port.connect();
        queues.start_sink(0, Box::new(FrameSink { queue: egress.clone(), readable: readable.clone() }));
        queues.start_source(1, Box::new(FrameSource { queue: ingress.clone(), own: VecDeque::new(), taken: 0 }));
        Ok(Self { queues, ingress, egress, readable, _lease: lease })
    }

    /// The port's name in its switch.
    pub fn name(&self) -> &str {
        self.queues.log().name()
    }

    /// Gives the switch a frame, and never waits.
    ///
    /// # Errors
    /// `WouldBlock` if 256 frames wait for the switch already, and `InvalidInput` for a frame beyond 64 KiB.
    pub fn send(&self, frame: &[u8]) -> io::Result<()> {
        if frame.len() > MAX_FRAME {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, format!("a frame has at most {MAX_FRAME} bytes")));
        }
        let mut frames = lock(&self.ingress.frames);
        if frames.len() == MOST_WAITING {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        frames.push_back(frame.to_vec());
        eventfd::signal(&self.ingress.kick);
        Ok(())
    }

    /// The next frame for the port. If there is none, it waits up to `timeout` for one.
    ///
    /// Up to 256 frames wait here. More wait in the port's backlog, and are dropped as for a guest without buffers.
    pub fn receive(&self, timeout: Duration) -> Option<Vec<u8>> {
        let timeout = Timespec::try_from(timeout).ok();
        let _ = rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(self, PollFlags::IN)], timeout.as_ref()));
        let mut frames = lock(&self.egress.frames);
        let frame = frames.pop_front()?;
        if frames.is_empty() {
            eventfd::clear(&self.readable);
        }
        if frames.len() == MOST_WAITING - 1 {
            eventfd::signal(&self.egress.kick);
        }
        Some(frame)
    }
}

impl AsFd for FramePort {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.readable.as_fd()
    }
}

struct FrameSource {
    queue: Arc<FrameQueue>,
    /// The frames that have left the queue, of which the first `taken` are in a batch.
    own: VecDeque<Vec<u8>>,
    taken: usize,
}

impl Source for FrameSource {
    fn requests(&self) -> Offloads {
        Offloads::empty()
    }

    fn take<'m>(&'m mut self, into: &mut Batch<'m>) -> Result<(), Fault> {
        if self.own.is_empty() {
            std::mem::swap(&mut self.own, &mut lock(&self.queue.frames));
        }
        while let Some(frame) = self.own.get(self.taken).filter(|_| into.has_room()) {
            into.push(SharedBytes::EMPTY, frame.as_slice().into());
            self.taken += 1;
        }
        Ok(())
    }

    fn give_back(&mut self) {
        self.own.drain(..std::mem::take(&mut self.taken));
    }
}

impl Notifications for FrameSource {
    fn kick(&self) -> Arc<OwnedFd> {
        self.queue.kick.clone()
    }

    fn arm(&mut self) -> bool {
        self.own.is_empty() && lock(&self.queue.frames).is_empty()
    }

    fn disarm(&mut self) {}

    fn notify(&mut self, _: &mut Interrupts) {}
}

struct FrameSink {
    queue: Arc<FrameQueue>,
    readable: Arc<OwnedFd>,
}

impl Sink for FrameSink {
    fn accepts(&self) -> Offloads {
        Offloads::empty()
    }

    fn deliver(&mut self, group: FrameGroup<'_>, done: &mut Delivered) -> Result<(), Fault> {
        let mut frames = lock(&self.queue.frames);
        for frame in group.into_iter().take(MOST_WAITING - frames.len()) {
            let mut bytes = vec![0; frame.len()];
            frame.write_to(bytes.as_mut_slice().into());
            done.frames += 1;
            done.bytes += bytes.len();
            frames.push_back(bytes);
        }
        if !frames.is_empty() {
            eventfd::signal(&self.readable);
        }
        Ok(())
    }
}

impl Notifications for FrameSink {
    fn kick(&self) -> Arc<OwnedFd> {
        self.queue.kick.clone()
    }

    fn arm(&mut self) -> bool {
        lock(&self.queue.frames).len() == MOST_WAITING
    }

    fn disarm(&mut self) {}

    fn notify(&mut self, _: &mut Interrupts) {}
}

crate::library::opaque_debug!(FramePort);
