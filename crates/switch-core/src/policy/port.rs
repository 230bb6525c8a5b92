//! Whom a port may talk to.

use super::{Network, Tagging, VlanSet, Vlans};
use crate::{DropReason, MacAddr, PortId};

/// The default lets a port talk to every other in the network without a name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    pub network: Network,
    pub wire: Option<Wire>,
    pub is_down: bool,
    pub vlans: Vlans,
    /// The only source addresses that it may use, if there are any.
    pub allowed_sources: Vec<MacAddr>,
    /// It exchanges no frames with other isolated ports.
    pub is_isolated: bool,
    /// It exchanges no frames with other tunnels, so that a full mesh has neither loops nor duplicates.
    pub is_tunnel: bool,
    pub role: PortRole,
    pub identity: PortIdentity,
}

/// What the operator has said about a port's addresses.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PortIdentity {
    /// Ports of one tenant share their addresses.
    pub tenant: Option<String>,
    /// The address that its guest is told to use. It is claimed once it is used.
    pub assigned: Option<MacAddr>,
    /// Claimed, and shared with the other ports that list them.
    pub listed: Vec<MacAddr>,
}

/// What lies behind a port. Off a wire, spanning-tree frames go to guests, and from an uplink to every port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PortRole {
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
    /// That port does not exist.
    Loose,
}

impl Policy {
    #[inline(always)]
    pub(crate) fn allows_source(&self, source: MacAddr) -> bool {
        self.allowed_sources.is_empty() || self.allowed_sources.contains(&source)
    }

    /// How a frame of `vlan` from `sender` leaves by this port, or why it may not leave by it.
    #[inline(always)]
    pub(crate) fn tagging(&self, vlan: u16, sender: &Self, named: &VlanSet) -> Result<Tagging, DropReason> {
        if self.is_isolated && sender.is_isolated {
            return Err(DropReason::Isolated);
        }
        if !self.is_bridged() || self.network.id != sender.network.id || self.is_tunnel && sender.is_tunnel {
            return Err(DropReason::NoDestination);
        }
        self.vlans.tagging(vlan, named).ok_or(DropReason::NoDestination)
    }

    /// Whether a frame that was on its way to a port with this policy may still arrive under the other.
    pub(crate) fn admits_the_same(&self, other: &Self) -> bool {
        self.network == other.network
            && self.vlans == other.vlans
            && self.is_down == other.is_down
            && self.is_isolated == other.is_isolated
            && self.wire.is_some() == other.wire.is_some()
    }

    #[inline(always)]
    pub(crate) fn is_bridged(&self) -> bool {
        !self.is_down && self.wire.is_none()
    }
}
