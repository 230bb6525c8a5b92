//! Prometheus metrics, over as much HTTP as a scraper needs.

use std::collections::HashMap;
use std::io;
use std::time::Duration;

use prometheus::{CounterVec, GaugeVec, Opts, Registry, TEXT_FORMAT, TextEncoder};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use vuswitch_core::DropReason;

use super::admission::RequestAdmission;
use super::threads::SharedReport;
use crate::api::{PortRow, StatRow, Switch, WorkerRow};
use crate::keys::LinkState;

const LONGEST_REQUEST: u64 = 16 << 10;
const PATIENCE: Duration = Duration::from_secs(30);

pub async fn converse(mut socket: TcpStream, page: SharedReport, admission: RequestAdmission) -> io::Result<()> {
    let exchange = async {
        let mut lines = BufReader::new((&mut socket).take(LONGEST_REQUEST)).lines();
        let first = lines.next_line().await?.unwrap_or_default();
        while lines.next_line().await?.is_some_and(|header| !header.is_empty()) {}
        let _ticket = admission.begin_request();
        let (status, body) = match first.split([' ', '?']).take(2).collect::<Vec<_>>()[..] {
            ["GET", "/metrics"] => ("200 OK", page.get().await.map_err(io::Error::other)?),
            _ => ("404 Not Found", "The metrics are at GET /metrics.\n".to_owned().into()),
        };
        let headers = format!(
            "Content-Type: {TEXT_FORMAT}; charset=utf-8\r\nContent-Length: {}\r\nConnection: close",
            body.len()
        );
        socket.write_all(format!("HTTP/1.1 {status}\r\n{headers}\r\n\r\n").as_bytes()).await?;
        socket.write_all(body.as_bytes()).await
    };
    tokio::time::timeout(PATIENCE, exchange).await?
}

pub fn render(switch: &Switch) -> String {
    let page = gather(&switch.ports(), &switch.workers(), switch.addresses().len());
    page.unwrap_or_else(|error| format!("The metrics cannot be written: {error}\n"))
}

/// The metric of all stats of that name.
fn stat_family(registry: &Registry, stat: &StatRow) -> prometheus::Result<CounterVec> {
    // These two had their names before there was a list of stats.
    let unit = if ["swapped", "copied"].contains(&&*stat.name) { "_frames" } else { "" };
    let options =
        Opts::new(format!("port_{}{unit}_total", stat.name), format!("A port's count of {}{unit}.", stat.name));
    let labels: Vec<_> = ["port"].into_iter().chain(stat.labels.keys().map(String::as_str)).collect();
    let family = CounterVec::new(options, &labels)?;
    registry.register(Box::new(family.clone()))?;
    Ok(family)
}

fn gather(ports: &[PortRow], workers: &[WorkerRow], addresses: usize) -> prometheus::Result<String> {
    let registry = Registry::new_custom(Some("vuswitch".to_owned()), None)?;
    let counter = |name: &str, help: &str, labels: &[&str]| {
        let family = CounterVec::new(Opts::new(name, help), labels)?;
        registry.register(Box::new(family.clone()))?;
        Ok::<_, prometheus::Error>(move |labels: &[&str], value: f64| family.with_label_values(labels).inc_by(value))
    };
    let gauge = |name: &str, help: &str, labels: &[&str]| {
        let family = GaugeVec::new(Opts::new(name, help), labels)?;
        registry.register(Box::new(family.clone()))?;
        Ok::<_, prometheus::Error>(move |labels: &[&str], value: f64| family.with_label_values(labels).set(value))
    };
    let state = gauge("port_state", "1 for the state that a port is in.", &["port", "strategy", "state"])?;
    let link = gauge("port_link", "1 for the value of a port's link key.", &["port", "network", "link"])?;
    let frames =
        counter("port_frames_total", "Frames taken from a port (rx) or delivered to it (tx).", &["port", "direction"])?;
    let bytes =
        counter("port_bytes_total", "Bytes taken from a port (rx) or delivered to it (tx).", &["port", "direction"])?;
    let drops = counter("port_drops_total", "Frames dropped at a port.", &["port", "reason"])?;
    let backlog = gauge("port_backlog_frames", "Frames that wait for a port's buffers.", &["port"])?;
    let delayed = gauge("port_delayed_frames", "Frames that are held until they are due at a port.", &["port"])?;
    let mut stat_families = HashMap::new();
    for port in ports {
        let name = port.name.as_str();
        for one in ["waiting", "connected", "up", "faulted"] {
            state(&[name, &port.strategy, one], f64::from(port.state == one));
        }
        for one in LinkState::ALL.map(LinkState::name) {
            link(&[name, port.network.as_deref().unwrap_or_default(), one], f64::from(port.link == one));
        }
        for (direction, count, size) in [("rx", port.rx_frames, port.rx_bytes), ("tx", port.tx_frames, port.tx_bytes)] {
            frames(&[name, direction], count as f64);
            bytes(&[name, direction], size as f64);
        }
        for reason in DropReason::ALL.map(DropReason::name) {
            drops(&[name, reason], 0.0);
        }
        for (reason, &count) in &port.drops {
            drops(&[name, reason], count as f64);
        }
        backlog(&[name], port.backlog_frames as f64);
        delayed(&[name], port.delayed_frames as f64);
        for stat in &port.stats {
            let family = stat_families.entry(&stat.name).or_insert_with(|| stat_family(&registry, stat));
            let labels: Vec<_> = [name].into_iter().chain(stat.labels.values().map(String::as_str)).collect();
            // A stat that Prometheus cannot take is left out, so that the rest still get there.
            if let Ok(Ok(counter)) = family.as_ref().map(|family| family.get_metric_with_label_values(&labels)) {
                counter.inc_by(stat.value as f64);
            }
        }
    }
    let time = counter("worker_seconds_total", "How a worker has spent its time.", &["worker", "activity"])?;
    for it in workers {
        let times = [("busy", it.busy_seconds), ("polling", it.polling_seconds), ("asleep", it.asleep_seconds)];
        for (activity, seconds) in times {
            time(&[&it.worker.to_string(), activity], seconds);
        }
    }
    let learned = gauge("learned_addresses", "Addresses in the MAC table.", &[])?;
    learned(&[], addresses as f64);
    TextEncoder::new().encode_to_string(&registry.gather())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stat_and_a_reason_for_drops_appear_without_being_known() {
        let stat = |name: &str, label: &str, value: &str| StatRow {
            name: name.to_owned(),
            labels: [(label.to_owned(), value.to_owned())].into(),
            value: 3,
        };
        let stats =
            vec![stat("leases", "pool", "main"), stat("no name", "a", "b"), stat("swapped", "path", "in_place")];
        let port =
            PortRow { name: "a".to_owned(), stats, drops: [("lost".to_owned(), 2)].into(), ..PortRow::default() };
        let page = gather(&[port], &[], 0).unwrap();
        for line in [
            r#"vuswitch_port_leases_total{pool="main",port="a"} 3"#,
            r#"vuswitch_port_swapped_frames_total{path="in_place",port="a"} 3"#,
            r#"vuswitch_port_drops_total{port="a",reason="lost"} 2"#,
            r#"vuswitch_port_drops_total{port="a",reason="runt"} 0"#,
        ] {
            assert!(page.lines().any(|it| it == line), "{line} in {page}");
        }
    }
}
