//! The memory table of one connection, and its dirty log.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};

use rustix::fs::{FileType, fstat};
use vhost::vhost_user::message::VhostUserMemoryRegion;
use vuswitch_core::GuestId;
use vuswitch_virtqueue::{Backing, DirtyLog, GuestMemory, GuestRegion, Mapping};

use crate::error::MessageError;
use crate::{MAX_BYTES, MAX_REGIONS};
use vuswitch_port_runtime::{CountedMapping, Quota, Shortage};

/// A region as the front end describes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RegionSpec {
    pub guest_address: u64,
    pub len: u64,
    pub front_end_address: u64,
    pub file_offset: u64,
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
}

/// Whose mappings these are, which decides how far they may go into the switch's reserve.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ReserveClass {
    Newcomer,
    HasRun,
    /// The last binary had them mapped.
    Inherited,
}

#[derive(Clone)]
struct MappedRegion {
    spec: RegionSpec,
    /// Kept, to map the region again after its file has let us down.
    file: Arc<OwnedFd>,
    /// The device and the inode. A character device has none, as all who open it share its inode.
    identity: Option<[u64; 2]>,
    mapping: Arc<Mapping>,
    _entry: Arc<CountedMapping>,
}

/// A dirty log, and where it came from.
pub(crate) struct LogFile {
    pub file: OwnedFd,
    pub offset: u64,
    pub size: u64,
    pub log: Arc<DirtyLog>,
    _entry: CountedMapping,
}

pub(crate) struct MemoryTable {
    slots: Vec<MappedRegion>,
    /// What queues run on.
    pub current: Arc<GuestMemory>,
    pub reserve_class: ReserveClass,
    address_space: Quota,
    mappings: Quota,
}

impl Default for MemoryTable {
    fn default() -> Self {
        Self {
            slots: Vec::new(),
            current: Arc::default(),
            reserve_class: ReserveClass::Newcomer,
            address_space: Quota::new(Shortage::AddressSpace),
            mappings: Quota::new(Shortage::Mappings),
        }
    }
}

impl MemoryTable {
    /// Replaces all regions.
    pub fn set(&mut self, regions: impl Iterator<Item = (RegionSpec, OwnedFd)>) -> Result<(), MessageError> {
        let old = std::mem::take(&mut self.slots);
        for (spec, file) in regions {
            self.insert(spec, file, &old)?;
        }
        self.publish();
        if self.slots.is_empty() { Err(MessageError::NoMemory) } else { Ok(()) }
    }

    pub fn add(&mut self, spec: RegionSpec, file: OwnedFd) -> Result<(), MessageError> {
        self.insert(spec, file, &[])?;
        self.publish();
        Ok(())
    }

    /// QEMU repeats regions for each queue pair and after each reset. Those keep their mapping, and need no room.
    fn insert(&mut self, spec: RegionSpec, file: OwnedFd, old: &[MappedRegion]) -> Result<(), MessageError> {
        let status = fstat(&file).map_err(|error| MessageError::Unmappable(error.into()))?;
        let is_regular = FileType::from_raw_mode(status.st_mode) == FileType::RegularFile;
        let identity = is_regular.then_some([status.st_dev, status.st_ino]);
        let is_whole = is_regular && status.st_size as u64 >= spec.file_offset.saturating_add(spec.len);
        let is_same = |slot: &&MappedRegion| slot.spec == spec && slot.identity == identity && !slot.mapping.is_lost();
        let same = self.slots.iter().chain(old).find(is_same).filter(|_| is_whole).cloned();

        self.slots.retain(|slot| slot.spec != spec);
        let wraps = spec.guest_address.max(spec.front_end_address).checked_add(spec.len).is_none();
        if wraps || self.slots.iter().any(|slot| slot.spec.overlaps(&spec)) {
            return Err(MessageError::BadRegion(spec.guest_address));
        }
        if self.slots.len() == MAX_REGIONS || spec.len > MAX_BYTES - self.bytes() {
            return Err(MessageError::TooMuchMemory);
        }
        let slot = match same {
            Some(slot) => slot,
            None => self.map(spec, Arc::new(file), identity)?,
        };
        self.slots.push(slot);
        Ok(())
    }

