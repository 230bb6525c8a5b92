//! Which ports may use an address.
//!
//! A port claims addresses while it runs, in the VLANs that it is in. The best claim wins: that of the port whose
//! guest was told to use the address, then that of a port that lists it, then that of the first to have used it.
//! A guest chooses its first address freely, so that claim yields to a port that had the address before and still uses it.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::policies::PortPolicies;
use super::seniority::{AddressLoss, Seniority};
use super::table::AddressKey;
use crate::policy::{PortIdentity, PortRole};
use crate::{GuestId, MacAddr, PortId};

/// What a port's guest has shown of its addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AddressUsage {
    /// The first address of its driver.
    pub first: Option<FirstAddress>,
    /// An earlier one, which it gets back by using it. After a pause, another may merely have spoken first.
    pub former: Option<FirstAddress>,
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
    identity: PortIdentity,
    usage: AddressUsage,
    guest: Option<GuestId>,
    is_running: bool,
    /// The serial of its driver's first start since its VMM connected.
    started: Option<u64>,
    /// That of its last stop.
    stopped: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum AddressClaim {
    First(Reverse<u64>),
    Listed,
    Assigned,
}

impl Claimant {
    fn lists(&self, mac: MacAddr) -> bool {
        self.identity.listed.binary_search(&mac).is_ok()
    }

    fn claim_on(&self, mac: MacAddr) -> Option<AddressClaim> {
        let is_listed = self.lists(mac);
        match self.usage.first {
            _ if self.identity.assigned == Some(mac) && (is_listed || self.usage.uses_assigned) => {
                Some(AddressClaim::Assigned)
            }
            _ if is_listed => Some(AddressClaim::Listed),
            first => first.filter(|first| first.mac == mac).map(|first| AddressClaim::First(Reverse(first.serial))),
        }
    }

    /// The claim on an address that it has made, and is not making now.
    fn dormant_claim_on(&self, mac: MacAddr) -> Option<FirstAddress> {
        [self.usage.first.filter(|_| !self.is_running), self.usage.former]
            .into_iter()
            .flatten()
            .find(|it| it.mac == mac)
    }

    /// In order.
    fn addresses(&self) -> Vec<MacAddr> {
        let used = [self.usage.first, self.usage.former].into_iter().flatten().map(|first| first.mac);
        let mut addresses: Vec<_> =
            self.identity.listed.iter().copied().chain(self.identity.assigned).chain(used).collect();
        addresses.sort_unstable();
        addresses.dedup();
        addresses
    }
}

pub(super) struct AddressOwners {
    /// By port.
    ports: Vec<Claimant>,
    claimants: HashMap<MacAddr, Vec<PortId>>,
    pub seniority: Seniority,
    last_serial: u64,
}

impl AddressOwners {
    pub fn new(addresses_per_port: usize) -> Self {
        let (ports, claimants) = Default::default();
        Self { ports, claimants, seniority: Seniority::new(addresses_per_port), last_serial: 0 }
    }

