//! Whose turn it is.
//!
//! A polled queue is *light* while one short batch empties it, and *busy* otherwise. Each step gives
//! every light queue one batch, and then spends a slice on the busy ones, which take turns by deficit
//! round robin. So a guest that waits for an answer waits for one slice, not for every busy neighbour.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::sync::mpsc::Sender;

use super::pacing::Pacing;
use super::patience::{Patience, Polling, Stimulus};
use super::waiter::WatchId;
use crate::datapath::{BatchOutcome, Datapath, InputQueue};
use crate::id::QueueKey;
use crate::port::MemoryAccess;
use crate::{BatchStore, Budget, Priority, QueueMode, Tick, cost};

/// An empty queue is polled at least this often. While others keep the worker busy, each poll may be far from the last.
const FEWEST_EMPTY_POLLS: u32 = 8;

pub(super) struct ScheduledQueue {
    pub input: InputQueue,
    pub watch: Option<WatchId>,
    /// What is left of its turn; negative after an overdraft.
    credit: i64,
    empty_polls: u32,
    patience: Patience,
    pacing: Pacing,
    throttled_until: Tick,
    /// Hangs up once the queue is found empty.
    on_empty: Option<Sender<()>>,
}

impl ScheduledQueue {
    fn key(&self) -> QueueKey {
        (self.input.sender.port.id, self.input.sender.number)
    }

    #[inline]
    fn is_quiet(&self, polling: Polling, now: Tick) -> bool {
        self.empty_polls >= FEWEST_EMPTY_POLLS && self.patience.is_over(polling, now)
    }

    /// One batch, or `None` if the queue may not be read now.
    #[inline]
    fn serve(
        &mut self,
        budget: Budget,
        datapath: &mut Datapath,
        store: &mut BatchStore,
        now: Tick,
    ) -> Option<BatchOutcome> {
        if self.input.sender.remainder.is_some() {
            return Some(datapath.resume_batch(&mut self.input.sender, store, now));
        }
        if self.input.sender.port.is_faulted() {
            return None;
        }
        if let Some(until) = self.input.sender.port.stalls.pause(MemoryAccess::Reading, now) {
            self.throttled_until = until;
            return None;
        }
        let budget =
            self.input.sender.port.limiter.allow(budget, now).map_err(|until| self.throttled_until = until).ok()?;
        let outcome = datapath.serve(&mut self.input, store, budget, now);
        if outcome.frames > 0 {
            if self.empty_polls > 0 {
                self.patience.reward(now);
            }
            self.patience.start(Stimulus::Frame, now);
            self.pacing.took(outcome.frames, self.empty_polls == 0 && !outcome.has_more, now);
            self.empty_polls = 0;
        } else {
            self.empty_polls = self.empty_polls.saturating_add(1);
        }
        if !outcome.has_more && self.on_empty.is_some() {
            self.on_empty = None;
        }
        Some(outcome)
    }
}

#[derive(Default)]
#[expect(clippy::vec_box, reason = "entries move between the lists often")]
pub(super) struct Schedule {
    /// In order of priority.
    light: Vec<Box<ScheduledQueue>>,
    /// The first is the one whose turn it is.
    busy: VecDeque<Box<ScheduledQueue>>,
    throttled: Vec<Box<ScheduledQueue>>,
    /// Waiting for a kick, or faulted.
    resting: HashMap<QueueKey, Box<ScheduledQueue>>,
    /// The work done lately for queues that are not in debt. It is the pace at which debts are paid,
    /// so that a queue with the longest legal chains gets as much as its neighbours and no more.
    pace: u64,
    store: BatchStore,
    /// When the first throttled queue may be read again.
    pub deadline: Option<Tick>,
    /// Empty queues wait for their kicks at once.
    pub is_hasty: bool,
    pub polling: Polling,
    /// Only a worker that is sure to take another step at once may leave a queue for later.
    pub may_pace: bool,
    /// The last step has done so.
    pub is_pacing: bool,
}

