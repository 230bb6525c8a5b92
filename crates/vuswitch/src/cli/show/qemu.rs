//! QEMU's flags, which depend on its version and on whether it has KVM.

use std::process::Command;
use std::str::FromStr;

use anyhow::{Context, Result};
use clap::ValueEnum;
use rustix::fs::{Access, access};

use super::device::{DeviceProtocol, GuestDevice};
use crate::text::shell_word;

/// In Mbit/s. It limits nothing, but a guest's bonding driver needs one.
const LINK_SPEED: i32 = 10_000;

pub const DEFAULT_MEMORY: &str = "1G";
pub const NO_MIGRATION: &str = "QEMU will not migrate a guest that has a vsock device";

const STREAM_RECONNECT: QemuVersion = QemuVersion(8, 0);
const RECONNECT_MS: QemuVersion = QemuVersion(9, 2);
/// Without KVM, 7.2 crashes when a vhost-user NIC uses MSI-X. This is the first version that is known not to.
const EMULATED_MSIX: QemuVersion = QemuVersion(10, 0);

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct QemuVersion(u32, u32);

impl FromStr for QemuVersion {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut numbers = text.split('.').map(|number| number.parse().ok());
        let numbers = numbers.next().flatten().zip(numbers.next().unwrap_or(Some(0)));
        numbers.map(|(major, minor)| Self(major, minor)).context("write a version such as 7.2 or 10.0")
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Accel {
    Kvm,
    Tcg,
}

/// The value of a property of `virtio-net-pci`. libvirt has to be told its type.
pub enum DeviceProperty {
    Signed(i32),
    Unsigned(u16),
    Text(&'static str),
    Off,
}

/// The QEMU that will run the guest.
pub struct Qemu {
    version: QemuVersion,
    accel: Accel,
    is_accel_given: bool,
}

impl Qemu {
    /// Whatever is not given is as on this host. A QEMU that is not installed is taken to be recent.
    pub fn new(version: Option<QemuVersion>, accel: Option<Accel>) -> Self {
        Self {
            version: version.or_else(installed_version).unwrap_or(EMULATED_MSIX),
            accel: accel.unwrap_or_else(|| if has_kvm() { Accel::Kvm } else { Accel::Tcg }),
            is_accel_given: accel.is_some(),
        }
    }

    /// Lines of shell words.
    pub fn flags(&self, devices: &[GuestDevice], memory: Option<&str>) -> Result<Vec<String>> {
        let is_shared =
            devices.iter().any(|it| matches!(it.protocol, DeviceProtocol::VhostUser | DeviceProtocol::Vsock));
        let size = memory.unwrap_or(DEFAULT_MEMORY);
        let mut lines = Vec::from_iter(match is_shared {
            true => Some(format!(
                "-m {size} -object memory-backend-memfd,id=ram,size={size},share=on -machine memory-backend=ram"
            )),
            false => memory.map(|size| format!("-m {size}")),
        });
        for device in devices {
            lines.extend(self.device_flags(device)?);
        }
        Ok(lines)
    }

    fn device_flags(&self, nic: &GuestDevice) -> Result<Vec<String>> {
        let GuestDevice { id, mac, .. } = nic;
        let path = nic.socket.replace(',', ",,");
        let chardev = |role: &str| {
            anyhow::Ok(format!("-chardev {}", shell_word(&format!("socket,id={id}-socket,path={path},{role}"))?))
        };
        let mut lines = match nic.protocol {
            DeviceProtocol::VhostUser => {
                let role = if nic.vmm_listens { "server=on,wait=off" } else { self.reconnect() };
                vec![chardev(role)?, format!("-netdev vhost-user,id={id},chardev={id}-socket")]
            }
            // Neither device waits for its socket, so the socket must be connected at once, which `reconnect` is not.
            DeviceProtocol::Vsock => {
                let vectors = if self.has_msix() { "" } else { ",vectors=0" };
                let role = if nic.vmm_listens { "server=on" } else { "server=off" };
                return Ok(vec![chardev(role)?, format!("-device vhost-user-vsock-pci,chardev={id}-socket{vectors}")]);
            }
            DeviceProtocol::Ivshmem => {
                return Ok(vec![chardev("server=off")?, format!("-device ivshmem-doorbell,chardev={id}-socket")]);
            }
            DeviceProtocol::Stream => {
                let role = match nic.vmm_listens {
                    true => "server=on".to_owned(),
                    false if self.version < STREAM_RECONNECT => "server=off".to_owned(),
                    false => format!("server=off,{}", self.reconnect()),
                };
                vec![format!(
                    "-netdev {}",
                    shell_word(&format!("stream,id={id},addr.type=unix,addr.path={path},{role}"))?
                )]
            }
        };
        let properties = self.properties(nic).into_iter().map(|(name, value)| match value {
            DeviceProperty::Signed(number) => format!(",{name}={number}"),
            DeviceProperty::Unsigned(number) => format!(",{name}={number}"),
            DeviceProperty::Text(text) => format!(",{name}={text}"),
            DeviceProperty::Off => format!(",{name}=off"),
        });
        lines.push(format!("-device virtio-net-pci,netdev={id},mac={mac}{}", properties.collect::<String>()));
        Ok(lines)
    }

