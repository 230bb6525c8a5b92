//! What workers and control threads share about one port.

mod backlog;
mod lane;
mod log;
mod pool;
mod rate;
mod receiver;
mod stalls;
mod steering;
mod tap;

use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU16, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use spin::mutex::{SpinMutex, SpinMutexGuard};

use crate::{Fault, Forwarder, FrameGroup, PortId, Presence, Tick, WorkerId, lock};
pub(crate) use lane::{Delivery, Draining};
pub use log::PortLog;
pub(crate) use pool::Pool;
use pool::Share;
use rate::Limiter;
pub use rate::Rate;
pub(crate) use receiver::Receiver;
pub(crate) use stalls::{Access, Stalls};
pub use tap::{Direction, Recording, Tap};

/// The MTU of a port for which neither its settings nor its front end name one.
pub const DEFAULT_MTU: u16 = 9000;

/// A port's scheduling class.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    High,
    #[default]
    Normal,
    Low,
}

/// What the core needs to know of a port. All of it can change while the port runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PortSettings {
    pub mtu: Option<u16>,
    pub priority: Priority,
    pub send_rate: Option<Rate>,
    /// The worker that must read the port's queues.
    pub worker: Option<WorkerId>,
    /// A wire to or from the port uses direct receive, where its ends can.
    pub is_direct: bool,
}

pub(crate) struct SharedPort {
    pub id: PortId,
    pub log: PortLog,
    pub limiter: Limiter,
    pub stalls: Stalls,
    mtu: AtomicU16,
    priority: AtomicU8,
    is_direct: AtomicBool,
    is_faulted: AtomicBool,
    /// Also held while the port's presence changes, so that a fault and a restart cannot cross.
    fault: Mutex<Option<String>>,
    is_tapped: AtomicBool,
    taps: Mutex<Vec<Arc<Tap>>>,
    receiver: Aligned<SpinMutex<Receiver>>,
}

/// Keeps what senders' workers write off the cache line that the port's own worker reads.
#[repr(align(128))]
struct Aligned<T>(T);

impl SharedPort {
    pub fn new(id: PortId, name: &str, share: Arc<Share>) -> Self {
        Self {
            id,
            log: PortLog::new(name),
            limiter: Limiter::default(),
            stalls: Stalls::default(),
            is_direct: false.into(),
            mtu: DEFAULT_MTU.into(),
            priority: (Priority::Normal as u8).into(),
            is_faulted: false.into(),
            fault: Mutex::default(),
            is_tapped: false.into(),
            taps: Mutex::default(),
            receiver: Aligned(SpinMutex::new(Receiver::new(share))),
        }
    }

    /// Locks the port's receiving side. Unlike a futex lock, this one is released by a plain store,
    /// so a batch's writes to the guest drain in the background while the worker goes on.
    #[inline]
    pub fn receiver(&self) -> SpinMutexGuard<'_, Receiver> {
        self.receiver.0.try_lock().unwrap_or_else(|| self.wait_for_receiver())
    }

    #[cold]
    fn wait_for_receiver(&self) -> SpinMutexGuard<'_, Receiver> {
        let mut tries = 0u32;
        loop {
            if let Some(guard) = (!self.receiver.0.is_locked()).then(|| self.receiver.0.try_lock()).flatten() {
                return guard;
            }
            tries = tries.saturating_add(1);
            match tries {
                ..500 => std::hint::spin_loop(),
                // The holder has lost its core, perhaps to this thread.
                500..520 => std::thread::yield_now(),
                _ => std::thread::sleep(Duration::from_micros(20)),
            }
        }
    }

    #[inline]
    pub fn mtu(&self) -> usize {
        self.mtu.load(Relaxed).into()
    }

    #[inline]
    pub fn priority(&self) -> Priority {
        [Priority::High, Priority::Normal, Priority::Low][usize::from(self.priority.load(Relaxed))]
    }

    pub fn apply(&self, settings: &PortSettings, announced_mtu: Option<u16>) {
        self.mtu.store(settings.mtu.into_iter().chain(announced_mtu).min().unwrap_or(DEFAULT_MTU), Relaxed);
        self.priority.store(settings.priority as u8, Relaxed);
        self.is_direct.store(settings.is_direct, Relaxed);
        self.limiter.set(settings.send_rate);
    }

    #[inline]
    pub fn is_direct(&self) -> bool {
        self.is_direct.load(Relaxed)
    }

    #[inline]
    pub fn is_faulted(&self) -> bool {
        self.is_faulted.load(Relaxed)
    }

    #[inline]
    pub fn may_receive(&self, now: Tick) -> bool {
        !self.is_faulted() && self.stalls.pause(Access::Writing, now).is_none()
    }

    #[inline]
    pub fn is_tapped(&self) -> bool {
        self.is_tapped.load(Relaxed)
    }

    /// Shows frames to the port's captures, if it has any.
    #[inline]
    pub fn show(&self, frames: FrameGroup<'_>, direction: Direction, now: Tick) {
        if self.is_tapped() {
            lock(&self.taps).iter().for_each(|tap| tap.record(frames, direction, now));
        }
    }

    pub fn set_tap(&self, tap: &Arc<Tap>, is_on: bool) {
        let mut taps = lock(&self.taps);
        taps.retain(|other| !Arc::ptr_eq(other, tap));
        taps.extend(is_on.then(|| tap.clone()));
        self.is_tapped.store(!taps.is_empty(), Relaxed);
    }

    pub fn fault(&self) -> Option<String> {
        lock(&self.fault).clone()
    }

    /// Stops the port. Only the first cause is logged.
    #[cold]
    pub fn fail(&self, cause: &Fault, forward: &dyn Forwarder) {
        let mut fault = lock(&self.fault);
        if fault.is_none() {
            self.log.warn(format_args!("stopped: {cause}"));
            *fault = Some(cause.to_string());
            self.is_faulted.store(true, Relaxed);
            forward.set_presence(self.id, Presence::Absent);
        }
    }

    /// A port with no queues left is over its fault.
    pub fn set_presence(&self, presence: Presence, forward: &dyn Forwarder) {
        let mut fault = lock(&self.fault);
        if presence == Presence::Absent {
            *fault = None;
            self.is_faulted.store(false, Relaxed);
        }
        if fault.is_none() {
            forward.set_presence(self.id, presence);
        }
    }
}
