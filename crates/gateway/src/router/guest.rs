//! What the guest of one port holds, and may hold.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, VecDeque};
use std::net::IpAddr;
use std::rc::Rc;

use super::allowance::Allowance;
use super::fragments::Reassembly;
use super::host::Token;
use super::names::ResolvedNames;
use crate::refusal::Refusal;

pub const MEMORY_QUOTA: usize = 256 << 20;
/// Each connection also takes one of the process's 65,530 mappings.
const MOST_SOCKETS: usize = 50_000;
/// Each takes one of the host's ephemeral ports, of which there are usually 28,232.
const MOST_DATAGRAM_SOCKETS: usize = 16_384;
/// So many a guest gets while any are left.
const SURE_SOCKETS: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SocketClass {
    Stream,
    Datagram,
    /// Apart from the others, so that a guest at its quota still resolves names.
    Query,
}

impl SocketClass {
    fn quota(self) -> usize {
        match self {
            Self::Stream => 16_384,
            Self::Datagram => 4096,
            Self::Query => 256,
        }
    }
}

/// By `SocketClass`.
type SocketCounts = [Cell<usize>; 3];

fn total(counts: &SocketCounts) -> usize {
    counts.iter().map(Cell::get).sum()
}

/// The sockets that all guests draw on.
pub struct SocketPool {
    size: usize,
    used: SocketCounts,
}

impl SocketPool {
    pub fn new(descriptors: usize) -> Self {
        Self { size: descriptors.min(MOST_SOCKETS), used: SocketCounts::default() }
    }

    pub fn used(&self, class: SocketClass) -> usize {
        self.used[class as usize].get()
    }
}

/// No guest may hold more than twice what stays free, and an eighth is kept for those that hold next to nothing.
fn is_fair(own: usize, used: usize, size: usize) -> bool {
    let free = size.saturating_sub(used);
    if own < SURE_SOCKETS { free > 0 } else { own < 2 * free.saturating_sub(size / 8) }
}

pub struct GuestAccount {
    pub port: Rc<str>,
    pub is_uplink: bool,
    pool: Rc<SocketPool>,
    sockets: SocketCounts,
    memory: Cell<usize>,
    pub names: RefCell<ResolvedNames>,
    pub fragments: RefCell<Reassembly>,
    /// Its entries in the table of neighbours, from the oldest on.
    pub addresses: RefCell<VecDeque<IpAddr>>,
    /// Its flows that wait for a turn.
    pub ready: RefCell<VecDeque<Token>>,
    /// Its flows with the clients of UDP forwards.
    pub forwarded_clients: RefCell<BTreeSet<Token>>,
    /// For DHCP, and whatever else is written to disk.
    pub lease_changes: Allowance,
    pub logged_refusals: Allowance,
}

impl GuestAccount {
    pub fn new(port: &str, is_uplink: bool, pool: Rc<SocketPool>) -> Self {
        Self {
            port: port.into(),
            is_uplink,
            pool,
            sockets: SocketCounts::default(),
            memory: Cell::new(0),
            names: RefCell::default(),
            fragments: RefCell::default(),
            addresses: RefCell::default(),
            ready: RefCell::default(),
            forwarded_clients: RefCell::default(),
            lease_changes: if is_uplink { Allowance::new(200, 2000) } else { Allowance::new(10, 200) },
            logged_refusals: Allowance::new(100, 1000),
        }
    }

    pub fn sockets(&self, class: SocketClass) -> usize {
        self.sockets[class as usize].get()
    }

    pub fn memory(&self) -> usize {
        self.memory.get()
    }

    pub fn permit(self: &Rc<Self>, class: SocketClass) -> Result<SocketPermit, Refusal> {
        self.permit_beside(class, 0)
    }

    /// For what others open through a forward, which must leave the guest half of its quota.
    pub fn permit_forwarded(self: &Rc<Self>, class: SocketClass) -> Result<SocketPermit, Refusal> {
        self.permit_beside(class, self.sockets(class))
    }

    fn permit_beside(self: &Rc<Self>, class: SocketClass, kept_free: usize) -> Result<SocketPermit, Refusal> {
        let pool = &self.pool;
        let own = self.sockets(class) + kept_free;
        let has_port = class != SocketClass::Datagram || is_fair(own, pool.used(class), MOST_DATAGRAM_SOCKETS);
        let held = if class == SocketClass::Query { own } else { total(&self.sockets) + kept_free };
        if own >= class.quota() || !has_port || !is_fair(held, total(&pool.used), pool.size) {
            return Err(Refusal::ConnectionQuota);
        }
        if class != SocketClass::Query && self.memory() >= MEMORY_QUOTA {
            return Err(Refusal::MemoryQuota);
        }
        for counts in [&self.sockets, &pool.used] {
            counts[class as usize].update(|count| count + 1);
        }
        Ok(SocketPermit { guest: self.clone(), class, memory: 0 })
    }
}

/// One socket of a guest's quota, and the memory that goes with it.
pub struct SocketPermit {
    pub guest: Rc<GuestAccount>,
    class: SocketClass,
    memory: usize,
}

impl SocketPermit {
    pub fn set_memory(&mut self, bytes: usize) {
        self.guest.memory.update(|all| all - self.memory + bytes);
        self.memory = bytes;
    }
}

impl Drop for SocketPermit {
    fn drop(&mut self) {
        self.set_memory(0);
        for counts in [&self.guest.sockets, &self.guest.pool.used] {
            counts[self.class as usize].update(|count| count - 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guests_that_take_all_they_can_leave_some_for_the_next() {
        let pool = Rc::new(SocketPool::new(20_000));
        let take_all = |number: usize| {
            let guest = Rc::new(GuestAccount::new(&number.to_string(), false, pool.clone()));
            std::iter::from_fn(|| guest.permit(SocketClass::Stream).ok()).collect::<Vec<_>>()
        };
        let held: Vec<_> = (0..100).map(take_all).collect();
        assert!(held[0].len() > 10_000 && held.iter().all(|permits| permits.len() >= SURE_SOCKETS));
        let first = held[0].len();
        drop(held);
        assert_eq!(take_all(0).len(), first);
    }
}
