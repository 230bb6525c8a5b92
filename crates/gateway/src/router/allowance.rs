//! A limit on how often a guest can make the gateway do something.

use std::cell::Cell;
use std::time::Duration;

use vuswitch_core::Tick;

pub struct Allowance {
    interval: Duration,
    burst: u32,
    paid_until: Cell<Tick>,
}

impl Allowance {
    pub fn new(per_second: u32, burst: u32) -> Self {
        Self { interval: Duration::from_secs(1) / per_second, burst, paid_until: Cell::default() }
    }

    pub fn spend(&self, now: Tick) -> bool {
        let has_some = self.paid_until.get() - now < self.interval * self.burst;
        if has_some {
            self.paid_until.set(self.paid_until.get().max(now) + self.interval);
        }
        has_some
    }
}
