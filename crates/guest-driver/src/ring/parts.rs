//! What both layouts are made of.

use crate::DriverBytes;

/// One buffer of a chain. Nothing checks it, so it may lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DriverDescriptor {
    pub address: u64,
    pub len: u32,
    pub flags: u16,
}

impl DriverDescriptor {
    pub const NEXT: u16 = 1;
    pub const WRITE: u16 = 2;
    pub const INDIRECT: u16 = 4;
    /// The bytes that one takes in a table.
    pub const SIZE: usize = 16;

    /// The descriptor for all of `span`.
    pub fn of(span: &DriverBytes, flags: u16) -> Self {
        Self { address: span.guest_address(), len: span.size() as u32, flags }
    }

    /// Writes it, exactly as it is, to a slot of a split table.
    #[inline]
    pub fn write_split(self, table: &DriverBytes, slot: usize, next: u16) {
        self.write(table, slot, [self.flags, next]);
    }

    /// Writes it, exactly as it is, to a slot of a packed table.
    #[inline]
    pub fn write_packed(self, table: &DriverBytes, slot: usize, id: u16) {
        self.write(table, slot, [id, self.flags]);
    }

    #[inline]
    pub(super) fn write(self, table: &DriverBytes, slot: usize, tail: [u16; 2]) {
        let rest = u64::from(self.len) | u64::from(tail[0]) << 32 | u64::from(tail[1]) << 48;
        for (offset, word) in [(slot * Self::SIZE, self.address), (slot * Self::SIZE + 8, rest)] {
            // Storing what is there already would take the cache line from the device.
            if table.load64(offset) != word {
                table.store64(offset, word);
            }
        }
    }

    #[inline]
    pub(super) fn linked(self, more: bool) -> Self {
        Self { flags: self.flags | if more { Self::NEXT } else { 0 }, ..self }
    }
}

/// The three parts of a ring, each on pages of its own.
#[derive(Debug)]
pub(super) struct DriverRingAreas {
    pub descriptors: DriverBytes,
    pub driver: DriverBytes,
    pub device: DriverBytes,
    pub size: u16,
    pub event_idx: bool,
}

/// A used entry as the device wrote it.
#[derive(Clone, Copy)]
pub(super) struct DriverUsedElement {
    pub id: u32,
    pub len: u32,
}

/// Whether `event` is among the `added` positions before `now`.
#[inline]
pub(super) fn passed(event: u16, now: u16, added: u16) -> bool {
    now.wrapping_sub(event).wrapping_sub(1) < added
}
