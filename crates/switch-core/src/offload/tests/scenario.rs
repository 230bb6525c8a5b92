//! Conversions whose every choice comes from a string of bytes. The fuzzer shares this file.

use arbitrary::Unstructured;

use super::packet::{OffloadedPacket, below, finished, naive_sum};
use super::{BatchStore, Budget, Converter, Offload, Offloads, SharedBytes};

/// Flags and segmentation type, header length, segment size, checksum start and checksum offset.
type VirtioHeaderFields = [u16; 5];

fn offload(header: VirtioHeaderFields) -> Offload {
    Offload::read(header.map(u16::to_le_bytes).as_flattened().into())
}

/// Cuts a frame into separate allocations, some of them empty.
fn cut(choices: &mut Unstructured<'_>, mut frame: &[u8]) -> Vec<Vec<u8>> {
    let (limit, count) = ([2, 9, 130, 5000][below(choices, 4)], [0, 1, 5, 150][below(choices, 4)]);
    let lens: Vec<_> = (0..count.min(7)).map(|_| below(choices, limit)).collect();
    let piece = |&len: &usize| frame.split_off(..len.min(frame.len())).unwrap().to_vec();
    let mut pieces: Vec<_> = lens.iter().cycle().take(count).map(piece).collect();
    pieces.push(frame.to_vec());
    pieces
}

fn spans(pieces: &[Vec<u8>]) -> impl Iterator<Item = SharedBytes<'_>> {
    pieces.iter().map(|piece| piece[..].into())
}

pub fn check(header: VirtioHeaderFields, pieces: &[Vec<u8>]) -> Option<Offload> {
    let mut store = BatchStore::default();
    let batch = store.open(Budget::FULL);
    batch.push_pieces(offload(header), spans(pieces));
    Offload::checked(batch.snapshot().first().unwrap())
}

pub fn convert(frames: &[(Offload, Vec<Vec<u8>>)], accepts: Offloads) -> Vec<(Offload, Vec<u8>)> {
    let (mut store, mut delivered) = (BatchStore::default(), Vec::new());
    let batch = store.open(Budget::FULL);
    frames.iter().for_each(|(offload, pieces)| batch.push_pieces(*offload, spans(pieces)));
    let dropped = Converter::default().convert(batch.snapshot(), accepts, |group| {
        delivered.extend(group.into_iter().map(|frame| (*frame.offload(), frame.to_vec())));
    });
    assert_eq!(dropped, 0);
    delivered
}

/// A true request for the packet, as it must reach a receiver, and what that receiver has to accept.
fn request(choices: &mut Unstructured<'_>, packet: &OffloadedPacket) -> (VirtioHeaderFields, Offloads) {
    let (start, offset) = (packet.checksum_start() as u16, packet.checksum_offset() as u16);
    let (kind, needs) = match (packet.is_tcp, packet.is_ipv4()) {
        _ if below(choices, 3) == 0 => return ([1, 0, 0, start, offset], Offloads::CHECKSUM),
        (true, true) => (1, Offloads::TSO4),
        (true, false) => (4, Offloads::TSO6),
        (false, _) => (5, Offloads::USO),
    };
    let (ecn, needs) = if packet.is_tcp && below(choices, 2) == 1 { (0x80, needs | Offloads::ECN) } else { (0, needs) };
    let (smallest, spread) = (packet.payload.len().div_ceil(128).clamp(1, 48), [50, 1500, 65_000][below(choices, 3)]);
    let size = (smallest + below(choices, spread)) as u16;
    ([1 | (kind | ecn) << 8, packet.headers_len() as u16, size, start, offset], needs | Offloads::CHECKSUM)
}

/// Each frame of a batch must come out whole or finished, as its receiver can take it, and in order.
pub fn convert_sound_frames(choices: &[u8]) {
    let choices = &mut Unstructured::new(choices);
    let accepts = Offloads::from_bits_truncate(choices.arbitrary().unwrap());
    let (mut sent, mut expected) = (Vec::new(), Vec::new());
    for _ in 0..=below(choices, 4) {
        let packet = OffloadedPacket::choose(choices);
        let (frame, (header, needs)) = (packet.unfinished(), request(choices, &packet));
        let pieces = cut(choices, &frame);
        if below(choices, 8) == 7 {
            sent.push((Offload::NONE, pieces));
            expected.push((Offload::NONE, frame));
            continue;
        }
        // The header length is only a hint, and other flags mean nothing.
        let mut asked = header;
        (asked[0], asked[1]) = (header[0] | below(choices, 256) as u16, choices.arbitrary().unwrap());
        assert_eq!(check(asked, &pieces), Some(offload(header)));
        sent.push((offload(header), pieces));
        if accepts.contains(needs) {
            expected.push((offload(header), frame));
        } else {
            let size = if header[2] == 0 { usize::MAX } else { header[2].into() };
            expected.extend(packet.segments(size).into_iter().map(|segment| (Offload::NONE, segment)));
        }
    }
    let delivered = convert(&sent, accepts);
    assert_eq!(delivered.len(), expected.len());
    delivered.iter().zip(&expected).for_each(|(delivered, expected)| assert_eq!(delivered, expected));
}

/// A damaged frame or request is refused, or else gives a bounded number of frames with its own addresses and bytes.
pub fn convert_a_lying_frame(choices: &[u8]) {
    let choices = &mut Unstructured::new(choices);
    let packet = OffloadedPacket::choose(choices);
    let (mut frame, (mut header, _)) = (packet.unfinished(), request(choices, &packet));
    for _ in 0..=below(choices, 6) {
        let (field, at) = (below(choices, header.len()), below(choices, packet.headers_len().min(frame.len())));
        match below(choices, 8) {
            0 => header[field] = choices.arbitrary().unwrap(),
            1 => header[field] ^= 1 << below(choices, 16),
            2 => frame.truncate(at.max(14)),
            3 => frame.resize(0xffff + below(choices, 63), 0xff),
            _ => frame[at] = choices.arbitrary().unwrap(),
        }
    }
    let pieces = cut(choices, &frame);
    let Some(checked) = check(header, &pieces) else { return };
    let delivered = convert(&[(checked, pieces)], Offloads::empty());
    for (offload, bytes) in &delivered {
        assert_eq!((*offload, &bytes[..14]), (Offload::NONE, &frame[..14]));
    }
    let [kind, _, size, start, offset] = header.map(usize::from);
    if kind >> 8 == 0 {
        return assert!(delivered == [(Offload::NONE, finished(frame, start, offset))]);
    }
    let headers_len = start + if offset == 6 { 8 } else { usize::from(frame[start + 12] >> 4) * 4 };
    let payloads: Vec<_> = delivered.iter().map(|(_, bytes)| &bytes[headers_len..]).collect();
    assert!(payloads.concat() == frame[headers_len..]);
    assert!(payloads.len() == (frame.len() - headers_len).div_ceil(size).max(1) && payloads.len() <= 1366);
    assert!(payloads.iter().all(|payload| payload.len() <= size));
    let is_tag = |at: &usize| matches!(frame[*at..], [0x81, 0, ..] | [0x88, 0xa8, ..]);
    let network = 14 + 4 * [12, 16].into_iter().take_while(is_tag).count();
    for ip in delivered.iter().map(|(_, bytes)| &bytes[network..]) {
        let field = |at: usize| usize::from(u16::from_be_bytes([ip[at], ip[at + 1]]));
        match ip[0] >> 4 {
            4 => assert_eq!((field(2), naive_sum(&ip[..start - network])), (ip.len(), 0xffff)),
            version => assert_eq!((version, field(4) + 40), (6, ip.len())),
        }
    }
}
