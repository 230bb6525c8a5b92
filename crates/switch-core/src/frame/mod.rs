//! Frames, as views of the memory where they lie.

mod batch;
mod group;
mod loan;
pub(crate) mod offload;
mod retag;
mod set;
mod shared;
mod streaming;
mod view;

pub use batch::{Batch, BatchStore, BatchWriter, Budget, LONG_HEAD, MAX_FRAME};
pub use group::FrameGroup;
pub(crate) use retag::{Retagger, Retagging, TagChange, TagChanges};
pub use set::{BATCH, FrameSet};
pub use shared::{ScatterWriter, SharedBytes, SharedBytesMut};
pub use streaming::StreamingStores;
pub use view::Frame;
