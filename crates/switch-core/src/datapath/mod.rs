//! What a worker does with frames.

mod batch;
mod cut_through;
mod egress;
mod input_queue;
mod pacing;
mod private_frames;
mod remainder;
mod stall_detector;
mod task_source;
mod turn;

pub(crate) use batch::Datapath;
pub(crate) use input_queue::{BatchOutcome, InputQueue, SendingQueue};
pub(crate) use pacing::NextRelease;
pub(crate) use private_frames::PrivateFrames;
pub(crate) use remainder::Remainder;
pub(crate) use task_source::TaskSource;