    fn next_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }

    pub fn reset_port(&mut self, port: PortId) {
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

    /// The addresses that a port claims or may come to claim, in order.
    pub fn addresses(&self, port: PortId) -> Vec<MacAddr> {
        self.ports[port.index()].addresses()
    }

    pub fn set_identity(&mut self, port: PortId, mut identity: PortIdentity) {
        identity.listed.sort_unstable();
        let keeps_assigned = self.ports[port.index()].identity.assigned == identity.assigned;
        self.change(port, |claimant| {
            claimant.identity = identity;
            claimant.usage.uses_assigned &= keeps_assigned;
        });
    }

    /// Says whether the port was known as another guest's.
    pub fn set_guest(&mut self, port: PortId, guest: Option<GuestId>) -> bool {
        std::mem::replace(&mut self.ports[port.index()].guest, guest).is_some_and(|known| Some(known) != guest)
    }

    /// Says whether it has just started.
    pub fn set_running(&mut self, port: PortId, is_running: bool) -> bool {
        let serial = self.next_serial();
        let claimant = &mut self.ports[port.index()];
        let was_running = std::mem::replace(&mut claimant.is_running, is_running);
        if is_running {
            claimant.started.get_or_insert(serial);
        } else if was_running {
            claimant.stopped = serial;
            claimant.usage.has_spoken = false;
        }
        is_running && !was_running
    }

    /// The next guest may be the same one, started again, or another.
    pub fn disconnect(&mut self, port: PortId) {
        self.seniority.forget(port);
        self.change(port, |claimant| {
            claimant.usage =
                AddressUsage { former: claimant.usage.first.or(claimant.usage.former), ..AddressUsage::default() };
            claimant.guest = None;
            claimant.started = None;
        });
    }

    pub fn usage(&self, port: PortId) -> AddressUsage {
        self.ports[port.index()].usage
    }

    pub fn set_usage(&mut self, port: PortId, usage: AddressUsage) {
        let serials = [usage.first, usage.former].into_iter().flatten().map(|first| first.serial);
        self.last_serial = serials.fold(self.last_serial, u64::max);
        self.change(port, |claimant| claimant.usage = usage);
    }

    pub fn import_losses(&mut self, port: PortId, losses: &[AddressLoss]) {
        self.last_serial = losses.iter().map(|loss| loss.serial).fold(self.last_serial, u64::max);
        losses.iter().for_each(|&loss| self.seniority.record(port, loss));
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
    pub fn objector(&self, key: AddressKey, port: PortId, policies: &PortPolicies) -> Option<PortId> {
        let mac = key.mac();
        let claims = self.claimants.get(&mac)?.iter().filter_map(|&other| {
            let claimant = &self.ports[other.index()];
            let is_there = (claimant.is_running || other == port) && policies.is_in(other, key.network, key.vlan());
            Some((claimant.claim_on(mac).filter(|_| is_there)?, other))
        });
        let (best, owner) = claims.clone().max()?;
        let is_shared = claims.filter(|&(claim, _)| claim == best).any(|(_, owner)| self.share(mac, [port, owner]));
        (!is_shared).then_some(owner)
    }

    /// The other ports that have to do with an address, in its VLAN.
    fn others(
        &self,
        key: AddressKey,
        port: PortId,
        policies: &PortPolicies,
    ) -> impl Iterator<Item = (PortId, &Claimant)> {
        let ports = self.claimants.get(&key.mac()).into_iter().flatten().copied();
        let others = ports.filter(move |&other| other != port && policies.is_in(other, key.network, key.vlan()));
        others.map(|other| (other, &self.ports[other.index()]))
    }

    /// Whether the address is assigned to another port, whose guest runs and has yet to show if it uses it. Frames
    /// for it must still reach that guest.
    pub fn is_reserved(&self, key: AddressKey, port: PortId, policies: &PortPolicies) -> bool {
        let is_silent = |it: &Claimant| it.is_running && !it.usage.has_spoken && it.usage.first.is_none();
        let mut assignees = self.others(key, port, policies).filter(|(_, it)| it.identity.assigned == Some(key.mac()));
        assignees.any(|(other, it)| is_silent(it) && !self.share(key.mac(), [port, other]))
    }

    /// Takes note that a port sends from an address. The error is the address's owner.
    pub fn admit(&mut self, key: AddressKey, port: PortId, policies: &PortPolicies, now: u32) -> Result<(), PortId> {
        let mac = key.mac();
        let usage = self.usage(port);
        if !usage.uses_assigned && self.ports[port.index()].identity.assigned == Some(mac) {
            self.ports[port.index()].usage.uses_assigned = true;
        }
        self.renew_claim(key, port, policies);
        while let Some(owner) = self.objector(key, port, policies) {
            let had_it_before = match (self.ports[owner.index()].claim_on(mac), self.seniority.serial(port, mac, now)) {
                (Some(AddressClaim::First(Reverse(claimed))), Some(lost)) => lost < claimed,
                _ => false,
            };
            self.void_claim(if had_it_before { owner } else { port }, mac);
            if !had_it_before {
                return Err(owner);
            }
        }
        Ok(())
    }

    /// A port takes up its own dormant claim, or that of a guest which stopped before its own started: that guest has
    /// migrated here. Either beats whoever has used the address meanwhile.
    fn renew_claim(&mut self, key: AddressKey, port: PortId, policies: &PortPolicies) {
        let Claimant { usage, started, .. } = self.ports[port.index()];
        let mut claim = usage.former.filter(|former| former.mac == key.mac());
        if usage.first.is_none() && self.would_claim(key.mac(), port, policies) {
            let earlier =
                self.others(key, port, policies).filter(|(_, it)| started.is_none_or(|ours| it.stopped < ours));
            let dormant: Vec<_> =
                earlier.filter_map(|(other, it)| Some((other, it.dormant_claim_on(key.mac())?))).collect();
            for (other, theirs) in dormant {
                let usage = self.usage(other);
                let [first, former] = [usage.first, usage.former].map(|it| it.filter(|&it| it != theirs));
                self.set_usage(other, AddressUsage { first, former, ..usage });
                claim = claim.into_iter().chain([theirs]).min_by_key(|it| it.serial);
            }
        }
        if claim.is_some() {
            self.set_usage(port, AddressUsage { first: claim, former: None, has_spoken: true, ..usage });
        }
    }

    /// Whether the address would be the first of the port's driver.
    pub fn would_claim(&self, mac: MacAddr, port: PortId, policies: &PortPolicies) -> bool {
        !self.usage(port).has_spoken && policies.policy(port).role != PortRole::Uplink && !is_virtual_router(mac)
    }

    /// Takes note that another port takes an address from `place`.
    pub fn note_loss(&mut self, mac: MacAddr, place: PortId, now: u32) {
        let loss = AddressLoss { mac, serial: self.next_serial(), at: now };
        self.seniority.record(place, loss);
    }

    /// The two ports, with the one that came to the address later first.
    pub fn junior_first(&self, mac: MacAddr, mut ports: [PortId; 2], now: u32) -> [PortId; 2] {
        ports.sort_by_key(|&port| Reverse(self.seniority.serial(port, mac, now).unwrap_or(u64::MAX)));
        ports
    }

    /// For an address that was admitted.
    pub fn note_use(&mut self, mac: MacAddr, port: PortId, policies: &PortPolicies) {
        let usage = self.usage(port);
        if usage.first.is_some_and(|first| first.mac == mac) {
            self.ports[port.index()].usage.has_spoken = true;
        } else if self.would_claim(mac, port, policies) {
            let first = Some(FirstAddress { mac, serial: self.next_serial() });
            self.set_usage(
                port,
                AddressUsage { first, former: usage.first.or(usage.former), has_spoken: true, ..usage },
            );
        } else if policies.policy(port).role == PortRole::Program && usage.first.is_some() && !is_virtual_router(mac) {
            // It leads to a network, whose machines may move.
            self.set_usage(port, AddressUsage { first: None, former: None, ..usage });
        }
    }

    /// For a port that has lost to a better claim. It must not get the address merely by outlasting the owner.
    pub fn void_claim(&mut self, port: PortId, mac: MacAddr) {
        let usage = self.usage(port);
        if usage.first.is_some_and(|first| first.mac == mac) {
            self.set_usage(port, AddressUsage { first: None, has_spoken: false, ..usage });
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
