//! Stream ports.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use vuswitch_suite::{PATIENCE, Rig, TestCase, TestSwitch, eventually, tests};

use crate::host::*;
use crate::support::*;

pub fn all() -> Vec<TestCase> {
    tests![
        frames_cross_however_they_are_cut_and_half_of_one_lasts_through_an_upgrade,
        a_peer_that_does_not_read_holds_up_nobody_and_then_gets_whole_frames,
        a_bad_length_ends_that_connection_alone,
    ]
}

pub struct StreamClient(pub UnixStream);

pub fn framed(frame: &[u8]) -> Vec<u8> {
    [&(frame.len() as u32).to_be_bytes(), frame].concat()
}

impl StreamClient {
    pub fn join(switch: &TestSwitch, port: &str) -> Self {
        let socket = dial(switch, port);
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        // A frame that is counted was read by the source, which starts last.
        let before = switch.port(port).dropped("runt");
        (&socket).write_all(&framed(&[])).unwrap();
        expect_drops(switch, port, "runt", before + 1);
        Self(socket)
    }

    #[track_caller]
    pub fn next_frame(&mut self) -> Vec<u8> {
        let mut len = [0; 4];
        self.0.read_exact(&mut len).expect("a frame arrives");
        let mut bytes = vec![0; u32::from_be_bytes(len).min(70_000) as usize];
        self.0.read_exact(&mut bytes).expect("all of it arrives");
        bytes
    }
}

fn frames_cross_however_they_are_cut_and_half_of_one_lasts_through_an_upgrade(rig: &Rig) {
    isolate();
    let switch = rig.switch(&["a", "stream:s"]);
    let (mut a, mut peer) = (join(&switch, "a", split().sending(9014)), StreamClient::join(&switch, "s"));
    let frames: Vec<_> = [9014, 14, 1514].into_iter().chain([60; 200]).map(|len| frame(a.mac, OUTSIDE, len)).collect();
    let bytes: Vec<_> = frames.iter().flat_map(|frame| framed(frame)).collect();
    for piece in [bytes.len(), 1001, 3] {
        bytes.chunks(piece).for_each(|piece| peer.0.write_all(piece).unwrap());
        frames.iter().for_each(|frame| a.expect(frame));
    }
    // One write, so the switch has read the half by the time that it delivers the whole.
    peer.0.write_all(&[&framed(&frames[1]), &bytes[..5000]].concat()).unwrap();
    a.expect(&frames[1]);
    upgrade(&switch);
    peer.0.write_all(&bytes[5000..]).unwrap();
    frames.iter().for_each(|frame| a.expect(frame));
    for len in [14, 9014, 42, 59, 61] {
        let mut sent = a.say(OUTSIDE, len);
        sent.resize(len.max(60), 0);
        assert_same(&peer.next_frame(), &sent);
    }
}

fn a_peer_that_does_not_read_holds_up_nobody_and_then_gets_whole_frames(rig: &Rig) {
    isolate();
    let switch = rig.switch(&["a", "b", "stream:s"]);
    let (mut a, mut peer) = (join(&switch, "a", split().sending(9014)), StreamClient::join(&switch, "s"));
    let sent: Vec<_> = (0..400).map(|_| a.say(OUTSIDE, 9001)).collect();
    a.wait_until_sent().unwrap();
    converse(&mut a, &mut join(&switch, "b", split()));
    let row = switch.wait_for_port("s", "has given up", |row| row.backlog_frames == 0);
    assert!(row.dropped("backlog_full") + row.dropped("backlog_expired") > 0, "{row:?}");
    eventually("the doctor knows", || diagnosis(&switch).contains("too slowly"));

    upgrade(&switch);
    // Nothing more is sent, so the switch must finish by itself what it has counted as delivered.
    sent[..row.tx_frames as usize].iter().for_each(|frame| assert_same(&peer.next_frame(), frame));
    let last = a.say(OUTSIDE, 60);
    assert_same(&peer.next_frame(), &last);
}

fn a_bad_length_ends_that_connection_alone(rig: &Rig) {
    isolate();
    let switch = rig.switch(&["a", "stream:s"]);
    let (mut a, resources) = (join(&switch, "a", split()), switch.resources());
    let mut peer = StreamClient::join(&switch, "s");
    let good = frame(a.mac, OUTSIDE, 60);
    peer.0.write_all(&[framed(&frame(a.mac, OUTSIDE, 69_000)), framed(&good), vec![0xff; 4]].concat()).unwrap();
    a.expect(&good);
    expect_drops(&switch, "s", "oversize", 1);
    switch.wait_for_log(&["port s", "4294967295 bytes", "-netdev stream"]);
    assert_eq!(peer.0.read(&mut [0]).unwrap(), 0);

    // What a peer wrote just before it left still arrives.
    StreamClient::join(&switch, "s").0.write_all(&framed(&good)).unwrap();
    a.expect(&good);
    switch.wait_for_state("s", "waiting");
    eventually("nothing is left of the connections", || switch.resources().descriptors <= resources.descriptors);
}
