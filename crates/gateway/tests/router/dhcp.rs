//! Who gets which address.

use std::net::Ipv4Addr;
use std::time::Duration;

use etherparse::PacketBuilder;
use vuswitch_gateway::{FromGateway, Refusal, RouterSetup, ToGateway};

use crate::lab::*;

const DISCOVER: u8 = 1;
const OFFER: u8 = 2;
const REQUEST: u8 = 3;
const ACK: u8 = 5;
const NAK: u8 = 6;
const RELEASE: u8 = 7;
const WAIT: Duration = Duration::from_millis(300);

pub fn message(mac: [u8; 6], kind: u8, wanted: Option<u8>) -> Vec<u8> {
    let mut body = [&[1, 1, 6, 0][..], &[0; 24], &mac, &[0; 202], &[99, 130, 83, 99, 53, 1, kind]].concat();
    body.extend(wanted.into_iter().flat_map(|last| [50, 4, 10, 0, 2, last]).chain([255]));
    let mut frame = Vec::new();
    PacketBuilder::ethernet2(mac, [0xff; 6]).ipv4([0; 4], [255; 4], 64).udp(68, 67).write(&mut frame, &body).unwrap();
    frame
}

pub fn claim(guest: u8, last: u8) -> Vec<u8> {
    let own = mac(guest, 0);
    [&[0xff; 6][..], &own, &[8, 6, 0, 1, 8, 0, 6, 4, 0, 2], &own, &[10, 0, 2, last], &[0; 10]].concat()
}

/// The kind of the first answer, and the last byte of its address.
fn answer(lab: &mut RouterLab) -> Option<(u8, u8)> {
    let frames = lab.frames();
    frames.iter().find(|frame| frame.len() > 300 && frame[23] == 17).map(|frame| (frame[42 + 242], frame[42 + 19]))
}

fn ask(lab: &mut RouterLab, [guest, machine]: [u8; 2], kind: u8, wanted: Option<u8>) -> Option<(u8, u8)> {
    lab.send(guest, &message(mac(guest, machine), kind, wanted));
    lab.pass(WAIT);
    answer(lab).or_else(|| {
        lab.obey(ToGateway::Stored { serial: u64::MAX });
        answer(lab)
    })
}

fn lease(lab: &mut RouterLab, who: [u8; 2]) -> Option<u8> {
    let (kind, last) = ask(lab, who, DISCOVER, None)?;
    assert_eq!((kind, ask(lab, who, REQUEST, Some(last))), (OFFER, Some((ACK, last))));
    Some(last)
}

#[test]
fn addresses_go_in_the_order_of_asking_and_stay_with_their_guests() {
    let mut lab = RouterLab::new("lease=g9:10.0.2.16");
    assert_eq!([1, 2, 9, 1].map(|guest| lease(&mut lab, [guest, 0])), [15, 17, 16, 15].map(Some));
    assert_eq!([15, 16, 2].map(|last| ask(&mut lab, [3, 0], REQUEST, Some(last))), [Some((NAK, 0)); 3]);
    assert_eq!(ask(&mut lab, [3, 0], REQUEST, Some(99)), Some((ACK, 99)), "the renewal of a free address");
}

#[test]
fn a_lease_is_stored_before_it_is_acknowledged() {
    let mut lab = RouterLab::new("");
    lab.send(1, &message(mac(1, 0), REQUEST, Some(15)));
    lab.pass(10 * WAIT);
    assert_eq!(answer(&mut lab), None);
    let Some(FromGateway::Lease { serial, lease }) = lab.host.borrow_mut().told.pop() else { panic!("no lease") };
    assert_eq!((lease.address, &*lease.port), (Ipv4Addr::new(10, 0, 2, 15), "g1"));
    lab.obey(ToGateway::Stored { serial });
    assert_eq!(answer(&mut lab), Some((ACK, 15)));
}

#[test]
fn an_address_in_use_is_passed_over_but_no_guest_can_claim_them_all() {
    let mut lab = RouterLab::new("");
    lab.send(1, &message(mac(1, 0), DISCOVER, None));
    for last in 15..=254 {
        lab.send(2, &claim(2, last));
    }
    lab.pass(WAIT);
    assert_eq!(answer(&mut lab), Some((OFFER, 15 + 16)));

    lab.send(3, &message(mac(3, 0), REQUEST, Some(200)));
    lab.send(4, &claim(4, 200));
    assert_eq!(answer(&mut lab), Some((NAK, 0)));
}

#[test]
fn released_addresses_are_used_again_and_an_empty_pool_is_named() {
    let mut lab = RouterLab::new("subnet=10.0.2.0/27");
    for guest in 0..16 {
        assert_eq!(lease(&mut lab, [guest, 0]), Some(15 + guest));
    }
    assert_eq!(lease(&mut lab, [16, 0]), None);
    let is_named = |it: &FromGateway| matches!(it, FromGateway::Refused { reason: Refusal::NoFreeAddress, .. });
    assert!(lab.host.borrow().told.iter().any(is_named));
    for guest in [5, 3] {
        ask(&mut lab, [guest, 0], RELEASE, Some(15 + guest));
        lab.pass(10 * WAIT);
    }
    lab.obey(ToGateway::Forget { ports: vec!["g1".to_owned()] });
    assert_eq!([16, 17, 18].map(|guest| lease(&mut lab, [guest, 0])), [20, 18, 16].map(Some));
}

#[test]
fn one_port_cannot_take_the_pool_and_its_next_guest_is_still_served() {
    let mut lab = RouterLab::new("");
    let mut taken: Vec<_> = (0..=255).map(|machine| lease(&mut lab, [1, machine]).unwrap()).collect();
    taken.sort_unstable();
    taken.dedup();
    assert_eq!((taken.len(), lease(&mut lab, [2, 0])), (64, Some(15 + 64)));
}

#[test]
fn an_address_that_is_fixed_for_one_guest_stays_with_another_until_that_has_let_go() {
    let mut lab = RouterLab::new("");
    assert_eq!(lease(&mut lab, [1, 0]), Some(15));
    lab.obey(ToGateway::Configure { serial: 1, setup: setup("lease=g2:10.0.2.15") });
    assert_eq!(lease(&mut lab, [2, 0]), Some(16));
    assert_eq!(ask(&mut lab, [1, 0], REQUEST, Some(15)), Some((NAK, 0)));
    assert_eq!([1, 2].map(|guest| lease(&mut lab, [guest, 0])), [17, 15].map(Some));
}

#[test]
fn a_guest_gets_the_one_address_that_its_guard_allows() {
    let mut lab = RouterLab::new("");
    let guarded = [("g1", [10, 0, 2, 99]), ("g2", [10, 0, 2, 15]), ("g3", [10, 9, 9, 9])];
    let guarded_addresses = guarded.map(|(port, address)| (port.to_owned(), address.into())).into();
    lab.obey(ToGateway::Configure { serial: 1, setup: RouterSetup { guarded_addresses, ..setup("") } });
    assert_eq!([3, 2, 1].map(|guest| lease(&mut lab, [guest, 0])), [16, 15, 99].map(Some));
}
