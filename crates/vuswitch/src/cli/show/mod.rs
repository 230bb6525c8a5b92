//! `vuswitch port show`: one port's details, or what a VMM needs to use it.

mod nic;
mod qemu;
mod vmm;

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use serde::Deserialize;
use serde_json::Value;

use super::output::{OutputFormat, print, stat_title};
use crate::api::StatRow;
use crate::control::{self, Request};
use crate::keys::quoted;
use crate::text::{is_printable, printable};
pub use nic::NicConfig;
use qemu::{Accel, Qemu, QemuVersion};

pub const EXAMPLES: &str = "\
Examples:
  vuswitch port show a
  vuswitch port show a --for libvirt
  vuswitch port show a --for qemu --accel tcg --qemu-version 7.2
  eval \"qemu-system-x86_64 -accel kvm -drive file=a.qcow2,if=virtio $(vuswitch port show a --for qemu)\"";

#[derive(Args)]
pub struct ShowFlags {
    /// The port
    name: String,
    /// Print only what to paste into this program's command line or XML
    #[arg(long = "for", value_enum, value_name = "VMM", ignore_case = true, conflicts_with = "json")]
    vmm: Option<Vmm>,
    /// For QEMU and libvirt: how the guest will run [default: kvm if this host has it]
    #[arg(long, value_enum, ignore_case = true, requires = "vmm")]
    accel: Option<Accel>,
    /// For QEMU and libvirt: the version that will run the guest [default: the installed one]
    #[arg(long, value_name = "X.Y", requires = "vmm")]
    qemu_version: Option<QemuVersion>,
    #[command(flatten)]
    format: OutputFormat,
}

#[derive(Clone, Copy, ValueEnum)]
enum Vmm {
    Qemu,
    Libvirt,
    CloudHypervisor,
    Uml,
}

pub fn run(control: Option<&Path>, show: &ShowFlags) -> Result<()> {
    let name = quoted(&show.name);
    let ports = control::ask(control, &Request::Ports)?;
    let port = ports.as_array().into_iter().flatten().find(|port| port["name"] == *show.name);
    let port = port.with_context(|| format!("there is no port {name}; `vuswitch ports` lists them"))?;
    let Some(vmm) = show.vmm else {
        return print(&if show.format.json { serde_json::to_string_pretty(port)? } else { details(port) });
    };
    let (text, note) = configuration(port, vmm, show).with_context(|| format!("port {name}"))?;
    if let Some(note) = note {
        writeln!(io::stderr(), "note: {note}")?;
    }
    print(&text)
}

/// What to paste, and what that leaves to the user.
fn configuration(port: &Value, vmm: Vmm, show: &ShowFlags) -> Result<(String, Option<String>)> {
    let nic = NicConfig::of_port(port)?;
    let qemu = || Qemu::new(show.qemu_version, show.accel);
    Ok(match vmm {
        Vmm::Qemu => {
            let qemu = qemu();
            (qemu.flags(&nic)?.join(" \\\n"), qemu.note(&nic))
        }
        Vmm::Libvirt => {
            let qemu = qemu();
            (vmm::libvirt(&nic, &qemu)?, qemu.note(&nic))
        }
        Vmm::CloudHypervisor => (vmm::cloud_hypervisor(&nic)?.join(" \\\n"), None),
        Vmm::Uml => (vmm::uml(&nic)?, Some(vmm::uml_note(&nic))),
    })
}

/// Lines of shell words for the installed QEMU, under KVM.
pub fn qemu(nic: &NicConfig) -> Result<Vec<String>> {
    Qemu::new(None, Some(Accel::Kvm)).flags(nic)
}

/// Every field that has a value, so that a newer switch's fields show too.
fn details(port: &Value) -> String {
    const FIRST: [&str; 6] = ["name", "socket", "state", "fault", "strategy", "settings"];
    let mut fields: Vec<_> = port.as_object().into_iter().flatten().collect();
    fields.sort_by_key(|(key, _)| FIRST.iter().position(|first| first == key).unwrap_or(FIRST.len()));
    let lines = fields.into_iter().map(|(key, value)| (key.replace('_', " "), plain(value)));
    let lines = lines.filter(|(_, value)| !value.is_empty()).map(|(key, value)| format!("{key:15} {value}"));
    lines.collect::<Vec<_>>().join("\n")
}

fn plain(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) if !text.chars().all(is_printable) => format!("{text:?}"),
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(plain).collect::<Vec<_>>().join(", "),
        Value::Object(_) if let Ok(stat) = StatRow::deserialize(value) => {
            format!("{} {}", stat.value, printable(&stat_title(&stat)))
        }
        Value::Object(fields) => {
            fields.iter().map(|(key, value)| format!("{key}={}", plain(value))).collect::<Vec<_>>().join(", ")
        }
        Value::Bool(_) | Value::Number(_) => value.to_string(),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_stat_shows_as_its_count_and_title() {
        let port = serde_json::json!({ "stats": [{ "name": "mirrored", "labels": { "to": "b" }, "value": 7 }] });
        assert_eq!(super::details(&port), "stats           7 mirrored to=b");
    }
}
