//! Runs each example.

use std::fs;
use std::process::Command;

use vuswitch_guest_driver::{Guest, GuestConfig, traffic};
use vuswitch_suite::qemu::{ChildConsole, GUEST_PATIENCE, UnixUser};
use vuswitch_suite::testpmd::Testpmd;
use vuswitch_suite::{Rig, eventually, eventually_some, within};

/// The number that the program's output starts with, and the output.
fn frames_reported_by(command: &mut Command) -> (u64, String) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let text = String::from_utf8(output.stdout).unwrap();
    (text.split(' ').next().unwrap().parse().unwrap(), text)
}

#[test]
fn a_vmm_embeds_the_switch() {
    let (frames, text) = frames_reported_by(&mut Command::new(env!("CARGO_BIN_EXE_embedded-switch")));
    assert!(frames >= 100_000 && text.ends_with(&format!("delivered {frames}\n")), "{text}");
}

#[test]
fn a_vmm_embeds_setters() {
    let switch = Rig { strategy: "s2h".into() }.switch(&["a,setter=external", "b,setter=external"]);
    let mut vmm = Command::new(env!("CARGO_BIN_EXE_embedded-setter"));
    let (frames, _) = frames_reported_by(vmm.args(["a", "b"].map(|port| switch.socket(port))));
    assert!(frames > 0 && switch.port("a").rx_frames + switch.port("b").rx_frames >= frames);
}

/// Fewer than a ring holds, so that none can be dropped, in each of several queues.
fn frames_from(port: u8, pairs: u8) -> Vec<Vec<Vec<u8>>> {
    let frame = |queue: u8, number: u8| {
        let header = [2, 0, 0, 0, 0, 2 - port, 2, 0, 0, 0, queue, 1 + port, 0x88, 0xb5];
        header.into_iter().chain((number..=255).cycle()).take(60 + 14 * usize::from(number)).collect()
    };
    (0..pairs).map(|queue| (0..100).map(|number| frame(queue, number)).collect()).collect()
}

#[test]
fn the_adapter_serves_dpdks_driver_and_then_another_front_end() {
    let folder = tempfile::tempdir().unwrap();
    let sockets = ["a.sock", "b.sock"].map(|name| folder.path().join(name));
    let backend = ChildConsole::spawn(Command::new(env!("CARGO_BIN_EXE_backend")).args(&sockets), UnixUser::current());

    for (pairs, options) in [(1, "in_order=1,mrg_rxbuf=1"), (2, "in_order=0,mrg_rxbuf=0")] {
        eventually("it listens", || {
            let table = fs::read_to_string("/proc/net/unix").unwrap();
            sockets.iter().all(|socket| socket.exists() && table.contains(socket.to_str().unwrap()))
        });
        let sent = [0, 1].map(|port| frames_from(port, pairs));
        let testpmd = Testpmd::start(sockets.clone(), &format!("queue_size=256,{options}"), &sent);
        testpmd.send();
        for (from, to) in [(0, 1), (1, 0)] {
            let mut expected = sent[from].concat();
            let all = || Some(testpmd.received(to).concat()).filter(|frames| frames.len() >= expected.len());
            let mut received = within(GUEST_PATIENCE, "every frame arrives", all);
            expected.sort();
            received.sort();
            assert!(received == expected, "frames changed with {options}");
        }
        drop(testpmd);
        sockets.iter().for_each(|_| _ = backend.read_until("fault: None"));
    }

    let join = |socket| eventually_some("it listens again", || Guest::connect(socket, GuestConfig::default()).ok());
    let [mut a, mut b] = sockets.each_ref().map(join);
    let report = traffic::exchange(&mut a, &mut b, 1514, std::time::Duration::from_millis(200)).unwrap();
    assert!(report.frames > 0 && report.lost + report.corrupt + report.foreign == 0, "{report:?}");
}
