//! The MAC-learning bridge.

mod learner;
mod loops;
mod members;
mod owners;
#[cfg(test)]
mod ownership_tests;
mod policy;
mod run;
mod seniority;
mod table;
#[cfg(test)]
mod tests;
mod vlan;

use std::sync::{Arc, Mutex, MutexGuard};

use arc_swap::{ArcSwap, Cache, Guard};

use crate::worker::cost;
use crate::{
    BATCH, DropReason, Forwarder, Frame, FrameGroup, GuestId, PortId, PortLog, Presence, RemoteHalf, Routes, Tick, lock,
};
use learner::Learner;
pub use learner::{AddressConflict, ConflictKind};
use loops::FloodControl;
use members::Members;
pub use owners::{AddressUsage, FirstAddress, PortIdentity};
pub use policy::{Policy, PortRole, Wire};
use run::Run;
pub use seniority::AddressLoss;
use table::Slots;
pub(crate) use table::mix;
pub use table::{AGEING_SECONDS, LearnedAddress};
pub use vlan::{VlanSet, Vlans};

/// How many addresses one port may have in the table, unless set otherwise.
pub const DEFAULT_ADDRESSES_PER_PORT: usize = 8192;

type Cached<T> = Cache<Arc<ArcSwap<T>>, Arc<T>>;

/// Learns source addresses, forwards known unicast and floods the rest. Clones share one table.
#[derive(Clone)]
pub struct Bridge {
    learner: Arc<Mutex<Learner>>,
    slots: Cached<Slots>,
    members: Cached<Members>,
    floods: Arc<FloodControl>,
    runs: Box<[Run; BATCH]>,
}

impl Bridge {
    pub fn new(addresses_per_port: usize) -> Self {
        let learner = Learner::new(addresses_per_port);
        Self {
            slots: Cache::new(learner.table.published.clone()),
            members: Cache::new(Arc::default()),
            floods: learner.loops.control.clone(),
            learner: Arc::new(Mutex::new(learner)),
            runs: Box::new([Run::default(); BATCH]),
        }
    }

    fn learner(&self) -> MutexGuard<'_, Learner> {
        lock(&self.learner)
    }

    fn members(&self) -> Guard<Arc<Members>> {
        self.members.arc_swap().load()
    }

    /// Every address that is known now, in no order.
    pub fn learned(&self, now: Tick) -> Vec<LearnedAddress> {
        self.slots.arc_swap().load().rows(now.seconds()).collect()
    }

    /// Changes a port's policy, for the batches that start from now on, and says whether it was another.
    /// If so, `forget` the port's addresses once the earlier batches have ended.
    pub fn set_policy(&self, port: PortId, policy: &Policy) -> bool {
        let before = self.members().policy(port).clone();
        if before != *policy {
            self.change_members([before.network, policy.network], |members| members.with_policy(port, policy));
        }
        before != *policy
    }

    /// Has VLANs count as named, for ports that are not running. Says whether they were others. If so,
    /// call `enforce_vlans` once the earlier batches have ended.
    pub fn reserve_vlans(&self, network: u16, vlans: &VlanSet) -> bool {
        let is_new = self.members().reserved_vlans(network) != vlans;
        if is_new {
            self.change_members([network; 2], |members| members.with_reserved_vlans(network, vlans));
        }
        is_new
    }

    pub fn enforce_vlans(&self) {
        self.learner().enforce_vlans(&self.members());
    }

    fn change_members(&self, networks: [u16; 2], change: impl Fn(&Members) -> Members) {
        let (before, after) = (self.members.arc_swap().rcu(|members| change(members)), self.members());
        for network in networks {
            let [old, new] = [&before, &*after].map(|it| it.named_vlans(network).unwrap_or(&VlanSet::EMPTY));
            self.learner().changed_vlans |= &old.symmetric_difference(new);
        }
    }

    pub fn set_identity(&self, port: PortId, identity: PortIdentity) {
        if self.learner().owners.set_identity(port, identity) {
            self.forget(port);
        }
    }

    /// The conflicts that go on, at most one for each port.
    pub fn conflicts(&self, now: Tick) -> Vec<AddressConflict> {
        self.learner().conflicts(now)
    }

    pub fn usage(&self, port: PortId) -> AddressUsage {
        self.learner().owners.usage(port)
    }

    pub fn losses(&self, port: PortId) -> Vec<AddressLoss> {
        self.learner().owners.seniority.losses(port)
    }

    /// Carries on from another bridge, with what that knew of a port. The port must have its policy, and run.
    /// Without `usage`, the addresses have to tell.
    pub fn import(
        &self,
        port: PortId,
        usage: Option<AddressUsage>,
        learned: &[LearnedAddress],
        losses: &[AddressLoss],
        now: Tick,
    ) {
        let (mut learner, members) = (self.learner(), self.members());
        let Learner { table, owners, .. } = &mut *learner;
        let mut own = learned.iter().map(|it| it.mac).filter(|&mac| !owners::is_virtual_router(mac));
        // Of several, the first is not known, and to guess would pin down an address that should move.
        let has_several = own.next().is_some_and(|first| own.any(|other| other != first));
        owners.set_usage(port, usage.unwrap_or(AddressUsage { has_spoken: has_several, ..AddressUsage::default() }));
        owners.import_losses(port, losses);
        for it in learned {
            let key = table.table.key(it.mac, it.vlan, members.policy(port).network);
            if usage.is_some() || owners.admit(key, port, &members, now.seconds()).is_ok() {
                usage.is_none().then(|| owners.note_use(it.mac, port, &members));
                table.learn(key, port, now.seconds().saturating_sub(it.age_seconds));
            }
        }
        if usage.is_none() {
            learner.enforce_claims(port, &members);
        }
    }

    /// Has a port start afresh under its present policy.
    pub fn forget(&self, port: PortId) {
        let mut learner = self.learner();
        learner.forget(port);
        learner.loops.pardon(port);
        learner.enforce_claims(port, &self.members());
        learner.enforce_vlans(&self.members());
    }
}

