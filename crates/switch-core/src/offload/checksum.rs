//! The Internet checksum (RFC 1071), over memory that may be shared.

use crate::SharedBytes;

/// A running one's-complement sum over a stream of bytes.
#[derive(Clone, Copy, Default)]
pub(super) struct Checksum {
    /// Of little-endian words; the sum is the same in either byte order, up to a swap.
    sum: u64,
    odd: bool,
}

impl Checksum {
    pub fn add(&mut self, bytes: SharedBytes<'_>) {
        let sum = fold(sum(bytes));
        self.sum += u64::from(if self.odd { sum.swap_bytes() } else { sum });
        self.odd ^= bytes.len() % 2 == 1;
    }

    pub fn add_bytes(&mut self, bytes: &[u8]) {
        self.add(bytes.into());
    }

    /// The bytes of the checksum field.
    pub fn finish(self) -> [u8; 2] {
        (!fold(self.sum)).to_le_bytes()
    }

    /// The same for UDP, where zero would mean "no checksum".
    pub fn finish_nonzero(self) -> [u8; 2] {
        Some(self.finish()).filter(|field| *field != [0; 2]).unwrap_or([0xff; 2])
    }
}

fn fold(mut sum: u64) -> u16 {
    while sum > 0xffff {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    sum as u16
}

fn sum(bytes: SharedBytes<'_>) -> u64 {
    #[cfg(target_arch = "x86_64")]
    if bytes.len() >= BLOCK && is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2(bytes: SharedBytes<'_>) -> u64 {
            sum_in_lanes(bytes)
        }
        // SAFETY: the processor has AVX2, as was just checked.
        return unsafe { with_avx2(bytes) };
    }
    sum_in_lanes(bytes)
}

const BLOCK: usize = 64;

/// Independent lanes, which the compiler keeps in vector registers: AVX2, SSE2 or NEON.
/// They hold the sum of up to 2 MiB.
#[inline(always)]
fn sum_in_lanes(mut bytes: SharedBytes<'_>) -> u64 {
    let mut lanes = [0u32; BLOCK / 4];
    while let Some(block) = bytes.read::<BLOCK>() {
        for (lane, word) in lanes.iter_mut().zip(block.as_chunks().0) {
            let word = u32::from_le_bytes(*word);
            *lane = lane.wrapping_add((word & 0xffff) + (word >> 16));
        }
        bytes = bytes.split_at(BLOCK).1;
    }
    let mut sum = lanes.into_iter().map(u64::from).sum::<u64>();
    while let Some(word) = bytes.read() {
        sum += u64::from(u32::from_le_bytes(word));
        bytes = bytes.split_at(4).1;
    }
    let mut shift = 0;
    while let Some([byte]) = bytes.read() {
        sum += u64::from(byte) << shift;
        (bytes, shift) = (bytes.split_at(1).1, shift + 8);
    }
    sum
}
