//! The libvirt hook.

use std::fs::{self, File};
use std::process::Command;

use vuswitch_suite::{Rig, Switch, Test, binary, eventually, tests};

use crate::libvirtd::{Libvirtd, domain};
use crate::{attempt, dist};

pub fn all() -> Vec<Test> {
    tests![
        a_domains_port_follows_it_through_a_restore_and_a_migration,
        the_hook_mends_its_own_ports_and_leaves_all_others,
        mistaken_metadata_is_explained_and_adds_nothing,
        only_a_domain_that_asks_for_ports_needs_a_switch_and_only_to_start,
    ]
}

fn names(switch: &Switch) -> Vec<String> {
    switch.ports().into_iter().map(|port| port.name).collect()
}

fn metadata(switch: &Switch, keys: &str) -> String {
    let port = format!("<port path='{}' {keys}/>", switch.socket("nic").display());
    format!("<metadata><ports xmlns='urn:vuswitch:1'>{port}</ports></metadata>")
}

/// The metadata, and what `port show` prints for the same socket.
fn parts(switch: &Switch, keys: &str) -> String {
    switch.succeed(&["port", "add", &format!("{},mtu=1400", switch.socket("nic").display())]);
    let pasted = switch.succeed(&["port", "show", "nic", "--for", "libvirt"]);
    switch.succeed(&["port", "remove", "nic"]);
    metadata(switch, keys) + &pasted.replace("<model", "<rom enabled='no'/><model")
}

/// Calls the hook as libvirt would.
fn call(switch: &Switch, name: &str, operation: &str, parts: &str) -> Result<String, String> {
    let file = switch.folder().join("domain.xml");
    fs::write(&file, domain(name, parts)).unwrap();
    let mut hook = Command::new(binary());
    hook.arg("--control").arg(switch.control()).args(["libvirt-hook", "--", name, operation, "begin", "-"]);
    attempt(hook.stdin(File::open(file).unwrap()))
}

fn a_domains_port_follows_it_through_a_restore_and_a_migration(rig: &Rig) {
    let (here, there) = (rig.switch(&["other"]), rig.switch(&[]));
    let (source, target) = (Libvirtd::start(&here, 1), Libvirtd::start(&there, 2));
    let is_attached = |switch: &Switch| switch.wait_for_state("libvirt/web/0", "connected");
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

    // With this path the script finds no `vuswitch`, so each call fails.
    let script =
        |operation| attempt(Command::new(dist("libvirt-hook")).args(["web", operation]).env("PATH", switch.folder()));
    assert!(script("prepare").is_err());
    assert!(script("reconnect").is_ok(), "libvirt would kill the guest");
}
