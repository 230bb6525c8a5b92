//! What s2h promises beyond the suite that every strategy passes.

mod garbage;
mod homes;
mod isolation;
mod mocks;
mod reaping;
mod requests;
mod settings;
#[expect(dead_code, reason = "the shared suite uses the rest")]
#[path = "../black_box/support.rs"]
mod support;
mod tenants;

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};
use vuswitch_guest_driver::Guest;
use vuswitch_suite::qemu::{ChildConsole, UnixUser};
use vuswitch_suite::{Rig, TestSwitch, binary, eventually_some};

use support::{join, split};

fn switch(ports: &[&str]) -> TestSwitch {
    Rig { strategy: "s2h".to_owned() }.switch(ports)
}

/// Connects a guest whose port has a setter to itself, and returns that process too.
fn join_alone(switch: &TestSwitch, port: &str) -> (Guest, u32) {
    let before = switch.children();
    let guest = join(switch, port, split());
    let new: Vec<_> = switch.children().into_iter().filter(|pid| !before.contains(pid)).collect();
    assert_eq!(new.len(), 1, "port {port} gets one new setter");
    (guest, new[0])
}

fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

fn set(switch: &TestSwitch, port: &str, setting: &str) {
    let output = switch.command(&["port", "set", port, setting]);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

/// The spec of a port for `external_setter`.
fn external(port: &str) -> String {
    format!("{port},setter=external,group={}", UnixUser::unprivileged().gid)
}

/// Runs `vuswitch setter` for a port, under another user if the tests run as root, and connects to it.
fn external_setter(switch: &TestSwitch, port: &str) -> (ChildConsole, UnixStream) {
    let file = |suffix: &str| switch.folder().join(format!("{port}-{suffix}"));
    fs::set_permissions(switch.folder(), Permissions::from_mode(0o1777)).unwrap();
    // That user may be unable to reach the target folder.
    assert!(Command::new("install").arg(binary()).arg(file("setter")).status().unwrap().success());
    let mut command = Command::new(file("setter"));
    command.arg("setter").arg("--switch").arg(switch.socket(port)).arg("--socket").arg(file("vm.sock"));
    let setter = ChildConsole::spawn(command.stderr(File::create(file("log")).unwrap()), UnixUser::unprivileged());
    (setter, eventually_some("the setter listens", || UnixStream::connect(file("vm.sock")).ok()))
}
