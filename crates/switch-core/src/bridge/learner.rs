//! What happens when a port sends from an address that the table does not have there. All of it is under one lock.
//!
//! The table never has an address at a port that may not use it, so a hit needs no check.

use std::collections::BTreeMap;
use std::time::Duration;

use super::loops::{Intrusion, Loops, Outcome, Sign};
use super::members::Members;
use super::owners::{Owners, is_virtual_router};
use super::run::Run;
use super::table::{Key, Table};
use super::{PortRole, VlanSet};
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
    pub table: Table,
    pub owners: Owners,
    pub loops: Loops,
    pub logs: BTreeMap<PortId, PortLog>,
    /// The VLANs that have come to be named, or ceased to be, since the table was last checked for that.
    pub changed_vlans: VlanSet,
    /// Each port's gravest.
    conflicts: BTreeMap<PortId, AddressConflict>,
}

impl Learner {
    pub fn new(addresses_per_port: usize) -> Self {
        let (table, owners) = (Table::new(addresses_per_port), Owners::new(addresses_per_port));
        let (loops, logs, changed_vlans, conflicts) = Default::default();
        Self { table, owners, loops, logs, changed_vlans, conflicts }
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
        let place = self.table.place_of(key, seconds).filter(|&place| place != port);
        let is_echo = run.is_for_a_group() && self.loops.control.is_echo(frame, now);
        if is_echo && members.policy(port).side == PortRole::Uplink || self.is_kept_out(key, port, place, now) {
            let is_taken = self.owners.objector(key, port, members).is_some();
            return Err(if is_taken { DropReason::AddressTaken } else { DropReason::Loop });
        }
        let (usage, intrusion) =
            (self.owners.usage(port), |place, outcome| Intrusion { key, frame, port, place, outcome });
        if let Err(owner) = self.owners.admit(key, port, members, seconds) {
            self.examine(&intrusion(owner, Outcome::Refused), members, now);
            self.report(ConflictKind::AddressTaken, [port, owner], key.mac(), now, Duration::ZERO);
            return Err(DropReason::AddressTaken);
        }
        let is_foreign_echo = is_echo && place.is_none_or(|place| !self.owners.share(key.mac(), [port, place]));
        if let Some(known) = is_foreign_echo.then(|| self.loop_of(port, now)).flatten() {
            if known.port == port {
                self.act_on(Sign::Copy { ports: [port, known.other], is_mutual: false }, key, members, now);
            }
            return Err(DropReason::Loop);
        }
        // An echo must not become the first address of the guest that repeats it.
        self.note_use(key, port, place, !(is_foreign_echo && place.is_some()), members, seconds);
        if self.owners.usage(port) != usage {
            self.enforce_claims(port, members);
        }
        if let Some(place) = place {
            let may_move_often = self.owners.share(key.mac(), [port, place]) || is_virtual_router(key.mac());
            let outcome = if may_move_often { Outcome::Shared } else { Outcome::Moved };
            let counts = run.is_for_a_group() || !may_move_often;
            let has_blocked = counts && self.examine(&intrusion(place, outcome), members, now);
            if has_blocked && (is_echo || self.loops.control.is_blocked(port, now)) {
                return Err(DropReason::Loop);
            }
        }
        if !self.owners.is_reserved(key, port, members) {
            self.table.learn(key, port, seconds);
        }
        Ok(())
    }

    /// For an address that the port may use, and takes from `place`.
    fn note_use(
        &mut self,
        key: Key,
        port: PortId,
        place: Option<PortId>,
        may_claim: bool,
        members: &Members,
        now: u32,
    ) {
        // A claim holds in all of the port's VLANs, so it displaces others there too.
        let is_claim = may_claim && self.owners.would_claim(key.mac(), port, members);
        let keys = if is_claim { self.table.keys_of(&[key.mac()], key.network) } else { Vec::new() };
        let places = keys.into_iter().filter_map(|key| self.table.place_of(key, now)).chain(place);
        places.filter(|&place| place != port).for_each(|place| self.owners.note_loss(key.mac(), place, now));
        if may_claim {
            self.owners.note_use(key.mac(), port, members);
        }
    }

    /// A port that is blocked takes no address from another.
    fn is_kept_out(&self, key: Key, port: PortId, place: Option<PortId>, now: Tick) -> bool {
        self.loops.control.is_blocked(port, now) && (place.is_some() || self.loops.is_foreign_to(key, port, now))
    }

    /// The loop that a port was lately found at either end of.
    fn loop_of(&self, port: PortId, now: Tick) -> Option<AddressConflict> {
        let loops = self.conflicts.values().filter(|it| it.kind == ConflictKind::Loop && now < it.until);
        loops.filter(|it| [it.port, it.other].contains(&port)).max_by_key(|it| it.port == port).copied()
    }

    /// Says whether a port was blocked for it.
    fn examine(&mut self, intrusion: &Intrusion<'_>, members: &Members, now: Tick) -> bool {
        let sign = self.loops.intruded(intrusion, now);
        sign.is_some_and(|sign| self.act_on(sign, intrusion.key, members, now))
    }

    /// For the floods of a port that is watched.
    pub fn flooded(&mut self, port: PortId, frames: FrameGroup<'_>, members: &Members, now: Tick) {
        if let Some((key, sign)) = self.loops.flooded(port, frames, now) {
            self.act_on(sign, key, members, now);
        }
    }

    /// Of two ports that may both use the address, only the one that came to it later is blamed. So a guest cannot have
    /// another blocked by using its addresses.
    fn act_on(&mut self, sign: Sign, key: Key, members: &Members, now: Tick) -> bool {
        let junior_first = |ports| self.owners.junior_first(key.mac(), ports, now.seconds());
        let ([one, other], is_mutual) = match sign {
            Sign::Copy { ports, is_mutual } => (ports, is_mutual),
            Sign::Echoes(ports) | Sign::Flapping(ports) => (junior_first(ports), false),
        };
        let mut has_blocked = false;
        for [port, other] in [[one, other]].into_iter().chain(is_mutual.then_some([other, one])) {
            let side = members.policy(port).side;
            // Anybody can make an address flap, which must not cut off a whole network.
            if side == PortRole::Uplink || side == PortRole::Program && matches!(sign, Sign::Flapping(_)) {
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
    pub fn enforce_claims(&mut self, port: PortId, members: &Members) {
        let keys = self.table.keys_of(&self.owners.addresses(port), members.policy(port).network);
        keys.into_iter().for_each(|key| self.check(key, members));
    }

    /// Ports without VLAN keys have left or joined the `changed_vlans`, and their claims with them.
    pub fn enforce_vlans(&mut self, members: &Members) {
        let changed = std::mem::take(&mut self.changed_vlans);
        self.table.keys_in(&changed).into_iter().for_each(|key| self.check(key, members));
    }

    fn check(&mut self, key: Key, members: &Members) {
        self.table.forget_if(key, |place| {
            let is_beaten = self.owners.objector(key, place, members).is_some();
            if is_beaten {
                self.owners.void_claim(place, key.mac());
            }
            is_beaten || self.owners.is_reserved(key, place, members) || !members.is_in(place, key.network, key.vlan())
        });
    }

    pub fn forget(&mut self, port: PortId) {
        self.table.forget(port);
        self.conflicts.retain(|_, conflict| conflict.port != port && conflict.other != port);
    }
}
