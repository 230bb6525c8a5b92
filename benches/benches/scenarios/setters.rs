//! The s2h strategy, with the switch and all setters on one core.

use std::fs;
use std::time::Duration;

use vuswitch_benches::daemon::{self, GuestPair, cpu_share, join, names, rates};
use vuswitch_benches::load::{PingPong, for_about};
use vuswitch_benches::paired;
use vuswitch_guest_driver::GuestConfig;
use vuswitch_suite::TestSwitch;

fn flows(switch: &TestSwitch, ports: &[String], len: usize) -> Vec<GuestPair> {
    ports.chunks(2).map(|pair| GuestPair::new(switch, [&pair[0], &pair[1]], len)).collect()
}

/// Half of the guests send, each to one of the others.
pub fn busy_guests() {
    for guests in [2, 8, 32] {
        let figures = [64, 1514].map(|len| {
            let ports = names(guests);
            let switch = daemon::start("s2h", &ports);
            let rates = rates(&mut flows(&switch, &ports, len), Duration::from_secs(1));
            let total = rates.iter().sum::<f64>();
            let least = rates.iter().copied().fold(f64::MAX, f64::min);
            let share = least * rates.len() as f64 / total;
            format!("{len} B {:.2} Mpps in all (the slowest has {share:.2} of its share)", total / 1e6)
        });
        println!("  {guests} guests: {}", figures.join("; "));
    }
}

/// Returns a measurement of a round trip's quantile, in microseconds, between two guests that have
/// `keys`, beside guests that send 1514-byte frames as fast as they can.
fn round_trips(strategy: &str, keys: &str, senders: usize) -> impl FnMut(f64) -> f64 + use<> {
    let busy = names(2 * senders);
    let switch = daemon::start(strategy, &[&busy[..], &[format!("client{keys}"), format!("server{keys}")]].concat());
    let mut flows = flows(&switch, &busy, 1514);
    let [mut client, mut server] = ["client", "server"].map(|port| join(&switch, port, &GuestConfig::default()));
    let mut ping = PingPong::new(client.mac, server.mac);
    move |quantile| {
        // All of them, or the closure would keep only the fields that it names.
        let _running = (&switch, &client, &server);
        let ([client], [server]) = (&mut client.pairs[..], &mut server.pairs[..]) else { unreachable!() };
        let mut pump =
            |ping: &mut PingPong| ping.pump((&mut client.tx, &mut client.rx), (&mut server.tx, &mut server.rx));
        for time in [20, 300] {
            ping.restart();
            for_about(Duration::from_millis(time), || {
                pump(&mut ping);
                for flow in &mut flows {
                    flow.pump();
                    pump(&mut ping);
                }
            });
        }
        ping.micros_at(quantile)
    }
}

pub fn one_frame() {
    for (strategy, keys) in [("copy", ""), ("s2h", ""), ("s2h", ",tenant=t")] {
        let mut measure = round_trips(strategy, keys, 0);
        println!("  {strategy}{keys}: there and back in {:.1} us, 99% in {:.1} us", measure(0.5), measure(0.99));
    }
}

pub fn high_priority() {
    for priority in ["high", "normal"] {
        let keys = format!(",priority={priority}");
        let mut three = round_trips("s2h", &keys, 3);
        let mut one = round_trips("s2h", &keys, 1);
        for (name, quantile) in [("median", 0.5), ("99th percentile", 0.99)] {
            let it = paired(3, || three(quantile), || one(quantile));
            let ours = it.ours;
            let ratio = it.ratio;
            let baseline = it.baseline;
            println!(
                "  {priority}, {name}: {ours:.0} us beside three senders, {ratio:.2} x beside one ({baseline:.0} us)"
            );
        }
    }
}

/// After traffic, so that what it touched counts. It needs `CAP_SYS_PTRACE` to look into a setter.
pub fn idle_setter() {
    let ports = names(2);
    let switch = daemon::start("s2h", &ports);
    let mut flows = flows(&switch, &ports, 1514);
    rates(&mut flows, Duration::from_millis(200));
    std::thread::sleep(Duration::from_millis(200));
    for pid in switch.children() {
        let totals = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).expect("run this as root");
        let private = totals.lines().filter(|line| line.starts_with("Private_"));
        let kib: u64 = private.filter_map(|line| line.split_whitespace().nth(1)?.parse::<u64>().ok()).sum();
        let share = cpu_share(pid as i32, Duration::from_millis(500));
        println!("  {kib} KiB private, {:.3}% of a core", share * 100.0);
    }
}
