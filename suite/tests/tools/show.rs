//! `vuswitch port show`.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use serde_json::Value;
use vuswitch_suite::qemu::{ChildConsole, QemuMachine, UnixUser, boot};
use vuswitch_suite::{Rig, TestCase, TestSwitch, binary, eventually, qemu_10_root, tests, uml};

use crate::libvirtd;
use crate::support::succeed;

const AWKWARD: &str = "a b,c'<&>$HOME";

pub fn all() -> Vec<TestCase> {
    tests![
        guests_booted_from_the_printed_flags_talk_and_outlast_a_restart,
        a_guest_of_several_ports_gets_one_line_with_the_memory_that_is_asked_for,
        guests_booted_from_a_stream_ports_flags_talk_and_outlast_a_restart,
        the_flags_suit_the_installed_qemu_unless_another_is_named,
        user_mode_linux_boots_from_the_printed_parameter_or_is_told_why_not,
        names_and_paths_stay_text_in_the_shell_on_the_terminal_and_in_xml,
        a_path_that_is_not_utf_8_is_refused_and_not_misprinted,
        the_printed_xml_fits_libvirts_schema_and_names_the_socket,
        cloud_hypervisor_gets_the_path_as_one_value,
        a_port_is_shown_as_text_or_json_and_an_unknown_one_is_refused,
    ]
}

/// Port `a` listens at an awkward path, and port `b` connects.
fn switch(rig: &Rig) -> TestSwitch {
    let mut switch = rig.unstarted_switch(&["b,socket=connect"]);
    let path = switch.socket(AWKWARD).display().to_string().replace(',', ",,");
    switch.flags(&["--port", &format!("{path},name=a,mtu=1400")]).start();
    switch
}

/// The words that a shell makes of the printed text.
fn words(switch: &TestSwitch, port: &str, vmm: &str) -> Vec<String> {
    split(&printed(switch, port, vmm))
}

/// `vmm` may have further flags after it.
fn printed(switch: &TestSwitch, port: &str, vmm: &str) -> String {
    switch.succeed(&["port", "show", port, "--for"].into_iter().chain(vmm.split(' ')).collect::<Vec<_>>())
}

fn split(text: &str) -> Vec<String> {
    let words = succeed(Command::new("sh").args(["-c", &format!("printf '%s\\0' {text}")]));
    words.split_terminator('\0').map(str::to_owned).collect()
}

/// An emulated machine with the printed flags, and no boot ROM to wait for.
fn machine(switch: &TestSwitch, port: &str, flags: &str) -> QemuMachine {
    let words = words(switch, port, &format!("qemu --accel tcg{flags}"));
    let arguments = words.iter().map(String::as_str).chain(["-global", "virtio-net-pci.romfile="]);
    QemuMachine::described_by(&arguments.collect::<Vec<_>>())
}

fn guests_booted_from_the_printed_flags_talk_and_outlast_a_restart(rig: &Rig) {
    let mut switch = switch(rig);
    let [a, b] = boot([machine(&switch, "a", ""), machine(&switch, "b", " --qemu-version 10.0").on_qemu_10()]);
    a.run("ifconfig eth0 192.0.2.1 up");
    b.run("ifconfig eth0 192.0.2.2 up");
    assert_eq!(a.run("cd /sys/class/net/eth0; cat mtu speed duplex"), "1400\n10000\nfull");
    assert_ne!(a.run("cat /sys/class/net/eth0/address"), b.run("cat /sys/class/net/eth0/address"));
    a.run_until_it_succeeds("ping -c 1 -W 1 192.0.2.2");
    b.run("grep MSI.*virtio0-input /proc/interrupts");
    // The switch would never hear of it, and go on sending large frames.
    for guest in [&a, &b] {
        guest.run("ethtool -k eth0 | grep -x 'rx-gro-hw: on .fixed.'");
    }

    let before = words(&switch, "a", "qemu");
    switch.restart();
    a.run_until_it_succeeds("ping -c 1 -W 1 192.0.2.2");
    assert_eq!(words(&switch, "a", "qemu"), before);
}

