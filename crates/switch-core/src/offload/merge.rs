//! Offloads for frames that have come from a socket, and for a path that is narrower than a frame.

use super::Offload;
use super::checksum::Checksum;
use super::headers::SegmentHeaders;
use crate::Frame;
use crate::packet::ethernet::{field, set_field};
use crate::packet::ip::{self, IpPacket};
use crate::packet::transport::*;

const PSH: u8 = 0x08;
const ACK: u8 = 0x10;
/// No segment is cut smaller than this.
const SHORTEST_CUT: usize = 256;
/// TCP beyond the first, whose segment size is not known, is given one that fits the second.
const USUAL_MTU: usize = 1500;
const LEAST_MTU: usize = 1280;

/// Where the headers of a TCP or UDP frame lie, whose IP header has no options.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct PlainHeaders {
    network: usize,
    transport: usize,
    payload: usize,
    is_v4: bool,
    is_tcp: bool,
}

impl PlainHeaders {
    /// `start` need only hold the headers.
    pub fn of(start: &[u8]) -> Option<Self> {
        let packet = IpPacket::of_frame(start)?;
        let plain_len = if packet.is_v4 { ip::V4_HEADER } else { ip::V6_HEADER };
        let (protocol, _) = packet.next_header().filter(|&(_, len)| len == plain_len)?;
        let transport = packet.start + plain_len;
        let len = match protocol {
            TCP => tcp_header_len(start.get(transport..)?)?,
            UDP => UDP_HEADER,
            _ => return None,
        };
        let headers = Self {
            network: packet.start,
            transport,
            payload: transport + len,
            is_v4: packet.is_v4,
            is_tcp: protocol == TCP,
        };
        (headers.payload <= start.len()).then_some(headers)
    }

    /// Where the IP header has its length, and where that counts from.
    fn length_field(self) -> (usize, usize) {
        if self.is_v4 {
            (self.network + ip::V4_LENGTH_AT, self.network)
        } else {
            (self.network + ip::V6_LENGTH_AT, self.transport)
        }
    }

    /// How long the frame is, as its IP header says.
    pub fn stated_len(self, start: &[u8]) -> usize {
        let (at, from) = self.length_field();
        from + usize::from(field(start, at).unwrap_or(0))
    }

    fn checksum_at(self) -> usize {
        self.transport + usize::from(if self.is_tcp { TCP_CHECKSUM_AT } else { UDP_CHECKSUM_AT })
    }

    fn pseudo_header(self, frame: &[u8]) -> Checksum {
        let mut sum = Checksum::default();
        sum.add_bytes(&frame[self.network..][if self.is_v4 { ip::V4_ADDRESSES } else { ip::V6_ADDRESSES }]);
        sum.add_bytes(&[0, if self.is_tcp { TCP } else { UDP }]);
        sum.add_bytes(&((frame.len() - self.transport) as u16).to_be_bytes());
        sum
    }

    /// What the checksum field holds while the rest is left to a device.
    fn unfinished_sum(self, frame: &[u8]) -> [u8; 2] {
        self.pseudo_header(frame).finish().map(|byte| !byte)
    }

    fn has_right_sum(self, frame: &[u8]) -> bool {
        let mut sum = self.pseudo_header(frame);
        sum.add_bytes(&frame[self.transport..]);
        sum.finish() == [0; 2]
    }

    fn offload(self, segment_size: Option<usize>) -> Offload {
        let size = segment_size.and_then(|size| u16::try_from(size).ok());
        match self.is_tcp {
            true => Offload::of_tcp(self.is_v4, self.transport, self.payload - self.transport, size),
            false => Offload::of_udp(self.transport, size),
        }
    }

    /// Whether `next` has the same headers as `first`, but for what segmentation changes, and comes `offset` later.
    fn continues(self, first: &[u8], next: &[u8], offset: usize) -> bool {
        let Self { network, transport, payload, .. } = self;
        let is_same = |from: usize, to: usize| first[from..to] == next[from..to];
        let number = |frame: &[u8]| u32::from_be_bytes(frame[transport + TCP_SEQUENCE_AT..].as_chunks().0[0]);
        let has_same_ip = match self.is_v4 {
            true => {
                is_same(0, network + ip::V4_LENGTH_AT)
                    && is_same(network + ip::V4_FRAGMENT_AT, network + ip::V4_CHECKSUM_AT)
            }
            false => is_same(0, network + ip::V6_LENGTH_AT) && is_same(network + ip::V6_NEXT_HEADER_AT, transport),
        };
        has_same_ip
            && is_same(network + ip::V4_ADDRESSES.start, transport + TCP_SEQUENCE_AT)
            && is_same(transport + TCP_SEQUENCE_AT + 4, transport + TCP_FLAGS_AT)
            && is_same(transport + TCP_FLAGS_AT + 1, self.checksum_at())
            && is_same(self.checksum_at() + 2, payload)
            && next[transport + TCP_FLAGS_AT] & !PSH == ACK
            && number(next) == number(first).wrapping_add(offset as u32)
    }

