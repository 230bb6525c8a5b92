//! A guest's connections, and whose turn it is.

use std::collections::{HashMap, VecDeque};

use crate::connection::{SharedConnection, VsockAddress};

pub struct StreamEntry {
    pub connection: SharedConnection,
    /// Which of its ends is this guest's.
    pub side: usize,
    is_polled: bool,
    is_starved: bool,
    pub idle_looks: u32,
}

#[derive(Default)]
pub struct StreamTable {
    pub entries: HashMap<u64, StreamEntry>,
    pub by_address: HashMap<VsockAddress, u64>,
    /// By the agent's names for them.
    pub by_lane: HashMap<u64, u64>,
    polled: VecDeque<u64>,
    /// Those that wait for a receive buffer.
    starved: VecDeque<u64>,
}

impl StreamTable {
    /// It gets a turn.
    pub fn insert(&mut self, id: u64, connection: SharedConnection, side: usize) {
        self.entries.insert(id, StreamEntry { connection, side, is_polled: false, is_starved: false, idle_looks: 0 });
        self.poll(id);
    }

    pub fn remove(&mut self, id: u64) -> Option<StreamEntry> {
        let entry = self.entries.remove(&id)?;
        // A guest that posts no buffers would never have these lists emptied.
        for list in [&mut self.starved, &mut self.polled] {
            if list.len() > 2 * self.entries.len() + 16 {
                list.retain(|id| self.entries.contains_key(id));
            }
        }
        Some(entry)
    }

    pub fn get(&self, id: u64) -> Option<(SharedConnection, usize)> {
        self.entries.get(&id).map(|entry| (entry.connection.clone(), entry.side))
    }

    pub fn ids(&self) -> Vec<u64> {
        self.entries.keys().copied().collect()
    }

    pub fn poll(&mut self, id: u64) {
        if self.entries.get_mut(&id).is_some_and(|entry| !std::mem::replace(&mut entry.is_polled, true)) {
            self.polled.push_back(id);
        }
    }

    pub fn polled(&self) -> usize {
        self.polled.len()
    }

    pub fn next_polled(&mut self) -> Option<u64> {
        let id = self.polled.pop_front()?;
        self.entries.entry(id).and_modify(|entry| entry.is_polled = false);
        Some(id)
    }

    pub fn starve(&mut self, id: u64) {
        if self.entries.get_mut(&id).is_some_and(|entry| !std::mem::replace(&mut entry.is_starved, true)) {
            self.starved.push_back(id);
        }
    }

    pub fn has_starved(&self) -> bool {
        !self.starved.is_empty()
    }

    /// Gives the first few of those that wait for a buffer a turn.
    pub fn feed(&mut self) {
        for _ in 0..self.starved.len().min(16) {
            let Some(id) = self.starved.pop_front() else { break };
            self.entries.entry(id).and_modify(|entry| entry.is_starved = false);
            self.poll(id);
        }
    }
}
