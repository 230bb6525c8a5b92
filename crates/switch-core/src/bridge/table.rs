//! The MAC table. Lookups take no lock; learning a new address does.
//!
//! A slot's key never changes. Forgetting an address only clears its port, and when too many slots
//! are taken, the live ones move to a new table that replaces the old. So a reader can see a stale
//! port for an address, but never another address's port.

#[cfg(all(test, loom))]
mod loom;

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
#[cfg(not(all(test, loom)))]
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64};

#[cfg(all(test, loom))]
use ::loom::sync::atomic::{AtomicU16, AtomicU32, AtomicU64};
use arc_swap::ArcSwap;

use crate::hash::{ODD, mix};
use crate::policy::VlanSet;
use crate::{MacAddr, PortId, RouteCache, prefetch};

/// How long an address that sends nothing is remembered.
pub const AGEING_SECONDS: u32 = 300;

const FEWEST_SLOTS: usize = 256;
const NOBODY: u16 = u16::MAX;
/// How many of a full port's addresses are compared to find one to evict.
const EVICTION_SAMPLE: usize = 8;

/// An address in a VLAN of a network, with its hash.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct AddressKey {
    /// The address, first byte lowest, and above it the VLAN. Never zero if learned: the zero address is not.
    pub word: u64,
    hash: u32,
    pub network: u16,
}

impl AddressKey {
    pub fn mac(self) -> MacAddr {
        split(self.word).0
    }

    pub fn vlan(self) -> u16 {
        split(self.word).1
    }
}

#[derive(Default)]
#[repr(align(16))]
pub(super) struct AddressSlot {
    key: AtomicU64,
    seen: AtomicU32,
    port: AtomicU16,
    /// Part of the key.
    network: AtomicU16,
}

impl AddressSlot {
    /// Where the address is, unless it was forgotten or has aged.
    #[inline(always)]
    pub fn port(&self, now: u32) -> Option<PortId> {
        let port = self.port.load(Relaxed);
        (port != NOBODY && self.age(now) < AGEING_SECONDS).then_some(PortId(port))
    }

    #[inline(always)]
    pub fn age(&self, now: u32) -> u32 {
        now.saturating_sub(self.seen.load(Relaxed))
    }

    /// Notes that the address sent from `port`. `false`: it is not known there, and must be learned.
    #[inline(always)]
    pub fn refresh(&self, port: PortId, now: u32) -> bool {
        let is_there = self.port.load(Relaxed) == port.0;
        if is_there && self.seen.load(Relaxed) < now {
            self.seen.store(now, Relaxed);
        }
        is_there
    }
}

/// Open addressing with linear probing, at most a quarter full: a second probe is a mispredicted branch.
pub(super) struct AddressSlots {
    slots: Box<[AddressSlot]>,
    seed: [u64; 2],
}

impl AddressSlots {
    fn new(len: usize, seed: [u64; 2]) -> Self {
        Self { slots: std::iter::repeat_with(AddressSlot::default).take(len).collect(), seed }
    }

    /// A key for any table of this switch, whose hash its guests cannot know. Its slot is prefetched.
    #[inline(always)]
    pub fn prepare(&self, mac: u64, vlan: u16, network: u16) -> AddressKey {
        let word = mac | u64::from(vlan) << 48;
        let hash = mix(mix(word ^ self.seed[0], self.seed[1]) ^ u64::from(network), ODD) as u32;
        let slot = self.slots.as_ptr().wrapping_add(hash as usize & self.slots.len().wrapping_sub(1));
        // The next one may lie in another cache line.
        [slot, slot.wrapping_add(1)].into_iter().for_each(prefetch::to_read);
        AddressKey { word, hash, network }
    }

    pub fn key(&self, MacAddr([a, b, c, d, e, f]): MacAddr, vlan: u16, network: u16) -> AddressKey {
        self.prepare(u64::from_le_bytes([a, b, c, d, e, f, 0, 0]), vlan, network)
    }

    pub fn rows(&self, now: u32) -> impl Iterator<Item = LearnedAddress> {
        self.slots.iter().filter_map(move |slot| {
            let (mac, vlan) = split(Some(slot.key.load(Acquire)).filter(|&key| key != 0)?);
            Some(LearnedAddress { mac, vlan, port: slot.port(now)?, age_seconds: slot.age(now) })
        })
    }

