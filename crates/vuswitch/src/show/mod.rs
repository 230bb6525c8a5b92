//! `vuswitch port show`: one port's details, or what a VMM needs to use it.

mod nic;
mod vmm;

use std::path::Path;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use serde_json::Value;

use crate::cli::Format;
use crate::commands::print;
use crate::control::{self, Request};
use crate::spec::quoted;
pub use nic::Nic;
pub use vmm::qemu;

pub const EXAMPLES: &str = "\
Examples:
  vuswitch port show a
  vuswitch port show a --for libvirt
  eval \"qemu-system-x86_64 -accel kvm -drive file=a.qcow2,if=virtio $(vuswitch port show a --for qemu)\"";

#[derive(Args)]
pub struct Show {
    /// The port
    name: String,
    /// Print only what to paste into this program's command line or XML
    #[arg(long = "for", value_enum, value_name = "VMM", ignore_case = true, conflicts_with = "json")]
    vmm: Option<Vmm>,
    #[command(flatten)]
    format: Format,
}

#[derive(Clone, Copy, ValueEnum)]
enum Vmm {
    Qemu,
    Libvirt,
    CloudHypervisor,
}

pub fn run(control: Option<&Path>, Show { name, vmm, format }: &Show) -> Result<()> {
    let ports = control::ask(control, &Request::Ports)?;
    let port = ports.as_array().into_iter().flatten().find(|port| port["name"] == **name);
    let port = port.with_context(|| format!("there is no port {}; `vuswitch ports` lists them", quoted(name)))?;
    let nic = || Nic::of_port(port).with_context(|| format!("port {name}"));
    print(&match vmm {
        Some(Vmm::Qemu) => qemu(&nic()?)?.join(" \\\n"),
        Some(Vmm::Libvirt) => vmm::libvirt(&nic()?)?,
        Some(Vmm::CloudHypervisor) => vmm::cloud_hypervisor(&nic()?)?.join(" \\\n"),
        None if format.json => serde_json::to_string_pretty(port)?,
        None => details(port),
    })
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
        Value::String(text) if text.contains(char::is_control) => quoted(text),
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(plain).collect::<Vec<_>>().join(", "),
        Value::Object(fields) => {
            fields.iter().map(|(key, value)| format!("{key}={}", plain(value))).collect::<Vec<_>>().join(", ")
        }
        Value::Bool(_) | Value::Number(_) => value.to_string(),
    }
}
