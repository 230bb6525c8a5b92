//! The poll loop.

pub(crate) use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use super::drains::DrainSchedule;
use super::patience::Polling;
use super::releases::ReleaseSchedule;
use super::schedule::Schedule;
use super::waiter::{KickWaiter, WakeTarget};
use crate::counters::Counter;
use crate::datapath::{Datapath, InputQueue};
use crate::id::QueueKey;
use crate::notify::Yielding;
use crate::port::{PortTable, SharedPort};
use crate::{Forwarder, Notifications, Tick, WorkerId, cost};

/// The least time between a busy worker's system calls to collect kicks. It bounds what a storm costs.
const KICK_CHECK_GAP: Duration = Duration::from_micros(15);

/// How a worker spent its time, in nanoseconds.
#[derive(Default)]
#[repr(align(64))]
pub(crate) struct WorkerCounters {
    pub busy: Counter,
    pub polling: Counter,
    pub cpu: Counter,
}

pub(crate) struct Worker {
    pub(super) datapath: Datapath,
    schedule: Schedule,
    drains: DrainSchedule,
    releases: ReleaseSchedule,
    yielding: Yielding,
    pub(super) waiter: KickWaiter,
    pub(super) fired: Vec<WakeTarget>,
    pub(super) now: Tick,
    next_kick_check: Tick,
    pub(super) counters: Arc<WorkerCounters>,
    pub(super) is_held: bool,
}

