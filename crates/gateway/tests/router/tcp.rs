//! The corners of TCP that a real stack seldom shows.

use std::io::ErrorKind;
use std::time::Duration;

use vuswitch_gateway::ToGateway;

use crate::lab::*;
use crate::peer::*;

const SERVER: &str = "192.0.2.1:80";
const SECOND: Duration = Duration::from_secs(1);

fn connected() -> (RouterLab, ScriptedPeer, Shared<FakeStream>) {
    let mut lab = RouterLab::new("");
    let mut peer = ScriptedPeer::new(1, 5000, SERVER);
    let stream = peer.connect(&mut lab).unwrap();
    (lab, peer, stream)
}

fn flags(lab: &mut RouterLab) -> Vec<String> {
    segments(lab).into_iter().map(|segment| segment.flags).collect()
}

#[test]
fn a_syn_is_answered_once_the_host_has_connected_however_often_it_comes() {
    for server in [SERVER, "[2001:db8::1]:80"] {
        let mut lab = RouterLab::new("");
        let syn = ScriptedPeer::new(1, 5000, server).frame("S", b"");
        (0..3).for_each(|_| lab.send(1, &syn));
        lab.pass(SECOND);
        assert!(flags(&mut lab).is_empty());
        let [stream] = &lab.host.borrow().streams.clone()[..] else { panic!("one connection") };
        assert_eq!(stream.borrow().to, server.parse().ok());
        at_far_end(&mut lab, stream, |_| {});
        lab.send(1, &syn);
        assert_eq!(flags(&mut lab), ["SA"]);
        lab.pass(40 * SECOND);
        assert!(stream.borrow().is_aborted, "a handshake that is never finished ends");
    }
}

#[test]
fn a_failure_to_connect_becomes_a_reset_or_an_icmp_error() {
    for (error, protocol) in [(libc::ECONNREFUSED, 6), (libc::EHOSTUNREACH, 1), (libc::ETIMEDOUT, 1)] {
        let mut lab = RouterLab::new("");
        ScriptedPeer::new(1, 5000, SERVER).send(&mut lab, "S", b"");
        let stream = lab.host.borrow().streams[0].clone();
        at_far_end(&mut lab, &stream, |far| far.connect_error = Some(error));
        assert_eq!(lab.frames().iter().map(|frame| frame[23]).collect::<Vec<_>>(), [protocol]);
        assert!(stream.borrow().is_closed);
    }
}

#[test]
fn a_fin_comes_only_after_the_data_and_again_if_it_is_lost() {
    let (mut lab, mut peer, stream) = connected();
    peer.window = 1000;
    peer.send(&mut lab, "A", b"");
    at_far_end(&mut lab, &stream, |far| {
        far.unread.extend([7; 1500]);
        far.end = Some(None);
    });
    let first = segments(&mut lab);
    assert!(peer.take(&first).len() == 1000 && first.iter().all(|it| it.flags == "A"));
    peer.send(&mut lab, "A", b"");
    let lost = segments(&mut lab);
    assert_eq!((&*lost[0].flags, lost[0].payload.len()), ("AF", 500));
    lab.pass(SECOND / 4);
    assert_eq!(segments(&mut lab), lost);
}

#[test]
fn a_half_close_lasts_either_way_and_costs_no_turns() {
    let (mut lab, mut peer, stream) = connected();
    at_far_end(&mut lab, &stream, |far| far.end = Some(None));
    peer.take(&segments(&mut lab));
    peer.send(&mut lab, "A", b"");
    lab.pass(500 * SECOND);
    peer.send(&mut lab, "AF", b"late");
    assert!(stream.borrow().written == b"late" && stream.borrow().is_closed && !stream.borrow().is_aborted);

    let (mut lab, mut peer, stream) = connected();
    peer.send(&mut lab, "AF", b"");
    assert!(stream.borrow().is_shut_down);
    lab.pass(500 * SECOND);
    at_far_end(&mut lab, &stream, |far| far.unread.extend(b"late"));
    assert_eq!(peer.take(&segments(&mut lab)), b"late");
}

#[test]
fn a_window_that_shrinks_to_zero_is_probed_until_it_opens() {
    let (mut lab, mut peer, stream) = connected();
    let file: Vec<u8> = (0..=250).cycle().take(20_000).collect();
    at_far_end(&mut lab, &stream, |far| far.unread.extend(&file));
    lab.frames();
    peer.window = 0;
    for _ in 0..200 {
        peer.send(&mut lab, "A", b"");
        lab.pass(SECOND);
    }
    let probes = segments(&mut lab);
    assert!((5..100).contains(&probes.len()) && probes.iter().all(|it| it.payload.len() <= 1), "{probes:?}");
    peer.window = 3000;
    let mut received = Vec::new();
    for _ in 0..50 {
        peer.send(&mut lab, "A", b"");
        lab.pass(SECOND);
        received.extend(peer.take(&segments(&mut lab)));
    }
    assert!(received == file, "{} bytes", received.len());
}

#[test]
fn keep_alives_are_answered_and_a_guest_that_answers_none_is_given_up() {
    let (mut lab, mut peer, stream) = connected();
    peer.number = peer.number.wrapping_sub(1);
    lab.send(1, &peer.frame("A", b""));
    assert_eq!(flags(&mut lab), ["A"]);
    lab.pass(3600 * SECOND);
    assert!(!flags(&mut lab).is_empty() && !stream.borrow().is_closed);
    lab.pass(3700 * SECOND);
    assert!(stream.borrow().is_aborted);
}

