//! A program's side of the engine's queues.

use std::os::fd::OwnedFd;
use std::sync::Mutex;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

use vuswitch_guest_abi::verbs::{
    EntryLayout, LONGEST_TAIL, PairAttributes, PairHeaders, PairTerms, QueueHeader, WorkCompletion, WorkRequest,
};
use zerocopy::{FromZeros, IntoBytes};

use crate::mapping::FileMapping;

pub const SENDS: usize = 0;
pub const RECEIVES: usize = 1;

pub struct ProgramCompletions {
    pub number: u32,
    pub memory: FileMapping,
    pub layout: EntryLayout,
    /// The agent counts its events here, if it has a channel.
    pub event: Option<OwnedFd>,
    /// The engine's events that the program has yet to acknowledge.
    pub unacknowledged: AtomicU32,
    pub polling: Mutex<()>,
}

impl ProgramCompletions {
    pub fn header(&self) -> &QueueHeader {
        // SAFETY: the header is all atomics.
        unsafe { self.memory.at(0) }
    }

    /// Call with `polling` locked.
    pub fn pop(&self) -> Option<WorkCompletion> {
        let header = self.header();
        let position =
            Some(header.consumed.load(Relaxed)).filter(|&position| position != header.produced.load(SeqCst))?;
        let mut entry = WorkCompletion::new_zeroed();
        self.memory.read(self.layout.offset(position), entry.as_mut_bytes());
        header.consumed.store(position.wrapping_add(1), SeqCst);
        Some(entry)
    }

    /// In place of an engine that is gone. `false`: there is no room.
    pub fn push(&self, entry: WorkCompletion) -> bool {
        let header = self.header();
        let position = header.produced.load(Relaxed);
        let has_room = position.wrapping_sub(header.consumed.load(SeqCst)) < self.layout.count;
        if has_room {
            self.memory.write(self.layout.offset(position), entry.as_bytes());
            header.produced.store(position.wrapping_add(1), SeqCst);
            self.event
                .iter()
                .filter(|_| header.armed.swap(0, SeqCst) != 0)
                .for_each(|event| _ = rustix::io::write(event, &1u64.to_ne_bytes()));
        }
        has_room
    }
}

pub struct ProgramPair {
    pub terms: PairTerms,
    pub memory: FileMapping,
    pub layouts: [EntryLayout; 2],
    pub signals_all: bool,
    pub attributes: PairAttributes,
    pub is_on_engine: bool,
}

/// A request, with room for its tail.
pub type RequestCopy = (WorkRequest, [u8; LONGEST_TAIL as usize]);

impl ProgramPair {
    pub fn headers(&self) -> &PairHeaders {
        // SAFETY: the headers are all atomics.
        unsafe { self.memory.at(0) }
    }

    /// Its tail is given in parts, which fit. `None`: the queue is full. Otherwise says whether a doorbell is due.
    pub fn push<'a>(&self, queue: usize, request: WorkRequest, tail: impl Iterator<Item = &'a [u8]>) -> Option<bool> {
        let header = &self.headers()[queue];
        let position = header.produced.load(Relaxed);
        if position.wrapping_sub(header.consumed.load(Acquire)) >= self.layouts[queue].count {
            return None;
        }
        let offset = self.layouts[queue].offset(position);
        self.memory.write(offset, request.as_bytes());
        tail.fold(offset + size_of::<WorkRequest>(), |offset, part| {
            self.memory.write(offset, part);
            offset + part.len()
        });
        // Pairs with the engine's arming before it looks once more.
        header.produced.store(position.wrapping_add(1), SeqCst);
        Some(header.armed.load(SeqCst) != 0 && header.armed.swap(0, SeqCst) != 0)
    }

    /// In place of an engine that has let go: gives each request to `take`, until that declines.
    pub fn drain(&self, queue: usize, mut take: impl FnMut(&RequestCopy) -> bool) {
        let header = &self.headers()[queue];
        while header.consumed.load(SeqCst) != header.produced.load(SeqCst) {
            let offset = self.layouts[queue].offset(header.consumed.load(SeqCst));
            let mut copy: RequestCopy = (WorkRequest::default(), [0; _]);
            self.memory.read(offset, copy.0.as_mut_bytes());
            self.memory.read(offset + size_of::<WorkRequest>(), &mut copy.1[..copy.0.tail_len as usize]);
            if !take(&copy) {
                break;
            }
            header.consumed.fetch_add(1, SeqCst);
        }
    }
}
