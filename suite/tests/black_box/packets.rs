//! IP packets, built and checksummed by etherparse.

use etherparse::{IpNumber, Ipv4Header, Ipv6Header, SlicedPacket, TcpHeader, TransportSlice, UdpHeader};
use vuswitch_guest_driver::{DriverHeader, Mac};

const V4: [[u8; 4]; 2] = [[192, 0, 2, 1], [192, 0, 2, 2]];
const SOURCE_V6: [u8; 16] = v6(1);
const DESTINATION_V6: [u8; 16] = v6(2);

const fn v6(host: u8) -> [u8; 16] {
    [0x20, 0x01, 0x0d, 0xb8, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, host]
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IpAddresses {
    V4,
    V4WithOptions,
    V6,
    /// Hop-by-hop and destination options, which push the transport header far into the frame.
    V6WithOptions,
    /// A routing header, which holds the destination that the checksum covers.
    V6Routed,
}

#[derive(Clone, Debug)]
pub struct TestPacket {
    pub to: Mac,
    pub from: Mac,
    pub tags: usize,
    pub ip: IpAddresses,
    pub id: u16,
    /// `None` for UDP.
    pub tcp: Option<TcpHeader>,
    pub ports: [u16; 2],
    pub payload: Vec<u8>,
}

impl TestPacket {
    pub fn udp(to: Mac, from: Mac, ip: IpAddresses, payload_len: usize) -> Self {
        let mut random = crate::support::SplitMix(payload_len as u64);
        let payload = (0..payload_len).map(|_| random.word() as u8).collect();
        // The id wraps within a large frame.
        Self { to, from, tags: 0, ip, id: 0xfffd, tcp: None, ports: [4000, 5000], payload }
    }

    /// With options, FIN and PSH, and a sequence number that wraps within a large frame.
    pub fn tcp(to: Mac, from: Mac, ip: IpAddresses, payload_len: usize) -> Self {
        let mut tcp = TcpHeader::new(0, 0, u32::MAX - 2000, 512);
        (tcp.ack, tcp.psh, tcp.fin, tcp.acknowledgment_number) = (true, true, true, 77);
        tcp.set_options_raw(&[1, 1, 8, 10, 0, 0, 0, 5, 0, 0, 0, 6]).unwrap();
        Self { tcp: Some(tcp), ..Self::udp(to, from, ip, payload_len) }
    }

    fn is_v4(&self) -> bool {
        matches!(self.ip, IpAddresses::V4 | IpAddresses::V4WithOptions)
    }

    fn protocol(&self) -> IpNumber {
        if self.tcp.is_some() { IpNumber::TCP } else { IpNumber::UDP }
    }

    fn transport_header(&self) -> Vec<u8> {
        let ([source_port, destination_port], payload) = (self.ports, &self.payload);
        if let Some(tcp) = &self.tcp {
            let tcp = TcpHeader { source_port, destination_port, ..tcp.clone() };
            let checksum = match self.is_v4() {
                true => tcp.calc_checksum_ipv4_raw(V4[0], V4[1], payload),
                false => tcp.calc_checksum_ipv6_raw(SOURCE_V6, DESTINATION_V6, payload),
            };
            return TcpHeader { checksum: checksum.unwrap(), ..tcp }.to_bytes().to_vec();
        }
        let udp = UdpHeader { source_port, destination_port, length: 8 + payload.len() as u16, checksum: 0 };
        let checksum = match self.is_v4() {
            true => udp.calc_checksum_ipv4_raw(V4[0], V4[1], payload),
            false => udp.calc_checksum_ipv6_raw(SOURCE_V6, DESTINATION_V6, payload),
        };
        UdpHeader { checksum: checksum.unwrap(), ..udp }.to_bytes().to_vec()
    }

    /// The EtherType and the IP headers, for `len` bytes of transport header and payload.
    fn network_headers(&self, len: usize) -> Vec<u8> {
        let protocol = self.protocol();
        if self.is_v4() {
            let mut ip = Ipv4Header::new(0, 64, protocol, V4[0], V4[1]).unwrap();
            ip.identification = self.id;
            if self.ip == IpAddresses::V4WithOptions {
                ip.options = [1; 40].into();
            }
            ip.set_payload_len(len).unwrap();
            ip.header_checksum = ip.calc_header_checksum();
            return [&[0x08, 0x00][..], &ip.to_bytes()].concat();
        }
        let padding =
            |next: IpNumber, len: u8| [vec![next.0, len / 8 - 1, 1, len - 4], vec![0; usize::from(len) - 4]].concat();
        let (next_header, destination, extensions) = match self.ip {
            IpAddresses::V6WithOptions => {
                let options = [padding(IpNumber::IPV6_DESTINATION_OPTIONS, 8), padding(protocol, 96)];
                (IpNumber::IPV6_HEADER_HOP_BY_HOP, DESTINATION_V6, options.concat())
            }
            IpAddresses::V6Routed => {
                (IpNumber::IPV6_ROUTE_HEADER, v6(9), [&[protocol.0, 2, 2, 1, 0, 0, 0, 0][..], &DESTINATION_V6].concat())
            }
            _ => (protocol, DESTINATION_V6, vec![]),
        };
        let payload_length = (extensions.len() + len) as u16;
        let ip = Ipv6Header {
            payload_length,
            next_header,
            hop_limit: 64,
            source: SOURCE_V6,
            destination,
            ..Default::default()
        };
        [&[0x86, 0xdd][..], &ip.to_bytes(), &extensions].concat()
    }

    /// The frame as it would be on a wire.
    pub fn finished(&self) -> Vec<u8> {
        let transport = [self.transport_header(), self.payload.clone()].concat();
        let tags = &[0x88, 0xa8, 0, 20, 0x81, 0x00, 0, 10][8 - 4 * self.tags..];
        let bytes = [&self.to[..], &self.from, tags, &self.network_headers(transport.len()), &transport].concat();
        assert_eq!(ports_and_payload(&bytes), (self.ports, &self.payload[..]));
        bytes
    }

    /// The frame as Linux hands it to a NIC: the checksum field holds the pseudo-header's sum.
    pub fn unfinished(&self) -> (DriverHeader, Vec<u8>) {
        let mut bytes = self.finished();
        let len = self.transport_header().len() + self.payload.len();
        let addresses = if self.is_v4() { V4.concat() } else { [SOURCE_V6, DESTINATION_V6].concat() };
        let words = addresses.chunks(2).map(|word| usize::from(word[0]) << 8 | usize::from(word[1]));
        let sum = (words.sum::<usize>() + usize::from(self.protocol().0) + len) % 0xffff;
        let (start, offset) = (bytes.len() - len, if self.tcp.is_some() { 16 } else { 6 });
        bytes[start + offset..][..2].copy_from_slice(&(sum as u16).to_be_bytes());
        let (csum_start, csum_offset) = (start as u16, offset as u16);
        (DriverHeader { flags: DriverHeader::NEEDS_CSUM, csum_start, csum_offset, ..DriverHeader::default() }, bytes)
    }

    /// The frame with a request to cut its payload into pieces of `gso_size`.
    pub fn large(&self, gso_size: u16) -> (DriverHeader, Vec<u8>) {
        let (header, bytes) = self.unfinished();
        let gso_type = match &self.tcp {
            None => DriverHeader::GSO_UDP_L4,
            Some(tcp) => {
                let ecn = if tcp.cwr { DriverHeader::GSO_ECN } else { 0 };
                ecn | if self.is_v4() { DriverHeader::GSO_TCPV4 } else { DriverHeader::GSO_TCPV6 }
            }
        };
        (DriverHeader { gso_type, gso_size, hdr_len: (bytes.len() - self.payload.len()) as u16, ..header }, bytes)
    }

    /// The frames that a NIC would make of [`TestPacket::large`].
    pub fn segments(&self, gso_size: u16) -> Vec<Vec<u8>> {
        let count = self.payload.len().div_ceil(gso_size.into());
        let segment = |(index, payload): (usize, &[u8])| {
            let tcp = self.tcp.clone().map(|tcp| TcpHeader {
                sequence_number: tcp.sequence_number.wrapping_add(index as u32 * u32::from(gso_size)),
                cwr: tcp.cwr && index == 0,
                psh: tcp.psh && index + 1 == count,
                fin: tcp.fin && index + 1 == count,
                ..tcp
            });
            Self { id: self.id.wrapping_add(index as u16), tcp, payload: payload.to_vec(), ..*self }.finished()
        };
        self.payload.chunks(gso_size.into()).enumerate().map(segment).collect()
    }
}

/// Parses a frame, checking its lengths.
pub fn ports_and_payload(frame: &[u8]) -> ([u16; 2], &[u8]) {
    match SlicedPacket::from_ethernet(frame).expect("the frame parses").transport {
        Some(TransportSlice::Tcp(tcp)) => ([tcp.source_port(), tcp.destination_port()], tcp.payload()),
        Some(TransportSlice::Udp(udp)) => ([udp.source_port(), udp.destination_port()], udp.payload()),
        other => panic!("neither TCP nor UDP: {other:?}"),
    }
}
