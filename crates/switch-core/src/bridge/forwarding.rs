//! Where the bridge sends a batch, and how its ports change.

use std::sync::{Arc, Mutex, MutexGuard};

use arc_swap::{ArcSwap, Cache, Guard};

use super::learner::{AddressConflict, Learner};
use super::loops::FloodControl;
use super::owners::{self, AddressUsage};
use super::policies::PortPolicies;
use super::run::FrameRun;
use super::seniority::AddressLoss;
use super::table::{AddressSlots, LearnedAddress};
use super::tags;
use crate::policy::{Network, Policy, PortRole, VlanSet, Vlans, Wire};
use crate::sync::lock;
use crate::{
    BATCH, DropReason, Forwarder, Frame, FrameGroup, FrameSet, GuestId, PortId, PortLog, Presence, RouteCache, Routes,
    Tick, cost,
};

/// How many addresses one port may have in the table, unless set otherwise.
pub const DEFAULT_ADDRESSES_PER_PORT: usize = 8192;

type Cached<T> = Cache<Arc<ArcSwap<T>>, Arc<T>>;

/// Learns source addresses, forwards known unicast and floods the rest. Clones share one table.
#[derive(Clone)]
pub struct Bridge {
    learner: Arc<Mutex<Learner>>,
    slots: Cached<AddressSlots>,
    policies: Cached<PortPolicies>,
    floods: Arc<FloodControl>,
    runs: Box<[FrameRun; BATCH]>,
}

impl Bridge {
    pub fn new(addresses_per_port: usize) -> Self {
        let learner = Learner::new(addresses_per_port);
        Self {
            slots: Cache::new(learner.table.published.clone()),
            policies: Cache::new(Arc::default()),
            floods: learner.loops.control.clone(),
            learner: Arc::new(Mutex::new(learner)),
            runs: Box::new([FrameRun::default(); BATCH]),
        }
    }

    fn learner(&self) -> MutexGuard<'_, Learner> {
        lock(&self.learner)
    }

    fn policies(&self) -> Guard<Arc<PortPolicies>> {
        self.policies.arc_swap().load()
    }

    /// Every address that is known now, in no order.
    pub fn learned(&self, now: Tick) -> Vec<LearnedAddress> {
        self.slots.arc_swap().load().rows(now.seconds()).collect()
    }

    /// Up to `most` of the addresses that are known at a port.
    pub fn learned_at(&self, port: PortId, most: usize, now: Tick) -> Vec<crate::MacAddr> {
        self.learner().table.addresses_at(port, now.seconds()).take(most).collect()
    }

    /// Forgets the addresses that are known at a port. Those that it owns stay its own.
    pub fn flush(&self, port: PortId) {
        self.learner().table.forget(port);
    }

    /// For the batches that start from now on. Returns the VLANs that have come to be named, or ceased to be.
    fn change_policies(&self, change: impl Fn(&mut PortPolicies)) -> VlanSet {
        let before = self.policies.arc_swap().rcu(|policies| {
            let mut changed = PortPolicies::clone(policies);
            change(&mut changed);
            changed
        });
        self.policies().vlans_changed_since(&before)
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
        let mut learner = self.learner();
        let policies = self.policies();
        let Learner { table, owners, .. } = &mut *learner;
        let mut own = learned.iter().map(|it| it.mac).filter(|&mac| !owners::is_virtual_router(mac));
        // Of several, the first is not known, and to guess would pin down an address that should move.
        let has_several = own.next().is_some_and(|first| own.any(|other| other != first));
        owners.set_usage(port, usage.unwrap_or(AddressUsage { has_spoken: has_several, ..AddressUsage::default() }));
        owners.import_losses(port, losses);
        for it in learned {
            let key = table.table.key(it.mac, it.vlan, policies.policy(port).network.id);
            if usage.is_some() || owners.admit(key, port, &policies, now.seconds()).is_ok() {
                if usage.is_none() {
                    owners.note_use(it.mac, port, &policies);
                }
                table.learn(key, port, now.seconds().saturating_sub(it.age_seconds));
            }
        }
        if usage.is_none() {
            learner.enforce_claims(port, &policies);
        }
    }
}

