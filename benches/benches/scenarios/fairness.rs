//! How guests share a worker.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use vuswitch_benches::daemon::{self, GuestPair, names, rates};
use vuswitch_benches::in_process::InProcessNetwork;
use vuswitch_benches::load::{OneWayLoad, PingPong, for_about};
use vuswitch_benches::{GUEST_CPU, SWITCH_CPU, paired, pin_to};
use vuswitch_core::Tick;
use vuswitch_guest_driver::GuestConfig;
use vuswitch_suite::STRATEGIES;

const SENDERS: usize = 8;

pub fn equal_senders() {
    let ports = names(2 * SENDERS);
    let switch = daemon::start("copy", &ports);
    let mut flows: Vec<_> = ports.chunks(2).map(|pair| GuestPair::new(&switch, [&pair[0], &pair[1]], 1514)).collect();
    let rates = rates(&mut flows, Duration::from_secs(2));
    let (least, most) = rates.iter().fold((f64::MAX, 0.0), |(least, most), &rate| (rate.min(least), rate.max(most)));
    let spread = (most / least - 1.0) * 100.0;
    println!("  {SENDERS} senders of 1514 B: {:.3} to {:.3} Mpps each, {spread:.1}% apart", least / 1e6, most / 1e6);
}

/// Returns a measurement of the 99th percentile of a round trip beside bulk senders, in microseconds.
///
/// Plain round robin is made of the same parts: each pair gets a worker of its own, and one thread
/// steps them in turn, which gives each queue one batch a round.
fn round_trips(is_round_robin: bool) -> impl FnMut() -> f64 {
    let worker_of = |pair: usize| if is_round_robin { pair as u16 } else { 0 };
    let mut network = InProcessNetwork::new(usize::from(worker_of(SENDERS)) + 1);
    let config = GuestConfig::default();
    let pairs = (0..SENDERS).map(|pair| network.pair([&config; 2], worker_of(pair)));
    let mut bulk: Vec<_> = pairs.map(|guests| (OneWayLoad::new(guests[0].mac, guests[1].mac, 1514), guests)).collect();
    let [mut client, mut server] = network.pair([&config; 2], worker_of(SENDERS));
    let mut ping = PingPong::new(client.mac, server.mac);
    move || {
        // All of it, or the closure would keep only the fields that it names.
        let network = &network;
        let is_running = AtomicBool::new(true);
        thread::scope(|scope| {
            let workers = &network.workers;
            scope.spawn(|| {
                pin_to(SWITCH_CPU);
                while is_running.load(Relaxed) {
                    for worker in workers.iter() {
                        worker.step(Tick::now());
                    }
                }
            });
            pin_to(GUEST_CPU);
            for time in [10, 150] {
                ping.restart();
                for_about(Duration::from_millis(time), || {
                    for (stream, [from, to]) in &mut bulk {
                        stream.pump(&mut from.tx, &mut to.rx);
                        ping.pump((&mut client.tx, &mut client.rx), (&mut server.tx, &mut server.rx));
                    }
                });
            }
            is_running.store(false, Relaxed);
        });
        ping.micros_at(0.99)
    }
}

pub fn request_and_reply() {
    let it = paired(9, round_trips(false), round_trips(true));
    let ours = it.ours;
    let ratio = it.ratio;
    let theirs = it.baseline;
    println!(
        "  beside {SENDERS} bulk senders, 99th percentile: {ours:.1} us, {ratio:.2} x round robin ({theirs:.1} us)"
    );
}

pub fn send_rate() {
    const LEN: usize = 1000;
    let limits = [("10kpps", 1e4), ("100mbit", 1e8 / (8 * LEN) as f64), ("5gbit", 5e9 / (8 * LEN) as f64)];
    for strategy in STRATEGIES {
        let ports = limits.iter().flat_map(|(limit, _)| [format!("{limit},send-rate={limit}"), format!("{limit}-to")]);
        let switch = daemon::start(strategy, &ports.collect::<Vec<_>>());
        let mut flows = limits.map(|(limit, _)| GuestPair::new(&switch, [limit, &format!("{limit}-to")], LEN));
        let errors = limits.iter().zip(rates(&mut flows, Duration::from_secs(2)));
        let errors =
            errors.map(|((limit, expected), rate)| format!("{limit} {:+.2}%", (rate / expected - 1.0) * 100.0));
        println!("  {strategy}: {}", errors.collect::<Vec<_>>().join(", "));
    }
}
