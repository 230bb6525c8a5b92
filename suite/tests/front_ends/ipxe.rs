//! iPXE, which has a virtio driver of its own, and drivers for the old NICs that Debian's cloud kernel lacks.

use std::process::Command;

use vuswitch_suite::qemu::{ChildConsole, UnixUser};
use vuswitch_suite::{Rig, TestCase, ipxe, qemu_10, tests};

use crate::support::uml;

pub fn all() -> Vec<TestCase> {
    tests![old_nics_on_stream_ports_and_a_virtio_one_answer_arp]
}

/// QEMU 10 leaves it to the sender to pad a frame, and these models ignore one that is short.
fn old_nics_on_stream_ports_and_a_virtio_one_answer_arp(rig: &Rig) {
    const NICS: [(&str, &str); 3] = [("pcnet", "stream:"), ("ne2k_pci", "stream:"), ("virtio-net-pci", "")];
    let ports = NICS.map(|(model, kind)| format!("{kind}{model}"));
    let switch = rig.switch(&ports.iter().map(String::as_str).chain(["peer"]).collect::<Vec<_>>());
    let address = |index: usize| format!("192.0.2.{}", 10 + index);

    let (mut qemu, mut script) = (qemu_10(), String::new());
    qemu.args(["-accel", "tcg", "-nodefaults", "-no-user-config", "-display", "none"]);
    for (index, (model, _)) in NICS.into_iter().enumerate() {
        add_nic(&mut qemu, &switch.succeed(&["port", "show", model, "--for", "qemu", "--qemu-version", "10"]), model);
        script += &format!("set net{index}/ip {} && ", address(index));
    }
    qemu.arg("-kernel").arg(ipxe()).arg("-append").arg(script + "ifopen && sleep 600");
    let _qemu = ChildConsole::spawn(&mut qemu, UnixUser::current());

    let peer = uml(&switch, "peer", 1);
    for (index, (model, _)) in NICS.into_iter().enumerate() {
        peer.run_until_it_succeeds(&format!("arping -f -w 1 -I eth0 {}", address(index)));
        switch.wait_for_port(model, "has answered", |port| port.rx_frames > 0);
    }
}

/// Adds the printed flags, with another model in place of the device.
fn add_nic(qemu: &mut Command, printed: &str, model: &str) {
    let (back_end, device) = printed.split_once("-device virtio-net-pci,").expect("the device comes last");
    let netdev_and_mac = device.split(',').take(2).collect::<Vec<_>>().join(",");
    qemu.args(back_end.split([' ', '\\', '\n', '\'']).filter(|word| !word.is_empty()));
    qemu.arg("-device").arg(format!("{model},{netdev_and_mac},romfile="));
}
