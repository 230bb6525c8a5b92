//! The libvirt hook.

use std::fs::{self, File};
use std::process::Command;

use serde_json::Value;
use vuswitch_guest_driver::{Guest, GuestConfig};
use vuswitch_suite::{Rig, TestCase, TestSwitch, binary, eventually, released_binary, tests, with_binary};

use crate::libvirtd::{Libvirtd, domain};
use crate::support::{attempt, dist, succeed};

pub fn all() -> Vec<TestCase> {
    tests![
        a_domains_port_follows_it_through_a_restore_and_a_migration,
        the_hook_mends_its_own_ports_and_leaves_all_others,
        mistaken_metadata_is_explained_and_adds_nothing,
        whatever_looks_meant_for_the_hook_and_is_not_understood_is_refused,
        other_programs_metadata_is_left_alone,
        a_port_gets_its_interfaces_address_unless_its_keys_say_otherwise,
        a_domains_port_has_the_configs_defaults,
        the_hook_and_the_switch_may_be_of_different_releases,
        a_domain_that_stopped_unseen_does_not_keep_its_socket_from_its_new_name,
        only_a_domain_that_asks_for_ports_needs_a_switch_and_only_to_start,
        a_missing_or_broken_binary_fails_only_the_start_of_a_domain_that_asks_for_ports,
    ]
}

fn names(switch: &TestSwitch) -> Vec<String> {
    switch.ports().into_iter().map(|port| port.name).collect()
}

fn metadata(switch: &TestSwitch, keys: &str) -> String {
    let port = format!("<port path='{}' {keys}/>", switch.socket("nic").display());
    format!("<metadata><ports xmlns='urn:vuswitch:1'>{port}</ports></metadata>")
}

/// The metadata, and what `port show` prints for the same socket.
fn parts(switch: &TestSwitch, keys: &str) -> String {
    switch.succeed(&["port", "add", &format!("{},mtu=1400", switch.socket("nic").display())]);
    let pasted = switch.succeed(&["port", "show", "nic", "--for", "libvirt"]);
    switch.succeed(&["port", "remove", "nic"]);
    metadata(switch, keys) + &pasted.replace("<model", "<rom enabled='no'/><model")
}

/// Calls the hook as libvirt would.
fn call(switch: &TestSwitch, name: &str, operation: &str, parts: &str) -> Result<String, String> {
    let file = switch.folder().join("domain.xml");
    fs::write(&file, domain(name, parts)).unwrap();
    let mut hook = Command::new(binary());
    hook.arg("--control").arg(switch.control()).args(["libvirt-hook", "--", name, operation, "begin", "-"]);
    attempt(hook.env("XDG_RUNTIME_DIR", switch.folder()).stdin(File::open(file).unwrap()))
}

fn a_domains_port_follows_it_through_a_restore_and_a_migration(rig: &Rig) {
    let (here, there) = (rig.switch(&["other"]), rig.switch(&[]));
    let (source, target) = (Libvirtd::start(&here, 1), Libvirtd::start(&there, 2));
    let is_attached = |switch: &TestSwitch| switch.wait_for_state("libvirt/web/0", "connected");
    let parts = parts(&here, "mtu='1400'");
    source.create(&domain("web", &parts)).unwrap();
    is_attached(&here);

    // A copy of the domain cannot start, and libvirt then releases it.
    let complaint = source.create(&domain("copy", &parts)).unwrap_err();
    assert!(complaint.contains("libvirt/web/0"), "{complaint}");
    assert_eq!(names(&here), ["other", "libvirt/web/0"]);

    source.virsh(&["save", "web", "saved"]).unwrap();
    eventually("the saved domain's port goes", || names(&here) == ["other"]);
    source.virsh(&["restore", "saved"]).unwrap();
    is_attached(&here);

    let [old, new] = [&here, &there].map(|switch| switch.socket("nic").display().to_string());
    let xml = source.virsh(&["dumpxml", "--migratable", "web"]).unwrap();
    fs::write(source.file("moved.xml"), xml.replace(&old, &new)).unwrap();
    let channel = format!("unix://{}", target.file("migration").display());
    source.virsh(&["migrate", "web", &target.uri(), &channel, "--xml", "moved.xml"]).unwrap();
    is_attached(&there);
    eventually("the migrated domain's port goes", || names(&here) == ["other"]);

    target.virsh(&["destroy", "web"]).unwrap();
    eventually("the destroyed domain's port goes", || names(&there).is_empty());
}

fn the_hook_mends_its_own_ports_and_leaves_all_others(rig: &Rig) {
    let others = ["web", "libvirt/web2/0"];
    let switch = rig.switch(&["web", "b,name=libvirt/web2/0", "stale,name=libvirt/web/1"]);
    let parts = parts(&switch, "tenant='a,b &amp; c'");
    let steps = [("migrate", "libvirt/web/1"), ("prepare", "libvirt/web/0"), ("reconnect", "libvirt/web/0")];
    for (operation, own) in steps {
        assert_eq!(call(&switch, "web", operation, &parts).unwrap(), "");
        assert_eq!(names(&switch), [others[0], others[1], own]);
    }
    call(&switch, "web", "release", &parts).unwrap();
    assert_eq!(names(&switch), others);

    switch.succeed(&["port", "add", switch.socket("nic").to_str().unwrap()]);
    assert!(call(&switch, "web", "prepare", &parts).is_err(), "the socket is someone else's");
    call(&switch, "web", "release", &parts).unwrap();
    assert_eq!(names(&switch), [others[0], others[1], "nic"]);
}

