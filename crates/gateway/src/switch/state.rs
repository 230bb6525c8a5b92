//! What a switch knows of one gateway, whichever child runs it.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use vuswitch_core::{MacAddr, eventfd};
use vuswitch_port_runtime::lock;
use vuswitch_stages::gateway::{GatewayClaims, LeaseClaim, SharedClaims};

use super::lease_store::LeaseStore;
use super::listeners::{self, ForwardListeners};
use crate::forward::{ForwardTarget, HostPort, PortForward};
use crate::lane_protocol::LaneSocket;
use crate::lease::{Lease, LeaseTable, unix_time};
use crate::protocol::RouterSetup;
use crate::refusal::Refusal;
use crate::settings::GatewaySettings;

/// For how long `doctor` tells of a refusal.
const RECENT: Duration = Duration::from_secs(60);
/// A child that has been broken into could name any number of ports.
const MOST_REFUSALS: usize = 65_536;

/// Clones are the same gateway.
#[derive(Clone)]
pub struct Gateway(Arc<SharedGateway>);

impl PartialEq for Gateway {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

struct SharedGateway {
    name: String,
    state: Mutex<GatewayState>,
    /// For a change of `confirmed`.
    confirmation: Condvar,
    claims: SharedClaims,
    store: LeaseStore,
}

#[derive(Default)]
pub(super) struct GatewayState {
    pub settings: GatewaySettings,
    pub keys: BTreeMap<String, String>,
    pub mtu: Option<u16>,
    pub tunnel_ports: Vec<u16>,
    pub guarded_addresses: BTreeMap<String, Ipv4Addr>,
    /// Those of the whole switch, whichever gateway they belong to.
    pub own_listeners: Arc<Mutex<OwnListeners>>,
    pub listeners: ForwardListeners,
    /// Counts the changes that a child must be told of, and says how far it has followed.
    pub serial: u64,
    pub confirmed: u64,
    /// Wakes the port's thread, while that has a child.
    pub wakeup: Weak<OwnedFd>,
    /// The sockets that the child has yet to get, by their vsock ports, each with its address.
    pub new_lanes: BTreeMap<String, (Ipv4Addr, OwnedFd)>,
    pub removed_ports: BTreeSet<String>,
    pub leases: LeaseTable,
    pub has_unsaved_leases: bool,
    /// By the guest's port, if there is one.
    refusals: BTreeMap<(Option<String>, Refusal), RecentRefusals>,
    /// What the switch cannot do for it, by the problem's name.
    pub troubles: BTreeMap<&'static str, String>,
}

/// The ports on which a switch listens, each with whether it is one of UDP, by who has them.
pub(super) type OwnListeners = BTreeMap<Option<String>, Vec<(bool, u16)>>;

struct RecentRefusals {
    count: u64,
    latest: String,
    at: Instant,
}

impl GatewayState {
    pub fn note_change(&mut self) {
        self.serial += 1;
        if let Some(wakeup) = self.wakeup.upgrade() {
            eventfd::signal(&wakeup);
        }
    }

    /// The lease by which another port's guest still holds a fixed address.
    fn rival(&self, port: &str, address: Ipv4Addr) -> Option<&Lease> {
        self.leases.at(address).filter(|lease| lease.port != port && lease.is_active(unix_time()))
    }

    pub fn setup(&self) -> RouterSetup {
        let own_listeners = lock(&self.own_listeners).values().flatten().copied().collect();
        RouterSetup {
            keys: self.keys.clone(),
            mtu: self.mtu,
            own_listeners,
            tunnel_ports: self.tunnel_ports.clone(),
            guarded_addresses: self.guarded_addresses.clone(),
        }
    }

    pub fn note_refusals(&mut self, port: Option<String>, reason: Refusal, count: u64, latest: String) {
        if self.refusals.len() >= MOST_REFUSALS {
            self.refusals.clear();
        }
        let key = (port, reason);
        let earlier = self.refusals.get(&key).filter(|it| it.at.elapsed() < RECENT).map_or(0, |it| it.count);
        self.refusals.insert(key, RecentRefusals { count: earlier.saturating_add(count), latest, at: Instant::now() });
    }

    pub fn forget_refusals(&mut self, is_forgotten: impl Fn(Option<&str>) -> bool) {
        self.refusals.retain(|(port, _), _| !is_forgotten(port.as_deref()));
    }
}

impl Gateway {
    pub(super) fn new(name: &str, store: LeaseStore, own_listeners: Arc<Mutex<OwnListeners>>) -> Self {
        let state =
            GatewayState { leases: store.of(name).into_iter().collect(), own_listeners, ..GatewayState::default() };
        let claims = SharedClaims::default();
        Self(Arc::new(SharedGateway {
            name: name.to_owned(),
            state: Mutex::new(state),
            confirmation: Condvar::new(),
            claims,
            store,
        }))
    }

    pub(super) fn state(&self) -> MutexGuard<'_, GatewayState> {
        lock(&self.0.state)
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// A new way to its child for a vsock port. It hangs up when that child ends.
    pub fn open_lanes(&self, port: &str, address: Ipv4Addr) -> io::Result<LaneSocket> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (ours, theirs) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
        let mut state = self.state();
        state.new_lanes.insert(port.to_owned(), (address, theirs));
        if let Some(wakeup) = state.wakeup.upgrade() {
            eventfd::signal(&wakeup);
        }
        Ok(LaneSocket(ours))
    }

