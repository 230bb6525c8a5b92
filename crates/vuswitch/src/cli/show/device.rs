//! The guest's device that suits a port.

use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::Value;
use vuswitch_keys::values;

use crate::keys::{ALLOW_MAC, MAC, MTU, SOCKET, address_of_socket};

const LONGEST_PATH: usize = 107;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum DeviceProtocol {
    VhostUser,
    Stream,
    Vsock,
    Ivshmem,
}

pub struct GuestDevice {
    pub(super) protocol: DeviceProtocol,
    pub(super) socket: String,
    /// Tells this device from the guest's others in a VMM's configuration.
    pub(super) id: String,
    pub(super) mac: String,
    pub(super) vmm_listens: bool,
    pub(super) mtu: Option<u16>,
}

impl GuestDevice {
    /// For a port without keys.
    pub fn at(socket: &str) -> Result<Self> {
        let mac = address_of_socket(&std::path::absolute(socket)?).to_string();
        let digits = mac[2..].replace(':', "");
        Ok(Self {
            protocol: DeviceProtocol::VhostUser,
            socket: socket.to_owned(),
            id: format!("vu{digits}"),
            mac,
            vmm_listens: false,
            mtu: None,
        })
    }

    /// For a row of the `ports` request.
    pub(super) fn of_port(port: &Value) -> Result<Self> {
        let target = port["socket"].as_str().unwrap_or_default();
        let (protocol, socket) = match target.split_once(':') {
            Some(("stream", socket)) => (DeviceProtocol::Stream, socket),
            Some(("vsock", socket)) => (DeviceProtocol::Vsock, socket),
            Some(("shared", socket)) => (DeviceProtocol::Ivshmem, socket),
            _ => (DeviceProtocol::VhostUser, target),
        };
        ensure!(socket.starts_with('/'), "it has no socket, so no VMM can use it; name a guest's port");
        // JSON has put this character in place of any bytes of the folder's name that are not UTF-8.
        let is_mangled = socket.contains(char::REPLACEMENT_CHARACTER)
            && Path::new(socket).parent().is_some_and(|folder| matches!(folder.try_exists(), Ok(false)));
        ensure!(!is_mangled, "the path of its socket is not UTF-8; put the socket in another folder");
        ensure!(
            socket.len() <= LONGEST_PATH,
            "a VMM cannot reach a socket whose path has over {LONGEST_PATH} bytes; choose a shorter one"
        );
        let setting = |key: &str| port["settings"][key].as_str().unwrap_or_default().trim();
        let plain = Self::at(socket)?;
        let mut named = values::items(setting(ALLOW_MAC.info.name)).chain([setting(MAC.info.name)]);
        Ok(Self {
            mac: named.find_map(|text| values::mac_address(text).ok()).map_or(plain.mac, |mac| mac.to_string()),
            vmm_listens: setting(SOCKET.info.name).eq_ignore_ascii_case("connect"),
            mtu: setting(MTU.info.name).parse().ok(),
            protocol,
            ..plain
        })
    }

    pub(super) fn vhost_user_socket(&self) -> Result<&str> {
        ensure!(
            self.protocol == DeviceProtocol::VhostUser,
            "it is a stream, vsock or shared port, which only --for qemu can use; name a vhost-user port for this VMM"
        );
        Ok(&self.socket)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_sockets_address_never_changes() {
        assert_eq!(GuestDevice::at("/run/vuswitch/a.sock").unwrap().mac, "02:d7:fe:a8:a6:59");
    }

    #[test]
    fn a_ports_keys_shape_the_nic_however_they_were_typed() {
        let settings =
            json!({ "socket": "Connect", "mtu": "1400", "allow-mac": "02-AB-00-00-00-01+02:ab:00:00:00:02" });
        let nic = GuestDevice::of_port(&json!({ "socket": "/a.sock", "settings": settings })).unwrap();
        assert_eq!((&*nic.mac, nic.vmm_listens, nic.mtu), ("02:ab:00:00:00:01", true, Some(1400)));
    }
}
