//! What workers and control threads share about one port.

mod backlog;
mod delay_line;
mod further_receivers;
mod held_frames;
mod output_queue;
mod pipeline;
mod pool;
mod rate;
mod receiver;
mod shared;
mod stalls;
mod steering;

pub(crate) use delay_line::DelayLine;
pub(crate) use further_receivers::CopiedPortCount;
pub(crate) use output_queue::{DeliveryContext, DrainState};
pub(crate) use pipeline::Pacers;
pub(crate) use pool::{BacklogOwner, BacklogPool};
pub(crate) use receiver::PortReceiver;
pub(crate) use shared::{PortTable, SharedPort};
pub(crate) use stalls::MemoryAccess;
pub use steering::flow_hash;
