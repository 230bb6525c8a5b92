//! Frames for the guards' tests. Their checksums are left out, since no guard reads them.

use std::net::IpAddr;

use vuswitch_core::offload::Offload;
use vuswitch_core::{BatchStore, Budget};

use super::verdict::{FrameJudge, GuardVerdict};

pub const MAC: [u8; 6] = [2, 0, 0, 0, 0, 5];
pub const SYN: u8 = 0x02;
pub const ACK: u8 = 0x10;

/// The protocol, and its header and payload.
pub type TestSegment = (u8, Vec<u8>);

pub fn tcp([from, to]: [u16; 2], flags: u8) -> TestSegment {
    (6, [&from.to_be_bytes()[..], &to.to_be_bytes(), &[0; 8], &[0x50, flags], &[0; 34]].concat())
}

pub fn udp([from, to]: [u16; 2], payload: &[u8]) -> TestSegment {
    (
        17,
        [&from.to_be_bytes()[..], &to.to_be_bytes(), &(8 + payload.len() as u16).to_be_bytes(), &[0; 2], payload]
            .concat(),
    )
}

pub fn icmp(protocol: u8, kind: u8, body: &[u8]) -> TestSegment {
    (protocol, [&[kind, 0, 0, 0], body].concat())
}

pub fn octets(address: &str) -> Vec<u8> {
    match address.parse().unwrap() {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    }
}

pub fn ethernet(ether_type: u16, payload: &[u8]) -> Vec<u8> {
    [&[2; 6][..], &MAC, &ether_type.to_be_bytes(), payload].concat()
}

pub fn tagged(frame: &[u8], tags: &[u16]) -> Vec<u8> {
    let tags: Vec<_> = tags.iter().flat_map(|word| word.to_be_bytes()).collect();
    [&frame[..12], &tags, &frame[12..]].concat()
}

/// What a packet has between its fixed header and its segment.
#[derive(Clone, Copy, Default)]
pub struct IpExtras<'a> {
    /// IPv4's, or IPv6's destination options. A multiple of eight bytes, of which IPv6 replaces the first two.
    pub options: &'a [u8],
    /// Its identifier, its offset in bytes, and whether more follow.
    pub fragment: Option<(u16, u16, bool)>,
}

pub fn ip(addresses: [&str; 2], segment: TestSegment) -> Vec<u8> {
    ip_with(addresses, IpExtras::default(), segment)
}

pub fn ip_with(addresses: [&str; 2], IpExtras { options, fragment }: IpExtras<'_>, segment: TestSegment) -> Vec<u8> {
    let (mut protocol, mut payload) = segment;
    let addresses = addresses.map(octets).concat();
    let (id, offset, has_more) = fragment.unwrap_or_default();
    if addresses.len() == 8 {
        let words = [(20 + options.len() + payload.len()) as u16, id, offset >> 3 | u16::from(has_more) << 13];
        let words = words.map(u16::to_be_bytes).concat();
        let first = [0x45 + options.len() as u8 / 4, 0];
        return ethernet(0x0800, &[&first[..], &words, &[255, protocol, 0, 0], &addresses, options, &payload].concat());
    }
    if fragment.is_some() {
        let words = [offset | u16::from(has_more), 0, id].map(u16::to_be_bytes).concat();
        payload = [&[protocol, 0][..], &words, &payload].concat();
        protocol = 44;
    }
    if !options.is_empty() {
        payload = [&[protocol, (options.len() / 8 - 1) as u8], &options[2..], &payload].concat();
        protocol = 60;
    }
    let len = (payload.len() as u16).to_be_bytes();
    ethernet(0x86dd, &[&[0x60, 0, 0, 0][..], &len, &[protocol, 255], &addresses, &payload].concat())
}

pub fn arp(operation: u8, sender: &str) -> Vec<u8> {
    ethernet(0x0806, &[&[0, 1, 8, 0, 6, 4, 0, operation][..], &MAC, &octets(sender), &[0; 6], &[10, 1, 0, 1]].concat())
}

pub fn verdict(judge: &mut impl FrameJudge, store: &mut BatchStore, offload: Offload, frame: &[u8]) -> GuardVerdict {
    let batch = store.open(Budget::FULL);
    batch.push_pieces(offload, [frame.into()]);
    judge.verdict(batch.snapshot().first().unwrap(), &mut 0)
}
