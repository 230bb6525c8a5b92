//! Prometheus metrics, over as much HTTP as a scraper needs.

use std::io;
use std::time::Duration;

use prometheus::{CounterVec, GaugeVec, Opts, Registry, TEXT_FORMAT, TextEncoder};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use vuswitch_core::{DropReason, Tick};

use super::{Daemon, reports};
use crate::keys::LinkState;

const LONGEST_REQUEST: u64 = 16 << 10;
const PATIENCE: Duration = Duration::from_secs(30);

pub async fn converse(mut socket: TcpStream, render: impl Fn() -> prometheus::Result<String>) -> io::Result<()> {
    let exchange = async {
        let mut lines = BufReader::new((&mut socket).take(LONGEST_REQUEST)).lines();
        let first = lines.next_line().await?.unwrap_or_default();
        while lines.next_line().await?.is_some_and(|header| !header.is_empty()) {}
        let (status, body) = match first.split([' ', '?']).take(2).collect::<Vec<_>>()[..] {
            ["GET", "/metrics"] => ("200 OK", render().map_err(io::Error::other)?),
            _ => ("404 Not Found", "The metrics are at GET /metrics.\n".to_owned()),
        };
        let headers = format!(
            "Content-Type: {TEXT_FORMAT}; charset=utf-8\r\nContent-Length: {}\r\nConnection: close",
            body.len()
        );
        socket.write_all(format!("HTTP/1.1 {status}\r\n{headers}\r\n\r\n{body}").as_bytes()).await
    };
    tokio::time::timeout(PATIENCE, exchange).await?
}

pub fn render(daemon: &Daemon) -> prometheus::Result<String> {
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
    let swapped = counter("port_swapped_frames_total", "Frames that remap swapped.", &["port", "path"])?;
    let copied = counter("port_copied_frames_total", "Frames that remap copied.", &["port", "reason"])?;
    for port in reports::ports(&daemon.ports) {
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
            drops(&[name, reason], port.drops.get(reason).map_or(0.0, |&count| count as f64));
        }
        backlog(&[name], port.backlog_frames as f64);
        port.swapped.iter().for_each(|(path, &count)| swapped(&[name, path], count as f64));
        port.copied.iter().for_each(|(reason, &count)| copied(&[name, reason], count as f64));
    }
    let time = counter("worker_seconds_total", "How a worker has spent its time.", &["worker", "activity"])?;
    for worker in daemon.switch.workers() {
        for (activity, spent) in [("busy", worker.busy), ("polling", worker.polling), ("asleep", worker.asleep)] {
            time(&[&worker.id.to_string(), activity], spent.as_secs_f64());
        }
    }
    gauge("learned_addresses", "Addresses in the MAC table.", &[])?(
        &[],
        daemon.bridge.learned(Tick::now()).len() as f64,
    );
    TextEncoder::new().encode_to_string(&registry.gather())
}
