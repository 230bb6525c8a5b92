//! What each port of a setter knows of the others.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use vuswitch_core::{Notifier, PortId, Priority};
use vuswitch_port_runtime::lock;

use crate::channel::Channel;

/// A guest with a session.
pub(super) struct TenantPeer {
    pub port: PortId,
    pub channel: Arc<Channel>,
    pub priority: Priority,
}

#[derive(Default)]
pub(super) struct SetterShared {
    /// By the numbers that the switch knows them by.
    pub peers: Mutex<BTreeMap<u32, TenantPeer>>,
    /// For waking guests' queues.
    pub notifier: Mutex<Notifier>,
    class: AtomicU8,
}

impl SetterShared {
    pub fn set_peer(&self, number: u32, peer: Option<TenantPeer>) {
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
