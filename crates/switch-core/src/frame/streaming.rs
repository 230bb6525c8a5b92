//! A copy for long pieces whose destination is in no cache.
//!
//! An ordinary store first reads its cache line from memory, only to overwrite it. A non-temporal one does not, which
//! doubles the rate. Into lines that are cached it is far slower, and so is their reader.

use std::marker::PhantomData;

use super::{SharedBytes, SharedBytesMut};

const LINE: usize = 64;

/// Makes non-temporal stores. No release orders those, so drop this before anybody is told of the bytes.
#[derive(Default)]
pub struct StreamingStores(PhantomData<*const ()>);

impl StreamingStores {
    /// Copies as much of `from` as fits.
    #[inline]
    pub fn fill(&self, to: SharedBytesMut<'_>, from: SharedBytes<'_>) {
        let len = to.len().min(from.len());
        let before = to.as_readable().as_ptr().align_offset(LINE).min(len);
        let whole_lines = (len - before) / LINE * LINE;
        if whole_lines == 0 || !has_vectors() {
            to.fill(from);
            return;
        }
        let (head, to) = to.split_at(before);
        let (lines, tail) = to.split_at(whole_lines);
        let (from_lines, from_tail) = from.split_at(before).1.split_at(whole_lines);
        if !tail.is_empty() {
            // It takes an ordinary store, which would wait for its line.
            tail.prefetch();
        }
        head.fill(from);
        // SAFETY: the processor has the vectors. Both ranges hold `whole_lines` bytes, and `lines` is writable and
        // starts on a line. Dropping `self` fences the stores, on this thread.
        unsafe { stream(from_lines.as_ptr(), lines.as_readable().as_ptr().cast_mut(), whole_lines) };
        tail.fill(from_tail);
    }
}

#[cfg(target_arch = "x86_64")]
impl Drop for StreamingStores {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: every x86-64 processor has this fence.
        unsafe { std::arch::x86_64::_mm_sfence() };
    }
}

#[inline]
fn has_vectors() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx2");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// # Safety
/// `len` is a multiple of a line, and so many bytes are readable at `from` and writable at `to`, which starts on a line.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn stream(from: *const u8, to: *mut u8, len: usize) {
    use std::arch::x86_64::{_mm256_loadu_si256, _mm256_stream_si256};
    /// The source is as cold, and lies in small pages, at whose ends the processor's own prefetcher stops.
    const AHEAD: usize = 1024;
    for at in (0..len).step_by(LINE) {
        crate::prefetch::to_read(from.wrapping_add(at + AHEAD));
        // SAFETY: the line at `at` lies within both ranges, and is aligned in `to`.
        unsafe {
            let first = _mm256_loadu_si256(from.add(at).cast());
            let second = _mm256_loadu_si256(from.add(at + LINE / 2).cast());
            _mm256_stream_si256(to.add(at).cast(), first);
            _mm256_stream_si256(to.add(at + LINE / 2).cast(), second);
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
use std::ptr::copy as stream;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_of_any_length_and_alignment_writes_those_bytes_and_no_others() {
        let source: Vec<u8> = (1..=255).cycle().take(400).collect();
        for (offset, len) in (0..LINE).flat_map(|offset| (0..300).map(move |len| (offset, len))) {
            let mut expected = [0; 400];
            expected[offset..offset + len].copy_from_slice(&source[3..3 + len]);
            for (room, available) in [(len, 350), (330, len)] {
                let mut target = [0; 400];
                StreamingStores::default()
                    .fill(target[offset..offset + room].as_mut().into(), source[3..3 + available].into());
                assert_eq!(target, expected);
            }
        }
    }
}
