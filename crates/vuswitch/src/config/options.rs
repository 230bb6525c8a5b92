//! The flags of `vuswitch run`. Those that are options of the whole switch are also keys of the config file.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum};
use vuswitch_core::Polling;
use vuswitch_keys::values;

use crate::keys::{DefaultKeys, SpecContext, StrategyName};
use crate::logging::LogFormat;

const LONGEST_POLL: Duration = Duration::from_secs(60);

#[derive(Args, Clone)]
pub struct RunFlags {
    /// A socket's path, tap:NAME, xdp:INTERFACE, stream:PATH, netns:PATH, vxlan:ADDRESS, vsock:PATH, shared:PATH or nat, then any keys as ",key=value"; once for each port
    #[arg(long = "port", value_name = "SPEC")]
    pub ports: Vec<String>,
    /// A TOML file of ports and options, read again on SIGHUP; flags win over its options
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Keep ports that are changed at run time in this file, across restarts
    #[arg(long, value_name = "FILE")]
    pub state: Option<PathBuf>,
    #[command(flatten)]
    pub options: Options,
}

/// `None`: not given.
#[derive(Args, Clone, Debug, Default, PartialEq, Eq)]
#[group(skip)]
pub struct Options {
    /// How frames reach the guests of ports that name no strategy [default: copy]
    #[arg(long, value_parser = strategy_parser(&[]))]
    pub strategy: Option<StrategyName>,
    /// How many threads move frames [default: 1]
    #[arg(long, value_name = "N|auto", value_parser = workers)]
    pub workers: Option<Workers>,
    /// How long workers poll an empty queue before they sleep, such as 200us [default: auto]
    #[arg(long, value_name = "TIME|always|auto", value_parser = poll)]
    pub poll: Option<Polling>,
    /// How many addresses the switch learns for one port [default: 8192]
    #[arg(long, value_name = "N", value_parser = addresses_per_port)]
    pub addresses_per_port: Option<usize>,
    /// Serve Prometheus metrics here, such as 127.0.0.1:9464
    #[arg(long, value_name = "ADDRESS", value_parser = metrics)]
    pub metrics: Option<String>,
    /// The form of the log on standard error [default: plain]
    #[arg(long, value_enum)]
    pub log_format: Option<LogFormat>,
    /// The strategies that this program added to the command.
    #[arg(skip)]
    pub custom_strategies: Vec<&'static str>,
    /// The config's `[defaults]`.
    #[arg(skip)]
    pub defaults: DefaultKeys,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Workers {
    Fixed(u8),
    Auto,
}

type SetOption = fn(&mut Options, &str) -> Result<()>;

/// The options as keys of the config file.
pub const OPTION_KEYS: [(&str, SetOption); 6] = [
    ("strategy", |it, text| set(&mut it.strategy, StrategyName::parse(text, &it.custom_strategies)?)),
    ("workers", |it, text| set(&mut it.workers, workers(text)?)),
    ("poll", |it, text| set(&mut it.poll, poll(text)?)),
    ("addresses-per-port", |it, text| set(&mut it.addresses_per_port, addresses_per_port(text)?)),
    ("metrics", |it, text| set(&mut it.metrics, metrics(text)?)),
    ("log-format", |it, text| set(&mut it.log_format, parse_log_format(text)?)),
];

fn set<T>(option: &mut Option<T>, value: T) -> Result<()> {
    *option = Some(value);
    Ok(())
}

impl Options {
    /// These options, and `others` where these are not given.
    pub fn or(self, others: Self) -> Self {
        Self {
            strategy: self.strategy.or(others.strategy),
            workers: self.workers.or(others.workers),
            poll: self.poll.or(others.poll),
            addresses_per_port: self.addresses_per_port.or(others.addresses_per_port),
            metrics: self.metrics.or(others.metrics),
            log_format: self.log_format.or(others.log_format),
            custom_strategies: self.custom_strategies,
            defaults: if self.defaults.settings().is_empty() { others.defaults } else { self.defaults },
        }
    }

    /// How a switch with these options reads a port whose relative path starts at `directory`.
    pub fn spec_context(&self, directory: Option<&Path>) -> SpecContext {
        SpecContext {
            directory: directory.map(Path::to_owned),
            default_strategy: self.strategy.unwrap_or_default(),
            custom_strategies: self.custom_strategies.clone(),
            defaults: self.defaults.clone(),
        }
    }

    /// How many workers a switch starts with.
    pub fn first_workers(&self) -> u16 {
        if let Some(Workers::Fixed(count)) = self.workers { count.into() } else { 1 }
    }
}

/// For `--strategy`.
pub fn strategy_parser(custom: &[&'static str]) -> impl TypedValueParser<Value = StrategyName> + use<> {
    let describe = |strategy: StrategyName| {
        PossibleValue::new(strategy.name()).help(match strategy {
            StrategyName::Copy => "One copy, guest to guest",
            StrategyName::Remap => "Swap pages through kvm-helper, and copy where that cannot be done",
            StrategyName::S2h => "A setter beside each guest; the switch maps no guest memory",
            StrategyName::Custom(_) => "This program's own",
        })
    };
    let custom = custom.to_vec();
    let names = PossibleValuesParser::new(StrategyName::all(&custom).map(describe));
    names.try_map(move |name| StrategyName::parse(&name, &custom))
}

pub fn parse_log_format(text: &str) -> Result<LogFormat> {
    let variants: Vec<_> = LogFormat::value_variants().iter().filter_map(ValueEnum::to_possible_value).collect();
    Ok(LogFormat::from_str(text, true).map_err(|_| values::one_of(variants.iter().map(PossibleValue::get_name)))?)
}

fn workers(text: &str) -> Result<Workers> {
    match text.parse() {
        Ok(count @ 1..) => Ok(Workers::Fixed(count)),
        _ if text.eq_ignore_ascii_case("auto") => Ok(Workers::Auto),
        _ => Err(anyhow!("use a number from 1 to 255, or auto")),
    }
}

fn poll(text: &str) -> Result<Polling> {
    match &*text.to_ascii_lowercase() {
        "auto" => Ok(Polling::Adaptive),
        "always" => Ok(Polling::Always),
        _ => values::duration(text, LONGEST_POLL).map(Polling::For).map_err(|_| {
            anyhow!("use a time of up to {LONGEST_POLL:?} with us, ms or s, such as 200us, or always, or auto")
        }),
    }
}

fn addresses_per_port(text: &str) -> Result<usize> {
    Ok(values::number(text, 1..=1 << 20)?)
}

/// A port alone stays on loopback: the metrics name every guest.
fn metrics(text: &str) -> Result<String> {
    let (host, port) = text.rsplit_once(':').unwrap_or(("", text));
    ensure!(port.parse::<u16>().is_ok(), "use an address and a port, such as 127.0.0.1:9464");
    Ok(format!("{}:{port}", if host.is_empty() { "127.0.0.1" } else { host }))
}