impl Forwarder for Bridge {
    fn route(&mut self, from: PortId, frames: FrameGroup<'_>, now: Tick, to: &mut Routes) {
        let policies = &**self.policies.load();
        let seconds = now.seconds();
        let sender = policies.policy(from);
        if !sender.is_bridged() {
            return route_on_wire(policies, sender, frames.set(), to);
        }
        let (named, frames) = match policies.named_vlans(sender.network.id) {
            Some(named) => (named, vet_tags(frames, sender, named, &self.learner, to)),
            None => (&VlanSet::EMPTY, frames),
        };
        let mut slots = self.slots.load();
        let count = find_runs(frames, sender, named, slots, &mut self.runs, to);
        let mut learner = None;
        let mut floods = 0;
        for index in 0..count {
            let run = &self.runs[index];
            if !slots.find(run.source).is_some_and(|slot| slot.refresh(from, seconds)) {
                let learner = learner.get_or_insert_with(|| lock(&self.learner));
                let is_learned = learn(learner, run, frames, from, policies, now, to);
                slots = self.slots.load();
                if !is_learned {
                    continue;
                }
            }
            // Multicast addresses are never learned, so they are never found.
            match slots.find(run.destination).and_then(|slot| slot.port(seconds)) {
                Some(port) if port == from => to.discard(run.frames, DropReason::NoDestination),
                Some(port) => match policies.policy(port).tagging(run.vlan, sender, named) {
                    Ok(tagging) => run.send(port, tagging, to),
                    Err(reason) => to.discard(run.frames, reason),
                },
                None => floods = add_flood(&mut self.runs, floods, index),
            }
        }
        drop(learner);
        for run in &self.runs[..floods] {
            if self.floods.is_watched(from) {
                lock(&self.learner).flooded(from, frames.only(run.frames), policies, now);
            }
            self.floods.remember(frames.only(run.frames), now);
            flood(policies, from, run, |port| self.floods.is_blocked(port, now), to);
        }
    }

    fn wire_from(&mut self, from: PortId) -> Option<PortId> {
        let policies = self.policies.load();
        let Some(Wire::To(peer)) = policies.policy(from).wire else { return None };
        [from, peer].iter().all(|&end| !policies.policy(end).is_down).then_some(peer)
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
        let changed_vlans = self.change_policies(|policies| policies.set_policies(&[(port, Arc::default())]));
        let mut learner = self.learner();
        learner.owners.reset_port(port);
        learner.logs.remove(&port);
        learner.enforce_vlans(&changed_vlans, &self.policies());
    }

    /// Each port whose policy is another starts afresh.
    fn set_policies(&self, policies: Vec<(PortId, Policy)>, settle: &dyn Fn()) {
        let changes = policies.into_iter().filter(|(port, policy)| self.policies().policy(*port) != policy);
        let changes: Vec<_> = changes.map(|(port, policy)| (port, Arc::new(policy))).collect();
        for (port, policy) in &changes {
            self.learner().owners.set_identity(*port, policy.identity.clone());
        }
        let changed_vlans = self.change_policies(|policies| policies.set_policies(&changes));
        settle();
        for &(port, _) in &changes {
            let mut learner = self.learner();
            learner.forget(port);
            learner.loops.pardon(port);
            learner.enforce_claims(port, &self.policies());
        }
        self.learner().enforce_vlans(&changed_vlans, &self.policies());
    }

    fn reserve_vlans(&self, vlans: Vec<(Network, VlanSet)>, settle: &dyn Fn()) {
        let reserved = Arc::new(vlans);
        let changed_vlans = self.change_policies(|policies| {
            policies.reserved = reserved.clone();
            policies.gather_named_vlans();
        });
        if changed_vlans != VlanSet::EMPTY {
            settle();
            self.learner().enforce_vlans(&changed_vlans, &self.policies());
        }
    }

    fn serves_one_tenant(&self) -> bool {
        false
    }

    fn set_route_cache(&self, port: PortId, cache: Option<Arc<dyn RouteCache>>) {
        self.learner().table.set_route_cache(port, cache);
    }