impl Schedule {
    pub fn add(&mut self, input: InputQueue, watch: Option<WatchId>) {
        let mut entry = Box::new(ScheduledQueue {
            input,
            watch,
            credit: 0,
            empty_polls: 0,
            patience: Patience::default(),
            pacing: Pacing::default(),
            throttled_until: Tick(0),
            on_empty: None,
        });
        if self.polling != Polling::Always && !entry.input.sender.is_behind() && entry.input.source.arm() {
            self.rest(entry)
        } else {
            self.make_light(entry)
        }
    }

    pub fn remove(&mut self, key: QueueKey) -> Option<Box<ScheduledQueue>> {
        let is_it = |entry: &ScheduledQueue| entry.key() == key;
        self.resting
            .remove(&key)
            .or_else(|| self.light.extract_if(.., |entry| is_it(entry)).next())
            .or_else(|| self.throttled.extract_if(.., |entry| is_it(entry)).next())
            .or_else(|| self.busy.remove(self.busy.iter().position(|entry| is_it(entry))?))
    }

    /// Hangs `sender` up once the queue has been read to its end.
    pub fn tell_when_empty(&mut self, key: QueueKey, sender: Sender<()>) {
        if self.resting.get_mut(&key).is_some_and(|entry| !entry.input.source.arm()) {
            self.kicked(key);
        }
        let mut active = self.light.iter_mut().chain(&mut self.busy).chain(&mut self.throttled);
        if let Some(entry) = active.find(|entry| entry.key() == key) {
            entry.on_empty = Some(sender);
        }
    }

    pub fn kicked(&mut self, key: QueueKey) {
        let Some(entry) = self.resting.remove(&key) else { return };
        entry.input.sender.counters.kicks.add(1);
        self.resume_polling(entry);
    }

    /// Polls the source that is paired with a sink whose guest has been woken, if that guest tends to answer soon.
    pub fn expect_answer(&mut self, (port, sink): QueueKey, now: Tick) {
        let Entry::Occupied(mut entry) = self.resting.entry((port, sink | 1)) else { return };
        entry.get_mut().patience.start(Stimulus::Interrupt, now);
        if !self.is_hasty && !entry.get().patience.is_over(self.polling, now) {
            let entry = entry.remove();
            self.resume_polling(entry);
        }
    }

    fn resume_polling(&mut self, mut entry: Box<ScheduledQueue>) {
        if entry.input.sender.port.is_faulted() {
            return self.rest(entry);
        }
        entry.input.source.disarm();
        self.make_light(entry);
    }

    /// Delivers every frame that was taken, however long that takes.
    pub fn finish_batches(&mut self, datapath: &mut Datapath, now: Tick) {
        for entry in self.light.iter_mut().chain(&mut self.busy) {
            while entry.input.sender.remainder.is_some() {
                datapath.resume_batch(&mut entry.input.sender, &mut self.store, now);
            }
        }
    }

    /// Brings back the throttled queues whose time has come.
    pub fn unthrottle(&mut self, now: Tick) {
        // In order, so that a port's queues take turns at its allowance.
        while let Some(index) = self.throttled.iter().position(|entry| entry.throttled_until <= now) {
            let entry = self.throttled.remove(index);
            self.make_light(entry);
        }
        self.deadline = self.throttled.iter().map(|entry| entry.throttled_until).min();
    }

    #[inline]
    pub fn is_polling(&self) -> bool {
        !self.light.is_empty() || !self.busy.is_empty()
    }

    pub fn is_busy(&self) -> bool {
        !self.busy.is_empty()
    }

    #[inline]
    pub fn awaits_kicks(&self) -> bool {
        !self.resting.is_empty()
    }

    /// Returns the work done.
    #[inline]
    pub fn step(&mut self, datapath: &mut Datapath, now: Tick) -> u64 {
        let light = self.serve_light(datapath, now);
        let Some(current) = self.busy.front() else { return light };
        if light > 0 && current.credit > 0 {
            current.input.sender.counters.turns_cut_short.add(1);
        }
        self.pace += light;
        // However many light queues there are, the busy ones get half of the worker.
        light + self.serve_busy(light.max(cost::SHORTEST_TURN), datapath, now)
    }

