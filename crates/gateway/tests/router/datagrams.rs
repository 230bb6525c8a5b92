//! UDP and names.

use std::net::SocketAddr;
use std::time::Duration;

use vuswitch_gateway::{ResolverFiles, ToGateway};

use crate::lab::*;
use crate::peer::ScriptedPeer;

fn at(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

fn reply(lab: &mut RouterLab, socket: usize, from: &str, payload: &[u8]) -> Vec<Vec<u8>> {
    let socket = lab.host.borrow().sockets[socket].clone();
    socket.borrow_mut().unread.push_back((at(from), payload.to_vec()));
    let token = socket.borrow().token;
    lab.wake(token);
    lab.frames().into_iter().filter(|frame| frame[12..14] == [8, 0]).map(|frame| frame[42..].to_vec()).collect()
}

#[test]
fn one_socket_serves_all_peers_and_only_they_are_heard_until_it_is_idle() {
    let mut lab = RouterLab::new("");
    for peer in ["192.0.2.1:3478", "192.0.2.2:3478"] {
        lab.send(1, &datagram(1, at("10.0.2.15:7"), at(peer), b"hello"));
    }
    assert_eq!(lab.host.borrow().sockets.iter().map(|it| it.borrow().sent.len()).collect::<Vec<_>>(), [2]);
    assert_eq!(lab.host.borrow().sockets[0].borrow().sent[0].1, 63);
    assert_eq!(reply(&mut lab, 0, "192.0.2.1:3478", b"yes"), [b"yes"]);
    assert!(
        reply(&mut lab, 0, "192.0.2.1:3479", b"no").is_empty()
            && reply(&mut lab, 0, "192.0.2.3:3478", b"no").is_empty()
    );
    lab.pass(Duration::from_secs(170));
    assert!(reply(&mut lab, 0, "192.0.2.2:3478", b"too late").is_empty());
    assert_eq!(reply(&mut lab, 0, "192.0.2.1:3478", b"yes"), [b"yes"]);
    lab.pass(Duration::from_secs(182));
    assert!(reply(&mut lab, 0, "192.0.2.1:3478", b"too late").is_empty());
}

#[test]
fn a_guest_at_its_quota_of_sockets_is_refused_and_shuts_nobody_out() {
    let mut lab = RouterLab::new("");
    for port in 1..=4400 {
        lab.send(1, &datagram(1, SocketAddr::from(([10, 0, 2, 15], port)), at("192.0.2.1:9"), b""));
    }
    assert_eq!(lab.frames().iter().filter(|frame| frame[34..36] == [3, 13]).count(), 4400 - 4096);
    lab.send(2, &datagram(2, at("10.0.2.16:7"), at("192.0.2.1:9"), b""));
    assert_eq!(lab.host.borrow().sockets.len(), 4097);
}

pub fn encoded(name: &str) -> Vec<u8> {
    name.split('.').chain([""]).flat_map(|label| [&[label.len() as u8], label.as_bytes()].concat()).collect()
}

pub fn query(name: &str) -> Vec<u8> {
    [&[0xab, 0xcd, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0][..], &encoded(name), &[0, 1, 0, 1], b"smuggled"].concat()
}

/// Returns what has left the host for it.
fn ask(lab: &mut RouterLab, name: &str) -> Option<Vec<u8>> {
    let before = lab.host.borrow().sockets.len();
    lab.obey(ToGateway::Resolver(ResolverFiles { servers: vec![at("192.0.2.53:53")], hosts: None }));
    lab.send(1, &datagram(1, at("10.0.2.101:7"), at("10.0.2.3:53"), &query(name)));
    Some(lab.host.borrow().sockets.get(before)?.borrow().sent[0].2.clone())
}

#[test]
fn only_a_listed_name_leaves_the_host_and_its_answer_opens_its_addresses_to_that_guest_for_a_while() {
    let mut lab = RouterLab::new("allow-to=*.example.org:443");
    assert_eq!(ask(&mut lab, "example.com"), None);
    assert_eq!(lab.frames()[0][42 + 3] & 0xf, 5);

    let asked = ask(&mut lab, "WWW.example.org").unwrap();
    assert_eq!(asked[12..], [&encoded("www.example.org")[..], &[0, 1, 0, 1]].concat());
    let record = |name, kind, data: &[u8]| {
        [&encoded(name)[..], &[0, kind, 0, 1, 0, 0, 0, 5, 0, data.len() as u8], data].concat()
    };
    let records = [
        record("www.example.org", 5, &encoded("cdn.net")),
        record("cdn.net", 1, &[192, 0, 2, 1]),
        record("cdn.net", 1, &[192, 168, 0, 1]),
        record("other.net", 1, &[192, 0, 2, 2]),
    ];
    let answer = |id: &[u8]| [id, &[0x81, 0x80, 0, 1, 0, 4, 0, 0, 0, 0], &asked[12..], &records.concat()].concat();
    assert!(reply(&mut lab, 0, "192.0.2.53:53", &answer(&[!asked[0], asked[1]])).is_empty());
    assert!(reply(&mut lab, 0, "192.0.2.54:53", &answer(&asked[..2])).is_empty());
    let [got] = &reply(&mut lab, 0, "192.0.2.53:53", &answer(&asked[..2]))[..] else { panic!("one answer") };
    assert!(got.starts_with(&[0xab, 0xcd]) && got[12..].starts_with(b"\x03WWW"));

    let mut port = 0;
    let mut opens = |lab: &mut RouterLab, guest, to| {
        port += 1;
        ScriptedPeer::new(guest, port, to).connect(lab).is_some()
    };
    lab.pass(Duration::from_secs(59));
    assert!(opens(&mut lab, 1, "192.0.2.1:443") && ask(&mut lab, "cdn.net").is_some());
    for (guest, to) in [(2, "192.0.2.1:443"), (1, "192.0.2.1:80"), (1, "192.0.2.2:443"), (1, "192.168.0.1:443")] {
        assert!(!opens(&mut lab, guest, to), "{guest} {to}");
    }
    lab.pass(Duration::from_secs(2));
    assert!(!opens(&mut lab, 1, "192.0.2.1:443"));
}
