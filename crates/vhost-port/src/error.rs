//! What a front end can do wrong.

use std::io;

use crate::{MAX_BYTES, MAX_REGIONS};
use vuswitch_port_runtime::MAX_QUEUE_PAIRS;

/// Each of these ends the connection.
#[derive(Debug, thiserror::Error)]
pub(crate) enum MessageError {
    #[error("the socket failed: {0}")]
    Socket(#[from] io::Error),
    #[error("the connection ended in the middle of a message")]
    Truncated,
    #[error("a message has flags {0:#x}, so this is not a vhost-user front end of version 1")]
    BadFlags(u32),
    #[error("a message claims a size of {0} bytes, which is too long")]
    TooLong(u32),
    #[error("a message came with more descriptors than it or the switch can take; check `ulimit -n`")]
    TooManyDescriptors,
    #[error("the front end does not read its replies")]
    RepliesUnread,
    #[error("the request is unknown or was not offered")]
    Unsupported,
    #[error("its body has the wrong size: {0} bytes")]
    BadSize(usize),
    #[error("it needs {needed} file descriptors, but came with {got}")]
    DescriptorCount { needed: usize, got: usize },
    #[error("its descriptor is not an eventfd")]
    NotAnEventfd,
    #[error("its descriptor is not an eventfd, a pipe or a socket")]
    BadCall,
    #[error("interrupts cannot be passed to its pipe or socket: {0}; check `ulimit -n` and `ulimit -u`")]
    NoRelay(io::Error),
    #[error("rings without a kick eventfd are not supported")]
    NoKick,
    #[error("queue {0} is out of range: a port has at most {MAX_QUEUE_PAIRS} queue pairs; lower the VMM's queues=")]
    QueueOutOfRange(u32),
    #[error("{0} is not a valid value")]
    BadValue(u64),
    #[error("features {0:#x} were not offered; check this port's disable= against the switch that the guest came from")]
    NotOffered(u64),
    #[error("the guest's memory is not shared; give the VMM a memory backend with share=on")]
    NoMemory,
    #[error("a guest may have at most {MAX_REGIONS} memory regions, with {} TiB in all", MAX_BYTES >> 40)]
    TooMuchMemory,
    #[error("the memory region at {0:#x} wraps around, or overlaps another")]
    BadRegion(u64),
    #[error("the memory cannot be mapped: {0}")]
    Unmappable(io::Error),
    #[error(transparent)]
    Shortage(#[from] vuswitch_port_runtime::Shortage),
    #[error(transparent)]
    Ring(#[from] vuswitch_virtqueue::RingError),
    #[error(transparent)]
    Mtu(#[from] vuswitch_core::MtuTooLarge),
}