    /// Whether a frame of these headers has data, is whole, and can be trusted without a further check.
    fn is_sound_segment(self, frame: &[u8]) -> bool {
        let has_right_header = || {
            let mut sum = Checksum::default();
            sum.add_bytes(&frame[self.network..self.transport]);
            sum.finish() == [0; 2]
        };
        let has_data = frame.len() > self.payload && self.stated_len(frame) == frame.len();
        has_data && (!self.is_v4 || has_right_header()) && self.has_right_sum(frame)
    }
}

/// What a frame from a socket still needs. A sender on the same host leaves its checksum unfinished, and its large
/// frames whole. The socket may then tell the `segment_size` that those were to be cut to.
pub fn unfinished_offload(frame: &[u8], segment_size: Option<usize>) -> Offload {
    let headers = PlainHeaders::of(frame).filter(|headers| headers.stated_len(frame) == frame.len());
    match headers.filter(|headers| frame[headers.checksum_at()..][..2] == headers.unfinished_sum(frame)) {
        Some(headers) => {
            let is_large_tcp = headers.is_tcp && frame.len() - headers.network > USUAL_MTU;
            let size = segment_size.or(is_large_tcp.then_some(LEAST_MTU - (headers.payload - headers.network)));
            headers.offload(size.filter(|&size| frame.len() - headers.payload > size))
        }
        None => Offload::NONE,
    }
}

/// Writes the first of `frames` to `out`, with as many of the next as are segments of the same large frame.
/// Returns how many it has taken, the length of the result, and what that needs.
pub fn merge_segments<'a>(
    mut frames: impl Iterator<Item = &'a [u8]>,
    out: &mut [u8],
) -> Option<(usize, usize, Offload)> {
    let first = frames.next()?;
    out.get_mut(..first.len())?.copy_from_slice(first);
    let mut count = 1;
    let mut len = first.len();
    let headers = PlainHeaders::of(first).filter(|it| it.is_tcp && first[it.transport + TCP_FLAGS_AT] == ACK);
    let Some(headers) = headers else { return Some((1, len, unfinished_offload(first, None))) };
    let (length_at, counted_from) = headers.length_field();
    let longest = out.len().min(counted_from + usize::from(u16::MAX));
    for next in frames {
        let fits =
            (headers.payload..=first.len()).contains(&next.len()) && len + next.len() - headers.payload <= longest;
        let follows = fits && headers.continues(first, next, len - headers.payload) && headers.is_sound_segment(next);
        if !follows || count == 1 && !headers.is_sound_segment(first) {
            break;
        }
        let data = &next[headers.payload..];
        out[len..][..data.len()].copy_from_slice(data);
        len += data.len();
        count += 1;
        let flags = next[headers.transport + TCP_FLAGS_AT];
        out[headers.transport + TCP_FLAGS_AT] = flags;
        if flags != ACK || next.len() < first.len() {
            break;
        }
    }
    if count == 1 {
        return Some((1, len, unfinished_offload(first, None)));
    }
    let frame = &mut out[..len];
    set_field(frame, length_at, (len - counted_from) as u16);
    if headers.is_v4 {
        let header = &mut frame[headers.network..headers.transport];
        set_field(header, ip::V4_CHECKSUM_AT, 0);
        let mut sum = Checksum::default();
        sum.add_bytes(header);
        header[ip::V4_CHECKSUM_AT..][..2].copy_from_slice(&sum.finish());
    }
    let sum = headers.unfinished_sum(frame);
    frame[headers.checksum_at()..][..2].copy_from_slice(&sum);
    Some((count, len, headers.offload(Some(first.len() - headers.payload))))
}

