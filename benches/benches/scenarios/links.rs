//! How closely delays, losses and rates match their keys, and what those keys cost.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use vuswitch_benches::daemon::{self, GuestPair, rates};
use vuswitch_benches::load::{ethernet, submit, submit_offloaded};
use vuswitch_benches::offloads::{FRAME_LEN, SEGMENTS, large_frame};
use vuswitch_benches::paired;
use vuswitch_guest_driver::{Guest, GuestConfig, Mac, feature};
use vuswitch_suite::{STRATEGIES, TestSwitch};

const FULL: usize = 1514;

fn start(strategy: &str, sender_keys: &str, receiver_keys: &str) -> TestSwitch {
    daemon::start(strategy, &[format!("a{sender_keys}"), format!("b{receiver_keys}")])
}

/// The receiver takes no offloads, so each of its buffers is one frame on a wire.
fn guests(switch: &TestSwitch, longest: usize) -> [Guest; 2] {
    let sender = GuestConfig::default().with(feature::CSUM | feature::HOST_TSO4).sending(longest);
    let mut receiver = GuestConfig::default();
    receiver.rx.size = 4096;
    [daemon::join(switch, "a", &sender), daemon::join(switch, "b", &receiver)]
}

fn arrivals(guest: &mut Guest) -> usize {
    let count = guest.rx().discard().expect("the ring is sound");
    guest.rx().refill();
    count
}

fn has_room(guest: &mut Guest) -> bool {
    guest.tx().reclaim().expect("the ring is sound") < guest.tx().buffers()
}

/// Sends evenly for two seconds. Returns each frame's time under way in nanoseconds, and how many were lost.
fn transit_times(switch: &TestSwitch, len: usize, per_second: f64) -> (Histogram<u64>, usize) {
    let [mut a, mut b] = guests(switch, FULL);
    let head = ethernet(b.mac, a.mac);
    let mut times = Histogram::new(5).expect("the precision is valid");
    let mut under_way = VecDeque::with_capacity(1 << 20);
    let mut sent = 0.0;
    let start = Instant::now();
    while start.elapsed() < Duration::from_millis(2300) {
        let now = Instant::now();
        let seconds = (now - start).as_secs_f64();
        while seconds < 2.0 && sent < seconds * per_second && has_room(&mut a) {
            submit(a.tx(), &head, len);
            under_way.push_back(now);
            sent += 1.0;
        }
        a.tx().ring.publish();
        let count = arrivals(&mut b);
        let now = Instant::now();
        for sent_at in under_way.drain(..count) {
            times.record((now - sent_at).as_nanos() as u64).expect("the histogram grows");
        }
    }
    (times, under_way.len())
}

/// The median error, and the 1st and 99th percentiles. That of 0 ms is the switch's own latency.
pub fn delay() {
    let loads = [
        ("100 pps", FULL, 100.0),
        ("1 Gbit/s of 1514 B", FULL, 1e9 / 8.0 / 1514.0),
        ("1 Gbit/s of 64 B", 64, 1e9 / 512.0),
    ];
    for (strategy, io_uring) in [("copy", "on"), ("copy", "off"), ("s2h", "on")] {
        for (load, len, per_second) in loads {
            let errors = [0, 1, 100].map(|millis| {
                let mut switch = daemon::unstarted(strategy, &["a".to_owned(), format!("b,delay={millis}ms")]);
                daemon::on_switch_cpu(|| switch.env("VUSWITCH_IO_URING", io_uring).start());
                let (times, lost) = transit_times(&switch, len, per_second);
                let error_at = |quantile| times.value_at_quantile(quantile) as f64 / 1e3 - f64::from(millis) * 1e3;
                let [low, median, high] = [0.01, 0.5, 0.99].map(error_at);
                let share = 50.0 * times.len() as f64 / per_second;
                format!("{millis} ms {median:+.0} us ({low:+.0} to {high:+.0}), {share:.0}% passed, {lost} lost")
            });
            println!("  {strategy}, io_uring {io_uring}, {load}: {}", errors.join("; "));
        }
    }
}

/// Full frames from a to b, or frames of 64 KiB that stand for them.
struct OfferedLoad {
    guests: [Guest; 2],
    to: Mac,
    is_large: bool,
}

