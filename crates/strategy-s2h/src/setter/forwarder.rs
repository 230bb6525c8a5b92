//! Where a setter's frames go: from a guest to its uplink and back, or along a route.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use vuswitch_core::{DropReason, Forwarder, FrameGroup, PortId, Presence, Routes, Tick};
use vuswitch_port_runtime::lock;

use super::backpressure::Backpressure;

pub(super) enum SetterPortRole {
    Guest { backpressure: Arc<Backpressure>, uplink: PortId },
    Uplink { guest: PortId },
}

/// Clones are the same.
#[derive(Clone, Default)]
pub(super) struct SetterForwarder {
    pub roles: Arc<Mutex<BTreeMap<PortId, SetterPortRole>>>,
}

impl Forwarder for SetterForwarder {
    fn route(&mut self, from: PortId, frames: FrameGroup<'_>, now: Tick, to: &mut Routes) {
        match lock(&self.roles).get(&from) {
            Some(SetterPortRole::Guest { backpressure, uplink }) => {
                let routed = backpressure.route(frames, now, to);
                to.send(frames.set() - routed, *uplink);
            }
            Some(SetterPortRole::Uplink { guest }) => to.send(frames.set(), *guest),
            None => to.discard(frames.set(), DropReason::NoDestination),
        }
    }

    fn fork(&self) -> Box<dyn Forwarder> {
        Box::new(self.clone())
    }

    /// A flow comes from the uplink until its route starts, and again when that ends.
    fn moves_flows_between_ports(&self) -> bool {
        true
    }

    fn set_presence(&self, port: PortId, presence: Presence) {
        if let Some(SetterPortRole::Guest { backpressure, .. }) = lock(&self.roles).get(&port) {
            backpressure.control.set_presence(presence);
        }
    }
}
