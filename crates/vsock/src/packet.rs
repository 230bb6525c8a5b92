//! The header of a vsock packet (5.10.6).

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const LONGEST_PAYLOAD: usize = 64 << 10;

pub mod op {
    pub const REQUEST: u16 = 1;
    pub const RESPONSE: u16 = 2;
    pub const RESET: u16 = 3;
    pub const SHUTDOWN: u16 = 4;
    pub const DATA: u16 = 5;
    pub const CREDIT_UPDATE: u16 = 6;
    pub const CREDIT_REQUEST: u16 = 7;
}

pub const STREAM: u16 = 1;
pub const SEQPACKET: u16 = 2;

/// The flags of a shutdown.
pub const NO_MORE_RECEIVING: u32 = 1;
pub const NO_MORE_SENDING: u32 = 2;
pub const NO_MORE_OF_EITHER: u32 = NO_MORE_RECEIVING | NO_MORE_SENDING;

/// The flags of a seqpacket's data.
pub const END_OF_MESSAGE: u32 = 1;
pub const END_OF_RECORD: u32 = 2;

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct PacketHeader {
    pub source_cid: u64,
    pub destination_cid: u64,
    pub source_port: u32,
    pub destination_port: u32,
    pub len: u32,
    pub socket_type: u16,
    pub op: u16,
    pub flags: u32,
    /// `buf_alloc` and `fwd_cnt`.
    pub window: u32,
    pub forwarded: u32,
}

impl PacketHeader {
    /// The reset that answers it.
    pub fn refusal(self) -> Self {
        Self {
            source_cid: self.destination_cid,
            destination_cid: self.source_cid,
            source_port: self.destination_port,
            destination_port: self.source_port,
            socket_type: self.socket_type,
            op: op::RESET,
            ..Self::default()
        }
    }
}
