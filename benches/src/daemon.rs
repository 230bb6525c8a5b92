//! The real daemon on one core, and its guests in this thread on another.

use std::fs;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use vuswitch_guest_driver::{Guest, GuestConfig};
use vuswitch_suite::{Rig, TestSwitch, binary, eventually};

use crate::load::{OneWayLoad, ethernet, for_about};
use crate::{GUEST_CPU, SWITCH_CPU, pin_to};

pub fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).expect("the soft limit can be raised");
}

/// A daemon that has yet to start. A port is a name, then any keys.
pub fn unstarted(strategy: &str, ports: &[String]) -> TestSwitch {
    binary();
    raise_descriptor_limit();
    Rig { strategy: strategy.to_owned() }.unstarted_switch(&ports.iter().map(String::as_str).collect::<Vec<_>>())
}

/// Has `spawn` start its processes on the switch's core, and then moves this thread to the guests' core.
pub fn on_switch_cpu(spawn: impl FnOnce()) {
    pin_to(SWITCH_CPU);
    spawn();
    pin_to(GUEST_CPU);
}

pub fn start(strategy: &str, ports: &[String]) -> TestSwitch {
    let mut switch = unstarted(strategy, ports);
    on_switch_cpu(|| switch.start());
    switch
}

/// `p0`, `p1` and so on.
pub fn names(count: usize) -> Vec<String> {
    (0..count).map(|number| format!("p{number}")).collect()
}

/// Connects a polling guest to a port, and has the switch learn its address.
pub fn join(switch: &TestSwitch, port: &str, config: &GuestConfig) -> Guest {
    let mut guest = Guest::connect(switch.socket(port), config.clone()).expect("the guest connects");
    guest.rx().ring.disable_interrupts();
    guest.tx().ring.disable_interrupts();
    // A frame to itself goes nowhere.
    guest.send(&ethernet(guest.mac, guest.mac)).expect("the frame is sent");
    eventually("the switch takes a frame", || guest.tx().reclaim().expect("the ring is sound") == 0);
    guest
}

/// One guest that sends to another as fast as it can.
pub struct GuestPair {
    pub stream: OneWayLoad,
    guests: [Guest; 2],
}

impl GuestPair {
    pub fn new(switch: &TestSwitch, ports: [&str; 2], len: usize) -> Self {
        let guests = ports.map(|port| join(switch, port, &GuestConfig::default()));
        Self { stream: OneWayLoad::new(guests[0].mac, guests[1].mac, len), guests }
    }

    pub fn pump(&mut self) {
        let [from, to] = &mut self.guests;
        self.stream.pump(from.tx(), to.rx());
    }
}

/// Runs the flows together, and returns each one's frames a second.
pub fn rates(flows: &mut [GuestPair], time: Duration) -> Vec<f64> {
    for_about(time / 8, || flows.iter_mut().for_each(GuestPair::pump));
    let before: Vec<_> = flows.iter().map(|flow| flow.stream.arrived).collect();
    let seconds = for_about(time, || flows.iter_mut().for_each(GuestPair::pump));
    flows.iter().zip(before).map(|(flow, before)| (flow.stream.arrived - before) as f64 / seconds).collect()
}

/// The CPU time of a process's present threads.
pub fn cpu_time(pid: i32) -> Duration {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).expect("the process runs").flatten();
    let of_thread = |thread: fs::DirEntry| {
        fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').next()?.parse().ok()
    };
    threads.filter_map(of_thread).map(Duration::from_nanos).sum()
}

/// The share of a core that a process uses over `time`.
pub fn cpu_share(pid: i32, time: Duration) -> f64 {
    let before = cpu_time(pid);
    assert!(!before.is_zero(), "the kernel keeps no schedstat");
    std::thread::sleep(time);
    cpu_time(pid).saturating_sub(before).div_duration_f64(time)
}

/// A field of `/proc/PID/status`, in KiB. `RssAnon` and `RssFile` leave out guests' memory.
pub fn memory_kib(pid: i32, field: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).expect("the process runs");
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    line.and_then(|line| line.split_whitespace().next()?.parse().ok()).expect("the field exists")
}
