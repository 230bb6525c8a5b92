//! Where a setter's frames go: from a guest to its uplink and back, or along a route.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use vuswitch_core::{DropReason, Forwarder, FrameGroup, Notifier, PortId, Presence, Priority, Routes, Tick};

use super::gate::Gate;
use crate::channel::Channel;
use crate::lock;

pub(super) enum Role {
    Guest { gate: Arc<Gate>, uplink: PortId },
    Uplink { guest: PortId },
}

/// A guest with a session.
pub(super) struct Peer {
    pub port: PortId,
    pub channel: Arc<Channel>,
    pub priority: Priority,
}

/// What a setter's stations share.
#[derive(Default)]
pub(super) struct Board {
    pub roles: Mutex<BTreeMap<PortId, Role>>,
    /// By the numbers that the switch knows them by.
    pub peers: Mutex<BTreeMap<u32, Peer>>,
    /// For waking guests' queues.
    pub notifier: Mutex<Notifier>,
    class: AtomicU8,
}

impl Board {
    pub fn set_peer(&self, number: u32, peer: Option<Peer>) {
        let mut peers = lock(&self.peers);
        match peer {
            Some(peer) => peers.insert(number, peer),
            None => peers.remove(&number),
        };
        self.class.store(peers.values().map(|peer| peer.priority).min().unwrap_or_default() as u8, Relaxed);
    }

    /// The highest priority among the guests.
    pub fn class(&self) -> Priority {
        [Priority::High, Priority::Normal, Priority::Low][usize::from(self.class.load(Relaxed))]
    }
}

pub(super) struct Wire(pub Arc<Board>);

impl Forwarder for Wire {
    fn route(&mut self, from: PortId, frames: FrameGroup<'_>, now: Tick, to: &mut Routes) {
        match lock(&self.0.roles).get(&from) {
            Some(Role::Guest { gate, uplink }) => {
                let routed = gate.route(frames, now, to);
                to.send(frames.set() - routed, *uplink);
            }
            Some(Role::Uplink { guest }) => to.send(frames.set(), *guest),
            None => to.discard(frames.set(), DropReason::NoDestination),
        }
    }

    fn fork(&self) -> Box<dyn Forwarder> {
        Box::new(Self(self.0.clone()))
    }

    fn set_presence(&self, port: PortId, presence: Presence) {
        if let Some(Role::Guest { gate, .. }) = lock(&self.0.roles).get(&port) {
            gate.line.set_presence(presence);
        }
    }
}
