//! Private memory that a batch of frames is read into.

use vuswitch_core::offload::Offload;
use vuswitch_core::{BATCH, Batch, Budget, MAX_FRAME, SharedBytes};

const LINE: usize = 64;
/// One byte too many is enough for the core to count a frame as oversize.
const LONGEST_READ: usize = Offload::LEN + MAX_FRAME + 1;

pub struct Arena(Box<[u8]>);

impl Default for Arena {
    fn default() -> Self {
        Self(vec![0; Budget::FULL.bytes + BATCH * 2 * LINE + LONGEST_READ].into())
    }
}

impl Arena {
    /// Adds frames while the batch has room. `read` puts one in the bytes that it is given, behind a virtio header of
    /// `header_len` bytes, and returns the length of both.
    #[inline]
    pub fn fill<'m>(
        &'m mut self,
        batch: &mut Batch<'m>,
        header_len: usize,
        mut read: impl FnMut(&mut [u8]) -> Option<usize>,
    ) {
        let mut rest = &mut self.0[..];
        while batch.has_room() {
            // Frames start on cache lines.
            let gap = (rest.as_ptr().addr() + header_len).wrapping_neg() % LINE;
            let Some(len) = rest.get_mut(gap..gap + LONGEST_READ).and_then(&mut read) else { return };
            let (filled, later) = rest[gap..].split_at_mut(len.min(LONGEST_READ));
            let (header, frame) = SharedBytes::from(&*filled).split_at(header_len);
            batch.push(header, frame);
            rest = later;
        }
    }
}
