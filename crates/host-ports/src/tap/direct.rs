//! Direct receive: a TAP on a wire reads its frames straight into the buffers at the other end.
//!
//! A frame's length and offloads are known only once it has been read. One that turns out not to suit the buffers
//! is gathered in private memory, and goes in a batch from there. What is checked lies in the receiver's
//! memory, which is safe only because the frame goes to nobody else.

use vuswitch_core::offload::{Offload, may_pass_unfinished, validate_frame};
use vuswitch_core::packet::ethernet::HEADER;
use vuswitch_core::{
    Batch, BatchStore, Budget, CutThroughEnd, Delivered, Fault, MAX_FRAME, PostedBuffers, ReceiverLimits, SharedBytes,
    SharedBytesMut, StatCounter, WrittenFrame,
};

/// A tagged frame at the usual MTU.
const LEAST_EXPECTED: usize = 1518;
/// How many turns go in batches after a frame that its receiver could not take as it was.
const PAUSE: u8 = 64;

pub(super) struct DirectReceive {
    /// How much room to ask for: it jumps up with long frames, and sinks slowly.
    expected: usize,
    pause: u8,
    /// Takes what does not fit the receiver's buffers.
    spare: Vec<u8>,
    /// A frame that lies in `spare`.
    misfit: Option<WrittenFrame>,
    store: Option<BatchStore>,
    frames: StatCounter,
}

impl DirectReceive {
    pub fn new(frames: StatCounter) -> Self {
        Self { expected: 0, pause: 0, spare: Vec::new(), misfit: None, store: None, frames }
    }

    /// Reads until the device, the buffers or the budget run out, or up to the first misfit.
    /// `read` puts one frame in the buffers, and what is left of it in the spare room.
    pub fn fill(
        &mut self,
        mut read: impl FnMut(&[SharedBytesMut<'_>], SharedBytesMut<'_>) -> Option<WrittenFrame>,
        buffers: &mut dyn PostedBuffers,
        limits: ReceiverLimits,
        budget: Budget,
        done: &mut Delivered,
    ) -> Result<CutThroughEnd, Fault> {
        self.pause = self.pause.saturating_sub(1);
        if self.pause > 0 {
            return Ok(CutThroughEnd::NeedsBatch);
        }
        // One byte too many is enough to count a frame as oversize.
        self.spare.resize(MAX_FRAME + 1, 0);
        while done.frames < budget.frames && done.bytes < budget.bytes && done.descriptors < budget.descriptors {
            let mut is_empty = false;
            let mut placed = None;
            done.descriptors += buffers.lend(self.expected.clamp(LEAST_EXPECTED, MAX_FRAME), &mut |rooms| {
                let capacity = rooms.iter().map(|room| room.len()).sum();
                let frame = read(rooms, SharedBytesMut::from(&mut self.spare[..]).split_at(capacity).1);
                is_empty = frame.is_none();
                placed = self.place(frame?, rooms, capacity, limits);
                placed
            })?;
            match placed {
                Some((_, len)) => {
                    self.frames.add(1);
                    done.frames += 1;
                    done.bytes += len;
                }
                None if is_empty => return Ok(CutThroughEnd::SourceEmpty),
                None if self.misfit.is_some() || done.frames == 0 => return Ok(CutThroughEnd::NeedsBatch),
                None => break,
            }
        }
        Ok(CutThroughEnd::TurnOver)
    }

    /// Adds the frame that did not suit the buffers, and says whether there was one.
    pub fn take_misfit<'m>(&'m mut self, into: &mut Batch<'m>) -> bool {
        let Some((offload, len)) = self.misfit.take() else { return false };
        into.push_pieces(offload, [SharedBytes::from(&self.spare[..len])]);
        true
    }

    /// Leaves a frame where it was read, or makes it the misfit.
    fn place(
        &mut self,
        (offload, len): WrittenFrame,
        rooms: &[SharedBytesMut<'_>],
        capacity: usize,
        limits: ReceiverLimits,
    ) -> Option<WrittenFrame> {
        self.expected = (self.expected - self.expected / 64).max(len + len / 4);
        let pieces = rooms.iter().scan(len, |left, room| {
            let piece = room.as_readable().split_at(*left).0;
            *left -= piece.len();
            (!piece.is_empty()).then_some(piece)
        });
        if len <= capacity {
            if !offload.is_requested() && (HEADER..=HEADER + limits.mtu).contains(&len) {
                return Some((offload, len));
            }
            let batch = self.store.get_or_insert_default().open(Budget::FULL);
            batch.push_pieces(offload, pieces.clone());
            if let Some(offload) = acceptable_offload(batch, limits) {
                return Some((offload, len));
            }
            self.pause = PAUSE;
        }
        pieces.fold(SharedBytesMut::from(&mut self.spare[..]), |rest, piece| rest.split_at(rest.fill(piece)).1);
        self.misfit = Some((offload, len.min(self.spare.len())));
        None
    }
}

/// The header that the receiver gets, if it can have the batch's frame as it is.
fn acceptable_offload(batch: &mut Batch<'_>, limits: ReceiverLimits) -> Option<Offload> {
    batch.snapshot();
    let frame = validate_frame(batch, 0, limits.accepts, limits.mtu).ok()?;
    may_pass_unfinished(frame, limits.accepts).then(|| *frame.offload())
}
