//! The answer to `status`.

use std::collections::BTreeMap;

use rustix::time::{ClockId, clock_gettime};
use vuswitch_keys::PortKind;

use crate::api::{Finding, Switch};
use crate::control::{NetworkSummary, SwitchStatus};

pub fn gather(switch: &Switch) -> SwitchStatus {
    let mut networks = BTreeMap::new();
    for port in switch.ports() {
        let name = port.network;
        let network = networks.entry(name.clone()).or_insert(NetworkSummary { name, ..NetworkSummary::default() });
        network.ports += 1;
        network.ports_up += usize::from(port.state == "up");
        network.dropped_frames = port.drops.into_values().fold(network.dropped_frames, u64::saturating_add);
        network.gateways.extend((port.strategy == PortKind::NAT.name).then_some(port.name));
    }
    let (off, problems): (Vec<_>, _) = switch.doctor().into_iter().partition(Finding::is_vm_off);
    SwitchStatus {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        pid: std::process::id(),
        uptime_seconds: uptime_seconds().unwrap_or(0),
        workers: switch.workers().len(),
        networks: networks.into_values().collect(),
        waiting_for_vm: off.len(),
        problems,
    }
}

/// The kernel's count, which an upgrade's `exec` leaves alone.
fn uptime_seconds() -> Option<u64> {
    const START_TIME_AFTER_NAME: usize = 19;
    let stat = std::fs::read_to_string("/proc/self/stat").ok()?;
    let ticks: u64 = stat.rsplit_once(')')?.1.split_whitespace().nth(START_TIME_AFTER_NAME)?.parse().ok()?;
    (clock_gettime(ClockId::Boottime).tv_sec as u64).checked_sub(ticks / rustix::param::clock_ticks_per_second())
}
