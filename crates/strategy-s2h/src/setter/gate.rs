//! Back-pressure: a guest's queues are read only as far as the ring to the switch has room.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use vuswitch_core::offload::Offloads;
use vuswitch_core::{
    BATCH, Batch, Delivered, Fault, FrameGroup, FrameSet, Interrupts, Notifications, QueueObserver, Routes, Sink,
    Source, Tick,
};
use vuswitch_virtio_net::SourceHook;

use super::line::Line;
use super::routes::RouteCache;
use super::wire::Board;
use crate::channel::{Channel, Way};
use crate::queues::{End, RingSink};
use crate::ring::Corrupt;
use crate::{lock, urgency};

/// The most frames on their way to the switch. Each is one more that a newer frame waits behind.
const WINDOW: usize = 512;

pub(super) struct Gate {
    pub line: Line,
    board: Arc<Board>,
    /// `None` while there is no switch.
    path: Mutex<Option<Path>>,
    /// The kick eventfds of the queues that have frames, and sleep for want of room.
    sleepers: Mutex<Vec<Arc<OwnedFd>>>,
    has_sleepers: AtomicBool,
    has_refused: AtomicBool,
}

struct Path {
    sink: RingSink,
    routes: RouteCache,
    is_open: bool,
}

enum Admission {
    Open {
        frames: usize,
        bytes: usize,
    },
    /// For a moment, while a route starts.
    Held,
    Closed,
}

impl Gate {
    pub fn new(board: Arc<Board>) -> Self {
        let (line, path, sleepers, has_sleepers, has_refused) = Default::default();
        Self { line, board, path, sleepers, has_sleepers, has_refused }
    }

    /// The gate stays shut until `set_open`.
    pub fn set_channel(&self, channel: Option<&Arc<Channel>>) {
        let path = |channel: &Arc<Channel>| Path {
            sink: RingSink::new(channel.clone(), Way::Up),
            routes: RouteCache::new(channel.clone()),
            is_open: false,
        };
        *lock(&self.path) = channel.map(path);
    }

    pub fn set_open(&self, is_open: bool) {
        lock(&self.path).iter_mut().for_each(|path| path.is_open = is_open);
    }

    /// Sends the frames that have a route, and returns their set.
    pub fn route(&self, frames: FrameGroup<'_>, now: Tick, to: &mut Routes) -> FrameSet {
        lock(&self.path).as_mut().map_or(FrameSet::EMPTY, |path| path.routes.route(frames, now, to))
    }

    pub fn count_delivered(&self, frames: usize, bytes: usize) {
        if let Some(path) = &*lock(&self.path) {
            path.sink.producer.channel.counters().delivered.add(frames, bytes);
        }
    }

    fn admit(&self, path: &mut Option<Path>) -> Admission {
        let Some(path) = path.as_mut().filter(|path| path.is_open) else { return Admission::Closed };
        let ring = &mut path.sink.producer;
        if let Err(cause) = ring.look() {
            path.is_open = false;
            self.give_up(cause);
            return Admission::Closed;
        }
        let frames = WINDOW.saturating_sub(ring.waiting()).min(BATCH);
        match ring.sure_bytes(frames) {
            _ if path.routes.must_wait(ring.waiting() == 0, &self.board) => Admission::Held,
            bytes @ 1.. if frames > 0 => Admission::Open { frames, bytes },
            _ => Admission::Closed,
        }
    }

    /// Has `kick` signalled once the gate opens. `false`: it is not closed.
    fn sleep(&self, kick: Arc<OwnedFd>) -> bool {
        let mut path = lock(&self.path);
        let is_closed = matches!(self.admit(&mut path), Admission::Closed);
        if !is_closed || path.as_mut().is_some_and(|path| path.is_open && !path.sink.arm()) {
            return false;
        }
        let mut sleepers = lock(&self.sleepers);
        // Those of stopped queues go.
        sleepers.retain(|other| Arc::strong_count(other) > 1 && !Arc::ptr_eq(other, &kick));
        sleepers.push(kick);
        self.has_sleepers.store(true, Relaxed);
        true
    }

