//! What holds for every kind of host port: policy, the config and state files, captures and metrics.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use vuswitch_guest_driver::Mac;
use vuswitch_suite::{Rig, Signal, TestCase, TestSwitch, eventually, tests};

use crate::host::*;
use crate::stream::{StreamClient, framed};
use crate::support::*;

pub fn all() -> Vec<TestCase> {
    tests![
        a_guests_spanning_tree_leaves_only_on_a_wire,
        vlans_captures_and_metrics_work_as_for_guests,
        host_ports_come_from_the_config_and_stay_in_the_state_file,
    ]
}

const SPANNING_TREES: [Mac; 2] = [[0x01, 0x80, 0xc2, 0, 0, 0], [0x01, 0x00, 0x0c, 0xcc, 0xcc, 0xcd]];

fn a_guests_spanning_tree_leaves_only_on_a_wire(rig: &Rig) {
    isolate();
    add_nic(1);
    let switch = rig.switch(&["a", "b", "tap:t0", "xdp:nic", "stream:s"]);
    let [mut a, mut b] = ["a", "b"].map(|port| join(&switch, port, split()));
    let (cables, mut peer) = (["t0", "far"].map(RawSocket::on), StreamClient::join(&switch, "s"));
    for address in SPANNING_TREES {
        // In one batch, where floods are gathered.
        let frames = [BROADCAST, address, BROADCAST].map(|to| frame(to, a.mac, 60));
        frames.iter().for_each(|frame| assert!(a.tx().push(Default::default(), frame).unwrap()));
        a.tx().ring.publish();
        frames.iter().for_each(|frame| b.expect(frame));
        for frame in [&frames[0], &frames[2]] {
            cables.iter().for_each(|cable| cable.expect(frame));
            assert_same(&peer.next_frame(), frame);
        }
        let emulated = frame(address, NOBODY, 60);
        peer.0.write_all(&framed(&emulated)).unwrap();
        [&mut a, &mut b].into_iter().for_each(|guest| guest.expect(&emulated));

        // The network's own passes, or it could not see a loop through two uplinks.
        let upstream = cables[0].say(address, 60);
        cables[1].expect(&upstream);
        assert_same(&peer.next_frame(), &upstream);
        [&mut a, &mut b].into_iter().for_each(|guest| guest.expect(&upstream));
    }
    switch.succeed(&["port", "set", "t0", "peer=a", "direct=on"]);
    cables[0].expect(&a.say(SPANNING_TREES[0], 60));
}

/// A capture of `port` must show a frame that `carry` passes through it.
pub fn expect_capture(switch: &TestSwitch, port: &str, mut carry: impl FnMut(&[u8])) {
    let (file, bytes) = (switch.folder().join("capture"), frame(BROADCAST, OUTSIDE, 200));
    std::thread::scope(|scope| {
        let arguments = ["capture", port, "--count", "1", "--write", file.to_str().unwrap()];
        let capture = scope.spawn(move || switch.succeed(&arguments));
        eventually("the capture has its frame", || {
            carry(&bytes);
            capture.is_finished()
        });
    });
    assert!(fs::read(file).unwrap().windows(bytes.len()).any(|window| window == bytes));
}

fn vlans_captures_and_metrics_work_as_for_guests(rig: &Rig) {
    isolate();
    let mut switch = rig.unstarted_switch(&["a,vlan=10", "stream:s,trunk=10", "tap:t0,vlan=20"]);
    switch.flags(&["--metrics", "127.0.0.1:9464"]).start();
    let (mut a, mut peer, cable) = (join(&switch, "a", split()), StreamClient::join(&switch, "s"), RawSocket::on("t0"));
    let sent = a.say(BROADCAST, 60);
    assert_same(&peer.next_frame(), &tagged(&sent, &[0x8100, 10]));
    switch.succeed(&["port", "set", "t0", "vlan=10"]);
    cable.converse(&mut a, &[60]);
    assert_eq!(learned_on(&switch, OUTSIDE).as_deref(), Some("t0"));

    let (mut http, mut page) = (TcpStream::connect("127.0.0.1:9464").unwrap(), String::new());
    http.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    http.read_to_string(&mut page).unwrap();
    assert!(page.contains(r#"vuswitch_port_state{port="t0",state="up",strategy="tap"} 1"#), "{page}");
    assert!(page.contains(r#"vuswitch_port_frames_total{direction="rx",port="t0"} 1"#), "{page}");
    expect_capture(&switch, "t0", |bytes| cable.send(bytes));
}

fn host_ports_come_from_the_config_and_stay_in_the_state_file(rig: &Rig) {
    isolate();
    add_nic(1);
    let mut switch = rig.unstarted_switch(&[]);
    let [config, state] = ["config.toml", "state.json"].map(|name| switch.folder().join(name).display().to_string());
    let kept = "[[port]]\npath = 'tap:t0'\nqueues = 2\n[[port]]\npath = 'stream:s.sock'\n";
    fs::write(&config, kept).unwrap();
    switch.flags(&["--config", &config, "--state", &state]).start();
    switch.succeed(&["port", "add", "xdp:nic,name=uplink"]);
    assert!(switch.refuse(&["port", "set", "uplink", "tenant=t"]).contains("not of xdp ports"));
    sh("ip address add 192.0.2.2/24 dev t0");

    fs::write(&config, format!("{kept}[[port]]\npath = 'nat'\nforward = ['2222:22', 'udp:5353:53']\n")).unwrap();
    switch.signal(Signal::HUP);
    switch.wait_for_log(&["reloaded"]);
    assert!(sh("ip address show t0").contains("192.0.2.2"), "a reload leaves the device alone");
    switch.restart();
    for (port, state) in [("t0", "up"), ("s", "waiting"), ("nat", "up"), ("uplink", "up")] {
        switch.wait_for_state(port, state);
    }
    StreamClient::join(&switch, "s");
}
