//! The decision of where frames go.

use std::sync::Arc;

use crate::frame::Retagging;
use crate::{BATCH, DropReason, Drops, FrameGroup, MAX_PORTS, PortLog, RemoteHalf, Tick};

/// A port's number within its switch. Numbers of removed ports are used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PortId(pub u16);

impl PortId {
    #[inline(always)]
    pub fn index(self) -> usize {
        usize::from(self.0)
    }
}

/// Where a guest's lowest memory lies, such as a file's device and inode, and the offset in it.
pub type GuestId = [u64; 3];

/// How far a port takes part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// Nothing of it runs: what was known about it no longer holds.
    Absent,
    /// It sends, but has no queue to receive with.
    Sending,
    Receiving,
}

/// Chooses destinations: the MAC-learning bridge, or a setter's wire.
pub trait Forwarder: Send {
    /// Sends each frame somewhere or drops it. Every frame is at least an Ethernet header long.
    fn route(&mut self, from: PortId, frames: FrameGroup<'_>, now: Tick, to: &mut Routes);

    /// Another handle on the same decisions, for another worker.
    fn fork(&self) -> Box<dyn Forwarder>;

    /// Called before anything else that names the port.
    fn add_port(&self, _port: PortId, _log: &PortLog) {}

    fn remove_port(&self, _port: PortId) {}

    /// Whether its ports are all one party's, so that none needs protecting from another's slow memory.
    fn serves_one_tenant(&self) -> bool {
        true
    }

    /// Tells all handles that a port came or went.
    fn set_presence(&self, port: PortId, presence: Presence);

    /// Ports with the same id belong to one guest.
    fn identify_guest(&self, _port: PortId, _guest: Option<GuestId>) {}

    /// The port's front end has left, and whoever comes next is another.
    fn disconnect(&self, _port: PortId) {}

    /// The port that gets every frame of `from` unchanged, if there is one.
    fn wire_from(&mut self, _from: PortId) -> Option<PortId> {
        None
    }

    /// Has the delegate revoke its routes whenever the port loses an address, before any frame follows.
    fn set_remote_half(&self, _port: PortId, _delegate: Option<Arc<dyn RemoteHalf>>) {}
}

/// The destinations of one batch. Frames are named by sets, so a broadcast keeps its place among unicasts.
pub struct Routes {
    sets: Box<[u64; MAX_PORTS]>,
    ports: Vec<PortId>,
    drops: Option<Drops>,
    /// The frames whose destination is not known.
    pub(crate) flooded: u64,
    /// At most a batch of frames that the port is to send next, as if they were its own.
    pub(crate) follow_ups: Vec<Vec<u8>>,
    /// Floods that ports do not get, because they form a loop.
    pub(crate) withheld: Vec<(PortId, u64)>,
    /// The work of deciding, where it is more than a lookup.
    pub(crate) cost: u64,
    /// By port: the frames that lose their tag, and those that get one. It grows as far as it is needed.
    retagged: Vec<[u64; 2]>,
    vlans: [u16; BATCH],
}

impl Default for Routes {
    fn default() -> Self {
        Self {
            sets: Box::new([0; MAX_PORTS]),
            ports: Vec::new(),
            drops: None,
            flooded: 0,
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
    pub fn send(&mut self, set: u64, to: PortId) {
        let known = &mut self.sets[to.index() % MAX_PORTS];
        if *known == 0 && set != 0 {
            self.ports.push(to);
        }
        *known |= set;
    }

    /// Has frames that are sent to a port get this VLAN's tag, or lose theirs.
    pub(crate) fn retag(&mut self, mut set: u64, to: PortId, vlan: Option<u16>) {
        self.retagged.resize(self.retagged.len().max(to.index() + 1), [0; 2]);
        self.retagged[to.index()][usize::from(vlan.is_some())] |= set;
        while let (Some(vlan), 1..) = (vlan, set) {
            self.vlans[set.trailing_zeros() as usize] = vlan;
            set &= set - 1;
        }
    }

    #[inline]
    pub(crate) fn retagging(&self, to: PortId) -> Option<Retagging<'_>> {
        let &[stripped, tagged] = self.retagged.get(to.index()).filter(|sets| **sets != [0; 2])?;
        Some(Retagging { stripped, tagged, vlans: &self.vlans })
    }

    /// Counts frames as dropped at their sender.
    #[cold]
    pub fn discard(&mut self, set: u64, reason: DropReason) {
        self.drops.get_or_insert_default().add(reason, set.count_ones().into());
    }

    /// Each destination with its frames.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (PortId, u64)> {
        self.ports.iter().map(|&port| (port, self.sets[port.index() % MAX_PORTS]))
    }

    /// The frames that go to `port` because they are for it, and arrive there as they were sent.
    pub fn plainly_to(&self, port: PortId) -> u64 {
        let retagged = self.retagging(port).map_or(0, |how| how.stripped | how.tagged);
        self.sets[port.index() % MAX_PORTS] & !self.flooded & !retagged
    }

    #[inline]
    pub fn drops(&self) -> Option<&Drops> {
        self.drops.as_ref()
    }

    #[inline]
    pub fn clear(&mut self) {
        for port in self.ports.drain(..) {
            self.sets[port.index() % MAX_PORTS] = 0;
            self.retagged.get_mut(port.index()).into_iter().for_each(|sets| *sets = [0; 2]);
        }
        self.withheld.clear();
        (self.drops, self.flooded, self.cost) = (None, 0, 0);
    }
}
