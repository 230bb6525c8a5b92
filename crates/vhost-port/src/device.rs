//! What a kind of virtio device gives the protocol.

use std::io;

use vhost::vhost_user::message::VhostUserProtocolFeatures as Protocol;
use vuswitch_core::{Fault, PortQueues};
use vuswitch_virtio_net::{ControlQueue, Features, QueueSetup, SourceHook};
use vuswitch_virtqueue::Backing;

/// The device behind one connection. Dropping it stops its queues.
pub trait VirtioDevice: Send {
    fn core(&self) -> &PortQueues;

    fn core_mut(&mut self) -> &mut PortQueues;

    fn features(&self) -> Features;

    /// Those that a front end may pass on, although they are not offered.
    fn front_ends_features(&self) -> Features;

    /// `may_lack_vmm`: the front end may be User-Mode Linux.
    fn protocol_features(&self, may_lack_vmm: bool) -> Protocol;

    fn config_space(&self) -> Vec<u8>;

    /// Starts a queue that does not run. `files` are those of its memory, and `hook` is for a transmit queue.
    fn start(
        &mut self,
        setup: QueueSetup,
        files: &mut dyn Iterator<Item = Backing<'_>>,
        hook: Option<Box<dyn SourceHook>>,
    ) -> Result<(), Fault>;

    /// The caller serves the control queue, and drops it before it pauses or stops it here.
    fn start_control(&mut self, _: QueueSetup) -> Result<Box<dyn ControlQueue>, Fault> {
        Err("this device has no control queue".into())
    }

    /// Stops the port because a queue could not start, until all its queues have been stopped.
    fn fail(&mut self, number: u16, cause: Fault);

    /// Sends one frame as if the guest had.
    fn inject(&mut self, _frame: Vec<u8>) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// `None`: the queue does not run.
    fn position(&self, number: u16) -> Option<u16>;

    /// Takes a queue from the workers, and says where it stands if it ran.
    fn pause(&mut self, number: u16) -> Option<u16>;

    /// Like `pause`, but for good.
    fn stop(&mut self, number: u16);

    fn are_all_stopped(&self) -> bool;
}
