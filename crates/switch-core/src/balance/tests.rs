//! The policy against simulated hosts, whose workers saturate and whose measurements are noisy.

use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::*;

struct Simulation {
    /// Each queue's `share` is what it would use of a core of its own.
    demand: LoadSample,
    hysteresis: Hysteresis,
    random: TestRng,
}

impl Simulation {
    fn new(seed: u8, cores: usize, demands: impl FnOnce(&mut TestRng) -> Vec<f64>) -> Self {
        let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]);
        let queue = |(share, port)| QueueLoad { port: PortId(port), queue: 1, worker: 0, share, is_pinned: false };
        let queues = demands(&mut random).into_iter().zip(0..).map(queue).collect();
        Self {
            demand: LoadSample { cores, workers: [(0, false)].into(), queues },
            hysteresis: Hysteresis::default(),
            random,
        }
    }

    /// 1,000 guests, most of them quiet, that need about 25 cores.
    fn large(seed: u8) -> Self {
        let demand = |random: &mut TestRng| match random.random_range(0..100) {
            ..3 => random.random_range(0.2..0.7),
            3..25 => random.random_range(0.01..0.1),
            _ => random.random_range(0.0..0.0005),
        };
        Self::new(seed, 64, |random| (0..1000).map(|_| demand(random)).collect())
    }

    /// Returns how many decisions were made.
    fn run(&mut self, samples: usize) -> usize {
        (0..samples).filter(|_| self.sample()).count()
    }

    fn sample(&mut self) -> bool {
        let mut measured = self.demand.clone();
        measured.queues.iter_mut().for_each(|queue| queue.share *= self.random.random_range(0.9..1.1));
        let loads = WorkerLoads::of(&measured);
        measured.queues.iter_mut().for_each(|queue| queue.share /= loads.0[&queue.worker].max(1.0));
        let decision;
        (decision, self.hysteresis) = decide(&measured, self.hysteresis);
        match &decision {
            Some(BalanceDecision::Add { count, .. }) => {
                let free: Vec<_> = (0..).filter(|id| !self.demand.workers.contains_key(id)).take(*count).collect();
                self.demand.workers.extend(free.into_iter().map(|id| (id, true)));
            }
            Some(BalanceDecision::Move { queues, .. }) => self.shift(queues),
            Some(BalanceDecision::Remove { worker, queues, .. }) => {
                self.shift(queues);
                assert_eq!(self.demand.workers.remove(worker), Some(true));
                assert!(self.demand.queues.iter().all(|queue| queue.worker != *worker));
            }
            None => {}
        }
        decision.is_some()
    }

    fn shift(&mut self, moves: &[QueueLoad]) {
        for moved in moves {
            let queue = &mut self.demand.queues[moved.port.index()];
            assert!(!queue.is_pinned && self.demand.workers.contains_key(&moved.worker));
            queue.worker = moved.worker;
        }
    }

    fn scale(&mut self, factor: f64) {
        self.demand.queues.iter_mut().for_each(|queue| queue.share *= factor);
    }

    fn workers(&self) -> usize {
        self.demand.workers.len()
    }

    fn busiest(&self) -> f64 {
        WorkerLoads::of(&self.demand).busiest_first()[0].1
    }
}

#[test]
fn a_large_host_grows_to_its_load_settles_and_gives_the_cores_back() {
    for seed in 0..4 {
        let mut sample = Simulation::large(seed);
        let total: f64 = sample.demand.queues.iter().map(|queue| queue.share).sum();
        sample.run(240);
        assert!(sample.busiest() < 0.95, "seed {seed}: a worker is at {}", sample.busiest());
        assert!((sample.workers() as f64) < total * 2.0, "seed {seed}: {} workers for {total}", sample.workers());
        sample.run(400);
        assert!(sample.run(600) <= 2, "seed {seed}: it does not settle");
        sample.scale(0.01);
        sample.run(200);
        assert_eq!(sample.workers(), 1, "seed {seed}");
    }
}

#[test]
fn it_never_uses_more_cores_than_it_may_and_follows_a_shrinking_quota() {
    let mut sample = Simulation::large(7);
    sample.demand.cores = 8;
    for _ in 0..200 {
        sample.run(1);
        assert!(sample.workers() <= 8);
    }
    assert_eq!((sample.workers(), sample.run(200)), (8, 0));
    sample.demand.cores = 3;
    sample.run(20);
    assert_eq!(sample.workers(), 3);
}

#[test]
fn pinned_queues_stay_and_keep_their_workers() {
    let mut sample = Simulation::large(3);
    sample.demand.workers.insert(5, true);
    for (index, queue) in sample.demand.queues.iter_mut().enumerate().step_by(50) {
        (queue.is_pinned, queue.worker) = (true, if index % 100 == 0 { 0 } else { 5 });
    }
    sample.run(300);
    sample.scale(0.0);
    sample.run(400);
    assert_eq!(sample.demand.workers.keys().collect::<Vec<_>>(), [&0, &5]);
}

#[test]
fn one_saturating_queue_gets_no_second_worker_but_two_do() {
    let mut sample = Simulation::new(0, 64, |_| vec![3.0, 0.0]);
    assert_eq!(sample.run(100), 0);
    sample.demand.queues[1].share = 3.0;
    assert_eq!((sample.run(100), sample.workers()), (2, 2));
    assert_ne!(sample.demand.queues[0].worker, sample.demand.queues[1].worker);
}

#[test]
fn no_steady_load_makes_it_oscillate() {
    for (seed, percent) in (0..).zip((10..300).step_by(5)) {
        for guests in [2, 3, 20] {
            let mut sample = Simulation::new(seed, 64, |_| vec![f64::from(percent) / 100.0 / guests as f64; guests]);
            sample.run(200);
            assert!(sample.run(1000) <= 3, "{guests} guests at {percent}% in all");
        }
    }
}

#[test]
fn a_short_burst_changes_nothing_and_a_recurring_one_keeps_its_core() {
    let mut sample = Simulation::new(0, 4, |_| vec![0.01; 2]);
    let mut cycle = |busy, quiet| {
        sample.scale(70.0);
        let decisions = sample.run(busy);
        sample.scale(1.0 / 70.0);
        decisions + sample.run(quiet)
    };
    assert_eq!((0..20).map(|_| cycle(2, 10)).sum::<usize>(), 0);
    assert!((0..5).map(|_| cycle(20, 40)).sum::<usize>() > 0);
    assert_eq!((0..20).map(|_| cycle(20, 40)).sum::<usize>(), 0);
}
