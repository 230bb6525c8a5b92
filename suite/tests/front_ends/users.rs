//! Who runs the switch and QEMU, and which of them makes the socket.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Command;

use vuswitch_suite::qemu::{ChildConsole, QemuMachine, TcpTransfer, TestNic, UnixUser, boot};
use vuswitch_suite::{Rig, TestCase, binary, eventually, tests, uml};

use crate::support::plain;

pub fn all() -> Vec<TestCase> {
    tests![
        two_guests_ping_and_copy_a_file_without_root_or_huge_pages,
        another_users_qemu_joins_by_group_or_by_listening_and_both_outlast_a_restart,
    ]
}

fn two_guests_ping_and_copy_a_file_without_root_or_huge_pages(rig: &Rig) {
    let user = UnixUser::unprivileged();
    let switch = rig.unstarted_switch(&[]);
    user.take_over(switch.folder());
    // That user may be unable to reach the target folder. Another process makes the copy, because a file that this
    // one has open for writing leaks into other tests' forks, and cannot be run meanwhile.
    let copy = switch.folder().join("vuswitch");
    assert!(Command::new("install").arg(binary()).arg(&copy).status().expect("install runs").success());
    let mut daemon = Command::new(copy);
    daemon.args(["run", "--strategy", &rig.strategy, "--port", "a.sock", "--port", "b.sock", "--control"]);
    daemon.arg(switch.control()).current_dir(switch.folder());
    daemon.stderr(File::create(switch.folder().join("log")).expect("the log opens"));
    let _daemon = ChildConsole::spawn(&mut daemon, user);
    eventually("the control socket appears", || switch.control().exists());
    assert_ne!(fs::metadata(switch.socket("a")).expect("the socket exists").uid(), 0);

    let [a] = boot([plain(&switch, "a", 1).run_by(user)]);
    let b = uml::UmlMachine::new([TestNic::new(switch.socket("b"), 2)]).run_by(user).boot();
    for (from, to) in [(&a, &b), (&b, &a)] {
        from.ping(to.nic(0));
        TcpTransfer::start(from, to, &to.nic(0).ipv4()).finish();
        to.assert_unharmed();
    }

    let mut table: Vec<_> = switch.fdb().into_iter().map(|entry| (entry.mac, entry.port)).collect();
    table.sort();
    assert_eq!(table, [(a.nic(0).mac(), "a".to_owned()), (b.nic(0).mac(), "b".to_owned())]);
}

/// The users differ only if the tests run as root.
fn another_users_qemu_joins_by_group_or_by_listening_and_both_outlast_a_restart(rig: &Rig) {
    let user = UnixUser::unprivileged();
    let mut switch = rig.switch(&[&format!("a,group={}", group_name(user.gid)), "b,socket=connect"]);
    fs::set_permissions(switch.folder(), Permissions::from_mode(0o1777)).expect("the folder is ours");
    let socket = fs::metadata(switch.socket("a")).expect("the socket exists");
    assert_eq!(socket.gid(), user.gid);
    assert_eq!(socket.mode() & 0o022, 0o020, "the group may write to the socket, and the world may not");

    let listener = QemuMachine::new([TestNic::new(switch.socket("b"), 2).listening()]);
    let [a, b] = boot([plain(&switch, "a", 1).run_by(user), listener.run_by(user)]);
    a.ping(b.nic(0));

    switch.restart();
    a.ping(b.nic(0));
    TcpTransfer::start(&a, &b, &b.nic(0).ipv4()).finish();
    b.assert_unharmed();
}

fn group_name(gid: u32) -> String {
    let entry = Command::new("getent").args(["group", &gid.to_string()]).output().expect("getent runs").stdout;
    String::from_utf8_lossy(&entry).split_once(':').expect("the group has a name").0.to_owned()
}