    fn map(
        &mut self,
        spec: RegionSpec,
        file: Arc<OwnedFd>,
        identity: Option<[u64; 2]>,
    ) -> Result<MappedRegion, MessageError> {
        let mut entry = self.make_room(spec.len)?;
        let mapping = Mapping::of_guest(&file, spec.file_offset, spec.len).map_err(MessageError::Unmappable)?;
        entry.settle();
        Ok(MappedRegion { spec, file, identity, mapping: Arc::new(mapping), _entry: Arc::new(entry) })
    }

    pub fn map_log(&mut self, file: OwnedFd, offset: u64, size: u64) -> Result<LogFile, MessageError> {
        if size > MAX_BYTES >> 10 {
            return Err(MessageError::BadValue(size));
        }
        let mut entry = self.make_room(size)?;
        let bitmap = Mapping::new(file.as_fd(), offset, size).map_err(MessageError::Unmappable)?;
        entry.settle();
        Ok(LogFile { file, offset, size, log: Arc::new(DirtyLog::new(bitmap)), _entry: entry })
    }

    /// For one more mapping.
    fn make_room(&mut self, len: u64) -> Result<CountedMapping, Shortage> {
        // One at a time, or a request that is about to be refused would count against another.
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = vuswitch_port_runtime::lock(&TURN);
        let entry = CountedMapping::new(len);
        let bytes = self.bytes() + len;
        let mappings = self.slots.len() as u64 + 1;
        if self.reserve_class == ReserveClass::Inherited {
            self.address_space.grant(bytes);
            self.mappings.grant(mappings);
        } else {
            self.address_space.admit(bytes, self.reserve_class == ReserveClass::HasRun)?;
            self.mappings.admit(mappings, self.reserve_class == ReserveClass::HasRun)?;
        }
        Ok(entry)
    }

    fn bytes(&self) -> u64 {
        self.slots.iter().map(|slot| slot.spec.len).sum()
    }

    pub fn remove(&mut self, spec: RegionSpec) {
        self.slots.retain(|slot| (slot.spec.guest_address, slot.spec.len) != (spec.guest_address, spec.len));
        self.publish();
    }

    /// Maps again each lost region whose file is whole again. No queue may be running.
    pub fn heal(&mut self) {
        let (lost, whole): (Vec<_>, _) = self.slots.drain(..).partition(|slot| slot.mapping.is_lost());
        self.slots = whole;
        for slot in lost {
            let healed = self.map(slot.spec, slot.file.clone(), slot.identity);
            self.slots.push(healed.unwrap_or(slot));
        }
        self.publish();
    }

    fn publish(&mut self) {
        let region =
            |slot: &MappedRegion| GuestRegion { address: slot.spec.guest_address, mapping: slot.mapping.clone() };
        self.current = Arc::new(GuestMemory::new(self.slots.iter().map(region).collect()));
    }

    /// Translates an address of the front end's process, in which it names rings.
    pub fn guest_address(&self, front_end_address: u64) -> Option<u64> {
        self.slots.iter().find_map(|MappedRegion { spec, .. }| {
            let offset = front_end_address.checked_sub(spec.front_end_address).filter(|&offset| offset < spec.len)?;
            Some(spec.guest_address + offset)
        })
    }

    /// Only a VMM that can write to a guest's memory can present its file.
    pub fn guest_id(&self) -> Option<GuestId> {
        let lowest = self.slots.iter().min_by_key(|slot| slot.spec.guest_address)?;
        lowest.identity.map(|[device, inode]| [device, inode, lowest.spec.file_offset])
    }

    pub fn backings(&self) -> impl Iterator<Item = Backing<'_>> {
        self.slots.iter().map(|it| Backing { mapping: &it.mapping, file: it.file.as_fd(), offset: it.spec.file_offset })
    }

    pub fn files(&self) -> impl ExactSizeIterator<Item = (RegionSpec, &OwnedFd)> {
        self.slots.iter().map(|slot| (slot.spec, &*slot.file))
    }

    pub fn is_all_in_ram(&self) -> bool {
        self.slots.iter().all(|slot| slot.mapping.is_in_ram())
    }
}
