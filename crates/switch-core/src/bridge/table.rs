//! The MAC table. Lookups take no lock; learning a new address does.
//!
//! A slot's key never changes. Forgetting an address only clears its port, and when too many slots
//! are taken, the live ones move to a new table that replaces the old. So a reader can see a stale
//! port for an address, but never another address's port.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard};

use arc_swap::ArcSwap;

use crate::{Delegate, MacAddr, PortId, lock, prefetch};

/// How long an address that sends nothing is remembered.
pub const AGEING_SECONDS: u32 = 300;

const FEWEST_SLOTS: usize = 256;
const NOBODY: u16 = u16::MAX;
/// How many of a full port's addresses are compared to find one to evict.
const EVICTION_SAMPLE: usize = 8;

/// An address in a VLAN of a network, with its hash.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Key {
    /// The address, first byte lowest, and above it the VLAN. Never zero if learned: the zero address is not.
    pub word: u64,
    hash: u32,
    network: u16,
}

#[derive(Default)]
#[repr(align(16))]
pub(super) struct Slot {
    key: AtomicU64,
    seen: AtomicU32,
    port: AtomicU16,
    /// Part of the key.
    network: AtomicU16,
}

impl Slot {
    /// Where the address is, unless it was forgotten or has aged.
    #[inline(always)]
    pub fn port(&self, now: u32) -> Option<PortId> {
        let port = self.port.load(Relaxed);
        (port != NOBODY && now.saturating_sub(self.seen.load(Relaxed)) < AGEING_SECONDS).then_some(PortId(port))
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
pub(super) struct Slots {
    slots: Box<[Slot]>,
    seed: [u64; 2],
}

impl Slots {
    fn new(len: usize, seed: [u64; 2]) -> Self {
        Self { slots: std::iter::repeat_with(Slot::default).take(len).collect(), seed }
    }

    /// A key for any table of this switch, whose hash its guests cannot know. Its slot is prefetched.
    #[inline(always)]
    pub fn prepare(&self, mac: u64, vlan: u16, network: u16) -> Key {
        let word = mac | u64::from(vlan) << 48;
        let hash = mix(mix(word ^ self.seed[0], self.seed[1]) ^ u64::from(network), 0x9e37_79b9_7f4a_7c15) as u32;
        let slot = self.slots.as_ptr().wrapping_add(hash as usize & self.slots.len().wrapping_sub(1));
        // The next one may lie in another cache line.
        [slot, slot.wrapping_add(1)].into_iter().for_each(prefetch::to_read);
        Key { word, hash, network }
    }

    /// The key's slot, or else the free one where it belongs, each with its index.
    #[inline(always)]
    fn probe(&self, key: Key) -> Result<(usize, &Slot), (usize, &Slot)> {
        let (slots, mut index) = (&*self.slots, key.hash as usize);
        loop {
            index &= slots.len() - 1;
            let slot = &slots[index];
            // Acquire: pairs with the store of the key in `Writer::claim`.
            match slot.key.load(Acquire) {
                0 => return Err((index, slot)),
                word if word == key.word && slot.network.load(Relaxed) == key.network => return Ok((index, slot)),
                _ => index += 1,
            }
        }
    }

    #[inline(always)]
    pub fn find(&self, key: Key) -> Option<&Slot> {
        self.probe(key).ok().map(|(_, slot)| slot)
    }
}

/// Multiplies, and folds the high half of the product into the low.
#[inline(always)]
pub(crate) fn mix(a: u64, b: u64) -> u64 {
    let product = u128::from(a) * u128::from(b);
    product as u64 ^ (product >> 64) as u64
}

/// One row of the table, as users see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Learned {
    pub mac: MacAddr,
    /// 0 for untagged frames.
    pub vlan: u16,
    pub port: PortId,
    pub age_seconds: u32,
}

pub(super) struct Table {
    pub current: Arc<ArcSwap<Slots>>,
    writer: Mutex<Writer>,
}

impl Table {
    pub fn new(addresses_per_port: usize) -> Self {
        let random = RandomState::new();
        let slots = Arc::new(Slots::new(FEWEST_SLOTS, [random.hash_one(0), random.hash_one(1) | 1]));
        let current = Arc::new(ArcSwap::new(slots.clone()));
        let writer = Writer {
            published: current.clone(),
            table: slots,
            taken: 0,
            owned: Vec::new(),
            place_in_owned: vec![0; FEWEST_SLOTS],
            quota: addresses_per_port.max(1),
            hand: 0,
            delegates: BTreeMap::new(),
            moves: BTreeMap::new(),
        };
        Self { current, writer: Mutex::new(writer) }
    }

