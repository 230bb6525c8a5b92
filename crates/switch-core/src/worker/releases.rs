//! The delay lines that one worker drains, and when it must be awake for them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::Tick;
use crate::datapath::{Datapath, NextRelease};
use crate::port::SharedPort;

/// A worker wakes this long before a frame must be on time, and polls. It covers a timer's slack and the wake-up.
const HEAD_START: Duration = Duration::from_micros(120);
/// The least sleep for other frames, so that they move in batches.
const SHORTEST_SLEEP: Duration = Duration::from_micros(250);

#[derive(Default)]
pub(super) struct ReleaseSchedule {
    polled: Vec<(Arc<SharedPort>, Tick)>,
    /// By the time to wake, and the port's address. A port's number may have passed to another by then.
    waiting: BTreeMap<(Tick, usize), Arc<SharedPort>>,
}

impl ReleaseSchedule {
    /// Takes a line on, or looks again at one that this worker has.
    pub fn add(&mut self, port: Arc<SharedPort>) {
        match self.polled.iter_mut().find(|(other, _)| Arc::ptr_eq(other, &port)) {
            Some((_, due)) => *due = Tick(0),
            None => self.polled.push((port, Tick(0))),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.polled.is_empty() && self.waiting.is_empty()
    }

    #[inline]
    pub fn is_polling(&self) -> bool {
        !self.polled.is_empty()
    }

    pub fn deadline(&self) -> Option<Tick> {
        self.waiting.first_key_value().map(|(&(deadline, _), _)| deadline)
    }

    /// Gives each line that is due a turn, and says whether any frame moved.
    #[inline(never)]
    pub fn step(&mut self, datapath: &mut Datapath, now: Tick) -> bool {
        while let Some(first) = self.waiting.first_entry().filter(|first| first.key().0 <= now) {
            let port = first.remove();
            self.add(port);
        }
        let mut has_any_moved = false;
        self.polled.retain_mut(|(port, due)| {
            if *due > now {
                return true;
            }
            let (has_moved, next) = datapath.drain_delay_line(port, now);
            has_any_moved |= has_moved;
            let Some(next) = next else { return false };
            *due = next.due;
            let Some(deadline) = time_to_wake(next, now) else { return true };
            self.waiting.insert((deadline, Arc::as_ptr(port).addr()), port.clone());
            false
        });
        has_any_moved
    }
}

/// `None`: it is too soon to sleep.
fn time_to_wake(NextRelease { due, is_exact }: NextRelease, now: Tick) -> Option<Tick> {
    if !is_exact {
        return Some(due.max(now + SHORTEST_SLEEP));
    }
    let sleep = (due - now).checked_sub(HEAD_START)?;
    // Linux lets a poll oversleep by up to a two-hundredth, and a long sleep takes longer to wake from.
    Some(now + (sleep - sleep / 64))
}
