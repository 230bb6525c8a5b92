//! What many guests cost the daemon.

use std::time::{Duration, Instant};

use vuswitch_benches::daemon::{self, GuestPair, cpu_share, join, memory_kib, names, rates};
use vuswitch_benches::load::for_about;
use vuswitch_benches::{SWITCH_CPU, median, paired, pin_to};
use vuswitch_guest_driver::{Guest, GuestConfig};
use vuswitch_suite::{STRATEGIES, TestSwitch};

const IDLE_TIME: Duration = Duration::from_secs(2);

fn connect(switch: &TestSwitch, ports: &[String]) -> Vec<Guest> {
    ports.iter().map(|port| join(switch, port, &GuestConfig::default())).collect()
}

pub fn idle() {
    let ports = names(3);
    let switch = daemon::start("copy", &ports);
    let _guests = connect(&switch, &ports);
    let pid = switch.pid().as_raw_pid();
    let cpu = cpu_share(pid, IDLE_TIME);
    let memory = memory_kib(pid, "RssAnon") + memory_kib(pid, "RssFile");
    println!("  3 connected guests: {:.3}% of a core, {:.1} MiB besides guest memory", cpu * 100.0, memory / 1024.0);
}

pub fn idle_neighbours() {
    let busy_pair_beside = |idle: usize| {
        let ports = names(2 + idle);
        let switch = daemon::start("copy", &ports);
        let neighbours = connect(&switch, &ports[2..]);
        let mut flow = [GuestPair::new(&switch, ["p0", "p1"], 64)];
        move || {
            let _connected = (&switch, &neighbours);
            rates(&mut flow, Duration::from_millis(80))[0] / 1e6
        }
    };
    let it = paired(21, busy_pair_beside(256), busy_pair_beside(0));
    println!(
        "  two busy ports beside 256 idle ones: {:.1} Mpps, {:.2} x alone ({:.1} Mpps)",
        it.ours, it.ratio, it.baseline
    );
}

pub fn many_ports() {
    const PORTS: usize = 1024;
    let empty = daemon::start("copy", &[]);
    let without_ports = memory_kib(empty.pid().as_raw_pid(), "RssAnon");
    let ports = names(PORTS);
    let start = Instant::now();
    let switch = daemon::start("copy", &ports);
    let _guests = connect(&switch, &ports);
    let ready = start.elapsed();
    let pid = switch.pid().as_raw_pid();
    let cpu = cpu_share(pid, IDLE_TIME);
    let memory = (memory_kib(pid, "RssAnon") - without_ports) / PORTS as f64;
    assert!(switch.ports().iter().all(|port| port.state == "up"));
    println!(
        "  {PORTS} ports: all carrying frames after {ready:.2?}; idle {:.3}% of a core; {memory:.1} KiB a port",
        cpu * 100.0
    );
}

/// The pause as guests see it: the longest that one of 8 flows among 16 ports gets no frame.
pub fn upgrade() {
    for strategy in STRATEGIES {
        let ports = names(16);
        let switch = daemon::start(strategy, &ports);
        let mut flows: Vec<_> =
            ports.chunks(2).map(|pair| GuestPair::new(&switch, [&pair[0], &pair[1]], 1514)).collect();
        let longest_gap = |_| {
            rates(&mut flows, Duration::from_millis(200));
            let mut last = vec![Instant::now(); flows.len()];
            let mut longest = Duration::ZERO;
            let mut pump = || {
                for (flow, last) in flows.iter_mut().zip(&mut last) {
                    let before = flow.stream.arrived;
                    flow.pump();
                    longest = longest.max(last.elapsed());
                    *last = if flow.stream.arrived > before { Instant::now() } else { *last };
                }
            };
            std::thread::scope(|scope| {
                let command = scope.spawn(|| {
                    pin_to(SWITCH_CPU);
                    switch.succeed(&["upgrade"])
                });
                while !command.is_finished() {
                    pump();
                }
            });
            for_about(Duration::from_millis(100), pump);
            longest.as_secs_f64() * 1e3
        };
        let gaps: Vec<_> = (0..9).map(longest_gap).collect();
        let worst = gaps.iter().copied().fold(0.0, f64::max);
        println!("  {strategy}, 16 busy ports: no frames for {:.1} ms, and at worst {worst:.1} ms", median(gaps));
    }
}
