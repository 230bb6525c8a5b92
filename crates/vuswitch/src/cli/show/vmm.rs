//! A NIC in the languages of libvirt, Cloud Hypervisor and User-Mode Linux.

use anyhow::{Result, ensure};

use super::device::GuestDevice;
use super::qemu::{DeviceProperty, Qemu};
use crate::text::{is_printable, shell_word};

const VIRTIO_ID_NET: u32 = 1;

/// Children of `<domain>`.
pub fn libvirt(nics: &[GuestDevice], qemu: &Qemu) -> Result<String> {
    let (interfaces, overrides): (String, String) =
        nics.iter().map(|nic| interface(nic, qemu)).collect::<Result<_>>()?;
    Ok(format!(
        "\
<memoryBacking>
  <source type='memfd'/>
  <access mode='shared'/>
</memoryBacking>
<devices>{interfaces}
</devices>
<qemu:override xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'>{overrides}
</qemu:override>"
    ))
}

/// Its element in `<devices>`, and that in `<qemu:override>`.
fn interface(nic: &GuestDevice, qemu: &Qemu) -> Result<(String, String)> {
    let GuestDevice { id, mac, .. } = nic;
    let path = xml_attribute(nic.vhost_user_socket()?)?;
    let source = match nic.vmm_listens {
        true => "mode='server'/>",
        false => "mode='client'>\n      <reconnect enabled='yes' timeout='1'/>\n    </source>",
    };
    // The MTU is among them: with <mtu>, libvirt would try to set that of a host interface, and there is none.
    let properties = qemu.properties(nic).into_iter().map(|(name, value)| {
        let (kind, value) = match value {
            DeviceProperty::Signed(number) => ("signed", number.to_string()),
            DeviceProperty::Unsigned(number) => ("unsigned", number.to_string()),
            DeviceProperty::Text(text) => ("string", text.to_owned()),
            DeviceProperty::Off => ("bool", "false".to_owned()),
        };
        format!("\n      <qemu:property name='{name}' type='{kind}' value='{value}'/>")
    });
    let properties: String = properties.collect();
    let interface = format!(
        "
  <interface type='vhostuser'>
    <mac address='{mac}'/>
    <source type='unix' path='{path}' {source}
    <model type='virtio'/>
    <alias name='ua-{id}'/>
  </interface>"
    );
    let device = format!(
        "
  <qemu:device alias='ua-{id}'>
    <qemu:frontend>{properties}
    </qemu:frontend>
  </qemu:device>"
    );
    Ok((interface, device))
}

/// Lines of shell words. Cloud Hypervisor reconnects unasked, and has no option for the link's speed.
pub fn cloud_hypervisor(nics: &[GuestDevice], memory: &str) -> Result<Vec<String>> {
    let nets = nics.iter().map(cloud_hypervisor_net).collect::<Result<Vec<_>>>()?;
    Ok(vec![format!("--memory size={memory},shared=on"), format!("--net {}", nets.join(" "))])
}

fn cloud_hypervisor_net(nic: &GuestDevice) -> Result<String> {
    let socket = nic.vhost_user_socket()?;
    ensure!(!socket.contains('"'), "Cloud Hypervisor cannot name a socket with a double quote; rename it");
    let quote = if socket.contains([',', '[', ']']) || socket.ends_with(char::is_whitespace) { "\"" } else { "" };
    let mode = if nic.vmm_listens { "server" } else { "client" };
    let mtu = nic.mtu.map(|mtu| format!(",mtu={mtu}")).unwrap_or_default();
    let net = format!("vhost_user=true,socket={quote}{socket}{quote},vhost_mode={mode},mac={}{mtu}", nic.mac);
    Ok(shell_word(&net)?)
}

/// One shell word, which is a parameter of the kernel.
pub fn uml(nic: &GuestDevice) -> Result<String> {
    let socket = nic.vhost_user_socket()?;
    ensure!(!nic.vmm_listens, "User-Mode Linux cannot listen; give the port socket=listen");
    ensure!(
        !socket.contains([':', '"']),
        "User-Mode Linux cannot name a socket with a colon or a double quote; give the socket another path"
    );
    // The kernel splits its command line again, at white space and at byte 0xa0.
    let quote = if socket.bytes().all(|byte| byte.is_ascii_graphic()) { "" } else { "\"" };
    let parameter = format!("virtio_uml.device={quote}{socket}:{VIRTIO_ID_NET}{quote}");
    // Unquoted, the usual parameter also works from a plain $(...), without eval.
    let is_plain = socket.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._-".contains(&byte));
    if is_plain { Ok(parameter) } else { Ok(shell_word(&parameter)?) }
}

pub fn uml_note((index, GuestDevice { mac, .. }): (usize, &GuestDevice)) -> String {
    format!(
        "User-Mode Linux picks a random address; to use the port's, run in the guest: ip link set eth{index} address {mac}"
    )
}

/// A socket's path, to go between single quotes.
fn xml_attribute(path: &str) -> Result<String> {
    ensure!(
        !path.contains(|character: char| character.is_control() || matches!(character, '\u{fffe}' | '\u{ffff}')),
        "XML cannot hold a path with control characters, U+FFFE or U+FFFF; give the socket another path"
    );
    let escape = |character| match is_printable(character) && !"&<>'".contains(character) {
        true => character.to_string(),
        false => format!("&#{};", u32::from(character)),
    };
    Ok(path.chars().map(escape).collect())
}