fn mistaken_metadata_is_explained_and_adds_nothing(rig: &Rig) {
    let switch = rig.switch(&[]);
    let cases = [
        (metadata(&switch, ""), "no vhostuser interface"),
        (parts(&switch, "name='other'"), "leave it out"),
        (parts(&switch, "colour='red'"), "colour"),
        ("<unclosed>".to_owned(), "the domain's XML"),
    ];
    for (parts, explanation) in cases {
        let complaint = call(&switch, "web", "prepare", &parts).unwrap_err();
        assert!(complaint.contains(explanation), "{complaint}");
    }
    assert!(names(&switch).is_empty());
}

fn only_a_domain_that_asks_for_ports_needs_a_switch_and_only_to_start(rig: &Rig) {
    let switch = rig.unstarted_switch(&[]);
    assert_eq!(call(&switch, "-plain", "prepare", "").unwrap(), "");
    assert!(call(&switch, "web", "prepare", &metadata(&switch, "")).unwrap_err().contains("no switch is running"));
}

const MAC: &str = "52:54:00:12:34:56";

/// The interface that `metadata` is about, with `more` among its children.
fn interface(switch: &TestSwitch, more: &str) -> String {
    let source = format!("<source type='unix' path='{}' mode='client'/>", switch.socket("nic").display());
    format!("<devices><interface type='vhostuser'><mac address='{MAC}'/>{source}{more}</interface></devices>")
}

fn settings(switch: &TestSwitch) -> Value {
    switch.json::<Value>("ports")[0]["settings"].clone()
}

fn whatever_looks_meant_for_the_hook_and_is_not_understood_is_refused(rig: &Rig) {
    let switch = rig.switch(&[]);
    let good = metadata(&switch, "") + &interface(&switch, "");
    let second = "<ports xmlns='urn:vuswitch:1'><port path='/other'/></ports>";
    for (from, to, explanation) in [
        ("/></ports>", "><vlan><tag id='20'/></vlan></port></ports>", "as an attribute"),
        ("/></ports>", ">vlan=20</port></ports>", "as an attribute"),
        ("/></ports>", "/>vlan=20</ports>", "as an attribute"),
        ("/></ports>", "/><vlan id='20'/></ports>", "write it as <port"),
        ("<ports ", "<ports vlan='20' ", "on each <port>"),
        ("urn:vuswitch:1", "urn:vuswitch:2", "urn:vuswitch:1"),
        ("urn:vuswitch:1", "urn:vuswitch", "urn:vuswitch:1"),
        ("urn:vuswitch:1", "URN:vuswich:1", "urn:vuswitch:1"),
        ("urn:vuswitch:1", "https://example.org/vuswitch/1", "urn:vuswitch:1"),
        (" xmlns='urn:vuswitch:1'", "", "urn:vuswitch:1"),
        ("ports", "network", "directly in <metadata>"),
        ("metadata", "description", "directly in <metadata>"),
        ("</metadata>", &format!("{second}</metadata>"), "in one <ports>"),
        ("</metadata>", &format!("<app xmlns='urn:other'>{second}</app></metadata>"), "in one <ports>"),
        ("</interface>", "<vlan><tag id='20'/></vlan></interface>", "the key vlan or trunk"),
        ("</interface>", "<filterref filter='clean-traffic'/></interface>", "the key allow-mac"),
        ("</interface>", "<port isolated='yes'/></interface>", "the key isolated"),
    ] {
        let complaint = call(&switch, "web", "prepare", &good.replace(from, to)).expect_err(to);
        assert!(complaint.contains(explanation), "{to}: {complaint}");
        assert!(names(&switch).is_empty());
    }
    let prefixed = good.replace("ports xmlns", "v:ports xmlns:v").replace("</ports>", "\n<!-- web --></v:ports>");
    let tagged = metadata(&switch, "vlan='20'") + &interface(&switch, "<vlan><tag id='20'/></vlan>");
    for parts in [good, prefixed, tagged] {
        call(&switch, "web", "prepare", &parts).unwrap();
        assert_eq!(names(&switch), ["libvirt/web/0"]);
    }
}

fn other_programs_metadata_is_left_alone(rig: &Rig) {
    let switch = rig.unstarted_switch(&[]);
    let theirs =
        "<title>urn:vuswitch:1</title><metadata><ports xmlns='urn:other:1'><port path='/a'/></ports></metadata>";
    assert_eq!(call(&switch, "web", "prepare", &(theirs.to_owned() + &interface(&switch, ""))).unwrap(), "");
}