    /// The key's slot, or else the free one where it belongs, each with its index.
    #[inline(always)]
    fn probe(&self, key: AddressKey) -> Result<(usize, &AddressSlot), (usize, &AddressSlot)> {
        let (slots, mut index) = (&*self.slots, key.hash as usize);
        loop {
            index &= slots.len() - 1;
            let slot = &slots[index];
            // Acquire: pairs with the store of the key in `TableWriter::claim`.
            match slot.key.load(Acquire) {
                0 => return Err((index, slot)),
                word if word == key.word && slot.network.load(Relaxed) == key.network => return Ok((index, slot)),
                _ => index += 1,
            }
        }
    }

    #[inline(always)]
    pub fn find(&self, key: AddressKey) -> Option<&AddressSlot> {
        self.probe(key).ok().map(|(_, slot)| slot)
    }
}

/// One row of the table, as users see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LearnedAddress {
    pub mac: MacAddr,
    /// 0 for untagged frames.
    pub vlan: u16,
    pub port: PortId,
    pub age_seconds: u32,
}

fn split(key: u64) -> (MacAddr, u16) {
    let [mac @ .., low, high] = key.to_le_bytes();
    (MacAddr(mac), u16::from_le_bytes([low, high]))
}

/// The writing side of the table.
pub(super) struct TableWriter {
    pub published: Arc<ArcSwap<AddressSlots>>,
    pub table: Arc<AddressSlots>,
    /// Slots that have a key, forgotten or not.
    taken: usize,
    /// The VLANs of those keys.
    pub vlans: VlanSet,
    /// The slots of each port.
    owned: Vec<Vec<u32>>,
    /// For each slot that has a port, its index in that port's list.
    place_in_owned: Vec<u32>,
    quota: usize,
    hand: usize,
    route_caches: BTreeMap<PortId, Arc<dyn RouteCache>>,
    /// How many slots have been looked through, beyond those of single addresses.
    pub slots_scanned: usize,
}

impl TableWriter {
    pub fn new(addresses_per_port: usize) -> Self {
        let random = RandomState::new();
        let slots = Arc::new(AddressSlots::new(FEWEST_SLOTS, [random.hash_one(0), random.hash_one(1) | 1]));
        Self {
            published: Arc::new(ArcSwap::new(slots.clone())),
            table: slots,
            taken: 0,
            vlans: VlanSet::EMPTY,
            owned: Vec::new(),
            place_in_owned: vec![0; FEWEST_SLOTS],
            quota: addresses_per_port.max(1),
            hand: 0,
            route_caches: BTreeMap::new(),
            slots_scanned: 0,
        }
    }

    /// Records that `key` is at `port`. A port at its quota gives up one of its own addresses.
    pub fn learn(&mut self, key: AddressKey, port: PortId, now: u32) {
        if self.taken >= self.table.slots.len() / 4 {
            self.rebuild(now);
        }
        let index = self.claim(key);
        if self.table.slots[index].refresh(port, now) {
            return;
        }
        let former = PortId(self.table.slots[index].port.load(Relaxed));
        self.disown(index);
        if self.owned.get(port.index()).is_some_and(|owned| owned.len() >= self.quota) {
            self.evict_from(port);
        }
        self.own(index, port, now);
        self.report_loss(former);
    }

    pub fn place_of(&self, key: AddressKey, now: u32) -> Option<PortId> {
        self.table.find(key)?.port(now)
    }

    pub fn addresses_at(&self, port: PortId, now: u32) -> impl Iterator<Item = MacAddr> {
        let slots = self.owned.get(port.index()).into_iter().flatten().map(|&index| &self.table.slots[index as usize]);
        slots.filter(move |slot| slot.port(now).is_some()).map(|slot| split(slot.key.load(Relaxed)).0)
    }

    pub fn keys_in(&self, vlans: &VlanSet) -> Vec<AddressKey> {
        let slots = if self.vlans.intersection(vlans) == VlanSet::EMPTY { &[][..] } else { &self.table.slots };
        let keys = slots.iter().map(|slot| self.table.prepare(slot.key.load(Relaxed), 0, slot.network.load(Relaxed)));
        keys.filter(|key| key.word != 0 && vlans.contains(key.vlan())).collect()
    }

    /// Forgets an address, if it is at a port for which `is_unwanted` holds.
    pub fn forget_if(&mut self, key: AddressKey, is_unwanted: impl FnOnce(PortId) -> bool) {
        let Ok((index, slot)) = self.table.probe(key) else { return };
        let port = PortId(slot.port.load(Relaxed));
        if port.0 != NOBODY && is_unwanted(port) {
            self.clear(index, port);
        }
    }

