//! The decision of where frames go.

use std::sync::Arc;

use crate::policy::{Network, Policy, VlanSet};
use crate::{FrameGroup, GuestId, PortId, PortLog, Routes, Tick};

/// How far a port takes part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// Nothing of it runs: what was known about it no longer holds.
    Absent,
    /// It sends, but has no queue to receive with.
    Sending,
    Receiving,
}

/// Chooses destinations, as the MAC-learning bridge does.
pub trait Forwarder: Send {
    /// Sends each frame somewhere or drops it. Every frame is at least an Ethernet header long.
    fn route(&mut self, from: PortId, frames: FrameGroup<'_>, now: Tick, to: &mut Routes);

    /// Another handle on the same decisions, for another worker.
    fn fork(&self) -> Box<dyn Forwarder>;

    /// Called before anything else that names the port.
    fn add_port(&self, _port: PortId, _log: &PortLog) {}

    fn remove_port(&self, _port: PortId) {}

    /// Changes the ports' policies in one step. `settle` returns once every batch that was under way has ended.
    fn set_policies(&self, _policies: Vec<(PortId, Policy)>, settle: &dyn Fn()) {
        settle();
    }

    /// Has these VLANs, and no others, count as named though no port names them.
    fn reserve_vlans(&self, _vlans: Vec<(Network, VlanSet)>, _settle: &dyn Fn()) {}

    /// Whether its ports are all one party's, so that none needs protecting from another's slow memory.
    fn serves_one_tenant(&self) -> bool {
        true
    }

    /// Whether one flow may come from two of its ports in turn, so that a backlog must not serve each sender apart.
    fn moves_flows_between_ports(&self) -> bool {
        false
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

    /// Has the cache revoked whenever the port loses an address, before any frame follows.
    fn set_route_cache(&self, _port: PortId, _cache: Option<Arc<dyn RouteCache>>) {}
}

/// Remembers where a port's frames went, so that later ones need not cross the switch. Workers call it: it must not wait.
pub trait RouteCache: Send + Sync {
    /// Shows it a batch of the port, unless a stage at either end needs every frame.
    fn routed(&self, frames: FrameGroup<'_>, routes: &Routes, now: Tick);

    /// Frames to or from the port may go elsewhere from now on.
    fn revoke(&self);
}
