//! One guest's routes to others of its tenant.
//!
//! A frame on a route would overtake those that went by way of the switch. So before a route starts,
//! the guest is not read until they have left the ring to the switch, and then the rings to its peers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use vuswitch_core::{FrameGroup, FrameSet, PortId, Routes, Tick};
use vuswitch_port_runtime::lock;

use super::shared::SetterShared;
use crate::channel::{Channel, RingId};
use crate::grant::{Flow, Grant, LEASE, flow_of};
use crate::ring::Consumer;

const MOST_ROUTES: usize = 1024;
const LONGEST_HOLD: Duration = Duration::from_millis(1);
/// The least time from one hold to the next, so that holds cost a guest little.
const HOLD_INTERVAL: Duration = Duration::from_millis(5);

struct Route {
    to: PortId,
    until: Tick,
    has_started: bool,
}

enum RouteHold {
    /// Earlier frames are on their way to the switch.
    UntilAtSwitch,
    /// They are before these positions in the peers' rings.
    UntilAtPeers(Vec<u32>),
}

pub(super) struct RouteTable {
    grants: Consumer,
    epoch: u32,
    routes: BTreeMap<Flow, Route>,
    /// The channels of the routes' destinations.
    peers: BTreeMap<PortId, Arc<Channel>>,
    has_started_routes: bool,
    has_new_routes: bool,
    hold: Option<(RouteHold, Tick)>,
    next_hold: Tick,
}

impl RouteTable {
    pub fn new(channel: Arc<Channel>) -> Self {
        Self {
            grants: Consumer::new(channel, RingId::Grants),
            epoch: 0,
            routes: BTreeMap::new(),
            peers: BTreeMap::new(),
            has_started_routes: false,
            has_new_routes: false,
            hold: None,
            next_hold: Tick::default(),
        }
    }

    /// Sends the frames that have a route, and returns their set.
    #[inline]
    pub fn route(&mut self, frames: FrameGroup<'_>, now: Tick, to: &mut Routes) -> FrameSet {
        self.check_epoch();
        let mut rest = frames;
        let mut routed = FrameSet::EMPTY;
        while let Some(first) = rest.first().filter(|_| self.has_started_routes) {
            let before = rest.set();
            let flow = flow_of(first);
            rest = rest.without_first();
            let Some(flow) = flow else {
                // Later frames must not overtake a broadcast either.
                if first.start().is_for_a_group() {
                    self.routes.values_mut().for_each(|route| route.has_started = false);
                    self.has_started_routes = false;
                    self.has_new_routes = true;
                }
                continue;
            };
            while rest.first().is_some_and(|next| flow_of(next) == Some(flow)) {
                rest = rest.without_first();
            }
            match self.routes.get(&flow) {
                Some(route) if route.until <= now => drop(self.routes.remove(&flow)),
                Some(route) if route.has_started => {
                    let run = frames.only(before - rest.set());
                    to.send(run.set(), route.to);
                    routed |= run.set();
                    let bytes = run.bytes();
                    self.grants.channel.counters().routed_from_guest.add(run.len(), bytes);
                    if let Some(peer) = self.peers.get(&route.to) {
                        peer.counters().routed_to_guest.add(run.len(), bytes);
                    }
                }
                _ => {}
            }
        }
        routed
    }

    /// Takes in new routes, and says whether the guest must not be read now, for one of them to start.
    #[inline]
    pub fn must_wait(&mut self, is_ring_empty: bool, shared: &SetterShared) -> bool {
        (self.has_new_routes || !self.grants.is_empty()) && self.start_routes(is_ring_empty, shared, Tick::now())
    }

    fn start_routes(&mut self, is_ring_empty: bool, shared: &SetterShared, now: Tick) -> bool {
        self.check_epoch();
        if !matches!(self.hold, Some((RouteHold::UntilAtPeers(_), _))) {
            self.read_grants(shared, now);
        }
        if !self.has_new_routes || now < self.next_hold {
            return false;
        }
        let (hold, since) = self.hold.get_or_insert((RouteHold::UntilAtSwitch, now));
        let rings = || self.peers.values().map(|channel| channel.ring(RingId::ToSetter));
        // What is in the switch's backlog has no position yet.
        if matches!(hold, RouteHold::UntilAtSwitch)
            && is_ring_empty
            && rings().all(|it| it.producer.has_backlog.load(Acquire) == 0)
        {
            *hold = RouteHold::UntilAtPeers(rings().map(|ring| ring.producer.position.load(Acquire)).collect());
        }
        let has_passed = |(ring, &mark): (&crate::channel::SharedRing, &u32)| {
            ring.consumer.position.load(Acquire).wrapping_sub(mark) as i32 >= 0
        };
        if matches!(hold, RouteHold::UntilAtPeers(marks) if rings().zip(&*marks).all(has_passed)) {
            self.routes.values_mut().for_each(|route| route.has_started = true);
            self.has_started_routes = true;
            self.has_new_routes = false;
        } else if now - *since < LONGEST_HOLD {
            return true;
        }
        self.hold = None;
        self.next_hold = now + HOLD_INTERVAL;
        false
    }

    fn read_grants(&mut self, shared: &SetterShared, now: Tick) {
        if self.routes.len() >= MOST_ROUTES {
            self.routes.retain(|_, route| route.until > now);
        }
        let peers = lock(&shared.peers);
        // A switch that garbles this ring only grants nothing.
        let _ = self.grants.consume(|_, record| {
            let grant = record.read().map(Grant::from_bytes).filter(|it| it.epoch == self.epoch && it.until > now);
            if let Some((grant, peer)) = grant.and_then(|grant| Some((grant, peers.get(&grant.to)?)))
                && self.routes.len() < MOST_ROUTES
                && self.routes.get(&grant.flow).is_none_or(|route| !route.has_started)
            {
                let until = grant.until.min(now + LEASE);
                self.routes.insert(grant.flow, Route { to: peer.port, until, has_started: false });
                self.peers.insert(peer.port, peer.channel.clone());
                self.has_new_routes = true;
            }
            true
        });
        self.grants.release();
    }

    #[inline]
    fn check_epoch(&mut self) {
        let epoch = self.grants.channel.epoch().load(Acquire);
        if std::mem::replace(&mut self.epoch, epoch) != epoch {
            self.routes.clear();
            self.peers.clear();
            self.has_started_routes = false;
            self.has_new_routes = false;
            self.hold = None;
        }
    }
}
