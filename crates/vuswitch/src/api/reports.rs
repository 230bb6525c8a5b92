//! Turns the core's reports into rows.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use vuswitch_core::bridge::{Bridge, LearnedAddress};
use vuswitch_core::{MacAddr, PortId, PortReport, PortState, QueueMode, QueueReport, Stat, Tick, WorkerReport};
use vuswitch_gateway::{Gateway, HostPort, Lease, PortForward};
use vuswitch_port_runtime::lock;
use vuswitch_virtio_net::Features;

use super::rows::{AddressRow, ForwardRow, GuestRow, LeaseRow, PortRow, QueueRow, StatRow, WorkerRow, describe_state};
use super::running::RunningPort;
use crate::keys::{AttachmentKind, PortSpec};

/// A port, as it was at one time.
pub struct PortSnapshot {
    pub spec: Arc<PortSpec>,
    pub port: Arc<RunningPort>,
    pub report: PortReport,
    pub gateway: Option<Gateway>,
}

const MOST_GUEST_ADDRESSES: usize = 8;

fn guest_row(PortSnapshot { spec, port, report, .. }: &PortSnapshot, bridge: &Bridge) -> Option<GuestRow> {
    let connection = report.connection.filter(|_| report.state != PortState::Waiting)?;
    let addresses = BTreeSet::from_iter(bridge.learned_at(port.handle.id(), MOST_GUEST_ADDRESSES, Tick::now()));
    let has_frames = spec.attachment.kind.has_frames();
    // The low bits have another meaning for each kind of device.
    let of_others = if has_frames { 0 } else { (1 << 24) - 1 };
    let features = Features(connection.features & !of_others) - Features::PROTOCOL_FEATURES - Features::LOG_ALL;
    Some(GuestRow {
        addresses: addresses.iter().map(ToString::to_string).collect(),
        mtu: has_frames.then_some(report.mtu),
        features: features.iter_names().map(|(name, _)| name.to_ascii_lowercase()).collect(),
        queue_pairs: connection.queue_pairs,
        connected_seconds: connection.age.as_secs(),
    })
}

pub fn port_row(snapshot: PortSnapshot, bridge: &Bridge) -> PortRow {
    let guest = guest_row(&snapshot, bridge);
    let PortSnapshot { spec, port, report, gateway } = snapshot;
    let lacks_device = report.state == PortState::Waiting && !spec.attachment.kind.has_socket();
    let device_error = port.handle.log().last_warning().filter(|_| lacks_device).map(|warning| warning.text);
    let (state, fault) = describe_state(report.state.clone());
    let workers: BTreeSet<_> =
        report.sources.iter().map(|&(_, worker, _)| worker).chain(spec.settings.worker).collect();
    let drops = report.drops();
    let stat_row = |Stat { name, labels, value }| StatRow { name, labels: labels.into_iter().collect(), value };
    PortRow {
        name: spec.name.clone(),
        socket: spec.attachment.target().to_string_lossy().into_owned(),
        settings: spec.given.0.clone(),
        state: state.to_owned(),
        fault: fault.or(device_error),
        link: spec.policy.link.name().to_owned(),
        network: spec.policy.network.clone(),
        strategy: match &spec.attachment.kind {
            AttachmentKind::VhostUser => spec.attachment.strategy.to_string(),
            kind => kind.name().to_owned(),
        },
        mode: lock(&port.server).as_ref().and_then(|server| server.mode()).map(str::to_owned),
        workers: workers.into_iter().collect(),
        rx_frames: report.ingress.frames,
        rx_bytes: report.ingress.bytes,
        tx_frames: report.egress.frames,
        tx_bytes: report.egress.bytes,
        backlog_frames: report.backlog_frames,
        delayed_frames: report.delayed_frames,
        drops,
        // These three had fields before there was a list.
        direct_frames: by_label(&report.stats, "direct_frames").into_values().sum(),
        swapped: by_label(&report.stats, "swapped"),
        copied: by_label(&report.stats, "copied"),
        stats: report.stats.into_iter().filter(|stat| stat.name != Stat::DROPS).map(stat_row).collect(),
        forwards: gateway.iter().flat_map(Gateway::forwards).map(forward_row).collect(),
        guest,
    }
}

fn forward_row((at, forward): (HostPort, PortForward)) -> ForwardRow {
    ForwardRow {
        protocol: if at.is_udp { "udp" } else { "tcp" }.to_owned(),
        host_address: at.address.ip(),
        host_port: at.address.port(),
        guest: forward.guest.to_string(),
        guest_port: forward.guest_port,
    }
}

pub fn lease_row(gateway: &str, lease: Lease) -> LeaseRow {
    LeaseRow {
        gateway: gateway.to_owned(),
        port: lease.port,
        mac: MacAddr(lease.mac).to_string(),
        addresses: [lease.address.into()].into_iter().chain(lease.addresses6.into_iter().map(Into::into)).collect(),
        name: lease.name,
        expires: lease.expires,
    }
}

/// The stats of one name, by the value of their first label.
fn by_label(stats: &[Stat], name: &str) -> BTreeMap<String, u64> {
    let label = |stat: &Stat| stat.labels.first().map(|(_, value)| value.clone()).unwrap_or_default();
    stats.iter().filter(|stat| stat.name == name).map(|stat| (label(stat), stat.value)).collect()
}

/// A full table has millions of rows, so each is made when it is asked for.
pub fn address_rows(
    mut learned: Vec<LearnedAddress>,
    specs: HashMap<PortId, Arc<PortSpec>>,
) -> impl ExactSizeIterator<Item = AddressRow> {
    learned.retain(|it| specs.contains_key(&it.port));
    learned.sort_unstable_by_key(|it| (it.port, it.vlan, it.mac));
    learned.into_iter().map(move |it| AddressRow {
        mac: it.mac.to_string(),
        network: specs[&it.port].policy.network.clone(),
        vlan: it.vlan,
        port: specs[&it.port].name.clone(),
        age: it.age_seconds,
    })
}

pub fn worker_rows(workers: Vec<WorkerReport>, ports: Vec<PortSnapshot>) -> Vec<WorkerRow> {
    let mut queues: HashMap<_, Vec<_>> = HashMap::new();
    for PortSnapshot { spec, report, .. } in ports {
        for (number, worker, source) in report.sources {
            // Queues come in pairs: receive, then transmit.
            let sink = report.sinks.iter().find(|(sink, _)| sink / 2 == number / 2).map(|&(_, sink)| sink);
            queues.entry(worker).or_default().push(queue_row(&spec.name, number / 2, source, sink.unwrap_or_default()));
        }
    }
    let rows = workers.into_iter().map(|it| WorkerRow {
        worker: it.id,
        cpu: it.cpu,
        busy_seconds: it.busy.as_secs_f64(),
        polling_seconds: it.polling.as_secs_f64(),
        asleep_seconds: it.asleep.as_secs_f64(),
        queues: queues.remove(&it.id).unwrap_or_default(),
    });
    rows.collect()
}

fn queue_row(port: &str, pair: u16, source: QueueReport, sink: QueueReport) -> QueueRow {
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
