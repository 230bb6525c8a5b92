//! A NIC in each VMM's own language.

use std::process::Command;

use anyhow::{Result, ensure};

use super::Nic;

/// In Mbit/s. It limits nothing, but a guest's bonding driver needs one.
const LINK_SPEED: u32 = 10_000;
const FIRST_QEMU_WITH_RECONNECT_MS: (u32, u32) = (9, 2);

/// Lines of shell words.
pub fn qemu(nic: &Nic) -> Result<Vec<String>> {
    let Nic { id, mac, .. } = nic;
    let role = match nic.vmm_listens {
        true => "server=on,wait=off",
        false if installed_qemu().is_some_and(|version| version < FIRST_QEMU_WITH_RECONNECT_MS) => "reconnect=1",
        false => "reconnect-ms=1000",
    };
    let chardev = format!("socket,id={id}-socket,path={},{role}", nic.socket.replace(',', ",,"));
    let mtu = nic.mtu.map(|mtu| format!(",host_mtu={mtu}")).unwrap_or_default();
    Ok(vec![
        "-m 1G -object memory-backend-memfd,id=ram,size=1G,share=on -machine memory-backend=ram".to_owned(),
        format!("-chardev {}", shlex::try_quote(&chardev)?),
        format!("-netdev vhost-user,id={id},chardev={id}-socket"),
        format!("-device virtio-net-pci,netdev={id},mac={mac},speed={LINK_SPEED},duplex=full{mtu}"),
    ])
}

fn installed_qemu() -> Option<(u32, u32)> {
    let programs = [&format!("qemu-system-{}", std::env::consts::ARCH), "qemu-kvm", "/usr/libexec/qemu-kvm"];
    programs.into_iter().find_map(|program| {
        let text = String::from_utf8(Command::new(program).arg("--version").output().ok()?.stdout).ok()?;
        let mut numbers = text.split_once("version ")?.1.split(|c: char| !c.is_ascii_digit());
        Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
    })
}

/// Children of `<domain>`.
pub fn libvirt(nic: &Nic) -> Result<String> {
    let Nic { id, mac, .. } = nic;
    let path = xml_attribute(&nic.socket)?;
    let source = match nic.vmm_listens {
        true => "mode='server'/>",
        false => "mode='client'>\n      <reconnect enabled='yes' timeout='1'/>\n    </source>",
    };
    // With <mtu>, libvirt would try to set the MTU of a host interface, and there is none.
    let mtu = nic.mtu.map(|mtu| format!("\n      <qemu:property name='host_mtu' type='unsigned' value='{mtu}'/>"));
    let mtu = mtu.unwrap_or_default();
    Ok(format!(
        "\
<memoryBacking>
  <source type='memfd'/>
  <access mode='shared'/>
</memoryBacking>
<devices>
  <interface type='vhostuser'>
    <mac address='{mac}'/>
    <source type='unix' path='{path}' {source}
    <model type='virtio'/>
    <alias name='ua-{id}'/>
  </interface>
</devices>
<qemu:override xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'>
  <qemu:device alias='ua-{id}'>
    <qemu:frontend>
      <qemu:property name='speed' type='signed' value='{LINK_SPEED}'/>
      <qemu:property name='duplex' type='string' value='full'/>{mtu}
    </qemu:frontend>
  </qemu:device>
</qemu:override>"
    ))
}

fn xml_attribute(path: &str) -> Result<String> {
    ensure!(!path.contains(char::is_control), "libvirt cannot name a socket with control characters; rename it");
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('\'', "&apos;")];
    Ok(entities.into_iter().fold(path.to_owned(), |text, (character, entity)| text.replace(character, entity)))
}

/// Lines of shell words. Cloud Hypervisor reconnects unasked, and has no option for the link's speed.
pub fn cloud_hypervisor(nic: &Nic) -> Result<Vec<String>> {
    let Nic { socket, mac, .. } = nic;
    ensure!(!socket.contains('"'), "Cloud Hypervisor cannot name a socket with a double quote; rename it");
    let quote = if socket.contains([',', '[', ']']) || socket.ends_with(' ') { "\"" } else { "" };
    let mode = if nic.vmm_listens { "server" } else { "client" };
    let mtu = nic.mtu.map(|mtu| format!(",mtu={mtu}")).unwrap_or_default();
    let net = format!("vhost_user=true,socket={quote}{socket}{quote},vhost_mode={mode},mac={mac}{mtu}");
    Ok(vec!["--memory size=1G,shared=on".to_owned(), format!("--net {}", shlex::try_quote(&net)?)])
}