    /// The addresses that the guests of its network may not speak for.
    pub fn claims(&self) -> SharedClaims {
        self.0.claims.clone()
    }

    pub(super) fn publish_claims(&self, state: &GatewayState) {
        let now = unix_time();
        let leased = state.leases.iter().filter(|lease| lease.is_active(now)).map(|lease| {
            (
                lease.address,
                LeaseClaim { port: lease.port.clone(), mac: Some(MacAddr(lease.mac)), expires: lease.expires },
            )
        });
        // An address stays with a guest that had it before it was fixed for another.
        let fixed = state.settings.fixed_leases.iter().filter(|(port, address)| state.rival(port, **address).is_none());
        let fixed =
            fixed.map(|(port, &address)| (address, LeaseClaim { port: port.clone(), mac: None, expires: u64::MAX }));
        let own = state.settings.subnets.own_addresses().map(|(address, _)| address);
        self.0.claims.store(Arc::new(GatewayClaims::new(own, leased.chain(fixed))));
    }

    /// Binds the forwards that have no socket yet, as at a start, and returns the first failure.
    pub(super) fn bind_forwards(&self, state: &mut GatewayState) -> io::Result<()> {
        let mut outcome = Ok(());
        for forward in state.settings.forwards.clone() {
            if let Entry::Vacant(place) = state.listeners.entry(forward) {
                let bound = listeners::bind(place.key().host, &[]).map(|socket| _ = place.insert(socket));
                state.serial += u64::from(bound.is_ok());
                outcome = outcome.and(bound);
            }
        }
        self.publish_listeners(state);
        outcome
    }

    pub(super) fn publish_listeners(&self, state: &GatewayState) {
        let bound = state.listeners.iter().map(|(forward, socket)| listeners::bound_port(forward, socket));
        let named = state.settings.forwards.iter().map(|forward| forward.host);
        let ports: BTreeSet<_> = bound.chain(named).map(|at| (at.is_udp, at.address.port())).collect();
        lock(&state.own_listeners).insert(Some(self.0.name.clone()), ports.into_iter().collect());
    }

    /// It holds no lock while it writes.
    pub(super) fn save_leases(&self) -> io::Result<()> {
        let mut state = self.state();
        if !std::mem::take(&mut state.has_unsaved_leases) {
            return Ok(());
        }
        self.publish_claims(&state);
        let leases = state.leases.iter().filter(|lease| !lease.is_transient).cloned().collect();
        drop(state);
        self.0.store.save(&self.0.name, leases)
    }

    pub(super) fn confirm(&self, serial: u64) {
        self.state().confirmed = serial;
        self.0.confirmation.notify_all();
    }

    /// Waits until its child has followed every change so far, or has ended.
    pub fn await_confirmation(&self, patience: Duration) {
        let state = self.state();
        let serial = state.serial;
        drop(
            self.0
                .confirmation
                .wait_timeout_while(state, patience, |it| it.confirmed < serial && it.wakeup.strong_count() > 0),
        );
    }

    /// Those that have not expired.
    pub fn leases(&self) -> Vec<Lease> {
        let now = unix_time();
        self.state().leases.iter().filter(|lease| lease.is_active(now)).cloned().collect()
    }

    /// The forwards that listen, each with where.
    pub fn forwards(&self) -> Vec<(HostPort, PortForward)> {
        let state = self.state();
        let mut forwards = state.settings.forwards.clone();
        let bound = |mut forward: PortForward| {
            let at = listeners::bound_port(&forward, state.listeners.get(&forward)?);
            if forward.guest == ForwardTarget::FirstLease {
                forward.guest = ForwardTarget::Address((*state.settings.subnets.pool().start()).into());
            }
            Some((at, forward))
        };
        forwards.drain(..).filter_map(bound).collect()
    }

    /// What `doctor` has to say: the port concerned, the problem's name, and its cause and remedy.
    pub fn problems(&self) -> Vec<(String, &'static str, String)> {
        let name = &self.0.name;
        let state = self.state();
        let refusals = state.refusals.iter().filter(|(_, recent)| recent.at.elapsed() < RECENT);
        let refusals = refusals.map(|((port, reason), RecentRefusals { count, latest, .. })| {
            let [problem, what, remedy] = reason.describe();
            let message =
                format!("the gateway {name} has lately refused {count} {what} (the last: {latest}); {remedy}");
            (port.as_ref().unwrap_or(name).clone(), problem, message)
        });
        let taken = state.settings.fixed_leases.iter().filter_map(|(port, &address)| {
            let holder = &state.rival(port, address)?.port;
            let message = format!(
                "its fixed address {address} is still leased to port {holder}; have that guest renew its lease"
            );
            Some((port.clone(), "fixed_address_leased", message))
        });
        state
            .troubles
            .iter()
            .map(|(&problem, message)| (name.clone(), problem, message.clone()))
            .chain(refusals)
            .chain(taken)
            .collect()
    }
}
