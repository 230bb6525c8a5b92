//! The switch's answers, as tables for people.

use std::collections::BTreeMap;

use comfy_table::{Table, presets};

use super::output::stat_title;
use crate::api::{AddressRow, LeaseRow, PortRow, WorkerRow};
use crate::control::NetworkSummary;

fn table<const N: usize>(titles: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(titles).add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

fn list(items: impl Iterator<Item = String>) -> String {
    Some(items.collect::<Vec<_>>().join(", ")).filter(|list| !list.is_empty()).unwrap_or_else(|| "-".to_owned())
}

fn counts(frames: &BTreeMap<String, u64>) -> String {
    list(frames.iter().map(|(name, frames)| format!("{frames} {name}")))
}

/// A table below the first, if it has any rows.
fn further_table<const N: usize>(titles: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let mut rows = rows.peekable();
    if rows.peek().is_some() { format!("\n\n{}", table(titles, rows)) } else { String::new() }
}

fn swaps(ports: &[PortRow]) -> String {
    let remapped = ports.iter().filter(|port| !port.swapped.is_empty() || !port.copied.is_empty());
    let rows = remapped.map(|port| [port.name.clone(), counts(&port.swapped), counts(&port.copied)]);
    further_table(["NAME", "SWAPPED", "COPIED"], rows)
}

/// Every stat that the table of swaps lacks.
fn stats(ports: &[PortRow]) -> String {
    let rows = ports.iter().flat_map(|port| {
        let others = port.stats.iter().filter(|stat| !["swapped", "copied"].contains(&stat.name.as_str()));
        others.map(|stat| [port.name.clone(), stat_title(stat), stat.value.to_string()])
    });
    further_table(["NAME", "STAT", "COUNT"], rows)
}

pub fn ports(ports: &[PortRow]) -> String {
    let row = |port: &PortRow| {
        [
            port.name.clone(),
            port.state.clone(),
            port.link.clone(),
            list(port.network.iter().cloned()),
            match (&port.mode, port.direct_frames) {
                (Some(mode), _) => format!("{} ({mode})", port.strategy),
                (None, 1..) => format!("{} (direct)", port.strategy),
                (None, 0) => port.strategy.clone(),
            },
            list(port.workers.iter().map(ToString::to_string)),
            port.rx_frames.to_string(),
            port.tx_frames.to_string(),
            counts(&port.drops),
        ]
    };
    let titles = ["NAME", "STATE", "LINK", "NETWORK", "STRATEGY", "WORKERS", "RX FRAMES", "TX FRAMES", "DROPS"];
    let faults =
        ports.iter().filter_map(|port| Some(format!("\nport {}: stopped: {}", port.name, port.fault.as_ref()?)));
    table(titles, ports.iter().map(row)) + &swaps(ports) + &stats(ports) + &faults.collect::<String>()
}

pub fn networks(networks: &[NetworkSummary]) -> String {
    let row = |it: &NetworkSummary| {
        let name = it.name.clone().unwrap_or("(default)".to_owned());
        let gateways = list(it.gateways.iter().cloned());
        [name, it.ports.to_string(), it.ports_up.to_string(), gateways, it.dropped_frames.to_string()]
    };
    table(["NETWORK", "PORTS", "UP", "GATEWAY", "DROPS"], networks.iter().map(row))
}

pub fn addresses(addresses: &[AddressRow]) -> String {
    let row = |it: &AddressRow| {
        [
            it.mac.clone(),
            list(it.network.iter().cloned()),
            it.vlan.to_string(),
            it.port.clone(),
            format!("{} s", it.age),
        ]
    };
    // There may be millions of rows, and a `Table` takes over a kilobyte for each.
    let rows =
        || [["MAC", "NETWORK", "VLAN", "PORT", "AGE"].map(str::to_owned)].into_iter().chain(addresses.iter().map(row));
    let mut widths = [0; 4];
    for cells in rows() {
        widths = std::array::from_fn(|column| widths[column].max(cells[column].chars().count()));
    }
    let line = |cells: [String; 5]| {
        let padded = cells.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        padded.collect::<String>() + &cells[4]
    };
    rows().map(line).collect::<Vec<_>>().join("\n")
}

pub fn leases(leases: &[LeaseRow]) -> String {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let row = |it: &LeaseRow| {
        let minutes = it.expires.saturating_sub(now) / 60;
        let addresses = list(it.addresses.iter().map(ToString::to_string));
        let expiry = format!("in {} h {} min", minutes / 60, minutes % 60);
        [it.port.clone(), it.mac.clone(), addresses, list(it.name.iter().cloned()), expiry, it.gateway.clone()]
    };
    table(["PORT", "MAC", "ADDRESSES", "NAME", "EXPIRES", "GATEWAY"], leases.iter().map(row))
}

pub fn workers(workers: &[WorkerRow]) -> String {
    let worker_row = |it: &WorkerRow| {
        let [busy, polling, asleep] =
            [it.busy_seconds, it.polling_seconds, it.asleep_seconds].map(|seconds| format!("{seconds:.3} s"));
        [it.worker.to_string(), it.cpu.to_string(), it.queues.len().to_string(), busy, polling, asleep]
    };
    let queue_rows = workers.iter().flat_map(|worker| {
        worker.queues.iter().map(|it| {
            let [worker, queue] = [worker.worker, it.queue].map(|number| number.to_string());
            let [frames, bytes, kicks, interrupts, cut_short, full] =
                [it.frames, it.bytes, it.kicks, it.interrupts, it.turns_cut_short, it.times_full]
                    .map(|n| n.to_string());
            let batch = format!("{:.1}", it.batch_size);
            [worker, it.port.clone(), queue, it.mode.clone(), frames, bytes, batch, kicks, interrupts, cut_short, full]
        })
    });
    let queue_titles = [
        "WORKER",
        "PORT",
        "QUEUE",
        "MODE",
        "FRAMES",
        "BYTES",
        "BATCH",
        "KICKS",
        "INTERRUPTS",
        "CUT SHORT",
        "RING FULL",
    ];
    let worker_table =
        table(["WORKER", "CPU", "QUEUES", "BUSY", "POLLING EMPTY", "ASLEEP"], workers.iter().map(worker_row));
    format!("{worker_table}\n\n{}", table(queue_titles, queue_rows))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn stats_and_drops_show_whatever_their_names() {
        let port = json!({
            "name": "a", "socket": "/a", "settings": {}, "state": "up", "strategy": "copy", "workers": [],
            "rx_frames": 0, "rx_bytes": 0, "tx_frames": 0, "tx_bytes": 0, "direct_frames": 0, "backlog_frames": 0,
            "drops": { "unlucky": 3 }, "swapped": {}, "copied": {},
            "stats": [{ "name": "mirrored", "labels": { "to": "b" }, "value": 7 }],
        });
        let words =
            super::ports(&[serde_json::from_value(port).unwrap()]).split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(words.ends_with("3 unlucky NAME STAT COUNT a mirrored to=b 7"), "{words}");
    }
}
