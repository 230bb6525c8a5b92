//! The AF_XDP socket of one of a NIC's queues, with its rings and its frames.
//!
//! The first chunks of its memory are for receiving, and are always in the fill ring or the receive ring. The others
//! are for sending: they start out fresh, and afterwards the completion ring is their free list. Each ring can hold
//! all of its chunks, so none ever overflows.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::net::xdp::*;
use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, bind, recv, send, socket_with, sockopt,
};
use serde::{Deserialize, Serialize};
use vuswitch_port_runtime::{FdExporter, InheritedFds, SavedFd};
use vuswitch_virtqueue::Mapping;

use super::ring::{XdpDescriptor, XdpRing};

pub(super) const RECEIVE_CHUNKS: u32 = 1024;
pub(super) const SEND_CHUNKS: u32 = 512;

pub(super) struct XdpSocket {
    pub fd: OwnedFd,
    file: OwnedFd,
    pub memory: Mapping,
    pub chunk_len: u32,
    pub fill: XdpRing<u64>,
    pub received: XdpRing<XdpDescriptor>,
    pub sending: XdpRing<XdpDescriptor>,
    pub completed: XdpRing<u64>,
    /// How many chunks have never been sent. Only the sink changes it.
    pub fresh: AtomicU32,
    pub is_zero_copy: bool,
    /// How many of the kernel's drops `new_drops` has returned.
    drops_counted: AtomicU64,
}

/// Later versions must read this form, and keep the rings' sizes.
#[derive(Serialize, Deserialize)]
pub(super) struct SavedXdpSocket {
    socket: SavedFd,
    memory: SavedFd,
    chunk_len: u32,
    fresh: u32,
    #[serde(default)]
    drops_counted: u64,
}

fn memory_len(chunk_len: u32) -> u64 {
    u64::from(RECEIVE_CHUNKS + SEND_CHUNKS) * u64::from(chunk_len)
}

impl XdpSocket {
    /// Without `must_copy`, the kernel chooses zero-copy where the driver has it.
    pub fn bind(interface: u32, queue: u32, chunk_len: u32, must_copy: bool) -> io::Result<Self> {
        let fd = socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
        let file = memfd_create("vuswitch-xdp", MemfdFlags::CLOEXEC)?;
        let len = memory_len(chunk_len);
        ftruncate(&file, len)?;
        let memory = Mapping::new(file.as_fd(), 0, len)?;
        let addr = memory.bytes().as_readable().as_ptr().addr() as u64;
        let flags = XdpUmemRegFlags::empty();
        let umem = XdpUmemReg { addr, len, chunk_size: chunk_len, headroom: 0, flags, tx_metadata_len: 0 };
        sockopt::set_xdp_umem_reg(&fd, umem)?;
        sockopt::set_xdp_umem_fill_ring_size(&fd, RECEIVE_CHUNKS)?;
        sockopt::set_xdp_rx_ring_size(&fd, RECEIVE_CHUNKS)?;
        sockopt::set_xdp_tx_ring_size(&fd, SEND_CHUNKS)?;
        sockopt::set_xdp_umem_completion_ring_size(&fd, SEND_CHUNKS)?;
        let mut socket = Self::map(fd, file, memory, chunk_len, SEND_CHUNKS)?;
        socket.fill.produce((0..RECEIVE_CHUNKS).map(|chunk| u64::from(chunk * chunk_len)));
        let mut flags = SocketAddrXdpFlags::XDP_USE_NEED_WAKEUP;
        flags.set(SocketAddrXdpFlags::XDP_COPY, must_copy);
        bind(&socket.fd, &SocketAddrXdp::new(flags, interface, queue))?;
        socket.is_zero_copy = is_zero_copy(&socket.fd);
        Ok(socket)
    }

    fn map(fd: OwnedFd, file: OwnedFd, memory: Mapping, chunk_len: u32, fresh: u32) -> io::Result<Self> {
        let offsets = sockopt::xdp_mmap_offsets(&fd)?;
        Ok(Self {
            fill: XdpRing::map(&fd, XDP_UMEM_PGOFF_FILL_RING, offsets.fr, RECEIVE_CHUNKS)?,
            received: XdpRing::map(&fd, XDP_PGOFF_RX_RING, offsets.rx, RECEIVE_CHUNKS)?,
            sending: XdpRing::map(&fd, XDP_PGOFF_TX_RING, offsets.tx, SEND_CHUNKS)?,
            completed: XdpRing::map(&fd, XDP_UMEM_PGOFF_COMPLETION_RING, offsets.cr, SEND_CHUNKS)?,
            is_zero_copy: is_zero_copy(&fd),
            fresh: fresh.into(),
            drops_counted: AtomicU64::new(0),
            fd,
            file,
            memory,
            chunk_len,
        })
    }

    pub fn save(&self, exporter: &mut FdExporter) -> SavedXdpSocket {
        let socket = exporter.keep(&self.fd);
        let memory = exporter.keep(&self.file);
        SavedXdpSocket {
            socket,
            memory,
            chunk_len: self.chunk_len,
            fresh: self.fresh.load(Relaxed),
            drops_counted: self.drops_counted.load(Relaxed),
        }
    }

    /// Older kernels refuse to map the rings of a socket that is bound.
    pub fn resume(saved: SavedXdpSocket, inherited: &mut InheritedFds) -> io::Result<Self> {
        let fd = inherited.claim(saved.socket)?;
        let file = inherited.claim(saved.memory)?;
        let memory = Mapping::new(file.as_fd(), 0, memory_len(saved.chunk_len))?;
        let socket = Self::map(fd, file, memory, saved.chunk_len, saved.fresh)?;
        socket.drops_counted.store(saved.drops_counted, Relaxed);
        Ok(socket)
    }

    /// The frames that the kernel has dropped since the last call, for want of a chunk or of room in the ring.
    pub fn new_drops(&self) -> u64 {
        let Ok(statistics) = sockopt::xdp_statistics(&self.fd) else { return 0 };
        let drops = statistics.rx_dropped + statistics.rx_ring_full.unwrap_or(0);
        drops.saturating_sub(self.drops_counted.swap(drops, Relaxed))
    }

    /// Tells a driver that has run out of chunks to look at the fill ring again.
    #[inline]
    pub fn wake_receiver(&self) {
        if self.fill.needs_wakeup() {
            let _ = recv(&self.fd, &mut [0; 0], RecvFlags::DONTWAIT);
        }
    }

    /// Has the kernel send what is in the ring. `false`: some of it needs another call later.
    pub fn send(&self) -> bool {
        // The outcome shows in the ring, and a device that is gone shows to the port's thread.
        let call = || _ = send(&self.fd, &[], SendFlags::DONTWAIT);
        if self.is_zero_copy {
            if self.sending.needs_wakeup() {
                call();
            }
            return true;
        }
        // In copy mode the call itself sends, a few frames at a time.
        let mut waiting = self.sending.len();
        while waiting > 0 {
            call();
            if std::mem::replace(&mut waiting, self.sending.len()) <= waiting {
                return false;
            }
        }
        true
    }
}

fn is_zero_copy(fd: &OwnedFd) -> bool {
    sockopt::xdp_options(fd).is_ok_and(|options| options.contains(XdpOptionsFlags::XDP_OPTIONS_ZEROCOPY))
}
