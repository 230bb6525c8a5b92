//! The bitmap in which a device marks the pages that it writes.

use std::collections::BTreeSet;
use std::io;

use crate::{DriverRegion, PAGE};

/// A dirty log.
#[derive(Clone, Debug)]
pub struct DirtyBitmap {
    pub(crate) region: DriverRegion,
    pub(crate) len: usize,
}

impl DirtyBitmap {
    /// A clean log for the guest addresses below `end`.
    pub fn new(end: u64) -> io::Result<Self> {
        let len = (end as usize).div_ceil(PAGE * 64) * 8;
        Ok(Self { region: DriverRegion::new(0, len)?, len })
    }

    /// The memory that holds it.
    pub fn region(&self) -> &DriverRegion {
        &self.region
    }

    /// The numbers of the marked pages.
    pub fn pages(&self) -> BTreeSet<u64> {
        let bytes = (0..).zip(self.region.span().to_vec()).filter(|&(_, byte)| byte != 0);
        bytes
            .flat_map(|(at, byte)| (0..8).filter(move |bit| byte >> bit & 1 != 0).map(move |bit| at * 8 + bit))
            .collect()
    }

    /// Clears every mark. One that the device makes meanwhile may be lost.
    pub fn clear(&self) {
        self.region.span().fill(0);
    }
}
