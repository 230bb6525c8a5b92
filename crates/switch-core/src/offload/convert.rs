//! Turns frames into the form that a receiver negotiated. New headers are private; payloads stay in
//! the sender's memory, so delivery is still one copy.

use std::ops::Range;

use super::checksum::Checksum;
use super::headers::{Segment, SegmentHeaders};
use super::{Offload, Offloads, may_pass_unfinished};
use crate::packet::transport::UDP_CHECKSUM_AT;
use crate::{BATCH, BatchStore, Budget, Frame, FrameGroup, SharedBytes};

/// The scratch space of conversion.
#[derive(Default)]
pub struct Converter {
    store: BatchStore,
    written: Vec<u8>,
}

impl Converter {
    /// Hands `deliver` the group's frames in order, with everything outside `accepts` finished.
    /// Returns how many were dropped because their sender rewrote headers that had been checked.
    #[inline]
    pub fn convert(
        &mut self,
        group: FrameGroup<'_>,
        accepts: Offloads,
        mut deliver: impl FnMut(FrameGroup<'_>),
    ) -> usize {
        let offloaded = group.only(group.batch().offloaded());
        if offloaded.into_iter().all(|frame| may_pass_unfinished(frame, accepts)) {
            deliver(group);
            return 0;
        }
        self.rebuild(group, accepts, &mut deliver)
    }

    fn rebuild(&mut self, group: FrameGroup<'_>, accepts: Offloads, deliver: &mut dyn FnMut(FrameGroup<'_>)) -> usize {
        let mut out =
            ConvertedFrames { converter: self, deliver, parts: Vec::with_capacity(4 * BATCH), frames: Vec::new() };
        let mut dropped = 0;
        for frame in group {
            let offload = frame.offload();
            if may_pass_unfinished(frame, accepts) {
                out.parts.extend(frame.pieces().map(ConvertedPiece::Sent));
                out.end_frame(*offload);
            } else if !offload.is_segmented() {
                finish_checksum(frame, &mut out);
            } else if let Some(headers) = SegmentHeaders::of(frame) {
                segment(frame, &headers, &mut out);
            } else {
                dropped += 1;
            }
        }
        out.flush();
        dropped
    }
}

enum ConvertedPiece<'a> {
    Sent(SharedBytes<'a>),
    Written(Range<usize>),
}

/// Collects converted frames, and delivers them a batch at a time.
struct ConvertedFrames<'a, 'o> {
    converter: &'o mut Converter,
    deliver: &'o mut dyn FnMut(FrameGroup<'_>),
    parts: Vec<ConvertedPiece<'a>>,
    /// Each frame's offload and where its parts end.
    frames: Vec<(Offload, usize)>,
}

impl ConvertedFrames<'_, '_> {
    /// Appends private bytes to the current frame, to be filled in before it ends.
    fn reserve(&mut self, len: usize) -> Range<usize> {
        let start = self.converter.written.len();
        self.converter.written.resize(start + len, 0);
        self.parts.push(ConvertedPiece::Written(start..start + len));
        start..start + len
    }

    fn end_frame(&mut self, offload: Offload) {
        self.frames.push((offload, self.parts.len()));
        if self.frames.len() == BATCH {
            self.flush();
        }
    }

    fn flush(&mut self) {
        let Converter { store, written } = &mut *self.converter;
        let batch = store.open(Budget::FULL);
        let mut start = 0;
        for (offload, end) in self.frames.drain(..) {
            let pieces = self.parts[start..end].iter().map(|part| match part {
                ConvertedPiece::Sent(piece) => *piece,
                ConvertedPiece::Written(range) => SharedBytes::from(&written[range.clone()]),
            });
            batch.push_pieces(offload, pieces);
            start = end;
        }
        if !batch.is_empty() {
            (self.deliver)(batch.snapshot());
        }
        self.parts.clear();
        written.clear();
    }
}

/// Walks a frame's bytes once, from front to back.
struct ByteCursor<'a, I> {
    current: SharedBytes<'a>,
    later: I,
}

impl<'a, I: Iterator<Item = SharedBytes<'a>>> ByteCursor<'a, I> {
    fn new(pieces: I) -> Self {
        Self { current: SharedBytes::EMPTY, later: pieces }
    }

    fn advance(&mut self, mut len: usize, mut visit: impl FnMut(SharedBytes<'a>)) {
        while len > 0 {
            if self.current.is_empty() {
                let Some(next) = self.later.next() else { return };
                self.current = next;
            }
            let piece;
            (piece, self.current) = self.current.split_at(len);
            len -= piece.len();
            visit(piece);
        }
    }

    /// Appends the next `len` bytes to the current frame, and to `sum`.
    fn pass_on(&mut self, len: usize, sum: &mut Checksum, out: &mut ConvertedFrames<'a, '_>) {
        self.advance(len, |piece| {
            sum.add(piece);
            out.parts.push(ConvertedPiece::Sent(piece));
        });
    }
}

fn finish_checksum<'a>(frame: Frame<'a>, out: &mut ConvertedFrames<'a, '_>) {
    let offload = frame.offload();
    let mut reader = ByteCursor::new(frame.pieces());
    let mut sum = Checksum::default();
    reader.advance(offload.checksum_start(), |piece| out.parts.push(ConvertedPiece::Sent(piece)));
    reader.pass_on(offload.checksum_offset.into(), &mut sum, out);
    // The field holds the pseudo-header's sum, which counts, and is then replaced.
    reader.advance(2, |piece| sum.add(piece));
    let field = out.reserve(2);
    reader.pass_on(usize::MAX, &mut sum, out);
    let checksum = if offload.checksum_offset == UDP_CHECKSUM_AT { sum.finish_nonzero() } else { sum.finish() };
    out.converter.written[field].copy_from_slice(&checksum);
    out.end_frame(Offload::NONE);
}

fn segment<'a>(frame: Frame<'a>, headers: &SegmentHeaders, out: &mut ConvertedFrames<'a, '_>) {
    let size = frame.offload().segment_size();
    let total = frame.len() - headers.len();
    let count = total.div_ceil(size).max(1);
    let mut reader = ByteCursor::new(frame.pieces());
    reader.advance(headers.len(), |_| {});
    for number in 0..count {
        let offset = number * size;
        let len = size.min(total - offset);
        let mut segment = Segment { number, offset, len, is_last: number + 1 == count, payload: Checksum::default() };
        let place = out.reserve(headers.len());
        reader.pass_on(len, &mut segment.payload, out);
        headers.write(&segment, &mut out.converter.written[place]);
        out.end_frame(Offload::NONE);
    }
}