    pub fn writer(&self) -> MutexGuard<'_, Writer> {
        lock(&self.writer)
    }

    pub fn rows(&self, now: u32) -> Vec<Learned> {
        let row = |slot: &Slot| {
            let (mac, vlan) = split(Some(slot.key.load(Acquire)).filter(|&key| key != 0)?);
            Some(Learned { mac, vlan, port: slot.port(now)?, age_seconds: now.saturating_sub(slot.seen.load(Relaxed)) })
        };
        self.current.load().slots.iter().filter_map(row).collect()
    }
}

fn split(key: u64) -> (MacAddr, u16) {
    let [mac @ .., low, high] = key.to_le_bytes();
    (MacAddr(mac), u16::from_le_bytes([low, high]))
}

struct Move {
    key: u64,
    from: PortId,
    at: u32,
    is_return: bool,
}

impl Move {
    fn is_recent(&self, now: u32) -> bool {
        now.saturating_sub(self.at) < 60
    }
}

pub(super) struct Writer {
    published: Arc<ArcSwap<Slots>>,
    table: Arc<Slots>,
    /// Slots that have a key, forgotten or not.
    taken: usize,
    /// The slots of each port.
    owned: Vec<Vec<u32>>,
    /// For each slot that has a port, its index in that port's list.
    place_in_owned: Vec<u32>,
    quota: usize,
    hand: usize,
    delegates: BTreeMap<PortId, Arc<dyn Delegate>>,
    /// The last address that each port took from another.
    moves: BTreeMap<PortId, Move>,
}

impl Writer {
    /// Records that `key` is at `port`. A port at its quota gives up one of its own addresses.
    pub fn learn(&mut self, key: Key, port: PortId, now: u32) {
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
        if former.0 != NOBODY {
            let is_return =
                self.moves.get(&former).is_some_and(|it| it.is_recent(now) && (it.key, it.from) == (key.word, port));
            self.moves.insert(port, Move { key: key.word, from: former, at: now, is_return });
        }
    }

    /// The addresses that have lately gone from one port to another and back, each with those ports.
    pub fn contested(&self, now: u32) -> Vec<(MacAddr, [PortId; 2])> {
        let returns = self.moves.iter().filter(|(_, it)| it.is_return && it.is_recent(now));
        returns.map(|(&port, it)| (split(it.key).0, [port, it.from])).collect()
    }

    pub fn set_delegate(&mut self, port: PortId, delegate: Option<Arc<dyn Delegate>>) {
        match delegate {
            Some(delegate) => self.delegates.insert(port, delegate),
            None => self.delegates.remove(&port),
        };
    }

    /// Call once the table shows the loss, so that no route granted afterwards can be the old one.
    fn report_loss(&self, port: PortId) {
        self.delegates.get(&port).into_iter().for_each(|delegate| delegate.revoke_routes());
    }

    pub fn forget(&mut self, port: PortId) {
        self.moves.retain(|&to, it| to != port && it.from != port);
        for index in self.owned.get_mut(port.index()).map(std::mem::take).unwrap_or_default() {
            self.table.slots[index as usize].port.store(NOBODY, Relaxed);
        }
        self.report_loss(port);
    }

    fn claim(&mut self, key: Key) -> usize {
        self.table.probe(key).map(|(index, _)| index).unwrap_or_else(|(free, slot)| {
            slot.port.store(NOBODY, Relaxed);
            slot.network.store(key.network, Relaxed);
            // Release: a reader that finds the key must not see the port of an empty slot, which is 0.
            slot.key.store(key.word, Release);
            self.taken += 1;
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
            self.disown(oldest);
            self.table.slots[oldest].port.store(NOBODY, Relaxed);
            self.report_loss(port);
        }
    }

    fn rebuild(&mut self, now: u32) {
        let old = self.table.clone();
        let taken = old.slots.iter().filter(|slot| slot.key.load(Relaxed) != 0);
        let live = taken.filter_map(|slot| Some((slot, slot.port(now)?)));
        let len = (live.clone().count() * 5).next_power_of_two().max(FEWEST_SLOTS);
        (self.table, self.taken) = (Arc::new(Slots::new(len, old.seed)), 0);
        self.place_in_owned = vec![0; len];
        self.owned.iter_mut().for_each(Vec::clear);
        for (slot, port) in live {
            let index = self.claim(old.prepare(slot.key.load(Relaxed), 0, slot.network.load(Relaxed)));
            self.own(index, port, slot.seen.load(Relaxed));
        }
        self.published.store(self.table.clone());
    }
}
