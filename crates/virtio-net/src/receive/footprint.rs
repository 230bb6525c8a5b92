//! Tells whether a guest's receive buffers are likely to be in a cache, by how many different pages they lie in.
//!
//! A driver that reuses a few megabytes finds its frames in the cache, and one that keeps posting other pages does not.

use vuswitch_core::SharedBytesMut;

const PAGE: usize = 4096;
/// A verdict is given after this many bytes.
const PERIOD: usize = 16 << 20;
const BITS: usize = 8192;
/// Pages that set so many bits are about 10 MiB, which is more than a guest can expect of a shared cache.
const COLD_FROM: u32 = 2200;

pub(super) struct Footprint {
    /// A bit for each page of this period, by its hash.
    pages: [u64; BITS / 64],
    bytes: usize,
    is_cold: bool,
}

impl Default for Footprint {
    fn default() -> Self {
        Self { pages: [0; BITS / 64], bytes: 0, is_cold: false }
    }
}

impl Footprint {
    /// Takes note of buffers that are about to be filled, and says whether to take them for cold.
    pub fn is_cold<'a>(&mut self, buffers: impl Iterator<Item = &'a SharedBytesMut<'a>>) -> bool {
        for buffer in buffers {
            let start = buffer.as_readable().as_ptr().addr();
            for page in start / PAGE..(start + buffer.len()).div_ceil(PAGE) {
                let bit = ((page as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - BITS.ilog2())) as usize;
                self.pages[bit / 64] |= 1 << (bit % 64);
            }
            self.bytes += buffer.len();
        }
        if self.bytes >= PERIOD {
            let bits: u32 = self.pages.iter().map(|word| word.count_ones()).sum();
            *self = Self { is_cold: bits >= COLD_FROM, ..Self::default() };
        }
        self.is_cold
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The verdict once buffers of `size` have gone round in `memory` for two periods.
    fn verdict(footprint: &mut Footprint, memory: &mut [u8], size: usize) -> bool {
        let buffers: Vec<_> = memory.chunks_exact_mut(size).map(SharedBytesMut::from).collect();
        let laps = buffers.iter().cycle().take(2 * PERIOD / size + 1);
        laps.fold(false, |_, buffer| footprint.is_cold([buffer].into_iter()))
    }

    #[test]
    fn buffers_are_cold_while_they_range_over_much_memory_whatever_their_size() {
        let mut memory = vec![0; 32 << 20];
        let mut footprint = Footprint::default();
        for size in [1536, 4096, 65_536] {
            assert!(verdict(&mut footprint, &mut memory, size), "{size}");
            assert!(!verdict(&mut footprint, &mut memory[..4 << 20], size), "{size}");
        }
    }
}