#[test]
fn a_reset_from_either_side_reaches_the_other_after_the_data_before_it() {
    let (mut lab, mut peer, stream) = connected();
    peer.send(&mut lab, "AR", b"");
    assert!(stream.borrow().is_aborted && stream.borrow().is_closed);

    let (mut lab, mut peer, stream) = connected();
    at_far_end(&mut lab, &stream, |far| {
        far.unread.extend(b"too large");
        far.end = Some(Some(ErrorKind::ConnectionReset));
    });
    assert_eq!(peer.take(&segments(&mut lab)), b"too large");
    peer.send(&mut lab, "A", b"");
    assert_eq!(flags(&mut lab), ["AR"]);
}

#[test]
fn a_segment_of_an_unknown_flow_is_reset_and_another_guest_cannot_join_a_known_one() {
    let (mut lab, peer, stream) = connected();
    let mut intruder = ScriptedPeer { guest: 2, ..peer };
    intruder.send(&mut lab, "A", b"forged");
    intruder.send(&mut lab, "R", b"");
    assert_eq!(flags(&mut lab), ["R"]);
    assert!(stream.borrow().written.is_empty() && !stream.borrow().is_closed);
}

#[test]
fn a_reader_that_stalls_past_the_end_of_the_connection_gets_every_byte() {
    let (mut lab, mut peer, stream) = connected();
    at_far_end(&mut lab, &stream, |far| {
        far.is_stalled = true;
        far.end = Some(None);
    });
    peer.take(&segments(&mut lab));
    (0..10).for_each(|round| peer.send(&mut lab, "A", &[round; 50_000]));
    peer.send(&mut lab, "AF", b"");
    lab.pass(100 * SECOND);
    assert!(!stream.borrow().is_shut_down);
    at_far_end(&mut lab, &stream, |far| far.is_stalled = false);
    let far = stream.borrow();
    assert!(far.written == (0..10).flat_map(|round| [round; 50_000]).collect::<Vec<_>>());
    assert!(far.is_closed && !far.is_aborted);
}

#[test]
fn bytes_behind_a_gap_outlast_the_release_of_idle_memory() {
    let (mut lab, mut peer, stream) = connected();
    let first = peer.frame("A", &[1; 9000]);
    peer.number = peer.number.wrapping_add(9000);
    peer.send(&mut lab, "A", &[2; 9000]);
    lab.pass(5 * SECOND);
    lab.send(1, &first);
    assert!(stream.borrow().written == [[1; 9000], [2; 9000]].concat());
}

#[test]
fn a_guest_whose_uploads_are_stalled_is_refused_at_its_quota_and_others_are_not() {
    let mut lab = RouterLab::new("");
    let stall = |port| {
        let mut peer = ScriptedPeer::new(1, port, SERVER);
        let stream = peer.connect(&mut lab)?;
        stream.borrow_mut().is_stalled = true;
        // The last byte of the window counts as all of it.
        peer.number = peer.number.wrapping_add(if port <= 128 { 1 << 20 } else { 1 << 16 } - 1);
        peer.send(&mut lab, "A", b"x");
        lab.frames();
        Some(())
    };
    assert!((1500..2500).contains(&(1..10_000).map_while(stall).count()));
    assert_eq!(flags(&mut lab), ["AR"]);
    assert!(ScriptedPeer::new(2, 1, SERVER).connect(&mut lab).is_some());
}

#[test]
fn a_change_of_rules_ends_only_the_connections_that_it_forbids() {
    let (mut lab, _, web) = connected();
    let ssh = ScriptedPeer::new(1, 5001, "192.0.2.1:22").connect(&mut lab).unwrap();
    lab.obey(ToGateway::Configure { serial: 1, setup: setup("allow-to=192.0.2.0/24:22") });
    assert_eq!(flags(&mut lab), ["AR"]);
    assert!(web.borrow().is_aborted && !ssh.borrow().is_closed);
    lab.obey(ToGateway::Forget { ports: vec!["g1".to_owned()] });
    assert!(ssh.borrow().is_aborted);
}

#[test]
fn one_selective_acknowledgement_has_every_gap_filled_at_once_and_only_once() {
    let (mut lab, mut peer, stream) = connected();
    let file: Vec<u8> = (0..=250).cycle().take(20_000).collect();
    at_far_end(&mut lab, &stream, |far| far.unread.extend(&file));
    lab.frames();
    peer.acknowledged = peer.acknowledged.wrapping_add(1460);
    peer.beyond_gap = Some((peer.acknowledged.wrapping_add(1460), peer.acknowledged.wrapping_add(5000)));
    peer.send(&mut lab, "A", b"");
    let repair = segments(&mut lab);
    peer.send(&mut lab, "A", b"");
    assert!(segments(&mut lab).is_empty() && peer.take(&repair) == file[1460..]);
}

#[test]
fn a_connection_from_a_link_local_address_is_refused_at_once() {
    let mut lab = RouterLab::new("");
    let mut peer = ScriptedPeer::new(1, 5000, "[2001:db8::1]:80");
    peer.ends[0] = "[fe80::11]:5000".parse().unwrap();
    peer.send(&mut lab, "S", b"");
    assert!(lab.frames()[0][54..56] == [1, 2] && lab.host.borrow().streams.is_empty());
}

#[test]
fn a_segment_beyond_the_buffer_is_ignored_right_after_the_handshake_too() {
    let (mut lab, mut peer, stream) = connected();
    lab.send(1, &ScriptedPeer { number: peer.number.wrapping_add(1 << 20), ..peer }.frame("A", b"far"));
    peer.send(&mut lab, "A", b"near");
    assert_eq!(stream.borrow().written, b"near");
}
