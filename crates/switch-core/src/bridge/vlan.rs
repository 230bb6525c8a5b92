//! VLANs and their tags.

use std::ops::{BitOrAssign, RangeInclusive};

use crate::frame::ethernet::{self, CUSTOMER_TAG, TAG, TYPE_AT, VLAN_BITS};
use crate::{BATCH, Frame, MacAddr};

const WORDS: usize = (VLAN_BITS as usize + 1) / 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VlanSet([u64; WORDS]);

impl VlanSet {
    pub const EMPTY: Self = Self([0; WORDS]);

    #[inline(always)]
    pub fn contains(&self, vlan: u16) -> bool {
        self.0[usize::from(vlan & VLAN_BITS) / 64] >> (vlan % 64) & 1 == 1
    }

    pub fn insert(&mut self, vlan: u16) {
        self.0[usize::from(vlan & VLAN_BITS) / 64] |= 1 << (vlan % 64);
    }

    pub fn intersection(&self, other: &Self) -> Self {
        Self(std::array::from_fn(|word| self.0[word] & other.0[word]))
    }

    pub(super) fn symmetric_difference(&self, other: &Self) -> Self {
        Self(std::array::from_fn(|word| self.0[word] ^ other.0[word]))
    }

    pub fn iter(&self) -> impl Iterator<Item = u16> {
        let words = (0..).step_by(64).zip(&self.0).filter(|(_, word)| **word != 0);
        words.flat_map(|(first, _)| first..first + 64).filter(|&vlan| self.contains(vlan))
    }
}

impl Default for VlanSet {
    fn default() -> Self {
        Self::EMPTY
    }
}

impl BitOrAssign<&Self> for VlanSet {
    fn bitor_assign(&mut self, other: &Self) {
        self.0.iter_mut().zip(&other.0).for_each(|(ours, theirs)| *ours |= theirs);
    }
}

impl FromIterator<RangeInclusive<u16>> for VlanSet {
    fn from_iter<I: IntoIterator<Item = RangeInclusive<u16>>>(ranges: I) -> Self {
        let mut set = Self::EMPTY;
        ranges.into_iter().flatten().for_each(|vlan| set.insert(vlan));
        set
    }
}

/// The VLANs of a port. VLAN 0 stands for untagged frames between ports that have no `untagged` VLAN.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Vlans {
    /// VLAN 0, and tagged, each VLAN that no port of its network names.
    #[default]
    Unnamed,
    /// Every VLAN, all but one of them tagged.
    All {
        untagged: u16,
    },
    Named {
        untagged: Option<u16>,
        tagged: Option<Box<VlanSet>>,
    },
}

impl Vlans {
    /// The VLANs that `Unnamed` ports of the same network are kept out of.
    pub fn named(&self) -> VlanSet {
        let (mut set, untagged) = match self {
            Self::Unnamed => return VlanSet::EMPTY,
            Self::All { untagged } => (VlanSet::EMPTY, Some(*untagged).filter(|&vlan| vlan != 0)),
            Self::Named { untagged, tagged } => (tagged.as_deref().cloned().unwrap_or_default(), *untagged),
        };
        untagged.into_iter().for_each(|vlan| set.insert(vlan));
        set
    }

    /// The VLAN of a frame from this port. `named` are those that the network's ports name.
    #[inline(always)]
    pub(super) fn of_frame(&self, tag: Tag, named: &VlanSet) -> Option<u16> {
        match (self, tag) {
            (Self::Unnamed, Tag::Vlan(vlan)) => (!named.contains(vlan)).then_some(vlan),
            (Self::Unnamed, _) => Some(0),
            (Self::All { .. }, Tag::Vlan(vlan)) => Some(vlan),
            (Self::All { untagged: 0 }, _) => Some(0),
            // A receiver might read it as a VLAN that this port is not in.
            (_, Tag::Foreign) => None,
            (Self::All { untagged }, _) => Some(*untagged),
            (Self::Named { tagged, .. }, Tag::Vlan(vlan)) => tagged.as_ref()?.contains(vlan).then_some(vlan),
            (Self::Named { untagged, .. }, _) => *untagged,
        }
    }

    /// Whether a frame of `vlan` leaves by this port tagged. `None`: the port is not in that VLAN.
    #[inline(always)]
    pub(super) fn leaves_tagged(&self, vlan: u16, named: &VlanSet) -> Option<bool> {
        match self {
            Self::Unnamed if vlan == 0 => Some(false),
            Self::Unnamed => (!named.contains(vlan)).then_some(true),
            Self::All { untagged } if *untagged == vlan => Some(false),
            Self::All { .. } => (vlan != 0).then_some(true),
            Self::Named { untagged, .. } if *untagged == Some(vlan) => Some(false),
            Self::Named { tagged, .. } => tagged.as_ref()?.contains(vlan).then_some(true),
        }
    }
}

/// What stands behind a frame's addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Tag {
    #[default]
    None,
    /// An 802.1Q tag of VLAN 0, which carries only a priority.
    Priority,
    Vlan(u16),
    /// A tag that is not ours to read, such as 802.1ad's.
    Foreign,
}

impl Tag {
    #[inline(always)]
    pub fn new(ether_type: u16, next: u16) -> Self {
        match (ether_type, next & VLAN_BITS) {
            (CUSTOMER_TAG, 0) => Self::Priority,
            (CUSTOMER_TAG, vlan) => Self::Vlan(vlan),
            _ if ethernet::is_tag(ether_type) => Self::Foreign,
            _ => Self::None,
        }
    }
}

/// Whether a receiver that skips tags of VLAN 0, as Linux does, could take the frame for one of these VLANs.
pub(super) fn may_pass_for(head: &[u8], vlans: &VlanSet) -> bool {
    for at in (TYPE_AT..).step_by(TAG) {
        match [at, at + 2].map(|at| ethernet::field(head, at)) {
            [Some(ether_type), _] if !ethernet::is_tag(ether_type) => return false,
            [_, Some(tag)] if tag & VLAN_BITS != 0 => return vlans.contains(tag),
            [_, Some(_)] => {}
            // The tags go on beyond what was checked.
            [_, None] => break,
        }
    }
    true
}

/// Whether it is the reverse ARP request with which a VMM announces a guest that has migrated.
#[inline]
pub(super) fn is_announcement(frame: Frame<'_>) -> bool {
    const REVERSE_ARP: u16 = 0x8035;
    let head = frame.head();
    ethernet::field(head, TYPE_AT) == Some(REVERSE_ARP) && head.starts_with(&MacAddr::BROADCAST.0)
}

/// A VMM does not know its guest's VLANs. These are its announcement for a batch of them, those in use first.
pub(super) fn announcements(frame: Frame<'_>, vlans: &VlanSet, in_use: &VlanSet) -> Vec<Vec<u8>> {
    let (addresses, rest) = frame.head().split_at(TYPE_AT);
    let ordered = [true, false].into_iter().flat_map(|is| vlans.iter().filter(move |&it| in_use.contains(it) == is));
    ordered
        .take(BATCH)
        .map(|vlan| [addresses, &CUSTOMER_TAG.to_be_bytes(), &vlan.to_be_bytes(), rest].concat())
        .collect()
}
