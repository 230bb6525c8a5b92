//! The numbers of ports and workers.

use std::sync::Arc;

pub const MAX_PORTS: usize = 4096;

/// A port, and the number of one of its queues.
pub(crate) type QueueKey = (PortId, u16);

/// Workers are numbered from 0.
pub type WorkerId = u16;

/// A port's number within its switch. Numbers of removed ports are used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PortId(pub u16);

impl PortId {
    #[inline(always)]
    pub fn index(self) -> usize {
        usize::from(self.0)
    }
}

/// Where a guest's lowest memory lies, such as a file's device and inode, and the offset in it.
pub type GuestId = [u64; 3];

const CHUNK: usize = 64;

/// A value for each port. A copy shares its chunks with the original, so changing one port of many is cheap.
pub(crate) struct PortMap<T>(Vec<Arc<[Option<Arc<T>>; CHUNK]>>);

impl<T> PortMap<T> {
    #[inline(always)]
    pub fn get(&self, port: PortId) -> Option<&Arc<T>> {
        self.0.get(port.index() / CHUNK)?[port.index() % CHUNK].as_ref()
    }

    pub fn set(&mut self, port: PortId, value: Option<Arc<T>>) {
        let chunk = port.index() / CHUNK;
        self.0.resize_with(self.0.len().max(chunk + 1), || Arc::new([const { None }; CHUNK]));
        Arc::make_mut(&mut self.0[chunk])[port.index() % CHUNK] = value;
    }

    pub fn values(&self) -> impl Iterator<Item = &Arc<T>> {
        self.0.iter().flat_map(|chunk| chunk.iter().flatten())
    }
}

impl<T> Default for PortMap<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Clone for PortMap<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
