//! What the benchmarks share: guests in this process or behind the daemon, loads, and paired measurement.

pub mod daemon;
pub mod in_process;
pub mod load;
pub mod namespaces;
pub mod offloads;
pub mod strategies;

use rustix::thread::{CpuSet, sched_setaffinity};

pub const GUEST_CPU: usize = 0;
pub const SWITCH_CPU: usize = 1;

/// Binds this thread, and whatever it starts from now on, to one CPU.
pub fn pin_to(cpu: usize) {
    let mut only = CpuSet::new();
    only.set(cpu);
    sched_setaffinity(None, &only).expect("the benchmarks need CPUs 0 and 1");
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The medians of two measurements, and of their ratio.
pub struct PairedMedians {
    pub ours: f64,
    pub baseline: f64,
    pub ratio: f64,
}

/// Measures two things in turn, so that a slow spell of the machine hits both alike.
pub fn paired(rounds: usize, mut ours: impl FnMut() -> f64, mut baseline: impl FnMut() -> f64) -> PairedMedians {
    let pairs: Vec<_> = (0..rounds).map(|_| (ours(), baseline())).collect();
    let median_of = |pick: fn(&(f64, f64)) -> f64| median(pairs.iter().map(pick).collect());
    PairedMedians { ours: median_of(|it| it.0), baseline: median_of(|it| it.1), ratio: median_of(|it| it.0 / it.1) }
}

/// A seeded generator (xorshift), so that every run does the same work.
pub struct Xorshift(pub u64);

impl Xorshift {
    pub fn below(&mut self, limit: u32) -> u32 {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        (((self.0 >> 32) * u64::from(limit)) >> 32) as u32
    }
}
