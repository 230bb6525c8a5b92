//! A request that waits for a setter or a front end holds up no other.
//!
//! Each test looks only at the order of the answers. The switch gives up waiting after a while, so a try on a slow
//! machine may prove nothing, and is then repeated. A switch that answers in turn fails every try.

use std::io::{BufRead, BufReader, IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg, sockopt};
use serde_json::{Value, json};
use vuswitch_suite::{PATIENCE, Rig, Signal, TestSwitch, eventually};

use crate::{external, external_setter, join_alone, signal, switch};

fn send(switch: &TestSwitch, mut request: Value) -> UnixStream {
    let mut socket = UnixStream::connect(switch.control()).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    request["version"] = 1.into();
    socket.write_all(format!("{request}\n").as_bytes()).unwrap();
    socket
}

#[track_caller]
fn expect_success(socket: UnixStream) {
    let line = BufReader::new(socket).lines().next().unwrap().unwrap();
    assert!(line.starts_with(r#"{"result""#), "{line}");
}

fn is_answered(socket: impl AsFd) -> bool {
    poll(&mut [PollFd::new(&socket, PollFlags::IN)], Some(&Timespec::default())).unwrap() == 1
}

fn make_other_requests(switch: &TestSwitch) {
    expect_success(send(switch, json!({ "command": "port_set", "name": "b", "settings": ["mtu=1400"] })));
    expect_success(send(switch, json!({ "command": "fdb" })));
}

#[test]
fn a_stopped_setter_holds_up_only_the_requests_that_need_it() {
    for request in [
        json!({ "command": "ports" }),
        json!({ "command": "doctor" }),
        json!({ "command": "port_set", "name": "a", "settings": ["mtu=1400"] }),
    ] {
        eventually("other requests overtake it", || {
            let switch = switch(&["a", "b"]);
            let (_guest, setter) = join_alone(&switch, "a");
            stop(setter);
            let waiting = send(&switch, request.clone());
            make_other_requests(&switch);
            let is_overtaken = !is_answered(&waiting);
            signal(setter, Signal::CONT);
            expect_success(waiting);
            is_overtaken
        });
    }
}

#[test]
fn a_stopped_external_setter_that_may_have_a_guest_holds_up_no_other_request() {
    eventually("other requests overtake it", || {
        let switch = switch(&[&external("a"), "b"]);
        let (setter, _connection) = external_setter(&switch, "a");
        switch.wait_for_state("a", "connected");
        stop(setter.id());
        let waiting = send(&switch, json!({ "command": "port_set", "name": "a", "settings": ["disable=packed"] }));
        make_other_requests(&switch);
        let is_overtaken = !is_answered(&waiting);
        signal(setter.id(), Signal::CONT);
        is_overtaken
    });
}

#[test]
fn a_change_that_waits_for_a_setter_is_answered_before_an_upgrade_or_a_stop() {
    for is_upgrade in [true, false] {
        let switch = switch(&["a", "b"]);
        let (_guest, setter) = join_alone(&switch, "a");
        stop(setter);
        let waiting = send(&switch, json!({ "command": "port_set", "name": "a", "settings": ["vlan=3"] }));
        switch.wait_for_log(&["port a: set"]);
        match is_upgrade {
            true => expect_success(send(&switch, json!({ "command": "upgrade" }))),
            false => switch.signal(Signal::TERM),
        }
        expect_success(waiting);
        signal(setter, Signal::CONT);
    }
}

fn stop(pid: u32) {
    signal(pid, Signal::STOP);
    eventually("every thread has stopped", || {
        let mut tasks = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
        tasks.all(|task| std::fs::read_to_string(task.path().join("stat")).is_ok_and(|stat| stat.contains(") T ")))
    });
}

#[test]
fn forty_scrapes_hold_up_no_request() {
    eventually("other requests overtake the scrapes", || {
        let mut switch = Rig { strategy: "s2h".to_owned() }.unstarted_switch(&["a", "b"]);
        switch.flags(&["--metrics", ":0"]).start();
        let line = switch.wait_for_log(&["metrics are at"]);
        let address = line.split('/').nth(2).unwrap();
        let (_guest, setter) = join_alone(&switch, "a");
        stop(setter);
        let scrape = |_| {
            let mut socket = TcpStream::connect(address).unwrap();
            socket.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
            socket
        };
        let scrapes: Vec<_> = (0..40).map(scrape).collect();
        make_other_requests(&switch);
        let are_overtaken = !scrapes.iter().any(is_answered);
        signal(setter, Signal::CONT);
        for mut socket in scrapes {
            let mut page = String::new();
            socket.read_to_string(&mut page).unwrap();
            assert!(page.contains("vuswitch_port_frames_total"), "{page}");
        }
        are_overtaken
    });
}

/// A socket whose last `close` blocks for as long as its peer, which comes second, reads nothing.
fn lingering_socket() -> [TcpStream; 2] {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    sockopt::set_socket_linger(&socket, Some(Duration::from_secs(60))).unwrap();
    socket.set_nonblocking(true).unwrap();
    while socket.write(&[0; 1 << 16]).is_ok() {}
    [socket, listener.accept().unwrap().0]
}

#[test]
fn a_front_end_that_delays_its_ports_stop_holds_up_only_the_removal() {
    eventually("other requests overtake the removal", || {
        let switch = switch(&["a,strategy=copy", "b"]);
        let front_end = UnixStream::connect(switch.socket("a")).unwrap();
        switch.wait_for_state("a", "connected");
        let [lingering, _peer] = lingering_socket();
        let descriptors = [lingering.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        ancillary.push(SendAncillaryMessage::ScmRights(&descriptors));
        // The switch stands still, so that its copy of the descriptor is the last.
        stop(switch.pid().as_raw_pid() as u32);
        let get_features = [1u32, 1, 0].map(u32::to_ne_bytes);
        sendmsg(&front_end, &[IoSlice::new(get_features.as_flattened())], &mut ancillary, SendFlags::empty()).unwrap();
        drop(lingering);
        switch.signal(Signal::CONT);

        let removal = send(&switch, json!({ "command": "port_remove", "name": "a" }));
        eventually("the socket is gone", || !switch.socket("a").exists());
        make_other_requests(&switch);
        expect_success(send(&switch, json!({ "command": "port_add", "spec": switch.socket("a") })));
        let is_overtaken = !is_answered(&removal);
        expect_success(removal);
        is_overtaken && !switch.log_lines(&["delays the disconnection"]).is_empty()
    });
}
