//! A turn of a source that fills the buffers at the other end of its wire by itself.

use super::batch::Datapath;
use super::input_queue::{BatchOutcome, InputQueue};
use crate::port::MemoryAccess;
use crate::{Budget, CutThroughEnd, Delivered, Needs, ReceiverLimits, Tick, cost};

impl Datapath {
    /// `None`: the wire cannot cut through now.
    #[inline(never)]
    pub(super) fn cut_through(
        &mut self,
        InputQueue { source, sender, .. }: &mut InputQueue,
        budget: Budget,
        now: Tick,
    ) -> Option<(BatchOutcome, CutThroughEnd)> {
        let from = &sender.port;
        let to = self.ports.load().get(self.forwarder.wire_from(from.id)?)?;
        let is_wanted = from.cuts_through() || to.cuts_through();
        let has_stages =
            from.stages.needs(Needs::RoutedFrames) || to.stages.needs(Needs::RoutedFrames) || to.is_paced();
        if !is_wanted || has_stages || to.is_faulted() || to.stalls.is_suspect(now) {
            return None;
        }
        let mut done = Delivered::default();
        self.stalls.start(to, now);
        let end = self.egress.with_receiver(from.id, to, now, |receiver, _, delivery| {
            let sink = &mut receiver.only_clear_output()?.sink;
            let limits = ReceiverLimits { accepts: sink.accepts, mtu: from.mtu().min(to.mtu()) };
            let buffers = sink.posted()?;
            let end = source.cut_through()?.fill(buffers, limits, budget, &mut done);
            if done.frames > 0 {
                sender.count_taken(done.frames, done.bytes, now);
                buffers.publish();
                sink.count_published(&done);
                receiver.notify(self.notifier.after_fence());
            }
            end.map_err(|fault| delivery.fault = Some(fault)).ok()
        });
        self.stalls.lap(to, MemoryAccess::Writing, None, now);
        self.notifier.signal();
        let end = end.unwrap_or(CutThroughEnd::NeedsBatch);
        if done.frames == 0 {
            return Some((BatchOutcome::default(), end));
        }
        let cost = cost::of_frames(done.frames, done.bytes) + cost::of_descriptors(done.descriptors);
        let has_more = end != CutThroughEnd::SourceEmpty;
        Some((sender.count_batch(BatchOutcome { frames: done.frames, cost, has_more }), end))
    }
}
