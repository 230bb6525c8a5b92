//! A port's log lines, limited so that one guest cannot flood the log.

use std::fmt::Arguments;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::{Tick, lock};

const BURST: u32 = 30;
const REFILL: Duration = Duration::from_secs(2);

/// Writes lines that name their port. Notes and warnings have separate allowances.
#[derive(Clone)]
pub struct PortLog(Arc<Inner>);

struct Inner {
    name: String,
    notes: Mutex<Allowance>,
    warnings: Mutex<Allowance>,
}

#[derive(Default)]
struct Allowance {
    paid_until: Tick,
    left_out: u64,
}

impl Allowance {
    /// What to append to the line, or `None` if the line must be left out.
    fn spend(&mut self, now: Tick) -> Option<String> {
        if self.paid_until - now >= REFILL * BURST {
            self.left_out += 1;
            return None;
        }
        self.paid_until = self.paid_until.max(now) + REFILL;
        Some(match std::mem::take(&mut self.left_out) {
            0 => String::new(),
            lines => format!(" ({lines} earlier lines were left out)"),
        })
    }
}

impl PortLog {
    pub fn new(name: &str) -> Self {
        Self(Arc::new(Inner { name: name.to_owned(), notes: Mutex::default(), warnings: Mutex::default() }))
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn info(&self, message: Arguments<'_>) {
        if let Some(suffix) = lock(&self.0.notes).spend(Tick::now()) {
            tracing::info!("port {}: {message}{suffix}", self.0.name);
        }
    }

    pub fn warn(&self, message: Arguments<'_>) {
        if let Some(suffix) = lock(&self.0.warnings).spend(Tick::now()) {
            tracing::warn!("port {}: {message}{suffix}", self.0.name);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_storm_is_cut_to_a_burst_and_the_next_line_counts_the_rest() {
        let (mut allowance, start) = (Allowance::default(), Tick(1 << 40));
        assert_eq!((0..1000).filter_map(|_| allowance.spend(start)).count(), BURST as usize);
        assert_eq!(allowance.spend(start + REFILL).as_deref(), Some(" (970 earlier lines were left out)"));
    }
}
