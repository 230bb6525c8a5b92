//! What a switch shares with the setter of one port: a sealed memory file and three eventfds.

#[cfg(all(test, loom))]
mod loom;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
#[cfg(not(all(test, loom)))]
use std::sync::atomic::{AtomicU32, AtomicU64};

#[cfg(all(test, loom))]
use ::loom::sync::atomic::{AtomicU32, AtomicU64};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, ftruncate, memfd_create};
use vuswitch_core::eventfd;
use vuswitch_core::{SharedBytesMut, Traffic};
use vuswitch_virtqueue::Mapping;

use crate::protocol::LARGEST_COUNT;

/// The most records in a ring. Each of loom's atomics costs time in every execution of a model.
pub const SLOTS: usize = if cfg!(loom) { 4 } else { 1024 };
/// Where each ring's arena starts, and where the last ends. A ring starts over whenever it is empty,
/// so only a reader that lags makes it touch more than the first pages.
const ARENAS: [usize; 4] = [32 << 10, 352 << 10, 992 << 10, 996 << 10];
pub const SIZE: usize = ARENAS[3];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RingId {
    ToSwitch,
    ToSetter,
    /// Routes from the switch, for a tenant's setter.
    Grants,
}

/// The words that one end of a ring writes.
#[repr(C, align(128))]
pub struct RingEnd {
    /// How many records it has produced or consumed.
    pub position: AtomicU32,
    /// 0 while it polls; else a new number each time that it wants a signal.
    pub ticket: AtomicU32,
    /// The producer alone: not 0 while it keeps frames that found no room.
    pub has_backlog: AtomicU32,
}

#[repr(C)]
pub struct SharedRing {
    pub producer: RingEnd,
    pub consumer: RingEnd,
    pub descriptors: [AtomicU64; SLOTS],
}

#[repr(C)]
struct ChannelHeader {
    rings: [SharedRing; 3],
    epoch: AtomicU32,
    urgent_until: AtomicU64,
    counters: SharedCounters,
}

/// What a setter has done with its guest's frames. It is all that a setter leaves behind if it is killed.
#[repr(C, align(128))]
pub(crate) struct SharedCounters {
    /// 0 if the setter keeps none of them.
    pub are_kept: AtomicU64,
    pub delivered: SharedCounter,
    pub routed_from_guest: SharedCounter,
    pub routed_to_guest: SharedCounter,
}

#[repr(C)]
pub(crate) struct SharedCounter {
    frames: AtomicU64,
    bytes: AtomicU64,
}

impl SharedCounter {
    /// Only for the setter's one worker.
    #[inline]
    pub fn add(&self, frames: usize, bytes: usize) {
        self.frames.store(self.frames.load(Relaxed).wrapping_add(frames as u64), Relaxed);
        self.bytes.store(self.bytes.load(Relaxed).wrapping_add(bytes as u64), Relaxed);
    }

    pub fn get(&self) -> Traffic {
        let [frames, bytes] = [&self.frames, &self.bytes].map(|count| count.load(Relaxed).min(LARGEST_COUNT));
        Traffic { frames, bytes, ..Traffic::default() }
    }
}

#[cfg(not(all(test, loom)))]
const _: () =
    assert!(size_of::<ChannelHeader>() <= ARENAS[0] && std::mem::offset_of!(ChannelHeader, counters) == 25_472);

impl SharedRing {
    /// How many records are unconsumed, if both ends are honest.
    pub fn waiting(&self) -> usize {
        // Acquire: whoever finds the ring empty reports its frames as forwarded, so must see that they were.
        let consumed = self.consumer.position.load(Acquire);
        (self.producer.position.load(Relaxed).wrapping_sub(consumed) as usize).min(SLOTS)
    }
}

pub struct Channel {
    mapping: Mapping,
    file: OwnedFd,
    /// The setter's, the switch's for frames, and the switch's for room.
    eventfds: [Arc<OwnedFd>; 3],
    last_ticket: AtomicU32,
}

