//! What one turn of a queue consists of.

use std::sync::Arc;

use super::batch::Datapath;
use super::input_queue::{BatchOutcome, InputQueue, SendingQueue};
use super::private_frames::PrivateFrames;
use crate::port::{DrainState, MemoryAccess, SharedPort};
use crate::{BatchStore, Budget, CutThroughEnd, Task, TaskProgress, Tick, cost};

impl Datapath {
    /// Moves the next frames of a queue that has no remainder.
    #[inline]
    pub fn serve(&mut self, input: &mut InputQueue, store: &mut BatchStore, budget: Budget, now: Tick) -> BatchOutcome {
        let mut earlier = BatchOutcome::default();
        if input.may_skip_batches {
            if let Some(task) = input.source.task() {
                return self.run_task(task, &input.sender, budget, now);
            }
            match self.cut_through(input, budget, now) {
                Some((outcome, CutThroughEnd::NeedsBatch)) => earlier = outcome,
                Some((outcome, _)) => return outcome,
                None => {}
            }
        }
        let InputQueue { source, sender, .. } = input;
        let mut follow_ups;
        let source = if sender.follow_ups.is_empty() {
            &mut **source
        } else {
            follow_ups = PrivateFrames::new(std::mem::take(&mut sender.follow_ups), source.kick());
            &mut follow_ups
        };
        let outcome = self.move_batch(source, sender, store, budget, now);
        BatchOutcome { frames: earlier.frames + outcome.frames, cost: earlier.cost + outcome.cost, ..outcome }
    }

    #[inline(never)]
    fn run_task(&mut self, task: &mut dyn Task, sender: &SendingQueue, budget: Budget, now: Tick) -> BatchOutcome {
        self.stalls.start(&sender.port, now);
        let done = task.run(budget, now).map_err(|fault| sender.port.fail(&fault, &*self.forwarder));
        self.stalls.lap(&sender.port, MemoryAccess::Reading, None, now);
        let TaskProgress { taken, given, steps, work, has_more } = done.unwrap_or_default();
        if steps == 0 {
            return BatchOutcome::default();
        }
        sender.count_taken(taken.messages, taken.bytes, now);
        sender.port.count_given(given);
        sender.counters.interrupts.add(self.notifier.after_fence().count_added(|interrupts| task.notify(interrupts)));
        self.notifier.signal();
        sender.count_batch(BatchOutcome { frames: steps, cost: cost::of_frames(steps, work), has_more })
    }

    /// Serves the next receivers of a queue's remainder.
    #[inline(never)]
    pub fn resume_batch(&mut self, sender: &mut SendingQueue, store: &mut BatchStore, now: Tick) -> BatchOutcome {
        let Some(mut remainder) = sender.remainder.take() else { return BatchOutcome::default() };
        let batch = store.open(Budget::FULL);
        for (offload, bytes) in &remainder.frames {
            batch.push_pieces(*offload, [bytes[..].into()]);
        }
        batch.snapshot();
        let mut outcome = BatchOutcome { frames: batch.len(), cost: 0, has_more: true };
        while outcome.cost < cost::LONGEST_BATCH
            && let Some(to) = remainder.receivers.pop_front()
        {
            let frames = batch.group(to.frames);
            let retagging = to.retagging(&remainder.vlans);
            self.stalls.start(&to.port, now);
            outcome.cost += self.egress.deliver(sender.port.id, &to.port, frames, retagging, now);
            outcome.cost += cost::RECEIVER;
            to.port.receiver().notify(self.notifier.after_fence());
            self.stalls.lap(&to.port, MemoryAccess::Writing, None, now);
        }
        self.notifier.signal();
        sender.counters.cost.add(outcome.cost);
        sender.remainder = Some(remainder).filter(|remainder| !remainder.receivers.is_empty());
        outcome
    }

    /// Gives the interrupts that were held back.
    #[inline(never)]
    pub fn release_interrupts(&mut self) {
        let interrupts = self.notifier.after_fence();
        interrupts.held.may_hold = false;
        while let Some(id) = interrupts.held.pop() {
            if let Some(port) = self.ports.load().get(id) {
                port.receiver().notify(interrupts);
            }
        }
        self.notifier.signal();
    }

    /// Moves one batch from a backlog to its sink.
    pub fn drain(&mut self, port: &Arc<SharedPort>, queue: u16, grant: u64, now: Tick) -> DrainState {
        self.stalls.start(port, now);
        let state = self.egress.with_receiver(port.id, port, now, |receiver, _, delivery| {
            let Some(output) = receiver.output(queue).filter(|output| output.drainer == Some(delivery.worker)) else {
                return DrainState::Done;
            };
            if !port.may_receive(now) {
                output.discard_backlog();
            }
            let state = output.drain(grant, delivery);
            receiver.notify(self.notifier.after_fence());
            state
        });
        self.stalls.lap(port, MemoryAccess::Writing, None, now);
        self.notifier.signal();
        state
    }
}
