//! The memory that backlogs may take. Delay lines have a pool of their own.
//!
//! Half of it is open to all. The other half is shared out evenly, so that each network is sure of its part.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use crate::PortId;
use crate::sync::lock;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum BacklogOwner {
    Network(u16),
    WireEnd(PortId),
}

pub(crate) struct BacklogPool {
    half: usize,
    /// Each backlog is one queue for all senders.
    is_in_order: bool,
    held: AtomicUsize,
    shares: Mutex<HashMap<BacklogOwner, Weak<BacklogShare>>>,
    share_count: AtomicUsize,
}

impl BacklogPool {
    pub fn for_backlogs(is_in_order: bool) -> Arc<Self> {
        Self::of(128 << 20, is_in_order)
    }

    pub fn for_delay_lines() -> Arc<Self> {
        Self::of(512 << 20, false)
    }

    fn of(bytes: usize, is_in_order: bool) -> Arc<Self> {
        Arc::new(Self { half: bytes / 2, is_in_order, held: 0.into(), shares: Mutex::default(), share_count: 0.into() })
    }

    pub fn share_of(self: &Arc<Self>, owner: BacklogOwner) -> Arc<BacklogShare> {
        let mut shares = lock(&self.shares);
        shares.get(&owner).and_then(Weak::upgrade).unwrap_or_else(|| {
            self.share_count.fetch_add(1, Relaxed);
            let share = Arc::new(BacklogShare { pool: self.clone(), held: 0.into() });
            shares.insert(owner, Arc::downgrade(&share));
            share
        })
    }
}

/// One owner's account.
pub(crate) struct BacklogShare {
    pool: Arc<BacklogPool>,
    held: AtomicUsize,
}

impl BacklogShare {
    pub fn is_in_order(&self) -> bool {
        self.pool.is_in_order
    }

    /// How much more a port that holds `held` bytes may take. It never holds more than stays free,
    /// so stuck receivers cannot use up what the others need for their bursts.
    pub fn allowance(&self, held: usize) -> usize {
        let open = self.pool.half.saturating_sub(self.pool.held.load(Relaxed));
        let own = (self.pool.half / self.pool.share_count.load(Relaxed)).saturating_sub(self.held.load(Relaxed));
        open.max(own).saturating_sub(held) / 2
    }

    /// Accounts for a backlog that has gone from one size to another.
    pub fn adjust(&self, before: usize, after: usize) {
        if before != after {
            self.held.fetch_add(after.wrapping_sub(before), Relaxed);
            self.pool.held.fetch_add(after.wrapping_sub(before), Relaxed);
        }
    }
}

impl Drop for BacklogShare {
    fn drop(&mut self) {
        self.pool.share_count.fetch_sub(1, Relaxed);
    }
}
