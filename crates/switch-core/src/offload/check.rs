//! Holds a frame's length and offloads against what its ports allow.

use super::headers::SegmentHeaders;
use super::{Offload, Offloads};
use crate::packet::ethernet::{self, VlanTag};
use crate::packet::transport::{DESTINATION_PORT_AT, DHCP_PORTS, UDP_CHECKSUM_AT};
use crate::{Batch, DropReason, Frame, MAX_FRAME, ScatterWriter, SharedBytesMut};

/// Checks a frame of a batch whose snapshot is taken, and leaves it only the meaningful fields of its offload.
#[inline(never)]
pub fn validate_frame<'b>(
    batch: &'b mut Batch<'_>,
    index: usize,
    allowed: Offloads,
    mtu: usize,
) -> Result<Frame<'b>, DropReason> {
    let frame = batch.frame(index);
    if frame.len() < ethernet::HEADER {
        return Err(DropReason::Runt);
    }
    if frame.len() > MAX_FRAME {
        return Err(DropReason::Oversize);
    }
    if frame.offload().is_requested() {
        let checked = Offload::checked(frame).filter(|offload| allowed.contains(offload.needs()));
        batch.set_offload(index, checked.ok_or(DropReason::BadOffload)?);
    }
    Some(batch.frame(index)).filter(|&frame| payload_on_wire(frame) <= mtu).ok_or(DropReason::Oversize)
}

/// Whether a frame of a legal length is untagged and asks for a checksum within it, as nearly all of Linux's do.
/// Such a frame would pass [`validate_frame`] unchanged, from a sender that may ask for checksums.
#[inline(always)]
pub(crate) fn has_plain_checksum(frame: Frame<'_>) -> bool {
    let asked = frame.offload();
    let start = asked.checksum_start();
    let is_inside = start >= ethernet::HEADER && start + usize::from(asked.checksum_offset) + 2 <= frame.len();
    asked.is_bare_checksum() && is_inside && frame.start().tag() == VlanTag::None
}

impl Offload {
    /// Holds a requested offload against its frame, and returns it with only its meaningful fields.
    /// `None`: the header lies.
    pub fn checked(frame: Frame<'_>) -> Option<Self> {
        let asked = frame.offload();
        let (_, network_start) = ethernet::payload(frame.head())?;
        let start = asked.checksum_start();
        // A checksum written into the Ethernet header would change addresses after they were checked.
        if start < network_start || start + usize::from(asked.checksum_offset) + 2 > frame.len() {
            return None;
        }
        asked.normalised(if asked.is_segmented() { SegmentHeaders::of(frame)?.len() } else { 0 })
    }
}

/// Whether a receiver that accepts these offloads may get a checked frame as it is.
#[inline]
pub fn may_pass_unfinished(frame: Frame<'_>, accepts: Offloads) -> bool {
    let offload = frame.offload();
    // DHCP clients read from packet sockets, and many check the sum there without asking whether it is finished.
    let is_udp = offload.checksum_offset == UDP_CHECKSUM_AT && !offload.is_segmented();
    accepts.contains(offload.needs()) && !(is_udp && DHCP_PORTS.contains(&destination_port(frame)))
}

/// Of the transport header at which a checked frame's checksum starts.
#[inline]
fn destination_port(frame: Frame<'_>) -> u16 {
    let at = frame.offload().checksum_start() + DESTINATION_PORT_AT;
    ethernet::field(frame.head(), at).unwrap_or_else(|| field_beyond_head(frame, at))
}

#[cold]
fn field_beyond_head(frame: Frame<'_>, mut at: usize) -> u16 {
    let mut field = [0; 2];
    let buffers = [SharedBytesMut::from(&mut field[..])];
    let mut copy = ScatterWriter::new(&buffers);
    for piece in frame.pieces() {
        let (before, rest) = piece.split_at(at);
        at -= before.len();
        copy.write(rest);
    }
    u16::from_be_bytes(field)
}

/// What an MTU limits: the longest Ethernet payload that a checked frame puts on a wire.
pub(crate) fn payload_on_wire(frame: Frame<'_>) -> usize {
    let offload = frame.offload();
    let segment = offload.header_len() + offload.segment_size();
    let len = if offload.is_segmented() { segment.min(frame.len()) } else { frame.len() };
    len.saturating_sub(ethernet::payload(frame.head()).map_or(ethernet::HEADER, |(_, start)| start))
}
