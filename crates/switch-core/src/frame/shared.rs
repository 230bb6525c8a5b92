//! Views of bytes that another process may be changing. No Rust reference ever points at them.

use std::marker::PhantomData;
use std::ptr;

use crate::prefetch;

/// Readable bytes that stay mapped for `'m`. Two reads may disagree.
#[derive(Clone, Copy)]
pub struct SharedBytes<'m> {
    start: *const u8,
    len: usize,
    memory: PhantomData<&'m [u8]>,
}

/// Writable bytes that stay mapped for `'m`.
#[derive(Clone, Copy)]
pub struct SharedBytesMut<'m>(SharedBytes<'m>);

// SAFETY: it is only an address; every access tolerates concurrent writers.
unsafe impl Send for SharedBytes<'_> {}

impl<'m> SharedBytes<'m> {
    pub const EMPTY: Self = Self { start: ptr::dangling(), len: 0, memory: PhantomData };

    /// # Safety
    /// `len` bytes at `start` must stay readable for `'m`, with no `&mut` to them.
    #[inline(always)]
    pub unsafe fn new(start: *const u8, len: usize) -> Self {
        Self { start, len, memory: PhantomData }
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    #[inline(always)]
    pub fn as_ptr(self) -> *const u8 {
        self.start
    }

    /// The first `at` bytes, or all if there are fewer, and the rest.
    #[inline(always)]
    pub fn split_at(self, at: usize) -> (Self, Self) {
        let at = at.min(self.len);
        (Self { len: at, ..self }, Self { start: self.start.wrapping_add(at), len: self.len - at, ..self })
    }

    /// Asks for the cache line of the first byte.
    #[inline(always)]
    pub fn prefetch(self) {
        prefetch::to_read(self.start);
    }

    /// The first `N` bytes, if there are as many.
    #[inline(always)]
    pub fn read<const N: usize>(self) -> Option<[u8; N]> {
        // SAFETY: the `N` bytes are within `self`, which is readable for `'m`.
        (self.len >= N).then(|| unsafe { self.start.cast::<[u8; N]>().read_unaligned() })
    }

    /// The first `N` bytes as a little-endian number, which the compiler may not read again: what is
    /// checked is what is used. `N` is 2 or 8.
    #[inline(always)]
    pub fn read_once<const N: usize>(self) -> Option<u64> {
        #[derive(Clone, Copy)]
        #[repr(C, packed)]
        struct Unaligned<T>(T);
        const { assert!(N == 2 || N == 8) };
        // SAFETY: the `N` bytes are within `self`, which is readable, and their type needs no alignment.
        (self.len >= N).then(|| unsafe {
            match N {
                2 => u16::from_le(self.start.cast::<Unaligned<u16>>().read_volatile().0).into(),
                _ => u64::from_le(self.start.cast::<Unaligned<u64>>().read_volatile().0),
            }
        })
    }
}

impl<'m> From<&'m [u8]> for SharedBytes<'m> {
    #[inline(always)]
    fn from(bytes: &'m [u8]) -> Self {
        Self { start: bytes.as_ptr(), len: bytes.len(), memory: PhantomData }
    }
}

impl<'m> SharedBytesMut<'m> {
    pub const EMPTY: Self = Self(SharedBytes::EMPTY);

    /// # Safety
    /// `len` bytes at `start` must stay readable and writable for `'m`, with no reference to them.
    #[inline(always)]
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        Self(SharedBytes { start, len, memory: PhantomData })
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.0.len
    }

    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.0.len == 0
    }

    #[inline(always)]
    pub fn as_readable(self) -> SharedBytes<'m> {
        self.0
    }

    /// The first `at` bytes, or all if there are fewer, and the rest.
    #[inline(always)]
    pub fn split_at(self, at: usize) -> (Self, Self) {
        let (before, after) = self.0.split_at(at);
        (Self(before), Self(after))
    }

    /// The `len` bytes at `offset`, if they are all there.
    #[inline(always)]
    pub fn part(self, offset: usize, len: usize) -> Option<Self> {
        let is_inside = offset.checked_add(len).is_some_and(|end| end <= self.0.len);
        is_inside.then(|| Self(SharedBytes { start: self.0.start.wrapping_add(offset), len, ..self.0 }))
    }

    /// Asks for the cache line of the first byte, to write to it.
    #[inline(always)]
    pub fn prefetch(self) {
        prefetch::to_write(self.0.start);
    }

    /// Copies as much of `from` as fits, and says how much that was.
    #[inline(always)]
    pub fn fill(self, from: SharedBytes<'_>) -> usize {
        let len = self.0.len.min(from.len);
        // SAFETY: both ranges hold `len` bytes, and `self`'s are writable.
        unsafe { copy(from.start, self.0.start.cast_mut(), len) };
        len
    }

    /// Like `fill`, but leaves the cache line shared with its reader if the bytes are already there.
    #[inline(always)]
    pub fn update<const N: usize>(self, bytes: [u8; N]) {
        if self.0.read() != Some(bytes) {
            self.fill(SharedBytes::from(&bytes[..]));
        }
    }
}

