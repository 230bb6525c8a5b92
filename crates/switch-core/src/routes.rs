//! The destinations of one batch.

use crate::frame::{Retagging, TagChange, TagChanges};
use crate::{BATCH, DropReason, Drops, FrameSet, MAX_PORTS, PortId};

/// Frames are named by sets, so a broadcast keeps its place among unicasts.
pub struct Routes {
    sets: Box<[FrameSet; MAX_PORTS]>,
    ports: Vec<PortId>,
    drops: Option<Drops>,
    /// The frames whose destination is not known.
    pub flooded: FrameSet,
    /// At most a batch of frames that the port is to send next, as if they were its own.
    pub(crate) follow_ups: Vec<Vec<u8>>,
    /// Frames that count as dropped at the ports that would have got them.
    pub(crate) withheld: Vec<(PortId, FrameSet, DropReason)>,
    /// The work of deciding, where it is more than a lookup.
    pub(crate) cost: u64,
    /// By port: the frames whose tags change. It grows as far as it is needed.
    retagged: Vec<TagChanges>,
    vlans: [u16; BATCH],
}

impl Default for Routes {
    fn default() -> Self {
        Self {
            sets: Box::new([FrameSet::EMPTY; MAX_PORTS]),
            ports: Vec::new(),
            drops: None,
            flooded: FrameSet::EMPTY,
            follow_ups: Vec::new(),
            withheld: Vec::new(),
            cost: 0,
            retagged: Vec::new(),
            vlans: [0; BATCH],
        }
    }
}

impl Routes {
    #[inline(always)]
    pub fn send(&mut self, set: FrameSet, to: PortId) {
        let known = &mut self.sets[to.index() % MAX_PORTS];
        if known.is_empty() && !set.is_empty() {
            self.ports.push(to);
        }
        *known |= set;
    }

    /// Takes frames back from every port that they were sent to.
    pub(crate) fn withdraw(&mut self, set: FrameSet) {
        self.ports.retain(|port| {
            let known = &mut self.sets[port.index() % MAX_PORTS];
            *known -= set;
            if let Some(retagged) = self.retagged.get_mut(port.index()) {
                retagged.adopt(TagChanges::default(), set);
            }
            !known.is_empty()
        });
    }

    /// Changes the tags of frames of `vlan` that are sent to a port.
    pub(crate) fn retag(&mut self, set: FrameSet, to: PortId, change: TagChange, vlan: u16) {
        self.tag_changes(to).add(set, change);
        if matches!(change, TagChange::Set | TagChange::Push) {
            for index in set.indices() {
                self.vlans[index] = vlan;
            }
        }
    }

    fn tag_changes(&mut self, to: PortId) -> &mut TagChanges {
        self.retagged.resize(self.retagged.len().max(to.index() + 1), TagChanges::default());
        &mut self.retagged[to.index()]
    }

    /// The destination at this place in the order of delivery.
    pub(crate) fn destination(&self, place: usize) -> Option<PortId> {
        self.ports.get(place).copied()
    }

    /// Of the destinations from this place on, takes back all frames of those that `keep` refuses.
    pub(crate) fn retain_from(&mut self, place: usize, mut keep: impl FnMut(PortId, FrameSet) -> bool) {
        for index in (place..self.ports.len()).rev() {
            let port = self.ports[index];
            if !keep(port, self.sets[port.index() % MAX_PORTS]) {
                self.ports.swap_remove(index);
                self.sets[port.index() % MAX_PORTS] = FrameSet::EMPTY;
                if let Some(retagged) = self.retagged.get_mut(port.index()) {
                    *retagged = TagChanges::default();
                }
            }
        }
    }

    /// Sends `to` the frames of `model` that it does not get yet, with the tags that `model` gets them with.
    pub(crate) fn send_like(&mut self, model: PortId, to: PortId) {
        let new = self.sets[model.index() % MAX_PORTS] - self.sets[to.index() % MAX_PORTS];
        self.send(new, to);
        if let Some(changes) = self.retagging(model).map(|how| how.changes).filter(|_| !new.is_empty()) {
            self.tag_changes(to).adopt(changes, new);
        }
    }

    #[inline]
    pub(crate) fn retagging(&self, to: PortId) -> Option<Retagging<'_>> {
        let &changes = self.retagged.get(to.index())?;
        (!changes.frames().is_empty()).then_some(Retagging { changes, vlans: &self.vlans })
    }

    /// Counts frames as dropped at their sender.
    #[cold]
    pub fn discard(&mut self, set: FrameSet, reason: DropReason) {
        self.drops.get_or_insert_default().add(reason, set.count() as u64);
    }

    /// Each destination with its frames.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (PortId, FrameSet)> {
        self.ports.iter().map(|&port| (port, self.sets[port.index() % MAX_PORTS]))
    }

    /// The frames that go to `port` because they are for it, and arrive there as they were sent.
    pub fn plainly_to(&self, port: PortId) -> FrameSet {
        let retagged = self.retagging(port).map_or(FrameSet::EMPTY, |how| how.changes.frames());
        self.sets[port.index() % MAX_PORTS] - self.flooded - retagged
    }

    #[inline]
    pub(crate) fn drops(&self) -> Option<&Drops> {
        self.drops.as_ref()
    }

    #[inline]
    pub fn clear(&mut self) {
        for port in self.ports.drain(..) {
            self.sets[port.index() % MAX_PORTS] = FrameSet::EMPTY;
            if let Some(retagged) = self.retagged.get_mut(port.index()) {
                *retagged = Default::default();
            }
        }
        self.withheld.clear();
        self.drops = None;
        self.flooded = FrameSet::EMPTY;
        self.cost = 0;
    }
}
