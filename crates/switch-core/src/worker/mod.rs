//! The poll loop.

pub(crate) mod cost;
mod drains;
mod handle;
mod interrupts;
mod pacer;
mod pump;
mod schedule;
mod sleeper;
mod stepper;

use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use crate::counters::Counter;
use crate::port::SharedPort;
use crate::{Forwarder, Notifications, Tick};
use drains::Drains;
pub(crate) use handle::Handle;
pub use interrupts::{InterruptLine, Interrupts};
use pacer::Pacer;
use pump::Pump;
pub(crate) use pump::{Inlet, Ports, Remainder};
pub(crate) use schedule::QueueKey;
use schedule::Schedule;
use sleeper::Sleeper;
pub use stepper::PolledWorker;

/// Workers are numbered from 0.
pub type WorkerId = u16;

/// The least time between a busy worker's system calls to collect kicks. It bounds what a storm costs.
const KICK_CHECK_GAP: Duration = Duration::from_micros(15);

/// Whom a descriptor's edge is for.
#[derive(Clone, Copy)]
enum Target {
    Mailbox,
    Source(QueueKey),
    Sink(QueueKey),
}

/// How a worker spent its time, in nanoseconds.
#[derive(Default)]
#[repr(align(64))]
pub(crate) struct WorkerCounters {
    pub busy: Counter,
    pub polling: Counter,
    pub cpu: Counter,
}

pub(crate) struct Worker {
    pump: Pump,
    schedule: Schedule,
    drains: Drains,
    pacer: Pacer,
    sleeper: Sleeper<Target>,
    fired: Vec<Target>,
    now: Tick,
    next_kick_check: Tick,
    counters: Arc<WorkerCounters>,
    is_held: bool,
}

impl Worker {
    fn new(id: WorkerId, forward: Box<dyn Forwarder>, ports: Arc<Ports>, sleeper: Sleeper<Target>) -> Self {
        Self {
            pump: Pump::new(id, forward, ports),
            schedule: Schedule::default(),
            drains: Drains::default(),
            pacer: Pacer::default(),
            sleeper,
            fired: Vec::new(),
            now: Tick::now(),
            next_kick_check: Tick(0),
            counters: Arc::default(),
            is_held: false,
        }
    }

    /// Serves every queue that is due once, and says whether any frame moved.
    #[inline]
    fn step(&mut self) -> bool {
        let now = self.now;
        self.attend(now);
        let cost = self.schedule.step(&mut self.pump, now);
        while let Some((port, queue)) = self.pump.new_backlog() {
            self.drains.add(port, queue, now);
        }
        let grant = cost.clamp(cost::IDLE_GRANT, cost::SHORTEST_TURN);
        let has_drained = self.drains.is_polling() && self.drains.step(&mut self.pump, &mut self.sleeper, grant, now);
        cost > 0 || has_drained
    }

    /// Returns to polling whatever was kicked or has reached its deadline.
    #[inline]
    fn attend(&mut self, now: Tick) {
        let awaits_kicks = self.schedule.awaits_kicks() || self.drains.awaits_kicks();
        if awaits_kicks && now >= self.next_kick_check && self.sleeper.may_have_news() {
            self.sleeper.wait(Some(Duration::ZERO), &mut self.fired);
            self.next_kick_check = now + KICK_CHECK_GAP;
        }
        while let Some(target) = self.fired.pop() {
            match target {
                Target::Mailbox => {}
                Target::Source(key) => self.schedule.kicked(key, now),
                Target::Sink(key) => self.drains.wake(key, now),
            }
        }
        if self.schedule.deadline.is_some_and(|deadline| deadline <= now) {
            self.schedule.unthrottle(now);
        }
        if self.drains.deadline.is_some_and(|deadline| deadline <= now) {
            self.drains.wake_due(now);
        }
    }

    /// One step, and then sleep if every queue is armed.
    #[inline]
    fn step_or_sleep(&mut self, has_mail: impl Fn() -> bool) {
        let (has_moved, start) = (self.step(), self.now);
        self.now = Tick::now();
        let account = if has_moved { &self.counters.busy } else { &self.counters.polling };
        account.add(self.now.nanos_since(start));
        let is_polling = self.is_polling();
        let has_peers = self.pacer.is_engaged(&self.pump.interrupts, self.now);
        if has_peers && is_polling {
            self.now = self.pacer.after_step(&mut self.pump.interrupts, has_moved, self.now);
        }
        self.schedule.is_hasty = has_peers && self.pacer.is_hasty(self.now);
        // The step may have swallowed the mailbox's edge, so its flag is what counts.
        if !is_polling && !has_mail() {
            self.pump.interrupts.ring_deferred();
            self.pump.stopwatch.expect_sleep(self.now);
            self.sleeper.wait(self.longest_sleep(), &mut self.fired);
            self.now = Tick::now();
            self.pacer.woke(self.now);
            self.next_kick_check = self.now + KICK_CHECK_GAP;
        }
    }

    #[inline]
    fn is_polling(&self) -> bool {
        self.schedule.is_polling() || self.drains.is_polling()
    }

    fn longest_sleep(&self) -> Option<Duration> {
        self.schedule.deadline.into_iter().chain(self.drains.deadline).min().map(|deadline| deadline - self.now)
    }

    /// A step for a caller that decides by itself when to give way.
    fn step_alone(&mut self) -> bool {
        let has_moved = !self.is_held && self.step();
        self.pump.interrupts.ring_deferred();
        has_moved || !self.is_held && self.schedule.is_busy()
    }

    pub fn hold(&mut self, is_held: bool) {
        self.schedule.finish_batches(&mut self.pump, self.now);
        self.pump.interrupts.ring_deferred();
        (self.is_held, self.now) = (is_held, Tick::now());
    }

    /// Kicks that come meanwhile are kept for the next step.
    fn wait_while_held(&mut self, has_mail: impl Fn() -> bool) {
        if !has_mail() {
            self.sleeper.wait(None, &mut self.fired);
        }
    }

    pub fn add_source(&mut self, mut inlet: Inlet) {
        self.notify(&mut *inlet.source);
        let watch = self.sleeper.watch(inlet.source.kick(), Target::Source((inlet.port.id, inlet.queue)));
        let watch = watch.map_err(|error| {
            let fault = format!("the kick descriptor of queue {} cannot be watched: {error}", inlet.queue);
            inlet.port.fail(&fault.into(), self.pump.forward());
        });
        self.schedule.add(inlet, watch.ok(), self.now);
    }

    pub fn remove_source(&mut self, key: QueueKey) -> Option<Inlet> {
        let entry = self.schedule.remove(key)?;
        entry.watch.into_iter().for_each(|watch| self.sleeper.unwatch(watch));
        Some(entry.inlet)
    }

    pub fn tell_when_empty(&mut self, key: QueueKey, sender: Sender<()>) {
        self.schedule.tell_when_empty(key, sender, self.now);
    }

    pub fn notify(&mut self, queue: &mut dyn Notifications) {
        self.pump.notify(queue);
    }

    pub fn drain(&mut self, port: Arc<SharedPort>, queue: u16) {
        self.drains.add(port, queue, self.now);
    }
}
