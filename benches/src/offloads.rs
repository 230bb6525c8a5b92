//! TCP frames of 64 KiB, passed whole or segmented.

use std::time::{Duration, Instant};

use etherparse::PacketBuilder;
use vuswitch_guest_driver::{DriverHeader, DriverRegion, GuestConfig, Mac, feature};

use crate::in_process::{InProcessGuest, InProcessNetwork};
use crate::load::submit_offloaded;

pub const FRAME_LEN: usize = 14 + 65_535;
const HEADERS: usize = 54;
const SEGMENT: usize = 1448;
pub const SEGMENTS: usize = (FRAME_LEN - HEADERS).div_ceil(SEGMENT);
/// Each side's buffers hold this many frames.
const BUFFERS: usize = 16;
/// How many are sent at a time, so that the switch does not run dry after each.
const BURST: usize = 4;
const PAGE_BUFFER: usize = 4096;

/// The virtio header of such a frame, and its headers up to TCP's.
pub fn large_frame(from: Mac, to: Mac) -> (DriverHeader, Vec<u8>) {
    let mut head = Vec::new();
    let packet = PacketBuilder::ethernet2(from, to).ipv4([10, 0, 0, 1], [10, 0, 0, 2], 64);
    packet.tcp(1, 2, 3, 4).write(&mut head, &vec![0; FRAME_LEN - HEADERS]).expect("the packet is valid");
    head.truncate(HEADERS);
    let flags = DriverHeader::NEEDS_CSUM;
    let gso_type = DriverHeader::GSO_TCPV4;
    let gso_size = SEGMENT as u16;
    let header = DriverHeader { flags, gso_type, hdr_len: HEADERS as u16, gso_size, csum_start: 34, csum_offset: 16 };
    (header, head)
}

pub struct LargeFrames {
    network: InProcessNetwork,
    guests: [InProcessGuest; 2],
    header: DriverHeader,
    head: Vec<u8>,
    buffers_a_frame: usize,
}

impl LargeFrames {
    /// The receiver posts mergeable buffers of 4 KiB.
    pub fn new(receiver_takes_them: bool) -> Self {
        let mut sender = GuestConfig::default().with(feature::CSUM | feature::HOST_TSO4).sending(FRAME_LEN);
        sender.tx.size = BUFFERS as u16;
        let offloads = if receiver_takes_them { feature::GUEST_CSUM | feature::GUEST_TSO4 } else { 0 };
        let mut receiver = GuestConfig::default().with(offloads);
        receiver.rx.buffer_len = PAGE_BUFFER;
        let mut network = InProcessNetwork::new(1);
        let guests = network.pair([&sender, &receiver], 0);

        let (header, head) = large_frame(guests[0].mac, guests[1].mac);
        let buffers_a_frame = match receiver_takes_them {
            true => (12 + FRAME_LEN).div_ceil(PAGE_BUFFER),
            false => SEGMENTS,
        };
        Self { network, guests, header, head, buffers_a_frame }
    }

    /// The switch's time for this many frames.
    pub fn time(&mut self, frames: u64) -> Duration {
        let [sender, receiver] = &mut self.guests;
        let one = |_| {
            for _ in 0..BURST {
                submit_offloaded(&mut sender.tx, self.header, &self.head, FRAME_LEN);
            }
            let time = self.network.run_until_sent(&mut sender.tx);
            assert_eq!(receiver.empty(), BURST * self.buffers_a_frame);
            time / BURST as u32
        };
        (0..frames).map(one).sum()
    }
}

/// One `memcpy` a frame, between as much shared memory as `LargeFrames` has.
pub struct PlainCopy {
    from: Vec<u8>,
    to: DriverRegion,
}

impl Default for PlainCopy {
    fn default() -> Self {
        let len = (BUFFERS * FRAME_LEN).next_multiple_of(PAGE_BUFFER);
        Self { from: vec![1; len], to: DriverRegion::new(0, len).expect("there is memory") }
    }
}

impl PlainCopy {
    pub fn time(&mut self, frames: u64) -> Duration {
        let to = self.to.span();
        let start = Instant::now();
        for offset in (0..frames as usize).map(|frame| frame % BUFFERS * (FRAME_LEN & !63)) {
            to.write(offset, std::hint::black_box(&self.from[offset..][..FRAME_LEN]));
        }
        start.elapsed()
    }
}