impl Forwarder for Bridge {
    fn route(&mut self, from: PortId, frames: FrameGroup<'_>, now: Tick, to: &mut Routes) {
        let (members, seconds) = (&**self.members.load(), now.seconds());
        let sender = members.policy(from);
        if !sender.is_bridged() {
            return route_on_wire(members, sender, frames.set(), to);
        }
        let (named, frames) = match members.named_vlans(sender.network) {
            Some(named) => (named, vet_tags(frames, sender, named, &self.learner, to)),
            None => (&VlanSet::EMPTY, frames),
        };
        let mut slots = self.slots.load();
        let count = find_runs(frames, sender, named, slots, &mut self.runs, to);
        let (mut learner, mut floods) = (None, 0);
        for index in 0..count {
            let run = &self.runs[index];
            if !slots.find(run.source).is_some_and(|slot| slot.refresh(from, seconds)) {
                let learner = learner.get_or_insert_with(|| lock(&self.learner));
                let is_learned = learn(learner, run, frames, from, members, now, to);
                slots = self.slots.load();
                if !is_learned {
                    continue;
                }
            }
            // Multicast addresses are never learned, so they are never found.
            match slots.find(run.destination).and_then(|slot| slot.port(seconds)) {
                Some(port) if port == from => to.discard(run.frames, DropReason::NoDestination),
                Some(port) => match members.policy(port).leaves_tagged(run.vlan, sender, named) {
                    Ok(leaves_tagged) => run.send(port, leaves_tagged, to),
                    Err(reason) => to.discard(run.frames, reason),
                },
                None => floods = add_flood(&mut self.runs, floods, index),
            }
        }
        drop(learner);
        for run in &self.runs[..floods] {
            if self.floods.is_watched(from) {
                lock(&self.learner).flooded(from, frames.only(run.frames), members, now);
            }
            self.floods.remember(frames.only(run.frames), now);
            flood(members, from, run, |port| self.floods.is_blocked(port, now), to);
        }
    }

    fn wire_from(&mut self, from: PortId) -> Option<PortId> {
        let members = self.members.load();
        let Some(Wire::To(peer)) = members.policy(from).wire else { return None };
        [from, peer].iter().all(|&end| !members.policy(end).is_down).then_some(peer)
    }

    fn fork(&self) -> Box<dyn Forwarder> {
        Box::new(self.clone())
    }

    fn add_port(&self, port: PortId, log: &PortLog) {
        let mut learner = self.learner();
        learner.owners.reset_port(port);
        learner.logs.insert(port, log.clone());
    }

    fn remove_port(&self, port: PortId) {
        self.set_policy(port, &Policy::default());
        let mut learner = self.learner();
        learner.owners.reset_port(port);
        learner.logs.remove(&port);
    }

    fn serves_one_tenant(&self) -> bool {
        false
    }

    fn set_remote_half(&self, port: PortId, delegate: Option<Arc<dyn RemoteHalf>>) {
        self.learner().table.set_remote_half(port, delegate);
    }

    fn set_presence(&self, port: PortId, presence: Presence) {
        self.members.arc_swap().rcu(|members| members.with_receiver(port, presence == Presence::Receiving));
        let mut learner = self.learner();
        if learner.owners.set_running(port, presence != Presence::Absent) {
            learner.enforce_claims(port, &self.members());
        } else if presence == Presence::Absent {
            learner.forget(port);
        }
    }

    fn identify_guest(&self, port: PortId, guest: Option<GuestId>) {
        let mut learner = self.learner();
        if learner.owners.set_guest(port, guest) {
            learner.table.forget(port);
        }
    }

    fn disconnect(&self, port: PortId) {
        let mut learner = self.learner();
        learner.owners.disconnect(port);
        learner.loops.pardon(port);
    }
}

