//! The core of vuswitch: frames, MAC learning, offload conversion, backlogs and the poll loop.
//!
//! It knows no delivery strategy, no socket and no optional feature. A port is any set of [`Source`]s and [`Sink`]s,
//! handed to a [`SwitchCore`] through the port's [`PortQueues`]. A feature of a port is a [`Stage`].
//!
//! This crate is internal to vuswitch and makes no promise of stability.

pub mod balance;
pub mod bridge;
mod cost;
mod counters;
mod datapath;
pub mod eventfd;
mod forwarder;
mod frame;
pub mod hash;
mod id;
mod log;
mod notify;
pub mod offload;
mod pacer;
pub mod packet;
mod policy;
mod port;
pub mod prefetch;
mod queue;
mod remote;
mod report;
mod routes;
mod settings;
mod stage;
mod stats;
mod switch;
mod sync;
mod task;
#[cfg(test)]
mod testing;
mod time;
mod worker;

pub use counters::{DropReason, Drops, QueueMode, QueueReport, Traffic};
pub use forwarder::{Forwarder, Presence, RouteCache};
pub use frame::{
    BATCH, Batch, BatchStore, BatchWriter, Budget, Frame, FrameGroup, FrameSet, LONG_HEAD, MAX_FRAME, ScatterWriter,
    SharedBytes, SharedBytesMut, StreamingStores,
};
pub use id::{GuestId, MAX_PORTS, PortId, WorkerId};
pub use log::{LogOutlet, PortEvent, PortLog, Warning, WarningKind};
pub use notify::{InterruptLine, Interrupts, Notifier};
pub use pacer::{Departure, Pacer, WireSize};
pub use packet::MacAddr;
pub use policy::Network;
pub use port::flow_hash;
pub use queue::{
    CutThrough, CutThroughEnd, Delivered, Fault, Notifications, PostedBuffers, ReceiverLimits, Sink, Source, Task,
    WrittenFrame,
};
pub use remote::{QueueObserver, RemoteHalf};
pub use report::{ConnectionReport, PortReport, PortState, WorkerReport};
pub use routes::Routes;
pub use settings::{DEFAULT_MTU, PortSettings, Priority, Rate};
pub use stage::{Needs, Stage, StageContext, Stages};
pub use stats::{Stat, StatCounter};
pub use switch::{MtuTooLarge, PortConfig, PortHandle, PortQueues, SwitchCore, SwitchError, Unconfirmed};
pub use task::{MessageCount, TaskProgress};
pub use time::Tick;
pub use worker::{PolledWorker, Polling};
