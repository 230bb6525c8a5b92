//! The backlogs that one worker drains.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use super::Target;
use super::pump::Pump;
use super::schedule::QueueKey;
use super::sleeper::{Sleeper, WatchId};
use crate::Tick;
use crate::port::{Draining, SharedPort};

/// How long a full receiver is polled before the worker waits for its kick.
const PATIENCE: Duration = Duration::from_micros(20);
/// Deadlines are rounded up to this, so that many stuck receivers share one wake-up.
const DEADLINE_GRAIN_NANOS: u64 = 10_000_000;

struct Drain {
    port: Arc<SharedPort>,
    queue: u16,
    last_progress: Tick,
    /// Kept between waits: a new watch on an eventfd that nobody reads would fire at once.
    watch: Option<(Arc<OwnedFd>, WatchId)>,
    deadline: Tick,
}

#[derive(Default)]
pub(super) struct Drains {
    polled: Vec<Drain>,
    waiting: HashMap<QueueKey, Drain>,
    /// When the first waiting frame expires.
    pub deadline: Option<Tick>,
}

impl Drains {
    /// Takes a backlog on, or looks again at one that this worker has.
    pub fn add(&mut self, port: Arc<SharedPort>, queue: u16, now: Tick) {
        self.wake((port.id, queue), now);
        if !self.polled.iter().any(|drain| Arc::ptr_eq(&drain.port, &port) && drain.queue == queue) {
            self.polled.push(Drain { port, queue, last_progress: now, watch: None, deadline: Tick::NEVER });
        }
    }

    pub fn wake(&mut self, key: QueueKey, last_progress: Tick) {
        let Some(drain) = self.waiting.remove(&key) else { return };
        if let Some(lane) = drain.port.receiver().lane(drain.queue) {
            lane.outlet.disarm();
        }
        self.polled.push(Drain { last_progress, ..drain });
    }

    /// Wakes the backlogs that have frames to expire.
    pub fn wake_due(&mut self, now: Tick) {
        let due: Vec<_> = self.waiting.iter().filter(|(_, drain)| drain.deadline <= now).map(|(key, _)| *key).collect();
        due.into_iter().for_each(|key| self.wake(key, Tick(0)));
        self.deadline = self.waiting.values().map(|drain| drain.deadline).min();
    }

    #[inline]
    pub fn is_polling(&self) -> bool {
        !self.polled.is_empty()
    }

    #[inline]
    pub fn awaits_kicks(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Gives each polled backlog one batch, and says whether any moved.
    pub fn step(&mut self, pump: &mut Pump, sleeper: &mut Sleeper<Target>, grant: u64, now: Tick) -> bool {
        let (mut index, mut has_moved) = (0, false);
        while let Some(drain) = self.polled.get_mut(index) {
            match pump.drain(&drain.port, drain.queue, grant, now) {
                Draining::Done => self.polled.swap_remove(index).watch(None, sleeper),
                Draining::Stuck if now - drain.last_progress >= PATIENCE && drain.arm(sleeper) => {
                    let drain = self.polled.swap_remove(index);
                    self.deadline = Some(self.deadline.unwrap_or(Tick::NEVER).min(drain.deadline));
                    self.waiting.insert((drain.port.id, drain.queue), drain);
                }
                Draining::Stuck => index += 1,
                Draining::Moving => {
                    (drain.last_progress, has_moved) = (now, true);
                    index += 1;
                }
            }
        }
        has_moved
    }
}

impl Drain {
    /// `false`: the receiver has room after all.
    fn arm(&mut self, sleeper: &mut Sleeper<Target>) -> bool {
        let mut receiver = self.port.receiver();
        let Some(lane) = receiver.lane(self.queue).filter(|lane| !lane.backlog.is_empty()) else { return false };
        if !lane.outlet.arm() {
            return false;
        }
        self.deadline = Tick(lane.backlog.deadline().0.next_multiple_of(DEADLINE_GRAIN_NANOS));
        let kick = lane.outlet.kick();
        drop(receiver);
        self.watch(kick, sleeper);
        true
    }

    fn watch(&mut self, kick: Option<Arc<OwnedFd>>, sleeper: &mut Sleeper<Target>) {
        if self.watch.as_ref().map(|(watched, _)| Arc::as_ptr(watched)) == kick.as_ref().map(Arc::as_ptr) {
            return;
        }
        if let Some((_, old)) = self.watch.take() {
            sleeper.unwatch(old);
        }
        // If the kernel refuses the watch, the deadline still brings the worker back.
        let target = Target::Sink((self.port.id, self.queue));
        self.watch = kick.and_then(|kick| Some((kick.clone(), sleeper.watch(kick, target).ok()?)));
    }
}
