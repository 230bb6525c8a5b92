//! What workers and control threads share about one port.

mod backlog;
mod further_receivers;
mod output_queue;
mod pipeline;
mod pool;
mod rate;
mod receiver;
mod shared;
mod stalls;
mod steering;

pub(crate) use further_receivers::CopiedPortCount;
pub(crate) use output_queue::{DeliveryContext, DrainState};
pub(crate) use pool::{BacklogOwner, BacklogPool};
pub(crate) use receiver::PortReceiver;
pub(crate) use shared::{PortTable, SharedPort};
pub(crate) use stalls::MemoryAccess;