/// The offload under which a checked frame becomes frames of at most `longest` bytes. `None`: it cannot, since only
/// TCP may be cut smaller than its sender has asked.
pub fn offload_within(frame: Frame<'_>, longest: usize) -> Option<Offload> {
    let asked = *frame.offload();
    let len =
        if asked.is_segmented() { frame.len().min(asked.header_len() + asked.segment_size()) } else { frame.len() };
    if len <= longest {
        return Some(asked);
    }
    if asked.is_segmented() {
        let size = longest.checked_sub(asked.header_len()).filter(|&size| size >= SHORTEST_CUT);
        return size
            .filter(|_| SegmentHeaders::of(frame).is_some_and(|it| it.is_tcp()))
            .map(|size| asked.with_segment_size(size as u16));
    }
    let head = frame.long_head();
    let headers = PlainHeaders::of(head).filter(|it| it.is_tcp && it.stated_len(head) == frame.len())?;
    Some(headers.offload(Some(longest.checked_sub(headers.payload).filter(|&size| size >= SHORTEST_CUT)?)))
}

#[cfg(test)]
mod tests {
    use etherparse::PacketBuilder;

    use super::*;
    use crate::offload::{Converter, Offloads, validate_frame};
    use crate::{BatchStore, Budget};

    fn segment(is_v4: bool, number: u32, data: &[u8]) -> Vec<u8> {
        let start = PacketBuilder::ethernet2([2; 6], [4; 6]);
        let packet = if is_v4 { start.ipv4([1; 4], [3; 4], 64) } else { start.ipv6([1; 16], [3; 16], 64) };
        let mut frame = Vec::new();
        packet.tcp(1, 2, number, 1000).ack(7).write(&mut frame, data).unwrap();
        frame
    }

    /// The frames that a receiver without offloads gets, on a path that takes `longest` bytes.
    fn on_the_wire(frame: &[u8], offload: Offload, longest: usize) -> Option<Vec<Vec<u8>>> {
        let mut store = BatchStore::default();
        let batch = store.open(Budget::FULL);
        batch.push_pieces(offload, [frame.into()]);
        batch.snapshot();
        let offload = offload_within(validate_frame(batch, 0, Offloads::all(), 9000).unwrap(), longest)?;
        let batch = store.open(Budget::FULL);
        batch.push_pieces(offload, [frame.into()]);
        let mut frames = Vec::new();
        Converter::default()
            .convert(batch.snapshot(), Offloads::empty(), |group| frames.extend(group.into_iter().map(Frame::to_vec)));
        Some(frames)
    }

    fn merged(frames: &[Vec<u8>]) -> (usize, Vec<u8>, Offload) {
        let mut out = vec![0; 70_000];
        let (count, len, offload) = merge_segments(frames.iter().map(Vec::as_slice), &mut out).unwrap();
        out.truncate(len);
        (count, out, offload)
    }

    #[test]
    fn a_frame_that_is_cut_for_a_narrow_path_and_merged_again_is_the_same() {
        let data: Vec<u8> = (0..=250).cycle().take(8001).collect();
        for is_v4 in [true, false] {
            let whole = segment(is_v4, u32::MAX - 3000, &data);
            let pieces = on_the_wire(&whole, Offload::NONE, 1464).unwrap();
            assert!(pieces.len() == 6 && pieces.iter().all(|piece| piece.len() <= 1464));
            let (count, frame, offload) = merged(&pieces);
            assert_eq!((count, on_the_wire(&frame, offload, 9000).unwrap()), (6, pieces));
            assert!(on_the_wire(&frame, offload, 1000).unwrap().iter().all(|piece| piece.len() <= 1000));
            assert!(on_the_wire(&frame, unfinished_offload(&frame, Some(9000)), 9000).unwrap() == [whole]);
            let guessed = on_the_wire(&frame, unfinished_offload(&frame, None), 9000).unwrap();
            assert!(guessed.iter().all(|piece| piece.len() <= 14 + LEAST_MTU) && merged(&guessed).1 == frame);
        }
    }

    #[test]
    fn a_segment_with_any_byte_changed_is_not_merged() {
        for is_v4 in [true, false] {
            let frames = [0, 100].map(|number| segment(is_v4, number, &[5; 100]));
            assert_eq!(merged(&frames).0, 2);
            for (which, at) in (0..2).flat_map(|which| (0..frames[0].len()).map(move |at| (which, at))) {
                let mut changed = frames.clone();
                changed[which][at] ^= 0x21;
                assert_eq!(merged(&changed), (1, changed[0].clone(), Offload::NONE), "{which} {at}");
            }
        }
    }

    #[test]
    fn udp_is_not_cut() {
        let mut frame = Vec::new();
        PacketBuilder::ethernet2([2; 6], [4; 6])
            .ipv4([1; 4], [3; 4], 64)
            .udp(1, 2)
            .write(&mut frame, &[0; 1472])
            .unwrap();
        assert_eq!(on_the_wire(&frame, Offload::NONE, 1464), None);
    }
}
