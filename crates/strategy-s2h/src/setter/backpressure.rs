//! Back-pressure: a guest's queues are read only as far as the ring to the switch has room.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use vuswitch_core::offload::Offloads;
use vuswitch_core::{
    BATCH, Batch, Delivered, Fault, FrameGroup, FrameSet, Interrupts, Notifications, QueueObserver, Routes, Sink,
    Source, Tick,
};
use vuswitch_port_runtime::lock;
use vuswitch_virtio_net::SourceHook;

use super::control_link::ControlLink;
use super::routes::RouteTable;
use super::shared::SetterShared;
use crate::channel::{Channel, RingId};
use crate::queues::{ChannelSide, RingSink};
use crate::ring::CorruptRing;
use crate::urgency;

/// The most frames on their way to the switch. Each is one more that a newer frame waits behind.
const WINDOW: usize = 512;

pub(super) struct Backpressure {
    pub control: ControlLink,
    shared: Arc<SetterShared>,
    /// `None` while there is no switch.
    uplink: Mutex<Option<UplinkRing>>,
    /// The kick eventfds of the queues that have frames, and sleep for want of room.
    sleepers: Mutex<Vec<Arc<OwnedFd>>>,
    has_sleepers: AtomicBool,
    has_refused: AtomicBool,
}

struct UplinkRing {
    sink: RingSink,
    routes: RouteTable,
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

impl Backpressure {
    pub fn new(shared: Arc<SetterShared>) -> Self {
        Self {
            control: ControlLink::default(),
            shared,
            uplink: Mutex::default(),
            sleepers: Mutex::default(),
            has_sleepers: false.into(),
            has_refused: false.into(),
        }
    }

    /// Nothing is admitted until `set_open`.
    pub fn set_channel(&self, channel: Option<&Arc<Channel>>) {
        let uplink = |channel: &Arc<Channel>| UplinkRing {
            sink: RingSink::new(channel.clone(), RingId::ToSwitch),
            routes: RouteTable::new(channel.clone()),
            is_open: false,
        };
        *lock(&self.uplink) = channel.map(uplink);
    }

    pub fn set_open(&self, is_open: bool) {
        if let Some(uplink) = &mut *lock(&self.uplink) {
            uplink.is_open = is_open;
        }
    }

    /// Sends the frames that have a route, and returns their set.
    pub fn route(&self, frames: FrameGroup<'_>, now: Tick, to: &mut Routes) -> FrameSet {
        lock(&self.uplink).as_mut().map_or(FrameSet::EMPTY, |uplink| uplink.routes.route(frames, now, to))
    }

    pub fn count_delivered(&self, frames: usize, bytes: usize) {
        if let Some(uplink) = &*lock(&self.uplink) {
            uplink.sink.producer.channel.counters().delivered.add(frames, bytes);
        }
    }

    fn admit(&self, uplink: &mut Option<UplinkRing>) -> Admission {
        let Some(uplink) = uplink.as_mut().filter(|uplink| uplink.is_open) else { return Admission::Closed };
        let ring = &mut uplink.sink.producer;
        if let Err(cause) = ring.look() {
            uplink.is_open = false;
            self.hang_up(cause);
            return Admission::Closed;
        }
        let frames = WINDOW.saturating_sub(ring.waiting()).min(BATCH);
        match ring.sure_bytes(frames) {
            _ if uplink.routes.must_wait(ring.waiting() == 0, &self.shared) => Admission::Held,
            bytes @ 1.. if frames > 0 => Admission::Open { frames, bytes },
            _ => Admission::Closed,
        }
    }

