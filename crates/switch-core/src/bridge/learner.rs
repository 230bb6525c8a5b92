//! What happens when a port sends from an address that the table does not have there. All of it is under one lock.
//!
//! The table never has an address at a port that may not use it, so a hit needs no check.

use std::collections::BTreeMap;
use std::time::Duration;

use super::loops::{Intrusion, LoopDetector, LoopSign, MoveOutcome};
use super::owners::{AddressOwners, is_virtual_router};
use super::policies::PortPolicies;
use super::run::FrameRun;
use super::table::{AddressKey, TableWriter};
use crate::policy::{PortRole, VlanSet};
use crate::{DropReason, Frame, FrameGroup, MacAddr, PortId, PortLog, Tick};

/// How long after its last sign a conflict is taken to go on.
const MEMORY: Duration = Duration::from_secs(30);

/// Trouble that a port has with another over an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AddressConflict {
    pub kind: ConflictKind,
    pub port: PortId,
    pub other: PortId,
    pub mac: MacAddr,
    until: Tick,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ConflictKind {
    /// The port sends from an address that the other owns.
    AddressTaken,
    /// An address flaps between the two, and the port is not blocked, because it leads to a network.
    Flapping,
    /// The port is blocked, on and off.
    Loop,
}

pub(super) struct Learner {
    pub table: TableWriter,
    pub owners: AddressOwners,
    pub loops: LoopDetector,
    pub logs: BTreeMap<PortId, PortLog>,
    /// Each port's gravest.
    conflicts: BTreeMap<PortId, AddressConflict>,
}

impl Learner {
    pub fn new(addresses_per_port: usize) -> Self {
        let table = TableWriter::new(addresses_per_port);
        let owners = AddressOwners::new(addresses_per_port);
        let (loops, logs, conflicts) = Default::default();
        Self { table, owners, loops, logs, conflicts }
    }

    /// Learns the source of a run, which starts with `frame`, or says why the run must be dropped.
    pub fn learn(
        &mut self,
        run: &FrameRun,
        frame: Frame<'_>,
        port: PortId,
        policies: &PortPolicies,
        now: Tick,
    ) -> Result<(), DropReason> {
        let key = run.source;
        let seconds = now.seconds();
        let place = self.table.place_of(key, seconds).filter(|&place| place != port);
        let is_echo = run.is_for_a_group() && self.loops.control.is_echo(frame, now);
        if is_echo && policies.policy(port).role == PortRole::Uplink || self.is_kept_out(key, port, place, now) {
            let is_taken = self.owners.objector(key, port, policies).is_some();
            return Err(if is_taken { DropReason::AddressTaken } else { DropReason::Loop });
        }
        let (usage, intrusion) =
            (self.owners.usage(port), |place, outcome| Intrusion { key, frame, port, place, outcome });
        if let Err(owner) = self.owners.admit(key, port, policies, seconds) {
            self.examine(&intrusion(owner, MoveOutcome::Refused), policies, now);
            self.report(ConflictKind::AddressTaken, [port, owner], key.mac(), now, Duration::ZERO);
            return Err(DropReason::AddressTaken);
        }
        let is_foreign_echo = is_echo && place.is_none_or(|place| !self.owners.share(key.mac(), [port, place]));
        if let Some(known) = is_foreign_echo.then(|| self.loop_of(port, now)).flatten() {
            if known.port == port {
                self.act_on(LoopSign::Copy { ports: [port, known.other], is_mutual: false }, key, policies, now);
            }
            return Err(DropReason::Loop);
        }
        // An echo must not become the first address of the guest that repeats it.
        self.note_use(key, port, place, !(is_foreign_echo && place.is_some()), policies, seconds);
        if self.owners.usage(port) != usage {
            self.enforce_claims(port, policies);
        }
        if let Some(place) = place {
            let may_move_often = self.owners.share(key.mac(), [port, place]) || is_virtual_router(key.mac());
            let outcome = if may_move_often { MoveOutcome::Shared } else { MoveOutcome::Moved };
            let counts = run.is_for_a_group() || !may_move_often;
            let has_blocked = counts && self.examine(&intrusion(place, outcome), policies, now);
            if has_blocked && (is_echo || self.loops.control.is_blocked(port, now)) {
                return Err(DropReason::Loop);
            }
        }
        if !self.owners.is_reserved(key, port, policies) {
            self.table.learn(key, port, seconds);
        }
        Ok(())
    }

    /// For an address that the port may use, and takes from `place`.
    fn note_use(
        &mut self,
        key: AddressKey,
        port: PortId,
        place: Option<PortId>,
        may_claim: bool,
        policies: &PortPolicies,
        now: u32,
    ) {
        // A claim holds in all of the port's VLANs, so it displaces others there too.
        let is_claim = may_claim && self.owners.would_claim(key.mac(), port, policies);
        let keys = if is_claim { self.table.keys_of(&[key.mac()], key.network) } else { Vec::new() };
        let places = keys.into_iter().filter_map(|key| self.table.place_of(key, now)).chain(place);
        places.filter(|&place| place != port).for_each(|place| self.owners.note_loss(key.mac(), place, now));
        if may_claim {
            self.owners.note_use(key.mac(), port, policies);
        }
    }

