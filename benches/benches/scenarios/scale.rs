//! What quiet guests cost the daemon.

use std::time::{Duration, Instant};

use vuswitch_benches::daemon::{self, Flow, cpu_share, join, memory_kib, names, rates};
use vuswitch_benches::paired;
use vuswitch_guest_driver::{Config, Guest};
use vuswitch_suite::Switch;

const IDLE_TIME: Duration = Duration::from_secs(2);

fn connect(switch: &Switch, ports: &[String]) -> Vec<Guest> {
    ports.iter().map(|port| join(switch, port, &Config::default())).collect()
}

pub fn idle() {
    let ports = names(3);
    let switch = daemon::start("copy", &ports);
    let (_guests, pid) = (connect(&switch, &ports), switch.pid().as_raw_pid());
    let (cpu, memory) = (cpu_share(pid, IDLE_TIME), memory_kib(pid, "RssAnon") + memory_kib(pid, "RssFile"));
    println!("  3 connected guests: {:.3}% of a core, {:.1} MiB besides guest memory", cpu * 100.0, memory / 1024.0);
}

pub fn idle_neighbours() {
    let busy_pair_beside = |idle: usize| {
        let ports = names(2 + idle);
        let switch = daemon::start("copy", &ports);
        let (neighbours, mut flow) = (connect(&switch, &ports[2..]), [Flow::new(&switch, ["p0", "p1"], 64)]);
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
    let (ports, start) = (names(PORTS), Instant::now());
    let switch = daemon::start("copy", &ports);
    let (_guests, ready, pid) = (connect(&switch, &ports), start.elapsed(), switch.pid().as_raw_pid());
    let (cpu, memory) = (cpu_share(pid, IDLE_TIME), (memory_kib(pid, "RssAnon") - without_ports) / PORTS as f64);
    assert!(switch.ports().iter().all(|port| port.state == "up"));
    println!(
        "  {PORTS} ports: all carrying frames after {ready:.2?}; idle {:.3}% of a core; {memory:.1} KiB a port",
        cpu * 100.0
    );
}
