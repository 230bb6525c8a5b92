//! The memory that backlogs may take.
//!
//! Half of it is open to all. The other half is shared out evenly, so that each network is sure of its part.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use crate::lock;

const HALF: usize = 64 << 20;

#[derive(Default)]
pub(crate) struct Pool {
    held: AtomicUsize,
    shares: Mutex<HashMap<u16, Weak<Share>>>,
    share_count: AtomicUsize,
}

impl Pool {
    pub fn share_of(self: &Arc<Self>, network: u16) -> Arc<Share> {
        let mut shares = lock(&self.shares);
        shares.get(&network).and_then(Weak::upgrade).unwrap_or_else(|| {
            self.share_count.fetch_add(1, Relaxed);
            let share = Arc::new(Share { pool: self.clone(), held: 0.into() });
            shares.insert(network, Arc::downgrade(&share));
            share
        })
    }
}

/// One network's account.
pub(crate) struct Share {
    pool: Arc<Pool>,
    held: AtomicUsize,
}

impl Share {
    /// How much more a port that holds `held` bytes may take. It never holds more than stays free,
    /// so stuck receivers cannot use up what the others need for their bursts.
    pub fn allowance(&self, held: usize) -> usize {
        let open = HALF.saturating_sub(self.pool.held.load(Relaxed));
        let own = (HALF / self.pool.share_count.load(Relaxed)).saturating_sub(self.held.load(Relaxed));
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

impl Drop for Share {
    fn drop(&mut self) {
        self.pool.share_count.fetch_sub(1, Relaxed);
    }
}
