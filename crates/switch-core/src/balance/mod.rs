//! The policy of `--workers auto`: a pure function from measured loads to a decision.
//!
//! Loads are shares of one core. The thresholds lie far apart, each must hold for several samples,
//! and a core that had to be fetched back is held longer the next time, so the policy does not oscillate.

use std::collections::BTreeMap;

use crate::{PortId, WorkerId};

/// A worker this busy is saturated.
const SATURATED: f64 = 0.9;
/// Added workers bring the average load down to this.
const COMFORTABLE: f64 = 0.7;
/// A worker is given back only if the others take its queues and stay below this.
const ROOMY: f64 = 0.55;
/// Queues move only from a worker that is this much busier than another...
const WORTHWHILE_GAP: f64 = 0.25;
/// ...and only if that relieves it by this much.
const WORTHWHILE_RELIEF: f64 = 0.1;
/// A queue this quiet fits on any worker.
const NEGLIGIBLE: f64 = 0.001;

const SAMPLES_TO_ACT: u32 = 3;
const SAMPLES_TO_SHRINK: u32 = 12;
const MOST_SAMPLES_TO_SHRINK: u32 = 2400;
/// Growing again within this many samples of shrinking shows that the shrinking was a mistake.
const SAMPLES_OF_REGRET: u32 = 240;

/// One sample.
#[derive(Clone, Debug, Default)]
pub struct LoadSample {
    /// What the inherited affinity and the cgroup's quota allow.
    pub cores: usize,
    /// Each worker, and whether the policy may remove it.
    pub workers: BTreeMap<WorkerId, bool>,
    pub queues: Vec<QueueLoad>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QueueLoad {
    pub port: PortId,
    pub queue: u16,
    pub worker: WorkerId,
    pub share: f64,
    pub is_pinned: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum BalanceDecision {
    /// Each queue with its new worker. `from` is the busiest worker that sheds load, with that load.
    Move { queues: Vec<QueueLoad>, from: (WorkerId, f64) },
    /// The next decision moves queues to them.
    Add { count: usize, saturated: (WorkerId, f64) },
    /// Move the queues first.
    Remove { worker: WorkerId, queues: Vec<QueueLoad>, total_load: f64 },
}

/// What the policy remembers from one sample to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hysteresis {
    strained_for: u32,
    roomy_for: u32,
    samples_to_shrink: u32,
    since_shrinking: u32,
}

impl Default for Hysteresis {
    fn default() -> Self {
        Self { strained_for: 0, roomy_for: 0, samples_to_shrink: SAMPLES_TO_SHRINK, since_shrinking: u32::MAX }
    }
}

pub fn decide(sample: &LoadSample, mut hysteresis: Hysteresis) -> (Option<BalanceDecision>, Hysteresis) {
    let growth = even_out(sample).or_else(|| grow(sample));
    let shrinking = if growth.is_none() { shrink(sample) } else { None };
    hysteresis.strained_for = if growth.is_some() { hysteresis.strained_for + 1 } else { 0 };
    hysteresis.roomy_for = if shrinking.is_some() { hysteresis.roomy_for.saturating_add(1) } else { 0 };
    hysteresis.since_shrinking = hysteresis.since_shrinking.saturating_add(1);

    if sample.workers.len() > sample.cores && shrinking.is_some()
        || hysteresis.roomy_for >= hysteresis.samples_to_shrink
    {
        return (shrinking, Hysteresis { since_shrinking: 0, ..hysteresis });
    }
    if hysteresis.strained_for < SAMPLES_TO_ACT {
        return (None, hysteresis);
    }
    if let Some(BalanceDecision::Add { .. }) = growth {
        let is_regret = hysteresis.since_shrinking < SAMPLES_OF_REGRET.max(hysteresis.samples_to_shrink);
        let patience = if is_regret { hysteresis.samples_to_shrink * 4 } else { SAMPLES_TO_SHRINK };
        hysteresis.samples_to_shrink = patience.min(MOST_SAMPLES_TO_SHRINK);
        hysteresis.since_shrinking = u32::MAX;
    } else {
        hysteresis.strained_for = 0;
    }
    (growth, hysteresis)
}

/// Each worker's load.
struct WorkerLoads(BTreeMap<WorkerId, f64>);

impl WorkerLoads {
    fn of(sample: &LoadSample) -> Self {
        let mut loads = Self(sample.workers.keys().map(|&worker| (worker, 0.0)).collect());
        sample.queues.iter().for_each(|queue| loads.add(queue.worker, queue.share));
        loads
    }

