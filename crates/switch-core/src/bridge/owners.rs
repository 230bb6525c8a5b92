//! Which ports may use an address.
//!
//! A port claims addresses while it runs, in the VLANs that it is in. The best claim wins: that of the port whose
//! guest was told to use the address, then that of a port that lists it, then that of the first to have used it.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::Side;
use super::members::Members;
use super::table::{AGEING_SECONDS, Key};
use crate::{GuestId, MacAddr, PortId};

/// What the operator has said about a port's addresses.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Identity {
    /// Ports of one tenant share their addresses.
    pub tenant: Option<String>,
    /// The address that its guest is told to use. It is claimed once it is used.
    pub assigned: Option<MacAddr>,
    /// Claimed, and shared with the other ports that list them.
    pub listed: Vec<MacAddr>,
}

/// What a port's front end has shown of its addresses, since it connected.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// The first address of its driver.
    pub first: Option<FirstAddress>,
    /// The first address before the driver last started. After a pause, another may merely have spoken first.
    pub former: Option<MacAddr>,
    /// Its driver has used an address since it started.
    pub has_spoken: bool,
    pub uses_assigned: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FirstAddress {
    pub mac: MacAddr,
    /// Its place among all such claims.
    pub serial: u64,
}

#[derive(Default)]
struct Claimant {
    identity: Identity,
    usage: Usage,
    guest: Option<GuestId>,
    is_running: bool,
    /// The uplink behind which the first address was, and until when that may show that it still is. The guest has
    /// either migrated from there, or is after the traffic of a router.
    doubter: Option<(PortId, u32)>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Claim {
    First(Reverse<u64>),
    Listed,
    Assigned,
}

impl Claimant {
    fn lists(&self, mac: MacAddr) -> bool {
        self.identity.listed.binary_search(&mac).is_ok()
    }

    fn claim_on(&self, mac: MacAddr) -> Option<Claim> {
        let is_listed = self.lists(mac);
        match self.usage.first {
            _ if self.identity.assigned == Some(mac) && (is_listed || self.usage.uses_assigned) => {
                Some(Claim::Assigned)
            }
            _ if is_listed => Some(Claim::Listed),
            first => first.filter(|first| first.mac == mac).map(|first| Claim::First(Reverse(first.serial))),
        }
    }

    /// In order.
    fn addresses(&self) -> Vec<MacAddr> {
        let used =
            [self.usage.first.map(|first| first.mac), self.identity.assigned.filter(|_| self.usage.uses_assigned)];
        let mut addresses: Vec<_> = self.identity.listed.iter().copied().chain(used.into_iter().flatten()).collect();
        addresses.sort_unstable();
        addresses.dedup();
        addresses
    }
}

#[derive(Default)]
pub(super) struct Owners {
    /// By port.
    ports: Vec<Claimant>,
    claimants: HashMap<MacAddr, Vec<PortId>>,
    last_serial: u64,
}

impl Owners {
    pub fn add_port(&mut self, port: PortId) {
        self.ports.resize_with(self.ports.len().max(port.index() + 1), Claimant::default);
        self.change(port, |claimant| *claimant = Claimant::default());
    }

    fn change(&mut self, port: PortId, change: impl FnOnce(&mut Claimant)) {
        for mac in self.addresses(port) {
            let ports = self.claimants.entry(mac).or_default();
            ports.retain(|&other| other != port);
            if ports.is_empty() {
                self.claimants.remove(&mac);
            }
        }
        change(&mut self.ports[port.index()]);
        self.addresses(port).into_iter().for_each(|mac| self.claimants.entry(mac).or_default().push(port));
    }

    /// The addresses that a port claims while it runs, in order.
    pub fn addresses(&self, port: PortId) -> Vec<MacAddr> {
        self.ports[port.index()].addresses()
    }

    /// Says whether it was another.
    pub fn set_identity(&mut self, port: PortId, mut identity: Identity) -> bool {
        identity.listed.sort_unstable();
        let known = &self.ports[port.index()].identity;
        let (is_new, keeps_assigned) = (*known != identity, known.assigned == identity.assigned);
        self.change(port, |claimant| {
            claimant.identity = identity;
            claimant.usage.uses_assigned &= keeps_assigned;
        });
        is_new
    }

    /// Says whether the port was known as another guest's.
    pub fn set_guest(&mut self, port: PortId, guest: Option<GuestId>) -> bool {
        std::mem::replace(&mut self.ports[port.index()].guest, guest).is_some_and(|known| Some(known) != guest)
    }

    /// Says whether it has just started.
    pub fn set_running(&mut self, port: PortId, is_running: bool) -> bool {
        let claimant = &mut self.ports[port.index()];
        claimant.usage.has_spoken &= is_running;
        !std::mem::replace(&mut claimant.is_running, is_running) && is_running
    }

    pub fn usage(&self, port: PortId) -> Usage {
        self.ports[port.index()].usage
    }

    pub fn set_usage(&mut self, port: PortId, usage: Usage) {
        self.last_serial = self.last_serial.max(usage.first.map_or(0, |first| first.serial));
        self.change(port, |claimant| (claimant.usage, claimant.doubter) = (usage, None));
    }