    /// A port that is blocked takes no address from another.
    fn is_kept_out(&self, key: AddressKey, port: PortId, place: Option<PortId>, now: Tick) -> bool {
        self.loops.control.is_blocked(port, now) && (place.is_some() || self.loops.is_foreign_to(key, port, now))
    }

    /// The loop that a port was lately found at either end of.
    fn loop_of(&self, port: PortId, now: Tick) -> Option<AddressConflict> {
        let loops = self.conflicts.values().filter(|it| it.kind == ConflictKind::Loop && now < it.until);
        loops.filter(|it| [it.port, it.other].contains(&port)).max_by_key(|it| it.port == port).copied()
    }

    /// Says whether a port was blocked for it.
    fn examine(&mut self, intrusion: &Intrusion<'_>, policies: &PortPolicies, now: Tick) -> bool {
        let sign = self.loops.intruded(intrusion, now);
        sign.is_some_and(|sign| self.act_on(sign, intrusion.key, policies, now))
    }

    /// For the floods of a port that is watched.
    pub fn flooded(&mut self, port: PortId, frames: FrameGroup<'_>, policies: &PortPolicies, now: Tick) {
        if let Some((key, sign)) = self.loops.flooded(port, frames, now) {
            self.act_on(sign, key, policies, now);
        }
    }

    /// Of two ports that may both use the address, only the one that came to it later is blamed. So a guest cannot have
    /// another blocked by using its addresses.
    fn act_on(&mut self, sign: LoopSign, key: AddressKey, policies: &PortPolicies, now: Tick) -> bool {
        let junior_first = |ports| self.owners.junior_first(key.mac(), ports, now.seconds());
        let ([one, other], is_mutual) = match sign {
            LoopSign::Copy { ports, is_mutual } => (ports, is_mutual),
            LoopSign::Echoes(ports) | LoopSign::Flapping(ports) => (junior_first(ports), false),
        };
        let mut has_blocked = false;
        for [port, other] in [[one, other]].into_iter().chain(is_mutual.then_some([other, one])) {
            let role = policies.policy(port).role;
            // Anybody can make an address flap, which must not cut off a whole network.
            if role == PortRole::Uplink || role == PortRole::Program && matches!(sign, LoopSign::Flapping(_)) {
                self.report(ConflictKind::Flapping, [port, other], key.mac(), now, Duration::ZERO);
            } else if let Some(time) = self.loops.block(port, now) {
                self.table.forget_if(key, |place| [port, other].contains(&place));
                self.loops.foreign_to(port, now).for_each(|key| self.table.forget_if(key, |place| place == port));
                self.report(ConflictKind::Loop, [port, other], key.mac(), now, time);
                has_blocked = true;
            }
        }
        has_blocked
    }

    fn report(&mut self, kind: ConflictKind, [port, other]: [PortId; 2], mac: MacAddr, now: Tick, block: Duration) {
        let known = self.conflicts.get(&port).copied().filter(|known| now < known.until);
        if known.is_some_and(|known| known.kind > kind) {
            return;
        }
        self.conflicts.insert(port, AddressConflict { kind, port, other, mac, until: now + block + MEMORY });
        let is_news = known.is_none_or(|known| (known.kind, known.other) != (kind, other)) || !block.is_zero();
        let (true, Some(log), Some(other)) = (is_news, self.logs.get(&port), self.logs.get(&other)) else { return };
        let other = other.name();
        match kind {
            ConflictKind::AddressTaken => {
                log.alert(format_args!("it sends from {mac}, which port {other} owns; dropped as address_taken"));
            }
            ConflictKind::Flapping => log.alert(format_args!("{mac} flaps between it and port {other}, as in a loop")),
            ConflictKind::Loop => log.alert(format_args!(
                "it forms a loop with port {other}, as {mac} shows; floods neither leave nor reach it for {block:?}"
            )),
        }
    }

    pub fn conflicts(&self, now: Tick) -> Vec<AddressConflict> {
        self.conflicts.values().copied().filter(|conflict| now < conflict.until).collect()
    }

    /// Takes the addresses that a port claims from the ports that may no longer have them.
    pub fn enforce_claims(&mut self, port: PortId, policies: &PortPolicies) {
        let keys = self.table.keys_of(&self.owners.addresses(port), policies.policy(port).network.id);
        keys.into_iter().for_each(|key| self.check(key, policies));
    }

    /// Ports without VLAN keys have left or joined these VLANs, and their claims with them.
    pub fn enforce_vlans(&mut self, changed: &VlanSet, policies: &PortPolicies) {
        self.table.keys_in(changed).into_iter().for_each(|key| self.check(key, policies));
    }

    fn check(&mut self, key: AddressKey, policies: &PortPolicies) {
        self.table.forget_if(key, |place| {
            let is_beaten = self.owners.objector(key, place, policies).is_some();
            if is_beaten {
                self.owners.void_claim(place, key.mac());
            }
            is_beaten
                || self.owners.is_reserved(key, place, policies)
                || !policies.is_in(place, key.network, key.vlan())
        });
    }

    pub fn forget(&mut self, port: PortId) {
        self.table.forget(port);
        self.conflicts.retain(|_, conflict| conflict.port != port && conflict.other != port);
    }
}
