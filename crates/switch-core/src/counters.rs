//! Counters. Each has one writer at a time, so the data path pays for no atomic addition.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

macro_rules! drop_reasons {
    ($($(#[$doc:meta])* $reason:ident = $name:literal,)*) => {
        /// Why a frame was not delivered.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum DropReason { $($(#[$doc])* $reason,)* }

        impl DropReason {
            pub const ALL: [Self; [$($name),*].len()] = [$(Self::$reason),*];

            /// The name that users see.
            pub fn name(self) -> &'static str {
                match self { $(Self::$reason => $name,)* }
            }
        }
    };
}

drop_reasons! {
    /// Shorter than an Ethernet header.
    Runt = "runt",
    /// Longer than the sender's MTU allows.
    Oversize = "oversize",
    /// From a multicast or all-zero address.
    BadSource = "bad_source",
    /// To a link-local address, which no bridge forwards.
    ReservedAddress = "reserved_address",
    /// Its virtio header does not match the frame, or asks for what was not negotiated.
    BadOffload = "bad_offload",
    /// From an address that its port may not use.
    SourceNotAllowed = "source_not_allowed",
    /// From an address that another port owns.
    AddressTaken = "address_taken",
    /// From a port that is blocked, because it forms a loop.
    Loop = "loop",
    /// Its tag, or lack of one, is not allowed on its port.
    WrongVlan = "wrong_vlan",
    /// From one isolated port to another.
    Isolated = "isolated",
    /// Its port's link, or that of the wire's other end, is down.
    LinkDown = "link_down",
    /// It would go back to its sender, or no other port is up.
    NoDestination = "no_destination",
    /// The receiver's ring and backlog were full.
    BacklogFull = "backlog_full",
    /// The receiver posted no buffer in time.
    BacklogExpired = "backlog_expired",
    /// The receiver left, was reset or faulted.
    ReceiverStopped = "receiver_stopped",
    /// The receiver's buffers cannot hold it.
    BufferTooSmall = "buffer_too_small",
    /// Longer than the receiver's MTU allows.
    OverMtu = "over_mtu",
    /// A host port's device or peer would not take it.
    HostRefused = "host_refused",
    /// A host port's device dropped it before the switch could read it.
    HostDropped = "host_dropped",
}

const REASONS: usize = DropReason::ALL.len();

/// Dropped frames, by reason.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Drops([u64; REASONS]);

impl Drops {
    #[inline]
    pub fn add(&mut self, reason: DropReason, frames: u64) {
        self.0[reason as usize] = self.0[reason as usize].wrapping_add(frames);
    }

    pub fn get(&self, reason: DropReason) -> u64 {
        self.0[reason as usize]
    }

    /// The reasons that occurred, with their counts.
    pub fn iter(&self) -> impl Iterator<Item = (DropReason, u64)> {
        DropReason::ALL.into_iter().zip(self.0).filter(|&(_, frames)| frames != 0)
    }
}

/// What passed through a port in one direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub frames: u64,
    pub bytes: u64,
    pub drops: Drops,
}

impl Traffic {
    pub fn add(&mut self, other: &Self) {
        self.frames = self.frames.wrapping_add(other.frames);
        self.bytes = self.bytes.wrapping_add(other.bytes);
        other.drops.iter().for_each(|(reason, frames)| self.drops.add(reason, frames));
    }

    /// What `add` would need to get from `earlier` to here.
    pub fn since(&self, earlier: &Self) -> Self {
        let drops = Drops(std::array::from_fn(|reason| self.drops.0[reason].wrapping_sub(earlier.drops.0[reason])));
        Self { frames: self.frames.wrapping_sub(earlier.frames), bytes: self.bytes.wrapping_sub(earlier.bytes), drops }
    }
}

/// How a worker learns of a queue's work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum QueueMode {
    #[default]
    Polling,
    Kicks,
    /// Over its port's rate, and left alone for now.
    Throttled,
}

/// The state and totals of one queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueueReport {
    pub mode: QueueMode,
    pub traffic: Traffic,
    pub batches: u64,
    pub kicks: u64,
    pub interrupts: u64,
    /// Turns that were interrupted to serve queues with few frames.
    pub turns_cut_short: u64,
    /// Batches that found no room in a sink, or that a source filled to the brim.
    pub times_full: u64,
    /// The work done for a source, in the scheduler's units.
    pub cost: u64,
}

/// A number that one thread writes and any may read.
#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    #[inline(always)]
    pub fn add(&self, amount: u64) {
        self.set(self.get().wrapping_add(amount));
    }

    #[inline(always)]
    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    #[inline(always)]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// A source's counters, written by the worker that holds it.
#[derive(Default)]
#[repr(align(64))]
pub(crate) struct SourceCounters {
    pub frames: Counter,
    pub bytes: Counter,
    pub batches: Counter,
    pub cost: Counter,
    pub kicks: Counter,
    pub interrupts: Counter,
    pub turns_cut_short: Counter,
    pub times_full: Counter,
    mode: Counter,
    drops: [Counter; REASONS],
}

impl SourceCounters {
    pub fn set_mode(&self, mode: QueueMode) {
        self.mode.set(mode as u64);
    }

    pub fn add_drop(&self, reason: DropReason, frames: usize) {
        self.drops[reason as usize].add(frames as u64);
    }

    pub fn add_drops(&self, drops: &Drops) {
        drops.iter().for_each(|(reason, frames)| self.add_drop(reason, frames as usize));
    }

    pub fn report(&self) -> QueueReport {
        let drops = Drops(std::array::from_fn(|reason| self.drops[reason].get()));
        QueueReport {
            mode: [QueueMode::Polling, QueueMode::Kicks, QueueMode::Throttled][self.mode.get() as usize],
            traffic: Traffic { frames: self.frames.get(), bytes: self.bytes.get(), drops },
            batches: self.batches.get(),
            kicks: self.kicks.get(),
            interrupts: self.interrupts.get(),
            turns_cut_short: self.turns_cut_short.get(),
            times_full: self.times_full.get(),
            cost: self.cost.get(),
        }
    }
}
