//! Turns the switch's counters into rates, and remembers the recent ones.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Instant;

use vuswitch_core::WorkerId;

use crate::api::{PortRow, WorkerRow};
use crate::cli::output::stat_title;

/// Enough to fill a wide terminal.
const SAMPLES_KEPT: usize = 256;

pub struct SwitchSample {
    pub ports: Vec<PortRow>,
    pub workers: Vec<WorkerRow>,
    pub taken: Instant,
}

/// Amounts a second.
#[derive(Default)]
pub struct PortRates {
    pub rx_frames: f64,
    pub rx_bits: f64,
    pub tx_frames: f64,
    pub tx_bits: f64,
    pub drops: f64,
    pub commonest_drop: String,
    /// Frames in both directions, oldest first.
    pub trend: VecDeque<f64>,
    /// The trend of each stat, by its title.
    pub stats: BTreeMap<String, VecDeque<f64>>,
}

/// Shares of the time.
#[derive(Default)]
pub struct WorkerLoad {
    pub busy: f64,
    pub polling: f64,
    /// Of `busy`, oldest first.
    pub trend: VecDeque<f64>,
}

pub struct RateHistory {
    pub latest: SwitchSample,
    pub rates: HashMap<String, PortRates>,
    pub loads: HashMap<WorkerId, WorkerLoad>,
}

impl RateHistory {
    pub fn new(latest: SwitchSample) -> Self {
        Self { latest, rates: HashMap::new(), loads: HashMap::new() }
    }

    /// Counters that went back, as those of a port that was made anew do, give a rate of zero.
    pub fn add(&mut self, sample: SwitchSample) {
        let seconds = sample.taken.duration_since(self.latest.taken).as_secs_f64();
        let rate = |now: u64, before: u64| now.saturating_sub(before) as f64 / seconds;
        let share = |now: f64, before: f64| ((now - before) / seconds).clamp(0.0, 1.0);

        let earlier: HashMap<_, _> = self.latest.ports.iter().map(|port| (&port.name, port)).collect();
        let rates = sample.ports.iter().filter_map(|now| {
            let before = earlier.get(&now.name)?;
            let rx_frames = rate(now.rx_frames, before.rx_frames);
            let tx_frames = rate(now.tx_frames, before.tx_frames);
            let drops = now.drops.iter().map(|(why, &count)| (why, rate(count, *before.drops.get(why).unwrap_or(&0))));
            let commonest = drops.clone().filter(|&(_, rate)| rate > 0.0).max_by(|a, b| a.1.total_cmp(&b.1));
            let PortRates { trend, stats: mut trends, .. } = self.rates.remove(&now.name).unwrap_or_default();
            let stats = now.stats.iter().map(|stat| {
                let earlier = before.stats.iter().find(|it| it.name == stat.name && it.labels == stat.labels);
                let title = stat_title(stat);
                let trend = trends.remove(&title).unwrap_or_default();
                (title, extended(trend, rate(stat.value, earlier.map_or(0, |it| it.value))))
            });
            let rates = PortRates {
                rx_frames,
                rx_bits: 8.0 * rate(now.rx_bytes, before.rx_bytes),
                tx_frames,
                tx_bits: 8.0 * rate(now.tx_bytes, before.tx_bytes),
                drops: drops.fold(0.0, |sum, (_, rate)| sum + rate),
                commonest_drop: commonest.map(|(why, _)| why.clone()).unwrap_or_default(),
                trend: extended(trend, rx_frames + tx_frames),
                stats: stats.collect(),
            };
            Some((now.name.clone(), rates))
        });
        self.rates = rates.collect();

        let loads = sample.workers.iter().filter_map(|now| {
            let before = self.latest.workers.iter().find(|it| it.worker == now.worker)?;
            let busy = share(now.busy_seconds, before.busy_seconds);
            let trend = extended(self.loads.remove(&now.worker).unwrap_or_default().trend, busy);
            Some((now.worker, WorkerLoad { busy, polling: share(now.polling_seconds, before.polling_seconds), trend }))
        });
        self.loads = loads.collect();
        self.latest = sample;
    }
}

fn extended(mut trend: VecDeque<f64>, value: f64) -> VecDeque<f64> {
    if trend.len() == SAMPLES_KEPT {
        trend.pop_front();
    }
    trend.push_back(value);
    trend
}