    /// What the flags cannot do for this NIC, or had to guess.
    pub fn note(&self, nic: &GuestDevice) -> Option<String> {
        let QemuVersion(major, minor) = self.version;
        match nic.protocol {
            DeviceProtocol::Stream if !nic.vmm_listens && self.version < STREAM_RECONNECT => Some(format!(
                "QEMU {major}.{minor} cannot reconnect to a stream port after the switch restarts; \
                 give the port socket=connect, and the switch will reconnect instead"
            )),
            DeviceProtocol::VhostUser if !self.has_msix() && !self.is_accel_given => Some(format!(
                "you have no KVM here, so MSI-X is off, as QEMU {major}.{minor} then needs; \
                 if the guest will have KVM, add --accel kvm"
            )),
            DeviceProtocol::Vsock if nic.vmm_listens => Some(NO_MIGRATION.to_owned()),
            DeviceProtocol::Vsock => Some(format!(
                "{NO_MIGRATION}. Nor can it reconnect the device after the switch restarts; give the port \
                 socket=connect, and the switch will reconnect instead"
            )),
            _ => None,
        }
    }

    pub fn properties(&self, nic: &GuestDevice) -> Vec<(&'static str, DeviceProperty)> {
        let mut properties =
            vec![("speed", DeviceProperty::Signed(LINK_SPEED)), ("duplex", DeviceProperty::Text("full"))];
        properties.extend(nic.mtu.map(|mtu| ("host_mtu", DeviceProperty::Unsigned(mtu))));
        if nic.protocol == DeviceProtocol::VhostUser {
            // QEMU would let the guest turn receive offloads off, as XDP needs, and never tell the switch.
            properties.push(("ctrl_guest_offloads", DeviceProperty::Off));
            if !self.has_msix() {
                properties.push(("vectors", DeviceProperty::Unsigned(0)));
            }
        }
        properties
    }

    fn has_msix(&self) -> bool {
        self.accel == Accel::Kvm || self.version >= EMULATED_MSIX
    }

    fn reconnect(&self) -> &'static str {
        if self.version < RECONNECT_MS { "reconnect=1" } else { "reconnect-ms=1000" }
    }
}

fn installed_version() -> Option<QemuVersion> {
    let programs = [&format!("qemu-system-{}", std::env::consts::ARCH), "qemu-kvm", "/usr/libexec/qemu-kvm"];
    programs.into_iter().find_map(|program| {
        let text = String::from_utf8(Command::new(program).arg("--version").output().ok()?.stdout).ok()?;
        text.split_once("version ")?.1.split(|c: char| !c.is_ascii_digit() && c != '.').next()?.parse().ok()
    })
}

/// In doubt it says no, since the flags for emulation also work under KVM.
fn has_kvm() -> bool {
    // Some virtual x86 hosts have the device, but no hardware behind it that an ordinary guest can run on.
    let has_hardware = !cfg!(target_arch = "x86_64")
        || std::fs::read_to_string("/proc/cpuinfo")
            .is_ok_and(|cpus| cpus.split_whitespace().any(|flag| flag == "vmx" || flag == "svm"));
    has_hardware && access("/dev/kvm", Access::READ_OK | Access::WRITE_OK).is_ok()
}