    /// Wakes the sleepers if there is room, and else makes sure that the switch signals when there is.
    pub fn wake_if_open(&self) {
        if !self.has_sleepers.load(Relaxed) {
            return;
        }
        let mut path = lock(&self.path);
        while matches!(self.admit(&mut path), Admission::Closed) {
            if path.as_mut().is_none_or(|path| !path.is_open || path.sink.arm()) {
                return;
            }
        }
        path.iter_mut().for_each(|path| path.sink.disarm());
        self.has_sleepers.store(false, Relaxed);
        let mut notifier = lock(&self.board.notifier);
        let interrupts = notifier.after_fence();
        lock(&self.sleepers).drain(..).for_each(|kick| interrupts.add(&kick));
        notifier.signal();
    }

    #[cold]
    fn give_up(&self, cause: Corrupt) {
        self.line.log(true, &format!("the setter hangs up on the switch: {cause}"));
        self.line.hang_up();
    }
}

/// A gate in each of its roles: the uplink's sink, the end of its source, and the guest's observer.
#[derive(Clone)]
pub(super) struct Gatekeeper(pub Arc<Gate>);

impl QueueObserver for Gatekeeper {
    fn is_holding_back(&self) -> bool {
        self.0.has_refused.swap(false, Relaxed)
    }

    fn changed(&self, announced_mtu: Option<u16>) {
        self.0.line.sync(announced_mtu);
    }
}

impl End for Gatekeeper {
    fn share_core(&self, channel: &Channel, interrupts: &mut Interrupts) {
        interrupts.core_sharing.class = Some(self.0.board.class());
        urgency::heed(channel, interrupts);
    }

    /// The switch has one bell for frames and for room.
    fn attend(&mut self) {
        self.0.wake_if_open();
    }

    fn corrupted(&self, cause: Corrupt) {
        self.0.give_up(cause);
    }
}

/// The sink of an uplink. The gate sees to it that it always has room, so it never waits for any.
pub(super) struct Uplink {
    pub gate: Arc<Gate>,
    pub bell: Arc<OwnedFd>,
}

impl Notifications for Uplink {
    fn kick(&self) -> Arc<OwnedFd> {
        self.bell.clone()
    }

    fn arm(&mut self) -> bool {
        true
    }

    fn disarm(&mut self) {}

    fn notify(&mut self, interrupts: &mut Interrupts) {
        if let Some(Path { sink, .. }) = &mut *lock(&self.gate.path) {
            urgency::heed(&sink.producer.channel, interrupts);
            sink.notify_as(self.gate.board.class(), interrupts);
        }
    }
}

impl Sink for Uplink {
    fn accepts(&self) -> Offloads {
        Offloads::all()
    }

    fn deliver(&mut self, group: FrameGroup<'_>, done: &mut Delivered) -> Result<(), Fault> {
        let outcome = lock(&self.gate.path).as_mut().map_or(Ok(()), |path| path.sink.deliver(group, done));
        outcome.inspect_err(|_| self.gate.give_up(Corrupt::Position))
    }
}

impl SourceHook for Gatekeeper {
    fn take<'m>(&'m mut self, source: &'m mut dyn Source, into: &mut Batch<'m>) -> Result<(), Fault> {
        let Admission::Open { frames, bytes } = self.0.admit(&mut lock(&self.0.path)) else {
            self.0.has_refused.store(true, Relaxed);
            return Ok(());
        };
        into.narrow(frames, bytes);
        source.take(into)
    }

    fn before_notify(&mut self, interrupts: &mut Interrupts) {
        interrupts.core_sharing.class = Some(self.0.board.class());
    }

    fn may_sleep(&mut self, source: &dyn Source) -> bool {
        self.0.sleep(source.kick())
    }
}
