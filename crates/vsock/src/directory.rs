//! Which guests may reach each other, and how one calls another.

use std::collections::HashMap;
use std::net::SocketAddrV4;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, Weak};

use vuswitch_gateway::Gateway;
use vuswitch_port_runtime::lock;
use vuswitch_rdma::Adapter;

use crate::access::GuestAccess;
use crate::connection::{SharedConnection, VsockConnection};

/// A guest's first connections get a large window, and the others a small one.
const LARGE_CONNECTIONS: usize = 32;
const LARGE_WINDOW: u32 = 192 << 10;
const SMALL_WINDOW: u32 = 64 << 10;

/// Where a vsock port belongs.
#[derive(Clone, PartialEq)]
pub struct VsockPlace {
    pub cid: u32,
    /// `None` if it has joined none. The default network has no name.
    pub network: Option<Option<String>>,
    pub is_isolated: bool,
    pub is_down: bool,
    /// The one that its lanes may use.
    pub gateway: Option<Gateway>,
}

/// Who has opened a connection. Each has a quota of its own, so that none can shut the others out.
#[derive(Clone, Copy)]
pub enum CallOrigin {
    Guest,
    Host,
    Sibling,
}

/// A connection for a guest. With `lane`, it comes from that address for that TCP port.
pub struct IncomingCall {
    pub connection: SharedConnection,
    pub lane: Option<(SocketAddrV4, u16)>,
}

/// A port with a VMM, as others see it.
pub struct VsockMember {
    pub access: Arc<GuestAccess>,
    pub adapter: Option<Arc<Adapter>>,
    /// It has lanes, and an agent to ask.
    pub takes_lanes: AtomicBool,
    /// Its place, or a sibling's, has changed.
    pub needs_review: AtomicBool,
    /// Those that its task has yet to see.
    pub calls: Mutex<Vec<IncomingCall>>,
    /// By `CallOrigin`. Each connection holds a clone.
    quotas: [Arc<()>; 3],
}

impl VsockMember {
    pub fn new(access: Arc<GuestAccess>, adapter: Option<Arc<Adapter>>) -> Arc<Self> {
        Arc::new(Self {
            access,
            adapter,
            takes_lanes: false.into(),
            needs_review: true.into(),
            calls: Mutex::default(),
            quotas: std::array::from_fn(|_| Arc::new(())),
        })
    }

    /// `None`: that quota is used up.
    pub fn permit(&self, origin: CallOrigin) -> Option<Arc<()>> {
        let most = match origin {
            CallOrigin::Guest | CallOrigin::Host => 1024,
            CallOrigin::Sibling => 4096,
        };
        (Arc::strong_count(&self.quotas[origin as usize]) <= most).then(|| self.charge(origin))
    }

    pub fn charge(&self, origin: CallOrigin) -> Arc<()> {
        self.quotas[origin as usize].clone()
    }

    /// For its next connection.
    pub fn window(&self) -> u32 {
        let connections: usize = self.quotas.iter().map(|quota| Arc::strong_count(quota) - 1).sum();
        if connections <= LARGE_CONNECTIONS { LARGE_WINDOW } else { SMALL_WINDOW }
    }

    /// `false`: its guest does not run.
    pub fn call(&self, call: IncomingCall) -> bool {
        let mut calls = lock(&self.calls);
        // Under the lock, since a device that stops for good looks at its calls last.
        let is_running = self.access.memory.is_open();
        if is_running {
            calls.push(call);
            self.access.wake(None);
        }
        is_running
    }
}

/// The vsock ports of one switch. Clones are the same.
#[derive(Clone, Default)]
pub struct VsockDirectory(Arc<RwLock<DirectoryEntries>>);

#[derive(Default)]
struct DirectoryEntries {
    /// By the port's name.
    places: HashMap<String, VsockPlace>,
    members: HashMap<String, Weak<VsockMember>>,
    /// The ports' names, by their network and then their CID.
    networks: HashMap<Option<String>, HashMap<u32, String>>,
    /// After an upgrade: the connections between siblings of which one has been restored.
    halves: HashMap<u64, Weak<Mutex<VsockConnection>>>,
}

impl DirectoryEntries {
    /// A VMM whose port has been removed or replaced may linger, but has no place.
    fn place_of(&self, guest: &GuestAccess) -> Option<&VsockPlace> {
        let member = self.members.get(&guest.port)?.upgrade()?;
        let place = self.places.get(&guest.port)?;
        (std::ptr::eq(&*member.access, guest) && place.cid == guest.cid && !place.is_down).then_some(place)
    }
}

impl VsockDirectory {
    fn read(&self) -> RwLockReadGuard<'_, DirectoryEntries> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn change<R>(&self, change: impl FnOnce(&mut DirectoryEntries) -> R) -> R {
        change(&mut self.0.write().unwrap_or_else(PoisonError::into_inner))
    }

    /// No turn that starts after this moves a byte that these places forbid.
    pub fn set(&self, places: HashMap<String, VsockPlace>) {
        self.change(|entries| {
            if entries.places == places {
                return;
            }
            entries.networks.clear();
            for (name, place) in &places {
                if let Some(network) = &place.network {
                    entries.networks.entry(network.clone()).or_default().insert(place.cid, name.clone());
                }
            }
            entries.places = places;
            entries.members.retain(|_, member| member.strong_count() > 0);
            for member in entries.members.values().filter_map(Weak::upgrade) {
                member.needs_review.store(true, SeqCst);
                member.access.wake(None);
            }
        });
    }

    pub(crate) fn join(&self, member: &Arc<VsockMember>) {
        self.change(|entries| entries.members.insert(member.access.port.clone(), Arc::downgrade(member)));
    }

    /// `None`: it may exchange nothing.
    pub(crate) fn place_of(&self, guest: &GuestAccess) -> Option<VsockPlace> {
        self.read().place_of(guest).cloned()
    }

    /// The sibling with that CID, if `guest` may reach it. The error says whether its network has such a port.
    pub(crate) fn sibling(&self, guest: &GuestAccess, cid: u32) -> Result<Arc<VsockMember>, bool> {
        let entries = self.read();
        let ours = entries.place_of(guest).ok_or(false)?;
        let name = ours.network.as_ref().and_then(|network| entries.networks.get(network)?.get(&cid)).ok_or(false)?;
        let member = entries.members.get(name).and_then(Weak::upgrade).ok_or(true)?;
        let theirs = entries.place_of(&member.access).ok_or(true)?;
        if cid == guest.cid || ours.is_isolated && theirs.is_isolated { Err(true) } else { Ok(member) }
    }

    /// The connection that a sibling has restored already, or else `new`, which that sibling will then find.
    pub(crate) fn reunite(&self, id: u64, new: &SharedConnection) -> Option<SharedConnection> {
        self.change(|entries| {
            let found = entries.halves.remove(&id).and_then(|half| half.upgrade());
            if found.is_none() {
                entries.halves.insert(id, Arc::downgrade(new));
            }
            found
        })
    }
}
