//! A frame and its offload, whose every choice comes from a string of bytes. The fuzzer shares this file.

use arbitrary::Unstructured;
use etherparse::{LaxNetSlice, LaxSlicedPacket, TransportSlice};

use super::{
    BatchStore, Budget, Converter, FrameSummary, IpSummary, Offload, Offloads, SharedBytesMut, TransportSummary,
    validate_frame,
};

struct FrameChoices<'a>(Unstructured<'a>);

impl FrameChoices<'_> {
    fn below(&mut self, limit: usize) -> usize {
        self.0.choose_index(limit).unwrap_or(0)
    }

    fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn bytes(&mut self, len: usize) -> Vec<u8> {
        (0..len).map(|_| self.0.arbitrary().unwrap_or(0)).collect()
    }

    fn segment(&mut self, protocol: u8) -> Vec<u8> {
        let mut segment = self.bytes(24);
        segment.resize(self.one_of(&[24, 60, 400]), 7);
        let len = segment.len() as u16;
        match protocol {
            6 => segment[12] = self.one_of(&[0x50, 0x60]),
            17 => {
                segment[2..4].copy_from_slice(&self.one_of(&[53u16, 67, 547]).to_be_bytes());
                segment[4..6].copy_from_slice(&len.to_be_bytes());
            }
            _ => segment[0] = self.one_of(&[1, 3, 8, 134, 136]),
        }
        segment
    }

    /// The EtherType and the headers.
    fn ipv4(&mut self, protocol: u8, len: usize) -> Vec<u8> {
        let options = self.one_of(&[&[][..], &[], &[1; 40], &[131, 7, 4, 9, 9, 9, 9, 0]]);
        let [high, low] = ((20 + options.len() + len) as u16).to_be_bytes();
        let [flags, offset] = self.one_of(&[[0, 0], [0x40, 0], [0x40, 0], [0x20, 0], [0, 1], [0, 9]]);
        let start = [8, 0, 0x45 + options.len() as u8 / 4, 0, high, low, 0, 1, flags, offset, 64, protocol, 0, 0];
        [&start[..], &self.bytes(8), options].concat()
    }

    fn ipv6(&mut self, mut protocol: u8, len: usize) -> Vec<u8> {
        let mut extensions = Vec::new();
        for _ in 0..self.one_of(&[0, 0, 1, 2, 3]) {
            let (kind, units, len) = self.one_of(&[(0, 0, 8), (60, 11, 96), (43, 2, 24), (44, 0, 8), (51, 1, 12)]);
            extensions = [&[protocol, units, 0, self.one_of(&[0, 1])][..], &vec![0; len - 4], &extensions].concat();
            protocol = kind;
        }
        let [high, low] = ((extensions.len() + len) as u16).to_be_bytes();
        [&[0x86, 0xdd, 0x60, 0, 0, 0, high, low, protocol, 255][..], &self.bytes(32), &extensions].concat()
    }

    /// Mostly sound, and then damaged here and there.
    fn frame(&mut self) -> (Offload, Vec<u8>) {
        let is_v4 = self.one_of(&[true, false]);
        let (protocol, checksum_at, segmentation) = match self.below(4) {
            0 | 1 => (6, 16, if is_v4 { 1 } else { 4 }),
            2 => (17, 6, 5),
            _ => (if is_v4 { 1 } else { 58 }, 2, 0),
        };
        let segment = self.segment(protocol);
        let tags = self.one_of(&[&[0x81, 0, 0, 7][..], &[0x88, 0xa8, 0, 0]]).repeat(self.one_of(&[0, 0, 0, 1, 2, 3]));
        let network = if is_v4 { self.ipv4(protocol, segment.len()) } else { self.ipv6(protocol, segment.len()) };
        let mut frame = [&[2; 12][..], &tags, &network, &segment].concat();
        let start = (frame.len() - segment.len()) as u16;
        let header = match self.below(6) {
            0 => [1, 0, 0, start, checksum_at],
            1 => [1 | segmentation << 8, 0, 48, start, checksum_at],
            2 => [1, 0, 0, self.below(frame.len()) as u16, self.below(20) as u16],
            3 => [1, 0, 0, start, self.below(20) as u16],
            _ => [0; 5],
        };
        for _ in 0..self.one_of(&[0, 0, 0, 1, 2, 20]) {
            let at = self.below(frame.len().min(usize::from(start) + 20));
            frame[at] = self.bytes(1)[0];
        }
        if self.below(8) == 7 {
            frame.truncate(self.below(frame.len()));
        }
        (Offload::read(header.map(u16::to_le_bytes).as_flattened().into()), frame)
    }
}

