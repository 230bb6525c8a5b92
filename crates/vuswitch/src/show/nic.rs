//! The guest's NIC that suits a port.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

const LONGEST_PATH: usize = 107;

pub struct Nic {
    pub(super) socket: String,
    /// Tells this NIC from the guest's others in a VMM's configuration.
    pub(super) id: String,
    pub(super) mac: String,
    pub(super) vmm_listens: bool,
    pub(super) mtu: Option<u16>,
}

impl Nic {
    /// For a port without keys.
    pub fn at(socket: &str) -> Result<Self> {
        let hash = fnv1a(std::path::absolute(Path::new(socket))?.as_os_str().as_bytes());
        // Folding lets every bit of the hash count.
        let digits = format!("{:010x}", (hash ^ (hash >> 40)) & 0xff_ffff_ffff);
        let mac = normal_mac(&format!("02{digits}")).context("an address has six bytes")?;
        Ok(Self { socket: socket.to_owned(), id: format!("vu{digits}"), mac, vmm_listens: false, mtu: None })
    }

    /// For a row of the `ports` request.
    pub(super) fn of_port(port: &Value) -> Result<Self> {
        let socket = port["socket"].as_str().filter(|path| path.starts_with('/'));
        let socket = socket.context("it has no vhost-user socket, so no VMM can use it")?;
        ensure!(
            socket.len() <= LONGEST_PATH,
            "a VMM cannot reach a socket whose path has over {LONGEST_PATH} bytes; choose a shorter one"
        );
        let setting = |key: &str| port["settings"][key].as_str().unwrap_or_default().trim();
        let plain = Self::at(socket)?;
        Ok(Self {
            mac: setting("allow-mac").split('+').find_map(normal_mac).unwrap_or(plain.mac),
            vmm_listens: setting("socket").eq_ignore_ascii_case("connect"),
            mtu: setting("mtu").parse().ok(),
            ..plain
        })
    }
}

/// Guests' addresses come from this, so it must never change.
fn fnv1a(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

/// In lower case and with colons, however the user wrote it.
fn normal_mac(text: &str) -> Option<String> {
    let digits: String = text.trim().split([':', '-', '.']).map(|group| format!("{group:0>2}")).collect();
    let number = u64::from_str_radix(&digits, 16).ok().filter(|_| digits.len() == 12)?;
    Some(number.to_be_bytes()[2..].iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().join(":"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_sockets_address_never_changes() {
        assert_eq!(Nic::at("/run/vuswitch/a.sock").unwrap().mac, "02:d7:fe:a8:a6:59");
    }

    #[test]
    fn a_ports_keys_shape_the_nic_however_they_were_typed() {
        let settings =
            json!({ "socket": "Connect", "mtu": "1400", "allow-mac": "02-AB-00-00-00-01+02:ab:00:00:00:02" });
        let nic = Nic::of_port(&json!({ "socket": "/a.sock", "settings": settings })).unwrap();
        assert_eq!((&*nic.mac, nic.vmm_listens, nic.mtu), ("02:ab:00:00:00:01", true, Some(1400)));
    }
}
