//! Watches what the daemon and its setters hold, between rounds.

use std::time::Instant;

use crate::process::{private_kib, zombies};
use crate::{PATIENCE, Resources, Switch, eventually, eventually_some};

/// An allocator reaches its working size within this many rounds.
const WARM_UP_ROUNDS: usize = 60;
const SLACK_KIB: u64 = 256;
/// Before that, each of its arenas may yet come to hold a full backlog.
const COLD_SLACK_KIB: u64 = 16 << 10;

pub struct Watch<'a> {
    switch: &'a Switch,
    pub baseline: Resources,
    /// The samples of the daemon, and then of each resident's setter.
    memory: Vec<(u32, Vec<u64>)>,
}

impl<'a> Watch<'a> {
    /// `setters` are those of the residents.
    pub fn new(switch: &'a Switch, setters: Vec<u32>) -> Self {
        eventually("the visitors' setters end", || switch.children() == setters);
        let processes = [switch.pid().as_raw_pid().unsigned_abs()].into_iter().chain(setters);
        Self { switch, baseline: switch.resources(), memory: processes.map(|pid| (pid, Vec::new())).collect() }
    }

    /// Waits until the visitors have left nothing behind.
    pub fn expect_no_more_held(&self) -> Resources {
        let counts = |it: Resources| [it.processes, it.threads, it.descriptors, it.shared_mappings];
        let start = Instant::now();
        eventually_some("no more is held than at first", || {
            let is_late = start.elapsed() > PATIENCE;
            let (held, zombies) = (self.switch.resources(), zombies(self.switch.pid()));
            let is_flat =
                zombies.is_empty() && counts(held).iter().zip(counts(self.baseline)).all(|(&now, then)| now <= then);
            assert!(is_flat || !is_late, "{:?} has grown to {held:?} and the zombies {zombies:?}", self.baseline);
            is_flat.then_some(held)
        })
    }

    pub fn sample_memory(&mut self) {
        self.memory.iter_mut().for_each(|(pid, samples)| samples.push(private_kib(*pid)));
    }

    pub fn samples(&self) -> usize {
        self.memory[0].1.len()
    }

    /// Returns the figures, as text.
    pub fn expect_flat_memory(&self) -> String {
        let describe = |(index, (_, samples)): (usize, &(u32, Vec<u64>))| {
            let (process, (early, late)) = (if index == 0 { "daemon" } else { "setter" }, early_and_late(samples));
            assert!(!memory_grew(samples), "the {process}'s private KiB grew, round by round: {samples:?}");
            format!("{process} {early} and {late}")
        };
        self.memory.iter().enumerate().map(describe).collect::<Vec<_>>().join(", ")
    }
}

/// Whether a process's KiB after each round, of which there are at least three, show a leak.
pub fn memory_grew(samples: &[u64]) -> bool {
    let (early, late) = early_and_late(samples);
    late > early + if samples.len() / 3 < WARM_UP_ROUNDS { COLD_SLACK_KIB } else { SLACK_KIB }
}

/// The most of the first third and the least of the last. Noise brings them together, and a leak apart.
fn early_and_late(samples: &[u64]) -> (u64, u64) {
    let third = samples.len() / 3;
    let (early, late) = (samples[..third].iter().max(), samples[samples.len() - third..].iter().min());
    early.copied().zip(late.copied()).expect("there are three samples")
}
