//! `vuswitch port show`.

use std::fs;
use std::process::Command;

use serde_json::Value;
use vuswitch_suite::qemu::{Machine, boot};
use vuswitch_suite::{Rig, Switch, Test, tests};

use crate::{libvirtd, succeed};

const AWKWARD: &str = "a b,c'<&>$HOME";

pub fn all() -> Vec<Test> {
    tests![
        guests_booted_from_the_printed_flags_talk_and_outlast_a_restart,
        the_printed_xml_fits_libvirts_schema_and_names_the_socket,
        cloud_hypervisor_gets_the_path_as_one_value,
        a_port_is_shown_as_text_or_json_and_an_unknown_one_is_refused,
    ]
}

/// Port `a` listens at an awkward path, and port `b` connects.
fn switch(rig: &Rig) -> Switch {
    let mut switch = rig.unstarted_switch(&["b,socket=connect"]);
    let path = switch.socket(AWKWARD).display().to_string().replace(',', ",,");
    switch.flags(&["--port", &format!("{path},name=a,mtu=1400")]).start();
    switch
}

/// The words that a shell makes of the printed text.
fn words(switch: &Switch, port: &str, vmm: &str) -> Vec<String> {
    let script = format!("printf '%s\\n' {}", switch.succeed(&["port", "show", port, "--for", vmm]));
    succeed(Command::new("sh").args(["-c", &script])).lines().map(str::to_owned).collect()
}

fn guests_booted_from_the_printed_flags_talk_and_outlast_a_restart(rig: &Rig) {
    let mut switch = switch(rig);
    let [a, b] = boot(["a", "b"].map(|port| {
        let words = words(&switch, port, "qemu");
        let without_kvm = ["-global", "virtio-net-pci.vectors=0", "-global", "virtio-net-pci.romfile="];
        Machine::described_by(&words.iter().map(String::as_str).chain(without_kvm).collect::<Vec<_>>())
    }));
    a.run("ifconfig eth0 192.0.2.1 up");
    b.run("ifconfig eth0 192.0.2.2 up");
    assert_eq!(a.run("cd /sys/class/net/eth0; cat mtu speed duplex"), "1400\n10000\nfull");
    assert_ne!(a.run("cat /sys/class/net/eth0/address"), b.run("cat /sys/class/net/eth0/address"));
    a.run_until_it_succeeds("ping -c 1 -W 1 192.0.2.2");

    let before = words(&switch, "a", "qemu");
    switch.restart();
    a.run_until_it_succeeds("ping -c 1 -W 1 192.0.2.2");
    assert_eq!(words(&switch, "a", "qemu"), before);
}

fn the_printed_xml_fits_libvirts_schema_and_names_the_socket(rig: &Rig) {
    let switch = switch(rig);
    let file = switch.folder().join("domain.xml");
    for (port, socket, mode, mtu) in [("a", AWKWARD, "client", "1400"), ("b", "b", "server", "")] {
        fs::write(&file, libvirtd::domain("web", &switch.succeed(&["port", "show", port, "--for", "libvirt"])))
            .unwrap();
        succeed(Command::new("virt-xml-validate").arg(&file).arg("domain"));
        let query =
            "concat(//interface/source/@path, '|', //interface/source/@mode, '|', //*[@name='host_mtu']/@value)";
        let found = succeed(Command::new("xmllint").args(["--xpath", query]).arg(&file));
        assert_eq!(found.trim_end(), format!("{}|{mode}|{mtu}", switch.socket(socket).display()));
    }
}

fn cloud_hypervisor_gets_the_path_as_one_value(rig: &Rig) {
    let switch = switch(rig);
    let a = words(&switch, "a", "cloud-hypervisor");
    assert_eq!(a[..3], ["--memory", "size=1G,shared=on", "--net"]);
    let start = format!("vhost_user=true,socket=\"{}\",vhost_mode=client,mac=02:", switch.socket(AWKWARD).display());
    assert!(a[3].starts_with(&start) && a[3].ends_with(",mtu=1400"), "{a:?}");
    assert!(words(&switch, "b", "cloud-hypervisor")[3].contains("vhost_mode=server"));
}

fn a_port_is_shown_as_text_or_json_and_an_unknown_one_is_refused(rig: &Rig) {
    let switch = switch(rig);
    let text = switch.succeed(&["port", "show", "a"]);
    assert!([AWKWARD, "waiting", "mtu=1400", "rx frames"].iter().all(|part| text.contains(part)), "{text}");
    let json: Value = serde_json::from_str(&switch.succeed(&["port", "show", "b", "--json"])).unwrap();
    assert_eq!((&json["name"], &json["rx_frames"]), (&"b".into(), &0.into()));
    assert!(switch.refuse(&["port", "show", "c"]).contains("there is no port \"c\""));
}
