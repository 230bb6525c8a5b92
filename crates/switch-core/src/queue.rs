//! What the poll loop needs from a queue, whatever lies behind it. Each call handles a whole batch.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use crate::offload::{Offload, Offloads};
use crate::{Batch, Budget, FrameGroup, Interrupts, PortId, SharedBytesMut, TaskProgress, Tick};

/// Why a port cannot go on. It stops until its queues are stopped and started again.
pub type Fault = Box<dyn std::error::Error + Send + Sync>;

/// Notifications, in both directions.
pub trait Notifications: Send {
    /// The descriptor that signals new work. The worker watches its edges and never reads it.
    fn kick(&self) -> Arc<OwnedFd>;

    /// Enables kicks, fences and looks again. `false`: work is waiting, and kicks are off again.
    fn arm(&mut self) -> bool;

    /// Turns kicks off, because the worker polls from now on. A source sees this only after a kick.
    fn disarm(&mut self);

    /// Adds the other side's interrupt if it wants to hear of what was published since the last call.
    fn notify(&mut self, interrupts: &mut Interrupts);
}

/// A queue that frames come from.
pub trait Source: Notifications {
    /// The offloads that this source's frames may ask for.
    fn requests(&self) -> Offloads;

    /// Adds waiting frames while the batch has room. Frames added before a fault are still delivered.
    fn take<'m>(&'m mut self, into: &mut Batch<'m>) -> Result<(), Fault>;

    /// Returns the buffers of everything taken to their owner.
    fn give_back(&mut self);

    /// For a source that can write its frames to any memory.
    fn cut_through(&mut self) -> Option<&mut dyn CutThrough> {
        None
    }

    /// For a source that only stands for a task.
    fn task(&mut self) -> Option<&mut dyn Task> {
        None
    }
}

/// Work of a port that is not frames. It is scheduled, limited and counted like a source, but delivers by itself.
pub trait Task: Notifications {
    /// Does about as much as the budget allows. It never waits.
    fn run(&mut self, budget: Budget, now: Tick) -> Result<TaskProgress, Fault>;
}

/// A source that fills the buffers at the other end of its wire by itself, with no batch in between.
pub trait CutThrough {
    /// Writes frames that are within the limits, and leaves it to the caller to publish them. A fault is the receiver's.
    fn fill(
        &mut self,
        buffers: &mut dyn PostedBuffers,
        limits: ReceiverLimits,
        budget: Budget,
        done: &mut Delivered,
    ) -> Result<CutThroughEnd, Fault>;
}

#[derive(Clone, Copy)]
pub struct ReceiverLimits {
    pub accepts: Offloads,
    pub mtu: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CutThroughEnd {
    SourceEmpty,
    TurnOver,
    /// The next frame cannot cut through, and `take` must follow at once.
    NeedsBatch,
}

/// A frame that lies at the start of some buffers: what it asks for, and its length.
pub type WrittenFrame = (Offload, usize);

/// A receiver's empty buffers.
pub trait PostedBuffers {
    /// Shows `fill` the next buffers, behind their header: room for `wanted` bytes, or all there is. The frame that
    /// it returns must fit, and is published by `publish`. Without a buffer, `fill` is not called.
    /// Returns how many descriptors were walked.
    fn lend(
        &mut self,
        wanted: usize,
        fill: &mut dyn FnMut(&[SharedBytesMut<'_>]) -> Option<WrittenFrame>,
    ) -> Result<usize, Fault>;

    fn publish(&mut self);
}

/// A queue that frames go to.
pub trait Sink: Notifications {
    /// The offloads that may reach this sink unfinished. The core converts the rest.
    fn accepts(&self) -> Offloads;

    /// Whether a short frame would fit now. Flows are not steered to a queue that never had room.
    fn has_room(&self) -> bool {
        true
    }

    /// Whether `notify` does nothing but interrupt a guest. Under load, the worker then calls it less often.
    fn interrupts_a_guest(&self) -> bool {
        false
    }

    /// Nothing that `deliver` had no room for waits any longer.
    fn backlog_ended(&mut self) {}

    /// Writes and publishes as long a prefix of the group as there is room for, in whole frames.
    /// It never waits, and stops early after about `Budget::FULL.descriptors` descriptors.
    fn deliver(&mut self, group: FrameGroup<'_>, done: &mut Delivered) -> Result<(), Fault>;

    /// Like `deliver`, for a sink that must know who has sent each frame. The last of `senders` has sent all the rest.
    #[inline]
    fn deliver_from(&mut self, _senders: &[PortId], group: FrameGroup<'_>, done: &mut Delivered) -> Result<(), Fault> {
        self.deliver(group, done)
    }

    /// For a sink whose buffers a [`CutThrough`] may fill now.
    fn posted(&mut self) -> Option<&mut dyn PostedBuffers> {
        None
    }
}

/// What a sink did with a group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Delivered {
    pub frames: usize,
    pub bytes: usize,
    /// Frames of the prefix that were dropped, because the receiver's buffers can never hold them.
    pub too_big: usize,
    /// Frames of the prefix that were dropped, because the host would not take them.
    pub refused: usize,
    /// Frames of the prefix that were dropped for a reason that the sink counts by itself.
    pub counted_by_sink: usize,
    /// How many descriptors the sink walked.
    pub descriptors: usize,
}

impl Delivered {
    /// The length of the prefix.
    #[inline]
    pub fn taken(&self) -> usize {
        self.frames + self.too_big + self.refused + self.counted_by_sink
    }
}