/// The lab's recipe boots such a guest.
fn a_guest_of_several_ports_gets_one_line_with_the_memory_that_is_asked_for(rig: &Rig) {
    let switch = switch(rig);
    let show = |vmm, memory| switch.succeed(&["port", "show", "a", "b", "a", "--for", vmm, "--memory", memory]);
    for (typed, size) in [("4G", "4G"), ("1.5GiB", "1536M"), ("512", "512M")] {
        let words = split(&show("qemu", typed));
        assert_eq!(words[..4], ["-m", size, "-object", &format!("memory-backend-memfd,id=ram,size={size},share=on")]);
        assert_eq!(["-m", "-device"].map(|flag| words.iter().filter(|&word| word == flag).count()), [1, 2]);
    }
    assert_eq!(show("cloud-hypervisor", "2G").matches("vhost_user=true").count(), 2);
    let xml = switch.succeed(&["port", "show", "a", "b", "--for", "libvirt"]);
    assert_eq!(["<devices>", "<interface ", "<qemu:device "].map(|tag| xml.matches(tag).count()), [1, 2, 2]);
    assert!(switch.refuse(&["port", "show", "a", "--for", "qemu", "--memory", "much"]).contains("such as 16M"));
}

fn guests_booted_from_a_stream_ports_flags_talk_and_outlast_a_restart(rig: &Rig) {
    let mut switch = rig.unstarted_switch(&["stream:b,socket=connect"]);
    let path = switch.socket(AWKWARD).display().to_string().replace(',', ",,");
    switch.flags(&["--port", &format!("stream:{path},name=a")]).start();
    let [a, b] = boot([machine(&switch, "a", " --qemu-version 10.0").on_qemu_10(), machine(&switch, "b", "")]);
    a.run("ifconfig eth0 192.0.2.1 up");
    b.run("ifconfig eth0 192.0.2.2 up");
    a.run_until_it_succeeds("ping -c 1 -W 1 192.0.2.2");
    switch.restart();
    a.run_until_it_succeeds("ping -c 1 -W 1 192.0.2.2");

    let old = switch.command(&["port", "show", "a", "--for", "qemu", "--qemu-version", "7.2"]);
    assert!(!String::from_utf8_lossy(&old.stdout).contains("reconnect"));
    assert!(String::from_utf8_lossy(&old.stderr).contains("socket=connect"));
    for vmm in ["libvirt", "cloud-hypervisor", "uml"] {
        assert!(switch.refuse(&["port", "show", "a", "--for", vmm]).contains("only --for qemu"));
    }
}

fn the_flags_suit_the_installed_qemu_unless_another_is_named(rig: &Rig) {
    let switch = switch(rig);
    for (flags, reconnect, has_msix) in [
        ("--accel tcg --qemu-version 7.2", "reconnect=1", false),
        ("--accel kvm --qemu-version 7.2.22", "reconnect=1", true),
        ("--accel kvm --qemu-version 9.2", "reconnect-ms=1000", true),
        ("--accel tcg --qemu-version 10", "reconnect-ms=1000", true),
    ] {
        let text = printed(&switch, "a", &format!("qemu {flags}"));
        assert!(text.contains(reconnect) && text.contains("vectors=0") != has_msix, "{flags}: {text}");
        let xml = printed(&switch, "a", &format!("libvirt {flags}"));
        assert!(xml.contains("'ctrl_guest_offloads'") && xml.contains("'vectors'") != has_msix, "{flags}: {xml}");
    }
    assert!(switch.refuse(&["port", "show", "a", "--for", "qemu", "--qemu-version", "new"]).contains("such as 7.2"));

    let arguments = ["port", "show", "a", "--for", "qemu", "--control"];
    let found = succeed(
        Command::new(binary()).args(arguments).arg(switch.control()).env("PATH", qemu_10_root().join("usr/bin")),
    );
    assert_eq!(found, printed(&switch, "a", "qemu --qemu-version 10.0"));

    // This host may have KVM, so the command gets a /dev that is empty.
    let mut without_kvm = Command::new("unshare");
    without_kvm.args(["--map-root-user", "--mount", "sh", "-ec", "mount -t tmpfs none /dev; exec \"$@\"", "sh"]);
    without_kvm.arg(binary()).args(arguments).arg(switch.control()).args(["--qemu-version", "7.2"]);
    let output = without_kvm.output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("vectors=0"), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stderr).contains("--accel kvm"), "{output:?}");
}