impl Worker {
    pub(super) fn new(id: WorkerId, forwarder: Box<dyn Forwarder>, ports: Arc<PortTable>, waiter: KickWaiter) -> Self {
        Self {
            datapath: Datapath::new(id, forwarder, ports),
            schedule: Schedule::default(),
            drains: DrainSchedule::default(),
            releases: ReleaseSchedule::default(),
            yielding: Yielding::default(),
            waiter,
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
        let held = self.datapath.notifier.held();
        held.now = now;
        held.may_hold = true;
        let cost = self.schedule.step(&mut self.datapath, now);
        while let Some(port) = self.datapath.egress.new_delay_lines.pop() {
            self.releases.add(port);
        }
        let has_released = !self.releases.is_empty() && self.releases.step(&mut self.datapath, now);
        while let Some((port, queue)) = self.datapath.egress.new_backlogs.pop() {
            self.drains.add(port, queue, now);
        }
        let grant = cost.clamp(cost::IDLE_GRANT, cost::SHORTEST_TURN);
        let has_drained =
            self.drains.is_polling() && self.drains.step(&mut self.datapath, &mut self.waiter, grant, now);
        let has_moved = cost > 0 || has_released || has_drained;
        if !has_moved && self.waiter.knows_of_news() {
            // An idle worker need not be spared the call, where it is made only for a real kick.
            self.next_kick_check = now;
        }
        has_moved
    }

    /// Ends a step that took until `self.now`.
    #[inline]
    fn follow_up(&mut self, has_moved: bool) {
        let held = self.datapath.notifier.held();
        held.may_hold = false;
        if !held.is_empty() && (held.is_due(self.now) || !has_moved || !self.is_polling()) {
            self.release_interrupts();
        }
        while let Some(sink) = self.datapath.notifier.next_woken() {
            self.schedule.expect_answer(sink, self.now);
        }
    }

    /// Gives every interrupt that is held back.
    pub(super) fn release_interrupts(&mut self) {
        self.datapath.notifier.held().now = self.now;
        self.datapath.release_interrupts();
    }

    /// For a worker that is about to give up its core, or its queues.
    pub(super) fn signal_all(&mut self) {
        if !self.datapath.notifier.held().is_empty() {
            self.release_interrupts();
        }
        self.datapath.notifier.signal_all();
    }

    pub fn set_polling(&mut self, polling: Polling) {
        self.schedule.polling = polling;
    }

    /// Returns to polling whatever was kicked or has reached its deadline.
    #[inline]
    fn attend(&mut self, now: Tick) {
        let awaits_kicks = self.schedule.awaits_kicks() || self.drains.awaits_kicks();
        if awaits_kicks && now >= self.next_kick_check && self.waiter.may_have_news() {
            self.waiter.wait(Some(Duration::ZERO), &mut self.fired);
            self.next_kick_check = now + KICK_CHECK_GAP;
        }
        while let Some(target) = self.fired.pop() {
            match target {
                WakeTarget::Mailbox => {}
                WakeTarget::Source(key) => self.schedule.kicked(key),
                WakeTarget::Sink(key) => self.drains.wake(key, now),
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
    pub(super) fn step_or_sleep(&mut self, has_mail: impl Fn() -> bool) {
        let start = self.now;
        let has_moved = self.step();
        self.now = Tick::now();
        let account = if has_moved { &self.counters.busy } else { &self.counters.polling };
        account.add(self.now.nanos_since(start));
        self.follow_up(has_moved || self.schedule.is_pacing);
        let is_polling = self.is_polling();
        let sharing = self.datapath.notifier.core_sharing();
        let has_peers = self.yielding.is_engaged(sharing, self.now);
        if has_peers && is_polling && self.yielding.is_due(sharing, has_moved, self.now) {
            self.signal_all();
            self.now = self.yielding.give_way(self.now);
        }
        self.schedule.may_pace = !has_peers;
        self.schedule.is_hasty = has_peers && self.yielding.is_hasty(self.now);
        // The step may have swallowed the mailbox's edge, so its flag is what counts.
        if !is_polling && !has_mail() {
            self.signal_all();
            self.datapath.stalls.expect_sleep(self.now);
            self.waiter.wait(self.longest_sleep(), &mut self.fired);
            self.now = Tick::now();
            self.yielding.woke(self.now);
            self.next_kick_check = self.now + KICK_CHECK_GAP;
        }
    }

    #[inline]
    pub(super) fn is_polling(&self) -> bool {
        self.schedule.is_polling() || self.drains.is_polling() || self.releases.is_polling()
    }

    pub(super) fn longest_sleep(&self) -> Option<Duration> {
        let deadlines = [self.schedule.deadline, self.drains.deadline, self.releases.deadline()];
        deadlines.into_iter().flatten().min().map(|deadline| deadline - self.now)
    }

    /// A step for a caller that decides by itself when to give way.
    pub(super) fn step_alone(&mut self) -> bool {
        let has_moved = !self.is_held && self.step();
        // Nobody knows when the next step comes, so no interrupt can wait for it.
        self.follow_up(false);
        self.signal_all();
        has_moved || !self.is_held && self.schedule.is_busy()
    }

    /// A step of a thread's worker that takes no time, and never sleeps.
    #[cfg(test)]
    pub(super) fn step_as_thread(&mut self) {
        if !self.is_held {
            let has_moved = self.step();
            self.follow_up(has_moved);
        }
    }

    pub fn hold(&mut self, is_held: bool) {
        self.schedule.finish_batches(&mut self.datapath, self.now);
        self.signal_all();
        self.is_held = is_held;
        self.now = Tick::now();
    }

    pub fn forget_stalls(&mut self) {
        self.now = Tick::now();
        self.datapath.stalls.restart(self.now);
        // Those that are over their rate go back.
        self.schedule.unthrottle(Tick::NEVER);
    }

    /// Kicks that come meanwhile are kept for the next step.
    pub(super) fn wait_while_held(&mut self, has_mail: impl Fn() -> bool) {
        if !has_mail() {
            self.waiter.wait(None, &mut self.fired);
        }
    }

    pub fn add_source(&mut self, mut input: InputQueue) {
        self.notify(&mut *input.source);
        let watch =
            self.waiter.watch(input.source.kick(), WakeTarget::Source((input.sender.port.id, input.sender.number)));
        let watch = watch.map_err(|error| {
            let fault = format!("the kick descriptor of queue {} cannot be watched: {error}", input.sender.number);
            input.sender.port.fail(&fault.into(), &*self.datapath.forwarder);
        });
        self.schedule.add(input, watch.ok());
    }

    pub fn remove_source(&mut self, key: QueueKey) -> Option<InputQueue> {
        let entry = self.schedule.remove(key)?;
        if let Some(watch) = entry.watch {
            self.waiter.unwatch(watch);
        }
        Some(entry.input)
    }

    pub fn tell_when_empty(&mut self, key: QueueKey, sender: Sender<()>) {
        self.schedule.tell_when_empty(key, sender);
    }

    /// Gives a queue that is on its way in or out the interrupt that it is owed.
    pub fn notify(&mut self, queue: &mut dyn Notifications) {
        queue.notify(self.datapath.notifier.after_fence());
        self.datapath.notifier.signal();
    }

    pub fn drain_delay_line(&mut self, port: Arc<SharedPort>) {
        self.releases.add(port);
    }

    pub fn drain(&mut self, port: Arc<SharedPort>, queue: u16) {
        self.drains.add(port, queue, self.now);
    }
}
