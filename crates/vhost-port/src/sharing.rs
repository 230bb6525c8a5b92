//! Notices a guest whose memory is not shared.
//!
//! With `share=off`, QEMU sends a memory table that looks valid, but the guest's writes go to private
//! copies of its pages. The sign is a guest that kicks rings which, to us, were never touched. One kick proves
//! nothing, because a front end may kick each ring as it starts it.

use std::io::IoSliceMut;
use std::os::fd::OwnedFd;

use rustix::fs::{fstat, fstatfs};
use rustix::io::{ReadWriteFlags, preadv2};
use vuswitch_core::{PortLog, WarningKind};
use vuswitch_virtio_net::{QueueSetup, SourceHook};

use crate::memory::{MemoryTable, RegionSpec};

/// `pair` is the receive and the transmit ring. The result is for the second, and `None` if they are plainly shared.
pub(crate) fn check(pair: [QueueSetup; 2], memory: &MemoryTable, log: &PortLog) -> Option<Box<SharingCheck>> {
    if !pair.iter().all(QueueSetup::looks_unused) {
        return None;
    }
    // Kicks so far are the front end's. The worker looks at the ring before it waits, so a real one is not lost.
    vuswitch_core::eventfd::clear(&pair[1].kick);
    // With `EVENT_IDX`, a guest that gets no answer kicks only once.
    let ring = pair[1].layout.descriptors;
    let region = memory.files().find(|(region, _)| ring.wrapping_sub(region.guest_address) < region.len);
    let kicks_to_proof = if region.is_some_and(|(region, file)| is_blank_ram(region, file, ring)) { 1 } else { 2 };
    Some(Box::new(SharingCheck { pair: Some(pair), kicks_to_proof, log: log.clone() }))
}

/// Whether a region is a running machine's memory, and yet shows nothing at its start or around a ring.
fn is_blank_ram(region: RegionSpec, file: &OwnedFd, ring: u64) -> bool {
    const SMALLEST_RAM: u64 = 16 << 20;
    const SAMPLE: u64 = 1 << 20;
    const PAGE: usize = 4096;
    /// We write a few bytes to each ring ourselves.
    const MOST_STRAY_BYTES: usize = 32;
    let (Ok(status), Ok(file_system)) = (fstat(file), fstatfs(file)) else { return false };
    // In tmpfs, a private copy of a page leaves a blank one in the file.
    let is_tmpfs = file_system.f_type as u32 == libc::TMPFS_MAGIC as u32;
    if region.len < SMALLEST_RAM || is_tmpfs && (status.st_blocks as u64) < 4 * SAMPLE / 512 {
        return false;
    }
    let around_ring = (ring - region.guest_address).saturating_sub(SAMPLE / 2).min(region.len - SAMPLE);
    let mut pages = [around_ring, 0].into_iter().flat_map(|start| (start..start + SAMPLE).step_by(PAGE));
    pages.all(|offset| {
        // Unlike a look through the mapping, a read allocates no page.
        let mut page = [0; PAGE];
        let read =
            preadv2(file, &mut [IoSliceMut::new(&mut page)], region.file_offset + offset, ReadWriteFlags::empty());
        read == Ok(PAGE) && page.iter().filter(|&&byte| byte != 0).count() <= MOST_STRAY_BYTES
    })
}

pub(crate) struct SharingCheck {
    /// Until the matter is settled.
    pair: Option<[QueueSetup; 2]>,
    kicks_to_proof: u8,
    log: PortLog,
}

impl SourceHook for SharingCheck {
    fn kicked(&mut self) {
        self.pair.take_if(|pair| !pair.iter().all(QueueSetup::looks_unused));
        self.kicks_to_proof = self.kicks_to_proof.saturating_sub(1);
        if self.kicks_to_proof == 0 && self.pair.take().is_some() {
            self.log.warn_of(
                WarningKind::MemoryNotShared,
                format_args!(
                    "the guest kicks, but its rings stay empty, so its memory is not shared; restart QEMU with \
                 -object memory-backend-memfd,id=ram,size=...,share=on -machine memory-backend=ram"
                ),
            );
        }
    }
}