fn a_port_gets_its_interfaces_address_unless_its_keys_say_otherwise(rig: &Rig) {
    let switch = rig.switch(&[]);
    for (keys, mac) in [
        ("", Some(MAC)),
        ("peer='other'", Some(MAC)),
        ("allow-mac='none'", Some(MAC)),
        ("allow-mac='02:00:00:00:00:01+52-54-00-12-34-56'", Some(MAC)),
        ("Allow_MAC='02:00:00:00:00:01'", None),
        ("mac='02:00:00:00:00:02'", Some("02:00:00:00:00:02")),
    ] {
        call(&switch, "web", "prepare", &(metadata(&switch, keys) + &interface(&switch, ""))).unwrap();
        assert_eq!(settings(&switch)["mac"].as_str(), mac, "{keys}");
    }
}

fn a_domains_port_has_the_configs_defaults(rig: &Rig) {
    let mut switch = rig.unstarted_switch(&[]);
    let config = switch.folder().join("config.toml");
    fs::write(&config, "[defaults]\nisolated = 'on'\nvlan = 10\n").unwrap();
    switch.flags(&["--config", config.to_str().unwrap()]).start();
    call(&switch, "web", "prepare", &(metadata(&switch, "vlan='5'") + &interface(&switch, ""))).unwrap();
    let settings = settings(&switch);
    assert_eq!([&settings["isolated"], &settings["vlan"]], ["on", "5"]);
}

fn the_hook_and_the_switch_may_be_of_different_releases(rig: &Rig) {
    let switch = rig.switch(&[]);
    let parts = metadata(&switch, "vlan='5'") + &interface(&switch, "");
    // The release passed over this attribute.
    let lax = parts.replace("<ports ", "<ports vlan='20' ");
    with_binary(released_binary(), || call(&switch, "web", "prepare", &lax)).unwrap();
    let (_guest, before) = (Guest::connect(switch.socket("nic"), GuestConfig::default()).unwrap(), settings(&switch));
    switch.wait_for_state("libvirt/web/0", "up");
    call(&switch, "web", "reconnect", &parts).unwrap();
    call(&switch, "web", "reconnect", &lax).unwrap_err();
    assert_eq!((&*switch.port("libvirt/web/0").state, settings(&switch)), ("up", before));
    call(&switch, "web", "release", &lax).unwrap();
    assert!(names(&switch).is_empty());

    let old = with_binary(released_binary(), || rig.switch(&[]));
    call(&old, "web", "prepare", &(metadata(&old, "") + &interface(&old, ""))).unwrap();
    assert_eq!(names(&old), ["libvirt/web/0"]);
}

fn a_domain_that_stopped_unseen_does_not_keep_its_socket_from_its_new_name(rig: &Rig) {
    let switch = rig.switch(&["second,name=libvirt/old/1", "unrelated,name=libvirt/other/0"]);
    let parts = metadata(&switch, "") + &interface(&switch, "");
    switch.succeed(&["port", "add", &format!("{},name=libvirt/old/0", switch.socket("nic").display())]);
    let is_refused = || call(&switch, "new", "prepare", &parts).is_err_and(|said| said.contains("whose domain runs"));

    let guest = Guest::connect(switch.socket("nic"), GuestConfig::default()).unwrap();
    switch.wait_for_state("libvirt/old/0", "up");
    assert!(is_refused());
    drop(guest);
    switch.wait_for_state("libvirt/old/0", "waiting");
    // Its QEMU may be about to reconnect.
    let status = switch.folder().join("libvirt/qemu/run/old.xml");
    fs::create_dir_all(status.parent().unwrap()).unwrap();
    fs::write(&status, "").unwrap();
    assert!(is_refused());

    fs::remove_file(status).unwrap();
    call(&switch, "new", "prepare", &parts).unwrap();
    assert_eq!(names(&switch), ["libvirt/other/0", "libvirt/new/0"]);
}

fn a_missing_or_broken_binary_fails_only_the_start_of_a_domain_that_asks_for_ports(rig: &Rig) {
    let switch = rig.unstarted_switch(&[]);
    let script = |operation, parts: &str| {
        let file = switch.folder().join("domain.xml");
        fs::write(&file, domain("vuswitch", parts)).unwrap();
        let mut hook = Command::new(dist("libvirt-hook"));
        attempt(hook.args(["vuswitch", operation]).env("PATH", switch.folder()).stdin(File::open(file).unwrap()))
    };
    // There is none at first, then one that cannot be run, and then one that crashes.
    for damage in [":", "echo '#!/bin/sh\nkill -KILL $$' >vuswitch", "chmod +x vuswitch"] {
        succeed(Command::new("sh").args(["-c", damage]).current_dir(switch.folder()));
        assert_eq!(script("prepare", &interface(&switch, "")).unwrap(), "");
        assert!(script("prepare", &metadata(&switch, "")).is_err());
        assert!(script("prepare", &metadata(&switch, "").replace('\'', "\"")).is_err());
        assert!(script("reconnect", &metadata(&switch, "")).is_ok(), "libvirt would kill the guest");
    }
}
