//! TCP and UDP packets of every shape, and what they must look like on a wire. The fuzzer shares this file.

use arbitrary::Unstructured;
use etherparse::{NetSlice, SlicedPacket, TransportSlice};

const TCP: u8 = 6;
const UDP: u8 = 17;
const FIN_AND_PSH: u8 = 0x09;
const CWR: u8 = 0x80;

/// The one's-complement sum of big-endian words, the slow way.
pub fn naive_sum(bytes: &[u8]) -> u16 {
    bytes.chunks(2).fold(0, |sum: u16, word| {
        let (sum, carry) = sum.overflowing_add(u16::from_be_bytes([word[0], *word.get(1).unwrap_or(&0)]));
        sum + u16::from(carry)
    })
}

pub fn put(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

pub fn below(choices: &mut Unstructured<'_>, limit: usize) -> usize {
    choices.choose_index(limit).unwrap()
}

fn bytes(choices: &mut Unstructured<'_>, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    choices.fill_buffer(&mut bytes).unwrap();
    bytes
}

pub struct OffloadedPacket {
    link: Vec<u8>,
    ip: Vec<u8>,
    transport: Vec<u8>,
    /// The source and the final destination.
    ends: [Vec<u8>; 2],
    pub is_tcp: bool,
    pub payload: Vec<u8>,
}

impl OffloadedPacket {
    pub fn choose(choices: &mut Unstructured<'_>) -> Self {
        let (is_ipv4, is_tcp) = choices.arbitrary().unwrap();
        let tags = [&[][..], &[0x81, 0, 0, 5], &[0x88, 0xa8, 0, 6, 0x81, 0, 0, 7]][below(choices, 3)];
        let link =
            [&[2, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 2][..], tags, if is_ipv4 { &[8, 0] } else { &[0x86, 0xdd] }].concat();
        let (ip, ends) = (if is_ipv4 { ipv4 } else { ipv6 })(choices, if is_tcp { TCP } else { UDP });
        let mut transport = bytes(choices, if is_tcp { 20 } else { 8 });
        if is_tcp {
            transport.resize(20 + 4 * below(choices, 11), 1);
            transport[12] = (transport.len() as u8 / 4) << 4;
        }
        let limit = [4, 200, 200, 3000, 3000, 0x1_0000 - ip.len() - transport.len()][below(choices, 6)];
        let (len, step) = (below(choices, limit), below(choices, 256));
        // A step of 0 gives all ones, which makes the most carries.
        let payload = (0..len).map(|at| !((at * step + at * step / 251) as u8)).collect();
        Self { link, ip, transport, ends, is_tcp, payload }
    }

    pub fn is_ipv4(&self) -> bool {
        self.ends[0].len() == 4
    }

    pub fn checksum_start(&self) -> usize {
        self.link.len() + self.ip.len()
    }

    pub fn checksum_offset(&self) -> usize {
        if self.is_tcp { 16 } else { 6 }
    }

    pub fn headers_len(&self) -> usize {
        self.checksum_start() + self.transport.len()
    }

    /// As a driver hands it over, with only the pseudo-header summed.
    pub fn unfinished(&self) -> Vec<u8> {
        self.build(self.ip.clone(), self.transport.clone(), &self.payload)
    }

    /// As it goes on a wire, with at most `size` bytes of payload in a frame.
    pub fn segments(&self, size: usize) -> Vec<Vec<u8>> {
        let payloads: Vec<_> =
            if self.payload.is_empty() { vec![&[][..]] } else { self.payload.chunks(size).collect() };
        let segment = |(number, payload): (usize, &&[u8])| {
            let (mut ip, mut transport) = (self.ip.clone(), self.transport.clone());
            if self.is_ipv4() {
                put(&mut ip, 4, u16::from_be_bytes([self.ip[4], self.ip[5]]).wrapping_add(number as u16));
            }
            if self.is_tcp {
                let sequence = u32::from_be_bytes(transport[4..8].try_into().unwrap());
                transport[4..8].copy_from_slice(&sequence.wrapping_add((number * size) as u32).to_be_bytes());
                transport[13] &= if number + 1 < payloads.len() { !FIN_AND_PSH } else { !0 };
                transport[13] &= if number > 0 { !CWR } else { !0 };
            }
            let frame = finished(self.build(ip, transport, payload), self.checksum_start(), self.checksum_offset());
            self.assert_etherparse_agrees(&frame, payload);
            frame
        };
        payloads.iter().enumerate().map(segment).collect()
    }

    fn build(&self, mut ip: Vec<u8>, mut transport: Vec<u8>, payload: &[u8]) -> Vec<u8> {
        let (ip_len, len) = (ip.len() as u16, (transport.len() + payload.len()) as u16);
        if self.is_ipv4() {
            put(&mut ip, 2, ip_len + len);
            let checksum = !naive_sum(&ip);
            put(&mut ip, 10, checksum);
        } else {
            put(&mut ip, 4, ip_len - 40 + len);
        }
        if !self.is_tcp {
            put(&mut transport, 4, len);
        }
        let pseudo = [&self.ends.concat()[..], &[0, if self.is_tcp { TCP } else { UDP }], &len.to_be_bytes()].concat();
        put(&mut transport, self.checksum_offset(), naive_sum(&pseudo));
        [&self.link, &ip, &transport, payload].concat()
    }

    fn assert_etherparse_agrees(&self, frame: &[u8], payload: &[u8]) {
        let parsed = SlicedPacket::from_ethernet(frame).unwrap();
        if let Some(NetSlice::Ipv4(ip)) = &parsed.net {
            assert_eq!(ip.header().header_checksum(), ip.header().to_header().calc_header_checksum());
        }
        let ends4 = self.is_ipv4().then(|| self.ends.clone().map(|end| end.try_into().unwrap()));
        let ends6 = || self.ends.clone().map(|end| end.try_into().unwrap());
        let (found, checksum, calculated) = match (parsed.transport.unwrap(), ends4) {
            (TransportSlice::Tcp(tcp), Some([from, to])) => {
                (tcp.payload(), tcp.checksum(), tcp.to_header().calc_checksum_ipv4_raw(from, to, payload))
            }
            (TransportSlice::Tcp(tcp), None) => {
                (tcp.payload(), tcp.checksum(), tcp.to_header().calc_checksum_ipv6_raw(ends6()[0], ends6()[1], payload))
            }
            (TransportSlice::Udp(udp), Some([from, to])) => {
                (udp.payload(), udp.checksum(), udp.to_header().calc_checksum_ipv4_raw(from, to, payload))
            }
            (TransportSlice::Udp(udp), None) => {
                (udp.payload(), udp.checksum(), udp.to_header().calc_checksum_ipv6_raw(ends6()[0], ends6()[1], payload))
            }
            (other, _) => panic!("neither TCP nor UDP: {other:?}"),
        };
        assert!(found == payload && Ok(checksum) == calculated);
    }
}

/// Completes a checksum as the virtio specification describes it. UDP's is never zero.
pub fn finished(mut frame: Vec<u8>, start: usize, offset: usize) -> Vec<u8> {
    let checksum = !naive_sum(&frame[start..]);
    put(&mut frame, start + offset, if checksum == 0 && offset == 6 { 0xffff } else { checksum });
    frame
}

fn ipv4(choices: &mut Unstructured<'_>, protocol: u8) -> (Vec<u8>, [Vec<u8>; 2]) {
    let mut ends = [bytes(choices, 4), bytes(choices, 4)];
    let (id, dont_fragment) = (bytes(choices, 2), 0x40 * below(choices, 2) as u8);
    let mut header = [&[0, 0, 0, 0], &id[..], &[dont_fragment, 0, 64, protocol, 0, 0], &ends.concat()].concat();
    header.resize(20 + below(choices, 4), 1);
    // A recorded route, a loose source route or a strict one.
    if let Some(&option) = [7, 131, 137].get(below(choices, 5)) {
        let hops = 1 + below(choices, 8);
        let (route, passed) = (bytes(choices, 4 * hops), below(choices, hops + 1));
        header.extend([&[option, 3 + 4 * hops as u8, 4 + 4 * passed as u8], &route[..]].concat());
        if option != 7 && passed < hops {
            ends[1] = route[4 * (hops - 1)..].to_vec();
        }
    }
    header.resize(header.len().next_multiple_of(4), 0);
    header[0] = 0x40 | (header.len() / 4) as u8;
    (header, ends)
}

fn ipv6(choices: &mut Unstructured<'_>, protocol: u8) -> (Vec<u8>, [Vec<u8>; 2]) {
    const ROUTING: u8 = 43;
    let mut ends = [bytes(choices, 16), bytes(choices, 16)];
    let (mut header, mut next_at) = ([&[0x60, 0, 0, 0, 0, 0, 0, 64], &ends.concat()[..]].concat(), 6);
    // Hop-by-hop options, and destination options on both sides of a route.
    for kind in [0, 60, ROUTING, 60] {
        if below(choices, 3) != 1 {
            continue;
        }
        (header[next_at], next_at) = (kind, header.len());
        if kind == ROUTING {
            let routing_type = [0, 2, 4][below(choices, 3)];
            let hops = if routing_type == 2 { 1 } else { 1 + below(choices, 4) };
            let (route, left) = (bytes(choices, 16 * hops), below(choices, hops + 1));
            header.extend([&[0, 2 * hops as u8, routing_type, left as u8, 0, 0, 0, 0], &route[..]].concat());
            if left > 0 {
                // A segment routing header lists its hops backwards.
                ends[1] = route[if routing_type == 4 { 0 } else { 16 * (hops - 1) }..][..16].to_vec();
            }
        } else {
            let units = below(choices, 30);
            header.extend([0, units as u8, 1, 4 + 8 * units as u8]);
            header.resize(next_at + 8 + 8 * units, 0);
        }
    }
    header[next_at] = protocol;
    (header, ends)
}
