//! Private copies of the frames that a receiver had no room for.
//!
//! Each sender has a queue of its own, and they are served in turn, so a flood neither crowds out a quiet sender's
//! frames nor makes them wait until they expire. Frames that an upgrade has carried over have the receiver itself as their
//! sender. They go first, or their true senders' later frames would overtake them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use arrayvec::ArrayVec;

use super::held_frames::HeldFrames;
use super::pool::BacklogShare;
use crate::offload::Offload;
use crate::{BATCH, Batch, FrameGroup, PortId, SharedBytes, Tick};

const MOST_BYTES: usize = 1 << 20;
const LONGEST_WAIT: Duration = Duration::from_millis(100);
/// What each sender but one is charged, for its queue.
const QUEUE_CHARGE: usize = 512;

pub(crate) struct Backlog {
    receiver: PortId,
    /// None is empty. It is the first one's turn.
    queues: VecDeque<SenderQueue>,
    /// For the frames of all queues.
    charged: usize,
    share: Arc<BacklogShare>,
}

impl Backlog {
    pub fn new(receiver: PortId, share: Arc<BacklogShare>) -> Self {
        Self { receiver, queues: VecDeque::new(), charged: 0, share }
    }

    /// Moves the frames out, and leaves this backlog empty.
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self::new(self.receiver, self.share.clone()))
    }

    pub fn set_share(&mut self, share: Arc<BacklogShare>) {
        share.adjust(0, self.bytes());
        std::mem::replace(&mut self.share, share).adjust(self.bytes(), 0);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }

    pub fn len(&self) -> usize {
        self.queues.iter().map(|queue| queue.frames.len()).sum()
    }

    pub fn bytes(&self) -> usize {
        self.charged + self.queues.len().saturating_sub(1) * QUEUE_CHARGE
    }

    /// When the oldest frame has waited too long.
    pub fn deadline(&self) -> Tick {
        self.queues.iter().filter_map(SenderQueue::deadline).min().unwrap_or(Tick::NEVER)
    }

    /// Keeps the frames, and returns how many were dropped for it, all of senders that held the most.
    /// `elsewhere` is what the port's other backlogs hold.
    pub fn hold(&mut self, sender: PortId, frames: FrameGroup<'_>, elsewhere: usize, now: Tick) -> usize {
        let before = self.bytes();
        let limit = MOST_BYTES.min(before + self.share.allowance(before + elsewhere));
        let own =
            self.queues.iter().position(|queue| queue.sender == sender || self.share.is_in_order()).unwrap_or_else(
                || {
                    let place = if sender == self.receiver { 0 } else { self.queues.len() };
                    self.queues.insert(place, SenderQueue::new(sender));
                    place
                },
            );
        let mut dropped = 0;
        let mut largest = None;
        for frame in frames {
            let charge = HeldFrames::charge_for(frame.len());
            while self.bytes() + charge > limit {
                let other = *largest.get_or_insert_with(|| self.largest_queue());
                if self.queues[other].frames.charged() <= self.queues[own].frames.charged() + charge {
                    break;
                }
                self.charged -= self.queues[other].frames.pop();
                dropped += 1;
                largest = None;
            }
            if self.bytes() + charge <= limit {
                self.queues[own].frames.push(sender, frame, now);
                self.charged += charge;
            } else {
                dropped += 1;
            }
        }
        self.queues.retain(|queue| !queue.frames.is_empty());
        self.share.adjust(before, self.bytes());
        dropped
    }

    fn largest_queue(&self) -> usize {
        (0..self.queues.len()).max_by_key(|&index| self.queues[index].frames.charged()).unwrap_or(0)
    }

    /// Each frame with its sender, in the order of delivery.
    pub fn iter(&self) -> impl Iterator<Item = (PortId, Offload, &[u8])> {
        let mut first_round = self.queues.iter().map(|queue| (queue, 0));
        let mut later = VecDeque::new();
        let mut again = None;
        std::iter::from_fn(move || {
            let (queue, index) = again.take().or_else(|| first_round.next()).or_else(|| later.pop_front())?;
            let next = (index + 1 < queue.frames.len()).then_some((queue, index + 1));
            if queue.sender == self.receiver {
                again = next
            } else {
                later.extend(next)
            }
            let (offload, frame) = queue.frames.get(index);
            Some((queue.sender, offload, frame))
        })
    }

    /// Shows the next frames, without removing them, and returns their senders.
    pub fn peek<'m>(&'m self, into: &mut Batch<'m>) -> ArrayVec<PortId, BATCH> {
        let mut frames = self.iter();
        let mut senders = ArrayVec::new();
        while into.has_room()
            && let Some((sender, offload, frame)) = frames.next()
        {
            into.push_pieces(offload, [SharedBytes::from(frame)]);
            senders.push(sender);
        }
        senders
    }

    /// Removes the next frames, and frees what only they used.
    pub fn release(&mut self, count: usize) {
        let before = self.bytes();
        for _ in 0..count {
            let Some(queue) = self.queues.front_mut() else { break };
            self.charged -= queue.frames.pop();
            if queue.frames.is_empty() {
                self.queues.pop_front();
            } else if queue.sender != self.receiver {
                self.queues.rotate_left(1);
            }
        }
        self.settle(before);
    }

    /// Removes the frames that have waited too long, and returns how many.
    pub fn expire(&mut self, now: Tick) -> usize {
        let before = self.bytes();
        let mut count = 0;
        self.queues.retain_mut(|queue| {
            while queue.deadline().is_some_and(|deadline| deadline <= now) {
                self.charged -= queue.frames.pop();
                count += 1;
            }
            !queue.frames.is_empty()
        });
        self.settle(before);
        count
    }

    fn settle(&mut self, before: usize) {
        self.share.adjust(before, self.bytes());
        if self.queues.capacity() > 4 * self.queues.len().max(1) {
            self.queues.shrink_to_fit();
        }
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        self.share.adjust(self.bytes(), 0);
    }
}

struct SenderQueue {
    sender: PortId,
    /// Each with the time when it came.
    frames: HeldFrames,
}

impl SenderQueue {
    fn new(sender: PortId) -> Self {
        Self { sender, frames: HeldFrames::default() }
    }

    fn deadline(&self) -> Option<Tick> {
        Some(self.frames.time(0)? + LONGEST_WAIT)
    }
}