impl OfferedLoad {
    fn new(switch: &TestSwitch, is_large: bool, is_broadcast: bool) -> Self {
        let guests = guests(switch, if is_large { FRAME_LEN } else { FULL });
        Self { to: if is_broadcast { [0xff; 6] } else { guests[1].mac }, guests, is_large }
    }

    /// Returns how many frames on a wire were sent, and how many arrived.
    fn run(&mut self, per_second: f64, time: Duration) -> (f64, f64) {
        let [a, b] = &mut self.guests;
        let (header, large_head) = large_frame(a.mac, self.to);
        let head = ethernet(self.to, a.mac);
        let mut sent = 0;
        let mut arrived = 0;
        let start = Instant::now();
        while start.elapsed() < time {
            if (sent as f64) < start.elapsed().as_secs_f64() * per_second && has_room(a) {
                match self.is_large {
                    true => submit_offloaded(a.tx(), header, &large_head, FRAME_LEN),
                    false => submit(a.tx(), &head, FULL),
                }
                a.tx().ring.publish();
                sent += if self.is_large { SEGMENTS } else { 1 };
            }
            arrived += arrivals(b);
        }
        (sent as f64, arrived as f64)
    }
}

fn size_name(is_large: bool) -> &'static str {
    if is_large { "64 KiB" } else { "1514 B" }
}

pub fn loss() {
    for strategy in STRATEGIES {
        for is_large in [false, true] {
            let errors = [("loss=1%", -0.01), ("loss=20%", -0.2), ("duplicate=1%", 0.01)].map(|(key, change)| {
                let switch = start(strategy, "", &format!(",{key}"));
                let mut load = OfferedLoad::new(&switch, is_large, false);
                let (sent, early) = load.run(2e5, Duration::from_secs(3));
                let arrived = early + load.run(0.0, Duration::from_millis(300)).1;
                format!("{key} {:+.1}%", ((arrived / sent - 1.0) / change - 1.0) * 100.0)
            });
            println!("  {strategy}, {}: {}", size_name(is_large), errors.join(", "));
        }
    }
}

/// Twice the limit is offered.
pub fn rate_limits() {
    const TIME: Duration = Duration::from_secs(2);
    let limits = [
        ("receive-rate=10kpps", 1e4, true),
        ("receive-rate=10mbit", 1e7, false),
        ("receive-rate=500mbit", 5e8, false),
        ("receive-rate=2gbit", 2e9, false),
        ("flood-rate=1kpps", 1e3, true),
        ("flood-rate=100mbit", 1e8, false),
    ];
    for strategy in STRATEGIES {
        for is_large in [false, true] {
            let errors = limits.map(|(key, limit, counts_frames)| {
                let is_flood = key.starts_with("flood");
                let keys = format!(",{key}");
                let switch = if is_flood { start(strategy, &keys, "") } else { start(strategy, "", &keys) };
                let len = if is_large { 54.0 + (FRAME_LEN - 54) as f64 / SEGMENTS as f64 } else { FULL as f64 };
                let expected = if counts_frames { limit } else { limit / 8.0 / len };
                let mut load = OfferedLoad::new(&switch, is_large, is_flood);
                load.run(2.0 * expected, TIME / 8);
                let (_, arrived) = load.run(2.0 * expected, TIME);
                format!("{key} {:+.1}%", (arrived / TIME.as_secs_f64() / expected - 1.0) * 100.0)
            });
            println!("  {strategy}, {}: {}", size_name(is_large), errors.join(", "));
        }
    }
}

/// With keys that leave nearly every frame alone.
pub fn cost() {
    for (sender, receiver) in
        [("", ",delay=off"), (",flood-rate=1kpps", ""), ("", ",receive-rate=400gbit"), ("", ",delay=1us")]
    {
        let ports = [format!("a{sender}"), format!("b{receiver}"), "c".to_owned(), "d".to_owned()];
        let switch = daemon::start("copy", &ports);
        let [mut keyed, mut plain] = [["a", "b"], ["c", "d"]].map(|ports| [GuestPair::new(&switch, ports, 64)]);
        let time = Duration::from_millis(100);
        let it = paired(9, || rates(&mut keyed, time)[0], || rates(&mut plain, time)[0]);
        println!("  64 B{sender}{receiver}: {:.2} Mpps, {:.2} x a plain port", it.ours / 1e6, it.ratio);
    }
}