    fn add(&mut self, worker: WorkerId, share: f64) {
        self.0.entry(worker).and_modify(|load| *load += share);
    }

    fn lightest(&self) -> Option<(WorkerId, f64)> {
        self.0.iter().map(|(&worker, &load)| (worker, load)).min_by(|a, b| a.1.total_cmp(&b.1))
    }

    fn busiest_first(&self) -> Vec<(WorkerId, f64)> {
        let mut loads: Vec<_> = self.0.iter().map(|(&worker, &load)| (worker, load)).collect();
        loads.sort_by(|a, b| b.1.total_cmp(&a.1));
        loads
    }
}

/// A worker's queues that may move, heaviest first.
fn movable(sample: &LoadSample, worker: WorkerId) -> Vec<QueueLoad> {
    let mut queues: Vec<_> = sample.queues.iter().copied().filter(|it| it.worker == worker && !it.is_pinned).collect();
    queues.sort_by(|a, b| b.share.total_cmp(&a.share));
    queues
}

fn even_out(sample: &LoadSample) -> Option<BalanceDecision> {
    let mut loads = WorkerLoads::of(sample);
    let mut moves = Vec::new();
    let mut from = None;
    // A worker with room to spare loses nothing by having more work than another.
    for (worker, before) in loads.busiest_first().into_iter().take_while(|&(_, load)| load > COMFORTABLE) {
        if before - loads.lightest()?.1 < WORTHWHILE_GAP {
            break;
        }
        let mut trial = WorkerLoads(loads.0.clone());
        let mut shed = Vec::new();
        for queue in movable(sample, worker).into_iter().filter(|queue| queue.share > NEGLIGIBLE) {
            let (target, target_load) = trial.lightest()?;
            let gap = trial.0[&worker] - target_load;
            let new_load = target_load + queue.share;
            if queue.share < gap * 2.0 / 3.0 && new_load < before - WORTHWHILE_RELIEF {
                trial.add(worker, -queue.share);
                trial.add(target, queue.share);
                shed.push(QueueLoad { worker: target, ..queue });
            }
        }
        if before - trial.0[&worker] >= WORTHWHILE_RELIEF {
            loads = trial;
            moves.append(&mut shed);
            from.get_or_insert((worker, before));
        }
    }
    Some(BalanceDecision::Move { queues: moves, from: from? })
}

/// Adds workers only if they would be given something: one queue cannot be split.
fn grow(sample: &LoadSample) -> Option<BalanceDecision> {
    let spare = sample.cores.checked_sub(sample.workers.len()).filter(|&spare| spare > 0)?;
    let loads = WorkerLoads::of(sample).busiest_first();
    let saturated: Vec<_> = loads.into_iter().take_while(|&(_, load)| load >= SATURATED).collect();
    let mut larger = sample.clone();
    larger.workers.insert(WorkerId::MAX, true);
    let would_shed = |&(worker, _): &(WorkerId, f64)| {
        larger.queues = sample.queues.iter().copied().filter(|queue| queue.worker == worker).collect();
        even_out(&larger).is_some()
    };
    let relieved: Vec<_> = saturated.into_iter().filter(would_shed).collect();
    let excess: f64 = relieved.iter().map(|(_, load)| load - COMFORTABLE).sum();
    Some(BalanceDecision::Add {
        saturated: *relieved.first()?,
        count: ((excess / COMFORTABLE).ceil() as usize).min(spare),
    })
}

fn shrink(sample: &LoadSample) -> Option<BalanceDecision> {
    let mut loads = WorkerLoads::of(sample);
    let total_load = loads.0.values().sum();
    let has_pins = |worker| sample.queues.iter().any(|queue| queue.worker == worker && queue.is_pinned);
    let (worker, _) =
        loads.busiest_first().into_iter().rfind(|&(worker, _)| sample.workers[&worker] && !has_pins(worker))?;
    loads.0.remove(&worker);
    loads.lightest()?;
    let mut queues = movable(sample, worker);
    for queue in &mut queues {
        let (target, load) = loads.lightest()?;
        if load + queue.share > ROOMY && queue.share > NEGLIGIBLE && sample.workers.len() <= sample.cores {
            return None;
        }
        loads.add(target, queue.share);
        queue.worker = target;
    }
    Some(BalanceDecision::Remove { worker, queues, total_load })
}

#[cfg(test)]
mod tests;
