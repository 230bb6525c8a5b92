//! The command line and the control socket.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use vuswitch_suite::{PATIENCE, Rig, TestCase, TestSwitch, binary, eventually, tests};

use crate::support::*;

pub fn tests() -> Vec<TestCase> {
    tests![
        the_demo_verifies_frames_and_says_how_to_go_on,
        commands_find_the_default_control_socket_or_say_that_no_switch_runs,
        garbled_silent_and_oversized_clients_disturb_nothing,
        a_closed_pipe_ends_a_command_quietly,
        a_descriptor_limit_that_is_too_low_is_raised_or_explained,
    ]
}

fn the_demo_verifies_frames_and_says_how_to_go_on(rig: &Rig) {
    let demo = |flags: &[&str]| {
        let output = Command::new(binary()).args(["demo", "--strategy", &rig.strategy]).args(flags).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    };
    let report: Value = serde_json::from_str(&demo(&["--json"])).unwrap();
    assert!(report["frames"].as_u64() > Some(0) && report["swapped"].is_u64());
    assert_eq!((&report["lost"], &report["corrupt"]), (&json!(0), &json!(0)));
    let text = demo(&[]);
    for (words, times) in [("1514 B", 1), ("share=on", 2), (",reconnect", 2), (",mac=02:", 2)] {
        assert_eq!(text.matches(words).count(), times, "{words} in {text}");
    }
    let addresses: Vec<_> = text.split(",mac=").skip(1).map(|rest| &rest[..17]).collect();
    assert_ne!(addresses[0], addresses[1]);
}

fn commands_find_the_default_control_socket_or_say_that_no_switch_runs(rig: &Rig) {
    let folder = tempfile::tempdir().unwrap();
    let vuswitch = |arguments: &[&str]| {
        let mut command = Command::new(binary());
        command.args(arguments).env("XDG_RUNTIME_DIR", folder.path()).current_dir(folder.path());
        command
    };
    let nowhere = vuswitch(&["ports", "--control", "nowhere"]).output().unwrap();
    assert!(!nowhere.status.success() && String::from_utf8_lossy(&nowhere.stderr).contains("no switch is running"));

    let mut daemon =
        vuswitch(&["run", "--strategy", &rig.strategy, "--port", "a.sock"]).stderr(Stdio::null()).spawn().unwrap();
    let control = folder.path().join("vuswitch/control.sock");
    eventually("the control socket answers", || UnixStream::connect(&control).is_ok());
    let (mode, added) =
        (control.metadata().unwrap().permissions().mode(), vuswitch(&["port", "add", "b.sock"]).status());
    let second = vuswitch(&["run", "--port", "c.sock"]).output().unwrap();
    let sockets = ["a.sock", "b.sock", "c.sock"].map(|name| folder.path().join(name).exists());
    rustix::process::kill_process(rustix::process::Pid::from_child(&daemon), vuswitch_suite::Signal::TERM).unwrap();
    assert!(daemon.wait().unwrap().success() && added.unwrap().success());
    assert_eq!((mode & 0o777, sockets), (0o600, [true, true, false]));
    assert!(String::from_utf8_lossy(&second.stderr).contains("--control"));
}

fn ask(switch: &TestSwitch, request: &[u8]) -> Value {
    let mut socket = UnixStream::connect(switch.control()).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    // The switch may answer and hang up before it has read everything.
    let _ = socket.write_all(request).and_then(|()| socket.write_all(b"\n"));
    serde_json::from_str(&BufReader::new(socket).lines().next().unwrap().unwrap()).unwrap()
}

fn garbled_silent_and_oversized_clients_disturb_nothing(rig: &Rig) {
    let (switch, [mut a, mut b]) = network(rig, [split(), split()]);
    let half_spoken =
        |_| UnixStream::connect(switch.control()).inspect(|mut it| drop(it.write_all(b"{\"ver"))).unwrap();
    let _silent: Vec<_> = (0..300).map(half_spoken).collect();
    for (request, complaint) in [
        (&b"\xff\x00"[..], "one line of JSON"),
        (br#"{"version":2,"command":"ports"}"#, "version 1"),
        (br#"{"version":1,"command":"dance"}"#, "dance"),
        (br#"{"version":1,"command":"workers_remove","worker":-1}"#, "-1"),
        (&[b'['; 100_000], "one line of JSON"),
        (&vec![b' '; 5 << 20], "4 MiB"),
    ] {
        let answer = ask(&switch, request);
        assert!(answer["error"].as_str().is_some_and(|error| error.contains(complaint)), "{answer}");
    }
    assert_eq!(ask(&switch, br#"{"version":1,"command":"ports"}"#)["result"][1]["name"], "b");
    converse(&mut a, &mut b);
}

fn a_closed_pipe_ends_a_command_quietly(rig: &Rig) {
    let (switch, (reader, writer)) = (rig.switch(&["a"]), std::io::pipe().unwrap());
    drop(reader);
    let output =
        Command::new(binary()).args(["ports", "--control"]).arg(switch.control()).stdout(writer).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

fn a_descriptor_limit_that_is_too_low_is_raised_or_explained(rig: &Rig) {
    let folder = tempfile::tempdir().unwrap();
    let start = |limit: &str| {
        let mut command = Command::new("sh");
        command.args(["-c", &format!("ulimit {limit} 64 && exec \"$@\""), "sh"]).arg(binary());
        command.args(["run", "--strategy", &rig.strategy, "--control", "control"]).current_dir(folder.path());
        command
            .args((0..40).flat_map(|port| ["--port".to_owned(), port.to_string()]))
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let hard = start("-n").wait_with_output().unwrap();
    assert!(!hard.status.success() && String::from_utf8_lossy(&hard.stderr).contains("ulimit -n"), "{hard:?}");

    let mut soft = start("-Sn");
    eventually("the switch starts or fails", || {
        folder.path().join("control").exists() || soft.try_wait().unwrap().is_some()
    });
    rustix::process::kill_process(rustix::process::Pid::from_child(&soft), vuswitch_suite::Signal::TERM).unwrap();
    assert!(soft.wait().unwrap().success());
}
