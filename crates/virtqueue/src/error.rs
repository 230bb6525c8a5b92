//! What a guest can do wrong with its rings.

/// Each of these stops the guest's port until the guest resets its NIC or reconnects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RingError {
    #[error("a ring of {0} descriptors is not valid; use a power of two up to 32768")]
    BadSize(u32),
    #[error("the ring at address {0:#x} is outside the guest's memory, or misaligned")]
    BadRingAddress(u64),
    #[error("rings overlap at address {0:#x}")]
    RingsOverlap(u64),
    #[error(
        "the position of a packed ring cannot be known after the switch was restarted; reset the guest's NIC \
         (reload its driver), or use split rings"
    )]
    UnknownPosition,
    #[error("the available index ran ahead to {index}, with the ring at {position}")]
    IndexRanAhead { index: u16, position: u16 },
    #[error("descriptor index {0} is out of range")]
    IndexOutOfRange(u16),
    #[error("a descriptor chain is too long, or is a loop")]
    EndlessChain,
    #[error("a descriptor's {len} bytes at address {address:#x} are outside the guest's memory")]
    OutsideMemory { address: u64, len: u32 },
    #[error("a transmit descriptor is marked device-writable")]
    WritableTransmitBuffer,
    #[error("a receive descriptor is marked read-only")]
    ReadOnlyReceiveBuffer,
    #[error("an indirect descriptor is nested or chained, or was not negotiated")]
    MisplacedIndirect,
    #[error("an indirect descriptor table of {0} bytes is not valid")]
    BadIndirectTable(u32),
    #[error("the guest's memory file shrank, or ran out of pages, while it was mapped (SIGBUS), or it was sealed")]
    MemoryLost,
    #[error("the dirty log is too short for the guest's memory, so this migration would lose pages; cancel it")]
    LogTooShort,
}

impl RingError {
    #[cold]
    pub fn in_queue(self, number: u16) -> vuswitch_core::Fault {
        format!("queue {number}: {self}").into()
    }
}
