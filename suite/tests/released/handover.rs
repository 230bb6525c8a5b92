//! What the release handed over in an upgrade. Blank stand-ins take the place of its descriptors and its children.

use std::fs::{self, File};
use std::io::{Seek, Write};
use std::net::TcpListener;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::io::fcntl_dupfd_cloexec;
use serde_json::{Value, json};
use vuswitch_suite::qemu::{ChildConsole, UnixUser};
use vuswitch_suite::{Rig, TestCase, TestSwitch, binary, tests};

use crate::host::{add_nic, isolate};
use crate::recordings::{assert_includes, assert_same_ports, moved, recorded, recorded_bytes};

/// Above every recorded descriptor.
const HANDOVER_DESCRIPTOR: RawFd = 200;
/// The frames that waited for the port `starved`.
const BACKLOG_FRAMES: u64 = 20;

pub fn all() -> Vec<TestCase> {
    tests![the_question_before_an_upgrade_gets_consent, a_handover_gives_every_port_its_settings_counters_and_backlog]
}

fn the_question_before_an_upgrade_gets_consent(rig: &Rig) {
    let switch = rig.unstarted_switch(&[]);
    let path = switch.folder().join("question.json");
    fs::write(&path, recorded("question.json", &switch)).unwrap();
    let output = Command::new(binary()).arg("can-take-over").stdin(File::open(path).unwrap()).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    assert_eq!(output.stdout, b"vuswitch can take over\n");
}

fn a_handover_gives_every_port_its_settings_counters_and_backlog(rig: &Rig) {
    isolate();
    add_nic(1);
    let switch = rig.unstarted_switch(&[]);
    let bytes = recorded_bytes("handover.bin");
    let (line, backlogs) = bytes.split_at(bytes.iter().position(|&byte| byte == b'\n').unwrap());
    let mut saved: Value = serde_json::from_str(&moved(str::from_utf8(line).unwrap(), &switch)).unwrap();
    // The switch kills the children that it is told of, so those must be no strangers.
    let child = ChildConsole::spawn(Command::new("sleep").arg("600"), UnixUser::current());
    replace_processes(&mut saved, child.id());
    let (_daemon, _peers) = take_over(&switch, &saved, backlogs);
    switch.wait_for_log(&["has taken over"]);

    let starved = switch.wait_for_port("starved", "gives its backlog up", |port| port.backlog_frames == 0);
    assert_eq!((&*starved.state, starved.dropped("backlog_expired")), ("up", 68 + BACKLOG_FRAMES));
    let old: Vec<_> = saved["ports"].as_array().unwrap().iter().map(row).collect();
    assert_same_ports(&switch, &old, &["socket", "settings"]);
    let new: Vec<Value> = switch.json("ports");
    // A setter's own counts are added to those of its port.
    for (new, old) in new.iter().zip(&old).filter(|(new, _)| new["strategy"] != "s2h") {
        assert_includes(new, old, &old["name"].to_string());
    }
    let learned: Vec<_> = switch.fdb().into_iter().map(|entry| (entry.port, entry.mac)).collect();
    for (port, mac) in [("stream", "02:00:00:00:00:0a"), ("child", "02:76:00:00:00:05")] {
        assert!(learned.contains(&(port.to_owned(), mac.to_owned())), "{learned:?}");
    }
    assert_eq!(switch.json::<Vec<Value>>("workers").len(), 2);
    assert_eq!(switch.log_lines(&["lost"]), [""; 0]);
    // A device's stand-in fails its first system call, which comes after all of its record was read.
    for line in switch.log_lines(&["anew"]) {
        assert!(line.contains("os error") && (line.contains("port tap0") || line.contains("port nic")), "{line}");
    }
}

