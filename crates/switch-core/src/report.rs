//! What a switch says of its ports and workers.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::{QueueReport, Stat, Traffic, WorkerId};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum PortState {
    /// Nobody is connected.
    #[default]
    Waiting,
    /// Somebody is, but no queue runs.
    Connected,
    Up,
    /// Stopped for this cause, until its queues are stopped and started again.
    Faulted(String),
}

/// What is known of the connection that a port has now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ConnectionReport {
    pub age: Duration,
    /// The device's feature bits with which its queues last started.
    pub features: u64,
    pub queue_pairs: usize,
}

/// A port's state, and its counters since it was added. They reflect every finished batch.
#[derive(Clone, Debug, Default)]
pub struct PortReport {
    pub state: PortState,
    pub connection: Option<ConnectionReport>,
    pub mtu: usize,
    /// What was taken from the port, and which of that went nowhere.
    pub ingress: Traffic,
    /// What was delivered to the port, and what could not be.
    pub egress: Traffic,
    /// How many frames had been taken when the present connection began, and the `drops` at that time.
    pub frames_before_connection: u64,
    pub drops_before_connection: BTreeMap<String, u64>,
    pub stats: Vec<Stat>,
    pub backlog_frames: usize,
    /// The frames in its delay line.
    pub delayed_frames: usize,
    /// It has receive queues, and none of them has a buffer.
    pub is_out_of_buffers: bool,
    /// Its remote half does not answer.
    pub is_stalled: bool,
    /// The running sources: queue number, worker and counters.
    pub sources: Vec<(u16, WorkerId, QueueReport)>,
    pub sinks: Vec<(u16, QueueReport)>,
}

impl PortReport {
    /// The frames that were dropped in either direction, by the core or by a stage, under the names of their reasons.
    pub fn drops(&self) -> BTreeMap<String, u64> {
        let of_stages = self.stats.iter().filter(|stat| stat.name == Stat::DROPS);
        let mut drops: BTreeMap<_, _> =
            of_stages.filter_map(|it| Some((it.labels.first()?.1.clone(), it.value))).collect();
        for (reason, frames) in self.ingress.drops.iter().chain(self.egress.drops.iter()) {
            let total = drops.entry(reason.name().to_owned()).or_default();
            *total = total.wrapping_add(frames);
        }
        drops
    }
}

/// How a worker has spent its life.
#[derive(Clone, Copy, Debug)]
pub struct WorkerReport {
    pub id: WorkerId,
    /// Where it ran last.
    pub cpu: usize,
    /// Whether it may run nowhere else.
    pub is_bound: bool,
    pub busy: Duration,
    /// Polling queues that were empty.
    pub polling: Duration,
    pub asleep: Duration,
}