/// Says whether the run may go on.
#[inline(never)]
fn learn(
    learner: &mut Learner,
    run: &Run,
    frames: FrameGroup<'_>,
    from: PortId,
    members: &Members,
    now: Tick,
    to: &mut Routes,
) -> bool {
    let Some(frame) = frames.only(run.frames).first() else { return false };
    let scanned = learner.table.slots_scanned;
    let outcome = learner.learn(run, frame, from, members, now);
    to.cost += cost::LEARNING + cost::of_lookups(learner.table.slots_scanned - scanned);
    outcome.map_err(|reason| to.discard(run.frames, reason)).is_ok()
}

/// Returns the frames that go on, in a network that has VLANs.
#[inline(never)]
fn vet_tags<'a>(
    frames: FrameGroup<'a>,
    sender: &Policy,
    named: &VlanSet,
    learner: &Mutex<Learner>,
    to: &mut Routes,
) -> FrameGroup<'a> {
    let announce = |vlans: &VlanSet, has_untagged: bool, to: &mut Routes| {
        let Some((bit, frame)) = frames.with_bits().find(|(_, it)| vlan::is_announcement(*it)) else { return frames };
        to.follow_ups = vlan::announcements(frame, vlans, &lock(learner).table.vlans);
        frames.only(if has_untagged { u64::MAX } else { !bit })
    };
    match &sender.vlans {
        Vlans::Unnamed => {
            let hidden = frames.select(|frame| vlan::may_pass_for(frame.head(), named));
            if !hidden.is_empty() {
                to.discard(hidden.set(), DropReason::WrongVlan);
            }
            frames.only(!hidden.set())
        }
        Vlans::Named { untagged, tagged: Some(tagged) } => announce(tagged, untagged.is_some(), to),
        Vlans::All { .. } if sender.side != PortRole::Uplink => announce(named, true, to),
        Vlans::Named { tagged: None, .. } | Vlans::All { .. } => frames,
    }
}

/// Splits the frames into runs, drops those that the sender may not send, and returns how many are left.
#[inline(always)]
fn find_runs(
    mut rest: FrameGroup<'_>,
    sender: &Policy,
    named: &VlanSet,
    slots: &Slots,
    runs: &mut [Run; BATCH],
    to: &mut Routes,
) -> usize {
    let mut count = 0;
    while let Some(start) = rest.first().map(Frame::start) {
        let before = rest.set();
        rest = rest.without_first();
        while rest.first().is_some_and(|frame| frame.start() == start) {
            rest = rest.without_first();
        }
        match Run::admit(before ^ rest.set(), start, sender, named, slots) {
            Ok(run) => (runs[count % BATCH], count) = (run, count + 1),
            Err(reason) => to.discard(before ^ rest.set(), reason),
        }
    }
    count
}

/// Gathers the runs to be flooded at the front, one for each VLAN and tag, and returns how many there are.
fn add_flood(runs: &mut [Run; BATCH], floods: usize, index: usize) -> usize {
    let run = runs[index];
    let is_alike = |other: &&mut Run| other.tag == run.tag && other.is_spanning_tree() == run.is_spanning_tree();
    if let Some(alike) = runs[..floods].iter_mut().find(is_alike) {
        alike.frames |= run.frames;
        return floods;
    }
    runs[floods] = run;
    floods + 1
}

fn flood(members: &Members, from: PortId, run: &Run, is_blocked: impl Fn(PortId) -> bool, to: &mut Routes) {
    if is_blocked(from) {
        return to.discard(run.frames, DropReason::Loop);
    }
    let (sender, mut has_gone) = (members.policy(from), false);
    let named = members.named_vlans(sender.network).unwrap_or(&VlanSet::EMPTY);
    to.flooded |= run.frames;
    // An upstream switch that hears a guest's spanning tree may shut the host's link.
    let stays_inside = run.is_spanning_tree() && sender.side != PortRole::Uplink;
    for port in members.receivers(sender.network) {
        to.cost += cost::of_lookups(1);
        let receiver = members.policy(port);
        if port == from || stays_inside && receiver.side != PortRole::Guest {
            continue;
        }
        if let Ok(leaves_tagged) = receiver.leaves_tagged(run.vlan, sender, named) {
            match is_blocked(port) {
                true => to.withheld.push((port, run.frames)),
                false => run.send(port, leaves_tagged, to),
            }
            has_gone = true;
        }
    }
    if !has_gone {
        to.discard(run.frames, DropReason::NoDestination);
    }
}

/// For a sender that is down or has a wire.
fn route_on_wire(members: &Members, sender: &Policy, frames: u64, to: &mut Routes) {
    match sender.wire {
        _ if sender.is_down => to.discard(frames, DropReason::LinkDown),
        Some(Wire::To(peer)) if members.policy(peer).is_down => to.discard(frames, DropReason::LinkDown),
        Some(Wire::To(peer)) => to.send(frames, peer),
        _ => to.discard(frames, DropReason::NoDestination),
    }
}
