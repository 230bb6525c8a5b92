//! A guest's NIC, as QEMU's options.

use std::path::{Path, PathBuf};
use std::process::Command;

/// A virtio NIC. Its number gives it its addresses.
#[derive(Clone)]
pub struct TestNic {
    socket: PathBuf,
    number: u8,
    mac: String,
    pairs: u16,
    properties: String,
    listens: bool,
}

impl TestNic {
    pub fn new(socket: PathBuf, number: u8) -> Self {
        let mac = format!("52:54:00:00:00:{number:02x}");
        Self { socket, number, mac, pairs: 1, properties: String::new(), listens: false }
    }

    /// Sets properties of QEMU's `virtio-net-pci`, such as `packed=on,mrg_rxbuf=off`.
    pub fn with(self, properties: &str) -> Self {
        Self { properties: properties.to_owned(), ..self }
    }

    pub fn with_mac(self, mac: &str) -> Self {
        Self { mac: mac.to_owned(), ..self }
    }

    pub fn pairs(self, pairs: u16) -> Self {
        Self { pairs, ..self }
    }

    /// QEMU makes the socket, for a port with `socket=connect`.
    pub fn listening(self) -> Self {
        Self { listens: true, ..self }
    }

    pub(crate) fn socket(&self) -> &Path {
        &self.socket
    }

    pub fn mac(&self) -> String {
        self.mac.clone()
    }

    pub fn ipv4(&self) -> String {
        format!("192.0.2.{}", self.number)
    }

    pub fn ipv6(&self) -> String {
        format!("2001:db8::{}", self.number)
    }

    pub(super) fn add_to(&self, qemu: &mut Command, id: usize, is_qemu_10: bool) {
        let Self { socket, pairs, properties, .. } = self;
        // Without KVM, QEMU 7.2 crashes when a vhost-user NIC uses MSI-X.
        let (reconnect, vectors) = if is_qemu_10 { ("reconnect-ms=200", "") } else { ("reconnect=1", ",vectors=0") };
        let role = if self.listens { "server=on,wait=off" } else { reconnect };
        let multiqueue = if *pairs > 1 { "on" } else { "off" };
        qemu.arg("-chardev").arg(format!("socket,id=c{id},path={},{role}", socket.display()));
        qemu.arg("-netdev").arg(format!("vhost-user,id=n{id},chardev=c{id},queues={pairs}"));
        let device = format!("virtio-net-pci,netdev=n{id},mac={},mq={multiqueue}{vectors},romfile=", self.mac());
        qemu.arg("-device").arg(format!("{device},{properties}").trim_end_matches(','));
    }
}