fn user_mode_linux_boots_from_the_printed_parameter_or_is_told_why_not(rig: &Rig) {
    let switch = switch(rig);
    for name in ["plain", "c:d"] {
        switch.succeed(&["port", "add", &switch.socket(name).display().to_string()]);
    }
    assert_eq!(printed(&switch, "plain", "uml"), format!("virtio_uml.device={}:1\n", switch.socket("plain").display()));
    let [a, plain] = ["a", "plain"].map(|port| uml::UmlMachine::described_by(words(&switch, port, "uml")).boot());

    switch.succeed(&["port", "set", "a", "allow-mac=02:00:00:00:00:0a"]);
    let note = String::from_utf8(switch.command(&["port", "show", "a", "--for", "uml"]).stderr).unwrap();
    a.run(note.split_once("in the guest: ").expect("the note has a command").1.trim());
    a.run("ifconfig eth0 192.0.2.1 up");
    plain.run("ifconfig eth0 192.0.2.2 up");
    a.run_until_it_succeeds("ping -c 1 -W 1 192.0.2.2");
    assert_eq!(a.run("cat /sys/class/net/eth0/mtu"), "1400");

    assert!(switch.refuse(&["port", "show", "b", "--for", "uml"]).contains("socket=listen"));
    assert!(switch.refuse(&["port", "show", "c:d", "--for", "uml"]).contains("colon"));
}

fn names_and_paths_stay_text_in_the_shell_on_the_terminal_and_in_xml(rig: &Rig) {
    let switch = rig.switch(&[]);
    let is_harmless = |text: &str| text.chars().all(|character| matches!(character, ' '..='~' | '\n' | 'à'));
    let plain = ["web 1", "a;b", "$(echo x)", "`x`!*", "à\\n%s'", "\u{202e}a", "a\u{2028}b"].map(|text| (text, true));
    let beyond_xml = ["\x1b[2J'%s\\", "a\nb\n", "\t\r", "\x7f\u{9b}", "\u{fffe}", "\u{ffff}"].map(|text| (text, false));
    for (text, fits_xml) in plain.into_iter().chain(beyond_xml) {
        let name = if text.contains(char::is_control) { "port" } else { text };
        let path = switch.socket(text).display().to_string();
        switch.succeed(&["port", "add", &format!("{path},name={name}")]);
        assert!(is_harmless(&switch.succeed(&["port", "show", name])), "{text:?}");

        for (vmm, count) in [("qemu", 12), ("cloud-hypervisor", 4), ("uml", 1)] {
            let printed = printed(&switch, name, vmm);
            let words = split(&printed);
            assert!(is_harmless(&printed), "{printed:?}");
            assert!(words.len() == count && words.iter().any(|word| word.contains(&path)), "{words:?}");
        }

        if fits_xml {
            let (xml, file) = (printed(&switch, name, "libvirt"), switch.folder().join("domain.xml"));
            assert!(is_harmless(&xml), "{xml:?}");
            fs::write(&file, libvirtd::domain("web", &xml)).unwrap();
            let found =
                succeed(Command::new("xmllint").args(["--xpath", "string(//interface/source/@path)"]).arg(file));
            assert_eq!(found.trim_end(), path);
        } else {
            let complaint = switch.refuse(&["port", "show", name, "--for", "libvirt"]);
            assert!(complaint.contains("another path") && is_harmless(&complaint), "{complaint:?}");
        }
        switch.succeed(&["port", "remove", name]);
    }
}

fn a_path_that_is_not_utf_8_is_refused_and_not_misprinted(rig: &Rig) {
    let switch = rig.unstarted_switch(&[]);
    let folder = switch.folder().join(OsStr::from_bytes(b"\xff"));
    fs::create_dir(&folder).unwrap();
    let mut daemon = Command::new(binary());
    daemon.args(["run", "--port", "a.sock", "--control"]).arg(switch.control()).current_dir(folder);
    let _daemon =
        ChildConsole::spawn(daemon.stderr(fs::File::create(switch.folder().join("log")).unwrap()), UnixUser::current());
    eventually("the switch answers", || switch.command(&["ports"]).status.success());
    assert!(switch.refuse(&["port", "show", "a", "--for", "qemu"]).contains("not UTF-8"));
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
