//! A bounded table of flows that expire. It takes memory as it fills, and needs no timer.

use std::hash::{BuildHasher, RandomState};

use indexmap::IndexMap;
use indexmap::map::RawEntryApiV1;
use indexmap::map::raw_entry_v1::RawEntryMut;
use vuswitch_core::hash::mix;

use super::flow::FlowKey;

/// How many entries are looked at for each that is added. Beyond one, the search overtakes the additions.
const SWEPT: usize = 4;

/// The secret of a port's tables, so that no sender can choose flows that collide.
pub(super) struct FlowHasher([u64; 6]);

impl Default for FlowHasher {
    fn default() -> Self {
        let random = RandomState::new();
        Self(std::array::from_fn(|index| random.hash_one(index)))
    }
}

impl FlowHasher {
    #[inline(always)]
    pub fn hashed(&self, key: FlowKey) -> HashedFlow {
        let word = |index: usize| key.0[index] ^ self.0[index];
        let addresses = mix(word(0), word(1)) ^ mix(word(2), word(3));
        HashedFlow { key, hash: mix(addresses ^ self.0[5], word(4)) }
    }
}

#[derive(Clone, Copy)]
pub(super) struct HashedFlow {
    pub key: FlowKey,
    hash: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct FlowEntry {
    /// The second of the monotonic clock from which it no longer counts.
    pub expires: u32,
    /// Its meaning is up to the table's owner.
    pub note: u16,
}

pub(super) struct FlowTable {
    entries: IndexMap<FlowKey, FlowEntry, ()>,
    limit: usize,
    /// Where the search for expired entries goes on.
    swept: usize,
    /// The next to make room. It goes round, so a new entry lasts for about a table's worth of further ones.
    evicted: usize,
}

impl FlowTable {
    pub fn new(limit: usize) -> Self {
        Self { entries: IndexMap::with_hasher(()), limit, swept: 0, evicted: 0 }
    }

    /// The entry, expired or not, and its index, which holds until the table next changes.
    #[inline(always)]
    pub fn find(&mut self, flow: &HashedFlow) -> Option<(usize, &mut FlowEntry)> {
        let index = self.entries.raw_entry_v1().index_from_hash(flow.hash, |key| *key == flow.key)?;
        Some((index, self.entries.get_index_mut(index)?.1))
    }

    pub fn remove(&mut self, index: usize) {
        self.entries.swap_remove_index(index);
    }

    /// Removes a few expired entries first.
    pub fn has_room(&mut self, now: u32) -> bool {
        for _ in 0..SWEPT {
            match self.entries.get_index(self.swept) {
                Some((_, entry)) if entry.expires <= now => self.remove(self.swept),
                Some(_) => self.swept += 1,
                None => self.swept = 0,
            }
        }
        self.entries.len() < self.limit
    }

    /// Adds or replaces an entry. In a full table, it takes the place of an old one.
    pub fn insert(&mut self, flow: &HashedFlow, entry: FlowEntry, now: u32) {
        if let Some((_, old)) = self.find(flow) {
            *old = entry;
            return;
        }
        if !self.has_room(now) {
            self.remove(self.evicted);
            self.evicted = (self.evicted + 1) % (self.limit - 1);
        }
        if let RawEntryMut::Vacant(place) = self.entries.raw_entry_mut_v1().from_hash(flow.hash, |_| false) {
            place.insert_hashed_nocheck(flow.hash, flow.key, entry);
        }
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&FlowKey, FlowEntry) -> bool) {
        self.entries.retain(|key, entry| keep(key, *entry));
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&FlowKey, &FlowEntry)> {
        self.entries.iter()
    }
}
