//! Ethernet addresses and headers.

use std::fmt;

pub const HEADER: usize = 14;
pub(crate) const TAG: usize = 4;
const SOURCE_AT: usize = 6;
pub(crate) const TYPE_AT: usize = 12;
pub(crate) const IPV4: u16 = 0x0800;
pub(crate) const ARP: u16 = 0x0806;
pub(crate) const IPV6: u16 = 0x86dd;
pub(crate) const REVERSE_ARP: u16 = 0x8035;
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

/// A frame's first 16 bytes, first byte lowest and padded with zeroes: all that a bridge decides by.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FrameStart(pub(crate) u128);

impl FrameStart {
    pub(crate) const ADDRESS_BITS: u64 = (1 << 48) - 1;

    #[inline(always)]
    pub(crate) fn destination(self) -> u64 {
        self.0 as u64 & Self::ADDRESS_BITS
    }

    #[inline(always)]
    pub(crate) fn source(self) -> u64 {
        (self.0 >> (8 * SOURCE_AT)) as u64 & Self::ADDRESS_BITS
    }

    /// Whether the frame is a broadcast or a multicast.
    #[inline(always)]
    pub fn is_for_a_group(self) -> bool {
        self.0 & 1 == 1
    }

    #[inline(always)]
    pub(crate) fn tag(self) -> VlanTag {
        let field = |at: usize| ((self.0 >> (8 * at)) as u16).swap_bytes();
        match (field(TYPE_AT), field(HEADER) & VLAN_BITS) {
            (CUSTOMER_TAG, 0) => VlanTag::Priority,
            (CUSTOMER_TAG, vlan) => VlanTag::Vlan(vlan),
            (ether_type, _) if is_tag(ether_type) => VlanTag::Foreign,
            _ => VlanTag::None,
        }
    }
}

/// What stands behind a frame's addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum VlanTag {
    #[default]
    None,
    /// An 802.1Q tag of VLAN 0, which carries only a priority.
    Priority,
    Vlan(u16),
    /// A tag that is not ours to read, such as 802.1ad's.
    Foreign,
    /// Any tag from a port whose frames all travel inside one VLAN. It is payload to the bridge.
    Inner,
}

/// Equal for all frames that a bridge must treat alike. `None`: the frame is for a group, or has several tags.
#[inline(always)]
pub fn unicast_flow(frame: &[u8]) -> Option<u128> {
    let start = FrameStart(u128::from_le_bytes(*frame.first_chunk()?));
    match start.tag() {
        _ if start.is_for_a_group() => None,
        VlanTag::None => Some(start.0 & ((1 << (8 * HEADER)) - 1)),
        _ => (!is_tag(field(frame, TYPE_AT + TAG)?)).then_some(start.0),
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

pub(crate) fn set_field(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
}
