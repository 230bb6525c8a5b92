//! What happens when a port sends from an address that the table does not have there. All of it is under one lock.
//!
//! The table never has an address at a port that may not use it, so a hit needs no check.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Side;
use super::loops::{Intrusion, Loops, Outcome, Sign};
use super::members::Members;
use super::owners::Owners;
use super::run::Run;
use super::table::{Key, Table};
use crate::{DropReason, Frame, Group, MacAddr, PortId, PortLog, Tick};

/// How long after its last sign a conflict is taken to go on.
const MEMORY: Duration = Duration::from_secs(30);

/// Trouble that a port has with another over an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conflict {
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
    /// An address flaps between the two, and the port leads to a network, so it is not blocked.
    Flapping,
    /// The port is blocked, on and off.
    Loop,
}

pub(super) struct Learner {
    pub table: Table,
    pub owners: Owners,
    pub loops: Loops,
    pub logs: BTreeMap<PortId, PortLog>,
    /// Each port's gravest.
    conflicts: BTreeMap<PortId, Conflict>,
}

impl Learner {
    pub fn new(addresses_per_port: usize) -> Self {
        let (owners, loops, logs, conflicts) = Default::default();
        Self { table: Table::new(addresses_per_port), owners, loops, logs, conflicts }
    }

    /// Learns the source of a run, which starts with `frame`, or says why the run must be dropped.
    pub fn learn(
        &mut self,
        run: &Run,
        frame: Frame<'_>,
        port: PortId,
        members: &Members,
        now: Tick,
    ) -> Result<(), DropReason> {
        let (key, seconds) = (run.source, now.seconds());
        let slot = self.table.table.find(key);
        let place = slot.and_then(|slot| slot.port(seconds)).filter(|&place| place != port);
        let is_active = place.is_some() && slot.is_some_and(|slot| slot.age(seconds) <= 1);
        let is_kept_out =
            |loops: &Loops| loops.control.is_blocked(port, now) && (place.is_some() || loops.is_foreign_to(key, port));
        if is_kept_out(&self.loops) {
            let is_taken = self.owners.objector(key, port, members).is_some();
            return Err(if is_taken { DropReason::AddressTaken } else { DropReason::Loop });
        }
        let verdict = self.owners.admit(key, port, place, members, seconds);
        let intrusion = match (verdict, place) {
            (Err(owner), _) => Some((owner, Outcome::Refused)),
            (Ok(_), Some(place)) if self.owners.share(key.mac(), [port, place]) => {
                run.is_for_a_group().then_some((place, Outcome::Shared))
            }
            (Ok(_), place) => place.map(|place| (place, Outcome::Moved)),
        };
        if let Some((place, outcome)) = intrusion
            && let Some(sign) = self.loops.intruded(&Intrusion { key, frame, port, place, is_active, outcome }, now)
        {
            self.act_on(sign, key, members, now);
        }
        match verdict {
            Err(owner) => {
                self.report(ConflictKind::AddressTaken, [port, owner], key.mac(), now, Duration::ZERO);
                return Err(DropReason::AddressTaken);
            }
            Ok(true) => self.enforce_claims(port, members),
            Ok(false) => {}
        }
        if is_kept_out(&self.loops) {
            return Err(DropReason::Loop);
        }
        self.table.learn(key, port, seconds);
        Ok(())
    }

    /// For the floods of a port that is watched.
    pub fn flooded(&mut self, port: PortId, frames: Group<'_>, members: &Members, now: Tick) {
        if let Some((key, sign)) = self.loops.flooded(port, frames, now) {
            self.act_on(sign, key, members, now);
        }
    }

    fn act_on(&mut self, sign: Sign, key: Key, members: &Members, now: Tick) {
        // Anybody can make an address flap, which must not cut off a whole network.
        let (ports, may_block): (_, fn(Side) -> bool) = match sign {
            Sign::Flapping(ports) => (vec![ports], |side| side == Side::Guest),
            Sign::Echo { ports: [one, other], is_mutual } => {
                ([[one, other]].into_iter().chain(is_mutual.then_some([other, one])).collect(), |it| it != Side::Uplink)
            }
        };
        for [port, other] in ports {
            if !may_block(members.policy(port).side) {
                self.report(ConflictKind::Flapping, [port, other], key.mac(), now, Duration::ZERO);
            } else if let Some(time) = self.loops.block(port, now) {
                for key in self.loops.foreign_to(port) {
                    self.table.forget_if(key, |place| place == port);
                    self.owners.void_claim(port, key.mac());
                }
                self.conflicts.retain(|_, it| (it.kind, it.other) != (ConflictKind::AddressTaken, port));
                self.report(ConflictKind::Loop, [port, other], key.mac(), now, time);
            }
        }
    }

    fn report(&mut self, kind: ConflictKind, [port, other]: [PortId; 2], mac: MacAddr, now: Tick, block: Duration) {
        let known = self.conflicts.get(&port).copied().filter(|known| now < known.until);
        if known.is_some_and(|known| known.kind > kind) {
            return;
        }
        self.conflicts.insert(port, Conflict { kind, port, other, mac, until: now + block + MEMORY });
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

    pub fn conflicts(&self, now: Tick) -> Vec<Conflict> {
        self.conflicts.values().copied().filter(|conflict| now < conflict.until).collect()
    }

    /// Takes the addresses that a port claims from the ports that may no longer have them.
    pub fn enforce_claims(&mut self, port: PortId, members: &Members) {
        for key in self.table.keys_of(&self.owners.addresses(port), members.policy(port).network) {
            self.table.forget_if(key, |place| {
                self.owners
                    .objector(key, place, members)
                    .inspect(|_| self.owners.void_claim(place, key.mac()))
                    .is_some()
            });
        }
    }

    pub fn forget(&mut self, port: PortId) {
        self.table.forget(port);
        self.conflicts.retain(|_, conflict| conflict.port != port && conflict.other != port);
    }
}