    fn set_presence(&self, port: PortId, presence: Presence) {
        self.change_policies(|policies| policies.set_receiver(port, presence == Presence::Receiving));
        let mut learner = self.learner();
        if learner.owners.set_running(port, presence != Presence::Absent) {
            learner.enforce_claims(port, &self.policies());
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
    run: &FrameRun,
    frames: FrameGroup<'_>,
    from: PortId,
    policies: &PortPolicies,
    now: Tick,
    to: &mut Routes,
) -> bool {
    let Some(frame) = frames.only(run.frames).first() else { return false };
    let scanned = learner.table.slots_scanned;
    let outcome = learner.learn(run, frame, from, policies, now);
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
        let Some((bit, frame)) = frames.with_bits().find(|(_, it)| tags::is_announcement(*it)) else { return frames };
        to.follow_ups = tags::announcements(frame, vlans, &lock(learner).table.vlans);
        if has_untagged { frames } else { frames.only(frames.set() - bit) }
    };
    match &sender.vlans {
        Vlans::Unnamed => {
            let hidden = frames.select(|frame| tags::may_pass_for(frame.head(), named));
            if !hidden.is_empty() {
                to.discard(hidden.set(), DropReason::WrongVlan);
            }
            frames.only(frames.set() - hidden.set())
        }
        Vlans::Named { untagged, tagged: Some(tagged) } => announce(tagged, untagged.is_some(), to),
        Vlans::All { .. } if sender.role != PortRole::Uplink => announce(named, true, to),
        Vlans::Named { tagged: None, .. } | Vlans::All { .. } | Vlans::Tunnel(_) => frames,
    }
}

/// Splits the frames into runs, drops those that the sender may not send, and returns how many are left.
#[inline(always)]
fn find_runs(
    mut rest: FrameGroup<'_>,
    sender: &Policy,
    named: &VlanSet,
    slots: &AddressSlots,
    runs: &mut [FrameRun; BATCH],
    to: &mut Routes,
) -> usize {
    let mut count = 0;
    while let Some(start) = rest.first().map(Frame::start) {
        let before = rest.set();
        rest = rest.without_first();
        while rest.first().is_some_and(|frame| frame.start() == start) {
            rest = rest.without_first();
        }
        match FrameRun::admit(before - rest.set(), start, sender, named, slots) {
            Ok(run) => {
                runs[count % BATCH] = run;
                count += 1;
            }
            Err(reason) => to.discard(before - rest.set(), reason),
        }
    }
    count
}

/// Gathers the runs to be flooded at the front, one for each VLAN and tag, and returns how many there are.
fn add_flood(runs: &mut [FrameRun; BATCH], floods: usize, index: usize) -> usize {
    let run = runs[index];
    let is_alike = |other: &&mut FrameRun| other.tag == run.tag && other.is_spanning_tree() == run.is_spanning_tree();
    if let Some(alike) = runs[..floods].iter_mut().find(is_alike) {
        alike.frames |= run.frames;
        return floods;
    }
    runs[floods] = run;
    floods + 1
}

fn flood(policies: &PortPolicies, from: PortId, run: &FrameRun, is_blocked: impl Fn(PortId) -> bool, to: &mut Routes) {
    if is_blocked(from) {
        return to.discard(run.frames, DropReason::Loop);
    }
    let sender = policies.policy(from);
    let mut has_gone = false;
    let named = policies.named_vlans(sender.network.id).unwrap_or(&VlanSet::EMPTY);
    to.flooded |= run.frames;
    // An upstream switch that hears a guest's spanning tree may shut the host's link.
    let stays_inside = run.is_spanning_tree() && sender.role != PortRole::Uplink;
    for port in policies.receivers(sender.network.id) {
        to.cost += cost::of_lookups(1);
        let receiver = policies.policy(port);
        if port == from || stays_inside && receiver.role != PortRole::Guest {
            continue;
        }
        if let Ok(tagging) = receiver.tagging(run.vlan, sender, named) {
            match is_blocked(port) {
                true => to.withheld.push((port, run.frames, DropReason::Loop)),
                false => run.send(port, tagging, to),
            }
            has_gone = true;
        }
    }
    if !has_gone {
        to.discard(run.frames, DropReason::NoDestination);
    }
}

/// For a sender that is down or has a wire.
fn route_on_wire(policies: &PortPolicies, sender: &Policy, frames: FrameSet, to: &mut Routes) {
    match sender.wire {
        _ if sender.is_down => to.discard(frames, DropReason::LinkDown),
        Some(Wire::To(peer)) if policies.policy(peer).is_down => to.discard(frames, DropReason::LinkDown),
        Some(Wire::To(peer)) => to.send(frames, peer),
        _ => to.discard(frames, DropReason::NoDestination),
    }
}