    #[inline]
    fn serve_light(&mut self, datapath: &mut Datapath, now: Tick) -> u64 {
        let mut index = 0;
        let mut spent = 0;
        self.is_pacing = false;
        while let Some(entry) = self.light.get_mut(index) {
            if !entry.pacing.is_due(now) && self.may_pace {
                self.is_pacing = true;
                index += 1;
                continue;
            }
            let Some(outcome) = entry.serve(Budget::FULL, datapath, &mut self.store, now) else {
                let entry = self.light.remove(index);
                self.set_aside(entry);
                continue;
            };
            spent += outcome.cost;
            if outcome.has_more || outcome.cost > cost::SHORTEST_TURN {
                entry.credit = -(outcome.cost as i64);
                self.busy.push_back(self.light.remove(index));
            } else if outcome.frames == 0
                && (self.is_hasty || entry.is_quiet(self.polling, now))
                && entry.input.source.arm()
            {
                entry.patience.disappoint();
                let entry = self.light.remove(index);
                self.rest(entry);
            } else {
                index += 1;
            }
        }
        spent
    }

    fn serve_busy(&mut self, slice: u64, datapath: &mut Datapath, now: Tick) -> u64 {
        let mut spent = 0;
        let mut skips_left = self.busy.len();
        while spent < slice {
            let Some(mut entry) = self.busy.pop_front() else { break };
            let turn = cost::longest_turn(entry.input.sender.port.priority());
            if entry.credit <= 0 {
                let is_deep_in_debt = entry.credit.unsigned_abs() > turn && !self.light.is_empty();
                let grant = if is_deep_in_debt { std::mem::take(&mut self.pace) } else { turn };
                entry.credit += grant.clamp(cost::IDLE_GRANT, turn) as i64;
            }
            if entry.credit <= 0 {
                self.busy.push_back(entry);
                skips_left = skips_left.saturating_sub(1);
                if skips_left == 0 {
                    break;
                }
                continue;
            }
            let bytes = (entry.credit as usize).clamp(cost::SHORTEST_TURN as usize, Budget::FULL.bytes);
            let Some(outcome) = entry.serve(Budget { bytes, ..Budget::FULL }, datapath, &mut self.store, now) else {
                self.set_aside(entry);
                continue;
            };
            entry.credit -= outcome.cost as i64;
            spent += outcome.cost;
            self.pace += if outcome.cost <= 2 * turn { outcome.cost } else { 0 };
            if entry.credit <= 0 {
                self.busy.push_back(entry);
            } else if outcome.has_more {
                self.busy.push_front(entry);
            } else {
                self.make_light(entry);
            }
        }
        spent
    }

    fn make_light(&mut self, entry: Box<ScheduledQueue>) {
        entry.input.sender.counters.set_mode(QueueMode::Polling);
        let priority: Priority = entry.input.sender.port.priority();
        let place = self.light.iter().rposition(|other| other.input.sender.port.priority() <= priority);
        self.light.insert(place.map_or(0, |before| before + 1), entry);
    }

    fn rest(&mut self, mut entry: Box<ScheduledQueue>) {
        entry.on_empty = None;
        entry.empty_polls = entry.empty_polls.max(1);
        entry.input.sender.counters.set_mode(QueueMode::Kicks);
        self.resting.insert(entry.key(), entry);
    }

    #[cold]
    fn set_aside(&mut self, entry: Box<ScheduledQueue>) {
        if entry.input.sender.port.is_faulted() {
            return self.rest(entry);
        }
        entry.input.sender.counters.set_mode(QueueMode::Throttled);
        self.deadline = Some(self.deadline.unwrap_or(Tick::NEVER).min(entry.throttled_until));
        self.throttled.push(entry);
    }
}
