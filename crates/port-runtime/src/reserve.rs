//! Keeps a reserve of what all front ends share with the switch: descriptors, address space and mappings.
//!
//! The more a front end asks for, the more it must leave, so that small ones still fit where large ones are refused.
//! A running guest may go further into the reserve, to get back what it had before a reset.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use rustix::process::{Resource as Limit, getrlimit};

/// For the switch's backlogs, tables and threads.
const OWN_BYTES: u64 = 192 << 20;
/// What a guest with a few memory regions and a few queue pairs needs.
const USUAL_DESCRIPTORS: u64 = 32;
const USUAL_MAPPINGS: u64 = 16;

/// What this process has mapped for front ends, or is about to.
static MAPPED_BYTES: AtomicU64 = AtomicU64::new(0);
static MAPPINGS: AtomicU64 = AtomicU64::new(0);
/// The part of `MAPPED_BYTES` that the kernel may not have counted yet.
static PENDING_BYTES: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum Shortage {
    #[error(
        "the switch is short of file descriptors, and keeps the last for itself and for running guests; raise \
         `ulimit -n` or LimitNOFILE=, or give guests fewer queues and memory regions"
    )]
    Descriptors,
    #[error(
        "the switch has too little address space left for this guest's memory; give guests less memory, raise \
         `ulimit -v` or LimitAS=, or use strategy=s2h"
    )]
    AddressSpace,
    #[error(
        "the switch has too few mappings left for this guest's memory; give guests fewer memory regions, raise the \
         sysctl vm.max_map_count and upgrade or restart the switch, or use strategy=s2h"
    )]
    Mappings,
}

impl Shortage {
    /// What must stay free if a front end comes to hold this much.
    fn reserve(self, held: u64) -> u64 {
        match self {
            Self::Descriptors if held <= USUAL_DESCRIPTORS => (descriptor_limit() / 8).min(256),
            Self::Descriptors => (descriptor_limit() / 4).min(1024),
            Self::AddressSpace => OWN_BYTES + held.min(OWN_BYTES) + held / 8,
            Self::Mappings if held <= USUAL_MAPPINGS => *MAPPING_LIMIT / 8 * 3,
            Self::Mappings => *MAPPING_LIMIT / 2,
        }
    }

    /// By how much a guest may grow as it reboots.
    fn slack(self) -> u64 {
        match self {
            Self::Descriptors | Self::Mappings => 8,
            Self::AddressSpace => 32 << 20,
        }
    }

    fn has_free(self, wanted: u64) -> bool {
        match self {
            Self::Descriptors => {
                // From the top, where the free ones are.
                let mut free = (0..descriptor_limit()).rev().filter(|&number| !is_open(number));
                wanted == 0 || free.nth(wanted as usize - 1).is_some()
            }
            Self::AddressSpace => address_space_used().saturating_add(wanted) <= address_space_limit(),
            Self::Mappings => MAPPINGS.load(SeqCst) + wanted <= *MAPPING_LIMIT,
        }
    }
}

/// Call before descriptors are opened for a connection that has no `Quota`.
pub fn check_descriptor_reserve() -> Result<(), Shortage> {
    Quota::new(Shortage::Descriptors).admit(USUAL_DESCRIPTORS, false)
}

/// Descriptors are numbered from the lowest free one. So whoever keeps only those below this number leaves half of all
/// to others, and needs no system call to tell.
pub fn descriptor_ceiling() -> i32 {
    (descriptor_limit() / 2) as i32
}

/// The most of one resource that a connection has been allowed.
pub struct Quota {
    resource: Shortage,
    admitted: u64,
}

impl Quota {
    pub fn new(resource: Shortage) -> Self {
        Self { resource, admitted: 0 }
    }

    /// For what a connection brings through an upgrade.
    pub fn grant(&mut self, held: u64) {
        self.admitted = held;
    }

    /// Call when the connection's share has grown to `held`, and is counted as taken.
    pub fn admit(&mut self, held: u64, has_run: bool) -> Result<(), Shortage> {
        let resource = self.resource;
        if resource.has_free(resource.reserve(held)) {
            self.admitted = self.admitted.max(held);
            return Ok(());
        }
        let is_comeback = has_run && held <= self.admitted + resource.slack();
        if is_comeback && resource.has_free(resource.reserve(0) / 2) { Ok(()) } else { Err(resource) }
    }
}

/// Counts a mapping from before it is made, so that no two front ends are promised the same space.
pub struct CountedMapping {
    len: u64,
    is_pending: bool,
}

impl CountedMapping {
    pub fn new(len: u64) -> Self {
        MAPPED_BYTES.fetch_add(len, SeqCst);
        PENDING_BYTES.fetch_add(len, SeqCst);
        MAPPINGS.fetch_add(1, SeqCst);
        Self { len, is_pending: true }
    }

    /// Call once the mapping is made.
    pub fn settle(&mut self) {
        if std::mem::take(&mut self.is_pending) {
            PENDING_BYTES.fetch_sub(self.len, SeqCst);
        }
    }
}

impl Drop for CountedMapping {
    fn drop(&mut self) {
        self.settle();
        MAPPED_BYTES.fetch_sub(self.len, SeqCst);
        MAPPINGS.fetch_sub(1, SeqCst);
    }
}

fn descriptor_limit() -> u64 {
    getrlimit(Limit::Nofile).current.unwrap_or(u64::MAX).min(i32::MAX as u64)
}

fn is_open(number: u64) -> bool {
    // SAFETY: the command takes no argument, and changes nothing about whichever descriptor has the number.
    unsafe { libc::fcntl(number as libc::c_int, libc::F_GETFD) >= 0 }
}

/// A setter's sandbox hides /proc, so it takes Linux's default.
static MAPPING_LIMIT: LazyLock<u64> = LazyLock::new(|| first_number("/proc/sys/vm/max_map_count").unwrap_or(65_530));

fn address_space_limit() -> u64 {
    // Stacks lie near the top of the address space.
    let on_stack = 0u8;
    let whole = ((&raw const on_stack).addr() as u64).next_power_of_two();
    getrlimit(Limit::As).current.unwrap_or(u64::MAX).min(whole)
}

/// It is read, not probed: a trial mapping would itself take the last of the space for a moment.
fn address_space_used() -> u64 {
    // First, so that a mapping that is made meanwhile counts twice, and never not at all.
    let pending = PENDING_BYTES.load(SeqCst);
    match first_number("/proc/self/statm") {
        Some(pages) => pages * rustix::param::page_size() as u64 + pending,
        None => MAPPED_BYTES.load(SeqCst) + OWN_BYTES,
    }
}

fn first_number(path: &str) -> Option<u64> {
    std::fs::read_to_string(path).ok()?.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The limit is the whole host's, so no test of the daemon can lower it.
    #[test]
    fn guests_of_many_regions_leave_mappings_for_a_small_one_and_for_a_reboot() {
        let mut taken = Vec::new();
        let mut fill = |regions: u64| {
            let mut first = None;
            loop {
                let mut quota = Quota::new(Shortage::Mappings);
                let entries: Vec<_> = (0..regions).map(|_| CountedMapping::new(0)).collect();
                if quota.admit(regions, false).is_err() {
                    return first.expect("one fits");
                }
                taken.push(entries);
                first.get_or_insert(quota);
            }
        };
        let mut large = fill(509);
        fill(4);
        assert!(MAPPINGS.load(SeqCst) < *MAPPING_LIMIT * 2 / 3);
        assert!(large.admit(509, true).is_ok());
        assert!(large.admit(600, true).is_err());
    }
}