/// A frame has no summary, or one that holds for all that a receiver gets, though its sender rewrites it afterwards.
/// Returns whether it has one.
pub fn summarise_a_frame(choices: &[u8]) -> bool {
    let mut choices = FrameChoices(Unstructured::new(choices));
    let (offload, mut bytes) = choices.frame();
    let memory = SharedBytesMut::from(&mut bytes[..]);
    let cut = choices.below(2 * memory.len() + 1);
    let mut store = BatchStore::default();
    let batch = store.open(Budget::FULL);
    batch.push_pieces(offload, <[_; 2]>::from(memory.as_readable().split_at(cut)));
    batch.snapshot();
    let Ok(frame) = validate_frame(batch, 0, Offloads::all(), 9000) else { return false };
    let usual = IpSummary::of_usual(frame);
    let summary = FrameSummary::of(frame);
    assert!(usual.is_none_or(|usual| summary == Some(FrameSummary::Ip(usual))), "{usual:?} is not {summary:?}");
    let Some(FrameSummary::Ip(packet)) = summary else { return summary.is_some() };
    packet.quoted();

    memory.fill(vec![choices.bytes(1)[0]; memory.len()][..].into());
    let mut second_store = BatchStore::default();
    let passed_on = second_store.open(Budget::FULL);
    passed_on.push_pieces(*frame.offload(), frame.pieces());
    Converter::default().convert(passed_on.snapshot(), Offloads::empty(), |frames| {
        for frame in frames {
            compare(&packet, &frame.to_vec());
        }
    });
    true
}

/// With as much as etherparse makes of the frame.
fn compare(packet: &IpSummary<'_>, frame: &[u8]) {
    let parsed = LaxSlicedPacket::from_ethernet(frame).expect("it has an Ethernet header");
    let addresses: [std::net::IpAddr; 2] = match &parsed.net {
        Some(LaxNetSlice::Ipv4(ip)) => [ip.header().source_addr().into(), ip.header().destination_addr().into()],
        Some(LaxNetSlice::Ipv6(ip)) => [ip.header().source_addr().into(), ip.header().destination_addr().into()],
        other => panic!("{packet:?} arrives as {other:?}"),
    };
    assert_eq!(addresses, [packet.source.unpacked(), packet.destination.unpacked()]);
    match (&parsed.transport, packet.transport) {
        (Some(TransportSlice::Tcp(tcp)), TransportSummary::Tcp { ports, flags }) => {
            assert_eq!([tcp.source_port(), tcp.destination_port()], ports);
            assert_eq!([tcp.syn(), tcp.rst(), tcp.ack()], [2, 4, 16].map(|flag| flags & flag != 0));
        }
        (Some(TransportSlice::Udp(udp)), TransportSummary::Udp { ports, dhcp }) => {
            assert_eq!([udp.source_port(), udp.destination_port()], ports);
            assert!(udp.payload().iter().zip(dhcp).all(|(arrived, read)| arrived == read));
        }
        (Some(TransportSlice::Icmpv4(icmp)), TransportSummary::Icmp { kind, body }) => {
            assert!(icmp.type_u8() == kind && icmp.slice()[4..].starts_with(body));
        }
        (Some(TransportSlice::Icmpv6(icmp)), TransportSummary::Icmp { kind, body }) => {
            assert!(icmp.type_u8() == kind && icmp.slice()[4..].starts_with(body));
        }
        // No host reads the ICMP of the other version of IP, or an authenticated packet of IPv4 without a key.
        (Some(_), TransportSummary::Opaque) if [1, 58, 51].contains(&packet.protocol) => {}
        (None, _) => {}
        (arrived, _) => panic!("{packet:?} arrives as {arrived:?}"),
    }
}