/// What `ports --json` must show of a saved port.
fn row(saved: &Value) -> Value {
    let socket = saved["port"]["path"].as_str().unwrap();
    let (received, sent) = (&saved["received"], &saved["sent"]);
    json!({
        "name": socket.rsplit(['/', ':']).next().unwrap().trim_end_matches(".sock"),
        "socket": socket,
        "settings": saved["port"]["settings"],
        "rx_frames": received["frames"], "rx_bytes": received["bytes"],
        "tx_frames": sent["frames"], "tx_bytes": sent["bytes"],
    })
}

fn replace_processes(value: &mut Value, pid: u32) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| replace_processes(item, pid)),
        Value::Object(fields) => fields.iter_mut().for_each(|(key, field)| match key.as_str() {
            "pid" | "holder" => *field = pid.into(),
            _ => replace_processes(field, pid),
        }),
        _ => {}
    }
}

/// Starts today's binary as the release's `exec` would have. Also returns the other ends of its connections.
fn take_over(switch: &TestSwitch, saved: &Value, backlogs: &[u8]) -> (ChildConsole, Vec<OwnedFd>) {
    let mut handover = File::from(memfd_create("handover", MemfdFlags::CLOEXEC).unwrap());
    handover.write_all(&[saved.to_string().as_bytes(), backlogs].concat()).unwrap();
    handover.rewind().unwrap();
    let (mut descriptors, mut peers) = (vec![(HANDOVER_DESCRIPTOR, OwnedFd::from(handover))], Vec::new());
    for line in str::from_utf8(&recorded_bytes("descriptors.txt")).unwrap().lines() {
        let (kind, numbers) = line.split_once(": ").unwrap();
        for number in numbers.split(' ').map(|number| number.parse().unwrap()) {
            let is_control = saved["control"]["listener"] == number;
            let path = if is_control { switch.control() } else { switch.socket(&format!("stand-in-{number}")) };
            descriptors.push((number, stand_in(kind, &path, &mut peers)));
        }
    }
    let out_of_the_way = |(number, fd)| (number, fcntl_dupfd_cloexec(fd, HANDOVER_DESCRIPTOR + 1).unwrap());
    let descriptors: Vec<_> = descriptors.into_iter().map(out_of_the_way).collect();

    let question: Value = serde_json::from_str(&recorded("question.json", switch)).unwrap();
    let arguments = question["arguments"].as_array().unwrap()[1..].iter().map(|it| it.as_str().unwrap());
    let mut command = Command::new("bash");
    command.args(["-c", &format!(r#"VUSWITCH_HANDOVER=$$:{HANDOVER_DESCRIPTOR} exec "$0" "$@""#)]);
    command.arg(binary()).args(arguments).stderr(File::create(switch.folder().join("log")).unwrap());
    let place = move || {
        for (number, fd) in &descriptors {
            // SAFETY: the child is about to `exec`, and has no use for what had that number.
            unsafe { libc::dup2(fd.as_raw_fd(), *number) };
        }
        Ok(())
    };
    // SAFETY: the closure makes only system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(place) };
    (ChildConsole::spawn(&mut command, UnixUser::current()), peers)
}

fn stand_in(kind: &str, path: &std::path::Path, peers: &mut Vec<OwnedFd>) -> OwnedFd {
    if let Some(size) = kind.strip_prefix("memory ") {
        let memory = memfd_create("blank", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).unwrap();
        rustix::fs::ftruncate(&memory, size.parse().unwrap()).unwrap();
        fcntl_add_seals(&memory, SealFlags::SHRINK).unwrap();
        return memory;
    }
    let fd: OwnedFd = match kind {
        "listener" => UnixListener::bind(path).unwrap().into(),
        "tcp_listener" => TcpListener::bind("127.0.0.1:0").unwrap().into(),
        "eventfd" => eventfd(0, EventfdFlags::CLOEXEC).unwrap(),
        "connection" | "pipe" => {
            let (ours, theirs) = UnixStream::pair().unwrap();
            peers.push(ours.into());
            theirs.into()
        }
        _ => return File::open("/dev/null").unwrap().into(),
    };
    rustix::io::ioctl_fionbio(&fd, true).unwrap();
    fd
}
