//! What the poll loop needs from a queue, whatever lies behind it. Each call handles a whole batch.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use crate::offload::{Offload, Offloads};
use crate::{Batch, FrameGroup, Interrupts, RouteWatcher, SharedBytesMut};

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

    /// Adds the other side's bell if it wants to hear of what was published since the last call.
    /// The caller has issued a full fence since then.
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

    /// Asked once, when the source starts.
    fn route_watcher(&self) -> Option<Arc<dyn RouteWatcher>> {
        None
    }

    /// For a source that can read its frames into any memory.
    fn reader(&mut self) -> Option<&mut dyn Reader> {
        None
    }
}

/// The sending half of direct receive.
pub trait Reader {
    /// Reads one frame into `rooms` and on into `spill`. `None`: none is waiting.
    fn read_into(&mut self, rooms: &[SharedBytesMut<'_>], spill: SharedBytesMut<'_>) -> Option<Filled>;
}

/// A frame that lies at the start of some rooms: what it asks for, and its length.
pub type Filled = (Offload, usize);

/// The receiving half of direct receive.
pub trait PostedBuffers {
    /// Shows `fill` the next buffers, behind their header: room for `wanted` bytes, or all there is. The frame that
    /// it returns must fit, and is published by `publish`. Without a buffer, `fill` is not called.
    /// Returns how many descriptors were walked.
    fn lend(
        &mut self,
        wanted: usize,
        fill: &mut dyn FnMut(&[SharedBytesMut<'_>]) -> Option<Filled>,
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

    /// Nothing that `deliver` had no room for waits any longer.
    fn backlog_ended(&mut self) {}

    /// Writes and publishes as long a prefix of the group as there is room for, in whole frames.
    /// It never waits, and stops early after about `Budget::FULL.descriptors` descriptors.
    fn deliver(&mut self, group: FrameGroup<'_>, done: &mut Delivered) -> Result<(), Fault>;

    /// For a sink whose buffers a [`Reader`] may fill now.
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
    /// How many descriptors the sink walked.
    pub descriptors: usize,
}
