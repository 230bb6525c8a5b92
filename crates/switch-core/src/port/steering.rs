//! Which of a port's receive queues a frame belongs to.

use crate::hash::{ODD, mix};
use crate::packet::ethernet;
use crate::packet::ip::IpPacket;
use crate::packet::transport::{PORTS_LEN, TCP, UDP};
use crate::{FrameGroup, FrameSet};

/// How many of a port's receive queues can get frames.
const MAX_QUEUES: usize = 64;
const BUCKETS: usize = 256;

/// Maps flows to queues by rendezvous hashing: when the set of queues changes, only the flows of a
/// queue that left, or those that a new queue takes over, move.
pub(super) struct Steering([u8; BUCKETS]);

impl Steering {
    /// `queues` has the number of each queue that is in use. The result names them by index, and names
    /// the first if none is.
    pub fn new(queues: impl Iterator<Item = Option<u16>> + Clone) -> Self {
        Self(std::array::from_fn(|bucket| {
            let weight = |queue: u16| mix(mix(((bucket as u64) << 16 | u64::from(queue)) ^ ODD, ODD), ODD);
            let candidates =
                queues.clone().take(MAX_QUEUES).zip(0..).filter_map(|(queue, index)| Some((queue?, index)));
            candidates.max_by_key(|&(queue, _)| weight(queue)).map_or(0, |(_, index)| index)
        }))
    }

    /// Each queue index that has frames, with its frames.
    pub fn split<'a>(&self, frames: FrameGroup<'a>) -> impl Iterator<Item = (usize, FrameGroup<'a>)> + use<'a> {
        let mut sets = [FrameSet::EMPTY; MAX_QUEUES];
        let mut used = 0u64;
        for (bit, frame) in frames.with_bits() {
            let index = usize::from(self.0[flow_hash(frame.head()) as usize % BUCKETS]);
            sets[index] |= bit;
            used |= 1 << index;
        }
        std::iter::from_fn(move || {
            let index = used.trailing_zeros() as usize;
            used &= used.wrapping_sub(1);
            Some((index, frames.only(*sets.get(index)?)))
        })
    }
}

/// Hashes the IP addresses and the TCP or UDP ports where there are any, and else the MAC addresses.
#[inline]
pub fn flow_hash(head: &[u8]) -> u64 {
    let (addresses, ports) = ip_flow(head).unwrap_or((&head[..head.len().min(ethernet::TYPE_AT)], &[]));
    let words = addresses.as_chunks().0.iter().chain(ports.as_chunks().0);
    mix(words.fold(ODD, |hash, word| mix(hash ^ u64::from(u32::from_le_bytes(*word)), ODD)), ODD)
}

#[inline]
fn ip_flow(head: &[u8]) -> Option<(&[u8], &[u8])> {
    let packet = IpPacket::of_frame(head)?;
    // Only a datagram's first fragment has ports, so no fragment's ports count.
    let transport = packet.next_header().filter(|&(protocol, _)| matches!(protocol, TCP | UDP));
    let ports = transport.and_then(|(_, offset)| head.get(packet.start + offset..)?.get(..PORTS_LEN));
    Some((packet.addresses(), ports.unwrap_or_default()))
}
