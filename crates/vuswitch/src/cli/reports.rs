//! The commands that ask one question and print the answer.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;
use serde_json::value::RawValue;

use super::output::{OutputFormat, print};
use super::tables;
use crate::api::Finding;
use crate::control::{self, Request, SwitchStatus};
use crate::keys::quoted;
use crate::text::printable;

/// Of networks, and of problems, so that `status` fits a screen.
const MOST_LINES: usize = 8;
const NOT_UNDERSTOOD: &str = "the switch's answer is not understood; try --json";

#[derive(Args)]
pub struct PortSelection {
    /// Only these ports
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    #[command(flatten)]
    format: OutputFormat,
}

pub fn list<Row: DeserializeOwned>(
    control: Option<&Path>,
    request: &Request,
    format: &OutputFormat,
    table: fn(&[Row]) -> String,
) -> Result<()> {
    if format.json {
        let (rows, _): (Vec<Box<RawValue>>, _) = control::open(control, request)?;
        // A full table has millions of rows, so only one at a time becomes a tree of values.
        let rows = rows.into_iter().map(|row| serde_json::from_str::<Value>(row.get()).unwrap_or_default());
        let mut text = Vec::new();
        serde_json::Serializer::pretty(&mut text).collect_seq(rows)?;
        return print(&printable(&String::from_utf8(text)?));
    }
    let (rows, _): (Vec<Row>, _) = control::open(control, request)?;
    print(&printable(&table(&rows)))
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    print(&printable(&serde_json::to_string_pretty(value)?))
}

/// The rows of those ports, in that order, with all the fields that the switch sends.
pub fn named_ports(control: Option<&Path>, names: &[String]) -> Result<Vec<Value>> {
    let (ports, _): (Vec<Value>, _) = control::open(control, &Request::Ports)?;
    let by_name: HashMap<_, _> = ports.iter().map(|port| (port["name"].as_str(), port)).collect();
    let row = |name: &String| {
        let row = by_name.get(&Some(name)).map(|&row| row.clone());
        row.with_context(|| format!("there is no port {}; `vuswitch ports` lists them", quoted(name)))
    };
    let mut seen = HashSet::new();
    names.iter().filter(|&name| seen.insert(name)).map(row).collect()
}

pub fn ports(control: Option<&Path>, PortSelection { names, format }: &PortSelection) -> Result<()> {
    if names.is_empty() {
        return list(control, &Request::Ports, format, tables::ports);
    }
    let rows = Value::from(named_ports(control, names)?);
    match format.json {
        true => print_json(&rows),
        false => print(&printable(&tables::ports(&Vec::deserialize(rows).context(NOT_UNDERSTOOD)?))),
    }
}

fn finding_line(finding: &Finding) -> String {
    format!("port {}: {}", finding.port, finding.message)
}

pub fn doctor(control: Option<&Path>, PortSelection { names, format }: &PortSelection) -> Result<()> {
    let (mut rows, _): (Vec<Value>, _) = control::open(control, &Request::Doctor)?;
    if !names.is_empty() {
        // A port that could not start has a finding, and no row.
        let with_findings: HashSet<_> = rows.iter().map(|row| row["port"].as_str()).collect();
        named_ports(control, &Vec::from_iter(names.iter().filter(|it| !with_findings.contains(&Some(it))).cloned()))?;
        let names: HashSet<_> = names.iter().map(|name| Some(name.as_str())).collect();
        rows.retain(|row| names.contains(&row["port"].as_str()));
    }
    let findings = rows.iter().map(Finding::deserialize).collect::<Result<Vec<_>, _>>().context(NOT_UNDERSTOOD)?;
    let problems = findings.iter().filter(|finding| !finding.is_vm_off() || !names.is_empty()).count();
    let verdict = if findings.is_empty() { "Nothing is wrong." } else { "Nothing else is wrong." };
    let lines = findings.iter().map(finding_line).chain((problems == 0).then(|| verdict.to_owned()));
    if format.json { print_json(&rows) } else { print(&printable(&Vec::from_iter(lines).join("\n"))) }?;
    ensure!(problems == 0, "problems found: {problems}");
    Ok(())
}

pub fn status(control: Option<&Path>, format: &OutputFormat) -> Result<()> {
    let answer = control::ask(control, &Request::Status)?;
    if format.json {
        return print_json(&answer);
    }
    let SwitchStatus { version, pid, uptime_seconds, workers, networks, waiting_for_vm, problems } =
        SwitchStatus::deserialize(answer).context(NOT_UNDERSTOOD)?;
    let uptime = humantime::format_duration(Duration::from_secs(uptime_seconds));
    let (all, up) = networks.iter().fold((0, 0), |(all, up), it| (all + it.ports, up + it.ports_up));
    let more = |count: usize, command| {
        (count > MOST_LINES).then(|| format!("and {} more; see `vuswitch {command}`", count - MOST_LINES))
    };
    let mut lines = vec![
        format!("version   {version} (process {pid})"),
        format!("uptime    {uptime}"),
        format!("workers   {workers}"),
        format!("ports     {all}, with {up} up and {waiting_for_vm} waiting for a VM\n"),
    ];
    if all > 0 {
        lines.push(tables::networks(&networks[..networks.len().min(MOST_LINES)]));
        lines.extend(more(networks.len(), "ports").into_iter().chain([String::new()]));
    }
    lines.push(if problems.is_empty() { "Nothing is wrong.".to_owned() } else { "Problems:".to_owned() });
    lines.extend(problems.iter().take(MOST_LINES).map(finding_line).chain(more(problems.len(), "doctor")));
    print(&printable(&lines.join("\n")))
}
