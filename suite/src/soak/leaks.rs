//! Watches what the daemon and its setters hold, between rounds.

use std::time::Instant;

use crate::process::{private_kib, zombies};
use crate::{PATIENCE, ProcessGroupUsage, TestSwitch, eventually, eventually_some};

/// Memory is judged by the least that each of this many stretches of rounds saw.
pub const STRETCHES: usize = 4;
/// An allocator now and then keeps a backlog's worth for good. A leak differs in rising from every stretch to the next.
const STEADY_RISE_KIB: u64 = 64;
/// So does warming up, in stretches of fewer rounds than this.
const WARM_UP_ROUNDS: usize = 30;
/// More than all of a process's arenas would keep.
const MOST_GROWTH_KIB: u64 = 16 << 10;

pub struct LeakCheck<'a> {
    switch: &'a TestSwitch,
    pub baseline: ProcessGroupUsage,
    /// The samples of the daemon, and then of each resident's setter.
    memory: Vec<(u32, Vec<u64>)>,
}

impl<'a> LeakCheck<'a> {
    /// `setters` are those of the residents.
    pub fn new(switch: &'a TestSwitch, setters: Vec<u32>) -> Self {
        eventually("the visitors' setters end", || switch.children() == setters);
        let processes = [switch.pid().as_raw_pid().unsigned_abs()].into_iter().chain(setters);
        Self { switch, baseline: switch.resources(), memory: processes.map(|pid| (pid, Vec::new())).collect() }
    }

    /// Waits until the visitors have left nothing behind.
    pub fn expect_no_more_held(&self) -> ProcessGroupUsage {
        let counts = |it: ProcessGroupUsage| [it.processes, it.threads, it.descriptors, it.shared_mappings];
        let start = Instant::now();
        eventually_some("no more is held than at first", || {
            let is_late = start.elapsed() > PATIENCE;
            let held = self.switch.resources();
            let zombies = zombies(self.switch.pid());
            let is_flat =
                zombies.is_empty() && counts(held).iter().zip(counts(self.baseline)).all(|(&now, then)| now <= then);
            assert!(is_flat || !is_late, "{:?} has grown to {held:?} and the zombies {zombies:?}", self.baseline);
            is_flat.then_some(held)
        })
    }

    pub fn sample_memory(&mut self) {
        for (pid, samples) in &mut self.memory {
            samples.push(private_kib(*pid));
        }
    }

    pub fn samples(&self) -> usize {
        self.memory[0].1.len()
    }

    /// Returns the figures, as text.
    pub fn expect_flat_memory(&self) -> String {
        let describe = |(index, (_, samples)): (usize, &(u32, Vec<u64>))| {
            let process = if index == 0 { "daemon" } else { "setter" };
            assert!(!memory_grew(samples), "the {process}'s private KiB grew, round by round: {samples:?}");
            format!("{process} {:?}", floors(samples))
        };
        let figures: Vec<_> = self.memory.iter().enumerate().map(describe).collect();
        let caveat = if is_warm(self.samples()) { "" } else { "; too few rounds to tell a slow leak" };
        figures.join(", ") + caveat
    }
}

/// Whether a process's KiB after each round, of which there are at least four, show a leak.
pub fn memory_grew(samples: &[u64]) -> bool {
    let floors = floors(samples);
    let rises_steadily = floors.is_sorted_by(|earlier, later| earlier + STEADY_RISE_KIB < *later);
    floors[STRETCHES - 1] > floors[0] + MOST_GROWTH_KIB || (rises_steadily && is_warm(samples.len()))
}

fn is_warm(rounds: usize) -> bool {
    rounds / STRETCHES >= WARM_UP_ROUNDS
}

fn floors(samples: &[u64]) -> [u64; STRETCHES] {
    let start = |stretch| stretch * samples.len() / STRETCHES;
    let floor = |stretch| samples[start(stretch)..start(stretch + 1)].iter().copied().min();
    std::array::from_fn(|stretch| floor(stretch).expect("each stretch has a sample"))
}
