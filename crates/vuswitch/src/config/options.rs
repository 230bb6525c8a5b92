//! The options of a whole switch, which are both flags and keys of the config file.

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;

use crate::keys::{StrategyName, no_such_key, parse_variant};
use crate::logging::LogFormat;

const KEYS: [&str; 6] = ["strategy", "workers", "addresses-per-port", "metrics", "log-format", "port"];

/// `None`: not given.
#[derive(Args, Clone, Debug, Default, PartialEq, Eq)]
#[group(skip)]
pub struct Options {
    /// How frames reach the guests of ports that name no strategy [default: copy]
    #[arg(long, value_enum)]
    pub strategy: Option<StrategyName>,
    /// How many threads move frames [default: 1]
    #[arg(long, value_name = "N|auto", value_parser = workers)]
    pub workers: Option<Workers>,
    /// How many addresses the switch learns for one port [default: 8192]
    #[arg(long, value_name = "N", value_parser = addresses_per_port)]
    pub addresses_per_port: Option<usize>,
    /// Serve Prometheus metrics here, such as 127.0.0.1:9464
    #[arg(long, value_name = "ADDRESS", value_parser = metrics)]
    pub metrics: Option<String>,
    /// The form of the log on standard error [default: plain]
    #[arg(long, value_enum)]
    pub log_format: Option<LogFormat>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Workers {
    Fixed(u8),
    Auto,
}

impl Options {
    pub(super) fn set(&mut self, key: &str, value: &str) -> Result<()> {
        match key {
            "strategy" => self.strategy = Some(parse_variant(value)?),
            "workers" => self.workers = Some(workers(value)?),
            "addresses-per-port" => self.addresses_per_port = Some(addresses_per_port(value)?),
            "metrics" => self.metrics = Some(metrics(value)?),
            "log-format" => self.log_format = Some(parse_variant(value)?),
            _ => bail!(no_such_key(key, KEYS.into_iter())),
        }
        Ok(())
    }

    pub(super) fn has_key(key: &str) -> bool {
        KEYS.contains(&key)
    }

    /// These options, and `others` where these are not given.
    pub fn or(self, others: Self) -> Self {
        Self {
            strategy: self.strategy.or(others.strategy),
            workers: self.workers.or(others.workers),
            addresses_per_port: self.addresses_per_port.or(others.addresses_per_port),
            metrics: self.metrics.or(others.metrics),
            log_format: self.log_format.or(others.log_format),
        }
    }

    /// How many workers a switch starts with.
    pub fn first_workers(&self) -> u16 {
        if let Some(Workers::Fixed(count)) = self.workers { count.into() } else { 1 }
    }
}

fn workers(text: &str) -> Result<Workers> {
    match text.parse() {
        Ok(count @ 1..) => Ok(Workers::Fixed(count)),
        _ if text.eq_ignore_ascii_case("auto") => Ok(Workers::Auto),
        _ => Err(anyhow!("use a number from 1 to 255, or auto")),
    }
}

fn addresses_per_port(text: &str) -> Result<usize> {
    text.parse().ok().filter(|count| (1..=1 << 20).contains(count)).context("use a number from 1 to 1048576")
}

/// A port alone stays on loopback: the metrics name every guest.
fn metrics(text: &str) -> Result<String> {
    let (host, port) = text.rsplit_once(':').unwrap_or(("", text));
    ensure!(port.parse::<u16>().is_ok(), "use an address and a port, such as 127.0.0.1:9464");
    Ok(format!("{}:{port}", if host.is_empty() { "127.0.0.1" } else { host }))
}
