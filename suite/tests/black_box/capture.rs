//! Captures, as tshark reads them.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, ChildStderr, Command, Stdio};

use rustix::process::{Pid, kill_process};
use vuswitch_suite::{Rig, Signal, TestCase, TestSwitch, binary, eventually, tests};

use crate::support::*;

pub fn tests() -> Vec<TestCase> {
    tests![
        tshark_reads_both_directions,
        a_slow_reader_loses_captured_frames_but_no_traffic,
        a_capture_ends_with_its_port,
        a_reader_that_stands_still_keeps_no_removed_port_alive,
    ]
}

/// Returns once the capture runs.
pub fn start(switch: &TestSwitch, arguments: &[&str]) -> (Child, BufReader<ChildStderr>) {
    let mut command = Command::new(binary());
    command.arg("capture").args(arguments).arg("--control").arg(switch.control()).current_dir(switch.folder());
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let (mut said, mut line) = (BufReader::new(child.stderr.take().unwrap()), String::new());
    said.read_line(&mut line).unwrap();
    assert!(line.contains("capturing"), "{line}");
    (child, said)
}

/// Reads all that it writes, and returns its numbers of frames captured and lost.
pub fn finish((child, mut said): (Child, BufReader<ChildStderr>)) -> [u64; 2] {
    let (output, mut summary) = (child.wait_with_output().unwrap(), String::new());
    said.read_to_string(&mut summary).unwrap();
    assert!(output.status.success(), "{summary}");
    summary.split(' ').filter_map(|word| word.parse().ok()).collect::<Vec<_>>().try_into().unwrap()
}

fn tshark_reads_both_directions(rig: &Rig) {
    // One tenant, so that under s2h the frames have a route past the switch.
    let switch = rig.switch(&["a,tenant=t", "b,tenant=t"]);
    let [mut a, mut b] = ["a", "b"].map(|port| join(&switch, port, split()));
    exchange(&mut a, &mut b, 100, 2000);
    let capture = start(&switch, &["a", "--write", "a.pcapng", "--count", "20"]);
    for _ in 0..15 {
        a.tell(&mut b, 61);
        b.tell(&mut a, 1514);
    }
    assert_eq!(finish(capture), [20, 0]);

    let fields = ["frame.interface_name", "frame.packet_flags_direction", "frame.len", "eth.src", "frame.time_epoch"];
    let mut tshark = Command::new("tshark");
    tshark.args(["-n", "-T", "fields", "-r"]).arg(switch.folder().join("a.pcapng"));
    let output = tshark.args(fields.into_iter().flat_map(|field| ["-e", field])).output().expect("tshark is installed");
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && text.lines().count() == 20, "{text}");
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    for (line, (direction, len, mac)) in text.lines().zip([(1, 61, a.mac), (2, 1514, b.mac)].into_iter().cycle()) {
        let (start, time) = line.rsplit_once('\t').unwrap();
        assert_eq!(start, format!("a\t0x0000000{direction}\t{len}\t{}", mac_text(mac)));
        assert!((0.0..600.0).contains(&(now - time.parse::<f64>().unwrap())), "{line}");
    }
}

fn a_slow_reader_loses_captured_frames_but_no_traffic(rig: &Rig) {
    let (switch, [mut a, mut b]) = network(rig, [split(), split()]);
    let seen = || Some(switch.port("a")).map(|port| port.rx_frames + port.tx_frames).unwrap();
    let (capture, before) = (start(&switch, &["a", "--write", "-"]), seen());
    exchange(&mut a, &mut b, 1500, 20_000);
    kill_process(Pid::from_child(&capture.0), Signal::INT).unwrap();
    let [captured, lost] = finish(capture);
    assert!(captured > 0 && lost > 0);
    assert_eq!(captured + lost, seen() - before);
}

fn a_capture_ends_with_its_port(rig: &Rig) {
    let switch = rig.switch(&["a"]);
    assert!(switch.refuse(&["capture", "b", "--write", "-"]).contains("no port"));
    let capture = start(&switch, &["a", "--write", "-"]);
    switch.succeed(&["port", "remove", "a"]);
    assert_eq!(finish(capture), [0, 0]);
}

fn a_reader_that_stands_still_keeps_no_removed_port_alive(rig: &Rig) {
    let (switch, [mut a, mut b]) = network(rig, [split(), split()]);
    switch.succeed(&["workers", "add"]);
    switch.succeed(&["port", "set", "a", "worker=1"]);
    let (capture, _said) = start(&switch, &["a", "--write", "-"]);
    exchange(&mut a, &mut b, 1500, 2000);
    switch.succeed(&["port", "remove", "a"]);
    eventually("its worker is free", || switch.command(&["workers", "remove", "1"]).status.success());
    capture.wait_with_output().unwrap();
}
