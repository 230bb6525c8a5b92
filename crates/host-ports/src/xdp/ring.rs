//! The memory that an AF_XDP socket shares with the kernel.
//!
//! A ring's whole state is its two indices, so that a ring can be mapped again after an upgrade.

use std::io;
use std::marker::PhantomData;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::net::xdp::{XdpRingFlags, XdpRingOffset};
use vuswitch_virtqueue::Mapping;
use zerocopy::FromBytes;

/// `xdp_desc`.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub(super) struct XdpDescriptor {
    pub address: u64,
    pub len: u32,
    pub options: u32,
}

/// One of which we are either the only producer or the only consumer.
pub(super) struct XdpRing<T> {
    mapping: Mapping,
    offsets: XdpRingOffset,
    size: u32,
    entries: PhantomData<T>,
}

impl<T: Copy + FromBytes> XdpRing<T> {
    /// `offsets` are the kernel's, and `size` is the power of two that the ring was made with.
    pub fn map(socket: impl AsFd, which: u64, offsets: XdpRingOffset, size: u32) -> io::Result<Self> {
        let mapping = Mapping::new(socket.as_fd(), which, offsets.desc + u64::from(size) * size_of::<T>() as u64)?;
        Ok(Self { mapping, offsets, size, entries: PhantomData })
    }

    #[inline]
    fn start(&self) -> *mut u8 {
        self.mapping.bytes().as_readable().as_ptr().cast_mut()
    }

    #[inline]
    fn word(&self, offset: u64) -> &AtomicU32 {
        // SAFETY: the kernel's offsets name aligned words before the entries, and so within the mapping.
        unsafe { AtomicU32::from_ptr(self.start().add(offset as usize).cast()) }
    }

    #[inline]
    fn entry(&self, position: u32) -> *mut T {
        let entries = self.start().wrapping_add(self.offsets.desc as usize).cast::<T>();
        entries.wrapping_add((position & (self.size - 1)) as usize)
    }

    /// How many entries are produced and not consumed.
    #[inline]
    pub fn len(&self) -> u32 {
        // Acquire: pairs with the kernel's release of its index, after it has written or read the entries.
        self.word(self.offsets.producer).load(Acquire).wrapping_sub(self.word(self.offsets.consumer).load(Acquire))
    }

    #[inline]
    pub fn needs_wakeup(&self) -> bool {
        let flags = self.offsets.flags.map_or(u32::MAX, |offset| self.word(offset).load(Relaxed));
        flags & XdpRingFlags::XDP_RING_NEED_WAKEUP.bits() != 0
    }

    /// What the kernel has produced, in order.
    #[inline]
    pub fn peek(&self) -> impl Iterator<Item = T> {
        let first = self.word(self.offsets.consumer).load(Relaxed);
        // SAFETY: `entry` is aligned and within the mapping, and any bytes are a `T`.
        (0..self.len()).map(move |index| unsafe { self.entry(first.wrapping_add(index)).read_volatile() })
    }

    #[inline]
    pub fn consume(&self, count: u32) {
        let consumer = self.word(self.offsets.consumer);
        // Release: the entries are read before the kernel, which loads the index first, writes them again.
        consumer.store(consumer.load(Relaxed).wrapping_add(count), Release);
    }

    /// The ring must have room for them all.
    #[inline]
    pub fn produce(&self, entries: impl Iterator<Item = T>) {
        let producer = self.word(self.offsets.producer);
        let mut position = producer.load(Relaxed);
        for entry in entries {
            // SAFETY: `entry` is aligned and within the mapping.
            unsafe { self.entry(position).write_volatile(entry) };
            position = position.wrapping_add(1);
        }
        // Release: pairs with the kernel's acquire of the index, before it reads the entries and their frames.
        producer.store(position, Release);
    }
}