impl Channel {
    pub fn create() -> io::Result<Arc<Self>> {
        let file = memfd_create("vuswitch-channel", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        ftruncate(&file, SIZE as u64)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Self::open(vec![file, eventfd::create()?, eventfd::create()?, eventfd::create()?])
    }

    /// From what `descriptors` gave, in this process or another.
    pub fn open(descriptors: Vec<OwnedFd>) -> io::Result<Arc<Self>> {
        let [file, eventfds @ ..]: [OwnedFd; 4] =
            descriptors.try_into().map_err(|_| io::Error::other("a channel has four descriptors"))?;
        let mapping = Mapping::new(file.as_fd(), 0, SIZE as u64)?;
        let cannot_shrink = fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        // A hole in huge pages can raise `SIGBUS` too.
        let is_plain = rustix::fs::fstatfs(&file)?.f_type as u32 == libc::TMPFS_MAGIC as u32;
        if !cannot_shrink || !is_plain || rustix::fs::fstat(&file)?.st_size as usize != SIZE {
            return Err(io::Error::other("a channel's memory must be a sealed memfd of the agreed size"));
        }
        Ok(Arc::new(Self { mapping, file, eventfds: eventfds.map(Arc::new), last_ticket: AtomicU32::new(0) }))
    }

    /// Like `open`, in the binary that follows the one whose `last_ticket` that was.
    pub fn resume(descriptors: Vec<OwnedFd>, last_ticket: u32) -> io::Result<Arc<Self>> {
        Self::open(descriptors).inspect(|channel| channel.last_ticket.store(last_ticket, Relaxed))
    }

    pub fn last_ticket(&self) -> u32 {
        self.last_ticket.load(Relaxed)
    }

    pub fn descriptors(&self) -> [BorrowedFd<'_>; 4] {
        [self.file.as_fd(), self.eventfds[0].as_fd(), self.eventfds[1].as_fd(), self.eventfds[2].as_fd()]
    }

    #[cfg(not(all(test, loom)))]
    #[inline]
    fn header(&self) -> &ChannelHeader {
        // SAFETY: the mapping is page-aligned, longer than a header, cannot shrink, and lives as long as
        // `self`. A header is all atomics, so any bytes and any other writer are valid.
        unsafe { &*self.mapping.bytes().as_readable().as_ptr().cast() }
    }

    #[inline]
    pub fn ring(&self, ring_id: RingId) -> &SharedRing {
        &self.header().rings[ring_id as usize]
    }

    #[inline]
    pub fn arena(&self, ring_id: RingId) -> SharedBytesMut<'_> {
        self.mapping.bytes().split_at(ARENAS[ring_id as usize + 1]).0.split_at(ARENAS[ring_id as usize]).1
    }

    /// The switch changes it to revoke every route.
    #[inline]
    pub fn epoch(&self) -> &AtomicU32 {
        &self.header().epoch
    }

    /// The switch's word on how long a high-priority guest is busy, as a `Tick`.
    #[inline]
    pub(crate) fn urgent_until(&self) -> &AtomicU64 {
        &self.header().urgent_until
    }

    #[inline]
    pub(crate) fn counters(&self) -> &SharedCounters {
        &self.header().counters
    }

    /// Wakes a ring's consumer.
    pub fn frames_eventfd(&self, ring_id: RingId) -> &Arc<OwnedFd> {
        &self.eventfds[usize::from(ring_id == RingId::ToSwitch)]
    }

    /// Wakes a ring's producer.
    pub fn room_eventfd(&self, ring_id: RingId) -> &Arc<OwnedFd> {
        &self.eventfds[if ring_id == RingId::ToSwitch { 0 } else { 2 }]
    }

    /// Never 0, and not one that the other side has answered lately.
    pub(crate) fn new_ticket(&self) -> u32 {
        self.last_ticket.fetch_add(2, Relaxed) | 1
    }
}
