//! `vuswitch port show`: ports' details, or what a VMM needs to use them.

mod device;
mod qemu;
mod vmm;

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use serde::Deserialize;
use serde_json::{Value, json};
use vuswitch_keys::{PortKind, values};

use super::output::{OutputFormat, print, stat_title};
use super::reports::{named_ports, print_json};
use crate::api::{GuestRow, StatRow};
use crate::keys::quoted;
use crate::text::{is_printable, printable};
pub use device::GuestDevice;
use qemu::{Accel, DEFAULT_MEMORY, NO_MIGRATION, Qemu, QemuVersion};

pub const EXAMPLES: &str = "\
Examples:
  vuswitch port show a
  vuswitch port show a --for libvirt
  vuswitch port show a b --for qemu --memory 4G
  vuswitch port show a --for qemu --accel tcg --qemu-version 7.2
  eval \"qemu-system-x86_64 -accel kvm -drive file=a.qcow2,if=virtio $(vuswitch port show a --for qemu)\"";

#[derive(Args)]
pub struct ShowFlags {
    /// The port, or all the ports of one guest
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,
    /// Print only what to paste into this program's command line or XML
    #[arg(long = "for", value_enum, value_name = "VMM", ignore_case = true, conflicts_with = "json")]
    vmm: Option<Vmm>,
    /// The size of the guest's memory, such as 4G; a bare number is in MiB [default: 1G]
    #[arg(long, value_name = "SIZE", requires = "vmm", value_parser = memory_size)]
    memory: Option<String>,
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

/// As VMMs take it. A bare number is in MiB, as in QEMU.
fn memory_size(text: &str) -> Result<String> {
    let mebibytes = text.parse().or_else(|_| values::size(text).map(|bytes| bytes >> 20))?;
    ensure!(mebibytes > 0, "use at least 1M");
    Ok(if mebibytes % 1024 == 0 { format!("{}G", mebibytes / 1024) } else { format!("{mebibytes}M") })
}

pub fn run(control: Option<&Path>, show: &ShowFlags) -> Result<()> {
    let ports = named_ports(control, &show.names)?;
    let Some(vmm) = show.vmm else {
        return match (&ports[..], show.format.json) {
            (_, false) => print(&Vec::from_iter(ports.iter().map(details)).join("\n\n")),
            ([port], true) if show.names.len() == 1 => print_json(port),
            (_, true) => print_json(&ports),
        };
    };
    ensure!(
        !matches!(vmm, Vmm::Libvirt) || show.memory.is_none(),
        "a domain's <memory> sets its size; leave out --memory"
    );
    let qemu = Qemu::new(show.qemu_version, show.accel);
    // Each is first tried alone, so that an error names its port.
    let device = |port: &Value| {
        let checked = GuestDevice::of_port(port)
            .map(|device| [device])
            .and_then(|alone| configuration(&alone, vmm, show, &qemu).map(|_| alone));
        checked.with_context(|| format!("port {}", quoted(port["name"].as_str().unwrap_or_default())))
    };
    let devices = ports.iter().map(device).collect::<Result<Vec<_>>>()?;
    let (text, notes) = configuration(devices.as_flattened(), vmm, show, &qemu)?;
    for note in notes {
        writeln!(io::stderr(), "note: {note}")?;
    }
    print(&text)
}

/// What to paste, and what that leaves to the user.
fn configuration(
    devices: &[GuestDevice],
    vmm: Vmm,
    show: &ShowFlags,
    qemu: &Qemu,
) -> Result<(String, BTreeSet<String>)> {
    let memory = show.memory.as_deref();
    let notes = || devices.iter().filter_map(|device| qemu.note(device)).collect();
    Ok(match vmm {
        Vmm::Qemu => (qemu.flags(devices, memory)?.join(" \\\n"), notes()),
        Vmm::Libvirt => (vmm::libvirt(devices, qemu)?, notes()),
        Vmm::CloudHypervisor => {
            (vmm::cloud_hypervisor(devices, memory.unwrap_or(DEFAULT_MEMORY))?.join(" \\\n"), BTreeSet::new())
        }
        Vmm::Uml => {
            let words = memory.map(|size| Ok(format!("mem={size}"))).into_iter().chain(devices.iter().map(vmm::uml));
            (words.collect::<Result<Vec<_>>>()?.join(" "), devices.iter().enumerate().map(vmm::uml_note).collect())
        }
    })
}

/// Lines of shell words for the installed QEMU, under KVM.
pub fn qemu(nic: GuestDevice) -> Result<Vec<String>> {
    Qemu::new(None, Some(Accel::Kvm)).flags(&[nic], None)
}

/// Every field that has a value, so that a newer switch's fields show too.
fn details(port: &Value) -> String {
    const FIRST: [&str; 11] =
        ["name", "socket", "state", "fault", "strategy", "settings", "connected", "mac", "mtu", "features", "queues"];
    let mut fields = port.as_object().cloned().unwrap_or_default();
    if let Some(Ok(guest)) = fields.remove("guest").map(GuestRow::deserialize) {
        let connected = humantime::format_duration(Duration::from_secs(guest.connected_seconds));
        let of_guest = [
            ("connected", json!(format!("for {connected}"))),
            ("mac", json!(guest.addresses)),
            ("mtu", json!(guest.mtu)),
            ("features", json!(guest.features)),
            ("queues", json!(guest.queue_pairs)),
        ];
        fields.extend(of_guest.map(|(key, value)| (key.to_owned(), value)));
    }
    if port["strategy"] == PortKind::VSOCK.name {
        fields.insert("note".to_owned(), NO_MIGRATION.into());
    }
    let mut fields = Vec::from_iter(&fields);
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
