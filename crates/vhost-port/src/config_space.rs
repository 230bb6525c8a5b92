//! The parts of a virtio-net device that a VMM usually provides: its configuration space and its control queue.
//!
//! User-Mode Linux has no VMM. Its driver takes every feature that is offered, and it cannot be told from DPDK or
//! Cloud Hypervisor before the offer is made. So a front end that asks for the configuration gets both from us.

use std::io;
use std::time::Duration;

use vhost::vhost_user::message::VhostUserConfig;
use vm_memory::ByteValued;
use vuswitch_core::PortLog;
use vuswitch_virtio_net::{ControlQueue, QueueSetup};

use crate::error::MessageError;
use crate::eventfd_thread::EventfdThread;
use crate::message::VhostMessage;

/// It follows the one queue pair that the configuration announces.
pub(crate) const CONTROL_QUEUE: usize = 2;
/// Commands are rare, and a storm of them must not take a core.
const COMMAND_TIME: Duration = Duration::from_millis(2);

/// The answer to `GET_CONFIG`.
pub(crate) fn read(message: &VhostMessage, space: Vec<u8>) -> Result<Vec<u8>, MessageError> {
    let header: VhostUserConfig = message.parse_at(0)?;
    if message.body.len() != size_of::<VhostUserConfig>() + header.size as usize {
        return Err(MessageError::BadSize(message.body.len()));
    }
    let bytes = space.into_iter().skip(header.offset as usize).chain(std::iter::repeat(0));
    Ok(header.as_slice().iter().copied().chain(bytes.take(header.size as usize)).collect())
}

/// Answers commands until the result is dropped, or the ring is broken.
pub(crate) fn serve_control_queue(
    queue: Box<dyn ControlQueue>,
    QueueSetup { kick, call, .. }: QueueSetup,
    log: PortLog,
) -> io::Result<EventfdThread> {
    let mut queue = Some(queue);
    let react = move |_| {
        let outcome = queue.as_mut().map_or(Ok(false), |queue| queue.answer_one());
        if queue.as_mut().is_some_and(|queue| queue.wants_interrupt())
            && let Some(call) = &call
        {
            call.signal();
        }
        std::thread::sleep(COMMAND_TIME);
        outcome.unwrap_or_else(|cause| {
            log.warn(format_args!("the control queue stopped: {cause}"));
            queue = None;
            false
        })
    };
    EventfdThread::start("control-queue", vec![kick], react)
}
