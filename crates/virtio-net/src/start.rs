//! Makes a queue of the right kind and ring layout.

use vuswitch_core::{Sink, Source};
use vuswitch_virtqueue::{PackedRing, RingError, SplitRing};

use crate::control::ControlQueue;
use crate::queue::{QueuePosition, QueueSetup, Virtqueue};
use crate::receive::{ByteMover, ReceiveQueue};
use crate::transmit::TransmitQueue;

impl QueueSetup {
    /// Starts a queue that the guest transmits on.
    pub fn into_source(self, position: &QueuePosition) -> Result<Box<dyn Source>, RingError> {
        Ok(match self.is_packed() {
            true => Box::new(TransmitQueue::new(Virtqueue::<PackedRing>::open(self, position)?)),
            false => Box::new(TransmitQueue::new(Virtqueue::<SplitRing>::open(self, position)?)),
        })
    }

    /// Starts a queue that the guest receives on.
    pub fn into_sink(self, mover: impl ByteMover, position: &QueuePosition) -> Result<Box<dyn Sink>, RingError> {
        Ok(match self.is_packed() {
            true => Box::new(ReceiveQueue::new(Virtqueue::<PackedRing>::open(self, position)?, mover)),
            false => Box::new(ReceiveQueue::new(Virtqueue::<SplitRing>::open(self, position)?, mover)),
        })
    }

    /// Starts a control queue.
    pub(crate) fn into_control_queue(self, position: &QueuePosition) -> Result<Box<dyn ControlQueue>, RingError> {
        Ok(match self.is_packed() {
            true => Box::new(Virtqueue::<PackedRing>::open(self, position)?),
            false => Box::new(Virtqueue::<SplitRing>::open(self, position)?),
        })
    }
}