    /// Has `kick` signalled once frames are admitted again. `false`: they are now.
    fn sleep(&self, kick: Arc<OwnedFd>) -> bool {
        let mut uplink = lock(&self.uplink);
        let is_closed = matches!(self.admit(&mut uplink), Admission::Closed);
        if !is_closed || uplink.as_mut().is_some_and(|uplink| uplink.is_open && !uplink.sink.arm()) {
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
        let mut uplink = lock(&self.uplink);
        while matches!(self.admit(&mut uplink), Admission::Closed) {
            if uplink.as_mut().is_none_or(|uplink| !uplink.is_open || uplink.sink.arm()) {
                return;
            }
        }
        if let Some(uplink) = &mut *uplink {
            uplink.sink.disarm();
        }
        self.has_sleepers.store(false, Relaxed);
        let mut notifier = lock(&self.shared.notifier);
        let interrupts = notifier.after_fence();
        lock(&self.sleepers).drain(..).for_each(|kick| interrupts.add(&kick));
        notifier.signal();
    }

    #[cold]
    fn hang_up(&self, cause: CorruptRing) {
        self.control.log(true, &format!("the setter hangs up on the switch: {cause}"));
        self.control.hang_up();
    }
}

/// Applies the back-pressure to the guest's queues, and lifts it from the source that reads the switch's ring.
#[derive(Clone)]
pub(super) struct BackpressureHook(pub Arc<Backpressure>);

impl QueueObserver for BackpressureHook {
    fn is_holding_back(&self) -> bool {
        self.0.has_refused.swap(false, Relaxed)
    }

    fn changed(&self, announced_mtu: Option<u16>) {
        self.0.control.sync(announced_mtu);
    }
}

impl ChannelSide for BackpressureHook {
    fn share_core(&self, channel: &Channel, interrupts: &mut Interrupts) {
        interrupts.core_sharing.class = Some(self.0.shared.class());
        urgency::obey(channel, interrupts);
    }

    /// The switch has one eventfd for frames and for room.
    fn before_poll(&mut self) {
        self.0.wake_if_open();
    }

    fn corrupted(&self, cause: CorruptRing) {
        self.0.hang_up(cause);
    }
}

/// The sink of an uplink. The back-pressure sees to it that it always has room, so it never waits for any.
pub(super) struct UplinkSink {
    pub backpressure: Arc<Backpressure>,
    pub room_eventfd: Arc<OwnedFd>,
}

impl Notifications for UplinkSink {
    fn kick(&self) -> Arc<OwnedFd> {
        self.room_eventfd.clone()
    }

    fn arm(&mut self) -> bool {
        true
    }

    fn disarm(&mut self) {}

    fn notify(&mut self, interrupts: &mut Interrupts) {
        if let Some(UplinkRing { sink, .. }) = &mut *lock(&self.backpressure.uplink) {
            urgency::obey(&sink.producer.channel, interrupts);
            sink.notify_as(self.backpressure.shared.class(), interrupts);
        }
    }
}

impl Sink for UplinkSink {
    fn accepts(&self) -> Offloads {
        Offloads::all()
    }

    fn deliver(&mut self, group: FrameGroup<'_>, done: &mut Delivered) -> Result<(), Fault> {
        let outcome =
            lock(&self.backpressure.uplink).as_mut().map_or(Ok(()), |uplink| uplink.sink.deliver(group, done));
        outcome.inspect_err(|_| self.backpressure.hang_up(CorruptRing::Position))
    }
}

impl SourceHook for BackpressureHook {
    fn take<'m>(&'m mut self, source: &'m mut dyn Source, into: &mut Batch<'m>) -> Result<(), Fault> {
        let Admission::Open { frames, bytes } = self.0.admit(&mut lock(&self.0.uplink)) else {
            self.0.has_refused.store(true, Relaxed);
            return Ok(());
        };
        into.narrow(frames, bytes);
        source.take(into)
    }

    fn before_notify(&mut self, interrupts: &mut Interrupts) {
        interrupts.core_sharing.class = Some(self.0.shared.class());
    }

    fn may_sleep(&mut self, source: &dyn Source) -> bool {
        self.0.sleep(source.kick())
    }
}