impl<'m> From<&'m mut [u8]> for SharedBytesMut<'m> {
    #[inline(always)]
    fn from(bytes: &'m mut [u8]) -> Self {
        Self(SharedBytes { start: bytes.as_mut_ptr(), len: bytes.len(), memory: PhantomData })
    }
}

/// Writes a stream of bytes across a list of buffers.
pub struct ScatterWriter<'a, 'm> {
    current: SharedBytesMut<'m>,
    later: &'a [SharedBytesMut<'m>],
}

impl<'a, 'm> ScatterWriter<'a, 'm> {
    #[inline]
    pub fn new(buffers: &'a [SharedBytesMut<'m>]) -> Self {
        Self { current: SharedBytesMut::EMPTY, later: buffers }
    }

    /// Appends as much of `from` as fits.
    #[inline]
    pub fn write(&mut self, from: SharedBytes<'_>) {
        self.place(from, |piece, buffer| _ = buffer.fill(piece));
    }

    /// Like `write`, but leaves it to `transfer` to move each piece to its buffer, which is as long.
    #[inline(always)]
    pub fn place<'f>(
        &mut self,
        mut from: SharedBytes<'f>,
        mut transfer: impl FnMut(SharedBytes<'f>, SharedBytesMut<'m>),
    ) {
        while !from.is_empty() {
            while self.current.is_empty() {
                let Some((next, later)) = self.later.split_first() else { return };
                (self.current, self.later) = (*next, later);
            }
            let (piece, buffer);
            (buffer, self.current) = self.current.split_at(from.len());
            (piece, from) = from.split_at(buffer.len());
            transfer(piece, buffer);
        }
    }
}

/// `memmove`, inline for short lengths, touching no byte past `len`.
///
/// # Safety
/// `len` bytes must be readable at `from` and writable at `to`.
#[inline(always)]
unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    /// # Safety
    /// As for `copy`, and a `T` at each offset lies within `len`.
    #[inline(always)]
    unsafe fn words<T: Copy, const N: usize>(from: *const u8, to: *mut u8, offsets: [usize; N]) {
        // SAFETY: the caller vouches for every offset.
        let words = offsets.map(|offset| unsafe { from.add(offset).cast::<T>().read_unaligned() });
        for (offset, word) in offsets.into_iter().zip(words) {
            // SAFETY: as above.
            unsafe { to.add(offset).cast::<T>().write_unaligned(word) };
        }
    }
    // SAFETY: the caller vouches for the ranges, and each arm's words lie within its lengths.
    unsafe {
        match len {
            32..=64 => words::<Vector, 4>(from, to, [0, 16, len - 32, len - 16]),
            16..32 => words::<Vector, 2>(from, to, [0, len - 16]),
            8..16 => words::<u64, 2>(from, to, [0, len - 8]),
            4..8 => words::<u32, 2>(from, to, [0, len - 4]),
            1..4 => words::<u8, 3>(from, to, [0, len / 2, len - 1]),
            _ => ptr::copy(from, to, len),
        }
    }
}

/// Sixteen bytes in one register.
#[cfg(target_arch = "x86_64")]
type Vector = std::arch::x86_64::__m128i;
#[cfg(not(target_arch = "x86_64"))]
type Vector = u128;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_of_any_length_writes_those_bytes_and_no_others() {
        let source: Vec<u8> = (1..=200).collect();
        for len in 0..200 {
            let mut target = [0; 200];
            assert_eq!(SharedBytesMut::from(&mut target[..]).fill(source[..len].into()), len);
            assert_eq!(target[..len], source[..len]);
            assert!(target[len..].iter().all(|&byte| byte == 0));
        }
    }

    #[test]
    fn scattering_fills_buffers_in_order_and_stops_at_their_end() {
        let (mut one, mut two) = ([0; 3], [0; 2]);
        let buffers = [SharedBytesMut::from(&mut one[..]), SharedBytesMut::EMPTY, SharedBytesMut::from(&mut two[..])];
        let mut scatter = ScatterWriter::new(&buffers);
        scatter.write([1, 2][..].into());
        scatter.write([3, 4, 5, 6][..].into());
        assert_eq!((one, two), ([1, 2, 3], [4, 5]));
    }
}
