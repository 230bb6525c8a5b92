//! The VLANs of a port.

use std::ops::{BitOrAssign, RangeInclusive};

use crate::packet::ethernet::{VLAN_BITS, VlanTag};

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

    pub(crate) fn symmetric_difference(&self, other: &Self) -> Self {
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
    /// One VLAN, inside which the port's frames keep their own tags.
    Tunnel(u16),
}

impl Vlans {
    /// The VLANs that `Unnamed` ports of the same network are kept out of.
    pub fn named(&self) -> VlanSet {
        let (mut set, untagged) = match self {
            Self::Unnamed => return VlanSet::EMPTY,
            Self::All { untagged } => (VlanSet::EMPTY, Some(*untagged).filter(|&vlan| vlan != 0)),
            Self::Named { untagged, tagged } => (tagged.as_deref().cloned().unwrap_or_default(), *untagged),
            Self::Tunnel(vlan) => (VlanSet::EMPTY, Some(*vlan)),
        };
        if let Some(vlan) = untagged {
            set.insert(vlan);
        }
        set
    }

    /// The VLAN of a frame from this port, and what its tag means. `named` are those that the network's ports name.
    #[inline(always)]
    pub(crate) fn of_frame(&self, tag: VlanTag, named: &VlanSet) -> Option<(u16, VlanTag)> {
        let vlan = match (self, tag) {
            (Self::Unnamed, VlanTag::Vlan(vlan)) => (!named.contains(vlan)).then_some(vlan)?,
            (Self::Unnamed, _) => 0,
            (Self::Tunnel(vlan), VlanTag::None) => *vlan,
            (Self::Tunnel(vlan), _) => return Some((*vlan, VlanTag::Inner)),
            (Self::All { .. }, VlanTag::Vlan(vlan)) => vlan,
            (Self::All { untagged: 0 }, _) => 0,
            // A receiver might read it as a VLAN that this port is not in.
            (_, VlanTag::Foreign) => return None,
            (Self::All { untagged }, _) => *untagged,
            (Self::Named { tagged, .. }, VlanTag::Vlan(vlan)) => tagged.as_ref()?.contains(vlan).then_some(vlan)?,
            (Self::Named { untagged, .. }, _) => (*untagged)?,
        };
        Some((vlan, tag))
    }

    /// How a frame of `vlan` leaves by this port. `None`: the port is not in that VLAN.
    #[inline(always)]
    pub(crate) fn tagging(&self, vlan: u16, named: &VlanSet) -> Option<Tagging> {
        match self {
            Self::Unnamed if vlan == 0 => Some(Tagging::Untagged),
            Self::Unnamed => (!named.contains(vlan)).then_some(Tagging::Tagged),
            Self::All { untagged } if *untagged == vlan => Some(Tagging::Untagged),
            Self::All { .. } => (vlan != 0).then_some(Tagging::Tagged),
            Self::Named { untagged, .. } if *untagged == Some(vlan) => Some(Tagging::Untagged),
            Self::Named { tagged, .. } => tagged.as_ref()?.contains(vlan).then_some(Tagging::Tagged),
            Self::Tunnel(outer) => (*outer == vlan).then_some(Tagging::InnerOnly),
        }
    }
}

/// The tags with which the frames of one VLAN leave by a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tagging {
    Untagged,
    Tagged,
    /// Without the VLAN's tag, but with those behind it.
    InnerOnly,
}
