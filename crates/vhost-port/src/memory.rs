//! The memory table of one connection.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use vhost::vhost_user::message::VhostUserMemoryRegion;
use vuswitch_virtio_net::{Backing, DirtyLog, GuestMemory, Mapping, Region};

use crate::error::MessageError;

pub(crate) const MAX_REGIONS: usize = 509;
/// Mapping costs address space, which all guests share.
pub(crate) const MAX_BYTES: u64 = 8 << 40;

/// A region as the front end describes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RegionSpec {
    guest_address: u64,
    len: u64,
    front_end_address: u64,
    file_offset: u64,
}

impl From<VhostUserMemoryRegion> for RegionSpec {
    fn from(region: VhostUserMemoryRegion) -> Self {
        let VhostUserMemoryRegion { guest_phys_addr, memory_size, user_addr, mmap_offset } = region;
        Self {
            guest_address: guest_phys_addr,
            len: memory_size,
            front_end_address: user_addr,
            file_offset: mmap_offset,
        }
    }
}

impl RegionSpec {
    fn overlaps(&self, other: &Self) -> bool {
        self.guest_address.wrapping_sub(other.guest_address) < other.len
            || other.guest_address.wrapping_sub(self.guest_address) < self.len
    }

    fn map(&self, file: &OwnedFd) -> Result<Arc<Mapping>, MessageError> {
        Mapping::new(file.as_fd(), self.file_offset, self.len).map(Arc::new).map_err(MessageError::Unmappable)
    }
}

struct Slot {
    spec: RegionSpec,
    /// Kept, to map the region again after its file has let us down.
    file: OwnedFd,
    mapping: Arc<Mapping>,
}

/// A dirty log, and where it came from.
pub(crate) struct LogFile {
    pub file: OwnedFd,
    pub offset: u64,
    pub size: u64,
    pub log: Arc<DirtyLog>,
}

impl LogFile {
    pub fn map(file: OwnedFd, offset: u64, size: u64) -> Result<Self, MessageError> {
        if size > MAX_BYTES >> 10 {
            return Err(MessageError::BadValue(size));
        }
        let bitmap = Mapping::new(file.as_fd(), offset, size).map_err(MessageError::Unmappable)?;
        Ok(Self { file, offset, size, log: Arc::new(DirtyLog::new(bitmap)) })
    }
}

#[derive(Default)]
pub(crate) struct MemoryTable {
    slots: Vec<Slot>,
    /// What queues run on.
    pub current: Arc<GuestMemory>,
}

impl MemoryTable {
    pub fn new(regions: impl Iterator<Item = (RegionSpec, OwnedFd)>) -> Result<Self, MessageError> {
        let mut table = Self::default();
        for (spec, file) in regions {
            table.add(spec, file)?;
        }
        if table.slots.is_empty() { Err(MessageError::NoMemory) } else { Ok(table) }
    }

    /// Some QEMUs repeat a region for each queue pair, so the same one may come again.
    pub fn add(&mut self, spec: RegionSpec, file: OwnedFd) -> Result<(), MessageError> {
        self.slots.retain(|slot| slot.spec != spec);
        let wraps = spec.guest_address.max(spec.front_end_address).checked_add(spec.len).is_none();
        if wraps || self.slots.iter().any(|slot| slot.spec.overlaps(&spec)) {
            return Err(MessageError::BadRegion(spec.guest_address));
        }
        let mapped: u64 = self.slots.iter().map(|slot| slot.spec.len).sum();
        if self.slots.len() == MAX_REGIONS || spec.len > MAX_BYTES - mapped {
            return Err(MessageError::TooMuchMemory);
        }
        self.slots.push(Slot { spec, mapping: spec.map(&file)?, file });
        self.publish();
        Ok(())
    }

    pub fn remove(&mut self, spec: RegionSpec) {
        self.slots.retain(|slot| (slot.spec.guest_address, slot.spec.len) != (spec.guest_address, spec.len));
        self.publish();
    }

    /// Maps again each lost region whose file is whole again.
    pub fn heal(&mut self) {
        for slot in self.slots.iter_mut().filter(|slot| slot.mapping.is_lost()) {
            if let Ok(mapping) = slot.spec.map(&slot.file) {
                slot.mapping = mapping;
            }
        }
        self.publish();
    }

    fn publish(&mut self) {
        let region = |slot: &Slot| Region { address: slot.spec.guest_address, mapping: slot.mapping.clone() };
        self.current = Arc::new(GuestMemory::new(self.slots.iter().map(region).collect()));
    }

    /// Translates an address of the front end's process, in which it names rings.
    pub fn guest_address(&self, front_end_address: u64) -> Option<u64> {
        self.slots.iter().find_map(|Slot { spec, .. }| {
            let offset = front_end_address.checked_sub(spec.front_end_address).filter(|&offset| offset < spec.len)?;
            Some(spec.guest_address + offset)
        })
    }

    pub fn backings(&self) -> impl Iterator<Item = Backing<'_>> {
        self.slots.iter().map(|it| Backing { mapping: &it.mapping, file: it.file.as_fd(), offset: it.spec.file_offset })
    }

    pub fn files(&self) -> impl Iterator<Item = (RegionSpec, &OwnedFd)> {
        self.slots.iter().map(|slot| (slot.spec, &slot.file))
    }

    pub fn is_all_in_ram(&self) -> bool {
        self.slots.iter().all(|slot| slot.mapping.is_in_ram())
    }
}
