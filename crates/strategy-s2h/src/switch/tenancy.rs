//! Grants and revokes the routes between the ports of one setter.
//!
//! A route is only ever the echo of a decision that the switch has just made for a real frame, so
//! whatever policy the switch has holds for it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};

use vuswitch_core::offload::Offload;
use vuswitch_core::{FrameGroup, PortId, RouteCache, Routes, Tick};
use vuswitch_port_runtime::lock;

use crate::channel::{Channel, RingId};
use crate::grant::{Grant, LEASE, flow_of};
use crate::ring::Producer;

#[derive(Default)]
pub(super) struct Tenancy {
    epoch: AtomicU32,
    /// Each with its number in the setter.
    members: Mutex<Vec<(PortId, u32, Arc<Channel>)>>,
}

impl Tenancy {
    /// Carries on from an earlier binary's epoch, so that none of its routes can become valid again.
    pub fn after(epoch: u32) -> Self {
        Self { epoch: epoch.into(), ..Self::default() }
    }

    pub fn epoch(&self) -> u32 {
        self.epoch.load(Acquire)
    }

    pub fn revoke(&self) {
        let members = lock(&self.members);
        // Release: a worker that reads the new epoch routes by the table that caused it.
        let epoch = self.epoch.fetch_add(1, Release).wrapping_add(1);
        members.iter().for_each(|(.., channel)| channel.epoch().store(epoch, Release));
    }
}

/// One port's part in a tenancy.
pub(super) struct TenancyMember {
    pub tenancy: Arc<Tenancy>,
    port: PortId,
    /// The switch must see every frame of a port that has a rate limit.
    pub is_limited: AtomicBool,
    /// Read before the batch is routed, so that a change meanwhile voids its grants.
    epoch: AtomicU32,
    grants: Mutex<Producer>,
}

impl TenancyMember {
    pub fn join(tenancy: Arc<Tenancy>, port: PortId, number: u32, channel: &Arc<Channel>) -> Arc<Self> {
        lock(&tenancy.members).push((port, number, channel.clone()));
        tenancy.revoke();
        let grants = Mutex::new(Producer::new(channel.clone(), RingId::Grants));
        Arc::new(Self { tenancy, port, is_limited: false.into(), epoch: 0.into(), grants })
    }

    pub fn leave(&self) {
        lock(&self.tenancy.members).retain(|&(port, ..)| port != self.port);
        self.tenancy.revoke();
    }

    pub fn note_epoch(&self) {
        self.epoch.store(self.tenancy.epoch(), Relaxed);
    }
}

impl RouteCache for TenancyMember {
    fn revoke(&self) {
        self.tenancy.revoke();
    }

    fn routed(&self, frames: FrameGroup<'_>, routes: &Routes, now: Tick) {
        if self.is_limited.load(Relaxed) {
            return;
        }
        let (epoch, until) = (self.epoch.load(Relaxed), now + LEASE);
        for &(port, to, _) in lock(&self.tenancy.members).iter() {
            let mut last = None;
            let flows = frames.only(routes.plainly_to(port)).into_iter().filter_map(flow_of);
            let mut flows = flows.filter(|&flow| last.replace(flow) != Some(flow)).peekable();
            if flows.peek().is_none() {
                continue;
            }
            // A setter that does not read this ring, or garbles it, only loses its routes.
            let _ = lock(&self.grants).produce(|writer| {
                for flow in flows {
                    let Some(room) = writer.add(Grant::LEN, &Offload::NONE) else { break };
                    room.fill(Grant { flow, to, epoch, until }.to_bytes().as_flattened().into());
                }
            });
        }
    }
}
