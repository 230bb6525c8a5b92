//! This process as a guest with a vsock device: its driver, its agent, and its programs' lanes and queue pairs.

mod agent;
mod driver;
mod verbs;

pub use agent::{TestAgent, TestLane};
pub use driver::{DriverPacket, TestVsock, VsockTuple, packet_op};
pub use verbs::TestQueuePair;
