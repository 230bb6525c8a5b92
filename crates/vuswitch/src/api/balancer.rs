//! `--workers auto`: measures the workers, and carries out what the balancing policy decides.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use tracing::{info, warn};
use vuswitch_core::balance::{BalanceDecision, Hysteresis, LoadSample, QueueLoad, decide};
use vuswitch_core::{PortId, SwitchCore, Tick, WorkerId};

use super::table::RunningPorts;

pub const PERIOD: Duration = Duration::from_millis(250);
/// Below this load a lone worker needs no decision, so its ports are not even looked at.
const QUIET: f64 = 0.5;

#[derive(Default)]
pub struct Balancer {
    hysteresis: Hysteresis,
    /// The workers that it added. It removes no others.
    pub added: BTreeSet<WorkerId>,
    last_sample: Tick,
    busy: HashMap<WorkerId, Duration>,
    costs: HashMap<(PortId, u16), u64>,
}

impl Balancer {
    pub fn sample(&mut self, switch: &SwitchCore, ports: &RunningPorts) {
        let (decision, hysteresis) = decide(&self.measure(switch, ports), self.hysteresis);
        self.hysteresis = hysteresis;
        let shift =
            |queues: &[QueueLoad]| queues.iter().for_each(|it| switch.move_source(it.port, it.queue, it.worker));
        match decision {
            None => {}
            Some(BalanceDecision::Move { queues, from: (worker, load) }) => {
                shift(&queues);
                info!(
                    "moved {} queues, because worker {worker} was {:.0}% busy and others had room",
                    queues.len(),
                    load * 100.0
                );
            }
            Some(BalanceDecision::Add { count, saturated: (worker, load) }) => {
                for _ in 0..count {
                    match switch.add_worker(None) {
                        Ok(new) => {
                            self.added.insert(new);
                            info!(
                                "added worker {new}, because worker {worker} was saturated ({:.0}% busy)",
                                load * 100.0
                            );
                        }
                        Err(error) => return warn!("worker {worker} is saturated, but {error}"),
                    }
                }
            }
            Some(BalanceDecision::Remove { worker, queues, total_load }) => {
                shift(&queues);
                self.added.remove(&worker);
                match switch.remove_worker(worker) {
                    Ok(()) => {
                        info!("removed worker {worker}, because the load of {total_load:.2} cores fits without it")
                    }
                    Err(error) => warn!("worker {worker} is not needed, but {error}"),
                }
            }
        }
    }

    /// A queue's share is its worker's busy time, split by the work that each queue caused.
    fn measure(&mut self, switch: &SwitchCore, ports: &RunningPorts) -> LoadSample {
        let now = Tick::now();
        let workers = switch.workers();
        let elapsed = (now - std::mem::replace(&mut self.last_sample, now)).as_secs_f64();
        let before = std::mem::replace(&mut self.busy, workers.iter().map(|it| (it.id, it.busy)).collect());
        let load_of = |worker| {
            let busy = self.busy[&worker].saturating_sub(before.get(&worker).copied().unwrap_or_default());
            (busy.as_secs_f64() / elapsed).min(1.0)
        };
        if workers.len() == 1 && load_of(workers[0].id) < QUIET {
            return LoadSample::default();
        }

        let pins: BTreeSet<_> = ports.iter().filter_map(|(spec, _)| spec.settings.worker).collect();
        let costs = std::mem::take(&mut self.costs);
        let mut queues = Vec::new();
        let mut totals = HashMap::new();
        for (spec, running) in ports.iter() {
            let port = running.handle.id();
            let is_pinned = spec.settings.worker.is_some();
            for (queue, worker, report) in running.handle.local_report().sources {
                let cost = report.cost.saturating_sub(costs.get(&(port, queue)).copied().unwrap_or(0)) as f64;
                self.costs.insert((port, queue), report.cost);
                *totals.entry(worker).or_insert(0.0) += cost;
                queues.push(QueueLoad { port, queue, worker, share: cost, is_pinned });
            }
        }
        for queue in &mut queues {
            queue.share *= load_of(queue.worker) / totals[&queue.worker].max(1.0);
        }
        LoadSample {
            // This counts the inherited affinity and the cgroup's quota, as they are now.
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            workers: workers.iter().map(|it| (it.id, self.added.contains(&it.id) && !pins.contains(&it.id))).collect(),
            queues,
        }
    }
}
