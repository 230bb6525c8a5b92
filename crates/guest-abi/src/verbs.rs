//! The RDMA engine's queues, and the requests that set it up. Opcodes, flags and statuses have libibverbs' numbers.
//!
//! A queue's memory starts with a page of headers. Positions count entries, and wrap.

use std::net::Ipv4Addr;
use std::sync::atomic::AtomicU32;

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{CacheLine, PAGE};

pub const MOST_ENTRIES: u32 = 1 << 16;
/// The room for a request's gather list or inline data.
pub const LONGEST_TAIL: u32 = 512;
/// In bytes, for a guest's regions and queues together. The switch keeps up to 16 bytes for each page.
pub const MOST_PINNED: usize = 4 << 30;
pub const LONGEST_MESSAGE: u64 = 1 << 31;

pub mod opcode {
    pub const WRITE: u8 = 0;
    pub const WRITE_WITH_IMMEDIATE: u8 = 1;
    pub const SEND: u8 = 2;
    pub const SEND_WITH_IMMEDIATE: u8 = 3;
    pub const READ: u8 = 4;
    pub const COMPARE_AND_SWAP: u8 = 5;
    pub const FETCH_AND_ADD: u8 = 6;

    /// Of completions.
    pub const RECEIVED: u8 = 128;
    pub const RECEIVED_WRITE: u8 = 129;

    /// That of a request's completion.
    pub fn completed(request: u8) -> u8 {
        match request {
            WRITE | WRITE_WITH_IMMEDIATE => 1,
            READ => 2,
            COMPARE_AND_SWAP => 3,
            FETCH_AND_ADD => 4,
            _ => 0,
        }
    }
}

pub mod send_flag {
    pub const SIGNALED: u8 = 2;
    pub const SOLICITED: u8 = 4;
    pub const INLINE: u8 = 8;
}

pub mod access {
    pub const LOCAL_WRITE: u32 = 1;
    pub const REMOTE_WRITE: u32 = 2;
    pub const REMOTE_READ: u32 = 4;
    pub const REMOTE_ATOMIC: u32 = 8;
}

pub mod status {
    pub const SUCCESS: u8 = 0;
    pub const LOCAL_LENGTH: u8 = 1;
    pub const LOCAL_OPERATION: u8 = 2;
    pub const LOCAL_PROTECTION: u8 = 4;
    pub const FLUSHED: u8 = 5;
    pub const REMOTE_INVALID_REQUEST: u8 = 9;
    pub const REMOTE_ACCESS: u8 = 10;
    pub const REMOTE_OPERATION: u8 = 11;
    pub const RETRY_EXCEEDED: u8 = 12;
    pub const RNR_RETRY_EXCEEDED: u8 = 13;
}

/// What a completion queue's `armed` may say besides 0.
pub const ARMED_FOR_ALL: u32 = 1;
pub const ARMED_FOR_SOLICITED: u32 = 2;

#[repr(C)]
pub struct QueueHeader {
    pub produced: CacheLine<AtomicU32>,
    pub consumed: CacheLine<AtomicU32>,
    /// The consumer sets it, and the producer clears it as it rings a doorbell or raises an event.
    pub armed: CacheLine<AtomicU32>,
    /// In a send queue, it is 1 once the pair has failed.
    pub has_failed: AtomicU32,
}

/// A queue pair has this header for its send queue, and then for its receive queue.
pub type PairHeaders = [QueueHeader; 2];

/// Its gather list or its inline data follow.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct WorkRequest {
    pub id: u64,
    pub remote_address: u64,
    pub compare_or_add: u64,
    pub swap: u64,
    pub remote_key: u32,
    pub immediate: u32,
    /// In bytes.
    pub tail_len: u32,
    pub opcode: u8,
    pub flags: u8,
    pub reserved: u16,
}

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct GatherEntry {
    pub address: u64,
    pub len: u32,
    pub key: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct WorkCompletion {
    pub id: u64,
    pub len: u32,
    pub immediate: u32,
    pub pair: u32,
    pub source_pair: u32,
    pub status: u8,
    pub opcode: u8,
    pub has_immediate: u8,
    pub reserved: [u8; 5],
}

/// Where a queue's entries lie in its memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EntryLayout {
    start: usize,
    pub count: u32,
    pub entry_len: usize,
}

impl EntryLayout {
    /// `None`: there can be no such queue.
    pub fn of_completions(count: u32) -> Option<Self> {
        Self::new(PAGE, count, size_of::<WorkCompletion>())
    }

    fn new(start: usize, count: u32, entry_len: usize) -> Option<Self> {
        (count.is_power_of_two() && count <= MOST_ENTRIES).then_some(Self { start, count, entry_len })
    }

    #[inline]
    pub fn offset(self, position: u32) -> usize {
        self.start + (position & (self.count - 1)) as usize * self.entry_len
    }

    /// The length of the memory that ends with this queue.
    pub fn end(self) -> usize {
        (self.start + self.count as usize * self.entry_len).next_multiple_of(PAGE)
    }
}

/// For the send queue and the receive queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PairShape {
    pub entries: [u32; 2],
    pub tail_lens: [u32; 2],
}

impl PairShape {
    /// `None`: there can be no such queues.
    pub fn layouts(self) -> Option<[EntryLayout; 2]> {
        let queue = |start, index: usize| {
            let tail = Some(self.tail_lens[index]).filter(|&len| len <= LONGEST_TAIL)?;
            EntryLayout::new(start, self.entries[index], size_of::<WorkRequest>() + tail.next_multiple_of(16) as usize)
        };
        let send = queue(PAGE, 0)?;
        Some([send, queue(send.end(), 1)?])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RegionTerms {
    pub key: u32,
    pub domain: u32,
    /// By which requests name its first byte.
    pub address: u64,
    /// Where the program has that byte.
    pub virtual_address: u64,
    pub len: u64,
    pub access: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PairTerms {
    pub number: u32,
    pub domain: u32,
    /// For its sends and its receives.
    pub completion_queues: [u32; 2],
    pub shape: PairShape,
}

/// As `ibv_modify_qp` has them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PairAttributes {
    pub access: u32,
    pub timeout: u8,
    pub retries: u8,
    pub rnr_retries: u8,
    pub rnr_timer: u8,
}

/// The answer to a removal means that the switch touches that memory no more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum VerbsRequest {
    AddRegion(RegionTerms),
    RemoveRegion {
        key: u32,
    },
    AddQueue {
        queue: u32,
        entries: u32,
    },
    RemoveQueue {
        queue: u32,
    },
    AddPair(PairTerms),
    RemovePair {
        number: u32,
    },
    /// It succeeds if the peer has been added too.
    Connect {
        number: u32,
        peer: Ipv4Addr,
        peer_number: u32,
    },
    Modify {
        number: u32,
        attributes: PairAttributes,
    },
    /// Puts a pair in the error state.
    Fail {
        number: u32,
    },
    RemoveAll,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum VerbsRefusal {
    Invalid,
    OverQuota,
    NoSibling,
    NoPeer,
}

impl VerbsRefusal {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Invalid => "the switch found its terms invalid",
            Self::OverQuota => "the guest is at its quota of regions, pages or pairs",
            Self::NoSibling => "no guest of this switch and network has that address and rdma=on",
            Self::NoPeer => "its peer does not run on the engine",
        }
    }
}
