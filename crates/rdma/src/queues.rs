//! Work queues and completion queues in a guest's memory. The engine keeps its own positions, and never reads them back.

use std::cell::Cell;
use std::net::Ipv4Addr;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};

use vuswitch_core::Tick;
use vuswitch_guest_abi::verbs::{
    ARMED_FOR_ALL, EntryLayout, LONGEST_TAIL, PairAttributes, PairHeaders, PairTerms, QueueHeader, WorkCompletion,
    WorkRequest,
};
use vuswitch_virtqueue::{GuestMemory, OutsideMemory, PinnedPages};
use zerocopy::{FromBytes, IntoBytes};

pub const SENDS: usize = 0;
pub const RECEIVES: usize = 1;

pub struct CompletionQueue {
    pub pages: PinnedPages,
    pub layout: EntryLayout,
    pub produced: u32,
    /// The guest's position when it was last read, which costs a cache miss.
    pub seen_consumed: Cell<Option<u32>>,
}

impl CompletionQueue {
    fn header<'m>(&self, memory: &'m GuestMemory) -> Result<&'m QueueHeader, OutsideMemory> {
        // SAFETY: the header is all atomics.
        unsafe { self.pages.atomics(memory, 0) }
    }

    pub fn has_room(&self, memory: &GuestMemory) -> bool {
        let has_room = || self.seen_consumed.get().is_some_and(|it| self.produced.wrapping_sub(it) < self.layout.count);
        has_room() || {
            // Acquire: pairs with the guest's store after it has read those entries.
            self.seen_consumed.set(self.header(memory).ok().map(|it| it.consumed.load(Acquire)));
            has_room()
        }
    }

    /// Says whether an event is due.
    pub fn push(
        &mut self,
        memory: &GuestMemory,
        entry: WorkCompletion,
        is_solicited: bool,
    ) -> Result<bool, OutsideMemory> {
        let header = self.header(memory)?;
        self.pages.write(memory, self.layout.offset(self.produced), entry.as_bytes().into())?;
        self.produced = self.produced.wrapping_add(1);
        // SeqCst: pairs with the guest's arming before it polls once more.
        header.produced.store(self.produced, SeqCst);
        let armed = header.armed.load(SeqCst);
        Ok((armed == ARMED_FOR_ALL || armed != 0 && is_solicited) && header.armed.swap(0, SeqCst) != 0)
    }
}

pub struct QueuePair {
    pub owner: u64,
    pub terms: PairTerms,
    pub pages: PinnedPages,
    pub layouts: [EntryLayout; 2],
    pub attributes: PairAttributes,
    pub peer: Option<(Ipv4Addr, u32)>,
    pub has_failed: bool,
    pub consumed: [u32; 2],
    /// How many entries are known to wait in each queue.
    waiting: [Cell<u32>; 2],
    /// How many bytes have moved of its own first request, and of its peer's.
    pub moved: [usize; 2],
    /// Why its first request cannot go on, by the status that it will end with, and since when.
    pub blocked: Option<(u8, Tick)>,
}

/// Our copy of a queue's first entry.
pub struct PostedRequest {
    pub request: WorkRequest,
    /// Where its tail lies in the queue's memory.
    pub tail_offset: usize,
    tail_room: usize,
    bytes: [u8; size_of::<WorkRequest>() + LONGEST_TAIL as usize],
}

impl PostedRequest {
    /// `None`: it is said to be longer than its entry.
    pub fn tail(&self) -> Option<&[u8]> {
        self.bytes[size_of::<WorkRequest>()..][..self.tail_room].get(..self.request.tail_len as usize)
    }
}

impl QueuePair {
    pub fn new(owner: u64, terms: PairTerms, pages: PinnedPages) -> Option<Self> {
        let layouts = terms.shape.layouts().filter(|layouts| layouts[RECEIVES].end() <= pages.len())?;
        Some(Self {
            owner,
            terms,
            pages,
            layouts,
            attributes: PairAttributes::default(),
            peer: None,
            has_failed: false,
            consumed: [0; 2],
            waiting: Default::default(),
            moved: [0; 2],
            blocked: None,
        })
    }

    pub fn headers<'m>(&self, memory: &'m GuestMemory) -> Option<&'m PairHeaders> {
        // SAFETY: the headers are all atomics.
        unsafe { self.pages.atomics(memory, 0) }.ok()
    }

    /// A queue whose position has run ahead counts as empty.
    pub fn has_entry(&self, memory: &GuestMemory, queue: usize) -> bool {
        if self.waiting[queue].get() == 0 {
            // SeqCst: pairs with the guest's store before it looks whether to ring.
            let waiting =
                self.headers(memory).map(|it| it[queue].produced.load(SeqCst).wrapping_sub(self.consumed[queue]));
            self.waiting[queue].set(waiting.filter(|&count| count <= self.layouts[queue].count).unwrap_or(0));
        }
        self.waiting[queue].get() > 0
    }

    pub fn first(&self, memory: &GuestMemory, queue: usize) -> Option<PostedRequest> {
        let layout = Some(self.layouts[queue]).filter(|_| self.has_entry(memory, queue))?;
        let offset = layout.offset(self.consumed[queue]);
        let mut bytes = [0; _];
        self.pages.read(memory, offset, &mut bytes[..layout.entry_len]).ok()?;
        // The next one's lines come while this one's bytes are copied.
        if self.waiting[queue].get() > 1
            && let Ok(next) =
                self.pages.piece(memory, layout.offset(self.consumed[queue].wrapping_add(1)), layout.entry_len)
        {
            next.as_readable().prefetch();
        }
        let (request, _) = WorkRequest::read_from_prefix(&bytes).ok()?;
        let tail_room = layout.entry_len - size_of::<WorkRequest>();
        Some(PostedRequest { request, tail_offset: offset + size_of::<WorkRequest>(), tail_room, bytes })
    }

    pub fn pop(&mut self, memory: &GuestMemory, queue: usize) {
        self.consumed[queue] = self.consumed[queue].wrapping_add(1);
        self.waiting[queue].update(|count| count.saturating_sub(1));
        if let Some(headers) = self.headers(memory) {
            headers[queue].consumed.store(self.consumed[queue], Release);
        }
    }
}
