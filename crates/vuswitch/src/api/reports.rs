//! The daemon's state, in the control protocol's terms.

use std::collections::{BTreeSet, HashMap};

use vuswitch_core::bridge::Bridge;
use vuswitch_core::{PortReport, PortState, QueueMode, QueueReport, SwitchCore, Tick};

use super::ports::{Entry, Ports};
use crate::control::{AddressRow, PortRow, QueueRow, WorkerRow};
use crate::keys::Kind;

pub fn ports(ports: &Ports) -> Vec<PortRow> {
    ports.reports().map(|(entry, report)| port(entry, report)).collect()
}

pub fn by_label(stats: &[vuswitch_core::Stat], name: &str) -> impl Iterator<Item = (String, u64)> {
    stats.iter().filter(move |stat| stat.name == name).map(|stat| (stat.labels[0].1.clone(), stat.value))
}

fn port(Entry { spec, port, server, .. }: &Entry, report: PortReport) -> PortRow {
    let (state, fault) = match report.state {
        PortState::Waiting => {
            ("waiting", port.log().last_warning().map(|it| it.text).filter(|_| !spec.attachment.kind.has_socket()))
        }
        PortState::Connected => ("connected", None),
        PortState::Up => ("up", None),
        PortState::Faulted(cause) => ("faulted", Some(cause)),
    };
    let workers: BTreeSet<_> =
        report.sources.iter().map(|&(_, worker, _)| worker).chain(spec.settings.worker).collect();
    let mut both = report.ingress;
    both.add(&report.egress);
    PortRow {
        name: spec.name.clone(),
        socket: spec.attachment.target().to_string_lossy().into_owned(),
        settings: spec.given.0.clone(),
        state: state.to_owned(),
        fault,
        link: spec.policy.link.name().to_owned(),
        network: spec.policy.network.clone(),
        strategy: match &spec.attachment.kind {
            Kind::VhostUser => spec.attachment.strategy.to_string(),
            kind => kind.name().to_owned(),
        },
        mode: server.as_ref().and_then(|server| server.mode()).map(str::to_owned),
        workers: workers.into_iter().collect(),
        rx_frames: report.ingress.frames,
        rx_bytes: report.ingress.bytes,
        tx_frames: report.egress.frames,
        tx_bytes: report.egress.bytes,
        direct_frames: report.stats.iter().find(|stat| stat.name == "direct_frames").map_or(0, |stat| stat.value),
        backlog_frames: report.backlog_frames,
        drops: both.drops.iter().map(|(reason, frames)| (reason.name().to_owned(), frames)).collect(),
        swapped: by_label(&report.stats, "swapped").collect(),
        copied: by_label(&report.stats, "copied").collect(),
    }
}

pub fn addresses(bridge: &Bridge, ports: &Ports) -> Vec<AddressRow> {
    let specs: HashMap<_, _> = ports.iter().map(|entry| (entry.port.id(), &entry.spec)).collect();
    let mut learned = bridge.learned(Tick::now());
    learned.sort_by_key(|it| (it.port, it.vlan, it.mac));
    let rows = learned.into_iter().filter_map(|it| {
        let spec = specs.get(&it.port)?;
        let (port, network) = (spec.name.clone(), spec.policy.network.clone());
        Some(AddressRow { mac: it.mac.to_string(), network, vlan: it.vlan, port, age: it.age_seconds })
    });
    rows.collect()
}

pub fn workers(switch: &SwitchCore, ports: &Ports) -> Vec<WorkerRow> {
    let mut queues: HashMap<_, Vec<_>> = HashMap::new();
    for (Entry { spec, .. }, report) in ports.reports() {
        for (number, worker, source) in report.sources {
            // Queues come in pairs: receive, then transmit.
            let sink = report.sinks.iter().find(|(sink, _)| sink / 2 == number / 2).map(|&(_, sink)| sink);
            queues.entry(worker).or_default().push(queue(&spec.name, number / 2, source, sink.unwrap_or_default()));
        }
    }
    let rows = switch.workers().into_iter().map(|it| WorkerRow {
        worker: it.id,
        cpu: it.cpu,
        busy_seconds: it.busy.as_secs_f64(),
        polling_seconds: it.polling.as_secs_f64(),
        asleep_seconds: it.asleep.as_secs_f64(),
        queues: queues.remove(&it.id).unwrap_or_default(),
    });
    rows.collect()
}

fn queue(port: &str, pair: u16, source: QueueReport, sink: QueueReport) -> QueueRow {
    let mode = match source.mode {
        QueueMode::Polling => "polling",
        QueueMode::Kicks => "kicks",
        QueueMode::Throttled => "throttled",
    };
    QueueRow {
        port: port.to_owned(),
        queue: pair,
        mode: mode.to_owned(),
        frames: source.traffic.frames,
        bytes: source.traffic.bytes,
        batch_size: source.traffic.frames as f64 / source.batches.max(1) as f64,
        kicks: source.kicks,
        interrupts: source.interrupts + sink.interrupts,
        turns_cut_short: source.turns_cut_short,
        times_full: sink.times_full,
    }
}
