//! The destinations of one batch.

use crate::frame::Retagging;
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
    /// By port: the frames that lose their tag, and those that get one. It grows as far as it is needed.
    retagged: Vec<[FrameSet; 2]>,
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
            for retagged in self.retagged.get_mut(port.index()).into_iter().flatten() {
                *retagged -= set;
            }
            !known.is_empty()
        });
    }

    /// Has frames that are sent to a port get this VLAN's tag, or lose theirs.
    pub(crate) fn retag(&mut self, set: FrameSet, to: PortId, vlan: Option<u16>) {
        self.retagged.resize(self.retagged.len().max(to.index() + 1), Default::default());
        self.retagged[to.index()][usize::from(vlan.is_some())] |= set;
        if let Some(vlan) = vlan {
            set.indices().for_each(|index| self.vlans[index] = vlan);
        }
    }

    #[inline]
    pub(crate) fn retagging(&self, to: PortId) -> Option<Retagging<'_>> {
        let &[stripped, tagged] = self.retagged.get(to.index())?;
        (!(stripped | tagged).is_empty()).then_some(Retagging { stripped, tagged, vlans: &self.vlans })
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
        let retagged = self.retagging(port).map_or(FrameSet::EMPTY, |how| how.stripped | how.tagged);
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