    /// The keys under which these addresses, which are in order, are in a network's VLANs.
    pub fn keys_of(&mut self, addresses: &[MacAddr], network: u16) -> Vec<AddressKey> {
        let (table, probes) = (&self.table, addresses.len() * self.vlans.iter().count());
        self.slots_scanned += probes.min(table.slots.len());
        let places: Vec<_> = if probes < table.slots.len() {
            self.vlans.iter().flat_map(|vlan| addresses.iter().map(move |&mac| (mac, vlan))).collect()
        } else {
            let all = table.slots.iter().map(|slot| split(slot.key.load(Relaxed)));
            all.filter(|(mac, _)| addresses.binary_search(mac).is_ok()).collect()
        };
        let keys = places.into_iter().map(|(mac, vlan)| table.key(mac, vlan, network));
        keys.filter(|&key| table.find(key).is_some()).collect()
    }

    pub fn set_route_cache(&mut self, port: PortId, cache: Option<Arc<dyn RouteCache>>) {
        match cache {
            Some(cache) => self.route_caches.insert(port, cache),
            None => self.route_caches.remove(&port),
        };
    }

    /// Call once the table shows the loss, so that no route granted afterwards can be the old one.
    fn report_loss(&self, port: PortId) {
        if let Some(cache) = self.route_caches.get(&port) {
            cache.revoke();
        }
    }

    pub fn forget(&mut self, port: PortId) {
        for index in self.owned.get_mut(port.index()).map(std::mem::take).unwrap_or_default() {
            self.table.slots[index as usize].port.store(NOBODY, Relaxed);
        }
        self.report_loss(port);
    }

    fn claim(&mut self, key: AddressKey) -> usize {
        self.table.probe(key).map(|(index, _)| index).unwrap_or_else(|(free, slot)| {
            slot.port.store(NOBODY, Relaxed);
            slot.network.store(key.network, Relaxed);
            // Release: a reader that finds the key must not see the port of an empty slot, which is 0.
            slot.key.store(key.word, Release);
            self.taken += 1;
            self.vlans.insert(key.vlan());
            free
        })
    }

    fn own(&mut self, index: usize, port: PortId, seen: u32) {
        if self.owned.len() <= port.index() {
            self.owned.resize_with(port.index() + 1, Vec::new);
        }
        let owned = &mut self.owned[port.index()];
        self.place_in_owned[index] = owned.len() as u32;
        owned.push(index as u32);
        self.table.slots[index].seen.store(seen, Relaxed);
        self.table.slots[index].port.store(port.0, Relaxed);
    }

    /// Takes a slot off its port's list. Readers see the old port until the caller stores another.
    fn disown(&mut self, index: usize) {
        let Some(owned) = self.owned.get_mut(usize::from(self.table.slots[index].port.load(Relaxed))) else { return };
        let place = self.place_in_owned[index];
        owned.swap_remove(place as usize);
        if let Some(&moved) = owned.get(place as usize) {
            self.place_in_owned[moved as usize] = place;
        }
    }

    fn evict_from(&mut self, port: PortId) {
        let owned = &self.owned[port.index()];
        self.hand = self.hand.wrapping_add(EVICTION_SAMPLE + 1);
        let sample = (0..EVICTION_SAMPLE).map(|step| owned[self.hand.wrapping_add(step) % owned.len()] as usize);
        if let Some(oldest) = sample.min_by_key(|&index| self.table.slots[index].seen.load(Relaxed)) {
            self.clear(oldest, port);
        }
    }

    fn clear(&mut self, index: usize, port: PortId) {
        self.disown(index);
        self.table.slots[index].port.store(NOBODY, Relaxed);
        self.report_loss(port);
    }

    fn rebuild(&mut self, now: u32) {
        let old = self.table.clone();
        let taken = old.slots.iter().filter(|slot| slot.key.load(Relaxed) != 0);
        // Collected once: other workers revive aged addresses meanwhile, and a full table would be probed for ever.
        let live: Vec<_> = taken.filter_map(|slot| Some((slot, slot.port(now)?))).collect();
        let len = (live.len() * 5).next_power_of_two().max(FEWEST_SLOTS);
        (self.table, self.taken, self.vlans) = (Arc::new(AddressSlots::new(len, old.seed)), 0, VlanSet::EMPTY);
        self.slots_scanned += old.slots.len() + len;
        self.place_in_owned = vec![0; len];
        self.owned.iter_mut().for_each(Vec::clear);
        for (slot, port) in live {
            let index = self.claim(old.prepare(slot.key.load(Relaxed), 0, slot.network.load(Relaxed)));
            self.own(index, port, slot.seen.load(Relaxed));
        }
        self.published.store(self.table.clone());
    }
}
