//! Spaces out a guest's interrupts while its frames keep coming.
//!
//! An interrupt costs a worker as much as copying tens of kilobytes. So for a while after one, a busy worker holds the
//! next back. It holds none once it has nothing else to do, and the first after a lull is never held.

use std::time::Duration;

use crate::{PortId, Tick};

/// The least time between two interrupts of a receive queue while its worker is busy. Much more, and a sender
/// runs out of window before its receiver has been told.
pub const INTERRUPT_SPACING: Duration = Duration::from_micros(15);

/// The interrupts that one worker holds back.
pub(crate) struct HeldInterrupts {
    /// The time of the worker's step.
    pub now: Tick,
    pub may_hold: bool,
    ports: Vec<PortId>,
    /// When the first is due.
    deadline: Tick,
}

impl Default for HeldInterrupts {
    fn default() -> Self {
        Self { now: Tick(0), may_hold: false, ports: Vec::new(), deadline: Tick::NEVER }
    }
}

impl HeldInterrupts {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.ports.is_empty()
    }

    #[inline]
    pub fn is_due(&self, now: Tick) -> bool {
        self.deadline <= now
    }

    /// A port whose queues must be notified now.
    pub fn pop(&mut self) -> Option<PortId> {
        self.deadline = Tick::NEVER;
        self.ports.pop()
    }
}

/// One receive queue's part in it.
#[derive(Default)]
pub(crate) struct InterruptTimer {
    quiet_until: Tick,
    /// Some worker will come back to the queue.
    is_held: bool,
}

impl InterruptTimer {
    /// Whether the queue's interrupt waits. If so, `held` or another worker's has the port.
    #[inline]
    pub fn holds(&mut self, port: PortId, held: &mut HeldInterrupts) -> bool {
        let must_wait = held.may_hold && held.now < self.quiet_until;
        if must_wait && !self.is_held {
            held.ports.push(port);
            held.deadline = held.deadline.min(self.quiet_until);
        }
        self.is_held = must_wait;
        must_wait
    }

    pub fn interrupted(&mut self, now: Tick) {
        self.quiet_until = now + INTERRUPT_SPACING;
    }
}
