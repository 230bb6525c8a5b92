//! The buffers that a program passes to a read or a write.

use std::ffi::c_void;
use std::io::IoSliceMut;

use libc::{iovec, msghdr};

#[derive(Clone, Copy)]
pub struct UserBuffers<'a>(&'a [iovec]);

impl<'a> UserBuffers<'a> {
    /// # Safety
    /// They must be valid for `'a` as the kernel would need them: readable for a write, and writable for a read.
    #[inline]
    pub unsafe fn new(list: *const iovec, count: usize) -> Self {
        // SAFETY: the caller vouches for the list.
        Self(if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(list, count) } })
    }

    #[inline]
    pub fn len(self) -> usize {
        self.0.iter().map(|piece| piece.iov_len).sum()
    }

    /// The `len` bytes at `skip`, piece by piece.
    #[inline]
    fn parts(self, mut skip: usize, mut len: usize) -> impl Iterator<Item = iovec> + 'a {
        self.0.iter().filter_map(move |piece| {
            let skipped = skip.min(piece.iov_len);
            let iov_len = len.min(piece.iov_len - skipped);
            skip -= skipped;
            len -= iov_len;
            (iov_len > 0).then(|| iovec { iov_base: piece.iov_base.wrapping_byte_add(skipped), iov_len })
        })
    }

    /// For a write. `visit` is also told how many bytes it has seen before.
    #[inline]
    pub fn read(self, skip: usize, len: usize, mut visit: impl FnMut(usize, &[u8])) {
        self.parts(skip, len).fold(0, |at, part| {
            // SAFETY: the part lies within a buffer, which is readable.
            visit(at, unsafe { std::slice::from_raw_parts(part.iov_base.cast(), part.iov_len) });
            at + part.iov_len
        });
    }

    /// The same for a read.
    #[inline]
    pub fn fill(self, skip: usize, len: usize, mut visit: impl FnMut(usize, &mut [u8])) {
        self.parts(skip, len).fold(0, |at, part| {
            // SAFETY: the part lies within a buffer, which is writable and lent to this call.
            visit(at, unsafe { std::slice::from_raw_parts_mut(part.iov_base.cast(), part.iov_len) });
            at + part.iov_len
        });
    }

    /// For a read: all bytes from `skip` on.
    pub fn slices(self, skip: usize) -> Vec<IoSliceMut<'a>> {
        // SAFETY: as in `fill`.
        let slice = |part: iovec| unsafe { std::slice::from_raw_parts_mut(part.iov_base.cast(), part.iov_len) };
        self.parts(skip, usize::MAX).map(slice).map(IoSliceMut::new).collect()
    }

    /// Calls `call` with a message of all bytes from `skip` on.
    pub fn as_message<T>(self, skip: usize, call: impl FnOnce(*mut msghdr) -> T) -> T {
        let rest: Vec<_> = if skip == 0 { Vec::new() } else { self.parts(skip, usize::MAX).collect() };
        let pieces = if skip == 0 { self.0 } else { &rest };
        // SAFETY: all zeroes are a valid `msghdr`.
        let mut message =
            msghdr { msg_iov: pieces.as_ptr().cast_mut(), msg_iovlen: pieces.len(), ..unsafe { std::mem::zeroed() } };
        call(&raw mut message)
    }
}

pub fn one_buffer(start: *const c_void, len: usize) -> iovec {
    iovec { iov_base: start.cast_mut(), iov_len: len }
}
