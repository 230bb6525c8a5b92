//! What a guest's agent and the switch say to each other, as lines of JSON on a vsock stream.

use std::net::{Ipv4Addr, SocketAddrV4};

use serde::{Deserialize, Serialize};

use crate::PageRuns;
use crate::verbs::{VerbsRefusal, VerbsRequest};

pub const HOST_CID: u32 = 2;
/// The host's port for the agent, which must call from below `FIRST_UNPRIVILEGED`.
pub const AGENT_PORT: u32 = 0x7675_0000;
/// For the connection that goes with a lane, from the port that its grant names.
pub const LANE_PORT: u32 = AGENT_PORT + 1;
/// For a program's RDMA doorbells, each the little-endian number of a queue pair.
pub const DOORBELL_PORT: u32 = AGENT_PORT + 2;
pub const FIRST_UNPRIVILEGED: u32 = 1024;

pub const LONGEST_LINE: usize = 64 << 10;
/// So many runs fit in a line.
pub const RUNS_OF_A_LINE: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LaneProtocol {
    Tcp,
    Udp,
}

/// A lane that the agent keeps pinned until it is `Released`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LaneGrant {
    pub lane: u64,
    pub vsock_port: u32,
    pub pages: PageRuns,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FromAgent {
    /// The first message, answered by `Welcome`.
    Hello {
        version: u32,
    },
    Ping,
    /// Answered by `Admitted` or `Released`.
    Open {
        grant: LaneGrant,
        protocol: LaneProtocol,
        source_port: u16,
        to: SocketAddrV4,
    },
    /// The two answers to `Incoming`. This one is answered like `Open`.
    Accept {
        offer: u64,
        grant: LaneGrant,
    },
    Refuse {
        offer: u64,
    },
    /// Resets the lane's connection.
    Abandon {
        lane: u64,
    },
    /// Adds to the pages of the next `Verbs`.
    Pages(PageRuns),
    /// Answered by `Verbs`. `owner` names one program's device context.
    Verbs {
        serial: u64,
        owner: u64,
        request: VerbsRequest,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToAgent {
    Welcome(PortAbilities),
    Pong,
    Admitted {
        lane: u64,
        is_sibling: bool,
    },
    Incoming {
        offer: u64,
        from: SocketAddrV4,
        port: u16,
    },
    /// The switch touches the lane no more. It says why, if it never admitted it.
    Released {
        lane: u64,
        reason: Option<String>,
    },
    Verbs {
        serial: u64,
        outcome: Result<(), VerbsRefusal>,
    },
    /// A completion queue that asked for an event has one.
    Completion {
        owner: u64,
        queue: u32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortAbilities {
    pub version: u32,
    pub address: Ipv4Addr,
    pub has_lanes: bool,
    pub has_rdma: bool,
}

pub fn encode_line(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).expect("messages have no maps");
    line.push(b'\n');
    line
}
