//! The MAC-learning bridge.

mod members;
mod policy;
mod run;
mod table;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use arc_swap::{ArcSwap, Cache};

use crate::{BATCH, Delegate, DropReason, Forward, Frame, Group, MacAddr, PortId, Presence, Routes, Tick};
use members::Members;
pub use policy::{Policy, Side, Vlans, Wire};
use run::Run;
pub(crate) use table::mix;
pub use table::{AGEING_SECONDS, Learned};
use table::{Slots, Table};

/// How many addresses one port may have in the table, unless set otherwise.
pub const DEFAULT_ADDRESSES_PER_PORT: usize = 8192;

type Cached<T> = Cache<Arc<ArcSwap<T>>, Arc<T>>;

/// Learns source addresses, forwards known unicast and floods the rest. Clones share one table.
#[derive(Clone)]
pub struct Bridge {
    table: Arc<Table>,
    slots: Cached<Slots>,
    members: Cached<Members>,
    runs: Box<[Run; BATCH]>,
}

impl Bridge {
    pub fn new(addresses_per_port: usize) -> Self {
        let table = Arc::new(Table::new(addresses_per_port));
        Self {
            slots: Cache::new(table.current.clone()),
            table,
            members: Cache::new(Arc::default()),
            runs: Box::new([Run::default(); BATCH]),
        }
    }

    /// Every address that is known now, in no order.
    pub fn learned(&self, now: Tick) -> Vec<Learned> {
        self.table.rows(now.seconds())
    }

    /// Changes a port's policy, for the batches that start from now on, and says whether it was another.
    /// If so, `forget` the port's addresses once the earlier batches have ended.
    pub fn set_policy(&self, port: PortId, policy: &Policy) -> bool {
        let is_new = self.members.arc_swap().load().policy(port) != policy;
        if is_new {
            self.members.arc_swap().rcu(|members| members.with_policy(port, policy));
        }
        is_new
    }

    /// The addresses that two ports have both used within the last minute, by turns, each with those ports.
    pub fn contested(&self, now: Tick) -> Vec<(MacAddr, [PortId; 2])> {
        self.table.writer().contested(now.seconds())
    }

    /// Adds an address that another bridge had learned. Its port must have its policy.
    pub fn import(&self, learned: &Learned, now: Tick) {
        let [a, b, c, d, e, f] = learned.mac.0;
        let network = self.members.arc_swap().load().policy(learned.port).network;
        let key =
            self.table.current.load().prepare(u64::from_le_bytes([a, b, c, d, e, f, 0, 0]), learned.vlan, network);
        self.table.writer().learn(key, learned.port, now.seconds().saturating_sub(learned.age_seconds));
    }

    pub fn forget(&self, port: PortId) {
        self.table.writer().forget(port);
    }
}

impl Forward for Bridge {
    fn route(&mut self, from: PortId, frames: Group<'_>, now: Tick, to: &mut Routes) {
        let (members, now) = (&**self.members.load(), now.seconds());
        let sender = members.policy(from);
        if !sender.is_bridged() {
            return route_on_wire(members, sender, frames.set(), to);
        }
        let mut slots = self.slots.load();
        let count = find_runs(frames, sender, slots, &mut self.runs, to);
        let (mut writer, mut floods) = (None, 0);
        for index in 0..count {
            let run = &self.runs[index];
            if !slots.find(run.source).is_some_and(|slot| slot.refresh(from, now)) {
                writer.get_or_insert_with(|| self.table.writer()).learn(run.source, from, now);
                slots = self.slots.load();
            }
            // Multicast addresses are never learned, so they are never found.
            match slots.find(run.destination).and_then(|slot| slot.port(now)) {
                Some(port) if port == from => to.discard(run.frames, DropReason::NoDestination),
                Some(port) => match members.policy(port).leaves_tagged(run.vlan, sender) {
                    Ok(leaves_tagged) => run.send(port, leaves_tagged, to),
                    Err(reason) => to.discard(run.frames, reason),
                },
                None => floods = add_flood(&mut self.runs, floods, index),
            }
        }
        drop(writer);
        self.runs[..floods].iter().for_each(|run| flood(members, from, run, to));
    }

    fn wire_from(&mut self, from: PortId) -> Option<PortId> {
        let members = self.members.load();
        let Some(Wire::To(peer)) = members.policy(from).wire else { return None };
        [from, peer].iter().all(|&end| !members.policy(end).is_down).then_some(peer)
    }

    fn fork(&self) -> Box<dyn Forward> {
        Box::new(self.clone())
    }

    fn set_delegate(&self, port: PortId, delegate: Option<Arc<dyn Delegate>>) {
        self.table.writer().set_delegate(port, delegate);
    }

    fn set_presence(&self, port: PortId, presence: Presence) {
        self.members.arc_swap().rcu(|members| members.with_receiver(port, presence == Presence::Receiving));
        if presence == Presence::Absent {
            self.forget(port);
        }
    }
}

/// Splits the frames into runs, drops those that the sender may not send, and returns how many are left.
#[inline(always)]
fn find_runs(mut rest: Group<'_>, sender: &Policy, slots: &Slots, runs: &mut [Run; BATCH], to: &mut Routes) -> usize {
    let mut count = 0;
    while let Some(start) = rest.first().map(Frame::start) {
        let before = rest.set();
        rest = rest.without_first();
        while rest.first().is_some_and(|frame| frame.start() == start) {
            rest = rest.without_first();
        }
        match Run::admit(before ^ rest.set(), start, sender, slots) {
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

fn flood(members: &Members, from: PortId, run: &Run, to: &mut Routes) {
    let (sender, mut has_gone) = (members.policy(from), false);
    to.flooded |= run.frames;
    // An upstream switch that hears a guest's spanning tree may shut the host's link.
    let stays_inside = run.is_spanning_tree() && sender.side != Side::Uplink;
    let may_hear = |&port: &PortId| port != from && !(stays_inside && members.policy(port).side != Side::Guest);
    for port in members.receivers(sender.network).filter(may_hear) {
        if let Ok(leaves_tagged) = members.policy(port).leaves_tagged(run.vlan, sender) {
            run.send(port, leaves_tagged, to);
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
