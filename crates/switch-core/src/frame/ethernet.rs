//! Ethernet addresses and headers, read from private copies.

use std::fmt;

pub(crate) const HEADER: usize = 14;
pub(crate) const TAG: usize = 4;
pub(crate) const TYPE_AT: usize = 12;
pub(crate) const IPV4: u16 = 0x0800;
pub(crate) const IPV6: u16 = 0x86dd;
pub(crate) const CUSTOMER_TAG: u16 = 0x8100;
const SERVICE_TAG: u16 = 0x88a8;
/// What double tagging used before 802.1ad, and some stacks still read.
const OLD_SERVICE_TAG: u16 = 0x9100;
pub(crate) const VLAN_BITS: u16 = 0xfff;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct MacAddr(pub [u8; 6]);

impl MacAddr {
    pub const BROADCAST: Self = Self([0xff; 6]);
}

impl fmt::Display for MacAddr {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b, c, d, e, f] = self.0;
        write!(out, "{a:02x}:{b:02x}:{c:02x}:{d:02x}:{e:02x}:{f:02x}")
    }
}

#[inline(always)]
pub(crate) fn is_tag(ether_type: u16) -> bool {
    matches!(ether_type, CUSTOMER_TAG | SERVICE_TAG | OLD_SERVICE_TAG)
}

/// The big-endian 16-bit field at `at`.
#[inline]
pub(crate) fn field(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// The type of a frame's payload and where it starts, behind at most two VLAN tags.
#[inline]
pub(crate) fn payload(frame: &[u8]) -> Option<(u16, usize)> {
    let mut at = TYPE_AT;
    while at < TYPE_AT + 2 * TAG && is_tag(field(frame, at)?) {
        at += TAG;
    }
    Some((field(frame, at)?, at + 2))
}