    /// Whether two ports are one guest's or one tenant's, or both list the address.
    pub fn share(&self, mac: MacAddr, [one, other]: [PortId; 2]) -> bool {
        let (ours, theirs) = (&self.ports[one.index()], &self.ports[other.index()]);
        one == other
            || ours.guest.is_some() && ours.guest == theirs.guest
            || ours.identity.tenant.is_some() && ours.identity.tenant == theirs.identity.tenant
            || ours.lists(mac) && theirs.lists(mac)
    }

    /// The owner that keeps `port` from using an address, if there is one.
    pub fn objector(&self, key: Key, port: PortId, members: &Members) -> Option<PortId> {
        let mac = key.mac();
        let claims = self.claimants.get(&mac)?.iter().filter_map(|&other| {
            let claimant = &self.ports[other.index()];
            let is_there = (claimant.is_running || other == port) && members.is_in(other, key.network, key.vlan());
            Some((claimant.claim_on(mac).filter(|_| is_there)?, other))
        });
        let (best, owner) = claims.clone().max()?;
        let is_shared = claims.filter(|&(claim, _)| claim == best).any(|(_, owner)| self.share(mac, [port, owner]));
        (!is_shared).then_some(owner)
    }

    /// Takes note that a port sends from an address that was last at `place`, and says whether the port has a new
    /// claim on it. The error is the address's owner.
    pub fn admit(
        &mut self,
        key: Key,
        port: PortId,
        place: Option<PortId>,
        members: &Members,
        now: u32,
    ) -> Result<bool, PortId> {
        let (mac, before) = (key.mac(), self.usage(port));
        if !before.uses_assigned && self.ports[port.index()].identity.assigned == Some(mac) {
            self.set_usage(port, Usage { uses_assigned: true, ..before });
        }
        while let Some(owner) = self.objector(key, port, members) {
            let claimant = &self.ports[owner.index()];
            let is_doubted = claimant.doubter.is_some_and(|(uplink, until)| uplink == port && now < until);
            if !is_doubted || !matches!(claimant.claim_on(mac), Some(Claim::First(_))) {
                self.void_claim(port, mac);
                return Err(owner);
            }
            self.set_usage(owner, Usage { first: None, former: None, ..claimant.usage });
        }
        if members.policy(port).side != Side::Uplink && !is_virtual_router(mac) {
            self.note_use(key, port, place, members, now);
        }
        Ok(self.usage(port) != before)
    }

    /// For a port that has lost to a better claim, or only repeated another's frame. It must not get the address
    /// merely by outlasting the owner.
    pub fn void_claim(&mut self, port: PortId, mac: MacAddr) {
        let usage = self.usage(port);
        if usage.first.is_some_and(|first| first.mac == mac) {
            self.set_usage(port, Usage { first: None, former: Some(mac), has_spoken: false, ..usage });
        }
    }

    fn note_use(&mut self, key: Key, port: PortId, place: Option<PortId>, members: &Members, now: u32) {
        let (mac, side, usage) = (key.mac(), members.policy(port).side, self.usage(port));
        let first = usage.first.map(|first| first.mac);
        if first == Some(mac) {
            self.ports[port.index()].usage.has_spoken = true;
        } else if !usage.has_spoken || usage.former == Some(mac) {
            let uplink = place.filter(|&place| members.policy(place).side != Side::Guest);
            if first.or(usage.former).is_none() {
                self.succeed_stopped_ports(key, members);
            } else if place != uplink && place.is_some_and(|place| !self.share(mac, [port, place])) {
                // A guest can restart its driver at will, which must not win it what another guest is using.
                return;
            }
            let (former, serial) = (first.filter(|_| !usage.has_spoken), self.last_serial + 1);
            self.set_usage(
                port,
                Usage { first: Some(FirstAddress { mac, serial }), former, has_spoken: true, ..usage },
            );
            self.ports[port.index()].doubter = uplink.map(|uplink| (uplink, now + AGEING_SECONDS));
        } else if side == Side::Program && first.is_some() {
            // It leads to a network, whose machines may move.
            self.set_usage(port, Usage { first: None, ..usage });
        }
    }

    /// A new guest with a stopped one's address has migrated from there. Any other yields when that starts again.
    fn succeed_stopped_ports(&mut self, key: Key, members: &Members) {
        for other in self.claimants.get(&key.mac()).cloned().unwrap_or_default() {
            let Claimant { usage, is_running, .. } = self.ports[other.index()];
            let is_its_first = usage.first.is_some_and(|first| first.mac == key.mac());
            if !is_running && is_its_first && members.is_in(other, key.network, key.vlan()) {
                self.set_usage(other, Usage { first: None, ..usage });
            }
        }
    }
}

/// VRRP and CARP, HSRP, and GLBP. A router that speaks first after a restart of the switch must still fail over.
pub(super) fn is_virtual_router(mac: MacAddr) -> bool {
    matches!(
        mac.0,
        [0, 0, 0x5e, 0, 1 | 2, _]
            | [0, 0, 0x0c, 0x07, 0xac, _]
            | [0, 0, 0x0c, 0x9f, 0xf0..=0xff, _]
            | [0, 0x05, 0x73, 0xa0, 0..0x10, _]
            | [0, 0x07, 0xb4, ..]
    )
}
