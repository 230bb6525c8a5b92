//! The backlogs that one worker drains.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use super::waiter::{KickWaiter, WakeTarget, WatchId};
use crate::Tick;
use crate::datapath::Datapath;
use crate::id::QueueKey;
use crate::port::{DrainState, SharedPort};

/// How long a full receiver is polled before the worker waits for its kick.
const PATIENCE: Duration = Duration::from_micros(20);
/// Deadlines are rounded up to this, so that many stuck receivers share one wake-up.
const DEADLINE_GRAIN_NANOS: u64 = 10_000_000;

struct BacklogDrain {
    port: Arc<SharedPort>,
    queue: u16,
    last_progress: Tick,
    /// Kept between waits: a new watch on an eventfd that nobody reads would fire at once.
    watch: Option<(Arc<OwnedFd>, WatchId)>,
    deadline: Tick,
}

#[derive(Default)]
pub(super) struct DrainSchedule {
    polled: Vec<BacklogDrain>,
    waiting: HashMap<QueueKey, BacklogDrain>,
    /// When the first waiting frame expires.
    pub deadline: Option<Tick>,
}

impl DrainSchedule {
    /// Takes a backlog on, or looks again at one that this worker has.
    pub fn add(&mut self, port: Arc<SharedPort>, queue: u16, now: Tick) {
        self.wake((port.id, queue), now);
        if !self.polled.iter().any(|drain| Arc::ptr_eq(&drain.port, &port) && drain.queue == queue) {
            self.polled.push(BacklogDrain { port, queue, last_progress: now, watch: None, deadline: Tick::NEVER });
        }
    }

    pub fn wake(&mut self, key: QueueKey, last_progress: Tick) {
        let Some(drain) = self.waiting.remove(&key) else { return };
        if let Some(output) = drain.port.receiver().output(drain.queue) {
            output.sink.disarm();
        }
        self.polled.push(BacklogDrain { last_progress, ..drain });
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
    pub fn step(&mut self, datapath: &mut Datapath, waiter: &mut KickWaiter, grant: u64, now: Tick) -> bool {
        let mut index = 0;
        let mut has_moved = false;
        while let Some(drain) = self.polled.get_mut(index) {
            match datapath.drain(&drain.port, drain.queue, grant, now) {
                DrainState::Done => self.polled.swap_remove(index).watch(None, waiter),
                DrainState::Stuck if now - drain.last_progress >= PATIENCE && drain.arm(waiter) => {
                    let drain = self.polled.swap_remove(index);
                    self.deadline = Some(self.deadline.unwrap_or(Tick::NEVER).min(drain.deadline));
                    self.waiting.insert((drain.port.id, drain.queue), drain);
                }
                DrainState::Stuck => index += 1,
                DrainState::Moving => {
                    drain.last_progress = now;
                    has_moved = true;
                    index += 1;
                }
            }
        }
        has_moved
    }
}

impl BacklogDrain {
    /// `false`: the receiver has room after all.
    fn arm(&mut self, waiter: &mut KickWaiter) -> bool {
        let mut receiver = self.port.receiver();
        let Some(output) = receiver.output(self.queue).filter(|output| !output.backlog.is_empty()) else {
            return false;
        };
        if !output.sink.arm() {
            return false;
        }
        self.deadline = Tick(output.backlog.deadline().0.next_multiple_of(DEADLINE_GRAIN_NANOS));
        let kick = output.sink.kick();
        drop(receiver);
        self.watch(kick, waiter);
        true
    }

    fn watch(&mut self, kick: Option<Arc<OwnedFd>>, waiter: &mut KickWaiter) {
        if self.watch.as_ref().map(|(watched, _)| Arc::as_ptr(watched)) == kick.as_ref().map(Arc::as_ptr) {
            return;
        }
        if let Some((_, old)) = self.watch.take() {
            waiter.unwatch(old);
        }
        // If the kernel refuses the watch, the deadline still brings the worker back.
        let target = WakeTarget::Sink((self.port.id, self.queue));
        self.watch = kick.and_then(|kick| Some((kick.clone(), waiter.watch(kick, target).ok()?)));
    }
}
