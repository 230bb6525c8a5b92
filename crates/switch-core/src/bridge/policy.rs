//! Whom a port may talk to.

use std::ops::RangeInclusive;

use crate::frame::ethernet::{self, CUSTOMER_TAG};
use crate::{DropReason, MacAddr, PortId};

/// The default lets a port talk to every other in network 0, in any VLAN.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    /// Its broadcast domain.
    pub network: u16,
    pub wire: Option<Wire>,
    pub is_down: bool,
    /// `None`: it carries every VLAN tagged, and exchanges untagged frames with its like.
    pub vlans: Option<Vlans>,
    /// The only source addresses that it may use, if there are any.
    pub allowed_sources: Vec<MacAddr>,
    /// It exchanges no frames with other isolated ports.
    pub is_isolated: bool,
    pub side: Side,
}

/// What lies behind a port. Off a wire, spanning-tree frames go to guests, and from an uplink to every port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Side {
    #[default]
    Guest,
    /// A program, which may be a guest or lead to a network.
    Program,
    /// A device of the host.
    Uplink,
}

/// The other end of a port that exchanges every frame unchanged with one port, and with nobody else.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wire {
    To(PortId),
    /// That port does not exist yet.
    Loose,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Vlans {
    pub untagged: Option<u16>,
    /// Ascending, and apart.
    pub tagged: Vec<RangeInclusive<u16>>,
}

impl Vlans {
    #[inline]
    pub fn has_tagged(&self, vlan: u16) -> bool {
        self.tagged.get(self.tagged.partition_point(|range| *range.end() < vlan)).is_some_and(|it| it.contains(&vlan))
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
        match (ether_type, next & ethernet::VLAN_BITS) {
            (CUSTOMER_TAG, 0) => Self::Priority,
            (CUSTOMER_TAG, vlan) => Self::Vlan(vlan),
            _ if ethernet::is_tag(ether_type) => Self::Foreign,
            _ => Self::None,
        }
    }
}

impl Policy {
    /// The VLAN of a frame from this port; 0 stands for untagged frames between ports without VLANs.
    #[inline(always)]
    pub(super) fn vlan_of(&self, tag: Tag) -> Option<u16> {
        match (&self.vlans, tag) {
            (None, Tag::Vlan(vlan)) => Some(vlan),
            (None, _) => Some(0),
            (Some(vlans), Tag::Vlan(vlan)) => vlans.has_tagged(vlan).then_some(vlan),
            (Some(vlans), Tag::None | Tag::Priority) => vlans.untagged,
            // A receiver might read it as a VLAN that this port is not in.
            (Some(_), Tag::Foreign) => None,
        }
    }

    #[inline(always)]
    pub(super) fn allows_source(&self, source: MacAddr) -> bool {
        self.allowed_sources.is_empty() || self.allowed_sources.contains(&source)
    }

    /// Whether a frame of `vlan` from `sender` leaves by this port tagged, or why it may not leave by it.
    #[inline(always)]
    pub(super) fn leaves_tagged(&self, vlan: u16, sender: &Self) -> Result<bool, DropReason> {
        if self.is_isolated && sender.is_isolated {
            return Err(DropReason::Isolated);
        }
        match &self.vlans {
            _ if !self.is_bridged() || self.network != sender.network => Err(DropReason::NoDestination),
            None => Ok(vlan != 0),
            Some(vlans) if vlans.untagged == Some(vlan) => Ok(false),
            Some(vlans) if vlans.has_tagged(vlan) => Ok(true),
            Some(_) => Err(DropReason::NoDestination),
        }
    }

    #[inline(always)]
    pub(super) fn is_bridged(&self) -> bool {
        !self.is_down && self.wire.is_none()
    }
}
