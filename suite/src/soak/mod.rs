//! One daemon, kept under verified traffic while guests come, go and misbehave, and it is upgraded.
//!
//! *Residents* stay connected throughout, and must lose nothing. In each *round*, a couple of visitors
//! suffers each kind of mishap, and a port of every other kind comes and goes.
//! Between rounds only the residents are left, so what the daemon holds
//! can be compared. An upgrade would hide a leak, so the long middle of the soak has none.

mod couple;
mod kinds;
mod leaks;
mod mishaps;
mod operator;
mod residents;
mod visit;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::{ProcessGroupUsage, TestSwitch};
use kinds::FarHost;
use leaks::LeakCheck;
pub use leaks::memory_grew;
use mishaps::MISHAPS;
use operator::SoakOperator;
use residents::BystanderGuests;

const VISITS_AT_ONCE: usize = 3;
/// Keeps the soak from taking a whole core.
const REST_BETWEEN_ROUNDS: Duration = Duration::from_millis(400);

/// What a soak that passed has been through.
#[derive(Default)]
pub struct SoakSummary {
    elapsed: Duration,
    resident_frames: u64,
    visits: usize,
    visitor_frames: u64,
    of_other_kinds: u64,
    drops: BTreeMap<String, u64>,
    upgrades: usize,
    calm: Duration,
    held: [ProcessGroupUsage; 2],
    memory: String,
}

/// Soaks for at least `duration`, and panics at the first thing that is wrong. It takes root, and moves this thread
/// into a new network namespace.
pub fn run(duration: Duration, seed: u64) -> SoakSummary {
    let far_host = FarHost::create();
    let mut switch = TestSwitch::new("copy", &[]);
    // With an arena for each thread, the allocator fills them for many minutes, which looks like a leak.
    switch.env("MALLOC_ARENA_MAX", "1").flags(&["--workers", "2"]).start();
    let operator = SoakOperator::new(&switch);
    let start = Instant::now();

    let mut soak =
        Soak { operator: &operator, far_host, random: Rng::with_seed(seed), summary: SoakSummary::default() };
    let residents = BystanderGuests::move_in(&operator, &mut soak.random);
    let setters = switch.children();

    thread::scope(|scope| {
        // Dropping the sender stops the residents, also when this thread panics.
        let (stop, stopped) = mpsc::channel();
        let residents = scope.spawn(|| residents.talk_until(stopped));
        let round = |soak: &mut Soak, has_upgrade| {
            soak.round(has_upgrade);
            assert!(!residents.is_finished(), "the residents have come to harm");
        };
        round(&mut soak, false);
        let mut watch = LeakCheck::new(&switch, setters);
        let upgrade_until = |soak: &mut Soak, watch: &LeakCheck, share| loop {
            round(soak, true);
            watch.expect_no_more_held();
            if start.elapsed() >= duration.mul_f64(share) {
                break;
            }
        };

        upgrade_until(&mut soak, &watch, 0.2);
        let calm = Instant::now();
        while watch.samples() < leaks::STRETCHES || start.elapsed() < duration.mul_f64(0.9) {
            round(&mut soak, false);
            watch.expect_no_more_held();
            watch.sample_memory();
        }
        soak.summary.calm = calm.elapsed();
        soak.summary.memory = watch.expect_flat_memory();
        upgrade_until(&mut soak, &watch, 1.0);
        soak.summary.held = [watch.baseline, watch.expect_no_more_held()];

        drop(stop);
        soak.summary.resident_frames = residents.join().expect("the residents come to no harm");
    });
    assert_eq!(switch.log_lines(&["panicked"]), [""; 0]);
    SoakSummary { elapsed: start.elapsed(), ..soak.summary }
}

struct Soak<'a> {
    operator: &'a SoakOperator<'a>,
    far_host: FarHost,
    random: Rng,
    summary: SoakSummary,
}

impl Soak<'_> {
    fn round(&mut self, has_upgrade: bool) {
        let operator = self.operator;
        let mut mishaps = MISHAPS;
        self.random.shuffle(&mut mishaps);
        thread::scope(|scope| {
            let threads =
                mishaps.chunks(MISHAPS.len().div_ceil(VISITS_AT_ONCE)).enumerate().map(|(number, mishaps)| {
                    let network = format!("visit{number}");
                    let mut random = self.random.fork();
                    let visit = move |mishap| visit::run(operator, &network, mishap, &mut random);
                    scope.spawn(|| mishaps.iter().map(visit).collect::<Vec<_>>())
                });
            let threads: Vec<_> = threads.collect();
            let (far_host, mut random) = (&self.far_host, self.random.fork());
            let kinds = scope.spawn(move || far_host.visit_every_kind(operator, &mut random));
            if has_upgrade {
                thread::sleep(Duration::from_millis(self.random.u64(..1000)));
                operator.upgrade();
                self.summary.upgrades += 1;
            }
            self.summary.of_other_kinds += kinds.join().expect("every kind of port works");
            for port in threads.into_iter().flat_map(|thread| thread.join().expect("every visit adds up")).flatten() {
                self.summary.visitor_frames += port.tx_frames;
                for (reason, frames) in port.drops {
                    *self.summary.drops.entry(reason).or_default() += frames;
                }
            }
        });
        self.summary.visits += MISHAPS.len();
        thread::sleep(REST_BETWEEN_ROUNDS);
    }
}

impl fmt::Display for SoakSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            elapsed,
            resident_frames,
            visits,
            visitor_frames,
            of_other_kinds,
            drops,
            upgrades,
            calm,
            held,
            memory,
        } = self;
        writeln!(f, "{elapsed:.0?}, with {upgrades} upgrades and {visits} visits that ended in a mishap")?;
        writeln!(f, "residents: {resident_frames} frames, none wrong or lost")?;
        writeln!(f, "visitors: {visitor_frames} frames, none wrong; every loss counted: {drops:?}")?;
        writeln!(f, "other kinds of port: {of_other_kinds} frames and writes, none wrong")?;
        writeln!(f, "held at first: {:?}\nheld at last:  {:?}", held[0], held[1])?;
        write!(f, "least private KiB in each quarter of {calm:.0?} without an upgrade: {memory}")
    }
}
